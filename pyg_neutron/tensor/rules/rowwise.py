"""Rules for the commonest operations that treat each row alone. `any_axis.py` has the others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels import dense
from ...storage.linear import linear
from ..node_tensor import NodeTensor
from .axes import POINTWISE
from .call import Call, rule
from .local import localize, locally


def spanning_rows(operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands that have the first axis of their broadcast. The rest repeat along it."""
    if len(operands) == 1 and isinstance(operands[0], NodeTensor):
        return [operands[0]]
    ndim = max(x.dim() for x in operands)
    full = [x for x in operands if x.dim() == ndim > 0]
    sizes = {x.size(0) for x in full}
    sizes = sizes - {1} or sizes
    return [x for x in full if x.size(0) in sizes] if len(sizes) == 1 else []


@rule(POINTWISE)
def pointwise(call: Call) -> Any:
    by_rows = spanning_rows(call.tensors())
    if call.kwargs.get("layout") not in (None, torch.strided):
        return NotImplemented
    if call.in_place and not any(x is call.input for x in by_rows):
        return NotImplemented
    return locally(call, by_rows, dense.relu if call.name == "relu" and call.args else None)


def pointwise_into(call: Call) -> Any:
    """The rule for a pointwise operation with `out=`."""
    out, operands = call.kwargs["out"], call.tensors()
    fits = (
        isinstance(out, NodeTensor)
        and torch.broadcast_shapes(*(x.shape for x in operands)) == out.shape
    )
    if not fits or not any(x is not out and x.shape == out.shape for x in operands):
        return NotImplemented
    if (found := localize(call, [out, *spanning_rows(operands)])) is None:
        return NotImplemented
    found[0].run()
    out._written(call.history())
    return out


@rule("where")
def _where(call: Call) -> Any:
    return pointwise(call) if len(call.args) + len(call.kwargs) > 1 else NotImplemented


def spares_rows(dim: Any, ndim: int) -> bool:
    """Whether `dim` names some axes of a tensor, and not the first."""
    dims = dim if isinstance(dim, list | tuple) else [dim]
    return len(dims) > 0 and all(type(d) is int and 0 < abs(d) < ndim for d in dims)


def _rows_of_input(call: Call, inner: int, func: Any = None) -> Any:
    """For maps of the last `inner` axes of the first argument, whose other operands are weights."""
    x = call.input
    others = [*call.args[1:], *(v for name, v in call.kwargs.items() if name != "input")]
    if isinstance(x, NodeTensor) and x.dim() > inner and not any(v is x for v in others):
        return locally(call, [x], func)
    return NotImplemented


@rule("linear")
def _linear(call: Call) -> Any:
    bias = call.get(2, "bias")
    if bias is not None and bias.dim() > 1:
        return NotImplemented
    return _rows_of_input(call, 1, linear)


@rule("layer_norm rms_norm")
def _layer_norm(call: Call) -> Any:
    shape = call.get(1, "normalized_shape")
    return _rows_of_input(call, 1 if isinstance(shape, int) else len(shape))


@rule("one_hot")
def _one_hot(call: Call) -> Any:
    x, classes = call.input, call.get(1, "num_classes", -1)
    classes = int(x.max()) + 1 if classes == -1 else classes
    return locally(Call(call.func, (x, classes), {}), [x])
