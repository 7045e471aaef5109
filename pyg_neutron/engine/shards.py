"""`Shard`: the edges into the targets of one *row group*, under `rows` and `grid`.

The ranks form `row_groups` groups of neighbouring ranks. A group's members have the same shard,
and each a block of its columns. Under `rows`, each rank is a group.

Here a node is known by its *slot*: its place when all ranks' rows stand one after another. A shard
numbers the group's own nodes first, and then the *halo*: the other sources that its edges name.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import kernels
from ..distributed import Layout, collectives, routes
from ..distributed.agreement import Agreement, hash_of
from ..distributed.layout import RowIds
from ..distributed.routes import Route, Rows, Share, length, ranges_of
from ..graph import Operator, Split, Topology
from ..graph.attention import AttentionGraph
from ..graph.stamp import stamp
from ..graph.topology import CSR
from ..kernels import memory
from ..kernels.digest import imbalance
from ..tensor import NodeTensor, layout_of, local_of
from .transport import spread

BLOCK = 1 << 20  # Edges that are looked at at a time.


class Cut(NamedTuple):
    """How a graph is divided. Messages go from `sources` to `targets`."""

    sources: Layout
    targets: Layout
    row_groups: int
    end: int = 1  # Which row of the `edge_index` has the targets.

    @property
    def members(self) -> range:
        """This rank's row group."""
        group = self.targets.group
        count = group.size // self.row_groups
        return range(group.rank // count * count, group.rank // count * count + count)

    def slots(self, rows: Layout) -> slice:
        """The slots of the nodes that this rank's row group holds."""
        return slice(rows.bounds[self.members.start], rows.bounds[self.members.stop])

    @property
    def signature(self) -> tuple[object, ...]:
        return self.sources.signature, self.targets.signature, self.row_groups, self.end


class EdgeList(NamedTuple):
    source: Tensor
    target: Tensor
    positions: Tensor  # Among the edges of the whole graph, in the user's order.


class Shard(Topology):
    """The edges into a row group's targets. All ranks must build their shards together.

    Its one CSR has the edges from this rank's own sources first, and then all others. So a product
    can run the first part while the other sources travel.
    """

    def __init__(self, cut: Cut, edges: EdgeList, total_edges: int, fingerprint: str) -> None:
        """`edges` are those into the row group, and name their nodes by slot."""
        self.cut, self.group = cut, cut.targets.group
        source, target, positions = edges
        sources, targets, own = cut.slots(cut.sources), cut.slots(cut.targets), cut.sources.own
        is_halo = torch.zeros(cut.sources.total, dtype=torch.bool, device=source.device)
        is_halo[source] = True
        is_halo[sources] = False
        self.halo = is_halo.nonzero().view(-1).int()
        number = is_halo.cumsum(0, dtype=torch.int32).add_(length(sources) - 1)
        number[sources] = torch.arange(length(sources), device=source.device)
        size = (length(sources) + len(self.halo), length(targets))
        rows = (target - targets.start).int()
        rows[(source < own.start) | (source >= own.stop)] += size[1]
        rowptr, col, order = kernels.compress(rows, number[source], 2 * size[1], order=True)
        super().__init__(size, 1, CSR(rowptr, col), None)
        self.positions = positions[order].cpu()
        self.total_edges, self.fingerprint = total_edges, fingerprint
        self._values: dict[str, tuple[object, Tensor, Tensor]] = {}
        self._ask_for_halo(source, target)
        self.split = self.routes(1)[0].split
        self._target_ids = None
        if cut.targets.positions is not None:
            ids = cut.targets.index(self.device)[:, None]  # type: ignore[index]
            self._target_ids = spread(ids, self.routes(1)[1].undivided(), self.group)[:, 0]

    def _ask_for_halo(self, source: Tensor, target: Tensor) -> None:
        """Tells each rank which of its rows this one needs, and finds if the graph is symmetric."""
        group, rows = self.group, self.cut.sources
        blocks = zip(source.split(BLOCK), target.split(BLOCK), strict=True)
        excess = sum(int(imbalance(*block)) for block in blocks) % 2**62
        bounds = torch.searchsorted(self.halo, self.halo.new_tensor(rows.bounds))
        self.arriving = bounds.diff().tolist()
        found = group.transpose([[count, excess] for count in self.arriving])
        leaving = [count for count, _ in found]
        asked = collectives.send_rows(self.halo, group, leaving, self.arriving) - rows.own.start
        self.leaving = asked.split(leaving)
        once = found[:: len(self.cut.members)]
        is_balanced = sum(excess for _, excess in once) % 2**62 == 0
        self.is_symmetric = is_balanced and self.cut.sources == self.cut.targets

    def routes(self, num_chunks: int) -> tuple[Route, Route]:
        """The routes of the sources, halo included, and of the targets."""
        cut, members = self.cut, self.cut.members

        def route(rows: Layout, with_halo: bool) -> Route:
            held: dict[int, Rows] = {}
            tiled: dict[int, Rows] = {}
            if with_halo:
                held.update(enumerate(self.leaving))
                tiled.update(enumerate(ranges_of([length(cut.slots(rows)), *self.arriving])[1:]))
            held.update(dict.fromkeys(members, slice(0, rows.count)))
            tiled.update(zip(members, ranges_of([rows.counts[at] for at in members]), strict=True))
            return routes.by_needs(
                self.group.rank,
                key=(self.fingerprint, cut.signature, with_halo),
                column_blocks=tuple(rank % len(members) for rank in range(self.group.size)),
                held=[Share(*entry) for entry in held.items()],
                tiled=[Share(*entry) for entry in tiled.items()],
                num_chunks=num_chunks,
            )

        def build() -> tuple[Route, Route]:
            return route(cut.sources, with_halo=True), route(cut.targets, with_halo=False)

        return self.derive(("routes", num_chunks), build)

    def _ends(self) -> tuple[Tensor, Tensor]:
        rows = kernels.expand(self._csr.rowptr, self.num_edges)
        return self._csr.col, rows.remainder_(max(1, self.size[1]))

    def csr(self, end: int, split: Split | None = None) -> CSR:
        if (end, split) == (1, self.split):
            return self._csr
        return self.derive(("csr", end, split), lambda: self._sort(end, split, order=False)[0])

    def order(self, end: int, split: Split | None = None) -> Tensor | None:
        if (end, split) == (1, self.split):
            return None
        return self.derive(("order", end, split), lambda: self._sort(end, split, order=True)[1])

    def degree(self, end: int) -> Tensor:
        return self._csr.rowptr.diff().view(2, -1).sum(0) if end else super().degree(end)

    def given_order(self) -> Tensor:
        return self.positions.to(self.device)

    def target_ids(self) -> Tensor:
        if self._target_ids is not None:
            return self._target_ids
        slots = self.cut.slots(self.cut.targets)
        return torch.arange(slots.start, slots.stop, device=self.device)

    def dropout_positions(self) -> tuple[Tensor, Tensor]:
        return self.given_order().long(), self.total_edges + self.target_ids()

    @property
    def _own_targets(self) -> slice:
        return self.routes(1)[1].inward[0].piece[0]

    def checking(self) -> Agreement:
        return Agreement(self.group, "normalising the graph")

    def to_sources(self, values: Tensor) -> Tensor:
        route = self.routes(1)[0].undivided()
        return spread(values[self._own_targets, None], route, self.group)[:, 0]

    def reverse(self, operator: Operator) -> Operator | None:
        """The transpose as a product into the same targets, so that it needs no second CSR."""
        if not self.is_symmetric or operator.values is not None:
            return None

        def build() -> Operator:
            rows, columns = operator.row_scale, operator.col_scale
            return operator.changed(
                row_scale=None if columns is None else columns[: self.size[1]],
                col_scale=None if rows is None else self.to_sources(rows),
            )

        return operator.derive("reverse", build).using(operator.cusparse)

    def place_in_whole(
        self, graph: AttentionGraph, add_loops: bool
    ) -> tuple[int, int, Tensor | None]:
        """Where this shard's attention graph lies in that of the whole graph.

        That is its first edge and the number of all or, for partitioned nodes, each edge's place.
        """

        def compute() -> tuple[int, int, Tensor | None]:
            degree = graph.matrix.rowptr.diff()
            whole = collectives.gather(degree[self._own_targets], self.cut.targets)
            starts, total = (whole.cumsum(0) - whole)[self.target_ids()], int(whole.sum())
            if self._target_ids is None:
                return int(starts[0]) if len(starts) else 0, total, None
            shift = (starts - graph.matrix.rowptr[:-1]).repeat_interleave(degree)
            return 0, total, shift + torch.arange(len(shift), device=self.device)

        return self.derive(("place", add_loops), compute)

    def _source_slots(self) -> Tensor:
        """The slot of each of the shard's sources: the row group's own nodes, then the halo."""
        own = self.cut.slots(self.cut.sources)
        return torch.cat([torch.arange(own.start, own.stop, device=self.device), self.halo])

    def own_edges(self) -> EdgeList:
        """The edges into this rank's targets, under the nodes' ids, in the user's order."""
        cut, own, (source, target) = self.cut, self._own_targets, self._ends()
        kept = ((target >= own.start) & (target < own.stop)).nonzero().view(-1)
        positions, order = self.given_order()[kept].sort()
        ids = collectives.ids_of_slots(cut.sources, self.device)[self._source_slots()]
        return EdgeList(ids[source[kept[order]]], self.target_ids()[target[kept[order]]], positions)

    @property
    def _edges_fingerprint(self) -> int:
        return hash_of((self.fingerprint, self.cut.targets.signature, self.cut.end))

    def edge_layout(self) -> Layout:
        """The layout of a tensor with a row for each edge, kept on the rank of its target."""

        def compute() -> Layout:
            own = self.own_edges().positions.long().cpu()
            counts = tuple(count for (count,) in self.group.share(len(own)))
            rows = self.cut.targets.selected(counts, RowIds(self._edges_fingerprint, own))
            return replace(rows, ends=(self.cut.targets, self.cut.sources))

        return self.derive("edge layout", compute)

    def own_ends(self) -> Tensor:
        """`own_edges` as an int32 `edge_index`, for code that reads it at every step."""
        return self.derive("own ends", lambda: torch.stack(self.own_edges()[:2]).int())

    def of_edges(self, name: str, values: Tensor) -> Tensor:
        """The rows of `values` for this shard's edges.

        Constant values give the same tensor at each call, so that their normalisation stays cached.
        """
        if values.requires_grad and torch.is_grad_enabled():
            return self._take(values)
        own = local_of(values)
        state = stamp(own)
        is_known = name in self._values and self._values[name][0] == state
        if not all(flag for (flag,) in self.group.share(is_known)):
            if name in self._values:
                self._forget_operators(self._values[name][2])
            # Holding the values keeps their address from being reused.
            with memory.preparing(), torch.no_grad():
                self._values[name] = (state, own.detach(), self._take(values))
        return self._values[name][2]

    def _forget_operators(self, weights: Tensor) -> None:
        """Drops the operators that were cached for these weights.

        All ranks must normalise again together, even one without edges, whose weights look
        unchanged.
        """
        for key, (held, _) in list(self.operators.items()):
            if held is not None and memory.are_aliases(held, weights):
                del self.operators[key]

    def _take(self, values: Tensor) -> Tensor:
        if not isinstance(values, NodeTensor):
            return values.index_select(0, self.given_order())
        rows, own = layout_of(values), local_of(values)
        is_here = rows.positions and rows.positions.fingerprint == self._edges_fingerprint
        if not (is_here and len(self.cut.members) == 1):
            return collectives.fetch_rows(own, rows, self.given_order())
        wanted = self.given_order().long()
        return own.index_select(0, torch.searchsorted(rows.index(self.device), wanted))  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Topology:
        """All ranks must move their shards together."""
        source, target = self._ends()
        slots = self._source_slots()
        target = target + self.cut.slots(self.cut.targets).start
        edges = EdgeList(*(x.to(device) for x in (slots[source], target, self.positions)))
        with memory.preparing():
            return Shard(self.cut, edges, self.total_edges, self.fingerprint)

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("A rank's share of a graph cannot be copied on its own")


def in_slots(edges: EdgeList, sources: Tensor | None, targets: Tensor | None) -> EdgeList:
    """Renumbers the ends from node ids to slots, by these tables. `None` is the identity."""
    source = edges.source if sources is None else sources[edges.source]
    return EdgeList(
        source, edges.target if targets is None else targets[edges.target], edges.positions
    )


def cut_out(
    blocks: Iterable[Tensor], cut: Cut, total_edges: int, fingerprint: str, device: torch.device
) -> Shard:
    """This rank's shard, from `[2, k]` blocks of a whole `edge_index` that every rank reads."""
    slots = [collectives.slots_of_ids(rows, device) for rows in (cut.sources, cut.targets)]
    mine, found, start = cut.slots(cut.targets), [], 0
    dtype = torch.int32 if total_edges < 2**31 else torch.int64
    for block in blocks:
        block = block.to(device, torch.int32)
        positions = torch.arange(start, start + block.size(1), dtype=dtype, device=device)
        edges = in_slots(EdgeList(block[1 - cut.end], block[cut.end], positions), *slots)
        kept = ((edges.target >= mine.start) & (edges.target < mine.stop)).nonzero().view(-1)
        found.append([x[kept] for x in edges])
        start += block.size(1)
    edges = EdgeList(*(torch.cat(parts) for parts in zip(*found, strict=True)))
    del found
    return Shard(cut, edges, total_edges, fingerprint)


def shard_of(topology: Topology, cut: Cut) -> Shard:
    """This rank's shard of a graph that reaches a layer whole, as after `dropout_edge`."""
    if topology.outside is not None or topology.budget is not None:
        raise ValueError("A receptive field or a streamed graph cannot run on divided edges")
    blocks = torch.stack(topology.ends()).split(BLOCK, 1)
    return cut_out(blocks, cut, topology.num_edges, topology.fingerprint, topology.device)
