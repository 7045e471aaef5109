"""`NodeView`: a divided tensor whose nodes lie along another axis than the first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .dispatch import DividedTensor
from .node_tensor import NodeTensor
from .workers import pickled_refusal


class NodeView(DividedTensor):
    """It means `rows.movedim(0, axis)`, as `x.t()` and `x.unsqueeze(0)` do for a `NodeTensor`."""

    rows: NodeTensor
    axis: int
    outline: Tensor  # A meta tensor with the shape and the strides that the whole one would have.

    def __new__(cls, rows: NodeTensor, axis: int, outline: Tensor | None = None) -> NodeView:
        shape = (*rows.shape[1 : axis + 1], len(rows), *rows.shape[axis + 1 :])
        self = _compat.make_wrapper(cls, shape, dtype=rows.dtype, device=rows.device)
        self.rows, self.axis = rows, axis
        meta = torch.empty(shape, dtype=rows.dtype, device="meta")
        self.outline = meta if outline is None else outline.to(rows.dtype)
        self.link()
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def link(self) -> None:
        """A custom `autograd.Function` attaches itself to this object, and not to its `rows`."""
        self.linked_at = self.rows._edits[0]
        if self.rows.requires_grad and torch.is_grad_enabled():
            with _compat.DisableTorchFunctionSubclass():
                _Link.apply(self.rows, [self])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{self.rows!r}.movedim(0, {self.axis})"

    def __deepcopy__(self, memo: dict[int, Any]) -> NodeView:
        return NodeView(self.rows.__deepcopy__(memo), self.axis, self.outline)

    def __copy__(self) -> NodeView:
        return NodeView(self.rows, self.axis, self.outline)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the whole plain tensor, so every rank must take part."""
        if refusal := pickled_refusal(self.rows._rows.group):
            return refusal
        whole = self.rows.full().detach().movedim(0, self.axis).contiguous()
        return whole.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def rows_first(x: Tensor, axis: int) -> Tensor:
    """`x.movedim(axis, 0)`, which is a `NodeTensor` if the ranks divide that axis."""
    if isinstance(x, NodeView) and x.axis == axis:
        return x.rows
    return x.movedim(axis, 0) if axis else x


def on_axis(rows: Tensor, axis: int) -> Tensor:
    """The inverse of `rows_first`."""
    if axis == 0:
        return rows
    return NodeView(rows, axis) if isinstance(rows, NodeTensor) else rows.movedim(0, axis)


def divided_rows(x: Any) -> Any:
    """The `NodeTensor` behind a view. Anything else as it is."""
    return x.rows if isinstance(x, NodeView) else x


def divided_axis(x: object) -> int | None:
    return x.axis if isinstance(x, NodeView) else 0 if isinstance(x, NodeTensor) else None


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: NodeTensor, view: list[NodeView]) -> NodeView:
        ctx.axis = view[0].axis
        return view[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return rows_first(grad, ctx.axis), None
