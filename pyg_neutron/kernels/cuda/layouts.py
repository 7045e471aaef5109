"""Lays the terms of a pass out as Triton's blocks, whose sides are powers of two.

A term is a block with an axis for the program's rows, and one for each of its own axes, such as
heads and channels. Terms are flat, so those axes are found from the sums and broadcasts.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import product

from ..terms import Term
from .compiler import power_of_two

Axes = tuple[int, ...]


def factors_of(x: Term) -> tuple[int, int, int] | None:
    """`outer, count, inner`, for a fold over the middle axis or a broadcast along it."""
    if x.op == "fold":
        return x.size // x.detail[2], *x.detail[1:]
    if x.op != "pick" or len(x.operands) != 1 or x.size % (size := x.operands[0].size):
        return None
    count = x.size // size
    for inner in (inner for inner in range(1, size + 1) if size % inner == 0):
        if all(at // (count * inner) * inner + at % inner == y for at, y in enumerate(x.detail)):
            return size // inner, count, inner
    return None


class Layouts:
    """All terms of one size have the same axes, so that elementwise operations move nothing."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self._factors: dict[int, tuple[int, ...]] = {}
        for factors in filter(None, map(factors_of, terms)):
            if math.prod(factors) not in factors:
                self._factors.setdefault(math.prod(factors), factors)

    def __call__(self, *sizes: int) -> Axes:
        found: Axes = ()
        for size in (size for size in sizes if size > 1):
            found += self(*self._factors[size]) if size in self._factors else (size,)
        return found


def padded(axes: Axes) -> list[int]:
    return [power_of_two(size) for size in axes]


def slots(axes: Axes) -> list[int]:
    """Where each element lies in the flattened block."""
    sides = padded(axes)
    steps = [math.prod(sides[at + 1 :]) for at in range(len(axes))]
    places = product(*map(range, axes))
    return [sum(at * step for at, step in zip(place, steps, strict=True)) for place in places]
