"""Analyses of indexing."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import Call
from .table import (
    RowWise,
    analyses,
    broadcast_rows,
    named_axes,
    spanning,
)


def _is_ids(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)


def as_masked_fill(call: Call) -> Call | None:
    """`x[mask] = number`, for a mask of the same shape, as an operation on single elements."""
    if call.func is not Tensor.__setitem__:
        return None
    x, mask, value = call.args
    if not isinstance(mask, Tensor) or (mask.dtype, mask.shape) != (torch.bool, x.shape):
        return None
    return Call(Tensor.masked_fill_, call.args, {}) if type(value) in (int, float) else None


@analyses("index_select")
def _index_select(call: Call, x: Tensor, axis: int) -> RowWise | None:
    table, dims = call.input, named_axes(call.get(1, "dim"), call.input.dim())
    if dims is None or (x is table and axis in dims):
        return None
    return spanning(call, [(x, axis)], axis if x is table else dims[0])


@analyses("__getitem__")
def _getitem(call: Call, x: Tensor, axis: int) -> RowWise | None:
    table, index = call.args
    parts = list(index) if isinstance(index, tuple) else [index]
    if x is not table:  # It holds ids, and looks them up.
        ids = [part for part in parts if _is_ids(part)]
        rest = parts[len(ids) :]
        if not all(part is Ellipsis or isinstance(part, slice) for part in rest) or not ids:
            return None
        return spanning(
            call, broadcast_rows(ids, x, axis), axis + max(map(Tensor.dim, ids)) - x.dim()
        )
    lists = [part for part in parts if isinstance(part, list | Tensor)]
    if not all(_is_ids(part) and part.dim() == 1 for part in map(torch.as_tensor, lists)):
        return None
    if len(lists) > 1 or (lists and any(type(part) is int for part in parts)):
        return None  # Their axis may move to the front.
    at = result = 0
    for part in [*parts, Ellipsis]:
        if part is Ellipsis:
            skipped = x.dim() - sum(p is not None and p is not Ellipsis for p in parts)
            if at + skipped > axis:
                return spanning(call, [(x, axis)], result + axis - at)
            at, result = at + skipped, result + skipped
        elif part is None:
            result += 1
        elif at == axis:
            is_all = isinstance(part, slice) and part == slice(None)
            return spanning(call, [(x, axis)], result) if is_all else None
        elif type(part) in (int, slice, list) or isinstance(part, Tensor):
            at, result = at + 1, result + (type(part) is not int)
        else:
            break
    return None
