"""Rules for views and reshapes that leave the rows on the first axis."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.memory import are_aliases
from ..node_tensor import NodeTensor
from .call import Call, rule
from .joining import unjoined
from .local import wrap


def whole_meta(x: Tensor) -> Tensor:
    """The whole tensor's shape and strides, without data.

    A rank with one row or none cannot tell from its own tensor what is contiguous.
    """
    strides = (x._stored if isinstance(x, NodeTensor) else x).stride()
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device="meta")


@rule("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze contiguous")
def _reshape(call: Call) -> Any:
    if call.in_place:
        return _refuse(call)
    x, meta = call.input, call.mapped(whole_meta)
    result = meta.run()
    if not isinstance(x, NodeTensor):
        return (x.view if call.name == "view_as" else x.reshape)(result.shape)
    if result is meta.input:
        return x
    # Each row must become a whole number of rows.
    before, after = math.prod(x.shape[1:]), math.prod(result.shape[1:])
    if result.dim() == 0 or result.dtype != x.dtype or after == 0 or before % after:
        return unjoined(x, result.shape) if result.dtype == x.dtype else NotImplemented
    rows = x._rows.times(before // after)
    if rows.total != result.size(0):
        return NotImplemented
    shape = (rows.count, *result.shape[1:])
    if are_aliases(result, meta.input):
        return wrap(x._local.view(shape), x, rows, x._history)
    copy = x._local.clone(memory_format=torch.contiguous_format)
    return NodeTensor(copy.view(shape), rows, x._history)


@rule("expand_as")
def _expand_as(call: Call) -> Any:
    return call.input.expand(call.get(1, "other").shape)


@rule("t_ transpose_ swapaxes_ swapdims_ resize_ resize_as_ as_strided_")
def _refuse(call: Call) -> Any:
    raise RuntimeError(
        f"'{call.name}' cannot change the shape of a NodeTensor in place: use the form that "
        "returns a new tensor"
    )
