"""Passes between edges and their ends within a block. All are differentiable any number of times.

Rows lie on the first axis. An index is trusted to be in range.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..kernels import memory
from ..kernels.cpu import rows as cpu_rows
from ..kernels.dense import linear_map
from ..kernels.matrix import Matrix

WIDEST = 1024  # The kernels unroll a row.


def _suits_kernels(x: Tensor) -> bool:
    is_usual = x.is_cpu and x.dtype in (torch.float32, torch.float64) and memory.is_plain(x)
    return is_usual and 0 < x.numel() <= len(x) * WIDEST


def along(axis: int, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies `run`, which takes rows on the first axis, to an `x` that has them on `axis`."""
    return run(x.movedim(axis, 0)).movedim(0, axis) if axis else run(x)


def take(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`."""
    if not (_suits_kernels(x) and x.is_contiguous() and len(index)):
        return x.index_select(0, index)

    def run(x: Tensor) -> Tensor:
        out = x.new_empty(len(index), *x.shape[1:])
        cpu_rows.take_rows(x.view(len(x), -1), index, out.view(len(index), -1))
        return out

    count = len(x)
    return linear_map(x, run, lambda grad: segment_sum(grad, index, count))


def add_to(total: Tensor, index: Tensor, x: Tensor) -> Tensor:
    """`total.index_add_(0, index, x)`, for a contiguous `total` and without a gradient."""
    x = x.to(total.dtype)
    if not _suits_kernels(x):
        return total.index_add_(0, index, x)
    cpu_rows.add_rows(total.view(len(total), -1), index, x.contiguous().view(len(x), -1))
    return total


def segment_sum(x: Tensor, index: Tensor, count: int) -> Tensor:
    """The adjoint of `take`, with `count` rows."""
    if not _suits_kernels(x):
        return x.new_zeros(count, *x.shape[1:]).index_add_(0, index, x)

    def run(x: Tensor) -> Tensor:
        return add_to(x.new_zeros(count, *x.shape[1:]), index, x)

    return linear_map(x, run, lambda grad: take(grad.contiguous(), index))


def segment_max(x: Tensor, index: Tensor, rowptr: Tensor) -> Tensor:
    """PyG's `scatter` with `"max"`, for the sorted `index` that `rowptr` stands for."""
    if _suits_kernels(x):
        return _SegmentMax.apply(x, index, rowptr)
    index = index.long().view(-1, *[1] * (x.dim() - 1)).expand_as(x)
    zeros = x.new_zeros(len(rowptr) - 1, *x.shape[1:])
    return zeros.scatter_reduce(0, index, x, "amax", include_self=False)


class _SegmentMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, rowptr: Tensor) -> Tensor:
        matrix = Matrix(rowptr, torch.arange(len(x), dtype=torch.int32))
        out = kernels.maximum(matrix, x.contiguous().view(len(x), -1)).view(-1, *x.shape[1:])
        ctx.save_for_backward(x, index, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """Ties share the gradient. In torch, the zero that a result starts from counts as one."""
        x, index, out = (saved.detach() for saved in ctx.saved_tensors)
        ties = take(out, index).eq_(x)
        share = grad / (segment_sum(ties, index, len(out)) + (out == 0))
        return ties * take(share.contiguous(), index), None, None
