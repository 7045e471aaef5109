"""What each torch operation does with a `Deferred` tensor: it is recorded, or gets real tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...distributed.agreement import hash_of
from ...kernels.memory import are_aliases
from ...ops.expressions import Expression, Kind
from ...tensor import local_of
from ...tensor.node_view import divided_rows
from ...tensor.rules import axes, identity
from ...tensor.rules.call import RULES, Call, functions_named, leaves, map_tensors
from ..inputs import Untraceable
from .deferred import Deferred, Memory
from .graph_rules import GRAPH_RULES, expression_of
from .kinds import RESHAPES, cast_on, key_of, kind_of
from .trace import Trace

SAMPLE_ROWS = 2
_KEEP_IDS = RESHAPES | set(functions_named("expand expand_as broadcast_to contiguous repeat long"))
_CONVERSIONS = set(functions_named(axes.CONVERSIONS))
_LENDERS = set(functions_named("view_as reshape_as expand_as type_as to"))
# These concern a tensor's place in autograd's graph, or its memory.
_UNTRACEABLE = {"requires_grad_", "requires_grad", "grad", "data", "backward", "detach_"}
_UNTRACEABLE |= {"retain_grad", "data_ptr", "untyped_storage", "stride", "as_strided"}


def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    rule = RULES.get(func)
    if rule is identity.metadata or (rule is None and identity.is_plain_property(func)):
        with _compat.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    call = Call(func, args, kwargs)
    deferred = [x for x in call.tensors() if isinstance(x, Deferred)]
    trace = deferred[0].owner
    if call.name == "requires_grad" and len(args) == 1:
        return deferred[0].expression.requires_grad
    trace.check_mode(call.name)
    if call.name in _UNTRACEABLE or any(x.owner is not trace for x in deferred):
        raise Untraceable(f"'{call.name}' inside the message")
    if (fill := axes.as_masked_fill(call)) is not None and isinstance(call.input, Deferred):
        fill.run()
        return None
    if trace.tile.group.size > 1:
        trace.history = hash_of((trace.history, call.history()))
    if func in _LENDERS:
        call = _without_lenders(call)
        if not isinstance(call.input, Deferred):
            return call.run()
    writes = call.in_place or call.name == "__setitem__"
    if isinstance(call.kwargs.get("out"), Tensor | tuple):
        raise Untraceable(f"'{call.name}' with out=")
    if writes and isinstance(call.input, Deferred) and not _is_sole(call.input):
        raise Untraceable(f"'{call.name}', which writes to an argument or to a view")
    result = GRAPH_RULES[func](call, trace) if func in GRAPH_RULES else NotImplemented
    result = _recorded(call, trace) if result is NotImplemented else result
    result = _on_real_tensors(call, trace, writes) if result is NotImplemented else result
    if writes and isinstance(x := call.input, Deferred) and result is not x:
        x.expression, x.make, x.fill = result.expression, None, None
        return None if call.name == "__setitem__" else x
    return result


def _without_lenders(call: Call) -> Call:
    """Rewrites `view_as`, `type_as` and the like, which read only a tensor's shape or type."""
    x, other = call.input, call.get(1, "other tensor")
    if not isinstance(other, Tensor):
        return call
    if call.name in ("to", "type_as"):
        return Call(Tensor.to, (x, other.device, other.dtype, *call.args[2:]), {})
    return Call(getattr(Tensor, call.name.removesuffix("_as")), (x, other.shape), {})


def _is_sole(x: Deferred) -> bool:
    """Whether a write to it can show in no other tensor."""
    others = (other for other in x.owner.alive() if other is not x)
    return not x.memory.is_foreign and not any(other.memory is x.memory for other in others)


def _recorded(call: Call, trace: Trace) -> Any:
    """The call's deferred result, or `NotImplemented` unless it treats each row alone."""
    if call.in_place and not isinstance(call.input, Deferred):
        return NotImplemented
    deferred = [x for x in call.tensors() if isinstance(x, Deferred)]
    # A guess, such as a table with as many rows as there are edges, comes last.
    for lead in sorted(deferred, key=lambda x: x.expression.is_stored or x.fill is not None):
        found = axes.analyse(call, lead, lead.expression.axis)
        if found is not None and found.result_axis is not None:
            return _record(call, found, lead, trace)
    return NotImplemented


