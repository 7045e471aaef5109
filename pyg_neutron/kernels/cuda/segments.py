"""Cuts the rows of a CSR into *segments*, which are the Triton kernels' units of work.

A segment is a row, or a piece of a long one. Segments of like length stand side by side, and a
program walks several of them in step. So a hub costs no more than its edges. The pieces of a cut
row meet in a second, small pass, which needs no atomics: two runs give the same bits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..matrix import Matrix
from ..memory import preparing

WINDOW = 2048  # Segments are sorted by length within windows, which keeps the order of the rows.

_known = WeakIdKeyDictionary()  # From the storage of a `rowptr` to the segments of its ranges.


class Segments(NamedTuple):
    """The four arrays at the start have a value for each segment, in the order of their visit."""

    start: Tensor  # Its first entry.
    length: Tensor
    row: Tensor
    # The pieces of cut rows are numbered from 0 up, and whole rows from -1 down. These numbers
    # follow the rows, whatever the order of the visit.
    slot: Tensor
    cut_row: Tensor  # The rows that are cut.
    cut_ptr: Tensor  # Their ranges of slots.
    num_pieces: int
    entries: slice  # Those of all rows.
    is_ordered: bool

    @property
    def total(self) -> int:
        return self.row.numel()

    @property
    def arguments(self) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        """What every kernel over segments takes first."""
        return self.start, self.length, self.row, self.slot, self.total

    def scratch(self, like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
        """A buffer with a row for each piece of a cut row."""
        return like.new_empty((max(1, self.num_pieces), *shape), dtype=dtype)


def segment_limit(entries: int) -> int:
    """The most entries in a segment. On an H100, 64 was best at 2 million and 512 at 100."""
    return min(512, max(64, 1 << round(math.log2(1 + math.sqrt(entries) / 22))))


def segments_of(a: Matrix) -> Segments:
    """They are built once for a range of rows, and again if the rows get an order."""
    known = _known.setdefault(a.rowptr.untyped_storage(), {})
    key = (a.rowptr.storage_offset(), a.num_rows)
    groups = None if a.order is None else a.order.groups
    if key not in known or (groups is not None and not known[key].is_ordered):
        with preparing():
            known[key] = _build(a.rowptr, a.of_rows(groups))
    return known[key]


def _build(rowptr: Tensor, groups: Tensor | None) -> Segments:
    first, last = torch.stack([rowptr[0], rowptr[-1]]).tolist()
    limit = segment_limit(last - first)
    degree = rowptr.diff()
    cut_row = (degree > limit).nonzero().view(-1)
    place = torch.arange(len(degree), device=rowptr.device)
    row, start, length, slot = place, rowptr[:-1], degree, -1 - place
    cut_ptr = rowptr.new_zeros(len(cut_row) + 1)
    num_pieces = 0

    if len(cut_row) > 0:
        pieces = ((degree + limit - 1) // limit).clamp_(min=1)
        cut_ptr[1:] = pieces[cut_row].cumsum(0)
        num_pieces = int(cut_ptr[-1])
        count = len(degree) - len(cut_row) + num_pieces
        place = torch.arange(count, device=rowptr.device)
        row = torch.repeat_interleave(pieces, output_size=count)
        offset = (place - (pieces.cumsum(0) - pieces)[row]) * limit
        start = rowptr[row] + offset
        length = (degree[row] - offset).clamp_(max=limit)
        is_piece = degree[row] > limit
        slot = torch.where(is_piece, is_piece.cumsum(0) - 1, -(~is_piece).cumsum(0))

    visit = place if groups is None else groups[row].argsort(stable=True)
    visit = visit[(place // WINDOW * (limit + 1) - length[visit]).argsort(stable=True)]
    return Segments(
        start=start[visit],
        length=length[visit].int(),
        row=row[visit].int(),
        slot=slot[visit].int(),
        cut_row=cut_row.int(),
        cut_ptr=cut_ptr.int(),
        num_pieces=num_pieces,
        entries=slice(first, last),
        is_ordered=groups is not None,
    )
