"""Attention in phases, with a weight kept for each edge and head.

A CPU always works so. A GPU does where the weights are needed for themselves, or without Triton.
Nothing wider than `[E, heads]` is built. Tensors on nodes are `[nodes, heads, channels]`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..graph.attention import AttentionGraph
from ..kernels import memory
from ..kernels.dense import refuse_second_derivative
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from ..tensor.rules.random import dropout_from
from .base import Tile

BLOCK = 1 << 20  # Elements of a block of nodes by channels, which stays in a CPU's cache.


class InPhases:
    """Any of three phases: scores from keys, a softmax, and a weighted sum of values.

    Forward is `start`, then `forward` for each range of targets, then `suspend`. Backward is
    `resume`, `by_target` for each range, `end_targets`, `by_source` for each range, and `end`.
    """

    keeps_result = False
    keys: Keys | None
    value: Tensor | None

    def __init__(
        self, graph: AttentionGraph, dropout: EdgeDropout | None = None, softmax: bool = True
    ) -> None:
        self.graph, self.dropout, self.softmax = graph, dropout, softmax

    def _is_one_kernel(self, keys: Keys | Tensor, value: Tensor | None) -> bool:
        is_plain = isinstance(keys, Keys) and keys.features is None
        return is_plain and value is not None and self.dropout is None

    def reads_in_place(self, keys: Keys, value: Tensor) -> bool:
        """Whether a range of targets needs only its own neighbours to have arrived."""
        is_wide = all(x.dtype == sum_dtype(value.dtype) for x in (value, *keys[:2]))
        return is_wide and self._is_one_kernel(keys, value)

    def start(self, keys: Keys | Tensor, value: Tensor | None) -> None:
        """In place of `keys` it takes `[E, heads]` scores or, without a softmax, weights."""
        self.is_one_kernel = self._is_one_kernel(keys, value)
        self.is_shared = isinstance(keys, Keys) and value is keys.source
        if isinstance(keys, Keys):
            self.slope = keys.slope
            self.features_learn = keys.features is not None and keys.features.requires_grad
            self.keys, self.value = widened(keys, value)
            self.alpha = memory.empty((self.graph.num_edges, len(keys.att)), self.keys.att)
        else:
            self.keys, self.value = None, None if value is None else value.contiguous()
            self.alpha = _like(keys).copy_(keys) if self.softmax else keys.contiguous()
        self.kernels = kernels.attention(self.alpha)
        if not self.is_one_kernel:
            self._weigh()

    def _weigh(self) -> None:
        a, keys = self.graph.matrix, self.keys
        if keys is not None and keys.att.numel() == 0:  # This rank has no channels.
            self.alpha.zero_()
        elif keys is not None and keys.features is not None:
            self.kernels.score_edges(a, keys, self.alpha)
        if self.softmax or self._kernel_keys():
            self.kernels.attention_forward(
                a, self.alpha, self._kernel_keys(), self.softmax, None, None
            )
        self.dropped = self._drop(self.alpha)

    def _kernel_keys(self) -> Keys | None:
        """The keys, if the kernels that do several phases can take them."""
        keys = self.keys
        return keys if keys is not None and keys.features is None and keys.att.numel() else None

    def _drop(self, x: Tensor) -> Tensor:
        return x if self.dropout is None else dropped(x, self.dropout)

    def forward(self, rows: slice, out: Tensor) -> None:
        a, run = self.graph.matrix.rows(rows.start, rows.stop), self.kernels.attention_forward
        if self.is_one_kernel:
            run(a, self.alpha, self._kernel_keys(), True, _dense(self.value), _dense(out))
        elif out.size(2):
            run(a, self.dropped, None, False, self.value, out)

    def suspend(self) -> list[Tensor | None]:
        """Returns what backward needs, and drops all tensors. Backward repeats the dropout."""
        needs_alpha = self.softmax or self.value is not None
        saved = [self.alpha if needs_alpha else None, self.value]
        saved += [] if self.keys is None else self.keys.tensors()
        self._forget()
        return saved

    def _forget(self) -> None:
        for name in [name for name, x in vars(self).items() if isinstance(x, Tensor | Keys)]:
            delattr(self, name)

    def resume(self, saved: Sequence[Any], grad: Tile) -> Tile:
        """Returns the gradient in the form that `by_target` takes."""
        self.alpha, self.value, *keys = saved
        self.keys = Keys(keys[0], keys[1], keys[2], self.slope, *keys[3:]) if keys else None
        if self.value is None:  # The gradient is that of the weights.
            given = grad.wait()
            self.grad_edges = _like(given).copy_(given) if self.softmax else given.contiguous()
        else:
            grad = grad.to(self.value.dtype)
            grad = grad if grad.tensor.is_contiguous() else Tile(grad.wait().contiguous())
            self.grad_edges = _like(self.alpha)
            if self.value.size(2) == 0:
                self.grad_edges.zero_()
        if self.keys is not None:
            self.grad_att, self.grad_target = torch.zeros_like(self.keys.att), _like(keys[1])
        return grad

    def by_target(self, rows: slice, grad: Tensor) -> None:
        a, run = self.graph.matrix.rows(rows.start, rows.stop), self.kernels.attention_by_target
        values = (_dense(self.value), _dense(grad))
        if self.is_one_kernel:
            gated = _dense(self.grad_target[rows])
            run(a, self.alpha, self.grad_edges, self._kernel_keys(), gated, *values)
        elif grad.size(2):
            run(a, None, self.grad_edges, None, None, *values)

    def end_targets(self) -> Any:
        """Leaves the gradient of the scores in `grad_edges`. Returns that of the targets' keys."""
        a, keys, simple = self.graph.matrix, self.keys, self._kernel_keys()
        self.dropped = None if self.value is None else self._drop(self.alpha)  # type: ignore[assignment]
        if not self.is_one_kernel:
            self.grad_edges = self._drop(self.grad_edges)
        if not self.is_one_kernel and (self.softmax or simple):
            alpha, gated = self.alpha if self.softmax else None, simple and self.grad_target
            self.kernels.attention_by_target(a, alpha, self.grad_edges, simple, gated, None, None)
        if keys is None:
            return None
        if keys.features is None:
            return self._through_att(keys.target, self.grad_target)
        keys = keys._replace(features=keys.features.detach().requires_grad_(self.features_learn))
        found: Sequence[Any]
        if keys.att.numel() == 0:
            found = [torch.zeros_like(x) for x in keys.tensors()]
        else:
            graph = self.graph
            found = self.kernels.score_gradients(a, lambda: graph.transposed, keys, self.grad_edges)
        self.grad_source, grad_target, self.grad_att, self.grad_features, self.grad_weight = found
        return grad_target

    def _through_att(self, x: Tensor, gated: Tensor) -> Tensor:
        """The kernels give each node the sum of its edges' gradients times the ReLU's derivative.

        The gradients of the node's keys `x` and of `att` both follow from that.
        """
        assert self.keys is not None
        att = self.keys.att
        # A GPU needs few launches, and takes quarters only to bound the product's memory.
        step = max(1, BLOCK // max(1, att.numel()) if x.is_cpu else -(-len(x) // 4))
        blocks = zip(x.split(step), gated.split(step), strict=True) if len(x) > step else None
        for block, gated_block in blocks or [(x, gated)]:
            self.grad_att += (block * gated_block).sum(0)
            gated_block.mul_(att)
        return gated

    def by_source(self, rows: slice, grad: Tensor | None) -> list[Any]:
        """The gradients of these values and keys. If those are one tensor, the sum comes first."""
        keys, simple = self.keys, self._kernel_keys()
        grad_value = None if self.value is None else _like(self.value[rows])
        has_features = keys is not None and keys.features is not None
        grad_source = None if keys is None or has_features else _like(keys.source[rows])
        if simple or _dense(grad) is not None:
            edges = self.graph.transposed.rows(rows.start, rows.stop)
            results = (_dense(grad_source), _dense(grad), _dense(grad_value))
            self.kernels.attention_by_source(edges, self.dropped, self.grad_edges, simple, *results)
        if has_features:
            grad_source = self.grad_source[rows]
        elif keys is not None and grad_source is not None:
            self._through_att(keys.source[rows], grad_source)
        if self.is_shared:
            return [grad_value.add_(grad_source), None]  # type: ignore[union-attr, arg-type]
        return [grad_value, grad_source]

    def end(self) -> list[Tensor | None]:
        """The gradients of `att`, and of any features and their map. Without keys, the scores'."""
        if self.keys is None:
            grads: list[Tensor | None] = [self.grad_edges]
        elif self.keys.features is None:
            grads = [self.grad_att]
        else:
            grads = [self.grad_att, self.grad_features, self.grad_weight]
        self._forget()
        return grads


def widened(keys: Keys, value: Tensor | None) -> tuple[Keys, Tensor | None]:
    """Makes the tensors contiguous, in the type of their sums. Shared tensors stay shared."""
    wide = sum_dtype(keys.source.dtype)
    given = {id(x): x for x in (value, *keys.tensors()) if x is not None}
    found = {key: x.to(wide).contiguous() for key, x in given.items()}
    return keys.mapped(lambda x: found[id(x)]), found.get(id(value))


def _dense(x: Tensor | None) -> Tensor | None:
    """`x` for a kernel, or `None` if it has no channels, as on a rank without columns."""
    return None if x is None or x.size(-1) == 0 else x


def _like(x: Tensor) -> Tensor:
    return memory.empty(x.shape, x)


def dropped(weights: Tensor, dropout: EdgeDropout) -> Tensor:
    """Differentiable dropout of `[E, heads]` weights."""
    p, key, start, head_step, positions = dropout
    if head_step == len(weights) and positions is None:
        return dropout_from(weights.t(), p, key, start).t().contiguous()
    first = start if positions is None else start + positions
    heads = enumerate(weights.unbind(1))
    return torch.stack([dropout_from(x, p, key, first + at * head_step) for at, x in heads], 1)


def edge_scores(graph: AttentionGraph, keys: Keys) -> Tensor:
    """`[E, heads]`, before the softmax. This and the next two are differentiable once."""
    return _Phases.apply(InPhases(graph, softmax=False), None, *keys)


def edge_softmax(graph: AttentionGraph, scores: Keys | Tensor) -> Tensor:
    """The `[E, heads]` weights, from keys or from scores."""
    return _Phases.apply(InPhases(graph), None, *(scores if isinstance(scores, Keys) else [scores]))


def weighted_sum(graph: AttentionGraph, weights: Tensor, value: Tensor) -> Tensor:
    """Both tensors are float32, or both float64."""
    return _Phases.apply(InPhases(graph, softmax=False), value, weights)


class _Phases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: InPhases, value: Tensor | None, *scoring: Any) -> Tensor:
        with span("P"):
            run.start(Keys(*scoring) if len(scoring) > 1 else scoring[0], value)
            out = run.alpha
            if value is not None:
                out = memory.empty((run.graph.num_targets, *value.shape[1:]), value)
                run.forward(slice(0, len(out)), out)
        ctx.run, ctx.count = run, len(scoring)
        ctx.save_for_backward(*run.suspend())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        run, graph = ctx.run, ctx.run.graph
        with span("P"):
            grad = run.resume(ctx.saved_tensors, Tile(grad)).tensor
            grad_out = None if run.value is None else grad
            if grad_out is not None:
                run.by_target(slice(0, graph.num_targets), grad_out)
            grad_target = run.end_targets()
            grad_value, grad_source = run.by_source(slice(0, graph.num_sources), grad_out)
            first, *edge_term = run.end()
        if ctx.count == 1:
            return None, grad_value, first
        return None, None, grad_source, grad_target, first, None, *(edge_term or [None, None])
