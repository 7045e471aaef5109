"""Sparse products and the counting sort behind CSR, on CPU."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from .. import memory
from ..matrix import Matrix, Product, balanced_bounds
from .jit import Kernel, Vectors, even_bounds, is_zen, num_tasks, vector_bytes
from .language import Array, Builder, Value
from .zeros import Sieve

# The products wait on memory, one random row for each entry. They ask for the row of a later
# entry early, which keeps about this many bytes on their way.
PREFETCH_BYTES = 4096
# Sums stay in registers. Twelve leave room for the operands among the sixteen of AVX2.
REGISTERS = 12
# A large `x` whose rows are read many times is multiplied from an aligned and scaled copy of some
# of its columns. On Zen, one cache line of them stays in cache, which saved up to a third of the
# time. On Ice Lake, three lines at once took only twice as long as one.
PACK_BYTES, PACK_DEGREE, PACK_LINES = 16 << 20, 12, 4


def row_bounds(rowptr: Tensor, width: int) -> list[int]:
    """Ranges of rows for the threads."""
    ends = rowptr.numpy()  # Reading two numbers through torch takes as long as a small product.
    work = (int(ends[-1] - ends[0]) + len(ends)) * max(width, 8)
    return balanced_bounds(rowptr, num_tasks(work))


def column_tiles(width: int, itemsize: int) -> list[slice]:
    """Ranges of columns that fit the registers, cut at cache lines where there are several."""
    count, line = -(-width * itemsize // (REGISTERS * vector_bytes())), 64 // itemsize
    step = -(-width // (count * line)) * line if count else 1
    return [slice(at, at + step) for at in range(0, width, step)]


def ahead(col: Array, entry: Value, end: Value, row_bytes: int) -> Value:
    """The column whose row to prefetch while `entry` is worked on."""
    return col[(entry + max(4, min(64, PREFETCH_BYTES // row_bytes))).min(end - 1)]


@Kernel
def _spmm(
    k: Builder,
    start: Value,
    stop: Value,
    begins: Array,
    ends: Array,
    col: Array,
    values: Array | None,
    row_scale: Array | None,
    col_scale: Array | None,
    diagonal: Array | None,
    first_row: Value,
    x: Array,
    out: Array,
    *,
    width: int,
    accumulate: bool,
) -> None:
    tile, end, row_bytes = Vectors(k, width, out.element), ends[stop - 1], width * x.dtype.itemsize
    far = row_bytes > 64 and not is_zen()  # Intel's first level waits for a dozen lines at most.
    with k.loop(start, stop) as i:
        sums = tile.variables(0.0)

        def add(j: Value, weight: Value) -> None:
            weight = weight if col_scale is None else weight * col_scale[j]
            for total, vector in zip(sums, tile.load(x.row(j)), strict=True):
                total.value += vector * weight

        with k.loop(begins[i], ends[i]) as entry:
            later = ahead(col, entry, end, row_bytes // 4 if far else row_bytes)
            x.row(later).prefetch(width, level=1 + far)
            if col_scale is not None:
                col_scale.at(later).prefetch(1)
            add(col[entry], k.constant(1.0, out.element) if values is None else values[entry])
        if diagonal is not None:
            add(first_row + i, diagonal[i])
        result = [
            total.value if row_scale is None else total.value * row_scale[i] for total in sums
        ]
        if accumulate:
            result = [a + b for a, b in zip(result, tile.load(out.row(i)), strict=True)]
        tile.store(out.row(i), result)


@Kernel
def _pack(
    k: Builder, start: Value, stop: Value, x: Array, scale: Array | None, out: Array, *, width: int
) -> None:
    tile = Vectors(k, width, out.element)
    with k.loop(start, stop) as i:
        x.row(i + 16).prefetch(width)
        tile.store(out.row(i), [v if scale is None else v * scale[i] for v in tile.load(x.row(i))])


def copy_rows(x: Tensor, scale: Tensor | None, out: Tensor) -> None:
    _pack(even_bounds(len(x), x.numel()), x, scale, out, width=x.size(1))


def product(a: Matrix) -> Product:
    sieve, rows, diagonal = Sieve(a), a.of_rows(a.row_scale), a.of_rows(a.diagonal)

    @cache
    def bounds(tasks: int) -> list[int]:
        return sorted(set(balanced_bounds(a.rowptr, tasks)))

    def multiply(x: Tensor, out: Tensor, accumulate: bool) -> None:
        if out.numel() == 0:
            return
        work = (len(sieve.col) + len(out)) * min(max(x.size(1), 8), 64)
        entries = sieve(x, bounds(num_tasks(work)))
        tiles, buffer = column_tiles(x.size(1), out.itemsize), None
        often = x.nbytes >= PACK_BYTES and entries.number >= PACK_DEGREE * len(x)
        step = 64 // x.itemsize if a.low_memory else tile_width(x.itemsize)
        narrow = step > 64 // x.itemsize and x.size(1) <= step // 2  # Little to gain by aligning.
        if often and x.dtype == out.dtype and not (narrow and a.col_scale is None):
            tiles = [slice(at, at + step) for at in range(0, x.size(1), step)]
            buffer = memory.empty((len(x), aligned(min(step, x.size(1)), x.itemsize)), x)
        for columns in tiles:
            part, place = (x, out) if len(tiles) == 1 else (x[:, columns], out[:, columns])
            scale = a.col_scale
            width = part.size(1)
            if buffer is not None:
                copy_rows(part, scale, buffer)
                part, scale = buffer, None
            matrix = (*entries[2:], rows, scale, diagonal, a.first_row)
            _spmm(entries.bounds, *matrix, part, place, width=width, accumulate=accumulate)

    return multiply


def tile_width(itemsize: int) -> int:
    """How many columns are packed at a time."""
    return 64 // itemsize * (1 if is_zen() else PACK_LINES)


def aligned(width: int, itemsize: int) -> int:
    """The least distance between rows at which none touches more cache lines than it must."""
    half = 32 // itemsize
    return 1 << (width - 1).bit_length() if width < half else -(-width // half) * half


@Kernel
def _sddmm(
    k: Builder,
    start: Value,
    stop: Value,
    rowptr: Array,
    col: Array,
    left: Array,
    right: Array,
    out: Array,
    *,
    width: int,
) -> None:
    tile, end = Vectors(k, width, out.element), rowptr[stop]
    with k.loop(start, stop) as i:
        own = tile.load(left.row(i))
        with k.loop(rowptr[i], rowptr[i + 1]) as entry:
            right.row(ahead(col, entry, end, width * right.dtype.itemsize)).prefetch(width)
            other = tile.load(right.row(col[entry]))
            out[entry] += tile.dot(own, other)


def sddmm(a: Matrix, left: Tensor, right: Tensor, out: Tensor) -> None:
    for columns in column_tiles(left.size(1), out.itemsize):
        part = left[:, columns]
        bounds = row_bounds(a.rowptr, part.size(1))
        _sddmm(bounds, a.rowptr, a.col, part, right[:, columns], out, width=part.size(1))


@Kernel
def _count(
    k: Builder,
    start: Value,
    stop: Value,
    row: Array,
    col: Array,
    shift: Array | None,
    cursor: Array,
    out_col: Array | None,
    out_order: Array | None,
) -> None:
    with k.loop(start, stop) as entry:
        key = row[entry] if shift is None else row[entry] + shift[col[entry]]
        slot = cursor[key]
        cursor[key] = slot + 1
        if out_col is not None:
            out_col[slot] = col[entry]
        if out_order is not None:
            out_order[slot] = entry


def compress(
    row: Tensor, col: Tensor, num_rows: int, shift: Tensor | None, order_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    row, col, everything = row.contiguous(), col.contiguous(), [0, row.numel()]
    rowptr = torch.zeros(num_rows + 1, dtype=torch.int64, device=row.device)
    _count(everything, row, col, shift, rowptr[1:], None, None)
    rowptr.cumsum_(0)
    out_col = memory.empty(col.shape, col, torch.int32)
    order = None if order_dtype is None else memory.empty(col.shape, col, order_dtype)
    _count(everything, row, col, shift, rowptr.clone(), out_col, order)
    return rowptr, out_col, order


@Kernel
def _expand(k: Builder, start: Value, stop: Value, rowptr: Array, out: Array) -> None:
    with k.loop(start, stop) as i, k.loop(rowptr[i], rowptr[i + 1]) as entry:
        out[entry] = i


def expand(rowptr: Tensor, count: int) -> Tensor:
    out = memory.empty((count,), rowptr, torch.int32)
    _expand(row_bounds(rowptr, 1), rowptr, out)
    return out
