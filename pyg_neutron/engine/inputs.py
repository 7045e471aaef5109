"""`LayerGraph`: the graph of one call of a layer, which all ranks check together."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric import EdgeIndex

from .. import kernels
from ..distributed import ALONE, Layout, collectives
from ..distributed.agreement import Agreement, close_on_all_ranks
from ..graph import Edges, Topology, read_edges
from ..graph.forms import check_weight, is_matrix
from ..tensor import NodeTensor, layout_of, local_of
from ..tensor.equality import equal_on_all_ranks
from ..tensor.parameters import replicate_all
from ..tensor.rules.gathering import whole_of
from .divided import DividedGraph
from .placed import PlacedGraph
from .schedule import Tiling, by_columns
from .shards import Cut, Shard, shard_of

if TYPE_CHECKING:
    from .propagator import ChunkedPropagator

# Below this many bytes of features for each rank, an exchange is too short to be worth hiding.
SMALL = 1 << 20
CHUNKS = 2


class Operand(NamedTuple):
    """A value that may not have been computed yet."""

    rows: Layout
    sample: Tensor  # It has the type and the width, but perhaps no rows.


class Untraceable(BaseException):
    """Makes a call of `propagate` start again, as PyG's code on whole tensors.

    All ranks raise it together. It is no `Exception`, so that the user's code does not catch it.
    """

    def __init__(self, reason: str, lasts: bool = True) -> None:
        super().__init__(reason)
        self.reason, self.lasts = reason, lasts  # Whether later calls need not try.


def refuse_deferred(values: Iterable[object]) -> None:
    """Kernels cannot read the tensors inside a message function."""
    if any(hasattr(x, "precedes_node_tensors") for x in values):
        raise Untraceable("another graph operation inside the message")


def chunks_for(settings: ChunkedPropagator, nbytes: int, ranks: int) -> int:
    """In how many pieces `nbytes` of features travel to each rank."""
    return settings.num_chunks or (1 if nbytes < SMALL * ranks else CHUNKS)


def whole_parameters(layer: Module) -> list[Tensor]:
    """The layer's parameters that every rank stores whole."""
    return [p for p in layer.parameters() if not is_lazy(p) and not isinstance(p, NodeTensor)]


def divides_edges(graph: object, *layouts: Layout) -> bool:
    """Whether a P task on these rows runs on shards of the graph."""
    divided = [rows for rows in layouts if rows.group.size > 1]
    if isinstance(graph, DividedGraph):
        return bool(divided)
    divided = [rows for rows in divided if rows.budget is None]  # Those stream the whole graph.
    return any(rows.row_groups > 1 or rows.positions is not None for rows in divided)


