"""Turns a graph of ATen operations on the tensors of one edge into terms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx

from ... import _compat, kernels
from ...kernels.terms import Kind, Term, Uncovered, fold, number, pick, spread
from .pointwise import COMPARISONS, POINTWISE

WIDEST = 4096  # Elements in a term. Kernels unroll them.
LARGEST_PRODUCT = 32  # The shorter side of a linear map. Beyond it, a library's product is faster.

# These only move elements, or add zeros. Running one on the elements' numbers tells which go where.
_VIEWS = {"view", "_unsafe_view", "reshape", "expand", "permute", "t", "transpose", "squeeze"}
_VIEWS |= {"unsqueeze", "slice", "select", "split", "split_with_sizes", "unbind", "cat", "stack"}
_VIEWS |= {"repeat", "flip", "roll", "slice_backward", "select_backward", "clone", "alias"}
_VIEWS |= {"detach", "broadcast_in_dim", "view_of"}
_CONVERSIONS = ("_to_copy", "convert_element_type")
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None, "scalar_tensor": None, "zero": 0}
_FILLS |= {
    form.format(name): _FILLS[name] for name in list(_FILLS)[:4] for form in ("new_{}", "{}_like")
}


@dataclass(frozen=True)
class Shaped:
    term: Term
    shape: tuple[int, ...]
    dtype: torch.dtype

    def places(self, first: int = 0) -> Tensor:
        return torch.arange(first, first + self.term.size, device="cpu").view(self.shape)

    def broadcast(self, shape: Sequence[int]) -> Term:
        return self.moved(self.places().expand(shape)) if self.term.size > 1 else self.term

    def moved(self, places: Tensor) -> Term:
        return pick([self.term], places.flatten().tolist())


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype.is_complex or (dtype.is_floating_point and dtype not in kernels.FLOATS):
        raise Uncovered(f"the type {dtype}")
    return "real" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"


def _name(operation: Any) -> str:
    return str(operation.__name__).split(".")[0].removesuffix("_")


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own, for the operations that have no form here."""
    return {op: run for op, run in _compat.decompositions().items() if _name(op) not in _KNOWN}


def lowered(
    graph: fx.Graph, mark: Any, builders: Sequence[Callable[..., Term] | str]
) -> list[Term]:
    """The results of the graph.

    The operation `mark` names the builder that makes its term. A text in place of a builder names
    the user's operation from which the following ones come.
    """
    origin = ""
    for node in graph.nodes:
        if node.target is mark and isinstance(found := builders[node.args[2]], str):
            origin = found
        node.meta["origin"] = origin
    graph.eliminate_dead_code()
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "output":
            return [x.term for x in args[0]]
        if node.op != "call_function":
            raise Uncovered(node.meta["origin"])
        if not hasattr(node.target, "overloadpacket"):  # It picks one of several results.
            values[node] = node.target(*args)
            continue
        name, out = _name(node.target), node.meta["val"]
        is_write = _compat.schema_of(node.target).is_mutable and not _is_last_use(node)
        if is_write or (name not in _KNOWN and node.target is not mark):
            raise Uncovered(node.meta["origin"])
        if name in _VIEWS:
            values[node] = _view(node.target, args, kwargs, out)
        elif node.target is mark:
            values[node] = _result(builders[args[2]](*(x.term for x in args[1])), out)
        else:
            values[node] = _result(_computed(name, args, kwargs, out), out)
    raise AssertionError("A graph ends with its output")


def _is_last_use(node: fx.Node) -> bool:
    """Whether a write in place shows in its result alone."""
    written: Any = node.args[0]
    is_view = not hasattr(written.target, "is_view") or written.target.is_view
    return not is_view and all(
        user is node or (user < node and not user.target.is_view) for user in written.users
    )


def _result(x: Term, like: Tensor) -> Shaped:
    if not 0 < like.numel() <= WIDEST:
        raise Uncovered(f"a tensor with {like.numel()} numbers for each edge")
    return Shaped(spread(x.to(kind_of(like.dtype)), like.numel()), tuple(like.shape), like.dtype)


def _view(operation: Any, args: Any, kwargs: Any, outs: Any) -> Any:
    operands = [number(False)]

    def numbered(x: Any) -> Any:
        if not isinstance(x, Shaped):
            return [numbered(item) for item in x] if isinstance(x, list) else x
        operands.append(x.term)
        return x.places(sum(y.size for y in operands[:-1]))

    def result(places: Tensor, out: Tensor) -> Shaped:
        if not out.numel():
            raise Uncovered("an empty tensor")
        return _result(pick(operands, places.flatten().tolist()), out)

    if isinstance(outs, Tensor) and any(isinstance(x, torch.dtype) for x in args):
        raise Uncovered("a view as another type")
    found = operation(*map(numbered, args), **kwargs)
    return result(found, outs) if isinstance(outs, Tensor) else list(map(result, found, outs))


