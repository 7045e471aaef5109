"""Attention across ranks, for any number of heads.

Where the ranks divide the heads, each takes some heads and works alone. Otherwise each takes
some channels of every head for the weighted sum, and the weights come from whichever scheme
moves fewer bytes:

- *by channels*: each rank scores its channels of all edges, and the partial scores are summed;
- *by nodes*: each rank gathers the sources' keys, and scores a range of targets.

In both, the softmax is divided into ranges of targets with about as many edges each.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..distributed import Layout, collectives
from ..distributed.rules.random import dropout_from, shared_key
from ..graph.attention import AttentionGraph
from ..kernels.keys import Keys
from ..kernels.matrix import sum_dtype
from .fused import fused, scores_with_features


@dataclass
class Attention:
    """One call of an attention layer. Tensors on nodes hold this rank's rows."""

    graph: AttentionGraph
    sources: Layout
    targets: Layout
    keys: Keys
    value: Tensor  # [sources, heads, channels]
    edge_features: tuple[Tensor, Tensor] | None  # See `scores_with_features`.
    dropout: float

    def __post_init__(self) -> None:
        self.group, (self.heads, self.channels) = self.sources.group, self.value.shape[1:]
        self.by_heads = self.heads % self.group.size == 0
        self.wide = sum_dtype(self.value.dtype)

    def run(
        self, dtype: torch.dtype, hops: int, teleport: float, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The sums as `[n, heads, channels]` and, if asked for, the whole `[E, heads]` weights."""
        value = self._columns(self.value, self.sources)
        dropping = self.dropout > 0
        if self.by_heads and hops == 1 and not (dropping or with_weights or teleport):
            return self._rows(fused(self.graph, self._scores(value), True, value).to(dtype)), None

        alpha = (
            fused(self.graph, self._scores(value), True)
            if self.by_heads
            else self._shared_weights(value)
        )
        heads = Layout.even(self.group, self.heads)
        if dropping:  # Positions run through each head in turn, so any layout has one mask.
            start = heads.own.start * self.graph.num_edges if self.by_heads else 0
            alpha = (
                dropout_from(alpha.t(), self.dropout, shared_key(self.group), start)
                .t()
                .contiguous()
            )
        z = value
        for _ in range(hops):
            z = fused(self.graph, alpha, False, z)
            z = z.lerp(value, teleport) if teleport else z
        weights = None
        if with_weights and self.by_heads:
            weights = collectives.gather(alpha.t(), heads).t()
        elif with_weights:  # Each rank holds all the weights, but only a part of their gradient.
            weights = collectives.release(alpha, self.group)
        return self._rows(z.to(dtype)), weights

    def _layout(self, channels: int) -> Layout:
        if self.by_heads:
            return Layout.even(self.group, self.heads).times(channels)
        return Layout.even(self.group, channels)

    def _columns(self, x: Tensor, rows: Layout) -> Tensor:
        """`[n, heads, channels]` to this rank's heads or channels of all nodes."""
        columns = self._layout(x.size(2))
        if not self.by_heads:
            return collectives.to_columns(x, rows, columns).to(self.wide)
        own = collectives.to_columns(x.flatten(1), rows, columns)
        return own.unflatten(1, (self.heads // self.group.size, x.size(2))).to(self.wide)

    def _rows(self, x: Tensor) -> Tensor:
        x = x.flatten(1) if self.by_heads else x
        rows = collectives.to_rows(x, self.targets, self._layout(self.channels))
        return rows.view(self.targets.count, self.heads, self.channels)

    def _own(self, x: Tensor) -> Tensor:
        """This rank's heads or channels of a `[heads, channels, ...]` parameter."""
        own = Layout.even(self.group, x.size(0 if self.by_heads else 1)).own
        return (x[own] if self.by_heads else x[:, own]).to(self.wide)

    def _scores(self, value: Tensor) -> Keys | Tensor:
        """All edges' scores on this rank's heads or channels, or the keys that give them."""
        given = self.keys
        source = value if given.source is self.value else self._columns(given.source, self.sources)
        target = (
            source if given.target is given.source else self._columns(given.target, self.targets)
        )
        keys = Keys(source, target, self._own(given.att), given.slope)
        if self.edge_features is None:
            return keys
        features, weight = self.edge_features
        return scores_with_features(self.graph, keys, features.to(self.wide), self._own(weight))

    def _shared_weights(self, value: Tensor) -> Tensor:
        graph, group, given = self.graph, self.group, self.keys
        node_counts, edge_counts, part = graph.part(group.rank, group.size)
        nodes, edges = Layout(group, tuple(node_counts)), Layout(group, tuple(edge_counts))
        scores: Keys | Tensor
        # For each head, one scheme moves a score for each edge, the other each source's key.
        if graph.num_edges <= graph.num_sources * given.att.size(1):
            partial = self._scores(value)
            partial = fused(graph, partial, False) if isinstance(partial, Keys) else partial
            scores = collectives.scatter_sum(partial, edges)
        else:
            source = collectives.share(given.source, self.sources).to(self.wide)
            target = collectives.move_rows(given.target, self.targets, nodes).to(self.wide)
            scores = Keys(source, target, given.att.to(self.wide), given.slope)
            if self.edge_features is not None:
                features, weight = self.edge_features
                own = features[edges.own].to(self.wide)
                scores = scores_with_features(part, scores, own, weight.to(self.wide))
        return collectives.share(fused(part, scores, True), edges)
