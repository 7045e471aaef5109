"""Rules for calls that have a `NodeView` among their operands."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...kernels.memory import are_aliases
from ..node_tensor import NodeTensor
from ..node_view import NodeView, divided_rows, on_axis, rows_first
from . import axes, identity, losses
from .any_axis import along_any_axis, outline_of, with_rows_first
from .call import RULES, Call, functions_named, map_tensors
from .gathering import gathered_view

_REDUCTIONS = set(functions_named("sum mean var std amax amin"))
_ON_ELEMENTS = set(functions_named("dropout rand_like randn_like"))


def with_views(call: Call) -> Any:
    """Tries each rule in turn, and gathers the views if none applies."""
    x, rule = call.input, RULES.get(call.func)
    if isinstance(x, NodeView) and rule in (identity.of_stored_rows, identity.strides):
        return call.func(
            x.outline if rule is identity.strides else x.rows, *call.args[1:], **call.kwargs
        )
    if _compat.is_in_custom_function():
        _refuse_stale(call)
    else:
        for attempt in (along_any_axis, _merged, _on_elements, _reduced, _indexed, _of_autograd):
            if (result := attempt(call)) is not NotImplemented:
                return result
    return call.mapped(partial(_gathered_view, call.name)).run()


def _refuse_stale(call: Call) -> None:
    for x in call.tensors():
        if not isinstance(x, NodeView) or not x.requires_grad:
            continue
        if x.linked_at != x.rows._edits[0] or (call.in_place and x is call.input):
            raise RuntimeError(
                "A transposed view of a NodeTensor went into a custom autograd.Function and "
                "was changed in place. Pass the Function a clone()"
            )


def _gathered_view(name: str, x: Tensor) -> Tensor:
    return gathered_view(x, name) if isinstance(x, NodeView) else x


def _merged(call: Call) -> Any:
    """A copy of `[H, N, ...]` as `[H * N, ...]`, which joins `H` tensors along the nodes."""
    x = call.input
    if call.name not in ("reshape", "flatten") or not isinstance(x, NodeView) or x.axis != 1:
        return NotImplemented
    result = call.mapped(outline_of).run()
    if are_aliases(result, x.outline) or result.shape != (len(x) * len(x.rows), *x.shape[2:]):
        return NotImplemented
    return torch.cat(x.rows.unbind(1))


def _on_elements(call: Call) -> Any:
    """Random values and losses, for which it does not matter where an element stands."""
    if call.func not in _ON_ELEMENTS and call.func not in losses.ELEMENTWISE:
        return NotImplemented
    view = next(x for x in call.tensors() if isinstance(x, NodeView))
    if any(x.shape != view.shape for x in call.tensors()) or "batchmean" in call.kwargs.values():
        return NotImplemented
    result = call.mapped(lambda x: with_rows_first(x, view.axis, call.name)).run()
    if result is view.rows:
        view.link()
        return view
    return on_axis(result, view.axis) if result.dim() else result


def _reduced(call: Call) -> Any:
    """A reduction that includes the axis of the nodes."""
    x, dim = call.input, call.get(1, "dim axis")
    if call.func not in _REDUCTIONS or not isinstance(x, NodeView) or len(call.args) > 2:
        return NotImplemented
    if (dims := axes.named_axes(list(range(x.dim())) if dim is None else dim, x.dim())) is None:
        return NotImplemented
    options = {
        key: call.kwargs[key] for key in ("dtype", "correction", "unbiased") if key in call.kwargs
    }
    moved = [0 if d == x.axis else d + (d < x.axis) for d in dims]
    out = call.func(x.rows, moved, keepdim=True, **options).movedim(0, x.axis)
    return out if call.get(None, "keepdim keepdims") else out.squeeze(dims)


def _indexed(call: Call) -> Any:
    """`x[:, mask]` and its kin, which select nodes and nothing else."""
    x, index = call.input, call.get(1, "")
    if call.func is not Tensor.__getitem__ or not isinstance(x, NodeView):
        return NotImplemented
    parts = list(index) if isinstance(index, tuple) else [index]
    if (at := next((at for at, part in enumerate(parts) if part is Ellipsis), None)) is not None:
        parts[at : at + 1] = [slice(None)] * (x.dim() - len(parts) + 1)
    if len(parts) <= x.axis:
        return NotImplemented
    chosen = parts.pop(x.axis)
    keeps_axis = isinstance(chosen, slice) or (isinstance(chosen, Tensor) and chosen.dim() == 1)
    if not keeps_axis or not all(isinstance(p, slice) and p == slice(None) for p in parts):
        return NotImplemented
    rows = x.rows[chosen]
    if isinstance(chosen, slice) and isinstance(rows, NodeTensor):
        return NodeView(rows, x.axis, x.outline[index])
    return on_axis(rows, x.axis)


def _of_autograd(call: Call) -> Any:
    """Gradients, hooks and flags, which must reach the view's rows and not a gathered copy."""
    x = call.input
    if call.func is torch.autograd.grad:
        inputs = call.args[1]
        rows = tuple(divided_rows(x) for x in inputs)
        options = map_tensors(partial(_gathered_view, "grad"), call.kwargs)
        grads = torch.autograd.grad(
            map_tensors(partial(_gathered_view, "grad"), call.args[0]), rows, **options
        )
        return tuple(
            on_axis(grad, x.axis) if isinstance(x, NodeView) and grad is not None else grad
            for x, grad in zip(inputs, grads, strict=True)
        )
    if not isinstance(x, NodeView):
        return NotImplemented
    if call.name == "register_hook":
        hook, axis = call.args[1], x.axis

        def on_rows(grad: Tensor) -> Tensor | None:
            result = hook(on_axis(grad, axis))
            return None if result is None else rows_first(result, axis)

        return x.rows.register_hook(on_rows)
    if call.name in ("grad", "data", "grad_fn") and len(call.args) == 1:
        found = call.func(x.rows)
        return on_axis(found, x.axis) if isinstance(found, Tensor) else found
    if call.name in ("requires_grad_", "requires_grad", "detach_"):
        result = call.func(x.rows, *call.args[1:], **call.kwargs)
        x.link()
        return None if result is None else x
    return NotImplemented
