"""Runs a call on the stored rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ...distributed import collectives
from ...distributed.agreement import Agreement
from ...distributed.layout import Layout
from ..equality import equal_on_all_ranks
from ..node_tensor import NodeTensor
from ..parameters import replicate_all
from .call import Call, leaves, map_tensors
from .gathering import whole_of
from .streaming import by_blocks, must_stream


def localize(call: Call, by_rows: Sequence[Tensor]) -> tuple[Call, Layout] | None:
    """The call as this rank runs it: `by_rows` are cut to its rows, and other operands are whole.

    The rows are those of the first `NodeTensor` in `by_rows`. Gives `None` if there is none, or
    if the plain operands differ between ranks, where only the whole tensors give the right result.
    """
    rows = next((x._rows for x in by_rows if isinstance(x, NodeTensor)), None)
    if rows is None or (call.in_place and not isinstance(call.input, NodeTensor)):
        return None
    tensors, cut = call.tensors(), set(map(id, by_rows))
    plain = [x for x in tensors if not isinstance(x, NodeTensor)]
    if any(x.layout != torch.strided for x in plain):
        return None
    if not plain and all(id(x) in cut and x._rows is rows for x in tensors):
        return call.mapped(lambda x: x._local), rows
    if not equal_on_all_ranks(call.name, plain, rows.group):
        return None
    found, whole = {}, {}
    for x in tensors:
        if isinstance(x, NodeTensor) and id(x) in cut and x._rows == rows:
            found[id(x)] = x._local
        elif isinstance(x, NodeTensor) and id(x) in cut and x._rows.group is rows.group:
            found[id(x)] = moved_rows(x, rows, call.name)
        elif id(x) in cut:
            found[id(x)] = collectives.shard(whole_of(x, call.name), rows)
        else:
            whole[id(x)] = whole_of(x, call.name)
    found.update(zip(whole, replicate_all(list(whole.values()), rows.group), strict=True))
    return call.mapped(lambda x: found[id(x)]), rows


def stored_rows(call: Call, local: Call, by_rows: Sequence[Tensor]) -> list[Tensor]:
    """The operands that `localize` has cut, each once."""
    pairs = zip(*(leaves((x.args, x.kwargs)) for x in (call, local)), strict=True)
    return list({id(own): own for x, own in pairs if any(x is y for y in by_rows)}.values())


def moved_rows(x: NodeTensor, rows: Layout, name: str) -> Tensor:
    """This rank's rows of `x` in another layout."""
    if x._rows == rows or rows.group.size == 1:
        return x._local
    with Agreement(rows.group, name) as agreement:
        agreement.require({**x._facts(), "the rows of the other operand": rows.signature})
    return collectives.move_rows(x._local, x._rows, rows)


def locally(call: Call, by_rows: Sequence[Tensor], func: Callable[..., Any] | None = None) -> Any:
    """Runs a row-wise call, through `func` if given. Its results have the operands' rows."""
    if (found := localize(call, by_rows)) is None:
        return NotImplemented
    local, rows = found

    chosen = func or call.func

    def run(local: Call, count: int) -> Any:
        return chosen(*local.args, **local.kwargs)

    on_rows = stored_rows(call, local, by_rows) if rows.budget is not None else []
    result = by_blocks(run, local, on_rows, rows) if must_stream(on_rows, rows) else None
    result = run(local, rows.count) if result is None else result
    if call.in_place:
        call.input._written(call.history())
        return call.input
    return wrap(result, call.input, rows, call.history())


def row_wise(func: Callable[..., Tensor], by_rows: Sequence[Tensor], *weights: Any) -> Tensor:
    """`func(*by_rows, *weights)`, for a `func` that treats each row alone.

    What it derives from the weights needs no comparison and no all-reduce of its own.
    """
    call = Call(func, (*by_rows, *weights), {})
    result = locally(call, by_rows)
    return call.run() if result is NotImplemented else result


def wrap(result: Any, source: Any, rows: Layout, history: int) -> Any:
    """Makes `NodeTensor`s of the tensors in `result`, which may be views of `source`."""

    def convert(stored: Tensor, history: int) -> NodeTensor:
        if not isinstance(source, NodeTensor):
            return NodeTensor(stored, rows, history)
        is_source = stored is source._stored and rows == source._rows
        return source if is_source else source._like(stored, rows, history)

    histories = count(history)  # Ranks that pick different results of one call differ too.
    return map_tensors(lambda stored: convert(stored, next(histories)), result)
