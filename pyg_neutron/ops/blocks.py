"""`Program`: runs expressions on one block of targets after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..kernels.memory import preparing
from ..kernels.passes import Rows
from .expressions import REDUCTIONS, Expression, in_order
from .segments import add_to, along, take

# What all tensors of a block may take. A CPU's should stay in cache, and a GPU's fill the device.
CPU_BYTES, GPU_BYTES = 32 << 20, 1 << 30
HUB_BLOCKS = 2  # A target with more edges than so many blocks is cut, where that is possible.


@dataclass(frozen=True)
class EdgesByTarget:
    """The edges into this rank's targets. Those of one target keep the user's order."""

    rowptr: Tensor
    sources: Tensor  # For each edge, its row in a tensor of sources.
    targets: Tensor
    rows: Tensor | None  # Its row in a tensor of this rank's edges, unless that is its place here.
    edge_ids: Tensor | None  # For each such row, its place in the whole graph, if that differs.
    target_ids: Tensor
    _by_source: list[Rows] = field(default_factory=list)

    @cached_property
    def bounds(self) -> Tensor:
        return self.rowptr.cpu()

    def by_source(self, count: int, with_positions: bool) -> Rows:
        """The same edges, sorted by their `count` sources. The result is cached."""
        known = self._by_source
        if not known or (with_positions and known[0].positions is None):
            with preparing():
                rowptr, col, order = kernels.compress(
                    self.sources, self.targets, count, order=with_positions
                )
                order = order if order is None or self.rows is None else self.rows[order]
            known[:] = [Rows(rowptr, col, order)]
        return known[0]

    def ids_of_rows(self) -> Tensor:
        """Where each row of a tensor on this rank's edges stands in the whole graph."""
        if self.edge_ids is not None:
            return self.edge_ids
        return torch.arange(len(self.sources), device=self.sources.device)


@dataclass(frozen=True)
class Block:
    """Some targets with all their edges, or one target with some."""

    graph: EdgesByTarget
    targets: slice
    edges: slice

    def count(self, space: str) -> int:
        rows = self.targets if space == "targets" else self.edges
        return rows.stop - rows.start

    @cached_property
    def index(self) -> Tensor:
        """Each edge's target, counted from the block's first."""
        return self.graph.targets[self.edges] - self.targets.start

    @cached_property
    def rowptr(self) -> Tensor:
        """For a block of whole targets."""
        return self.graph.rowptr[self.targets.start : self.targets.stop + 1] - self.edges.start

    @cached_property
    def sources(self) -> Tensor:
        return self.graph.sources[self.edges]

    @cached_property
    def rows(self) -> Tensor | slice:
        return self.edges if self.graph.rows is None else self.graph.rows[self.edges].long()

    def ids(self, space: str) -> Tensor:
        """Where its rows stand in the whole graph."""
        if space == "targets":
            return self.graph.target_ids[self.targets]
        if self.graph.edge_ids is not None:
            return self.graph.edge_ids[self.rows]
        if isinstance(self.rows, Tensor):
            return self.rows
        return torch.arange(self.edges.start, self.edges.stop, device=self.graph.rowptr.device)

    def place(self, space: str | None) -> Tensor | slice:
        """Its rows in a tensor that has all of this rank's."""
        return (
            self.targets if space == "targets" else self.rows if space == "edges" else self.sources
        )

    def read(self, x: Tensor, space: str | None) -> Tensor:
        if space == "whole":
            return x
        rows = self.place(space)
        return x[rows] if isinstance(rows, slice) else take(x, rows)

    def add(self, total: Tensor, x: Tensor, space: str | None) -> None:
        """The adjoint of `read`, in place."""
        if space == "whole":
            total.add_(x)
        elif isinstance(rows := self.place(space), slice):
            total[rows].add_(x)
        else:
            add_to(total, rows, x)