@dataclass(eq=False)
class LayerGraph:
    """The graph arguments of one call of a layer.

    The layer makes it. The executor then calls `bind` with the features, and the reduction reads
    `edges`, which also sets `topology` and the layouts `sources` and `targets`.
    """

    name: str
    propagator: ChunkedPropagator
    edge_index: Any
    edge_weight: Tensor | None = None
    flow: str = "source_to_target"
    size: tuple[int | None, int | None] | None = None
    target: str | None = None  # The value with the targets' features, if there is one.
    layer: Module | None = None
    takes_ids: bool = False  # Whether `x` may hold node ids in place of features.
    heads: int = 0  # If a grid must divide the columns by so many heads.
    ignores_values: bool = False  # Whether a sparse matrix counts as unweighted.
    # Whether all ranks propagate even under a placement, since all will return the edges.
    on_all_ranks: bool = False
    by_targets: bool = False  # Whether several ranks divide the edges under any strategy.

    def bind(self, x: Operand, x_dst: Operand | None) -> None:
        """Takes the group and the placement from the features of the sources and the targets."""
        self.x, self.x_dst = x, x_dst
        given = [side.rows for side in (x, x_dst) if side and side.rows.group is not ALONE]
        self.layouts = given
        self.group = given[0].group if given else ALONE
        # Under a budget, every rank has the graph's files. Only `Rounds` heeds the placement.
        is_placed = given and not self.on_all_ranks and given[0].budget is None
        self.placement = given[0].placement if is_placed else None
        self.workers = self.placement.propagators if self.placement else range(self.group.size)

    @cached_property
    def edges(self) -> Edges:
        """The prepared graph, with weights whose gradient is summed over the ranks.

        That is a `Shard` if the edges are divided, and a `Blank` on the T ranks of a placement.
        """
        group, x = self.group, self.x.sample
        graph = whole_of(self.edge_index, self.name)
        parameters = (
            whole_parameters(self.layer) if self.layer is not None and group.size > 1 else []
        )
        # Without parameters or gradients, nothing else would tell that only some ranks are here.
        learns = group.size > 1 and torch.is_grad_enabled() and x.requires_grad
        with Agreement(group, self.name, defer=learns or bool(parameters)) as agreement:
            if x.dtype not in kernels.FLOATS and not self.takes_ids:
                raise ValueError(f"{self.name} needs floating-point features (got {x.dtype})")
            edges, is_divided = self._read(graph), divides_edges(graph, *self.layouts)
            is_divided = is_divided or (self.by_targets and group.size > 1)
            if edges.topology.device != x.device:
                raise ValueError(f"The graph is on {edges.topology.device}, 'x' on {x.device}")
            weight = edges.weight
            if group.size > 1:
                agreement.require({"the graph ('edge_index')": edges.topology.fingerprint})
                agreement.require({"the type of 'edge_weight'": weight is None or weight.dtype})
                agreement.require({"whether 'x' needs a gradient": learns})
        if is_divided:
            edges = edges._replace(topology=self._shard(graph, edges), end=1)
        self.topology = edges.topology
        self.topology.count_call()
        if weight is None:
            equal_on_all_ranks(self.name, parameters, group, uses=False)
            return edges
        return edges._replace(weight=self.on_edges("edge_weight", weight, parameters))

    def between(self, topology: Topology, sources: Layout, targets: Layout) -> LayerGraph:
        """A copy for some of its edges, without their weights."""
        out = copy.copy(self)
        out.topology, out.sources, out.targets = topology, sources, targets
        out.edges = Edges(topology, 1, None, "edge_index")
        topology.count_call()
        return out

    def find_layouts(self, graph: Any) -> None:
        """Sets `sources` and `targets`, which say how the ranks divide the two ends' nodes."""
        senders, receivers = self._size(graph)
        stored = graph.layouts(self.flow) if isinstance(graph, DividedGraph) else []
        self.sources = self._layout(senders, [*self.layouts, *stored[:1]])
        self.targets = self._layout(receivers, [*self.layouts[::-1], *stored[1:]])

    def _read(self, graph: Any) -> Edges:
        self.find_layouts(graph)
        senders, receivers = self.sources.total, self.targets.total
        edges = None
        if isinstance(graph, PlacedGraph) and self.group.size > 1:
            edges = graph.edges(self.placement, (senders, receivers), self.flow)
        edges = edges or read_edges(graph, None, (senders, receivers), self.flow)
        if edges.form != "edge_index":
            return edges._replace(weight=None) if self.ignores_values else edges
        count, device = edges.topology.total_edges, edges.topology.device
        return edges._replace(weight=check_weight(self.edge_weight, count, device))

    def _layout(self, count: int, candidates: list[Layout]) -> Layout:
        """The first candidate with `count` rows, or else an even division of that many."""
        if not self.layouts:
            return Layout(ALONE, (count,))
        fitting = (rows for rows in candidates if rows.total == count)
        return next(fitting, None) or self.layouts[0].rows(count)

    def _size(self, graph: Any) -> tuple[int, int]:
        """The numbers of senders and receivers."""
        forwards = self.flow == "source_to_target"
        senders, receivers = (self.size or (None, None))[:: 1 if forwards else -1]
        for stated, x in ((senders, self.x), (receivers, self.x_dst)):
            if stated is not None and x is not None and stated != x.rows.total:
                raise ValueError(
                    f"'size' states {stated} nodes, but the features have {x.rows.total}"
                )
        if self.x_dst is not None:
            receivers = self.x_dst.rows.total
        elif receivers is None and is_matrix(graph):
            receivers = graph.size(0)
        elif receivers is None and isinstance(graph, EdgeIndex):
            receivers = graph.sparse_size(1 if forwards else 0)
        return self.x.rows.total, self.x.rows.total if receivers is None else receivers

    def _shard(self, graph: Any, edges: Edges) -> Shard:
        size, is_stored = self.group.size, isinstance(graph, DividedGraph)
        stated = max(rows.row_groups for rows in self.layouts)
        row_groups = graph.row_groups if is_stored else stated if stated > 1 else size
        column_blocks = math.gcd(size // row_groups, self.heads)
        cut = Cut(self.sources, self.targets, size // column_blocks, edges.end)
        if is_stored and edges.topology is graph.outline:
            return graph.shard(cut)
        return edges.topology.derive(cut, lambda: shard_of(edges.topology, cut))

    def on_edges(self, name: str, values: Tensor, parameters: list[Tensor] | None = None) -> Tensor:
        """Selects this rank's edges from the argument `name`, which has a row for each edge.

        It also checks that the ranks have equal values, and compares any `parameters` at the same
        time.
        """
        topology, compared = self.topology, parameters or []
        if not (isinstance(topology, Shard) and isinstance(values, NodeTensor)):
            values = whole_of(values, self.name)
            compared = [*compared, values]
        is_equal = equal_on_all_ranks(self.name, compared, self.group, uses=False)
        if not isinstance(values, NodeTensor):
            if not is_equal:
                self._require_close(f"'{name}'", values)
            (values,) = replicate_all([values], self.group)
        return topology.of_edges(name, values)

    def own_rows(self, x: Tensor, rows: Layout) -> Tensor:
        """This rank's rows of `x`, under the layout `rows`.

        `x` may be whole, as when only one side of a bipartite graph is divided.
        """
        if self.group is ALONE or layout_of(x) == rows:
            return local_of(x)
        x = whole_of(x, self.name)
        if not equal_on_all_ranks(self.name, [x], self.group):
            self._require_close("the features", x)
        return collectives.shard(x, rows)

    def _require_close(self, what: str, x: Tensor) -> None:
        if not close_on_all_ranks(x, self.group):
            raise ValueError(f"{self.name}: the ranks differ in {what}. Seed the ranks alike")

    def tiling(self, x: Tensor | None) -> Tiling:
        """The routes for features like `x`. Without `x`, rows travel in a single exchange."""
        settings, chunks = self.propagator, 1
        if x is not None and self.topology.budget is None:
            nbytes = self.sources.total * x.shape[1:].numel() * x.itemsize
            chunks = chunks_for(settings, nbytes, self.group.size)
        if isinstance(self.topology, Shard):
            return Tiling(self.group, *self.topology.routes(chunks), settings.overlap)
        return by_columns(self.sources, self.targets, self.workers, chunks, settings.overlap)
