"""One call of a torch function, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from numbers import Number
from types import EllipsisType, NoneType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed.agreement import hash_of
from ..node_tensor import NodeTensor

Rule = Callable[["Call"], Any]
RULES: dict[Any, Rule] = {}
_NAMESPACES = (torch, Tensor, F, torch.special, torch.linalg)
# Arguments that print alike on all ranks if they are equal. A device may differ.
_VALUES = (Number, slice, torch.dtype, NoneType, EllipsisType)
_NESTS = (list, tuple, dict)
ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_AUGMENTED = {f"__i{name}__" for name in ARITHMETIC.split()}


def functions_named(names: str) -> list[Any]:
    """Each function and method of these names, in-place forms included."""
    forms = [form for name in names.split() for form in (name, f"{name}_")]
    found = [getattr(namespace, form, None) for form in forms for namespace in _NAMESPACES]
    return [func for func in found if callable(func) and not isinstance(func, type)]


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions_named(names), handler))
        return handler

    return register


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, _NESTS):
        return [value]
    found: list[Any] = []
    for item in value.values() if isinstance(value, dict) else value:
        found += leaves(item) if isinstance(item, _NESTS) else (item,)
    return found


def map_tensors(convert: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, _NESTS):
        return convert(value) if isinstance(value, Tensor) else value
    if isinstance(value, dict):
        return {key: map_tensors(convert, item) for key, item in value.items()}
    if any(isinstance(x, Tensor) for x in leaves(value)):
        items = [map_tensors(convert, item) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    return value


class Call:
    def __init__(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, tuple(args), kwargs
        named = func.func if isinstance(func, partial) else func
        self.name: str = getattr(named, "__name__", str(func))
        if self.name in ("__get__", "__set__"):
            self.name = getattr(func.__self__, "__name__", self.name)

    def get(self, position: int | None, names: str, default: Any = None) -> Any:
        """An argument, given by position or under one of several names."""
        if position is not None and position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names.split() if name in self.kwargs), default)

    @property
    def input(self) -> Any:
        return self.get(0, "input self x tensor A tensors")

    @property
    def in_place(self) -> bool:
        trailing = self.name.endswith("_") and not self.name.endswith("__")
        return trailing or self.name in _AUGMENTED or bool(self.kwargs.get("inplace"))

    def tensors(self) -> list[Any]:
        """Each tensor among the arguments, once."""
        found = leaves((self.args, self.kwargs))
        return list({id(x): x for x in found if isinstance(x, Tensor)}.values())

    def history(self) -> int:
        """The history of the result: that of the operands, and this call's numbers."""
        if isinstance(x := self.input, NodeTensor) and x._rows.group.size == 1:
            return 0  # There is no rank to compare it with.
        parts = [
            x._history if isinstance(x, NodeTensor) else x
            for x in leaves((self.args, self.kwargs))
            if isinstance(x, (NodeTensor, *_VALUES))
            or (isinstance(x, str) and not x.startswith("cuda"))
        ]
        return hash_of((self.name, parts))

    def mapped(self, convert: Callable[[Any], Any]) -> Call:
        args = [map_tensors(convert, value) for value in self.args]
        return Call(self.func, args, map_tensors(convert, self.kwargs))

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)
