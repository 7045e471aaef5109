"""Sparse products through torch's CSR operations, which call cuSPARSE on CUDA."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..matrix import Matrix, Product, sum_dtype
from ..memory import preparing
from .csr import expand

# The entries of one call. cuSPARSE fails just short of 2**31, and this bounds the temporaries.
MAX_ENTRIES = 1 << 25
ALIGNMENT = 16  # In bytes. Some of cuSPARSE's kernels read vectors without looking at the address.

_patterns = WeakIdKeyDictionary()  # From a matrix's `col` to the chunks of its ranges of rows.


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it, that is contiguous and starts at a whole vector."""
    if x.is_contiguous() and x.storage_offset() * x.itemsize % ALIGNMENT == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


class _Chunk(NamedTuple):
    """Some `entries` as a CSR without repeats, for which cuSPARSE promises no result."""

    rows: slice
    entries: slice
    rowptr: Tensor
    col: Tensor
    places: Tensor | None  # Of the entries in `col`, unless they are its own.

    def csr(self, values: Tensor, num_cols: int) -> Tensor:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
            size = (self.rowptr.numel() - 1, num_cols)
            return torch.sparse_csr_tensor(
                self.rowptr, self.col, values, size, check_invariants=False
            )


def _chunk(a: Matrix, start: int, stop: int) -> _Chunk:
    """A long row may span several chunks, since products accumulate."""
    bounds = a.rowptr.new_tensor([start + 1, stop])
    below, bottom = torch.searchsorted(a.rowptr, bounds).tolist()
    rowptr = a.rowptr[below - 1 : bottom + 1].clamp(start, stop) - start
    row, col, places = expand(rowptr, stop - start), a.col.detach()[start:stop], None
    if not bool(((col[1:] > col[:-1]) | (row[1:] > row[:-1])).all()):
        keys, places = torch.unique((row.long() << 32).add_(col), return_inverse=True)
        rowptr = torch.searchsorted(keys, torch.arange(len(rowptr), device=keys.device) << 32)
        col, places = (keys & 0xFFFFFFFF).int(), places.int()
    return _Chunk(slice(below - 1, bottom), slice(start, stop), rowptr.int(), aligned(col), places)


def _chunks(a: Matrix) -> list[_Chunk]:
    """Every read on the host happens here, once for a graph, whatever its weights."""
    known, key = _patterns.setdefault(a.col, {}), (a.rowptr.data_ptr(), a.num_rows)
    if key not in known:
        first, last = int(a.rowptr[0]), int(a.rowptr[-1])
        starts = range(first, last, MAX_ENTRIES)
        with preparing():  # Holding `rowptr` keeps its address from being reused.
            known[key] = a.rowptr, [_chunk(a, at, min(at + MAX_ENTRIES, last)) for at in starts]
    return known[key][1]


def _values(a: Matrix, chunk: _Chunk) -> Tensor:
    """The chunk's entries, scales included."""
    count = chunk.entries.stop - chunk.entries.start
    if a.values is None:
        values = torch.ones(count, device=a.col.device, dtype=torch.float32)
    else:
        values = a.values[chunk.entries]
    if chunk.places is not None:
        values = values.new_zeros(chunk.col.shape).index_add_(0, chunk.places, values)
    if (scale := a.of_rows(a.row_scale)) is not None:
        values = values * scale[chunk.rows].index_select(0, expand(chunk.rowptr, len(values)))
    if a.col_scale is not None:
        values = values * a.col_scale.index_select(0, chunk.col)
    return aligned(values)


def product(a: Matrix) -> Product:
    with preparing():
        chunks = [(chunk, _values(a, chunk)) for chunk in _chunks(a)]
    diagonal = a.of_rows(a.diagonal)
    for scale in (a.row_scale, a.col_scale):
        if diagonal is not None and scale is not None:
            diagonal = diagonal * scale[a.first_row :][: a.num_rows]

    def add_product(x: Tensor, out: Tensor, accumulate: bool) -> None:
        if not accumulate:
            out.zero_()
        if out.numel() == 0:
            return
        x = aligned(x.to(out.dtype))
        if diagonal is not None:
            out.addcmul_(x[a.first_row :][: a.num_rows], diagonal[:, None])
        for chunk, values in chunks:
            sums = aligned(rows := out[chunk.rows])
            torch.addmm(sums, chunk.csr(values.to(x.dtype), x.size(0)), x, out=sums)
            if sums is not rows:
                rows.copy_(sums)

    def multiply(x: Tensor, out: Tensor, accumulate: bool) -> None:
        sums = out.to(sum_dtype(out.dtype))  # torch would keep its sums in a half type.
        add_product(x, sums, accumulate)
        if sums is not out:
            out.copy_(sums)

    return multiply


def sddmm(a: Matrix, left: Tensor, right: Tensor, out: Tensor) -> None:
    if left.size(1) == 0:
        return
    left, right = left.to(out.dtype), aligned(right.to(out.dtype))
    with torch.autocast(out.device.type, enabled=False):
        for chunk in _chunks(a):
            pattern = chunk.csr(out.new_zeros(chunk.col.shape), right.size(0))
            found = torch.sparse.sampled_addmm(pattern, aligned(left[chunk.rows]), right.t())
            values, places = found.values(), chunk.places
            out[chunk.entries] = values if places is None else values.index_select(0, places)
