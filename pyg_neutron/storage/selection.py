"""Chooses rows of a `Streamed`, and puts rows among others. Each is the other's backward.

An `index` here ascends, and has no repeats.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..kernels.dense import linear_map, take_rows
from .arrays import ranges
from .budget import Budget
from .streamed import Computed, Reader, Streamed, blocks_of, depth_of, snapshot, streams


def taken(x: Any, index: Tensor, is_large: bool = False) -> Tensor:
    """`x[index]`. If it `is_large`, the rows are chosen whenever it is read."""
    if not streams(x):
        return take_rows(x, index)
    count, budget = len(x), x.source.budget
    return linear_map(
        x, lambda x: _taken(x, index, is_large), lambda grad: placed(grad, index, count, budget)
    )


def rows_at(x: Tensor, ids: Tensor) -> Tensor:
    """`x.index_select(0, ids)`, for any ids. The gradient of a `Streamed` is one too."""
    if not streams(x):
        return x.index_select(0, ids)
    index, positions = ids.unique(return_inverse=True)
    return taken(x, index).index_select(0, positions)


def _taken(x: Any, index: Tensor, is_large: bool) -> Tensor:
    source = x.source
    if isinstance(array := source.array, _Placed) and not source.maps and len(array.index):
        places = torch.searchsorted(array.index, index).clamp_(max=len(array.index) - 1)
        if torch.equal(array.index[places], index) and x.device == array.rows.device:
            return taken(array.rows, places, is_large)
    if not is_large:
        return x.index_select(0, index)
    x = x.clone()  # A later edit does not reach it.

    def chosen(step: int) -> Iterator[Tensor]:
        for start, block in blocks_of(x, step):
            yield block.index_select(0, _within(index, start, len(block)))

    array = Computed((len(index), *x.shape[1:]), x.dtype, chosen, depth_of(x) + 1)
    return x if len(index) == len(x) else Streamed.of(array, source.budget, x.device)


def _within(index: Tensor, start: int, count: int) -> Tensor:
    first, last = torch.searchsorted(index, index.new_tensor([start, start + count])).tolist()
    return index[first:last] - start


@dataclass(eq=False)
class _Placed(Computed):
    rows: Tensor
    index: Tensor


def placed(
    x: Tensor, index: Tensor, count: int, budget: Budget, filler: Tensor | None = None
) -> Tensor:
    """`count` rows that take no memory: `x` at `index`, and zeros or a constant row elsewhere."""
    is_large = streams(x)

    def run(x: Tensor) -> Tensor:
        rows, shape = snapshot(x), (count, *x.shape[1:])

        def blocks(step: int) -> Iterator[Tensor]:
            reader = Reader(block for _, block in blocks_of(rows, step))
            for start, stop in ranges(count, step):
                places = _within(index, start, stop - start)
                part = reader.take(len(places))
                if len(places) < stop - start:
                    out = part.new_empty(stop - start, *shape[1:])
                    out = out.zero_() if filler is None else out.copy_(filler)
                    part = out.index_copy_(0, places, part)
                yield part

        array = _Placed(shape, x.dtype, blocks, depth_of(x) + 1, rows, index)
        return Streamed.of(array, budget, x.device)

    return linear_map(x, run, lambda grad: taken(grad, index, is_large))
