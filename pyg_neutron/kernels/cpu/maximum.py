"""The maximum over each node's neighbours, and its gradient, on CPU."""

from __future__ import annotations

import math

from torch import Tensor

from ..matrix import Matrix
from .jit import Kernel, Vectors
from .language import Array, Builder, Value
from .sparse import ahead, column_tiles, row_bounds


@Kernel
def _maximum(
    k: Builder,
    start: Value,
    stop: Value,
    rowptr: Array,
    col: Array,
    x: Array,
    out: Array,
    *,
    width: int,
) -> None:
    tile, end = Vectors(k, width, out.element), rowptr[stop]
    with k.loop(start, stop) as i:
        peaks = tile.variables(-math.inf)
        with k.loop(rowptr[i], rowptr[i + 1]) as entry:
            x.row(ahead(col, entry, end, width * x.dtype.itemsize)).prefetch(width)
            for peak, vector in zip(peaks, tile.load(x.row(col[entry])), strict=True):
                # A NaN, which does not equal itself, becomes the maximum.
                peak.value = vector.max(peak.value).where(vector.equals(vector), vector)
        tile.store(out.row(i), [peak.value.where(rowptr[i] < rowptr[i + 1], 0.0) for peak in peaks])


def maximum(a: Matrix, x: Tensor, out: Tensor) -> None:
    rowptr, col = a.rowptr, a.col
    for columns in column_tiles(x.size(1), out.itemsize):
        part = x[:, columns]
        _maximum(
            row_bounds(rowptr, part.size(1)), rowptr, col, part, out[:, columns], width=part.size(1)
        )


@Kernel
def _sum_ties(
    k: Builder, start: Value, stop: Value, rowptr: Array, col: Array, own: Array, other: Array,
    weight: Array | None, out: Array, *, width: int,
) -> None:  # fmt: skip
    tile, end = Vectors(k, width, out.element), rowptr[stop]
    with k.loop(start, stop) as i:
        mine, totals = tile.load(own.row(i)), tile.variables(0.0)
        with k.loop(rowptr[i], rowptr[i + 1]) as entry:
            for x in (other, weight):
                if x is not None:
                    x.row(ahead(col, entry, end, 2 * width * x.dtype.itemsize)).prefetch(width)
            weights = tile.fill(1.0) if weight is None else tile.load(weight.row(col[entry]))
            for total, a, b, w in zip(
                totals, mine, tile.load(other.row(col[entry])), weights, strict=True
            ):
                total.value += w.where(a.equals(b), 0.0)
        tile.store(out.row(i), [total.value for total in totals])


def sum_ties(a: Matrix, own: Tensor, other: Tensor, weight: Tensor | None, out: Tensor) -> None:
    for columns in column_tiles(own.size(1), 2 * out.itemsize):
        parts = [None if x is None else x[:, columns] for x in (own, other, weight, out)]
        width = own[:, columns].size(1)
        _sum_ties(row_bounds(a.rowptr, width), a.rowptr, a.col, *parts, width=width)
