"""The P task that takes the maximum over each node's neighbours."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..graph import Edges
from ..kernels.dense import refuse_second_derivative


class Maximum(torch.autograd.Function):
    """On one rank's columns. A node without edges gets zeros."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, edges: Edges) -> Tensor:
        x, ctx.edges = kernels.readable(x), edges
        out = kernels.maximum(edges.topology.matrix(edges.end), x)
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("The maximum over neighbours")
        (x, out), topology, end = ctx.saved_tensors, ctx.edges.topology, ctx.edges.end
        # Equal values share the gradient. PyG's `scatter` also counts the zero that it starts from.
        ties = kernels.sum_ties(topology.matrix(end), out, x).add_(out == 0)
        share = torch.div(grad, ties, out=ties)
        return kernels.sum_ties(topology.matrix(1 - end), x, out, share), None
