"""Reductions over each row's neighbours in Triton: the SpMM, the maximum and its ties.

A program takes `R` segments and `C` columns. Each thread holds one 16-byte vector of a row, so no
sum crosses threads inside the loop. Strides are compile-time constants, or Triton would emit
scalar loads.
"""
# Triton reads annotations as its own, so the kernels' run-time arguments have none.
# mypy: allow-untyped-defs

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..matrix import Matrix, Product, sum_dtype
from .compiler import cdiv, launch, power_of_two
from .segments import Segments, segments_of

VECTOR = 16  # Bytes that a thread loads at once.
SECTOR = 32  # Bytes that the cache moves at once. Packed rows are padded to them.
# From this many entries for each row of `x`, it pays to copy `x`: to align its rows, or to spare
# each entry the load of a scale.
ALIGN_DEGREE, SCALE_DEGREE = 4, 32
PACK_ENTRIES = 1 << 19  # With fewer, one more launch costs more than it saves.


class SpmmBlock(NamedTuple):
    segments: int
    lanes: int  # How many entries of one segment are read side by side.
    columns: int
    unroll: int
    warps: int


def tile_for(width: int, itemsize: int) -> SpmmBlock:
    """The settings that won a sweep on an H100."""
    vector = VECTOR // itemsize
    columns = min(16 * vector, power_of_two(width))
    threads = max(1, columns // vector)  # For one row of `x`.
    if threads >= 8:
        return SpmmBlock(128 // threads, 1, columns, unroll=4, warps=4)
    return SpmmBlock(max(1, 4 // max(2, threads)), 8, columns, unroll=4, warps=1)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def fold(totals, AXIS: tl.constexpr, REDUCE: tl.constexpr):
    if REDUCE == "max":
        has_nan = tl.max((totals != totals).to(tl.int32), AXIS) > 0
        total = tl.where(has_nan, float("nan"), tl.max(totals, AXIS))
    else:
        total = tl.sum(totals, AXIS)
    return total


@triton.jit
def _finish(
    total, i, c, mask, x, row_scale, col_scale, diagonal, first_row, out,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    """Applies the diagonal and the scale of the rows `i`, and stores them."""
    node = first_row + i
    if diagonal is not None:
        factor = tl.load(diagonal + node)
        if col_scale is not None:
            factor *= tl.load(col_scale + node)
        total += factor * tl.load(x + node * X_STRIDE + c, mask, 0.0).to(total.dtype)
    if row_scale is not None:
        total *= tl.load(row_scale + node)
    if ACCUMULATE:
        total += tl.load(out + i * OUT_STRIDE + c, mask, 0.0).to(total.dtype)
    tl.store(out + i * OUT_STRIDE + c, total, mask)


@triton.jit(do_not_specialize=["count", "first_row"])
def reduce_kernel(
    start, length, row, slot, count, col, values, own, weight, scratch,
    x, row_scale, col_scale, diagonal, first_row, out,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
    REDUCE: tl.constexpr, WIDTH: tl.constexpr, READ: tl.constexpr, VALUE_STRIDE: tl.constexpr,
    R: tl.constexpr, G: tl.constexpr, C: tl.constexpr, U: tl.constexpr,
):  # fmt: skip
    """`REDUCE` is "sum", "max" or "ties". The rows of `x` can be read up to column `READ`."""
    real: tl.constexpr = scratch.dtype.element_ty
    nothing: tl.constexpr = float("-inf") if REDUCE == "max" else 0.0
    lane = tl.arange(0, R * G)
    s = tl.program_id(0) * R + lane // G
    c = (tl.program_id(1) * C + tl.arange(0, C))[None, :]
    first = tl.load(start + s, s < count, 0) + lane % G
    n = tl.load(length + s, s < count, 0) - lane % G
    if REDUCE == "ties":
        owner = tl.load(row + s, s < count, 0).to(tl.int64)[:, None]
        mine = tl.load(own + owner * X_STRIDE + c, c < READ, 0.0).to(real)

    total = tl.full([R * G, C], nothing, real)
    for k in range(0, tl.max(n), U * G):
        for u in tl.static_range(U):
            ok = k + u * G < n
            entry = first + k + u * G
            j = tl.load(col + entry, ok, 0).to(tl.int64)
            there = j[:, None] * X_STRIDE + c
            mask = ok[:, None] & (c < READ)
            part = tl.load(x + there, mask, nothing).to(real)
            if REDUCE == "max":
                total = larger(total, part)
            elif REDUCE == "ties":
                if weight is not None:
                    total += tl.where(part == mine, tl.load(weight + there, mask, 0.0), 0.0)
                else:
                    total += tl.where(mask & (part == mine), 1.0, 0.0)
            else:
                if values is not None:
                    part *= tl.load(values + entry * VALUE_STRIDE, ok, 0.0)[:, None]
                if col_scale is not None:
                    part *= tl.load(col_scale + j, ok, 0.0)[:, None]
                total += part
    if G > 1:
        total = fold(tl.reshape(total, [R, G, C]), 1, REDUCE)

    s = (tl.program_id(0) * R + tl.arange(0, R))[:, None]
    i = tl.load(row + s, s < count, 0).to(tl.int64)
    piece = tl.load(slot + s, s < count, -1).to(tl.int64)
    if REDUCE == "max":
        total = tl.where(tl.load(length + s, s < count, 0) > 0, total, 0.0)
    tl.store(scratch + piece * READ + c, total, (piece >= 0) & (c < READ))
    whole = (s < count) & (piece < 0) & (c < WIDTH)
    _finish(
        total, i, c, whole, x, row_scale, col_scale, diagonal, first_row, out,
        X_STRIDE, OUT_STRIDE, ACCUMULATE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_row"])
def join_kernel(
    cut_row, cut_ptr, scratch, x, row_scale, col_scale, diagonal, first_row, out,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
    REDUCE: tl.constexpr, WIDTH: tl.constexpr, READ: tl.constexpr,
):  # fmt: skip
    """Joins the pieces of one cut row, for 64 columns."""
    nothing: tl.constexpr = float("-inf") if REDUCE == "max" else 0.0
    cut = tl.program_id(0)
    c = tl.program_id(1) * 64 + tl.arange(0, 64)
    last = tl.load(cut_ptr + cut + 1)
    totals = tl.full([8, 64], nothing, scratch.dtype.element_ty)
    for at in range(tl.load(cut_ptr + cut), last, 8):
        piece = (at + tl.arange(0, 8)).to(tl.int64)[:, None]
        mask = (piece < last) & (c < READ)[None, :]
        part = tl.load(scratch + piece * READ + c[None, :], mask, nothing)
        totals = larger(totals, part) if REDUCE == "max" else totals + part
    i = tl.load(cut_row + cut).to(tl.int64)
    _finish(
        fold(totals, 0, REDUCE), i, c, c < WIDTH, x, row_scale, col_scale, diagonal, first_row,
        out, X_STRIDE, OUT_STRIDE, ACCUMULATE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def pack_kernel(
    x, scale, out, count, STRIDE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr
):
    at = tl.program_id(0).to(tl.int64) * 2048
    ahead = (at % PADDED).to(tl.int32) + tl.arange(0, 2048)
    i = at // PADDED + ahead // PADDED
    c = ahead % PADDED
    part = tl.load(x + i * STRIDE + c, (i < count) & (c < WIDTH), 0.0)
    if scale is not None:
        part *= tl.load(scale + i, i < count, 0.0)
    tl.store(out + at + tl.arange(0, 2048), part, i < count)


def packed(x: Tensor, width: int, scale: Tensor | None = None) -> Tensor:
    """A contiguous copy of `x * scale[:, None]`, with zeros up to column `width`."""
    out = x.new_empty(x.size(0), width)
    grid = (cdiv(out.numel(), 2048),)
    launch(pack_kernel, grid, x, scale, out, x.size(0), x.stride(0), x.size(1), width)
    return out


def padded_width(x: Tensor) -> int:
    step = (SECTOR if x.size(1) * x.itemsize > VECTOR else VECTOR) // x.itemsize
    return cdiv(x.size(1), step) * step


def is_aligned(x: Tensor) -> bool:
    """Whether its rows can be loaded as whole vectors, or are too short to gain by that."""
    sizes = (x.data_ptr(), x.stride(0) * x.itemsize, x.size(1) * x.itemsize)
    return x.size(1) <= 2 or all(size % VECTOR == 0 for size in sizes)


def copying_pays(a: Matrix, segments: Segments, x: Tensor, degree: int) -> bool:
    entries = segments.entries.stop - segments.entries.start
    return not a.low_memory and entries >= max(PACK_ENTRIES, degree * x.size(0))


def spmm(
    a: Matrix, fallback: Callable[[], Product], x: Tensor, out: Tensor, accumulate: bool
) -> None:
    if out.numel() == 0:
        return
    segments = segments_of(a)
    scale = a.col_scale if x.itemsize > 2 else None  # A half type would round the scaled values.
    aligns = not is_aligned(x) and copying_pays(a, segments, x, ALIGN_DEGREE)
    if aligns or (scale is not None and copying_pays(a, segments, x, SCALE_DEGREE)):
        x = packed(x, padded_width(x), scale)
        a = a if scale is None else a._replace(col_scale=None)
    _reduce("sum", a, segments, x, out, accumulate=accumulate)


def maximum(a: Matrix, x: Tensor, out: Tensor) -> None:
    if out.numel() == 0:
        return
    segments = segments_of(a)
    if not is_aligned(x) and copying_pays(a, segments, x, ALIGN_DEGREE):
        x = packed(x, padded_width(x))
    _reduce("max", a, segments, x, out)


def sum_ties(a: Matrix, own: Tensor, other: Tensor, weight: Tensor | None, out: Tensor) -> None:
    if out.numel() == 0:
        return
    segments = segments_of(a)
    aligns = not is_aligned(other) and copying_pays(a, segments, other, ALIGN_DEGREE)

    def laid_out(x: Tensor) -> Tensor:
        """The three inputs share one stride."""
        return packed(x, padded_width(other)) if aligns else x.contiguous()

    weight = None if weight is None else laid_out(weight)
    _reduce("ties", a, segments, laid_out(other), out, own=laid_out(own), weight=weight)


def _reduce(
    reduce: str,
    a: Matrix,
    segments: Segments,
    x: Tensor,
    out: Tensor,
    accumulate: bool = False,
    own: Tensor | None = None,
    weight: Tensor | None = None,
) -> None:
    """`x` has at least the columns of `out`."""
    width, read = out.size(1), x.size(1)
    scratch = segments.scratch(out, read, dtype=sum_dtype(x.dtype))
    finish = (x, a.row_scale, a.col_scale, a.diagonal, a.first_row, out)
    constants = (x.stride(0), out.stride(0), accumulate, reduce, width, read)

    def join(rows: int) -> None:
        cuts = (segments.cut_row, segments.cut_ptr, scratch)
        launch(join_kernel, (rows, cdiv(width, 64)), *cuts, *finish, *constants, num_warps=1)

    if accumulate and segments.num_pieces:
        join(0)  # If it cannot be compiled, nothing must have been added yet.
    tile = tile_for(read, x.itemsize)
    launch(
        reduce_kernel,
        # One tile of columns ends before the next begins, so more of its rows stay in cache.
        (cdiv(segments.total, tile.segments), cdiv(read, tile.columns)),
        *segments.arguments,
        *(a.col, a.values, own, weight, scratch),
        *finish,
        *constants,
        1 if a.values is None else a.values.stride(0),
        *tile[:4],
        num_warps=tile.warps,
    )
    if segments.num_pieces:
        join(segments.cut_row.numel())


def join_pieces(segments: Segments, scratch: Tensor, out: Tensor, how: str = "sum") -> None:
    """Writes the sum or maximum of each cut row's pieces to `out`. All is contiguous."""
    if segments.num_pieces:
        width = out.shape[1:].numel()
        grid = (segments.cut_row.numel(), cdiv(width, 64))
        finish = (None, None, None, None, 0, out)
        constants = (0, width, False, how, width, width)
        cuts = (segments.cut_row, segments.cut_ptr, scratch)
        launch(join_kernel, grid, *cuts, *finish, *constants, num_warps=1)
