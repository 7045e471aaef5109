"""Rules for operations that treat each row alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...kernels import dense
from ...storage.linear import linear
from ..node_tensor import NodeTensor
from .call import Call, rule
from .local import localize, locally

_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_OPERATORS = " ".join(
    f"__{form}{name}__" for name in _ARITHMETIC.split() for form in ("", "r", "i")
)


def spanning_rows(operands: Sequence[Tensor]) -> list[Tensor]:
    """The operands that have the first axis of their broadcast. The rest repeat along it."""
    if len(operands) == 1 and isinstance(operands[0], NodeTensor):
        return [operands[0]]
    ndim = max(x.dim() for x in operands)
    full = [x for x in operands if x.dim() == ndim > 0]
    sizes = {x.size(0) for x in full}
    sizes = sizes - {1} or sizes
    return [x for x in full if x.size(0) in sizes] if len(sizes) == 1 else []


@rule(_OPERATORS)
@rule("""
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __neg__ __pos__ __abs__ __invert__
    add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    float_power neg negative positive abs absolute sign sgn signbit copysign reciprocal square
    sqrt rsqrt exp exp2 expm1 log log2 log10 log1p logit logaddexp xlogy entr erf erfc erfinv
    ndtr ndtri lgamma digamma sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh
    hypot floor ceil round trunc frac clamp clip clamp_min clamp_max maximum minimum fmax fmin
    nan_to_num lerp addcmul addcdiv eq ne lt le gt ge not_equal less less_equal greater
    greater_equal isclose isnan isinf isfinite isposinf isneginf logical_and logical_or
    logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not masked_fill fill zero
    copy relu relu6 leaky_relu elu selu celu gelu silu mish sigmoid expit logsigmoid softplus
    softsign softshrink hardshrink tanhshrink hardtanh hardsigmoid hardswish threshold
    zeros_like ones_like empty_like full_like
""")
def pointwise(call: Call) -> Any:
    by_rows = spanning_rows(call.tensors())
    if call.kwargs.get("layout") not in (None, torch.strided):
        return NotImplemented
    if call.in_place and not any(x is call.input for x in by_rows):
        return NotImplemented
    return locally(call, by_rows, dense.relu if call.name == "relu" and call.args else None)


def pointwise_into(call: Call) -> Any:
    """With `out=`."""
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


def _along(names: str, position: int, default: int | None = None, keys: str = "dim axis") -> None:
    """For operations on their first argument that are row-wise unless they run along axis 0."""

    @rule(names)
    def handler(call: Call) -> Any:
        x = call.input
        if isinstance(x, NodeTensor) and spares_rows(call.get(position, keys, default), x.dim()):
            return locally(call, [x])
        return NotImplemented


_along("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp logsumexp", 1)
_along("prod nansum nanmean median nanmedian aminmax var_mean std_mean", 1)
_along("select narrow unbind index_fill", 1)
_along("sort argsort mode glu", 1, -1)
_along("chunk split split_with_sizes tensor_split repeat_interleave", 2)
_along("topk kthvalue", 2, -1)
_along("normalize", 2, 1)
_along("roll", 2, keys="dims")


@rule("diff")
def _diff(call: Call) -> Any:
    tensors = call.tensors()
    along_rows = not spares_rows(call.get(2, "dim", -1), tensors[0].dim())
    return NotImplemented if along_rows or not _same_rows(tensors) else locally(call, tensors)


@rule("flip")
def _flip(call: Call) -> Any:
    dims = call.args[1:] if len(call.args) > 2 else call.get(1, "dims")
    return locally(call, [call.input]) if spares_rows(dims, call.input.dim()) else NotImplemented


def _same_rows(operands: Sequence[Tensor]) -> bool:
    return len({(x.dim(), x.shape[:1]) for x in operands}) == 1


@rule("cat concat concatenate stack")
def _join(call: Call) -> Any:
    tensors = call.input
    ndim = tensors[0].dim() + (call.name == "stack")
    if _same_rows(tensors) and spares_rows(call.get(1, "dim axis"), ndim):
        return locally(call, tensors)
    return NotImplemented


@rule("gather scatter scatter_reduce take_along_dim")
def within_rows(call: Call) -> Any:
    tensors, dim = call.tensors(), call.get(2 if call.name == "take_along_dim" else 1, "dim")
    if _same_rows(tensors) and spares_rows(dim, tensors[0].dim()):
        return locally(call, tensors)
    return NotImplemented


@rule("cosine_similarity pairwise_distance")
def _pairwise(call: Call) -> Any:
    tensors = call.tensors()
    dim = call.get(2, "dim", 1) if call.name == "cosine_similarity" else -1
    if spares_rows(dim, max(x.dim() for x in tensors)):
        return locally(call, spanning_rows(tensors))
    return NotImplemented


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


@rule("matmul __matmul__ mm mv bmm")
def _matmul(call: Call) -> Any:
    x, other = call.input, call.get(1, "other mat2 vec")
    if not isinstance(other, Tensor):
        return NotImplemented
    if other.dim() <= 2:
        return _rows_of_input(call, 1)
    return locally(call, [x, other]) if _same_rows([x, other]) else NotImplemented


@rule("layer_norm rms_norm")
def _layer_norm(call: Call) -> Any:
    shape = call.get(1, "normalized_shape")
    return _rows_of_input(call, 1 if isinstance(shape, int) else len(shape))


@rule("prelu")
def _prelu(call: Call) -> Any:
    return _rows_of_input(call, 0)


@rule("pad")
def _pad(call: Call) -> Any:
    if call.get(2, "mode", "constant") != "constant":
        return NotImplemented
    return _rows_of_input(call, len(call.get(1, "pad")) // 2)


@rule("one_hot")
def _one_hot(call: Call) -> Any:
    x, classes = call.input, call.get(1, "num_classes", -1)
    classes = int(x.max()) + 1 if classes == -1 else classes
    return locally(Call(call.func, (x, classes), {}), [x])


def _embedding(call: Call) -> Any:
    plain = not any(call.kwargs.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))
    return _rows_of_input(call, 0) if plain else NotImplemented


rule("embedding")(lambda call: NotImplemented if call.func is torch.embedding else _embedding(call))
