"""All of attention on one rank, differentiable: scores, softmax, dropout and the weighted sum.

A GPU runs them in one pass, and keeps a log-sum-exp for each node and head but nothing for an edge.
A CPU, or a GPU without Triton, runs the phases of `fused`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..graph.attention import AttentionGraph
from ..kernels.dense import refuse_second_derivative
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..tensor.rules.random import dropout_from
from .fused import fused

if TYPE_CHECKING:
    from ..kernels.cuda.one_pass import OnePass

PADDED_EDGES = 1 << 19  # From this many edges, a GPU gains by heads that are whole vectors.


def attend(graph: AttentionGraph, keys: Keys, value: Tensor, dropout: EdgeDropout | None) -> Tensor:
    """The `[targets, heads, channels]` sums, in the `sum_dtype` of `value`.

    On a GPU, backward reads the result, so it must not be written to.
    """
    wide, width = sum_dtype(value.dtype), value.size(2)
    if kernels.backend(value) is kernels.cuda and width > 0:
        weight = None if keys.weight is None else keys.weight.to(wide)
        ready, values = _for_gpu(graph, keys._replace(att=keys.att.to(wide), weight=weight), value)
        learns = torch.is_grad_enabled() and any(
            x.requires_grad for x in (values, *ready.tensors())
        )
        if kind := one_pass(graph, ready, values, dropout, learns):
            out = _OnePass.apply(kind, graph, dropout, values, *ready)
            return out if out.size(2) == width else out[:, :, :width]
    keys, value = widened(keys, value)
    if dropout is None:
        return fused(graph, keys, True, value)
    return fused(graph, dropped(fused(graph, keys, True), dropout), False, value)


def one_pass(
    graph: AttentionGraph, keys: Keys, value: Tensor, dropout: EdgeDropout | None, learns: bool
) -> type[OnePass] | None:
    """The class that runs such inputs in one pass, if their device has one."""
    if kernels.backend(value) is kernels.cpu or not kernels.cuda.uses_triton("one_pass"):
        return None
    adds_loops = graph.neighbours(False, is_indexed(keys, dropout)).adds_loops
    return kernels.attention(value).one_pass(keys, value, dropout, adds_loops, learns)


def is_indexed(keys: Keys, dropout: EdgeDropout | None) -> bool:
    """Whether the kernels need each edge's position."""
    return dropout is not None or keys.features is not None


def widened(keys: Keys, value: Tensor) -> tuple[Keys, Tensor]:
    """In the type that sums are kept in. Tensors that are one stay one."""
    wide = sum_dtype(value.dtype)
    given = {id(x): x for x in (value, *keys.tensors())}
    found = {key: x.to(wide) for key, x in given.items()}
    return keys.mapped(lambda x: found[id(x)]), found[id(value)]


def dropped(weights: Tensor, dropout: EdgeDropout) -> Tensor:
    """Differentiable dropout of `[E, heads]` weights."""
    p, key, start, head_step = dropout
    if head_step == len(weights):
        return dropout_from(weights.t(), p, key, start).t().contiguous()
    heads = enumerate(weights.unbind(1))
    return torch.stack([dropout_from(x, p, key, start + at * head_step) for at, x in heads], 1)


def _for_gpu(graph: AttentionGraph, keys: Keys, value: Tensor) -> tuple[Keys, Tensor]:
    """Contiguous and, on a large graph, with channels of zeros up to a whole vector."""
    vector = 16 // value.itemsize if graph.num_edges >= PADDED_EDGES else 1

    def laid_out(x: Tensor, axis: int = -1) -> Tensor:
        extra = -x.size(axis) % vector if x.size(axis) > 2 else 0
        x = F.pad(x, (0, 0) * (-1 - axis) + (0, extra)) if extra else x
        return kernels.cuda.aligned(x)

    values = laid_out(value)
    source = values if keys.source is value else laid_out(keys.source)
    target = source if keys.target is keys.source else laid_out(keys.target)
    keys = keys._replace(source=source, target=target, att=laid_out(keys.att))
    if keys.features is not None and keys.weight is not None:
        features = kernels.cuda.aligned(keys.features)
        keys = keys._replace(features=features, weight=laid_out(keys.weight, -2))
    return keys, values


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kind: type[OnePass],
        graph: AttentionGraph,
        dropout: EdgeDropout | None,
        value: Tensor,
        *fields: Any,
    ) -> Tensor:
        keys = Keys(*fields)
        run = kind(keys, value, dropout)
        stats = run.new_stats()
        out = stats.new_empty(graph.num_targets, *value.shape[1:])
        run.forward(graph.neighbours(False, is_indexed(keys, dropout)), stats, out)
        ctx.kind, ctx.graph, ctx.dropout, ctx.slope = kind, graph, dropout, keys.slope
        ctx.save_for_backward(stats, out, None if run.is_shared else value, *keys.tensors())
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        stats, out, value, source, target, att, *edge_term = ctx.saved_tensors
        graph, keys = ctx.graph, Keys(source, target, att, ctx.slope, *edge_term)
        run = ctx.kind(keys, source if value is None else value, ctx.dropout)
        indexed = is_indexed(keys, ctx.dropout)
        grad = kernels.cuda.aligned(grad.to(run.value.dtype))
        grad_scores = att.new_empty(graph.num_edges, len(att)) if edge_term else None

        by_target = graph.neighbours(False, indexed)
        grad_target, grad_att = run.by_target(by_target, stats, out, grad, grad_scores)
        grad_features = grad_weight = None
        if edge_term:
            grad_features, gated = run.feature_gradients(by_target.matrix, grad_scores)
            grad_weight = gated * att[:, :, None]
        grad_source, grad_value = run.by_source(graph.neighbours(True, indexed), stats, grad)
        of_keys = (grad_source, grad_target, grad_att, None, grad_features, grad_weight)
        return None, None, None, grad_value, *of_keys
