"""Rules for the operations that pass between edges and their ends, and for random values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import kernels
from ...ops.blocks import Block
from ...ops.expressions import Expression, Kind, Space, filled
from ...ops.segments import along, segment_max, segment_sum
from ...tensor.rules.axes import named_axes
from ...tensor.rules.call import Call, functions_named
from ...tensor.rules.random import dropout_from, key_for
from .deferred import Deferred, Memory
from .trace import Trace

Rule = Callable[[Call, Trace], Any]
GRAPH_RULES: dict[Any, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        GRAPH_RULES.update(dict.fromkeys(functions_named(names), handler))
        return handler

    return register


def expression_of(x: Tensor, trace: Trace, space: Space, axis: int, name: str) -> Expression:
    """The expression of any tensor, deferred or not, with rows of `space` along `axis`."""
    if not isinstance(x, Deferred):
        trace.watch(x)
        return trace.input(x, space, axis)
    if (x.expression.space, x.expression.axis) == (space, axis):
        return x.expression
    if x.fill is not None and space != "whole":
        return filled(x.shape, x.fill, x.dtype, space, axis, trace.device)
    return trace.input(trace.values([x], name)[0], space, axis)


def _learns(*operands: Expression) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in operands)


@_rule("new_zeros new_ones new_full new_empty new_tensor new")
def _new(call: Call, trace: Trace) -> Any:
    """Defers a constant tensor on targets or edges, such as the zeros that `scatter` adds to."""
    x, axis = call.input, call.input.expression.axis if isinstance(call.input, Deferred) else None
    if axis is None:
        return NotImplemented
    like = torch.empty(0, dtype=x.dtype, device=x.device)
    make = partial(call.func, like, *call.args[1:], **call.kwargs)
    value = {"new_zeros": 0, "new_ones": 1, "new_full": call.get(2, "fill_value")}.get(call.name)
    if len(call.tensors()) > 1:
        return NotImplemented
    if value is None or set(call.kwargs) - {"dtype", "size", "fill_value"}:
        return make()
    meta = call.func(like.to("meta"), *call.args[1:], **call.kwargs)
    for at in (at for at in (axis, 0) if at < meta.dim()):
        for space in ("targets", "edges"):
            if meta.size(at) == trace.counts[space]:
                expression = filled(meta.shape, value, meta.dtype, space, at, trace.device)
                out = Deferred(trace, expression, make=make)
                out.fill = value
                return out
    return make()


def _end_named(index: Any) -> Space | None:
    return index.expression.names if isinstance(index, Deferred) else None


@_rule("index_select gather __getitem__")
def _from_ends(call: Call, trace: Trace) -> Any:
    """`x[index]`, where `index` holds each edge's source or target."""
    x = call.input
    if call.name == "__getitem__":
        parts = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        if parts and all(isinstance(part, slice) and part == slice(None) for part in parts[1:]):
            dim, index = 0, parts[0]
        else:
            return NotImplemented
        if type(index) is int and isinstance(x, Deferred) and x.ends and -2 <= index < 2:
            return x.ends[index]()
    else:
        dim, index = call.get(1, "dim"), call.get(2, "index")
    if (end := _end_named(index)) is None or (dims := named_axes(dim, x.dim())) is None:
        return NotImplemented
    (axis,) = dims
    shape = (*x.shape[:axis], trace.counts["edges"], *x.shape[axis + 1 :])
    if call.name == "gather":
        fits = index.shape == shape and index.expression.axis == axis
    else:
        fits = index.dim() == 1
    if not fits or x.size(axis) != trace.counts[end] or x.layout != torch.strided:
        return NotImplemented
    if end == "targets":
        return Deferred(trace, trace.lifted(expression_of(x, trace, end, axis, call.name)))
    x = trace.values([x], call.name)[0] if isinstance(x, Deferred) else x
    trace.watch(x)
    return Deferred(trace, trace.on_edges(x, end, axis))


@_rule("unbind")
def _both_ends(call: Call, trace: Trace) -> Any:
    x = call.input
    return (
        tuple(end() for end in x.ends) if x.ends and call.get(1, "dim", 0) == 0 else NotImplemented
    )


