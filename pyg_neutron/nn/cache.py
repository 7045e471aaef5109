"""What a layer with `cached=True` keeps of its first graph."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Tensor
from torch_geometric.typing import SparseTensor

from .. import _compat
from ..engine.inputs import LayerGraph
from ..engine.shards import Shard
from ..engine.sums import normalized, summed
from ..graph import Edges, Operator
from ..kernels import readings


def cached_operator(layer: Any, graph: LayerGraph, improved: bool = False) -> Operator:
    """The operator of a layer with GCN's options: `normalize`, `add_self_loops` and `cached`."""
    if not layer.normalize:
        return summed(graph)
    slot = "_cached_adj_t" if isinstance(graph.edge_index, SparseTensor) else "_cached_edge_index"
    cache = getattr(layer, slot)
    if cache is not None and not isinstance(cache, CachedGraph):  # PyG's code filled it.
        graph.edge_index, graph.edge_weight = cache if isinstance(cache, tuple) else (cache, None)
        return summed(graph)
    is_placed = graph.placement is not None or isinstance(graph.edges.topology, Shard)
    if cache is not None and (is_placed or not cache.is_replaced_by(graph.edges)):
        cache.warn_if_other(graph.name, graph.edges)
        return cache.in_flow_of(graph)
    operator = normalized(graph, improved, layer.add_self_loops)
    if layer.cached:
        setattr(layer, slot, CachedGraph(operator, graph.edges, is_placed))
    return operator


def hand_to_pyg(layer: Any) -> None:
    """Turns our cache of a `SparseTensor` back into one, which is all that PyG's code takes."""
    if isinstance(cache := getattr(layer, "_cached_adj_t", None), CachedGraph):
        layer._cached_adj_t = SparseTensor.from_edge_index(
            cache[0].flip(0), cache[1], cache.operator.shape
        )


class CachedGraph:
    """A normalised graph, kept in PyG's own cache attribute.

    PyG's code can reset it there, and read it as the pair `(edge_index, edge_weight)`.
    """

    placed = False  # Whether it is of a graph that only some ranks hold, or that they divide.

    def __init__(self, operator: Operator, edges: Edges, placed: bool) -> None:
        self.operator, self.placed = operator, placed
        self.source: tuple[str, str] | None = _identity(edges)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the layer drops a shard, which is of no use without the other ranks'."""
        is_shard = isinstance(self.operator.topology, Shard)
        return (type(None), ()) if is_shard else super().__reduce_ex__(protocol)

    def __getitem__(self, position: int) -> Tensor:
        if self.placed:
            raise ValueError(
                "A layer with cached=True keeps a graph that only the P ranks hold, so PyG's code "
                "cannot run on it. Pass cached=False: a graph is prepared only once either way"
            )
        with _compat.without_tracing():  # A trace would record the buffers, but not the kernels.
            return self.operator.edge_list()[position]

    def in_flow_of(self, graph: LayerGraph) -> Operator:
        """If `flow` has changed, PyG sends the cached weights the other way."""
        kept, given = self.operator.topology, graph.edges.topology
        if isinstance(kept, Shard) and isinstance(given, Shard) and kept.cut.end != given.cut.end:
            raise ValueError(
                f"{graph.name} has cached=True, and keeps edges that were divided for the other "
                "'flow'. Pass cached=False: a graph is prepared only once either way"
            )
        return self.operator if self.operator.end == graph.edges.end else self.operator.t()

    def is_replaced_by(self, edges: Edges) -> bool:
        """Whether `edges` are the whole of a cached graph that only some ranks hold."""
        unweighted = edges.weight is None and self.operator.values is None
        same = edges.topology.fingerprint == self.operator.topology.fingerprint
        return self.placed and unweighted and same and edges.end == self.operator.end

    def warn_if_other(self, name: str, edges: Edges) -> None:
        if self.source is not None and self.source != _identity(edges):
            self.source = None
            warnings.warn(
                f"{name} has cached=True, so it ignores the new graph and keeps using its first. "
                "Pass cached=False: a graph is prepared only once either way",
                stacklevel=2,
            )


def _identity(edges: Edges) -> tuple[str, str]:
    (weight_digest,) = readings.fingerprints([edges.weight])
    return edges.topology.fingerprint, weight_digest
