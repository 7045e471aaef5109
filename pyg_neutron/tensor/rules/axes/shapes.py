"""Analyses of reshapes, expansions and transposes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..call import Call
from .table import (
    ANALYSES,
    RowWise,
    analyses,
    listed_argument,
    spanning,
)


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _to_shape(
    method: Callable[..., Tensor], x: Tensor, axis: int, shape: list[int], at: int
) -> RowWise:
    """For a call that states the whole `shape`, whose axis `at` has the rows."""

    def run(call: Call, count: int) -> Tensor:
        return method(call.input, (*shape[:at], count, *shape[at + 1 :]))

    return RowWise({id(x): axis}, lambda _: at, run)


@analyses("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(call: Call, x: Tensor, axis: int) -> RowWise | None:
    """It is row-wise if the rows keep an axis to themselves, with as many elements before it."""
    if call.in_place or x is not call.input or x.numel() == 0:
        return None
    result, before = call.mapped(_meta).run(), math.prod(x.shape[:axis])
    shape = list(result.shape)
    places = [at for at, size in enumerate(shape) if size == x.size(axis)]
    at = next((at for at in places if math.prod(shape[:at]) == before), None)
    if at is None or result.dtype != x.dtype:
        return None
    return _to_shape(Tensor.reshape, x, axis, shape, at)


@analyses("expand expand_as broadcast_to")
def _expand(call: Call, x: Tensor, axis: int) -> RowWise | None:
    shape = list(call.mapped(_meta).run().shape)
    at = axis + len(shape) - x.dim()
    if x is not call.input or shape[at] != x.size(axis):
        return None
    return _to_shape(Tensor.expand, x, axis, shape, at)


@analyses("repeat tile")
def _repeat(call: Call, x: Tensor, axis: int) -> RowWise | None:
    counts, back = listed_argument(call, "repeats dims"), x.dim() - axis
    if len(counts) >= back and counts[-back] != 1:
        return None
    return spanning(call, [(x, axis)], lambda ndim: ndim - back)


@analyses("permute transpose swapaxes swapdims movedim moveaxis t")
def _transpose(call: Call, x: Tensor, axis: int) -> RowWise | None:
    if call.in_place:
        return None
    marked = torch.empty([1 + (at == axis) for at in range(x.dim())], device="meta")
    return spanning(call, [(x, axis)], call.mapped(lambda _: marked).run().shape.index(2))


ANALYSES.update(dict.fromkeys([Tensor.T.__get__, Tensor.mT.__get__], _transpose))  # type: ignore[attr-defined]
