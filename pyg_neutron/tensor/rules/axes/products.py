"""Analyses of matrix products and `einsum`."""

from __future__ import annotations

import string
from collections.abc import Sequence

from torch import Tensor

from ..call import Call
from .table import (
    RowWise,
    analyses,
    operands_of,
    spanning,
)


def _product(
    call: Call, operands: Sequence[Tensor], terms: list[str], out: str, x: Tensor, axis: int
) -> RowWise | None:
    """`terms` and `out` name the axes, as in `einsum`."""
    if any(len(term) != other.dim() for term, other in zip(terms, operands, strict=True)):
        return None
    pairs = list(zip(operands, terms, strict=True))
    label = next(term[axis] for other, term in pairs if other is x)
    having = [(other, term.index(label)) for other, term in pairs if label in term]
    if any(term.count(label) > 1 for term in terms):
        return None
    if any(other.size(at) not in (1, x.size(axis)) for other, at in having):
        return None
    full = [(other, at) for other, at in having if other.size(at) == x.size(axis)]
    if label not in out and len(full) < len(having):
        return None
    return spanning(call, full, out.index(label) if label in out else None)


@analyses("matmul __matmul__ __rmatmul__ mm mv bmm dot")
def _matmul(call: Call, x: Tensor, axis: int) -> RowWise | None:
    operands = [call.input, call.get(1, "other mat2 vec tensor")]
    if not all(isinstance(other, Tensor) and other.dim() > 0 for other in operands):
        return None
    left, right = operands = operands[::-1] if call.name == "__rmatmul__" else operands
    batch = string.ascii_uppercase[: max(2, left.dim(), right.dim()) - 2]
    terms = [
        (batch + "ij")[-left.dim() :],
        (batch + "jk")[-right.dim() :] if right.dim() > 1 else "j",
    ]
    out = batch + "i" * (left.dim() > 1) + "k" * (right.dim() > 1)
    return _product(call, operands, terms, out, x, axis)


@analyses("einsum")
def _einsum(call: Call, x: Tensor, axis: int) -> RowWise | None:
    equation, operands = call.args[0], operands_of(call)
    if not isinstance(equation, str):
        return None
    left, arrow, out = "".join(equation.split()).partition("->")
    if len(terms := left.split(",")) != len(operands):
        return None
    if not arrow:
        out = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    covered = [other.dim() - len(term) + 3 for other, term in zip(operands, terms, strict=True)]
    most = max((n for n, term in zip(covered, terms, strict=True) if "..." in term), default=0)
    digits = string.digits[:most]  # These stand for the axes under an ellipsis.
    terms = [
        term.replace("...", digits[most - n :]) for n, term in zip(covered, terms, strict=True)
    ]
    return _product(call, operands, terms, out.replace("...", digits), x, axis)
