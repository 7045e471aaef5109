"""Reads and adds the rows that an index names. torch's own forms do not ask for rows ahead."""

from __future__ import annotations

import torch
from torch import Tensor

from .jit import Kernel, Vectors
from .language import Array, Builder, Value
from .sparse import ahead

PARALLEL = 1 << 15  # Elements, from which several threads pay.


@Kernel
def _take(
    k: Builder, start: Value, stop: Value, index: Array, x: Array, out: Array, *, width: int
) -> None:
    tile = Vectors(k, width, out.element)
    with k.loop(start, stop) as i:
        x.row(ahead(index, i, stop, width * x.dtype.itemsize)).prefetch(width)
        tile.store(out.row(i), tile.load(x.row(index[i])))


@Kernel
def _add(
    k: Builder, start: Value, stop: Value, count: Value, index: Array, x: Array, total: Array,
    *, width: int,
) -> None:  # fmt: skip
    """Each thread has a range of the total's rows, so the order of a sum is that of the index."""
    tile = Vectors(k, width, total.element)
    with k.loop(0, count) as i:
        later = ahead(index, i, count, width * x.dtype.itemsize // 2)
        with k.when((later >= start) & (later < stop)):
            total.row(later).prefetch(width)
        with k.when((index[i] >= start) & (index[i] < stop)):
            row = total.row(index[i])
            tile.store(
                row, [a + b for a, b in zip(tile.load(row), tile.load(x.row(i)), strict=True)]
            )


def _bounds(count: int, elements: int) -> list[int]:
    parts = torch.get_num_threads() if elements >= PARALLEL else 1
    return [count * at // parts for at in range(parts + 1)]


def take_rows(x: Tensor, index: Tensor, out: Tensor) -> None:
    _take(_bounds(len(index), out.numel()), index, x, out, width=x.size(1))


def add_rows(total: Tensor, index: Tensor, x: Tensor) -> None:
    _add(_bounds(len(total), x.numel()), len(index), index, x, total, width=x.size(1))
