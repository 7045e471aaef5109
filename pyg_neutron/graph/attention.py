"""The graph that attention runs on: sorted by target, with PyG's self-loops."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from .. import kernels
from ..kernels.keys import Transposed
from ..kernels.matrix import balanced_bounds
from .forms import Edges
from .topology import CSR, Topology


class AttentionGraph:
    """Edges in the order of their CSR by target, which is the order of all values on edges."""

    def __init__(self, csr: CSR, num_sources: int) -> None:
        self.csr, self.num_sources = csr, num_sources
        self.num_targets, self.num_edges = csr.rowptr.numel() - 1, csr.col.numel()
        self._parts: dict[tuple[int, int], tuple[list[int], list[int], AttentionGraph]] = {}

    def targets(self) -> Tensor:
        return kernels.expand(self.csr.rowptr, self.num_edges)

    @cached_property
    def transposed(self) -> Transposed:
        rowptr, col, order = kernels.compress(
            self.csr.col, self.targets(), self.num_sources, order=True
        )
        assert order is not None
        return Transposed(rowptr, col, order)

    def part(self, index: int, count: int) -> tuple[list[int], list[int], AttentionGraph]:
        """Cuts the targets into `count` ranges with about as many edges each.

        Returns the ranges' numbers of targets and of edges, and the graph of range `index`.
        """
        if (index, count) not in self._parts:
            rowptr, col = self.csr
            bounds = rowptr.new_tensor(balanced_bounds(rowptr, count))
            own = rowptr[bounds[index] : bounds[index + 1] + 1]
            graph = AttentionGraph(CSR(own - own[0], col[own[0] : own[-1]]), self.num_sources)
            self._parts[index, count] = (
                bounds.diff().tolist(),
                rowptr[bounds].diff().tolist(),
                graph,
            )
        return self._parts[index, count]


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
    return kernels.compress(ends[end], ends[1 - end], edges.topology.size[end], order=order)


def attention_graph(edges: Edges, add_loops: bool) -> AttentionGraph:
    topology: Topology = edges.topology

    def compute() -> AttentionGraph:
        return AttentionGraph(
            CSR(*_sorted(edges, add_loops, False)[:2]), topology.size[1 - edges.end]
        )

    return topology.derive(("attention", edges.end, add_loops), compute)


def listed_order(edges: Edges, add_loops: bool) -> Tensor:
    """For each edge of the `attention_graph`, its position among the `listed_ends`."""
    order = edges.topology.derive(
        ("attention order", edges.end, add_loops), lambda: _sorted(edges, add_loops, True)[2]
    )
    assert order is not None
    return order
