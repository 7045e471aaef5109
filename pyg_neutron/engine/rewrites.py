"""Rewrites of a layer's steps. Each is written once, for all layers and strategies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ..storage.linear import linear
from .steps import Add, Aggregate, CallModule, Linear, RowMap, Step, add_bias, needed_by

# With its map first, a layer propagates the output's width twice, forward and backward. So
# propagating a constant input first loses at most a quarter where that changes at every step.
WIDER = 2.5
S = TypeVar("S", bound=Step)


class Input(NamedTuple):
    """What the rewrites know of a layer's `"x"`."""

    sample: Tensor  # It has the type and the width, but perhaps no rows.
    is_constant: bool  # Whether its propagation may be kept from step to step.
    is_dropped: bool  # Whether it is known to be new at every step.
    is_data: bool  # Whether propagating it would hand the input features to other ranks.
    shrinks: bool = False  # Whether its propagation has far fewer rows than it has.


def with_hops(steps: Sequence[Step], hops: int, teleport: float) -> list[Step]:
    """Sets the hops of each `Aggregate`. With 0, drops it and the steps that only it needs."""
    if hops:
        return [
            replace(step, hops=hops, teleport=teleport) if isinstance(step, Aggregate) else step
            for step in steps
        ]
    assert all(step.inputs[0] == step.output for step in steps if isinstance(step, Aggregate))
    return pruned([step for step in steps if not isinstance(step, Aggregate)], steps[-1].output)


def pruned(steps: Sequence[S], result: str) -> list[S]:
    """The steps that the value `result` depends on."""
    needed, kept = {result}, []
    for step in reversed(steps):
        if step.output in needed:
            needed = needed - {step.output} | set(step.inputs)
            kept.append(step)
    return kept[::-1]


def on_narrower_side(steps: Sequence[Step], x: Input) -> list[Step]:
    """Orders a sum over neighbours and the linear map beside it, so that fewer columns travel."""
    steps = list(steps)
    at = next((at for at, step in enumerate(steps) if isinstance(step, Aggregate)), None)
    aggregate = None if at is None else steps[at]
    if at is None or not (isinstance(aggregate, Aggregate) and aggregate.reduction.is_linear):
        return steps
    name = aggregate.output
    before, after = steps[at - 1] if at else None, steps[at + 1] if steps[at + 1 :] else None
    if isinstance(before, Linear) and (before.output,) == aggregate.inputs == (name,):
        movable = len(before.weights) == 1 and _commutes(x.sample, aggregate, takes_float16=True)
        widens = before.weights[0].size(0) > before.weights[0].size(1) and not x.is_data
        if movable and (widens or x.shrinks or _goes_first(x, before, aggregate)):
            rest, bias = steps[at + 1 :], list[Tensor]()
            if isinstance(after, Add) and after.inputs == (name,):
                rest, bias = rest[1:], list(after.weights)
            late = _late_linear(replace(before, inputs=(name,)), bias, x.sample)
            return [*steps[: at - 1], replace(aggregate, inputs=before.inputs), *late, *rest]
    elif isinstance(after, Linear) and after.inputs == (after.output,) == (name,):
        weight, *bias = after.weights
        movable = _commutes(x.sample, aggregate, takes_float16=False)
        first = _goes_first(x, replace(after, inputs=aggregate.inputs), aggregate)
        if movable and weight.size(0) < weight.size(1) and not (first or x.shrinks):
            early = replace(after, inputs=aggregate.inputs, weights=(weight,))
            middle = [early, replace(aggregate, inputs=(name,)), *_late_bias(name, bias, x.sample)]
            return [*steps[:at], *middle, *steps[at + 2 :]]
    return steps


def keeping_constant(steps: Sequence[Step], x: Input) -> list[Step]:
    """Keeps the propagation of a constant input, if a later step learns from it.

    Backward would hold that result anyway, so keeping it costs nothing at the peak.
    """
    first, *rest = steps
    is_first = isinstance(first, Aggregate) and first.inputs == ("x",) and x.is_constant
    if not (is_first and rest and isinstance(rest[0], RowMap) and any(map(_learns, rest))):
        return list(steps)
    assert isinstance(first, Aggregate)
    return [replace(first, is_kept=first.reduction.can_be_kept), *rest]


def is_worth_recomputing(steps: Sequence[RowMap]) -> bool:
    """Whether backward would keep a value that these steps make from their inputs."""
    made: set[str] = set()
    for step in steps:
        if step.saves and (not isinstance(step, Linear) or made & set(step.inputs)):
            return True
        made.add(step.output)
    return False


def is_read_later(steps: Sequence[Step], at: int) -> bool:
    return steps[at].output in needed_by(steps[at + 1 :], ())[0]


def _learns(step: Step) -> bool:
    if isinstance(step, CallModule) and isinstance(step.module, torch.nn.Module):
        return any(weight.requires_grad for weight in step.module.parameters())
    return isinstance(step, RowMap) and any(weight.requires_grad for weight in step.weights)


def _goes_first(x: Input, map: Linear, aggregate: Aggregate) -> bool:
    """Whether a constant input is propagated before its map, even if it is the wider side."""
    weight = map.weights[0]
    if not (x.is_constant and map.inputs == ("x",) and aggregate.reduction.can_be_kept):
        return False
    return weight.requires_grad and weight.size(1) <= (2 if x.is_dropped else WIDER) * len(weight)


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The half type that autocast would give a linear map of `x`, if any."""
    device = x.device.type
    if x.dtype == torch.float64 or x.is_meta or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def _commutes(x: Tensor, aggregate: Aggregate, takes_float16: bool) -> bool:
    """Whether the other order has the same types. Half types could overflow in between."""
    half, dtype = _autocast_dtype(x), x.dtype
    return (
        x.layout == torch.strided
        and (half != torch.float16 or takes_float16)
        and (dtype in (torch.float32, torch.float64) or dtype == half == torch.bfloat16)
        and torch.promote_types(dtype, aggregate.reduction.dtype or dtype) == dtype
    )


def _late_linear(map: Linear, bias: Sequence[Tensor], x: Tensor) -> list[Step]:
    """The steps for a linear map that has moved behind the sum, with the bias that follows it."""
    if (half := _autocast_dtype(x)) is None:
        if bias and bias[0].dtype != x.dtype:
            return [map, *add_bias(bias[0], map.output)]
        return [replace(map, weights=(*map.weights, *bias))]

    def widely(sums: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        # The sums could overflow float16, though PyG's order would not.
        with torch.autocast(sums.device.type, half, enabled=half == torch.bfloat16):
            out = linear(sums, weight)
        out = out + bias[0] if bias else out
        return out.to(torch.promote_types(out.dtype, sums.dtype))

    return [RowMap(widely, map.inputs, map.output, (*map.weights, *bias))]


def _late_bias(name: str, bias: Sequence[Tensor], x: Tensor) -> list[Step]:
    """The steps that stay behind the sum when a linear map moves before it: its bias and type."""
    if (half := _autocast_dtype(x)) is None:
        return add_bias(bias[0] if bias else None, name)

    def narrowly(sums: Tensor, *bias: Tensor) -> Tensor:
        return sums.to(half) + bias[0].to(half) if bias else sums.to(half)

    return [RowMap(narrowly, (name,), name, tuple(bias), saves=False)]