def _computed(name: str, args: Any, kwargs: Any, out: Any) -> Term:
    if name in _OTHERS:
        return _OTHERS[name](*args, **kwargs)
    if name in _FILLS:
        return _number(args[-1] if _FILLS[name] is None else _FILLS[name], out.dtype)
    may_wrap = out.dtype.itemsize < (4 if name in _CONVERSIONS else 8)
    if kind_of(out.dtype) == "int" and may_wrap:
        raise Uncovered(f"arithmetic in {out.dtype}")
    if name in _CONVERSIONS:
        return args[0].term
    tensors = [x.dtype for x in args if isinstance(x, Shaped)]
    dtype = tensors[0] if name in COMPARISONS else kernels.sum_dtype(out.dtype)

    def as_term(x: Any) -> Any:
        if isinstance(x, Shaped):
            return x.broadcast(out.shape)
        return _number(x, dtype) if isinstance(x, int | float) else x

    return number(
        POINTWISE[name](*map(as_term, args), **{k: as_term(v) for k, v in kwargs.items()})
    )


def _number(value: Any, dtype: torch.dtype) -> Term:
    """A Python number as a term, rounded as torch would round it to `dtype`."""
    if isinstance(value, float) and dtype.is_floating_point:
        value = torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
    return number(value)


def _over_axes(
    how: str, x: Shaped, dims: Any = None, keepdim: bool = False, dtype: Any = None
) -> Term:
    found, shape = x.term if dtype is None else x.term.to(kind_of(dtype)), list(x.shape)
    for dim in sorted(dim % len(shape) for dim in dims or range(len(shape)) if shape):
        found, shape[dim] = fold(how, found, shape[dim], math.prod(shape[dim + 1 :])), 1
    return found


def _mean(x: Shaped, *args: Any, **kwargs: Any) -> Term:
    total = _over_axes("sum", x, *args, **kwargs)
    return total / (x.term.size // total.size)


def _variance(x: Shaped, dims: Any = None, correction: float | None = 1, **options: Any) -> Term:
    dims = [dim % len(x.shape) for dim in dims or range(len(x.shape))]
    kept = tuple(1 if at in dims else size for at, size in enumerate(x.shape))
    centred = x.term - Shaped(_mean(x, dims), kept, x.dtype).broadcast(x.shape)
    total = _over_axes("sum", replace(x, term=centred * centred), dims)
    return total / max(0, x.term.size // total.size - (1 if correction is None else correction))


def _product(a: Shaped, b: Shaped) -> Term:
    """Of matrices, or of batches of them. Vectors run along the longer axis of `b`."""
    count, width = b.shape[-2:]
    if min(count, width) > LARGEST_PRODUCT or a.term.size * width > WIDEST:
        raise Uncovered(f"a linear map from {count} to {width} channels")
    left, right = torch.broadcast_tensors(a.places()[..., None], b.places()[..., None, :, :])
    if count <= width:
        parts = [
            a.moved(x) * b.moved(y) for x, y in zip(left.unbind(-2), right.unbind(-2), strict=True)
        ]
        return sum(parts[1:], parts[0])
    return fold("sum", a.moved(left.mT) * b.moved(right.mT), count, 1)


def _add_product(bias: Shaped, a: Shaped, b: Shaped, beta: float = 1, alpha: float = 1) -> Term:
    return bias.broadcast((*a.shape[:-1], b.shape[-1])) * beta + _product(a, b) * alpha


def _as_column(x: Shaped) -> Shaped:
    return replace(x, shape=(x.term.size, 1))


_OTHERS: dict[str, Callable[..., Term]] = {
    "sum": partial(_over_axes, "sum"),
    "amax": partial(_over_axes, "max"),
    "amin": lambda x, *args: -_over_axes("max", replace(x, term=-x.term), *args),
    "mean": _mean,
    "var": _variance,
    "mm": _product,
    "bmm": _product,
    "mv": lambda a, b: _product(a, _as_column(b)),
    "addmm": _add_product,
}
_KNOWN = {*POINTWISE, *_VIEWS, *_CONVERSIONS, *_FILLS, *_OTHERS}
