"""How large each shard and each halo would be, under `rows` and `grid`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.attributes import usable_graphs
from ..data.budgeting import budget_of
from ..data.dividing import counts_by_edges
from ..distributed import Layout, collectives
from ..distributed.routes import ranges_of
from ..engine.divided import DividedGraph
from ..engine.placed import PlacedGraph
from ..engine.shards import BLOCK
from ..graph.forms import is_matrix
from ..graph.stored import edge_blocks
from ..kernels.digest import imbalance
from .recorder import Sparse
from .workload import Workload

MAX_MARKS = 1 << 28  # Ranks times nodes, up to which halos are counted rather than estimated.


class Division(NamedTuple):
    """The sizes of a graph's shards and halos, for one number of row groups."""

    sources: Sequence[float]  # For each rank, the rows that it holds.
    targets: Sequence[float]
    asked: Sequence[float]  # For each rank, how many of its sources other row groups fetch.
    halo: Sequence[float]  # For each row group.
    edges: Sequence[float]
    is_symmetric: bool


def estimated(
    sources: int, targets: int, edges: int, size: int, row_groups: int, is_symmetric: bool
) -> Division:
    """The expected `Division` if each edge's source is drawn at random."""
    named = 1 - math.exp(-edges / row_groups / max(1, sources))
    halo = named * sources * (1 - 1 / row_groups)
    held = ([sources / size] * size, [targets / size] * size)
    shards = ([halo] * row_groups, [edges / row_groups] * row_groups)
    return Division(*held, [halo * row_groups / size] * size, *shards, is_symmetric)


class Needs(NamedTuple):
    """Which sources the edges into each rank's targets name."""

    marks: Tensor  # [ranks, slots]
    sources: Sequence[int]
    targets: Sequence[int]
    edges: Tensor
    is_symmetric: bool

    @classmethod
    def of_whole(cls, graph: Tensor, sources: Sequence[int], targets: Sequence[int]) -> Needs:
        """Counts a whole graph. `sources` and `targets` are the lengths of the ranks' ranges."""
        marks = torch.zeros(len(targets), sum(sources), dtype=torch.bool)
        owner = torch.arange(len(targets)).repeat_interleave(torch.tensor(targets))
        edges, excess = torch.zeros(len(targets), dtype=torch.int64), 0
        for block in edge_blocks(graph, BLOCK):
            source, target = block.cpu()
            marks[ranks := owner[target], source] = True
            edges += torch.bincount(ranks, minlength=len(targets))
            excess += int(imbalance(source, target))
        return cls(marks, sources, targets, edges, excess % 2**64 == 0 and sources == targets)

    @classmethod
    def of_divided(cls, graph: DividedGraph) -> Needs:
        """Counts a graph that is divided already. All ranks must call this."""
        shard, group = graph.stored, graph.stored.group
        source, rows = shard.own_edges().source, shard.cut.sources
        slots = collectives.slots_of_ids(rows, shard.device)
        own = torch.zeros(1, rows.total, dtype=torch.bool, device=shard.device)
        own[0, source if slots is None else slots[source]] = True
        marks = collectives.gather(own, Layout(group, (1,) * group.size)).cpu()
        edges = torch.tensor(group.share(len(source)))[:, 0]
        return cls(marks, rows.counts, shard.cut.targets.counts, edges, shard.is_symmetric)

    def division(self, row_groups: int) -> Division:
        count = len(self.targets) // row_groups
        marks = self.marks.view(row_groups, count, -1).any(1)
        table = torch.stack([marks[:, own].sum(1) for own in ranges_of(self.sources)], 1)
        table *= torch.arange(row_groups)[:, None] != torch.arange(len(self.sources)) // count
        edges = self.edges.view(row_groups, count).sum(1).tolist()
        sizes = (table.sum(0).tolist(), table.sum(1).tolist(), edges)
        return Division(self.sources, self.targets, *sizes, self.is_symmetric)


class Divisions:
    """Gives the `Division` of a task's graph: counted if its edges are at hand, or estimated."""

    def __init__(self, work: Workload, data: Any, size: int, is_together: bool) -> None:
        """With `is_together`, all ranks are here, so edges that are divided can be counted."""
        self.work, self.data, self.size = work, data, size
        self.needs: dict[int, Needs | None] = {
            at: Needs.of_divided(graph)
            for at, (graph, *_) in enumerate(work.graphs)
            if is_together and isinstance(graph, DividedGraph)
        }
        self.found: dict[tuple[int, int], Division] = {}

    @cached_property
    def _counts(self) -> dict[Any, tuple[int, ...]] | None:
        graphs = [graph for graph, *_ in self.work.graphs]
        if any(isinstance(x, PlacedGraph) or is_matrix(x) or x.is_meta for x in graphs):
            return None
        is_usable = len(list(usable_graphs(self.data))) == len(graphs)
        if not is_usable or budget_of(self.data) or self.size * self.work.nodes > MAX_MARKS:
            return None
        return counts_by_edges(self.data, self.size)

    def __call__(self, task: Sparse, row_groups: int) -> Division:
        if task.graph >= 0 and task.graph not in self.needs:
            (graph, *ends), counts = self.work.graphs[task.graph], self._counts
            needs = Needs.of_whole(graph, *(counts[end] for end in ends)) if counts else None
            self.needs[task.graph] = needs
        if task.is_reversed or (needs := self.needs.get(task.graph)) is None:
            sizes = (task.sources, task.targets, task.edges, self.size, row_groups)
            return estimated(*sizes, is_symmetric=task.graph in self.work.symmetric)
        if (task.graph, row_groups) not in self.found:
            self.found[task.graph, row_groups] = needs.division(row_groups)
        return self.found[task.graph, row_groups]
