"""One differentiable product with an `Operator`. Its backward is the same with the transpose."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..distributed.backward import same_backward
from ..distributed.collectives import to_columns
from ..graph import Operator
from ..kernels.matrix import Matrix
from .pipeline import Pipeline


def hop(
    pipeline: Pipeline,
    x: Tensor,
    start: Tensor | None,
    from_rows: bool,
    to_rows: bool,
    dtype: torch.dtype,
    keep: bool = False,
) -> tuple[Tensor, Tensor]:
    """`Pipeline.run`, differentiable in `x`, `start` and the operator's weights."""
    operator = pipeline.operator
    keep = keep or (operator.requires_grad and torch.is_grad_enabled())
    options = (from_rows, to_rows, dtype, keep)
    return _Hop.apply(x, start, operator.values, operator.diagonal, pipeline, options)


class _Hop(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        start: Tensor | None,
        values: Tensor | None,
        diagonal: Tensor | None,
        pipeline: Pipeline,
        options: tuple[bool, bool, torch.dtype, bool],
    ) -> tuple[Tensor, Tensor | None]:
        ctx.pipeline, ctx.sides, ctx.dtype = pipeline, options[:2], x.dtype
        ctx.check = same_backward(pipeline.group)
        ctx.set_materialize_grads(False)
        out, columns = pipeline.run(_in_precision(x, options[2]), start, *options)
        columns = None if columns is None else columns.detach()
        ctx.result = (out.shape, out.dtype)
        if any(ctx.needs_input_grad[2:4]):
            ctx.save_for_backward(columns, values, diagonal)
        return out, columns

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_columns: Tensor | None) -> tuple[Any, ...]:
        needs_x, needs_start, needs_values, needs_diagonal = ctx.needs_input_grad[:4]
        adjoint, (from_rows, to_rows) = ctx.pipeline.adjoint(), ctx.sides
        if from_rows or to_rows:
            ctx.check()
        if grad is None:
            device = adjoint.operator.topology.device
            grad = torch.zeros(ctx.result[0], dtype=ctx.result[1], device=device)
        if needs_x:
            keep = needs_start or needs_values or needs_diagonal
            dtype = torch.float64 if grad.dtype == torch.float64 else ctx.dtype
            if dtype.itemsize == 2 and not keep and kernels.backend(grad) is kernels.cuda:
                grad = grad.to(dtype)  # Half the bytes for each edge. PyG rounds each message too.
            of_x, grad = hop(adjoint, grad, of_columns, to_rows, from_rows, dtype, keep)
        else:
            of_x = None
            grad = to_columns(grad, adjoint.sources, adjoint.columns) if to_rows else grad

        of_values = of_diagonal = None
        if needs_values or needs_diagonal:
            x = ctx.saved_tensors[0]
            wide = kernels.sum_dtype(torch.promote_types(grad.dtype, x.dtype))
            operator = ctx.pipeline.operator
            left, right = (
                side.to(wide) if scale is None else side * scale.to(wide)[:, None]
                for side, scale in ((grad, operator.row_scale), (x, operator.col_scale))
            )
            if needs_values:
                of_values = _Sampled.apply(left, right, ctx.pipeline)
            if needs_diagonal:
                of_diagonal = (left * right).sum(1)
        return of_x, grad if needs_start else None, of_values, of_diagonal, None, None


def _in_precision(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Kernels read half types into float32 sums, but mix nothing with float64."""
    wide = kernels.sum_dtype(dtype)
    return x if kernels.sum_dtype(x.dtype) == wide else x.to(wide)


class _Sampled(torch.autograd.Function):
    """`left[i] @ right[j]` for each edge `j -> i`, in the edges' order: an SDDMM."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, pipeline: Pipeline) -> Tensor:
        ctx.pipeline, operator = pipeline, pipeline.operator
        ctx.save_for_backward(left, right)
        topology, end = operator.topology, operator.end
        a = Matrix(*topology.csr(end), order=topology.row_order(end), cusparse=operator.cusparse)
        return topology.unsort(kernels.sddmm(a, left, right), end)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        left, right = ctx.saved_tensors
        given = ctx.pipeline.operator
        operator = Operator(given.topology, given.end, values=grad, cusparse=given.cusparse)
        pipeline = replace(ctx.pipeline, operator=operator)
        return (
            hop(pipeline, right, None, False, False, left.dtype)[0],
            hop(pipeline.adjoint(), left, None, False, False, left.dtype)[0],
            None,
        )