def lifted(x: Expression, num_edges: int) -> Expression:
    """The expression that gives each edge its target's row of `x`."""
    shape, axis = torch.Size(x.shape_for(num_edges)), x.axis

    def run(block: Block, x: Tensor) -> Tensor:
        return along(axis, lambda x: take(x.contiguous(), block.index), x)

    learns = x.requires_grad and torch.is_grad_enabled()
    return Expression("edges", axis, shape, x.dtype, learns, "lift", run, (x,))


class Program:
    """Expressions as a list of steps. Its inputs and outputs have their rows on the first axis."""

    def __init__(self, outputs: Sequence[Expression]) -> None:
        order = in_order(outputs)
        self.inputs = [x for x in order if x.run is None]
        slots = {x: at for at, x in enumerate([*self.inputs, *(x for x in order if x.run)])}
        last_use = {slots[operand]: x for x in order for operand in x.operands}
        self.results = [slots[x] for x in outputs]
        # An expression changes once it is stored, so all that backward needs is copied here.
        self.reads = [(x.reads, x.axis) for x in self.inputs]
        self.writes = [(x.space, x.axis, x.row_shape, x.dtype, x.requires_grad) for x in outputs]
        self.steps = [
            (
                x.run,
                None if x.takes_block else x.space,
                [slots[operand] for operand in x.operands],
                [at for at, user in last_use.items() if user is x and at not in self.results],
            )
            for x in order
            if x.run is not None
        ]
        dense = [x for x in order if x.kind != "reshape" and x.names is None]
        self.edge_bytes = sum(x.row_bytes for x in dense if x.space == "edges") + 16
        self.target_bytes = sum(
            x.row_bytes + x.scratch_bytes for x in dense if x.space == "targets"
        )
        self.result_bytes = sum(x.row_bytes for x in outputs)
        self.cuts_hubs = all(x.kind == "sum" for x in outputs) and not any(
            x.kind in REDUCTIONS for x in in_order(y for x in outputs for y in x.operands)
        )

    def __call__(self, block: Block | int, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Computes a block's rows of the outputs. For work on nodes, `block` is a row count."""
        pairs = zip(inputs, self.reads, strict=True)
        values: list[Any] = [x.movedim(0, axis) if axis else x for x, (_, axis) in pairs]
        for run, space, operands, finished in self.steps:
            rows = block.count(space) if space and isinstance(block, Block) else block
            values.append(run(rows, *(values[at] for at in operands)))
            for at in finished:
                values[at] = None
        outs = zip(self.results, self.writes, strict=True)
        return [values[at].movedim(axis, 0) if axis else values[at] for at, (_, axis, *_) in outs]

    def read(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [block.read(x, space) for x, (space, _) in zip(inputs, self.reads, strict=True)]

    def edges_per_block(self, device: torch.device) -> int:
        return max(1, (CPU_BYTES if device.type == "cpu" else GPU_BYTES) // self.edge_bytes)

    def blocks(self, graph: EdgesByTarget) -> Iterator[Block]:
        rowptr, size = graph.bounds, self.edges_per_block(graph.rowptr.device)
        count = len(rowptr) - 1
        cost = rowptr + torch.arange(count + 1) * self.target_bytes // self.edge_bytes
        cuts = torch.searchsorted(cost, torch.arange(0, int(cost[-1]) + 1, size))
        hubs = (rowptr.diff() > size).nonzero().view(-1)
        cuts = torch.cat([cuts, hubs, hubs + 1, cuts.new_tensor([count])]).unique()
        ends = list(zip(cuts.tolist(), rowptr[cuts].tolist(), strict=True))
        for (start, first), (stop, last) in pairwise(ends if count else ends * 2):
            is_cut = self.cuts_hubs and last - first > HUB_BLOCKS * size
            for begin in range(first, last, size) if is_cut else [first]:
                end = min(begin + size, last) if is_cut else last
                yield Block(graph, slice(start, stop), slice(begin, end))
