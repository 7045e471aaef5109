"""Analyses of pointwise operations, of those along another axis, and of maps such as `linear`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..call import ARITHMETIC, Call, leaves
from .table import (
    ANALYSES,
    RowWise,
    analyses,
    broadcast_rows,
    listed_argument,
    named_axes,
    operands_of,
    spanning,
)

POINTWISE = " ".join(f"__{form}{name}__" for name in ARITHMETIC.split() for form in ("", "r", "i"))
POINTWISE += """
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
    softsign softshrink hardshrink tanhshrink hardtanh hardsigmoid hardswish threshold sinc
    zeros_like ones_like empty_like full_like
"""
CONVERSIONS = """
    to type type_as cpu cuda pin_memory detach clone float double half bfloat16 long int short
    char byte bool
"""


def _without(axis: int, dims: Sequence[int], ndim: int) -> Callable[[int], int]:
    """Where `axis` lies in a result that may have lost `dims`."""
    return lambda left: axis - sum(d < axis for d in dims) if left < ndim else axis


# Operations on single elements.


@analyses(POINTWISE)
def _pointwise(call: Call, x: Tensor, axis: int) -> RowWise | None:
    back = x.dim() - axis
    return spanning(call, broadcast_rows(operands_of(call), x, axis), lambda ndim: ndim - back)


@analyses("where")
def _where(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _pointwise(call, x, axis) if len(call.args) + len(call.kwargs) > 1 else None


@analyses(f"{CONVERSIONS} contiguous")
def _convert(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return spanning(call, [(call.input, axis)], axis)


# Operations along other axes.


def _along(names: str, position: int, default: int | None = None, keys: str = "dim axis") -> None:
    """Registers operations along the axes that their argument at `position` names."""

    @analyses(names)
    def analysis(call: Call, x: Tensor, axis: int) -> RowWise | None:
        if call.name in ("max", "min") and isinstance(call.get(1, "other"), Tensor):
            return _pointwise(call, x, axis)
        dims = named_axes(call.get(position, keys, default), x.dim())
        if dims is None or axis in dims:
            return None
        return spanning(call, [(call.input, axis)], _without(axis, dims, x.dim()))


_along("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp logsumexp", 1)
_along("sum mean var std max min amax amin argmax argmin any all count_nonzero", 1)
_along("prod nansum nanmean median nanmedian aminmax var_mean std_mean", 1)
_along("select narrow unbind index_fill", 1)
_along("sort argsort mode glu", 1, -1)
_along("chunk split split_with_sizes tensor_split repeat_interleave norm vector_norm", 2)
_along("topk kthvalue", 2, -1)
_along("normalize", 2, 1)
_along("roll", 2, keys="dims")


@analyses("flip")
def _flip(call: Call, x: Tensor, axis: int) -> RowWise | None:
    dims = named_axes(listed_argument(call, "dims"), x.dim())
    return None if dims is None or axis in dims else spanning(call, [(x, axis)], axis)


def _alike(call: Call, x: Tensor, axis: int, dim: Any) -> RowWise | None:
    """For operands that all have the axes of `x` and its rows."""
    operands, dims = operands_of(call), named_axes(dim, x.dim())
    fit = all(other.dim() == x.dim() and other.size(axis) == x.size(axis) for other in operands)
    if dims is None or axis in dims or not fit:
        return None
    return spanning(call, [(other, axis) for other in operands], axis)


@analyses("cat concat concatenate gather scatter scatter_add scatter_reduce")
def _within_rows(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(call, x, axis, call.get(1, "dim axis", 0))


@analyses("take_along_dim")
def _take(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(call, x, axis, call.get(2, "dim"))


@analyses("diff")
def _diff(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(call, x, axis, call.get(2, "dim", -1))


@analyses("cross")
def _cross(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(
        call, x, axis, call.get(2, "dim", -1 if call.func is torch.linalg.cross else None)
    )


@analyses("stack")
def _stack(call: Call, x: Tensor, axis: int) -> RowWise | None:
    dims = named_axes(call.get(1, "dim axis", 0), x.dim() + 1)
    if dims is None or any(other.shape != x.shape for other in call.input):
        return None
    return spanning(call, [(other, axis) for other in call.input], axis + (dims[0] <= axis))


@analyses("cosine_similarity pairwise_distance")
def _pairwise(call: Call, x: Tensor, axis: int) -> RowWise | None:
    operands = operands_of(call)
    ndim = max(other.dim() for other in operands)
    dims = named_axes(call.get(2, "dim", 1) if call.name == "cosine_similarity" else -1, ndim)
    if dims is None or (shifted := axis + ndim - x.dim()) in dims:
        return None
    return spanning(call, broadcast_rows(operands, x, axis), _without(shifted, dims, ndim))


# Maps of the last axes, whose other operands are weights.


def _before(call: Call, x: Tensor, axis: int, inner: int) -> RowWise | None:
    """For a map of the last `inner` axes, which is row-wise if the rows lie before those."""
    return spanning(call, [(call.input, axis)], axis) if axis < x.dim() - inner else None


@analyses("linear")
def _linear(call: Call, x: Tensor, axis: int) -> RowWise | None:
    bias = call.get(2, "bias")
    return _before(call, x, axis, 1) if bias is None or bias.dim() <= 1 else None


@analyses("layer_norm rms_norm")
def _layer_norm(call: Call, x: Tensor, axis: int) -> RowWise | None:
    shape = call.get(1, "normalized_shape")
    return _before(call, x, axis, 1 if isinstance(shape, int) else len(shape))


@analyses("prelu")
def _prelu(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _before(call, x, axis, 0) if axis != 1 or call.get(1, "weight").numel() == 1 else None


@analyses("pad")
def _pad(call: Call, x: Tensor, axis: int) -> RowWise | None:
    is_constant = call.get(2, "mode", "constant") == "constant"
    return _before(call, x, axis, len(call.get(1, "pad")) // 2) if is_constant else None


@analyses("one_hot")
def _one_hot(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _before(call, x, axis, 0) if call.get(1, "num_classes", -1) > 0 else None


def _embedding(call: Call, x: Tensor, axis: int) -> RowWise | None:
    is_plain = not any(call.kwargs.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))
    return _before(call, x, axis, 0) if is_plain else None


def _batch_norm(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return None if call.kwargs["training"] or axis == 1 else _before(call, x, axis, 0)


ANALYSES.update({F.embedding: _embedding, F.batch_norm: _batch_norm})


@analyses("gru_cell rnn_tanh_cell rnn_relu_cell lstm_cell")
def _recurrent_cell(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return spanning(call, [(state, 0) for state in leaves(call.args[:2])], 0)
