"""Differentiable dense operations whose large results lie on huge pages.

On fresh memory, page faults cost as much as the arithmetic of a narrow linear map.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import memory
from .cpu import matmul

Map = Callable[[Tensor], Tensor]
SMALL = 1 << 20  # Elements, below which a backward in Python costs more than it saves.


class LinearMap(torch.autograd.Function):
    """`linear_map`, which goes through autograd even if `x` needs no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, run: Map, adjoint: Map) -> Tensor:
        ctx.adjoint = adjoint
        return run(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None


def linear_map(x: Tensor, run: Map, adjoint: Map) -> Tensor:
    """`run(x)`, with `adjoint` as its backward. Nothing is saved."""
    if x.requires_grad and torch.is_grad_enabled():
        return LinearMap.apply(x, run, adjoint)
    return run(x)


def refuse_second_derivative(what: str) -> None:
    """For a backward that autograd cannot follow.

    torch's `once_differentiable` is no substitute: it often lets the missing terms pass as zeros.
    """
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{what} has no second derivative, so create_graph=True cannot pass through it"
        )


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, for an index without repeats."""
    count = x.size(0)
    if x.numel() < SMALL:
        return x.index_select(0, index)

    def run(x: Tensor) -> Tensor:
        return torch.index_select(x, 0, index, out=memory.empty((len(index), *x.shape[1:]), x))

    return linear_map(x, run, lambda grad: put_rows(grad, index, count))


def put_rows(x: Tensor, index: Tensor, count: int) -> Tensor:
    """`count` rows: `x` at `index`, and zeros elsewhere."""

    def run(x: Tensor) -> Tensor:
        return memory.empty((count, *x.shape[1:]), x).zero_().index_copy_(0, index, x)

    return linear_map(x, run, lambda grad: take_rows(grad, index))


def product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """`F.linear` into `out`, without a gradient."""
    if matmul.is_faster(x, weight) and (bias is None or matmul.takes(bias)):
        return matmul.linear(x, weight, bias, out)
    if bias is None:
        return torch.mm(x, weight.t(), out=out)
    return torch.addmm(bias, x, weight.t(), out=out)


def gram(a: Tensor, b: Tensor) -> Tensor:
    """`a.t() @ b`."""
    if torch.is_grad_enabled() or not matmul.is_faster(a, b):
        return a.t() @ b
    if len(a) < 8 * b.size(1):  # Our kernel needs tall operands, and MKL the wider one first.
        return (b.t() @ a).t().contiguous()
    return matmul.gram(a, b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs = ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)
        return product(x, weight, bias, memory.empty((x.size(0), weight.size(0)), x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_weight = gram(grad, x) if needs[1] else None
        grad_x = linear(grad, weight.t()) if needs[0] else None
        return grad_x, grad_weight, grad.sum(0) if needs[2] else None


def _is_large_product(x: Tensor, weight: Tensor) -> bool:
    """Whether its result fills huge pages, or its input is worth our own kernels."""
    if memory.is_large(x.size(0) * weight.size(0) * x.itemsize, x.device):
        return True
    return memory.is_large(x.numel() * x.itemsize, x.device) and matmul.is_faster(x, weight)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`."""
    if (
        input.dim() == weight.dim() == 2
        and _is_large_product(input, weight)
        and type(input) in (Tensor, torch.nn.Parameter)
        and input.layout == weight.layout == torch.strided
        and input.is_floating_point()
        and input.size(1) == weight.size(1)
        and (bias is None or bias.shape == weight.shape[:1])
        and not torch.is_autocast_enabled("cpu")
        and not (torch.is_inference_mode_enabled() and torch.is_grad_enabled())
    ):
        return _Linear.apply(input, weight, bias)
    return F.linear(input, weight, bias)


class _Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(out := torch.clamp_min(x, 0, out=memory.empty(x.shape, x)))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (out,), gate = ctx.saved_tensors, torch.ops.aten.threshold_backward
        if torch.is_grad_enabled() or not memory.is_plain(grad):
            return gate(grad, out, 0)
        return gate.grad_input(grad, out, 0, grad_input=memory.empty(out.shape, out))


def relu(x: Tensor, inplace: bool = False) -> Tensor:
    """`F.relu`."""
    large = memory.is_large(x.numel() * x.itemsize, x.device) and memory.is_plain(x)
    if large and x.is_floating_point() and x.is_contiguous() and not inplace:
        return _Relu.apply(x)
    return F.relu(x, inplace)
