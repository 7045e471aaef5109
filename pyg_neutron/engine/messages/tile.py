"""`EdgeTile`: the edges into this rank's targets, and the rows that they read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ... import kernels
from ...distributed import ALONE, Layout, collectives
from ...distributed.agreement import Agreement, close_on_all_ranks
from ...graph import Graph
from ...graph.stored import StoredTopology
from ...ops.blocks import EdgesByTarget
from ...ops.expressions import Expression
from ...storage.streamed import in_memory
from ...tensor import NodeTensor, facts_of, layout_of, local_of
from ...tensor.equality import equal_on_all_ranks
from ...tensor.node_view import NodeView, divided_axis, divided_rows, on_axis, rows_first
from ...tensor.parameters import replicate_all
from ...tensor.rules.gathering import whole_of
from ...tensor.rules.local import moved_rows
from ..inputs import LayerGraph, Operand, Untraceable
from ..propagator import ChunkedPropagator
from ..shards import Shard
from ..transport import collect, spread
from .streaming import StreamedEdges


class EdgeTile:
    """The part of a message that this rank computes. It reads the graph only on first use."""

    by_targets = True
    owner = 0  # The layer's id.

    def __init__(
        self, name: str, edge_index: object, flow: str, ends: Sequence[Layout], sample: Tensor
    ) -> None:
        """`ends` are the layouts of the sources and of the targets."""
        self.name, self.edge_index, self.flow = name, edge_index, flow
        self.sources, self.targets = ends
        self.group, self.sample = self.targets.group, sample
        self.streams = has_budget(edge_index)
        self._tiles: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    @cached_property
    def graph(self) -> LayerGraph:
        graph = LayerGraph(self.name, ChunkedPropagator(), self.edge_index, flow=self.flow)
        graph.takes_ids = graph.ignores_values = True
        graph.on_all_ranks = self.by_targets
        graph.by_targets = self.by_targets and not self.streams
        graph.heads = 1
        graph.bind(Operand(self.sources, self.sample), Operand(self.targets, self.sample))
        return graph

    @cached_property
    def edges(self) -> EdgesByTarget | StreamedEdges:
        try:
            topology, end = self.graph.edges[:2]
        except IndexError as error:  # PyG may not mind, if the message reads nothing there.
            raise Untraceable("ids beyond the features' rows", lasts=False) from error
        if self.streams:
            if not isinstance(topology, StoredTopology) or topology.budget is None or end != 1:
                raise Untraceable("a graph under a budget that is edited or turned", lasts=False)
            own = self.targets.own if self.by_targets else slice(0, self.targets.total)
            return StreamedEdges(topology, own, topology.budget, self.group, self.name)

        def compute() -> EdgesByTarget:
            (rowptr, sources), rows, ids = topology.csr(end), topology.order(end), None
            targets = kernels.expand(rowptr, len(sources))
            if isinstance(topology, Shard):  # It has the edges from its own sources first.
                ids, given = topology.edge_layout().own_ids(topology.device), topology.given_order()
                rows = torch.searchsorted(ids, topology.sort(given.long(), end), out_int32=True)
                order = (targets.long() * len(rows) + rows).argsort()
                sources, rows = sources[order], rows[order]
            own = self.targets.own_ids(rowptr.device) if self.by_targets else topology.target_ids()
            return EdgesByTarget(rowptr, sources, targets, rows, ids, own)

        return topology.derive(("by target", end), compute)

    @cached_property
    def edge_layout(self) -> Layout:
        assert isinstance(self.edges, EdgesByTarget)
        count, topology = len(self.edges.sources), self.graph.topology
        if isinstance(topology, Shard):
            return replace(topology.edge_layout(), divides_indexing=self.targets.divides_indexing)
        return replace(self.targets.selected((count,)), ends=(self.targets, self.sources))

    def layout(self, space: str | None) -> Layout:
        return self.edge_layout if space == "edges" else getattr(self, str(space))

    def require_equal(self, tensors: Sequence[Tensor]) -> None:
        """Raises `Untraceable` unless these whole tensors are equal on all ranks.

        Close values count as equal, because a GPU's sums differ in their last bits.
        """
        if not equal_on_all_ranks(self.name, tensors, self.group):
            with Agreement(self.group, self.name) as agreement:
                agreement.compare([(x.shape, x.dtype) for x in tensors])
            if not (agreement.alike and all(close_on_all_ranks(x, self.group) for x in tensors)):
                raise Untraceable("tensors that differ between the ranks", lasts=False)

    def local_inputs(self, inputs: Sequence[Expression], trusted: set[int]) -> list[Tensor]:
        """This rank's own rows, on the first axis. Tensors with `trusted` ids are not compared."""
        self.edges  # noqa: B018  (all ranks read the graph here)
        given = [self._whole_or_divided(x) for x in inputs]
        plain = list({id(x): x for x in given if not isinstance(x, NodeTensor | NodeView)}.values())
        self.require_equal([x for x in plain if id(x) not in trusted])
        whole = [x for x, input in zip(given, inputs, strict=True) if input.reads == "whole"]
        shared = iter(replicate_all([in_memory(x, self.name) for x in whole], self.group))
        return [
            next(shared) if input.reads == "whole" else self._rows(x, input)
            for x, input in zip(given, inputs, strict=True)
        ]

    def _whole_or_divided(self, input: Expression) -> Tensor:
        x = input.tensor
        assert x is not None
        rows = divided_rows(x)
        is_here = isinstance(rows, NodeTensor) and layout_of(rows).group is self.group
        if is_here and input.reads != "whole" and divided_axis(x) == input.axis:
            return x
        return whole_of(x, self.name)

    def _rows(self, x: Tensor, input: Expression) -> Tensor:
        key = (id(x), stored_version(x), input.reads, input.axis)
        if key not in self._tiles:
            first = rows_first(x, input.axis)
            if self.streams and input.reads == "edges":
                own = self._all_edges(whole_of(first, self.name))
            elif isinstance(first, NodeTensor):
                own = moved_rows(first, self.layout(input.reads), self.name)
            elif input.reads == "edges":
                own = self._own_edges(first)
            else:
                own = collectives.shard(first, self.layout(input.reads))
            if not (self.streams and input.reads == "edges") or own.requires_grad:
                own = in_memory(own, self.name)
            with Agreement(self.group, self.name, defer=True) as agreement:
                agreement.require(facts_of(first, "an argument"))
            self._tiles[key] = (x, own)  # Holding `x` keeps its id from being reused.
        return self._tiles[key][1]

    def _own_edges(self, x: Tensor) -> Tensor:
        return collectives.shard(x, self.edge_layout)

    def _all_edges(self, x: Tensor) -> Tensor:
        return self.graph.topology.of_edges("an argument", replicate_all([x], self.group)[0])

    def to_tile(self, own: Tensor, input: Expression) -> Tensor:
        """Turns this rank's rows of an input into those that its edges read, halo included."""
        if self.group.size == 1 or input.reads != "sources":
            return own
        if (key := (id(own),)) not in self._tiles:
            flat = own.reshape(len(own), input.row_size)
            if self.streams:  # No rank knows which sources its edges name.
                tile = collectives.share(flat, self.sources)
            else:
                tile = spread(flat, self.graph.tiling(None).sources, self.group)
            self._tiles[key] = (own, tile.view(len(tile), *own.shape[1:]))
        return self._tiles[key][1]

    def with_edges(self, end: str) -> Tensor | None:
        """Which of this rank's sources or targets have an edge, or `None` if all do."""
        if end == "whole":
            return None

        def compute() -> list[Tensor | None]:
            masks = [count > 0 for count in self._degrees() or self._count_edges()]
            found = [None if mask.all() else mask.nonzero()[:, 0] for mask in masks]
            return [found[0]] * 2 if torch.equal(*masks) else found

        key = (
            "with edges",
            self.graph.edges.end,
            self.group.rank,
            self.sources.counts,
            self.targets.counts,
        )
        return self.graph.topology.derive(key, compute)[end == "targets"]

    def _degrees(self) -> list[Tensor]:
        """The degrees of this rank's sources and targets if the graph streams, or else nothing."""
        ends = enumerate((self.sources, self.targets)) if self.streams else ()
        return [self.graph.topology.degree(end)[rows.own] for end, rows in ends]

    def _count_edges(self) -> list[Tensor]:
        """For this rank's sources and targets, a number that is 0 only without edges."""
        edges, route = self.edges, self.graph.tiling(None).sources
        assert isinstance(edges, EdgesByTarget)
        named = torch.zeros(route.tile_rows, 1, device=edges.sources.device)
        named.index_fill_(0, edges.sources.long(), 1)
        return [collect(named, route, self.group, 1)[:, 0], edges.rowptr.diff()]

    def divided(self, own: Tensor, expression: Expression, history: int) -> Tensor:
        """Wraps this rank's rows of an expression as the tensor that the user's code sees."""
        rows = self.layout(expression.space)
        is_plain = (
            self.group.size == 1 and expression.space == "edges" and not rows.divides_indexing
        )
        if self.group is ALONE or is_plain:
            return on_axis(own, expression.axis).contiguous()
        return on_axis(NodeTensor(own, rows, history), expression.axis)

    def forget(self) -> None:
        self._tiles.clear()


def has_budget(graph: object) -> bool:
    return isinstance(graph, Graph) and graph._topology.budget is not None


def stored_version(x: Tensor) -> int:
    own = local_of(divided_rows(x))
    return 0 if own.is_inference() else own._version