def _record(call: Call, found: axes.RowWise, lead: Deferred, trace: Trace) -> Any:
    space, tensors, result_axis = lead.expression.space, call.tensors(), found.result_axis
    assert result_axis is not None
    operands = [
        expression_of(
            x, trace, space if id(x) in found.axes else "whole", found.axes.get(id(x), 0), call.name
        )
        for x in tensors
    ]
    run = _replay(call, found, tensors, trace.device)
    samples = [_sample(x, trace.device) for x in operands]
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x):
            result = run(SAMPLE_ROWS, *samples)
    except (RuntimeError, IndexError, ValueError, TypeError):
        return NotImplemented  # With real tensors, torch words the error by the true shapes.
    outs = leaves(result)
    if not outs or not all(isinstance(out, Tensor) and out.device == trace.device for out in outs):
        return NotImplemented

    def expression(
        out: Tensor, kind: Kind, run: Callable[..., Any], operands: Any, key: Hashable
    ) -> Expression:
        axis = result_axis(out.dim())
        shape = torch.Size((*out.shape[:axis], trace.counts[space], *out.shape[axis + 1 :]))
        described = (space, axis, shape, out.dtype, out.requires_grad)
        return Expression(*described, kind, run, tuple(operands), call.name.strip("_"), key)

    kind, detail = kind_of(call, operands, result)
    whole = expression(outs[0], kind, run, operands, key_of(call, found, trace.device))
    whole.detail = detail
    places = iter(range(len(outs)))

    def wrap(out: Tensor) -> Deferred:
        at = next(places)
        own = whole if out is result else expression(out, "view", _picking(at), [whole], at)
        own.names = lead.expression.names if call.func in _KEEP_IDS else None
        bases = (x for x, sample in zip(tensors, samples, strict=True) if are_aliases(out, sample))
        if (base := next(bases, None)) is None:
            return Deferred(trace, own)
        if not isinstance(base, Deferred):
            return Deferred(trace, own, Memory(is_foreign=True))
        is_cheap = base.memory.is_foreign and (base.make or base.expression.is_stored)
        make = partial(_real_result, call, trace) if is_cheap and out is result else None
        return Deferred(trace, own, base.memory, make)

    is_same = result is samples[0] and not call.in_place and call.func in _CONVERSIONS
    if is_same and isinstance(call.input, Deferred):  # As for `x.to(x.dtype)`.
        return call.input
    return map_tensors(wrap, result)


def _picking(at: int) -> Callable[[int, Any], Tensor]:
    return lambda count, results: leaves(results)[at]


def _sample(x: Expression, device: torch.device) -> Tensor:
    """A stand-in with a few rows, which shows the shape and the type of a result."""
    if x.space == "whole" and type(x.tensor) in (Tensor, torch.nn.Parameter):
        return x.tensor.detach().requires_grad_(x.requires_grad)  # type: ignore[union-attr]
    shape = x.shape if x.space == "whole" else x.shape_for(SAMPLE_ROWS)
    # Ones are safe divisors, and zeros safe ids. Ids are more usual than integer division.
    make = torch.ones if x.dtype.is_floating_point else torch.zeros
    return make(shape, dtype=x.dtype, device=device, requires_grad=x.requires_grad)


def _replay(
    call: Call, found: axes.RowWise, tensors: list[Tensor], device: torch.device
) -> Callable[..., Any]:
    """The function `run(count, *tensors)`, which repeats the call on a block of `count` rows.

    It holds none of the call's tensors, and writes to none of those that it is given.
    """
    slots = {id(x): torch.empty(0) for x in tensors}
    template, run = call.mapped(lambda x: slots[id(x)]), found.run
    memo = {id(slot): slot for slot in slots.values()}  # The caller may change a list of ids later.
    template.args, template.kwargs = deepcopy((template.args, template.kwargs), memo)
    places = {id(slot): at for at, slot in enumerate(slots.values())}
    written = places[id(template.input)] if call.in_place else None
    cast = cast_on(device)

    def replay(count: int, *values: Tensor) -> Any:
        if written is not None:
            values = (*values[:written], values[written].clone(), *values[written + 1 :])
        with torch.autocast(device.type, cast, cache_enabled=False) if cast else nullcontext():
            return run(template.mapped(lambda slot: values[places[id(slot)]]), count)

    return replay


def _real_result(call: Call, trace: Trace) -> Any:
    return _with_values(call, trace).run()


def _with_values(call: Call, trace: Trace) -> Call:
    deferred = [x for x in call.tensors() if isinstance(x, Deferred)]
    values = dict(zip(map(id, deferred), trace.values(deferred, call.name), strict=True))
    return call.mapped(lambda x: values.get(id(x), x))


def _on_real_tensors(call: Call, trace: Trace, writes: bool) -> Any:
    """Computes the deferred arguments, and runs the call on them.

    Results that seem to have the same rows are deferred again, so later steps run by blocks.
    """
    lead = next(x for x in call.tensors() if isinstance(x, Deferred)).expression
    real = _with_values(call, trace)
    if writes and isinstance(call.input, Deferred):  # What was recorded needs the old values.
        old, copy = real.input, real.input.clone()
        real.mapped(lambda x: copy if x is old else x).run()
        written = call.input.expression
        return Deferred(trace, trace.input(copy, written.space, written.axis))
    given, values = (leaves((each.args, each.kwargs)) for each in (call, real))

    def wrap(out: Tensor) -> Tensor:
        bases = [x for x, value in zip(given, values, strict=True) if _shares_memory(out, value)]
        for x in bases:
            if isinstance(x, Deferred):
                x.memory.is_foreign = True
        if bases:
            return out
        for space in dict.fromkeys((lead.space, "edges", "targets")):
            if (found := trace.perhaps_on_rows(out, (lead.axis, 0), space, False)) is not out:
                return found
        return out

    return map_tensors(wrap, real.run())


def _shares_memory(x: Tensor, other: object) -> bool:
    if not isinstance(other, Tensor) or not x.layout == other.layout == torch.strided:
        return False
    return are_aliases(local_of(divided_rows(x)), local_of(divided_rows(other)))


Deferred._dispatch = staticmethod(_dispatch)