@_rule("scatter_add index_add scatter_reduce")
def _to_targets(call: Call, trace: Trace) -> Any:
    """Records a scatter by the edges' own targets as a reduction over each target's edges."""
    into, index, x = call.input, call.get(2, "index"), call.get(3, "src source")
    dims = named_axes(call.get(1, "dim"), into.dim())
    if _end_named(index) != "targets" or dims is None or "alpha" in call.kwargs:
        return NotImplemented
    (axis,) = dims
    shape = (*into.shape[:axis], trace.counts["edges"], *into.shape[axis + 1 :])
    if "scatter" in call.name:
        fits = index.shape == shape and index.expression.axis == axis
    else:
        fits = index.dim() == 1
    expected = (shape, into.dtype, trace.counts["targets"])
    if not fits or (x.shape, x.dtype, into.size(axis)) != expected:
        return NotImplemented
    messages = expression_of(x, trace, "edges", axis, call.name)

    def result(kind: Kind, run: Callable[..., Tensor], *operands: Expression) -> Deferred:
        described = (into.shape, into.dtype, _learns(*operands))
        name = call.get(4, "reduce", "sum")
        return Deferred(trace, Expression("targets", axis, *described, kind, run, operands, name))

    if "add" in call.name:
        total = result("sum", partial(_sum, axis), messages)
        if isinstance(into, Deferred) and into.fill == 0:
            return total
        return into.add_(total) if call.in_place else into + total
    if call.in_place and not isinstance(into, Deferred):
        return NotImplemented
    options = (call.get(4, "reduce"), call.kwargs.get("include_self", True))
    is_zero = isinstance(into, Deferred) and into.fill == 0
    if options == ("amax", False) and is_zero:
        return result("max", partial(_maximum, axis), messages)
    if options == ("amin", False) and is_zero and x.is_floating_point():
        return result("min", lambda block, x: 0 - _maximum(axis, block, -x), messages)
    start = expression_of(into, trace, "targets", axis, call.name)
    return result("reduction", partial(_reduce, axis, *options), start, messages)


def _sum(axis: int, block: Block, x: Tensor) -> Tensor:
    return along(axis, lambda x: segment_sum(x, block.index, block.count("targets")), x)


def _maximum(axis: int, block: Block, x: Tensor) -> Tensor:
    return along(axis, lambda x: segment_max(x, block.index, block.rowptr), x)


def _reduce(
    axis: int, how: str, include_self: bool, block: Block, start: Tensor, x: Tensor
) -> Tensor:
    index = block.index.long().view(*[1] * axis, -1, *[1] * (x.dim() - axis - 1)).expand_as(x)
    return start.scatter_reduce(axis, index, x, how, include_self=include_self)


@_rule("dropout")
def _dropout(call: Call, trace: Trace) -> Any:
    x, p = call.input, float(call.get(1, "p"))
    if not 0 < p <= 1 or not call.get(2, "training train") or x.dtype not in kernels.FLOATS:
        return x if 0 <= p <= 1 and x.dtype in kernels.FLOATS else NotImplemented
    given = x.expression
    space, axis = given.space, given.axis
    if trace.is_small:
        ones = torch.ones(x.shape, dtype=x.dtype, device=x.device)
        mask = call.mapped(lambda _: ones).run()
        trace.trusted.add(id(mask))
        return x * Deferred(trace, trace.input(mask, space, axis))
    key = key_for(trace.tile.group)

    def run(block: Block, x: Tensor) -> Tensor:
        return along(axis, lambda x: dropout_from(x, p, key, block.ids(space)), x)

    out = Expression(space, axis, x.shape, x.dtype, _learns(given), "dropout", run, (given,))
    out.name, out.key, out.detail = "dropout", p, (p, key)
    return Deferred(trace, out)


@_rule("rand_like randn_like")
def _random_like(call: Call, trace: Trace) -> Any:
    """Every rank draws torch's own values for the whole tensor."""
    x = call.input
    values = call.mapped(lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device)).run()
    trace.trusted.add(id(values))
    return trace.perhaps_on_rows(values, [x.expression.axis], x.expression.space, False)


@_rule("is_contiguous")
def _is_contiguous(call: Call, trace: Trace) -> Any:
    """Either answer leads to the same values."""
    return True


def both_ends(trace: Trace, ends: Sequence[Callable[[], Deferred]], whole: Tensor) -> Deferred:
    """The `edge_index`, whose two rows are known to name the ends of the edges."""
    rows = tuple(end().expression for end in ends)
    shape = torch.Size((2, trace.counts["edges"]))
    stacked = Expression("edges", 1, shape, torch.int64, False, "view", _stack, rows, "stack")
    out = Deferred(trace, stacked, Memory(is_foreign=True), lambda: whole)
    out.ends = ends
    return out


def _stack(count: int, *rows: Tensor) -> Tensor:
    return torch.stack(rows)
