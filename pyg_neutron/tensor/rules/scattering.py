"""Rules for `scatter_add`, `index_add` and their kin along the rows, as in pooling and in
message passing that is written by hand.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...distributed import collectives
from ...distributed.agreement import Agreement
from ...distributed.layout import Layout
from ...kernels.matrix import sum_dtype
from ..node_tensor import NodeTensor
from .call import Call, rule
from .local import localize
from .lookups import checked_ids, in_slots


@rule("new_zeros new_ones new_full new_empty")
def _new(call: Call) -> Any:
    """`x.new_zeros(size)` and its kin.

    If `x` is on divided edges, a result with a row for each edge or for each node is divided too.
    """
    x = call.input
    if not isinstance(x, NodeTensor):
        return NotImplemented
    first, rest = call.get(1, "size"), call.args[2:]
    size, rest = (first, rest) if isinstance(first, list | tuple) else ((first, *rest), ())
    layouts = (*x._rows.ends, x._rows) if x._rows.ends and x._rows.divides_indexing else ()
    rows = next((rows for rows in layouts if size and rows.total == size[0]), None)
    if rows is None:
        return call.func(x._local, *call.args[1:], **call.kwargs)
    options = {key: value for key, value in call.kwargs.items() if key != "size"}
    own = call.func(x._local, (rows.count, *size[1:]), *rest, **options)
    return NodeTensor(own, rows, call.history())


@rule("scatter_add index_add scatter_reduce index_reduce")
def _scatter(call: Call) -> Any:
    into, dim = call.input, call.get(1, "dim")
    index, x = call.get(2, "index"), call.get(3, "src source")
    if dim not in (0, -into.dim()) or into.dim() == 0 or not isinstance(x, Tensor):
        return NotImplemented
    fits = index.shape[:1] == x.shape[:1] and into.shape[1:] == x.shape[1:]
    if not fits or into.dtype != x.dtype or x.dtype == torch.bool:
        return NotImplemented
    if isinstance(into, NodeTensor):
        return _into_divided(call, into, index, x)
    is_sum = "add" in call.name and "alpha" not in call.kwargs
    return _pool(call, into, index, x) if is_sum and len(into) < len(x) else NotImplemented


def _pool(call: Call, into: Tensor, index: Tensor, x: Tensor) -> Any:
    """Sums of rows into a smaller plain tensor."""
    add = getattr(Tensor, call.name.rstrip("_"))
    if not isinstance(x, NodeTensor):
        return NotImplemented
    if (found := localize(Call(add, (x, index), {}), [x, index])) is None:
        return NotImplemented
    wide = sum_dtype(x.dtype) if x.is_floating_point() else x.dtype
    with Agreement(x._rows.group, call.name) as agreement:
        agreement.require({**x._facts(), "the shape of the result": into.shape})
        local, index = found[0].args
        partial = add(torch.zeros_like(into, dtype=wide), 0, index, local.to(wide))
    total = collectives.sum_ranks(partial, x._rows.group).to(into.dtype)
    return into.add_(total) if call.in_place else into + total


def _into_divided(call: Call, into: NodeTensor, index: Tensor, x: Tensor) -> Any:
    """Each row goes to the rank of the node that it names, where the call runs as it is."""
    is_divided = any(isinstance(y, NodeTensor) and y._rows.ends for y in (x, index))
    by_elements = call.name.startswith("scatter")
    if not is_divided or index.shape != (x.shape if by_elements else x.shape[:1]) or not x.numel():
        return NotImplemented
    if any(
        size > 1 and step for size, step in zip(index.shape[1:], index.stride()[1:], strict=True)
    ):
        return NotImplemented  # A row's elements may name different nodes.
    first: tuple[Any, ...] = (slice(None), *[0] * (index.dim() - 1))
    ids = index[first]
    if (found := localize(Call(call.func, (x, ids), {}), [x, ids])) is None:
        return NotImplemented
    (own, ids), rows = found[0].args, into._rows
    with Agreement(rows.group, call.name, defer=True) as agreement:
        agreement.require(x._facts("the source") if isinstance(x, NodeTensor) else {})
        ids = checked_ids(rows, ids, lowest=0)
    own, ids = _to_owners(own, in_slots(rows, ids), rows)
    ids = ids.view(-1, *[1] * (x.dim() - 1)).expand_as(own) if by_elements else ids
    names = ("input", "self", "dim", "index", "src", "source")
    options = {key: value for key, value in call.kwargs.items() if key not in names}
    result = call.func(into._local, 0, ids, own, *call.args[4:], **options)
    if not call.in_place:
        return NodeTensor(result, rows, call.history())
    into._written(call.history())
    return into


def _to_owners(x: Tensor, slots: Tensor, rows: Layout) -> tuple[Tensor, Tensor]:
    """The rows that name this rank's slots, from all ranks, and which stored row each names."""
    group = rows.group
    owners = torch.searchsorted(slots.new_tensor(rows.bounds[1:]), slots, right=True)
    send = torch.bincount(owners, minlength=group.size).tolist()
    found = group.transpose([[count, len(x) - send[group.rank]] for count in send])
    if any(leaving for _, leaving in found):
        order, receive = owners.argsort(stable=True), [count for count, _ in found]
        x, slots = (collectives.send_rows(y[order], group, receive, send) for y in (x, slots))
    return x, slots - rows.own.start
