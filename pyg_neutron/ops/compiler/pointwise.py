"""torch's operations on single elements, as terms, under their names in ATen.

An operation that is missing here is covered if torch can decompose it into these. That holds for
most activations, and for their backward. Each entry takes the arguments of the ATen operation, with
terms for its tensors and numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from ...kernels.terms import FUNCTIONS, LOGIC, Term, Uncovered, apply, larger, number, where

exp, expm1, log = partial(apply, "exp"), partial(apply, "expm1"), partial(apply, "log")
sqrt, floor = partial(apply, "sqrt"), partial(apply, "floor")


def _smaller(a: Term, b: Term) -> Term:
    return -larger(-a, -b)


def _clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Term:
    x = x if min is None else larger(x, min)
    return x if max is None else _smaller(x, max)


def _divide(a: Term, b: Term, rounding_mode: str | None = None) -> Term:
    if rounding_mode is not None:
        raise Uncovered("a division that rounds")
    return a / b


def _tanh(x: Term) -> Term:
    e = expm1(where(x > 20, 40.0, x * 2))
    return e / (e + 2)


def _log1p(x: Term) -> Term:
    """The factor undoes the rounding of `1 + x`."""
    u = 1 + x
    return where(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


def _power(x: Term, y: Term) -> Term:
    if y.op == "number" and y.detail in range(-8, 9):
        factors = [x] * abs(int(y.detail))
        product = math.prod(factors[1:], start=factors[0]) if factors else number(1)
        return 1 / product if y.detail < 0 else product
    if y.op == "number" and abs(y.detail) == 0.5:
        return sqrt(x) if y.detail > 0 else 1 / sqrt(x)
    if x.kind != "real" and y.kind != "real":
        raise Uncovered("a power of integers")
    size = where(y.equals(0) | abs(x).equals(1), 1.0, exp(y * log(abs(x))))
    signed = where(floor(y / 2).equals(y / 2), size, -size)
    fraction = where(x > -math.inf, math.nan, size)
    return where(x < 0, where(floor(y).equals(y), signed, fraction), size)


def _bitwise(op: str, *operands: Term) -> Term:
    if any(x.kind != "bool" for x in operands):
        raise Uncovered("an operation on the bits of integers")
    return apply(op, *operands)


POINTWISE: dict[str, Callable[..., Any]] = {
    **{op: partial(apply, op) for op in ("mul", "neg", *FUNCTIONS) if op != "div"},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "div": _divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": _power,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": _log1p,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "tanh": _tanh,
    "sigmoid": lambda x: 1 / (1 + exp(-x)),
    "ceil": lambda x: -floor(-x),
    "sign": lambda x: (
        where(x > 0, 1.0, where(x < 0, -1.0, 0.0)) if x.kind == "real" else (x > 0) - (x < 0)
    ),
    "relu": lambda x: where(x < 0, 0, x),
    "maximum": larger,
    "minimum": _smaller,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "eq": Term.equals,
    "ne": lambda a, b: ~a.equals(b),
    "lt": Term.__lt__,
    "le": Term.__le__,
    "gt": Term.__gt__,
    "ge": Term.__ge__,
    "isnan": lambda x: ~x.equals(x),
    "isinf": lambda x: abs(x).equals(math.inf),
    **{f"logical_{op}": partial(apply, op) for op in LOGIC},
    **{f"bitwise_{op}": partial(_bitwise, op) for op in LOGIC},
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "fill": lambda x, value: value,
    "copy": lambda x, source, non_blocking=False: source,
}
POINTWISE["sgn"] = POINTWISE["sign"]
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
