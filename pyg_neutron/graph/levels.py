"""The levels of a receptive field. Level `d` has the nodes within `d` hops of the chosen ones.

A layer that is followed by `d` hops needs only the edges into level `d`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import kernels
from ..storage import FileArray, Streamed, blocks_of, scratch
from ..storage.external import permute, position_dtype
from .files import GraphFiles, Side
from .operator import Operator
from .stored import StoredTopology, edges_by_target
from .topology import Topology


def nodes_of(whole: Topology, level: int) -> Tensor:
    """The mask of the receptive field's nodes that are in this level."""
    assert whole.outside is not None and whole.outside.distance is not None
    return whole.outside.distance <= level


def positions_of(mask: Tensor) -> Tensor:
    """Each chosen node's place among those that the mask chooses."""
    return mask.cumsum(0, dtype=torch.int32).sub_(1)


def of_edges(x: Tensor, edges: FileArray | Tensor, topology: Topology) -> Tensor:
    """`x[edges]`. If `edges` is in a file, as under a budget, so is the result."""
    if isinstance(edges, Tensor):
        return x.index_select(0, edges.to(x.device))
    assert topology.budget is not None
    return Streamed.of(permute(x, edges, topology.budget.working), topology.budget, x.device)


@dataclass(frozen=True)
class Level:
    """The edges into one level of a field, as a bipartite graph from a wider level.

    Targets are not the first of the sources, so any added self-loops are edges like the others.
    """

    source_level: int
    level: int
    topology: Topology = field(compare=False)
    edges: FileArray | Tensor = field(compare=False)  # In the field. Loops count on from its last.

    @staticmethod
    def of(whole: Topology, source_level: int, level: int, adds_loops: bool) -> Level:
        def compute() -> Level:
            masks = nodes_of(whole, source_level), nodes_of(whole, level)
            size = int(masks[0].sum()), int(masks[1].sum())
            build = _in_memory if whole.budget is None else _in_files
            return Level(
                source_level, level, *build(whole, size, _edges(whole, *masks, adds_loops))
            )

        return whole.derive(("level", source_level, level, adds_loops), compute)

    def operator(self, given: Operator) -> Operator:
        """The same map on these edges. With a diagonal, it needs those with added loops."""
        whole, values = given.topology, given.values
        sources, targets = (
            nodes_of(whole, level).to(whole.device) for level in (self.source_level, self.level)
        )
        if values is not None and given.diagonal is not None:  # Without values, each loop has 1.
            positions, nodes = whole.loops()
            loops = given.diagonal.index_add(0, nodes, values.index_select(0, positions))
            values = _joined(values, loops[targets], whole)
        return Operator(
            self.topology,
            1,
            given.dtype,
            None if values is None else of_edges(values, self.edges, whole),
            None if given.row_scale is None else given.row_scale[targets],
            None if given.col_scale is None else given.col_scale[sources],
        )


def _joined(first: Tensor, second: Tensor, whole: Topology) -> Tensor:
    if whole.budget is None:
        return torch.cat([first, second])
    array = scratch((0,), first.dtype)
    for x in (first, second):
        for _, block in blocks_of(x, whole.budget.rows(x.itemsize, 4, x.device)):
            array.append(block)
    return Streamed.of(array, whole.budget, first.device)


Block = tuple[Tensor, Tensor, Tensor]  # Sources, ascending targets, and places in the field.


def _edges(whole: Topology, sources: Tensor, targets: Tensor, adds_loops: bool) -> Iterator[Block]:
    as_source, as_target = positions_of(sources), positions_of(targets)
    selves, done = as_source[targets], 0

    def loops(stop: int) -> Block:
        nodes = torch.arange(done, stop if adds_loops else done, dtype=torch.int32)
        return selves[nodes], nodes, nodes.long() + whole.num_edges

    for source, target, locate in edges_by_target(whole):
        kept = targets.index_select(0, target)
        at = (kept & (source != target) if adds_loops else kept).nonzero().view(-1)
        if not len(at):
            continue
        source = as_source.index_select(0, source.index_select(0, at))
        target = as_target.index_select(0, target.index_select(0, at))
        first, stop = min(done, int(target[0])), int(target[-1]) + 1
        pairs = zip(loops(stop), (source, target, locate(at)), strict=True)
        source, target, ids = map(torch.cat, pairs)
        rowptr, source, order = kernels.compress(target - first, source, stop - first, order=True)
        assert order is not None
        yield source, kernels.expand(rowptr, len(source)) + first, ids.index_select(0, order)
        done = stop
    yield loops(len(selves))


def _in_memory(
    whole: Topology, size: tuple[int, int], blocks: Iterator[Block]
) -> tuple[Topology, Tensor]:
    source, target, ids = map(torch.cat, zip(*blocks, strict=True))
    ids = ids.to(position_dtype(whole.num_edges + size[1]))
    return Topology.build(source.to(whole.device), target.to(whole.device), size), ids


def _in_files(
    whole: Topology, size: tuple[int, int], blocks: Iterator[Block]
) -> tuple[Topology, FileArray]:
    counts, col = torch.zeros(size[1] + 1, dtype=torch.int64), scratch((0,), torch.int32)
    edges = scratch((0,), position_dtype(whole.num_edges + size[1]))
    rowptr = scratch((0,), torch.int64)
    for source, target, ids in blocks:
        counts[1:].index_add_(0, target, counts.new_ones(1).expand(len(target)))
        col.append(source)
        edges.append(ids)
    rowptr.append(counts.cumsum_(0))
    files = GraphFiles(size, Side(rowptr, col), None, whole.fingerprint)
    return _OneSided(files, whole.budget, whole.device), edges


class _OneSided(StoredTopology):
    """It sorts its edges by source only once backward needs that. A first layer's never does."""

    def side(self, end: int) -> Side:
        if end:
            return self.files.by_target
        return self.derive("transposed", self._transposed)._replace(order=None)
