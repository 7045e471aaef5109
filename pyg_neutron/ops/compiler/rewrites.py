"""Takes linear maps off the edges. The result is the same up to rounding."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import FLOATS, dense
from ...kernels.matrix import sum_dtype
from ..expressions import Expression, Kind, Space, filled, in_order, rebuilt

# `W @ (a - b)` stays on the edges up to this width. Coordinates can be far larger than their
# difference, so `W @ a - W @ b` would lose digits that they have.
NARROW = 16
Product = tuple[Expression, Expression]  # Features, and a weight of shape `[out, in]`.


class Ends(dict[Expression, Space]):
    """What each expression depends on: one end of an edge, the whole edge, or neither."""

    def __missing__(self, x: Expression) -> Space:
        for y in in_order([x], self.__contains__):
            if y not in self:
                ends = [*{self[x] for x in y.operands if self[x] != "whole"}]
                is_mixed = len(ends) > 1 or (y.takes_block and y.kind != "lift")
                self[y] = y.reads or ("edges" if is_mixed else ends[0] if ends else "whole")
        return self[x]


def rewritten(outputs: Sequence[Expression], device: torch.device) -> list[Expression]:
    ends = Ends()
    outputs = rebuilt(outputs, lambda x: _split(x, ends))
    uses = Counter([*outputs, *(y for x in in_order(outputs) for y in x.operands)])
    outputs = rebuilt(outputs, lambda x: _behind_sum(x, uses, ends, device))
    return rebuilt(outputs, lambda x: _transposed(x, ends))


def _derived(
    like: Expression, kind: Kind, run: Callable[..., Tensor], *operands: Expression, **fields: Any
) -> Expression:
    """A new expression `run(*operands)`, with the rows of `like`.

    The code of `run` is its key among compiled kernels. So on the edges, `run` must capture no
    values.
    """
    learns = any(x.requires_grad for x in operands) and torch.is_grad_enabled()
    found = Expression(like.space, like.axis, like.shape, like.dtype, learns, kind, None, operands)
    found = replace(found, name=like.name, key=run.__code__, **fields)
    dtype = found.dtype
    found.run = lambda count, *xs: run(*(x.to(dtype) for x in xs))
    return found


def _as_linear(x: Expression, ends: Ends) -> tuple[Expression, ...] | None:
    """The operands of `F.linear`, if it is one on the edges."""
    if x.kind not in ("linear", "matmul") or x.space != "edges" or ends[x] != "edges":
        return None
    if x.dtype not in FLOATS:
        return None
    features, weight, *bias = x.operands
    return features, _turned(weight) if x.kind == "matmul" else weight, *bias


def _turned(weight: Expression) -> Expression:
    return _derived(weight, "map", lambda w: w.t().contiguous(), weight, shape=weight.shape[::-1])


def _split(x: Expression, ends: Ends) -> Expression:
    """`W @ cat(x_i, x_j, e)` is two products on nodes, and one on edges."""
    if (operands := _as_linear(x, ends)) is None:
        return x
    features, weight, *bias = operands
    weights: dict[Expression, Expression] = {}
    for part, own in _products(features, weight, ends):
        if part in weights:
            own = _derived(own, "add", lambda a, b: a + b, weights[part], own, **_wide(own))
        weights[part] = own
    if all(ends[part] == "edges" for part in weights):
        return x
    totals: dict[Space, Expression] = {}
    for part in sorted(weights, key=lambda part: ends[part] == "edges"):
        end = ends[part]
        if end == "edges":
            y = _derived(x, "linear", lambda *xs: F.linear(*xs), part, weights[part])
        else:
            y = _derived(x, "linear", dense.linear, part, weights[part], *bias, **_wide(x))
            bias = []
        totals[end] = _sum(x, [totals[end], y]) if end in totals else y
    total = _sum(x, list(totals.values()))
    return total if total.dtype == x.dtype else _derived(x, "pointwise", lambda y: y, total)


def _wide(x: Expression) -> dict[str, torch.dtype]:
    """A half type would round each part, where one product rounds only their sum."""
    return {"dtype": sum_dtype(x.dtype)}


def _sum(like: Expression, parts: list[Expression]) -> Expression:
    total = parts[0]
    for part in parts[1:]:
        total = _derived(like, "add", lambda a, b: a + b, total, part, **_wide(like))
    return total


def _products(x: Expression, weight: Expression, ends: Ends) -> list[Product]:
    """Splits the linear map of `x` into products that sum to it, on one end each where possible."""
    if ends[x] != "edges":
        return [(x, weight)]
    if x.kind == "select" and (inner := x.operands[0]).kind == "cat":
        parts = [
            replace(x, operands=(y,), shape=(*x.shape[:-1], y.shape[-1]), dtype=y.dtype)  # type: ignore[arg-type]
            for y in inner.operands
        ]
        x = replace(x, kind="cat", operands=tuple(parts))
    found, at = [], 0
    if x.kind == "cat":
        for part in x.operands:
            found += _products(part, _columns(weight, at, part.shape[-1]), ends)
            at += part.shape[-1]
        return found
    is_sum = x.kind in ("add", "sub") and [y.shape for y in x.operands] == [x.shape] * 2
    if is_sum and x.shape[-1] > NARROW and all(y.dtype in FLOATS for y in x.operands):
        second = _derived(weight, "pointwise", lambda w: -w, weight) if x.kind == "sub" else weight
        found = _products(x.operands[0], weight, ends) + _products(x.operands[1], second, ends)
    return found if found and all(ends[y] != "edges" for y, _ in found) else [(x, weight)]


def _columns(weight: Expression, start: int, count: int) -> Expression:
    shape = torch.Size((weight.shape[0], count))
    return _derived(weight, "map", lambda w: w[:, start : start + count], weight, shape=shape)


def _behind_sum(
    x: Expression, uses: Counter[Expression], ends: Ends, device: torch.device
) -> Expression:
    """The sum of `W @ h + b` is `W @ sum(h) + degree * b`."""
    if x.kind != "sum" or uses[message := x.operands[0]] > 1:
        return x
    if (operands := _as_linear(message, ends)) is None:
        return x
    features, weight, *bias = operands

    def summed(y: Expression) -> Expression:
        shape = torch.Size(y.shape_for(x.shape[x.axis]))
        return replace(x, operands=(y,), shape=shape, dtype=y.dtype, requires_grad=y.requires_grad)

    if features.dtype != sum_dtype(x.dtype):
        features = _derived(features, "pointwise", lambda y: y, features, **_wide(x))
    total = _behind_sum(summed(features), uses, ends, device)
    total = _derived(x, "linear", dense.linear, total, weight, **_wide(x))
    if bias:
        shape = torch.Size(size if at == x.axis else 1 for at, size in enumerate(message.shape))
        ones = filled(shape, 1, total.dtype, "edges", x.axis, device)
        total = _derived(total, "map", lambda *xs: torch.addcmul(*xs), total, summed(ones), *bias)
    return total if total.dtype == x.dtype else _derived(x, "pointwise", lambda y: y, total)


def _transposed(x: Expression, ends: Ends) -> Expression:
    """A kernel wants the longer axis of a small weight last."""
    if x.kind != "linear" or (operands := _as_linear(x, ends)) is None:
        return x
    features, weight, *bias = operands
    if weight.shape[1] > weight.shape[0]:
        return x
    turned = _turned(weight)
    return _derived(x, "matmul", lambda y, w, *b: F.linear(y, w.t(), *b), features, turned, *bias)
