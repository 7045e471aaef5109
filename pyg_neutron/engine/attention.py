"""Attention across ranks, for any number of heads.

Where the ranks divide the heads, each takes some heads and works alone. Otherwise each takes
some channels of every head for the weighted sum, and the weights come from whichever scheme
moves fewer bytes:

- *by channels*: each rank scores its channels of all edges, and the partial scores are summed;
- *by nodes*: each rank gathers the sources' keys, and scores a range of targets.

In both, the softmax is divided into ranges of targets with about as many edges each.

Under a placement, "the ranks" are its P ranks. The others pass through the same steps with nothing.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..distributed import Layout, collectives
from ..distributed.placement import Placement
from ..graph.attention import AttentionGraph
from ..kernels.counter import draw_key
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from .attend import attend, dropped, widened
from .fused import fused


@dataclass
class Attention:
    """One call of an attention layer. Tensors on nodes hold this rank's rows."""

    graph: AttentionGraph
    sources: Layout
    targets: Layout
    keys: Keys
    value: Tensor  # [sources, heads, channels]
    dropout: float
    placement: Placement | None = None

    def __post_init__(self) -> None:
        self.group, (self.heads, self.channels) = self.sources.group, self.value.shape[1:]
        self.workers = self.placement.propagators if self.placement else range(self.group.size)
        self.idle = self.group.rank not in self.workers
        self.scheme = self.placement.scores if self.placement else "auto"
        self.by_heads = self.heads % len(self.workers) == 0 and self.scheme == "auto"
        self.wide = sum_dtype(self.value.dtype)

    def run(
        self, dtype: torch.dtype, hops: int, teleport: float, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The sums as `[n, heads, channels]` and, if asked for, the whole `[E, heads]` weights."""
        value = self._columns(self.value, self.sources)
        dropout = self._dropout()
        if self.by_heads and hops == 1 and not (with_weights or teleport):
            keys = self._keys(value)
            if self.idle:
                z = _nothing((self.graph.num_targets, *value.shape[1:]), keys, value)
            else:
                with span("P"):
                    z = attend(self.graph, keys, value, dropout)
            return self._rows(z.to(dtype)), None

        if self.by_heads:
            keys, value = widened(self._keys(value), value)
            alpha = self._weights(self.graph, keys, dropout)
        else:
            value = value.to(self.wide)
            alpha = self._shared_weights(value, dropout)
        z = value
        for _ in range(hops):
            z = self._fused(self.graph, alpha, False, z)
            z = z.lerp(value, teleport) if teleport else z
        weights = None
        if with_weights and self.by_heads:
            weights = collectives.gather(alpha.t(), self._even(self.heads)).t()
        elif with_weights:  # Each rank holds all the weights, but only a part of their gradient.
            weights = collectives.release(alpha, self.group)
        return self._rows(z.to(dtype)), weights

    def _even(self, total: int) -> Layout:
        return Layout.even(self.group, total, self.workers)

    def _dropout(self) -> EdgeDropout | None:
        """Each weight is dropped by one rank alone, so the ranks need not share their key."""
        if self.dropout == 0:
            return None
        first_head = self._even(self.heads).own.start if self.by_heads else 0
        count = self.graph.num_edges
        return EdgeDropout(self.dropout, draw_key(), first_head * count, count)

    def _weights(
        self, graph: AttentionGraph, scores: Keys | Tensor, dropout: EdgeDropout | None
    ) -> Tensor:
        alpha = self._fused(graph, scores, True)
        return alpha if dropout is None else dropped(alpha, dropout)

    def _fused(
        self,
        graph: AttentionGraph,
        scores: Keys | Tensor,
        softmax: bool,
        value: Tensor | None = None,
    ) -> Tensor:
        if self.idle:
            shape = (0, self.heads) if value is None else (graph.num_targets, *value.shape[1:])
            return _nothing(shape, scores, value)
        with span("P"):
            return fused(graph, scores, softmax, value)

    def _layout(self, channels: int) -> Layout:
        if self.by_heads:
            return self._even(self.heads).times(channels)
        return self._even(channels)

    def _columns(self, x: Tensor, rows: Layout) -> Tensor:
        """`[n, heads, channels]` to this rank's heads or channels of all nodes."""
        if self.group.size == 1:
            return x
        columns = self._layout(x.size(2))
        if not self.by_heads:
            return collectives.to_columns(x, rows, columns)
        own = collectives.to_columns(x.flatten(1), rows, columns)
        return own.unflatten(1, (self._even(self.heads).count, x.size(2)))

    def _rows(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return x
        x = x.flatten(1) if self.by_heads else x
        rows = collectives.to_rows(x, self.targets, self._layout(self.channels))
        return rows.view(self.targets.count, self.heads, self.channels)

    def _own(self, x: Tensor) -> Tensor:
        """This rank's heads or channels of a `[heads, channels, ...]` parameter."""
        if self.group.size == 1:
            return x.to(self.wide)
        own = self._even(x.size(0 if self.by_heads else 1)).own
        return (x[own] if self.by_heads else x[:, own]).to(self.wide)

    def _keys(self, value: Tensor) -> Keys:
        """All nodes' keys on this rank's heads or channels, of which `value` has the values."""
        given = self.keys
        source = value if given.source is self.value else self._columns(given.source, self.sources)
        target = (
            source if given.target is given.source else self._columns(given.target, self.targets)
        )
        weight = None if given.weight is None else self._own(given.weight)
        return given._replace(source=source, target=target, att=self._own(given.att), weight=weight)

    def _shared_weights(self, value: Tensor, dropout: EdgeDropout | None) -> Tensor:
        graph, given, workers = self.graph, self.keys, self.workers
        nodes, edges, part = self._ranges()
        scores: Keys | Tensor
        # For each head, one scheme moves a score for each edge, the other each source's key.
        few_edges = edges.total <= graph.num_sources * given.att.size(1)
        if self.scheme == "channels" or (self.scheme == "auto" and few_edges):
            partial = self._fused(graph, widened(self._keys(value), value)[0], False)
            scores = collectives.scatter_sum(partial, edges, workers)
        else:
            scores = given._replace(
                source=collectives.share(given.source, self.sources, workers),
                target=collectives.move_rows(given.target, self.targets, nodes),
                features=None if given.features is None else given.features[edges.own],
            ).mapped(lambda x: x.to(self.wide))
        if dropout is not None:
            dropout = dropout._replace(start=edges.own.start)
        return collectives.share(self._weights(part, scores, dropout), edges, workers)

    def _ranges(self) -> tuple[Layout, Layout, AttentionGraph]:
        """The targets whose softmax each rank takes, their edges, and this rank's graph of them."""
        group, workers = self.group, self.workers
        nodes, edges, part = self.graph.part(max(0, group.rank - workers.start), len(workers))
        if self.placement:  # Only the P ranks know the edges.
            counts = group.share(*nodes, *edges)[workers.start]
            none = [0] * workers.start
            nodes, edges = none + counts[: len(workers)], none + counts[len(workers) :]
        return Layout(group, tuple(nodes)), Layout(group, tuple(edges)), part


def _nothing(shape: tuple[int, ...], *inputs: Keys | Tensor | None) -> Tensor:
    """An empty tensor, through which backward reaches the inputs as it does on working ranks."""
    tensors = [x for item in inputs for x in (item.tensors() if isinstance(item, Keys) else [item])]
    return torch.stack([x.sum() * 0 for x in tensors if x is not None]).sum().expand(shape)
