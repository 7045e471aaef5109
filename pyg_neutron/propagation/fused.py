"""Attention on one rank, differentiable: scores, softmax and weighted sum, or some of them.

Nothing wider than `[E, heads]` is built. Backward keeps the weights and recomputes the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import kernels
from ..graph.attention import AttentionGraph
from ..kernels import memory
from ..kernels.dense import refuse_second_derivative
from ..kernels.keys import Keys

BLOCK = 1 << 20  # Elements of a block of edges by channels.


def fused(
    graph: AttentionGraph, scores: Keys | Tensor, softmax: bool, value: Tensor | None = None
) -> Tensor:
    """Scores the edges, or takes their `[E, heads]` scores, and normalises them if `softmax`.

    Returns those weights or, given a `[sources, heads, channels]` value, its weighted sums.
    All tensors are float32, or all float64.
    """
    edge, keys = (None, scores) if isinstance(scores, Keys) else (scores, (None,) * 4)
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
        run(*graph.csr, edge, keys, softmax, _dense(value), _dense(out))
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
            *graph.csr, weights, grad, keys, _dense(of_target), _dense(value), of_out
        )
        if keys is not None or of_out is not None:
            results = (_dense(of_source), of_out, _dense(of_value))
            module.attention_by_source(graph.transposed, alpha, grad, keys, *results)
        if att is None:
            return None, None, grad, of_value, None, None, None, None

        of_att, rows = torch.zeros_like(att), max(1, BLOCK // max(1, att.numel()))
        for x, gated in ((source, of_source), (target, of_target)):
            for part, gated_part in zip(x.split(rows), gated.split(rows), strict=True):
                of_att += (part * gated_part).sum(0)
                gated_part.mul_(att)
        if ctx.shared:
            of_source, of_value = of_source.add_(of_value), None
        return None, None, None, of_value, of_source, of_target, of_att, None


def scores_with_features(
    graph: AttentionGraph, keys: Keys, features: Tensor, weight: Tensor
) -> Tensor:
    """Scores with `weight @ features[e]` added inside the ReLU, over blocks of edges.

    `features` is `[E, edge_dim]` and `weight` is `[heads, channels, edge_dim]`.
    """
    return _WithFeatures.apply(graph, keys.slope, *keys[:3], features, weight)


def _blocks(graph: AttentionGraph, width: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    step, targets = max(1, BLOCK // max(1, width)), graph.targets()
    for at in range(0, graph.num_edges, step):
        part = slice(at, at + step)
        yield part, graph.csr.col[part].long(), targets[part].long()


def _summed(
    source: Tensor, target: Tensor, features: Tensor, weight: Tensor, j: Tensor, i: Tensor
) -> Tensor:
    z = F.linear(features, weight.flatten(0, 1)).view(len(j), *weight.shape[:2])
    return z.add_(source.index_select(0, j)).add_(target.index_select(0, i))


class _WithFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: AttentionGraph, slope: float, *tensors: Tensor) -> Tensor:
        ctx.graph, ctx.slope = graph, slope
        ctx.save_for_backward(*tensors)
        source, target, att, features, weight = tensors
        scores = memory.empty((graph.num_edges, att.size(0)), att)
        with torch.autocast(att.device.type, enabled=False):
            for part, j, i in _blocks(graph, att.numel()):
                z = _summed(source, target, features[part], weight, j, i)
                scores[part] = F.leaky_relu_(z, slope).mul_(att).sum(-1)
        return scores

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        source, target, att, features, weight = ctx.saved_tensors
        of_source, of_target, of_att, of_weight = map(
            torch.zeros_like, (source, target, att, weight)
        )
        of_features = torch.empty_like(features) if ctx.needs_input_grad[5] else None
        with torch.autocast(att.device.type, enabled=False):
            for part, j, i in _blocks(ctx.graph, att.numel()):
                z, of_score = (
                    _summed(source, target, features[part], weight, j, i),
                    grad[part, :, None],
                )
                gated = torch.where(z > 0, of_score, of_score * ctx.slope)
                of_att += z.mul_(gated).sum(0)
                of_z = gated.mul_(att)
                of_source.index_add_(0, j, of_z)
                of_target.index_add_(0, i, of_z)
                of_weight += (of_z.flatten(1).t() @ features[part]).view(weight.shape)
                if of_features is not None:
                    of_features[part] = of_z.flatten(1) @ weight.flatten(0, 1)
        return None, None, of_source, of_target, of_att, of_features, of_weight
