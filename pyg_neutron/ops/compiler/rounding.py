"""Finds the expressions whose result depends on how torch rounds, which a kernel does otherwise.

A kernel computes in one type, and its logarithms and powers may be off in the last bit. That is
harmless, except where the rounding is the point, or decides which side of a step a value is on.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...kernels.terms import Uncovered
from ..expressions import Expression

_CONVERSIONS = ("to", "type", "half", "bfloat16", "float")
_STEPS = ("floor", "ceil", "sign", "sgn", "nan_to_num")
_POWERS = ("log2", "log10", "exp2", "pow", "rpow", "ipow")  # torch's are exact at 2**n and 10**n.
_EXACT_EXPONENTS = (0.5, 1, 2, 3)


def refuse_rounding(order: Sequence[Expression], real: torch.dtype) -> None:
    inexact: set[Expression] = set()
    for x in order:
        numbers = [y for y in x.operands if y.dtype.is_floating_point]
        is_power = x.name in _POWERS and x.detail not in _EXACT_EXPONENTS
        if is_power or inexact.intersection(numbers):
            inexact.add(x)
        is_step = x.name in _STEPS or not x.dtype.is_floating_point
        if x.dtype == torch.bool and any(y.dtype == torch.uint8 for y in x.operands):
            raise Uncovered(f"'{x.name}' of {torch.uint8}")  # torch wraps a negative number.
        for y in numbers:
            if is_step and y in inexact:
                raise Uncovered(f"'{x.name}' after a power or a logarithm")
            if is_step and y.dtype != real:
                raise Uncovered(f"'{x.name}' of {y.dtype}, beside {real},")
            if x.name in _CONVERSIONS and not is_step and _narrows(y.dtype, x.dtype):
                raise Uncovered(f"rounding to {x.dtype}")


def _narrows(given: torch.dtype, result: torch.dtype) -> bool:
    return torch.promote_types(given, result) != result
