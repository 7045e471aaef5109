"""Describes a recorded call to the compiler: its kind, and a key that tells it from others."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.expressions import Expression, Kind
from ...tensor.rules import axes
from ...tensor.rules.call import Call, functions_named, leaves

RESHAPES = set(
    functions_named("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
)
_NAMES: dict[Kind, str] = {
    "pointwise": f"{axes.POINTWISE} {axes.CONVERSIONS} where",
    "view": "contiguous expand broadcast_to repeat tile permute transpose t movedim narrow stack",
    "add": "add __add__ __radd__ __iadd__",
    "sub": "sub subtract __sub__ __isub__",
    "mul": "mul multiply __mul__ __rmul__ __imul__",
    "div": "div divide true_divide __truediv__ __itruediv__",
    "cat": "cat concat concatenate",
    "linear": "linear",
    "matmul": "matmul __matmul__ mm",
    "select": "__getitem__",
    "lookup": "index_select",
}
_KINDS: dict[Any, Kind] = {
    f: kind for kind, names in _NAMES.items() for f in functions_named(names)
}
_KINDS |= {F.embedding: "lookup", **dict.fromkeys(RESHAPES, "reshape")}
_PRINTABLE = (Tensor, Number, str, slice, NoneType, EllipsisType)
_PRINTABLE += (torch.dtype, torch.device, torch.memory_format, torch.layout)  # type: ignore[assignment]


def kind_of(call: Call, operands: Sequence[Expression], out: Any) -> tuple[Kind, Any]:
    """The `kind` and the `detail` of a call's expression.

    A call gets a special kind only in its usual form, with operands that are all distinct.
    """
    if not isinstance(out, Tensor):
        return "results", None
    kind = _KINDS.get(call.func, "map")
    given = [x for x in leaves(call.args) if isinstance(x, Tensor)]
    is_usual = len(given) == len(operands) and len(given) == sum(
        isinstance(x, Tensor) for x in leaves((call.args, call.kwargs))
    )
    weights = [x.space == "whole" for x in operands]
    if kind in ("add", "sub", "mul", "div"):
        if not is_usual or len(call.args) != 2 or call.kwargs:
            return "pointwise", None
        return kind, next((x for x in call.args if type(x) in (int, float)), None)
    exponent = call.get(1, "exponent") if call.name in ("pow", "__pow__") else None
    if type(exponent) in (int, float):
        return kind, exponent
    if kind == "cat":
        is_last = call.get(1, "dim axis", 0) % out.dim() == out.dim() - 1
        return "cat" if is_usual and is_last else "view", None
    if kind in ("linear", "matmul"):
        if not is_usual or weights != [False, *[True] * (len(given) - 1)]:
            return "map", None
        x, weight, *bias = given
        fits = weight.dim() == 2 and all(b.shape == weight.shape[:1] for b in bias)
        return kind if fits and operands[0].axis < x.dim() - 1 else "map", None
    if kind == "select" and len(operands) == 1:
        return _indexing(call.args[1], call.input.dim()), None
    if kind in ("select", "lookup"):
        return (
            ("lookup", kind == "select")
            if is_usual and _is_lookup(call, operands)
            else ("map", None)
        )
    return kind, None


def _indexing(index: Any, ndim: int) -> Kind:
    parts = index if isinstance(index, tuple) else (index,)
    if any(isinstance(part, list) for part in parts):
        return "map"
    is_plain = all(type(part) is int or isinstance(part, slice) for part in parts)
    return "select" if is_plain and len(parts) < ndim else "view"


def _is_lookup(call: Call, operands: Sequence[Expression]) -> bool:
    if len(operands) != 2:
        return False
    table, ids = operands[::-1] if call.func is F.embedding else operands
    if table.space != "whole" or ids.space == "whole" or ids.axis != 0 or ids.row_size != 1:
        return False
    if call.func is F.embedding:
        return call.kwargs.get("padding_idx") is None
    if call.name == "index_select":
        return call.get(1, "dim") == 0
    index = call.args[1]  # torch 2.8 wraps it in a tuple.
    return isinstance(index[0] if isinstance(index, tuple) and len(index) == 1 else index, Tensor)


def cast_on(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def key_of(call: Call, found: axes.RowWise, device: torch.device) -> Hashable:
    """The `Expression.key` of a call, or `None` if it has an argument that cannot be printed.

    It has the call's numbers, except those of a shape, which change with the graph.
    """
    if found.states_shape:
        return call.func
    if not all(isinstance(x, _PRINTABLE) for x in leaves((call.args, call.kwargs))):
        return None
    places = {id(x): (at,) for at, x in enumerate(call.tensors())}
    template = call.mapped(lambda x: {"tensor": places[id(x)]})
    return call.func, repr((template.args, template.kwargs)), cast_on(device)
