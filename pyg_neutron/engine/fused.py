"""Attention on one rank in differentiable phases: any of scores, softmax and weighted sum.

Nothing wider than `[E, heads]` is built. Backward keeps the weights and recomputes the rest.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..graph.attention import AttentionGraph
from ..kernels import memory
from ..kernels.dense import refuse_second_derivative
from ..kernels.keys import Keys

BLOCK = 1 << 20  # Elements of a block of nodes by channels, which stays in a CPU's cache.


def fused(
    graph: AttentionGraph, scores: Keys | Tensor, softmax: bool, value: Tensor | None = None
) -> Tensor:
    """Scores the edges, or takes their `[E, heads]` scores, and normalises them if `softmax`.

    Returns those weights or, given a `[sources, heads, channels]` value, its weighted sums.
    All tensors are float32, or all float64.
    """
    if isinstance(scores, Keys) and scores.features is not None:
        given = _WithFeatures.apply(graph, *scores.mapped(Tensor.contiguous))
        return fused(graph, given, softmax, value) if softmax or value is not None else given
    edge, keys = (None, scores[:4]) if isinstance(scores, Keys) else (scores, (None,) * 4)
    return _Fused.apply(graph, softmax, edge, value, *keys)


def _dense(x: Any) -> Any:
    """`x` for a kernel, or `None` if it has no channels, as on a rank without columns."""
    return None if x is None or x.size(-1) == 0 else x.contiguous()


def _keys(source: Any, target: Any, att: Any, slope: Any) -> Keys | None:
    if _dense(att) is None:
        return None
    return Keys(_dense(source), _dense(target), _dense(att), float(slope))


def _like(x: Any) -> Any:
    return None if x is None else memory.empty(x.shape, x)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: AttentionGraph, softmax: bool, given: Any, value: Any, source: Any,
        target: Any, att: Any, slope: float | None,
    ) -> Tensor:  # fmt: skip
        keys, out = _keys(source, target, att, slope), None
        if given is None:
            edge = memory.empty((graph.num_edges, att.size(0)), att)
            edge = edge.zero_() if keys is None else edge
        else:
            edge = _like(given).copy_(given) if softmax else given.contiguous()
        if value is not None:
            out = memory.empty((graph.num_targets, *value.shape[1:]), value)
        run = kernels.attention(edge).attention_forward
        run(graph.matrix, edge, keys, softmax, _dense(value), _dense(out))
        ctx.graph, ctx.softmax, ctx.slope, ctx.shared = graph, softmax, slope, value is source
        ctx.save_for_backward(
            edge if softmax or value is not None else None, value, source, target, att
        )
        return edge if out is None else out

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        graph, (alpha, value, source, target, att) = ctx.graph, ctx.saved_tensors
        keys, module = _keys(source, target, att, ctx.slope), kernels.attention(incoming)
        of_out = None if value is None else _dense(incoming)
        if value is None:
            grad = _like(incoming).copy_(incoming) if ctx.softmax else incoming.contiguous()
        else:
            grad = _like(alpha).zero_() if of_out is None else _like(alpha)

        # The kernels give each node the sum of its edges' gradients times the ReLU's derivative.
        # The gradients of the node and of `att` both follow from that.
        of_target, of_source, of_value = _like(target), _like(source), _like(value)
        weights = alpha if ctx.softmax else None
        module.attention_by_target(
            graph.matrix, weights, grad, keys, _dense(of_target), _dense(value), of_out
        )
        if keys is not None or of_out is not None:
            results = (_dense(of_source), of_out, _dense(of_value))
            module.attention_by_source(graph.transposed, alpha, grad, keys, *results)
        if att is None:
            return None, None, grad, of_value, None, None, None, None

        of_att = torch.zeros_like(att)
        for x, gated in ((source, of_source), (target, of_target)):
            # A GPU needs few launches, and takes quarters only to bound the product's memory.
            rows = max(1, BLOCK // max(1, att.numel()) if x.is_cpu else -(-len(x) // 4))
            for part, gated_part in zip(x.split(rows), gated.split(rows), strict=True):
                of_att += (part * gated_part).sum(0)
                gated_part.mul_(att)
        if ctx.shared:
            of_source, of_value = of_source.add_(of_value), None
        return None, None, None, of_value, of_source, of_target, of_att, None


class _WithFeatures(torch.autograd.Function):
    """The scores of `Keys` that have edge features."""

    @staticmethod
    def forward(ctx: Any, graph: AttentionGraph, *fields: Any) -> Tensor:
        keys = Keys(*fields)
        ctx.graph, ctx.slope = graph, keys.slope
        ctx.save_for_backward(*keys.tensors())
        scores = memory.empty((graph.num_edges, keys.att.size(0)), keys.att)
        if keys.att.numel() == 0:  # This rank has no channels.
            return scores.zero_()
        kernels.attention(scores).score_edges(graph.matrix, keys, scores)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        source, target, att, features, weight = ctx.saved_tensors
        if att.numel() == 0:
            found = list(map(torch.zeros_like, (source, target, att, features, weight)))
        else:
            keys = Keys(source, target, att, ctx.slope, features, weight)
            run = kernels.attention(grad).score_gradients
            found = run(ctx.graph.matrix, lambda: ctx.graph.transposed, keys, grad.contiguous())
        return None, *found[:3], None, *found[3:]
