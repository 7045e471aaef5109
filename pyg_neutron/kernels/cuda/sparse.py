"""Sparse products through torch's CSR operations, which call cuSPARSE on CUDA."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..matrix import Matrix, Product, sum_dtype

# Each call takes at most this many entries, so its indices fit 32 bits.
MAX_ENTRIES = 2**31 - 1


def readable(x: Tensor) -> Tensor:
    """torch's CSR product rounds its result to the input's type, so half types are widened."""
    return x.to(sum_dtype(x.dtype)).contiguous()


class _Chunk(NamedTuple):
    rows: slice
    entries: slice
    rowptr: Tensor


def _chunks(a: Matrix) -> Iterator[_Chunk]:
    """Ranges of entries. A long row may span several, since products accumulate."""
    first, last = int(a.rowptr[0]), int(a.rowptr[-1])
    if first == last:
        return
    # With repeated edges a small matrix can have more entries than cells, which cuSPARSE refuses.
    columns = int(a.col[first:last].max()) + 1
    crowded = int(a.rowptr.diff().max()) > columns
    step = min(MAX_ENTRIES, columns) if crowded else MAX_ENTRIES
    for start in range(first, last, step):
        stop = min(start + step, last)
        top = int(torch.searchsorted(a.rowptr, start, right=True)) - 1
        bottom = int(torch.searchsorted(a.rowptr, stop))
        rowptr = (a.rowptr[top : bottom + 1].clamp(start, stop) - start).int()
        yield _Chunk(slice(top, bottom), slice(start, stop), rowptr)


def _csr(chunk: _Chunk, col: Tensor, values: Tensor, num_cols: int) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        size = (chunk.rowptr.numel() - 1, num_cols)
        return torch.sparse_csr_tensor(
            chunk.rowptr, col[chunk.entries], values, size, check_invariants=False
        )


def _values(a: Matrix, chunk: _Chunk) -> Tensor:
    """The chunk's entries, scales included."""
    col = a.col[chunk.entries]
    values = torch.ones(col.shape, device=col.device, dtype=torch.float32)
    if a.values is not None:
        values = a.values[chunk.entries]
    if (scale := a.of_rows(a.row_scale)) is not None:
        values = values * scale[chunk.rows].index_select(0, expand(chunk.rowptr, col.numel()))
    if a.col_scale is not None:
        values = values * a.col_scale.index_select(0, col)
    return values


def product(a: Matrix) -> Product:
    # Every read on the host happens here, so that `multiply` never waits for the device.
    chunks = [(chunk, _values(a, chunk)) for chunk in _chunks(a)]
    diagonal = a.of_rows(a.diagonal)
    for scale in (a.row_scale, a.col_scale):
        if diagonal is not None and scale is not None:
            diagonal = diagonal * scale[a.first_row :][: a.num_rows]

    def multiply(x: Tensor, out: Tensor, accumulate: bool) -> None:
        if not accumulate:
            out.zero_()
        if out.numel() == 0:
            return
        if diagonal is not None:
            out.addcmul_(x[a.first_row :][: a.num_rows], diagonal[:, None])
        for chunk, values in chunks:
            rows = out[chunk.rows]
            torch.addmm(rows, _csr(chunk, a.col, values.to(x.dtype), x.size(0)), x, out=rows)

    return multiply


def sddmm(a: Matrix, left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.size(1) == 0:
        return
    with torch.autocast(out.device.type, enabled=False):
        for chunk in _chunks(a):
            pattern = _csr(chunk, a.col, out[chunk.entries], right.size(0))
            sampled = torch.sparse.sampled_addmm(pattern, left[chunk.rows], right.t())
            out[chunk.entries] = sampled.values()


def compress(
    row: Tensor, col: Tensor, num_rows: int, shift: Tensor | None, order_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    keys, order = (row if shift is None else row + shift.index_select(0, col)).sort(stable=True)
    rowptr = torch.searchsorted(
        keys, torch.arange(num_rows + 1, device=row.device, dtype=keys.dtype)
    )
    return rowptr, col[order].int(), None if order_dtype is None else order.to(order_dtype)


def expand(rowptr: Tensor, count: int) -> Tensor:
    return torch.repeat_interleave(rowptr.diff(), output_size=count).int()
