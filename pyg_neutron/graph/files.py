"""A graph as arrays in files, and how edges that arrive in blocks are sorted into them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from ..kernels.digest import imbalance
from ..storage.arrays import FileArray, ranges, raw, scratch
from ..storage.external import count_rows, position_dtype, sort_rows
from .forms import Size, check_ids, check_index
from .topology import MAX_NODES

Allocate = Callable[[Sequence[int], torch.dtype], FileArray]


class Side(NamedTuple):
    """A CSR. `order` has the edge that each entry stands for, unless the entries are in order."""

    rowptr: FileArray
    col: FileArray
    order: FileArray | None = None


class GraphFiles(NamedTuple):
    size: Size
    by_target: Side  # Within a row, the edges keep their order.
    by_source: Side | None  # Without an order. `None` if the graph is symmetric.
    fingerprint: str


def sort_graph(
    blocks: Iterable[Tensor],
    size: Size,
    step: int,
    allocate: Allocate = scratch,
    folder: Any = None,
    advance: Callable[[int], Any] = lambda count: None,
) -> GraphFiles:
    """Takes `[2, k]` blocks of an `edge_index`, and holds `step` edges in memory at a time."""
    if max(size) > MAX_NODES:
        raise ValueError(f"A graph can have at most {MAX_NODES} nodes (got {max(size)})")
    edges, count, excess = scratch((0, 2), torch.int32, folder), 0, 0
    state = xxhash.xxh3_64(repr(tuple(size)).encode())
    for block in blocks:
        check_index(block)
        for part in block.split(step, 1):
            for ids, limit in zip(part, size, strict=True):
                check_ids(ids, limit)
            ends = part.t().to("cpu", torch.int32).contiguous()
            edges.write(count, ends)
            state.update(raw(ends))
            count += len(ends)
            for few in ends.split(1 << 14):  # These stay in cache.
                excess += int(imbalance(*few.t()))

    def side(end: int) -> Side:
        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            for rows in ranges(count, step):
                ends = edges.read(*rows)
                yield ends[:, end].contiguous(), ends[:, 1 - end]
                advance(len(ends))

        pointers, is_sorted = count_rows(pairs, size[end])
        rowptr, col = allocate(pointers.shape, torch.int64), allocate((count,), torch.int32)
        order = None if is_sorted or end == 0 else allocate((count,), position_dtype(count))
        rowptr.write(0, pointers)
        if is_sorted:
            for at, (_, column) in enumerate(pairs()):
                col.write(at * step, column)
        else:
            sort_rows(pairs, pointers, col, order, step, folder)
        return Side(rowptr, col, order)

    symmetric = size[0] == size[1] and excess % 2**64 == 0
    return GraphFiles(size, side(1), None if symmetric else side(0), state.hexdigest())
