"""Attention on a GPU, in one pass that keeps a log-sum-exp for each node and head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..graph.attention import AttentionGraph
from ..kernels.keys import EdgeDropout, Keys, Neighbours
from ..kernels.matrix import sum_dtype
from .base import Tile

if TYPE_CHECKING:
    from ..kernels.cuda.one_pass import OnePass

PADDED_EDGES = 1 << 19  # From this many edges, a GPU gains by heads that are whole vectors.


class InOnePass:
    """Runs the one-pass kernels behind the methods of `InPhases`, so `Attend` can use either."""

    kind: type[OnePass]
    keeps_result = False

    def __init__(
        self, graph: AttentionGraph, keys: Keys, value: Tensor, dropout: EdgeDropout | None
    ) -> None:
        self.graph, self.dropout, self.slope = graph, dropout, keys.slope
        self.depth, self.width = keys.att.size(1), value.size(2)
        self.vector = 16 // value.itemsize if graph.num_edges >= PADDED_EDGES else 1
        self.features_learn = keys.features is not None and keys.features.requires_grad
        # Whether the kernels need each edge's position.
        self.is_indexed = dropout is not None or keys.features is not None

    @classmethod
    def if_possible(
        cls,
        graph: AttentionGraph,
        keys: Keys,
        value: Tensor,
        dropout: EdgeDropout | None,
        learns: bool,
    ) -> InOnePass | None:
        """An instance, or `None` unless Triton has compiled the GPU's kernels for such inputs."""
        if kernels.backend(value) is kernels.cpu or not kernels.cuda.uses_triton("one_pass"):
            return None
        if value.size(2) == 0 or (dropout is not None and dropout.positions is not None):
            return None
        run = cls(graph, keys, value, dropout)
        keys, value = run._laid_out(keys, value, rows=slice(0))
        adds_loops = run._edges(by_source=False).adds_loops
        run.kind = kernels.attention(value).one_pass(keys, value, dropout, adds_loops, learns)
        return None if run.kind is None else run

    def _edges(self, by_source: bool) -> Neighbours:
        return self.graph.neighbours(by_source, self.is_indexed)

    def _padding(self, size: int) -> int:
        return -size % self.vector if size > 2 else 0

    def _padded(self, x: Tensor, axis: int = -1) -> Tensor:
        """Contiguous and, on a large graph, with channels of zeros up to a whole vector."""
        extra = self._padding(x.size(axis))
        return kernels.cuda.aligned(F.pad(x, (0, 0) * (-1 - axis) + (0, extra)) if extra else x)

    def _laid_out(self, keys: Keys, value: Tensor, rows: slice) -> tuple[Keys, Tensor]:
        wide, values = sum_dtype(value.dtype), self._padded(value[rows])
        source = values if keys.source is value else self._padded(keys.source[rows])
        target = source if keys.target is keys.source else self._padded(keys.target[rows])
        keys = keys._replace(source=source, target=target, att=self._padded(keys.att.to(wide)))
        if keys.features is None or keys.weight is None:
            return keys, values
        features = kernels.cuda.aligned(keys.features[rows]).detach()
        features.requires_grad_(self.features_learn)
        weight = self._padded(keys.weight.to(wide), -2)
        return keys._replace(features=features, weight=weight), values

    def reads_in_place(self, keys: Keys, value: Tensor) -> bool:
        return not (self._padding(self.depth) or self._padding(self.width))

    def start(self, keys: Keys, value: Tensor) -> None:
        self.run = self.kind(*self._laid_out(keys, value, rows=slice(None)), self.dropout)
        self.stats = self.run.new_stats()
        self.out: Any = None

    def forward(self, rows: slice, out: Tensor) -> None:
        count, padding = self.graph.num_targets, self._padding(self.width)
        edges = self._edges(by_source=False).rows(rows.start, rows.stop)
        if self.out is None and rows == slice(0, count) and not padding:
            self.out, self.keeps_result = out.detach(), True
        elif self.out is None:
            self.out = out.new_empty(count, out.size(1), self.width + padding)
        self.run.forward(edges, self.stats, self.out[rows])
        if self.out.data_ptr() != out.data_ptr():
            out.copy_(self.out[rows, :, : self.width])

    def suspend(self) -> list[Tensor | None]:
        run = self.run
        saved = [self.stats, self.out, None if run.is_shared else run.value, *run.keys.tensors()]
        del self.run, self.stats, self.out
        return saved

    def resume(self, saved: Sequence[Any], grad: Tile) -> Tile:
        self.stats, self.out, value, source, target, att, *edge_term = saved
        if edge_term:
            edge_term[0] = edge_term[0].detach().requires_grad_(self.features_learn)
        keys, heads = Keys(source, target, att, self.slope, *edge_term), len(att)
        value = source if value is None else value
        self.run = self.kind(keys, value, self.dropout)
        self.grad_scores = att.new_empty(self.graph.num_edges, heads) if edge_term else None
        self.found: list[tuple[int, Tensor, Tensor]] = []
        grad = grad.to(value.dtype)
        if self._padding(self.width) or kernels.cuda.aligned(grad.tensor) is not grad.tensor:
            return Tile(self._padded(grad.wait().unflatten(1, (heads, self.width))).flatten(1))
        return grad

    def by_target(self, rows: slice, grad: Tensor) -> None:
        edges = self._edges(by_source=False).rows(rows.start, rows.stop)
        grads = self.run.by_target(edges, self.stats, self.out[rows], grad, self.grad_scores)
        self.found.append((rows.start, *grads))

    def end_targets(self) -> Tensor:
        _, targets, atts = zip(*sorted(self.found, key=lambda found: found[0]), strict=True)
        del self.found, self.out
        self.grads: list[Tensor | None] = [sum(atts[1:], atts[0])[:, : self.depth]]
        if self.grad_scores is not None:
            matrix = self._edges(by_source=False).matrix
            grad_features, gated = self.run.feature_gradients(matrix, self.grad_scores)
            self.grads += [grad_features, (gated * self.run.keys.att[:, :, None])[:, : self.depth]]
        return (targets[0] if len(targets) == 1 else torch.cat(targets))[:, :, : self.depth]

    def by_source(self, rows: slice, grad: Tensor) -> list[Any]:
        edges = self._edges(by_source=True).rows(rows.start, rows.stop)
        grad_source, grad_value = self.run.by_source(edges, self.stats, grad)
        if grad_value is None:
            return [grad_source[:, :, : self.width], None]
        return [grad_value[:, :, : self.width], grad_source[:, :, : self.depth]]

    def end(self) -> list[Tensor | None]:
        grads = self.grads
        del self.run, self.stats, self.grad_scores, self.grads
        return grads
