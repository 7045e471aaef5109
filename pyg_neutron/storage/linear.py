"""A linear map whose input may be an activation in a scratch file."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import dense
from .streamed import blocks_of, put, spill, streams


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. The gradient of an input in a file goes to a file."""
    learns = streams(input) and input.requires_grad and torch.is_grad_enabled()
    if learns and input.dim() == weight.dim() == 2 and input.dtype == weight.dtype:
        return _StreamedLinear.apply(input, weight, bias)
    return dense.linear(input, weight, bias)


class _StreamedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.budget = x.source.budget  # type: ignore[attr-defined]
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dense.refuse_second_derivative("A streamed activation")
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_x, grad = spill(x.shape, x.dtype, x.device, ctx.budget), grad.to(x.dtype)
        for start, block in blocks_of(grad, ctx.budget.rows(x.size(1) * x.itemsize, 2, x.device)):
            put(grad_x, start, block @ weight)
        return grad_x, grad.t() @ x if needs[1] else None, grad.sum(0) if needs[2] else None
