"""Drops the entries of a sparse product that name a row of zeros.

Where a loss reads few nodes, most rows of the gradient are zero. Each product looks afresh at which
those are, and adding zeros changes no bit, so nothing is assumed about the mask.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .. import memory
from ..matrix import Matrix
from .jit import Kernel, Vectors, even_bounds
from .language import I64, Array, Builder, Value, Variable

LEAST_ENTRIES, SAMPLES = 1 << 18, 256
# Dropping pays from about this share of the entries, if those outnumber the rows to be scanned.
LEAST_SHARE = 0.2


class Entries(NamedTuple):
    """Row `i` has `begins[i]` to `ends[i]`. There may be gaps at the `bounds` of the threads."""

    bounds: list[int]
    number: int
    begins: Tensor
    ends: Tensor
    col: Tensor
    values: Tensor | None


@Kernel
def _mark(
    k: Builder, start: Value, stop: Value, x: Array, scale: Array | None, used: Array, width: Value,
    *, most: int,
) -> None:  # fmt: skip
    tile = Vectors(k, most, x.element)
    with k.loop(start, stop) as i:
        found = Variable(k.constant(0, I64))
        with k.loop(0, width, most, until=lambda: found.value > 0) as at:
            flags = tile.fill(0.0)[0]
            for vector in tile.load(x.row(i).at(at.min(width - most))):
                scaled = vector if scale is None else vector * scale[i]
                flags = flags.where(scaled.equals(0.0), 1.0)  # NaN counts as a value.
            found.value = flags.sum().to(I64).min(1)
        used[i] = found.value


@Kernel
def _drop(
    k: Builder, start: Value, stop: Value, rowptr: Array, col: Array, values: Array | None,
    used: Array, begins: Array, ends: Array, out_col: Array, out_values: Array | None,
) -> None:  # fmt: skip
    place = Variable(rowptr[start] - rowptr[0])
    with k.loop(start, stop) as i:
        begins[i] = place.value
        with k.loop(rowptr[i], rowptr[i + 1]) as entry:
            j = col[entry]
            out_col[place.value], kept = j, used[j]
            if values is not None and out_values is not None:
                out_values[place.value] = weight = values[entry]
                kept = kept.where((weight * 0.0).equals(0.0), 1)  # Zero times inf is NaN.
            place.value += kept
        ends[i] = place.value


def _marked(x: Tensor, scale: Tensor | None, rows: slice) -> Tensor:
    used, part = x.new_zeros(len(x), dtype=torch.uint8), x[rows]
    arguments = (part, None if scale is None else scale[rows], used[rows], x.size(1))
    _mark(even_bounds(len(part), part.numel()), *arguments, most=min(x.size(1), 48))
    return used


def used_rows(x: Tensor) -> Tensor | None:
    """`Matrix.used`, for many products with one `x`, if enough of its rows are zero."""
    sample = x[:: max(1, len(x) // SAMPLES)]
    if float(sample.any(1).float().mean()) > 1 - LEAST_SHARE:
        return None
    return _marked(x, None, slice(None))


class Sieve:
    """Finds the entries of `a` that count, and keeps them while the same rows are zero."""

    def __init__(self, a: Matrix) -> None:
        self.a, self.col = a, a.col[int(a.rowptr[0]) : int(a.rowptr[-1])]
        self.ends = a.rowptr[1:]
        self.last: tuple[Tensor, Entries] | None = None

    @cached_property
    def named(self) -> slice:
        """The range of `x` that the entries name. Its other rows may not have arrived yet."""
        lowest, highest = self.col.aminmax()
        return slice(int(lowest), int(highest) + 1)

    def __call__(self, x: Tensor, bounds: list[int]) -> Entries:
        a, count, share = self.a, self.col.numel(), 0.0
        if count >= LEAST_ENTRIES and not a.low_memory:
            sample = self.col[:: max(1, count // SAMPLES)]
            share = 1 - float(x.index_select(0, sample).any(1).sum()) / len(sample)
        pays = share >= LEAST_SHARE and share * count >= self.named.stop - self.named.start
        if (used := _marked(x, a.col_scale, self.named) if pays else a.used) is None:
            return Entries(bounds, count, a.rowptr, self.ends, a.col, a.values)
        if (last := self.last) is not None and torch.equal(last[0], used):
            return last[1]
        self.last = last = None
        begins, ends = a.rowptr.new_empty(2, a.num_rows)
        col = memory.empty((count,), a.col)
        values = None if a.values is None else memory.empty((count,), a.values)
        _drop(bounds, a.rowptr, a.col, a.values, used, begins, ends, col, values)
        found = Entries(bounds, int(ends.sum() - begins.sum()), begins, ends, col, values)
        self.last = (used, found)
        return found
