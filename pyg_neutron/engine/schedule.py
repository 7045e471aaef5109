"""Who runs which tile of a P task, and in which chunks the nodes pass through a pipeline."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed import Group, Layout, routes
from ..distributed.routes import Route, length
from ..graph import Topology
from ..tensor.rules.random import shared_key

# A subgraph of an approximate pipeline is made of this many random ranges of each rank's nodes.
# With more, whether an edge is dropped depends less on how the nodes are numbered.
PIECES = 4


class Tiling(NamedTuple):
    """The routes of a P task's inputs and of its result. With equal layouts, they may be one."""

    group: Group
    sources: Route
    targets: Route
    overlap: bool = True

    def t(self) -> Tiling:
        return self._replace(sources=self.targets, targets=self.sources)


def by_columns(
    sources: Layout, targets: Layout, workers: range, num_chunks: int, overlap: bool
) -> Tiling:
    """The tiling in which each of the `workers` has the whole graph and a block of columns."""
    group = sources.group
    if len(workers) < group.size:  # The ring is for ranks that have both rows and columns.
        num_chunks = 1
    inward = routes.by_columns(group.rank, sources.counts, workers, num_chunks)
    outward = routes.by_columns(group.rank, targets.counts, workers, num_chunks)
    return Tiling(group, inward, outward, overlap)


@dataclass(frozen=True)
class Schedule:
    """The chunks in which the nodes pass through a pipeline.

    `chunks[c][i]` are the ranges of nodes that member `i` of a T group has in chunk `c`. If it
    `is_approximate`, the chunks are random subgraphs, and edges into an earlier chunk are dropped.
    """

    rows: Layout
    chunks: list[list[list[slice]]]
    is_approximate: bool
    _thinned: dict[tuple[Topology, int], tuple[Topology, Tensor]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Layout, training: bool) -> Schedule:
        placement = rows.placement
        assert placement is not None
        subgraphs = placement.approximate_subgraphs if training else None
        pieces = torch.arange(placement.num_chunks)[:, None]
        if subgraphs:
            source = torch.Generator().manual_seed(hash(tuple(shared_key(rows.group))))
            pieces = torch.randperm(subgraphs * PIECES, generator=source).view(subgraphs, PIECES)

        def cut(rank: int, piece: int) -> slice:
            ends = (rows.counts[rank] * at // pieces.numel() for at in (piece, piece + 1))
            return slice(*(rows.bounds[rank] + end for end in ends))

        chunks = [
            [[cut(rank, piece) for piece in chunk] for rank in placement.holders]
            for chunk in pieces.tolist()
        ]
        return cls(rows, chunks, bool(subgraphs))

    def backward(self) -> Schedule:
        """Backward's schedule. If edges lead only to later chunks, it starts with the last."""
        return replace(self, chunks=self.chunks[::-1]) if self.is_approximate else self

    def ranges(self, at: int, ranks: range) -> list[slice]:
        """The nodes that this rank has in a chunk, while that is on the T group `ranks`."""
        rank = self.rows.group.rank
        return self.chunks[at][rank - ranks.start] if rank in ranks else []

    def held(self) -> list[list[slice]]:
        """For each chunk, its ranges among the rows that this rank stores."""
        assert self.rows.placement is not None
        first, holders = self.rows.own.start, self.rows.placement.holders
        chunks = (self.ranges(at, holders) for at in range(len(self.chunks)))
        return [[slice(r.start - first, r.stop - first) for r in ranges] for ranges in chunks]

    def route(self, holders: range, workers: range) -> Route:
        group = self.rows.group
        return routes.by_chunks(group.rank, group.size, self.chunks, holders, workers)

    def chunk_of_nodes(self) -> Tensor:
        found = [
            (rows.start, length(rows), at)
            for at, chunk in enumerate(self.chunks)
            for member in chunk
            for rows in member
        ]
        _, counts, chunks = torch.tensor(sorted(found)).unbind(1)
        return chunks.int().repeat_interleave(counts)

    def thinned(self, topology: Topology, end: int) -> tuple[Topology, Tensor]:
        """The graph without the edges from a later chunk, and which edges remain."""
        if (topology, end) not in self._thinned:
            chunk, ends = self.chunk_of_nodes().to(topology.device), topology.ends()
            kept = chunk.index_select(0, ends[1 - end]) <= chunk.index_select(0, ends[end])
            thin = Topology.build(ends[0][kept], ends[1][kept], topology.size)
            self._thinned[topology, end] = thin, kept
        return self._thinned[topology, end]
