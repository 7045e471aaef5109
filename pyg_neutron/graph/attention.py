"""The graph that attention runs on: sorted by target, with PyG's self-loops."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from .. import kernels
from ..kernels.keys import Neighbours
from ..kernels.matrix import Matrix, RowOrder, balanced_bounds
from ..kernels.memory import preparing
from .forms import Edges
from .topology import CSR


class AttentionGraph:
    """Edges in the order of their CSR by target, which is the order of all values on edges."""

    def __init__(
        self,
        csr: CSR,
        num_sources: int,
        target_order: RowOrder | None = None,
        source_order: RowOrder | None = None,
    ) -> None:
        self.matrix = Matrix(*csr, order=target_order)
        self.num_sources, self._source_order = num_sources, source_order
        self.num_targets, self.num_edges = csr.rowptr.numel() - 1, csr.col.numel()
        self._parts: dict[tuple[int, int], tuple[list[int], list[int], AttentionGraph]] = {}

    @cached_property
    def transposed(self) -> Neighbours:
        with preparing():
            targets = kernels.expand(self.matrix.rowptr, self.num_edges)
            rowptr, col, position = kernels.compress(
                self.matrix.col, targets, self.num_sources, order=True
            )
        return Neighbours(Matrix(rowptr, col, order=self._source_order), position)

    def neighbours(self, by_source: bool, indexed: bool) -> Neighbours:
        """The edges for a kernel: in any order, unless it reads values `indexed` by edge."""
        if not by_source:
            return Neighbours(self.matrix)
        return self.transposed if indexed else Neighbours(self.transposed.matrix)

    def part(self, index: int, count: int) -> tuple[list[int], list[int], AttentionGraph]:
        """Cuts the targets into `count` ranges with about as many edges each.

        Returns the ranges' numbers of targets and of edges, and the graph of range `index`.
        """
        if (index, count) not in self._parts:
            rowptr, col = self.matrix.rowptr, self.matrix.col
            bounds = rowptr.new_tensor(balanced_bounds(rowptr, count))
            own = rowptr[bounds[index] : bounds[index + 1] + 1]
            graph = AttentionGraph(CSR(own - own[0], col[own[0] : own[-1]]), self.num_sources)
            self._parts[index, count] = (
                bounds.diff().tolist(),
                rowptr[bounds].diff().tolist(),
                graph,
            )
        return self._parts[index, count]


class _OfTopology(AttentionGraph):
    """Lists its edges only when their positions matter.

    Until then, kernels read the topology's own CSR and add the loops themselves, which saves three
    copies of an undirected graph.
    """

    def __init__(self, edges: Edges, add_loops: bool) -> None:
        self._edges, self._add_loops = edges, add_loops
        topology, end = edges.topology, edges.end
        self.num_sources, self.num_targets = topology.size[1 - end], topology.size[end]
        self.num_edges = topology.num_edges
        self._is_plain = True
        if add_loops:
            existing = topology.loops()[0].numel()
            self.num_edges += min(topology.size) - existing
            self._is_plain = existing == 0 and self.num_sources == self.num_targets

    @cached_property
    def _listed(self) -> AttentionGraph:
        topology, end, add_loops = self._edges.topology, self._edges.end, self._add_loops

        def compute() -> AttentionGraph:
            csr = CSR(*_sorted(self._edges, add_loops, order=False)[:2])
            orders = topology.row_order(end), topology.row_order(1 - end)
            return AttentionGraph(csr, self.num_sources, *orders)

        return topology.derive(("attention", end, add_loops), compute)

    @property
    def matrix(self) -> Matrix:  # type: ignore[override]
        return self._listed.matrix

    @property
    def transposed(self) -> Neighbours:
        return self._listed.transposed

    def part(self, index: int, count: int) -> tuple[list[int], list[int], AttentionGraph]:
        return self._listed.part(index, count)

    def neighbours(self, by_source: bool, indexed: bool) -> Neighbours:
        if indexed or not self._is_plain:
            return self._listed.neighbours(by_source, indexed)
        end = 1 - self._edges.end if by_source else self._edges.end
        return Neighbours(self._edges.topology.matrix(end), adds_loops=self._add_loops)


def attention_graph(edges: Edges, add_loops: bool) -> AttentionGraph:
    return _OfTopology(edges, add_loops)


def listed_ends(edges: Edges, add_loops: bool) -> tuple[Tensor, Tensor]:
    """PyG's edges: with `add_loops`, those that are no loops, then a loop for each node."""
    first, second = edges.topology.ends()
    if not add_loops:
        return first, second
    kept = first != second
    nodes = torch.arange(min(edges.topology.size), device=first.device, dtype=first.dtype)
    return torch.cat([first[kept], nodes]), torch.cat([second[kept], nodes])


def _sorted(edges: Edges, add_loops: bool, order: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    ends, end = listed_ends(edges, add_loops), edges.end
    count = edges.topology.size[end]
    if (given := edges.topology.given_order()) is None:
        return kernels.compress(ends[end], ends[1 - end], count, order=order)
    # Dropout counts each node's edges in the user's order, with the added loop last.
    visit = (given[torch.ne(*edges.topology.ends())] if add_loops else given).argsort()
    visit = torch.cat([visit, torch.arange(len(visit), len(ends[0]), device=visit.device)])
    rowptr, col, moved = kernels.compress(
        ends[end][visit], ends[1 - end][visit], count, order=order
    )
    return rowptr, col, None if moved is None else visit[moved].to(moved.dtype)


def listed_order(edges: Edges, add_loops: bool) -> Tensor:
    """For each edge of the `attention_graph`, its position among the `listed_ends`."""
    order = edges.topology.derive(
        ("attention order", edges.end, add_loops), lambda: _sorted(edges, add_loops, True)[2]
    )
    assert order is not None
    return order
