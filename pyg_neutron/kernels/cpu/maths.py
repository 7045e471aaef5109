"""Elementary functions of SIMD vectors, to the last bit or two, with IEEE's special values.

In float64, all but the exponentials call the C library for each lane.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from llvmlite import ir

from .language import F64, I32, I64, Value

LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058e-4
PI_LOW = 1.2246467991473532e-16  # What float64 lacks of pi.


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest order comes first."""
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = x.call("fma", total, coefficient)
    return total


def _format(x: Value) -> tuple[int, int, ir.Type]:
    """The bits of the fraction, the bias of the exponent, and an integer of the same size."""
    return (52, 1023, I64) if x.element == F64 else (23, 127, I32)


def _power_of_two(n: Value, like: Value) -> Value:
    bits, bias, _ = _format(like)
    return ((n + bias) << bits).bits_as(like.element)


def _reduced(x: Value) -> tuple[Value, Value]:
    """`n` and `p` with `exp(x) = 2**n * (1 + p)`."""
    bits, _, integer = _format(x)
    shifter = x.like(1.5 * 2**bits)  # Adding it leaves an integer in the low bits.
    shifted = x.call("fma", 1 / math.log(2), shifter)
    n = shifted - shifter
    r = n.call("fma", -LN2_LOW, n.call("fma", -LN2_HIGH, x))
    series = [1 / math.factorial(order) for order in range(1, 14 if x.element == F64 else 8)]
    return shifted.bits_as(integer) - shifter.bits_as(integer), _polynomial(r, series) * r


def _clamped(x: Value, lowest: float, highest: float) -> Value:
    """NaN stays."""
    x = x.like(lowest).max(x)
    return x.like(highest).min(x)


def exp(x: Value) -> Value:
    bits, bias, _ = _format(x)
    lowest, highest = -(bias + bits) * math.log(2), (bias + 2) * math.log(2)
    n, p = _reduced(_clamped(x, lowest, highest))
    half = ((n + 4 * bias) >> 1) - 2 * bias  # Two factors reach infinity and the denormals.
    first = _power_of_two(half, x).where(~(x < lowest), 0.0)  # An underflow would be slow.
    return p.call("fma", first, first) * _power_of_two(n - half, x)


def expm1(x: Value) -> Value:
    n, p = _reduced(_clamped(x, -50.0, (_format(x)[1] + 1.25) * math.log(2)))
    half = _power_of_two(n - 1, x)
    return p.call("fma", half, half - 0.5) * 2.0


def log(x: Value) -> Value:
    if x.element == F64:
        return x.call("log")
    is_tiny = x < 2.0**-126
    root = x.like(math.sqrt(0.5)).bits_as(I32)
    bits = (x * 2.0**24).where(is_tiny, x).bits_as(I32) - root
    m = ((bits & 0x7FFFFF) + root).bits_as(x.element)  # Between the roots of a half and of two.
    n = (((bits + (127 << 23)) >> 23) - 127).to(x.element)
    n = (n - 24.0).where(is_tiny, n)
    s = (m - 1.0) / (m + 1.0)
    out = n.call("fma", math.log(2), s * _polynomial(s * s, [2 / k for k in range(1, 11, 2)]))
    special = x.like(-math.inf).where(x.equals(0.0), x + math.nan)
    return out.where(x < math.inf, x).where(x > 0.0, special)


def _sine(x: Value, turn: float) -> Value:
    """`sin(x + turn * pi)` in float32. The multiples of pi are taken off in float64."""
    wide, shifter = x.to(F64), 1.5 * 2.0**52
    shifted = wide.call("fma", 1 / math.pi, turn) + shifter
    n = shifted - shifter - turn
    r = _clamped(n.call("fma", -PI_LOW, n.call("fma", -math.pi, wide)).to(x.element), -2.0, 2.0)
    out = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return (out.bits_as(I32) ^ (shifted.bits_as(I64).to(I32) << 31)).bits_as(x.element)


def sin(x: Value) -> Value:
    return x.call("sin") if x.element == F64 else _sine(x, 0.0)


def cos(x: Value) -> Value:
    return x.call("cos") if x.element == F64 else _sine(x, 0.5)


@cache
def _erf_series() -> list[float]:
    """Of `P` in `erf(x) = tanh(x * P(x * x))`, up to 4, where float32 reaches 1."""
    x = np.linspace(0.001, 4, 2000)
    y, rest = (np.array([f(value) for value in x]) for f in (math.erf, math.erfc))
    exact = np.log1p(2 * y / rest) / (2 * x)
    fit = np.polynomial.Polynomial.fit(x * x, exact, 7, w=rest * (1 + y) * x / y + 1e-5)
    return [float(np.float32(c)) for c in fit.convert().coef]


def erf(x: Value) -> Value:
    if x.element == F64:
        return x.call_for_each_lane("erf")
    x = _clamped(x, -4.0, 4.0)
    e = expm1(x * _polynomial(x * x, _erf_series()) * 2.0)
    return e / (e + 2.0)
