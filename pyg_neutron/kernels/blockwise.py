"""Attention's scores in torch's operations, over blocks of edges.

A CPU runs these for edge features. A GPU runs them where it cannot use Triton.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .keys import KeyGradients, Keys, Neighbours
from .matrix import Matrix

BLOCK = {"cpu": 1 << 20, "cuda": 1 << 24}  # Elements of a block of edges by channels.


def _blocks(a: Matrix, att: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Ranges of entries, with their rows in the larger matrix and their columns."""
    step = max(1, BLOCK["cpu" if att.is_cpu else "cuda"] // max(1, att.numel()))
    first, last = int(a.rowptr[0]), int(a.rowptr[-1])
    degree = a.rowptr.diff().to(torch.int32 if last - first < 2**31 else torch.int64)
    row = torch.repeat_interleave(degree, output_size=last - first)
    for start in range(first, last, step):
        entries = slice(start, min(start + step, last))
        yield entries, row[start - first :][:step].long() + a.first_row, a.col[entries].long()


def _summed(keys: Keys, edges: slice, i: Tensor, j: Tensor) -> Tensor:
    """What the leaky ReLU is applied to."""
    z = keys.source.index_select(0, j).add_(keys.target.index_select(0, i))
    if keys.features is None or keys.weight is None:
        return z
    with torch.autocast(z.device.type, enabled=False):
        return z.add_(F.linear(keys.features[edges], keys.weight.flatten(0, 1)).view(z.shape))


def _gated(z: Tensor, grad_scores: Tensor, slope: float) -> Tensor:
    grad = grad_scores[:, :, None]
    return torch.where(z > 0, grad, grad * slope)


def score_edges(a: Matrix, keys: Keys, scores: Tensor) -> None:
    for edges, i, j in _blocks(a, keys.att):
        scores[edges] = F.leaky_relu_(_summed(keys, edges, i, j), keys.slope).mul_(keys.att).sum(-1)


def sum_gates(edges: Neighbours, keys: Keys, grad_scores: Tensor, gated: Tensor) -> None:
    """For keys without features, the gradient of the rows' own keys without its factor `att`."""
    gated.zero_()
    for entries, own, other in _blocks(edges.matrix, keys.att):
        if edges.position is None:
            z, grad = _summed(keys, entries, own, other), grad_scores[entries]
        else:
            z, grad = _summed(keys, entries, other, own), grad_scores[edges.position[entries]]
        gated.index_add_(0, own - edges.matrix.first_row, _gated(z, grad, keys.slope))


def score_gradients(
    a: Matrix, transposed: Callable[[], Neighbours], keys: Keys, grad_scores: Tensor
) -> KeyGradients:
    """For keys with features."""
    source, target, att, slope, features, weight = keys
    assert features is not None and weight is not None
    grad_source, grad_target = torch.zeros_like(source), torch.zeros_like(target)
    grad_att, grad_weight = torch.zeros_like(att), torch.zeros_like(weight)
    grad_features = torch.empty_like(features) if features.requires_grad else None
    with torch.autocast(att.device.type, enabled=False):
        for edges, i, j in _blocks(a, att):
            z = _summed(keys, edges, i, j)
            gated = _gated(z, grad_scores[edges], slope)
            grad_att += z.mul_(gated).sum(0)
            grad_z = gated.mul_(att)
            grad_source.index_add_(0, j, grad_z)
            grad_target.index_add_(0, i, grad_z)
            grad_weight += (grad_z.flatten(1).t() @ features[edges]).view(weight.shape)
            if grad_features is not None:
                grad_features[edges] = grad_z.flatten(1) @ weight.flatten(0, 1)
    return KeyGradients(grad_source, grad_target, grad_att, grad_features, grad_weight)
