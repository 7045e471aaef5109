"""Attention whose weights are written out: for several hops, the caller, or a shared head.

Ranks that cannot each take some heads take some channels of every head for the weighted sum. The
weights then come from whichever scheme moves fewer bytes:

- *by channels*: each rank scores its channels of all edges, and the partial scores are summed;
- *by nodes*: each rank gathers the sources' keys, and scores a range of targets.

In both, the softmax is divided into ranges of targets with about as many edges each. Under a
placement, "the ranks" are its P ranks. The others pass through the same steps with nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..distributed import Layout, collectives
from ..graph.attention import AttentionGraph
from ..kernels.counter import Key
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..ops.base import repeat
from ..ops.phases import dropped, edge_scores, edge_softmax, weighted_sum
from .inputs import LayerGraph
from .transport import collect, spread


def hops_with_weights(
    graph: AttentionGraph,
    scores: Keys | Tensor,
    value: Tensor,
    dropout: EdgeDropout | None,
    hops: int,
    teleport: float,
) -> tuple[Tensor, Tensor]:
    """Runs attention on one tile. Returns the sums and the `[E, heads]` weights."""
    alpha = _weights(graph, scores, dropout)
    return _hops(graph, alpha, value, hops, teleport), alpha


def _weights(graph: AttentionGraph, scores: Keys | Tensor, dropout: EdgeDropout | None) -> Tensor:
    alpha = edge_softmax(graph, scores)
    return alpha if dropout is None else dropped(alpha, dropout)


def _hops(
    graph: AttentionGraph, alpha: Tensor, value: Tensor, hops: int, teleport: float
) -> Tensor:
    return repeat(lambda _, z: weighted_sum(graph, alpha, z), value.to(alpha.dtype), hops, teleport)


@dataclass
class WithWeights:
    """One call of attention that keeps its `[E, heads]` weights.

    Tensors on nodes hold this rank's rows, as `[nodes, heads, channels]`. The ranks divide the
    heads if `by_heads` is set, and otherwise the channels.
    """

    graph: AttentionGraph
    keys: Keys
    layer: LayerGraph
    value: Tensor
    dropout: float
    key: Key | None
    by_heads: bool

    def __post_init__(self) -> None:
        self.group, self.workers = self.layer.group, self.layer.workers
        self.heads, self.channels = self.value.shape[1:]
        self.is_idle = self.group.rank not in self.workers
        self.wide = sum_dtype(self.value.dtype)
        self.tiling = self.layer.tiling(None)

    def __call__(self, dtype: torch.dtype, hops: int, teleport: float) -> Tensor:
        value, dropout = self._tile(self.value), None
        # Each weight is dropped by one rank, so the ranks need not share their key.
        if self.key is not None:
            first_head = self._even(self.heads).own.start if self.by_heads else 0
            count = self.graph.num_edges
            dropout = EdgeDropout(self.dropout, self.key, first_head * count, count)
        if self.by_heads:
            self.alpha = self._weights(self.graph, self._keys(value), dropout)
        else:
            self.alpha = self._shared_weights(value, dropout)
        if self.is_idle:
            shape = (self.graph.num_targets, *value.shape[1:])
            return self._rows(_nothing(shape, self.alpha, value).to(dtype))
        return self._rows(_hops(self.graph, self.alpha, value, hops, teleport).to(dtype))

    def whole_weights(self) -> Tensor:
        """The `[E, heads]` weights of the last call."""
        if self.by_heads:
            return collectives.gather(self.alpha.t(), self._even(self.heads)).t()
        # Each rank holds all the weights, but only a part of their gradient.
        return collectives.release(self.alpha, self.group)

    def _even(self, total: int) -> Layout:
        return Layout.even(self.group, total, self.workers)

    def _weights(
        self, graph: AttentionGraph, scores: Keys | Tensor, dropout: EdgeDropout | None
    ) -> Tensor:
        if self.is_idle:
            return _nothing((0, self.heads), scores)
        return _weights(graph, scores, dropout)

    def _tile(self, x: Tensor, of_targets: bool = False) -> Tensor:
        """This rank's heads or channels of all nodes."""
        route = self.tiling.targets if of_targets else self.tiling.sources
        if not self.by_heads or route.is_home:
            return spread(x, route, self.group)
        tile = spread(x.flatten(1), route, self.group, unit=x.size(2))
        return tile.unflatten(1, (self._even(self.heads).count, x.size(2)))

    def _rows(self, tile: Tensor) -> Tensor:
        route = self.tiling.targets
        if not self.by_heads or route.is_home:
            return collect(tile, route, self.group, self.channels)
        rows = collect(
            tile.flatten(1), route, self.group, self.heads * self.channels, self.channels
        )
        return rows.unflatten(1, (self.heads, self.channels))

    def _own(self, x: Tensor) -> Tensor:
        """This rank's heads or channels of a `[heads, channels, ...]` parameter."""
        own = self._even(x.size(0 if self.by_heads else 1)).own
        return (x[own] if self.by_heads else x[:, own]).to(self.wide)

    def _keys(self, value: Tensor) -> Keys:
        """All nodes' keys on this rank's heads or channels, of which `value` has the values."""
        given = self.keys
        source = value if given.source is self.value else self._tile(given.source)
        is_shared = given.target is given.source
        target = source if is_shared else self._tile(given.target, of_targets=True)
        weight = None if given.weight is None else self._own(given.weight)
        return given._replace(source=source, target=target, att=self._own(given.att), weight=weight)

    def _shared_weights(self, value: Tensor, dropout: EdgeDropout | None) -> Tensor:
        """All edges' weights on every worker, for ranks that divide the channels."""
        graph, given, workers, layer = self.graph, self.keys, self.workers, self.layer
        nodes, edges, part = self._ranges()
        scheme = layer.placement.scores if layer.placement else "auto"
        scores: Keys | Tensor
        if by_channels(scheme, edges.total, graph.num_sources, given.att.size(1)):
            keys = self._keys(value)
            partial = _nothing((0, self.heads), keys) if self.is_idle else edge_scores(graph, keys)
            scores = collectives.scatter_sum(partial.to(self.wide), edges, workers)
        else:
            scores = given._replace(
                source=collectives.share(given.source, layer.sources, workers),
                target=collectives.move_rows(given.target, layer.targets, nodes),
                features=None if given.features is None else given.features[edges.own],
            )
        if dropout is not None:
            dropout = dropout._replace(start=edges.own.start)
        return collectives.share(self._weights(part, scores, dropout).to(self.wide), edges, workers)

    def _ranges(self) -> tuple[Layout, Layout, AttentionGraph]:
        """The targets whose softmax each rank takes, their edges, and this rank's graph of them."""
        group, workers = self.group, self.workers
        nodes, edges, part = self.graph.part(max(0, group.rank - workers.start), len(workers))
        if self.layer.placement:  # Only the P ranks know the edges.
            counts = group.share(*nodes, *edges)[workers.start]
            none = [0] * workers.start
            nodes, edges = none + counts[: len(workers)], none + counts[len(workers) :]
        return Layout(group, tuple(nodes)), Layout(group, tuple(edges)), part


def by_channels(scheme: str, edges: int, sources: int, depth: int) -> bool:
    """Whether to sum partial scores over the ranks, rather than gather the sources' keys.

    For each head, the former moves a number for each edge, and the latter `depth` for each source.
    """
    return scheme == "channels" or (scheme == "auto" and edges <= sources * depth)


def _nothing(shape: tuple[int, ...], *inputs: Keys | Tensor) -> Tensor:
    """An empty tensor, through which backward reaches the inputs as it does on working ranks."""
    tensors = [x for item in inputs for x in (item.tensors() if isinstance(item, Keys) else [item])]
    return torch.stack([x.sum() * 0 for x in tensors]).sum().expand(shape)
