"""The rule for every call that `axes` finds to be row-wise, whichever axis has the nodes."""

from __future__ import annotations

from contextlib import nullcontext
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
from ..node_view import NodeView, divided_axis, divided_rows, rows_first
from . import axes
from .call import Call, functions_named, leaves, map_tensors
from .gathering import whole_of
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


def along_any_axis(call: Call) -> Any:
    for x in call.tensors():
        axis = divided_axis(x)
        if axis is not None and (found := axes.analyse(call, x, axis)) is not None:
            return _run(call, found, x)
    return NotImplemented


def _run(call: Call, found: axes.RowWise, lead: Tensor) -> Any:
    """Runs a row-wise call on the stored rows. Other operands follow the layout of `lead`."""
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
    given = [with_rows_first(x, found.axes.get(id(x)), call.name) for x in tensors]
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
    has_ids = any(x.dtype in _IDS for x in by_rows)  # One rank may meet an id out of range.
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
    ndim = call.mapped(outline_of).run().dim()
    return found.result_axis is not None and found.result_axis(ndim) > 0


def with_rows_first(x: Tensor, axis: int | None, name: str) -> Tensor:
    """`x` with `axis` moved to the front. It is gathered unless the ranks divide that axis."""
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


def outline_of(x: Tensor) -> Tensor:
    """A meta tensor with the shape and the strides of the whole `x`."""
    return x.outline if isinstance(x, NodeView) else whole_meta(x)


def _outline_after(call: Call, lead: Tensor, at: int, is_alias: bool) -> tuple[Tensor | None, bool]:
    """The strides of result `at` as a whole tensor, if they matter, and whether it is a view.

    Neither may depend on how many rows this rank has. `lead` itself counts as a view without any.
    """
    if call.func in _VIEWS or is_alias:
        meta = call.mapped(outline_of)
        outline = leaves(meta.run())[at]
        return None if outline is meta.input else outline, are_aliases(outline, meta.input)
    if not isinstance(lead, NodeView) or call.func not in _KEEP_STRIDES:
        return None, False
    shapes = [x.shape for x in call.tensors() if call.name not in ("to", "type_as")]
    is_same = torch.broadcast_shapes(lead.shape, *shapes) == lead.shape
    return torch.empty_like(lead.outline) if is_same else None, False
