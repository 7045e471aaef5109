"""The table of analyses, and the helpers with which they describe a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call, functions_named, leaves


def _unchanged(call: Call, count: int) -> Any:
    return call.run()


class RowWise(NamedTuple):
    """How a call runs on some of the rows."""

    axes: dict[int, int]  # By their ids, the operands that have the rows, and along which axis.
    # From a result's number of axes, the axis of its rows. `None` if it is a sum over the rows.
    result_axis: Callable[[int], int] | None
    run: Callable[[Call, int], Any] = _unchanged  # Runs it on operands with so many rows.

    @property
    def states_shape(self) -> bool:
        """Whether the shape of the result is all that the call's arguments decide."""
        return self.run is not _unchanged


Analysis = Callable[[Call, Tensor, int], RowWise | None]
ANALYSES: dict[Any, Analysis] = {}


def analyse(call: Call, x: Tensor, axis: int) -> RowWise | None:
    """How a call whose operand `x` has rows along `axis` runs on some, or `None` if it cannot."""
    analysis = ANALYSES.get(call.func)
    if analysis is None or call.kwargs.get("out") is not None:
        return None
    if any(operand.layout != torch.strided for operand in call.tensors()):
        return None
    found = analysis(call, x, axis)
    return found if found is not None and found.axes.get(id(x)) == axis else None


def analyses(names: str) -> Callable[[Analysis], Analysis]:
    """Registers an analysis for the torch functions and methods of these names."""

    def register(analysis: Analysis) -> Analysis:
        ANALYSES.update(dict.fromkeys(functions_named(names), analysis))
        return analysis

    return register


def spanning(
    call: Call,
    operands: Sequence[tuple[Tensor, int]],
    result_axis: int | Callable[[int], int] | None,
    run: Callable[[Call, int], Any] = _unchanged,
) -> RowWise | None:
    """The `RowWise` of a call, from each use of an operand by rows and its axis.

    It is `None` if such a tensor has another use in the call too, since it then cannot be cut.
    """
    axes = {id(x): axis for x, axis in operands}
    uses = sum(id(value) in axes for value in leaves((call.args, call.kwargs)))
    if uses != len(operands) or any(axes[id(x)] != axis for x, axis in operands):
        return None
    if isinstance(fixed := result_axis, int):
        return RowWise(axes, lambda _: fixed, run)
    return RowWise(axes, fixed, run)


def operands_of(call: Call) -> list[Tensor]:
    return [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Tensor)]


def named_axes(dims: Any, ndim: int) -> list[int] | None:
    """The axes that an argument names, or `None` if it is no list of axes."""
    dims = dims if isinstance(dims, list | tuple) else [dims]
    if not dims or not all(type(d) is int and -ndim <= d < ndim for d in dims):
        return None
    return [d % ndim for d in dims]


def broadcast_rows(operands: Sequence[Tensor], x: Tensor, axis: int) -> list[tuple[Tensor, int]]:
    """The operands that broadcasting aligns with the rows of `x`, each with its axis.

    The list is empty if `x` itself has one row there, which is broadcast to more.
    """
    back, count = x.dim() - axis, x.size(axis)
    reaching = [other for other in operands if other.dim() >= back]
    if any(other.size(-back) not in (1, count) for other in reaching):
        return []
    return [(other, other.dim() - back) for other in reaching if other.size(-back) == count]


def listed_argument(call: Call, names: str) -> Any:
    """An argument that may be one sequence or several numbers."""
    first = call.get(1, names)
    return first if isinstance(first, list | tuple) else call.args[1:] or [first]
