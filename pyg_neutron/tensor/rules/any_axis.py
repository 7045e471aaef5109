"""The rule for every call that `axes.py` finds to be row-wise, and all rules of a `NodeView`."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...distributed import collectives
from ...distributed.agreement import Agreement
from ...distributed.layout import Layout
from ...kernels.memory import are_aliases
from ..node_tensor import NodeTensor
from ..node_view import NodeView, divided_axis, divided_rows, on_axis, rows_first
from . import axes, identity, losses
from .call import RULES, Call, functions_named, leaves, map_tensors
from .gathering import gathered_view, whole_of
from .local import localize
from .reductions import warn_if_partial
from .shapes import whole_meta
from .streaming import by_blocks, must_stream

_VIEWS = {
    Tensor.T.__get__,  # type: ignore[attr-defined]
    Tensor.mT.__get__,  # type: ignore[attr-defined]
    *functions_named("""
        view reshape view_as reshape_as flatten unflatten squeeze unsqueeze contiguous expand
        expand_as broadcast_to permute transpose swapaxes swapdims movedim moveaxis t
    """),
}
_KEEP_STRIDES = set(functions_named(f"{axes.POINTWISE} {axes.CONVERSIONS}"))
_IDS = (torch.int32, torch.int64)
_REDUCTIONS = set(functions_named("sum mean var std amax amin"))
_ON_ELEMENTS = set(functions_named("dropout rand_like randn_like"))


def along_any_axis(call: Call) -> Any:
    for x in call.tensors():
        axis = divided_axis(x)
        if axis is not None and (found := axes.analyse(call, x, axis)) is not None:
            return _run(call, found, x)
    return NotImplemented


def _run(call: Call, found: axes.RowWise, lead: Tensor) -> Any:
    """`lead` is the operand whose rows stay where they are."""
    if call.name == "detach_":
        return NotImplemented
    if call.in_place and divided_axis(call.input) != found.axes.get(id(call.input), -1):
        return NotImplemented
    if _compat.is_in_custom_function() and (isinstance(lead, NodeView) or call.func in _VIEWS):
        return NotImplemented  # Autograd would attach the Function to a view, and not to its rows.
    if lead.dtype in _IDS and _leaves_first_axis(call, found, lead):
        return NotImplemented  # Such as an `edge_index`, which other code must be able to read.
    lead = call.input if call.in_place else lead
    tensors = sorted(call.tensors(), key=lambda x: x is not lead)
    if call.name.endswith("_as") or call.name == "to":  # The others only lend a shape or a type.
        tensors = [lead]
    given = [_brought(x, found.axes.get(id(x)), call.name) for x in tensors]
    by_rows = [rows for x, rows in zip(tensors, given, strict=True) if id(x) in found.axes]
    source = by_rows[0]
    assert isinstance(source, NodeTensor)
    if (localized := localize(Call(call.func, given, {}), by_rows)) is None:
        return NotImplemented
    rows = localized[1]
    own = {
        id(x): local.movedim(0, found.axes[id(x)]) if found.axes.get(id(x)) else local
        for x, local in zip(tensors, localized[0].args, strict=True)
    }
    history = call.mapped(divided_rows).history()
    has_ids = any(x.dtype in _IDS for x in by_rows)  # These may be bad.
    with Agreement(rows.group, call.name, defer=True) if has_ids else nullcontext():
        local, result = call.mapped(lambda x: own.get(id(x), x)), None
        on_rows = [own[at] for at in found.axes if at in own]
        if must_stream(on_rows, rows) and found.result_axis and not any(found.axes.values()):
            result = by_blocks(found.run, local, on_rows, rows)
        result = found.run(local, rows.count) if result is None else result
    if call.in_place:
        source._written(history)
        if isinstance(lead, NodeView):
            lead.link()
        return lead
    if found.result_axis is None:
        return _summed(call, result, by_rows, rows)
    if result is own[id(lead)] and call.func not in _VIEWS:
        return lead
    places, result_axis = count(), found.result_axis

    def wrap(out: Tensor) -> Tensor:
        at = next(places)
        outline, is_view = _outline_after(call, lead, at, are_aliases(out, source._stored))
        if outline is None and is_view:
            return lead
        axis = result_axis(out.dim())
        stored = out.movedim(axis, 0) if axis else out
        if not is_view and (axis or call.func in _VIEWS):
            stored = stored.clone(memory_format=torch.contiguous_format)
        divided = source._like(stored, history=history + at)
        return NodeView(divided, axis, outline) if axis else divided

    return map_tensors(wrap, result)


def _leaves_first_axis(call: Call, found: axes.RowWise, lead: Tensor) -> bool:
    turns = call.func in _VIEWS or call.name in ("stack", "__getitem__", "repeat", "tile")
    if not turns or not any(x is lead for x in leaves(call.input)):
        return False
    ndim = call.mapped(_outline).run().dim()
    return found.result_axis is not None and found.result_axis(ndim) > 0


def _brought(x: Tensor, axis: int | None, name: str) -> Tensor:
    """With the rows first, if it has them."""
    if axis is not None and divided_axis(x) == axis:
        return rows_first(x, axis)
    if isinstance(x, NodeView) or axis is not None:
        x = whole_of(x, name)
    return x.movedim(axis, 0) if axis else x


def _summed(call: Call, own: Tensor, operands: list[Tensor], rows: Layout) -> Tensor:
    warn_if_partial(rows, call.name)
    with Agreement(rows.group, call.name, defer=True) as agreement:
        for at, x in enumerate(operands):
            agreement.require(x._facts(f"operand {at}") if isinstance(x, NodeTensor) else {})
        agreement.require({"the shape of the result": own.shape})
    return collectives.sum_ranks(own, rows.group)


def _outline(x: Tensor) -> Tensor:
    return x.outline if isinstance(x, NodeView) else whole_meta(x)


def _outline_after(call: Call, lead: Tensor, at: int, is_alias: bool) -> tuple[Tensor | None, bool]:
    """The strides of result `at` as a whole tensor, if they matter, and whether it is a view.

    Neither may depend on how many rows this rank has. `lead` itself counts as a view without any.
    """
    if call.func in _VIEWS or is_alias:
        meta = call.mapped(_outline)
        outline = leaves(meta.run())[at]
        return None if outline is meta.input else outline, are_aliases(outline, meta.input)
    if not isinstance(lead, NodeView) or call.func not in _KEEP_STRIDES:
        return None, False
    shapes = [x.shape for x in call.tensors() if call.name not in ("to", "type_as")]
    is_same = torch.broadcast_shapes(lead.shape, *shapes) == lead.shape
    return torch.empty_like(lead.outline) if is_same else None, False


def with_views(call: Call) -> Any:
    """For a call with a `NodeView` among its operands."""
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
    result = call.mapped(_outline).run()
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
    result = call.mapped(lambda x: _brought(x, view.axis, call.name)).run()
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
    """What concerns the tensor's place in autograd's graph, which a gathered copy has not."""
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
