"""Tells whether a call treats each row alone, wherever the axis of the rows lies.

The analyses read shapes only. They serve tensors whose nodes the ranks divide, and the tensors
with a row for each edge that a `message` function works on.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .call import ARITHMETIC, Call, functions_named, leaves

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


def _unchanged(call: Call, count: int) -> Any:
    return call.run()


class RowWise(NamedTuple):
    """How a call runs on some of the rows."""

    axes: dict[int, int]  # By their ids, the operands that have the rows, and along which axis.
    # That of a result with so many axes. `None` if the result is a sum over the rows.
    result_axis: Callable[[int], int] | None
    run: Callable[[Call, int], Any] = _unchanged  # Runs it on operands with so many rows.

    @property
    def states_shape(self) -> bool:
        """Whether the shape of the result is all that the call's arguments decide."""
        return self.run is not _unchanged


Analysis = Callable[[Call, Tensor, int], RowWise | None]
_ANALYSES: dict[Any, Analysis] = {}


def analyse(call: Call, x: Tensor, axis: int) -> RowWise | None:
    """For a call whose operand `x` has rows along `axis`. `None` if it may mix them."""
    analysis = _ANALYSES.get(call.func)
    if analysis is None or call.kwargs.get("out") is not None:
        return None
    if any(operand.layout != torch.strided for operand in call.tensors()):
        return None
    found = analysis(call, x, axis)
    return found if found is not None and found.axes.get(id(x)) == axis else None


def _analysis(names: str) -> Callable[[Analysis], Analysis]:
    def register(analysis: Analysis) -> Analysis:
        _ANALYSES.update(dict.fromkeys(functions_named(names), analysis))
        return analysis

    return register


def _spanning(
    call: Call,
    operands: Sequence[tuple[Tensor, int]],
    result_axis: int | Callable[[int], int] | None,
    run: Callable[[Call, int], Any] = _unchanged,
) -> RowWise | None:
    """`operands` has an entry for each use by rows. A tensor with another use too cannot be cut."""
    axes = {id(x): axis for x, axis in operands}
    uses = sum(id(value) in axes for value in leaves((call.args, call.kwargs)))
    if uses != len(operands) or any(axes[id(x)] != axis for x, axis in operands):
        return None
    if isinstance(fixed := result_axis, int):
        return RowWise(axes, lambda _: fixed, run)
    return RowWise(axes, fixed, run)


def _operands(call: Call) -> list[Tensor]:
    return [x for x in leaves((call.args, call.kwargs)) if isinstance(x, Tensor)]


def named_axes(dims: Any, ndim: int) -> list[int] | None:
    """The axes that an argument names, or `None` if it is no list of axes."""
    dims = dims if isinstance(dims, list | tuple) else [dims]
    if not dims or not all(type(d) is int and -ndim <= d < ndim for d in dims):
        return None
    return [d % ndim for d in dims]


def _without(axis: int, dims: Sequence[int], ndim: int) -> Callable[[int], int]:
    """Where `axis` lies in a result that may have lost `dims`."""
    return lambda left: axis - sum(d < axis for d in dims) if left < ndim else axis


# Operations on single elements.


def _broadcast(operands: Sequence[Tensor], x: Tensor, axis: int) -> list[tuple[Tensor, int]]:
    """The operands that have the rows, or none if the rows of `x` are a single one that repeats."""
    back, count = x.dim() - axis, x.size(axis)
    reaching = [other for other in operands if other.dim() >= back]
    if any(other.size(-back) not in (1, count) for other in reaching):
        return []
    return [(other, other.dim() - back) for other in reaching if other.size(-back) == count]


@_analysis(POINTWISE)
def _pointwise(call: Call, x: Tensor, axis: int) -> RowWise | None:
    back = x.dim() - axis
    return _spanning(call, _broadcast(_operands(call), x, axis), lambda ndim: ndim - back)


@_analysis("where")
def _where(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _pointwise(call, x, axis) if len(call.args) + len(call.kwargs) > 1 else None


@_analysis(f"{CONVERSIONS} contiguous")
def _convert(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _spanning(call, [(call.input, axis)], axis)


# Operations along other axes.


def _along(names: str, position: int, default: int | None = None, keys: str = "dim axis") -> None:
    @_analysis(names)
    def analysis(call: Call, x: Tensor, axis: int) -> RowWise | None:
        if call.name in ("max", "min") and isinstance(call.get(1, "other"), Tensor):
            return _pointwise(call, x, axis)
        dims = named_axes(call.get(position, keys, default), x.dim())
        if dims is None or axis in dims:
            return None
        return _spanning(call, [(call.input, axis)], _without(axis, dims, x.dim()))


_along("softmax log_softmax softmin cumsum cumprod cummax cummin logcumsumexp logsumexp", 1)
_along("sum mean var std max min amax amin argmax argmin any all count_nonzero", 1)
_along("prod nansum nanmean median nanmedian aminmax var_mean std_mean", 1)
_along("select narrow unbind index_fill", 1)
_along("sort argsort mode glu", 1, -1)
_along("chunk split split_with_sizes tensor_split repeat_interleave norm vector_norm", 2)
_along("topk kthvalue", 2, -1)
_along("normalize", 2, 1)
_along("roll", 2, keys="dims")


def _listed(call: Call, names: str) -> Any:
    """An argument that may be one sequence or several numbers."""
    first = call.get(1, names)
    return first if isinstance(first, list | tuple) else call.args[1:] or [first]


@_analysis("flip")
def _flip(call: Call, x: Tensor, axis: int) -> RowWise | None:
    dims = named_axes(_listed(call, "dims"), x.dim())
    return None if dims is None or axis in dims else _spanning(call, [(x, axis)], axis)


def _alike(call: Call, x: Tensor, axis: int, dim: Any) -> RowWise | None:
    """For operands that all have the axes of `x` and its rows."""
    operands, dims = _operands(call), named_axes(dim, x.dim())
    fit = all(other.dim() == x.dim() and other.size(axis) == x.size(axis) for other in operands)
    if dims is None or axis in dims or not fit:
        return None
    return _spanning(call, [(other, axis) for other in operands], axis)


@_analysis("cat concat concatenate gather scatter scatter_add scatter_reduce")
def _within_rows(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(call, x, axis, call.get(1, "dim axis", 0))


@_analysis("take_along_dim")
def _take(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(call, x, axis, call.get(2, "dim"))


@_analysis("diff")
def _diff(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(call, x, axis, call.get(2, "dim", -1))


@_analysis("cross")
def _cross(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _alike(
        call, x, axis, call.get(2, "dim", -1 if call.func is torch.linalg.cross else None)
    )


@_analysis("stack")
def _stack(call: Call, x: Tensor, axis: int) -> RowWise | None:
    dims = named_axes(call.get(1, "dim axis", 0), x.dim() + 1)
    if dims is None or any(other.shape != x.shape for other in call.input):
        return None
    return _spanning(call, [(other, axis) for other in call.input], axis + (dims[0] <= axis))


@_analysis("cosine_similarity pairwise_distance")
def _pairwise(call: Call, x: Tensor, axis: int) -> RowWise | None:
    operands = _operands(call)
    ndim = max(other.dim() for other in operands)
    dims = named_axes(call.get(2, "dim", 1) if call.name == "cosine_similarity" else -1, ndim)
    if dims is None or (shifted := axis + ndim - x.dim()) in dims:
        return None
    return _spanning(call, _broadcast(operands, x, axis), _without(shifted, dims, ndim))


# Maps of the last axes, whose other operands are weights.


def _before(call: Call, x: Tensor, axis: int, inner: int) -> RowWise | None:
    return _spanning(call, [(call.input, axis)], axis) if axis < x.dim() - inner else None


@_analysis("linear")
def _linear(call: Call, x: Tensor, axis: int) -> RowWise | None:
    bias = call.get(2, "bias")
    return _before(call, x, axis, 1) if bias is None or bias.dim() <= 1 else None


@_analysis("layer_norm rms_norm")
def _layer_norm(call: Call, x: Tensor, axis: int) -> RowWise | None:
    shape = call.get(1, "normalized_shape")
    return _before(call, x, axis, 1 if isinstance(shape, int) else len(shape))


@_analysis("prelu")
def _prelu(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _before(call, x, axis, 0) if axis != 1 or call.get(1, "weight").numel() == 1 else None


@_analysis("pad")
def _pad(call: Call, x: Tensor, axis: int) -> RowWise | None:
    is_constant = call.get(2, "mode", "constant") == "constant"
    return _before(call, x, axis, len(call.get(1, "pad")) // 2) if is_constant else None


@_analysis("one_hot")
def _one_hot(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _before(call, x, axis, 0) if call.get(1, "num_classes", -1) > 0 else None


def _embedding(call: Call, x: Tensor, axis: int) -> RowWise | None:
    is_plain = not any(call.kwargs.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))
    return _before(call, x, axis, 0) if is_plain else None


def _batch_norm(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return None if call.kwargs["training"] or axis == 1 else _before(call, x, axis, 0)


_ANALYSES.update({F.embedding: _embedding, F.batch_norm: _batch_norm})


@_analysis("gru_cell rnn_tanh_cell rnn_relu_cell lstm_cell")
def _recurrent_cell(call: Call, x: Tensor, axis: int) -> RowWise | None:
    return _spanning(call, [(state, 0) for state in leaves(call.args[:2])], 0)


# Shapes.


def _meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _to_shape(
    method: Callable[..., Tensor], x: Tensor, axis: int, shape: list[int], at: int
) -> RowWise:
    """For a call that states the whole `shape`, whose axis `at` has the rows."""

    def run(call: Call, count: int) -> Tensor:
        return method(call.input, (*shape[:at], count, *shape[at + 1 :]))

    return RowWise({id(x): axis}, lambda _: at, run)


@_analysis("view reshape view_as reshape_as flatten unflatten squeeze unsqueeze")
def _reshape(call: Call, x: Tensor, axis: int) -> RowWise | None:
    """The rows must keep an axis to themselves, with the same elements before it."""
    if call.in_place or x is not call.input or x.numel() == 0:
        return None
    result, before = call.mapped(_meta).run(), math.prod(x.shape[:axis])
    shape = list(result.shape)
    places = [at for at, size in enumerate(shape) if size == x.size(axis)]
    at = next((at for at in places if math.prod(shape[:at]) == before), None)
    if at is None or result.dtype != x.dtype:
        return None
    return _to_shape(Tensor.reshape, x, axis, shape, at)


@_analysis("expand expand_as broadcast_to")
def _expand(call: Call, x: Tensor, axis: int) -> RowWise | None:
    shape = list(call.mapped(_meta).run().shape)
    at = axis + len(shape) - x.dim()
    if x is not call.input or shape[at] != x.size(axis):
        return None
    return _to_shape(Tensor.expand, x, axis, shape, at)


@_analysis("repeat tile")
def _repeat(call: Call, x: Tensor, axis: int) -> RowWise | None:
    counts, back = _listed(call, "repeats dims"), x.dim() - axis
    if len(counts) >= back and counts[-back] != 1:
        return None
    return _spanning(call, [(x, axis)], lambda ndim: ndim - back)


@_analysis("permute transpose swapaxes swapdims movedim moveaxis t")
def _transpose(call: Call, x: Tensor, axis: int) -> RowWise | None:
    if call.in_place:
        return None
    marked = torch.empty([1 + (at == axis) for at in range(x.dim())], device="meta")
    return _spanning(call, [(x, axis)], call.mapped(lambda _: marked).run().shape.index(2))


_ANALYSES.update(dict.fromkeys([Tensor.T.__get__, Tensor.mT.__get__], _transpose))  # type: ignore[attr-defined]


# Indexing.


def _is_ids(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)


def as_masked_fill(call: Call) -> Call | None:
    """`x[mask] = number`, for a mask of the same shape, as an operation on single elements."""
    if call.func is not Tensor.__setitem__:
        return None
    x, mask, value = call.args
    if not isinstance(mask, Tensor) or (mask.dtype, mask.shape) != (torch.bool, x.shape):
        return None
    return Call(Tensor.masked_fill_, call.args, {}) if type(value) in (int, float) else None


@_analysis("index_select")
def _index_select(call: Call, x: Tensor, axis: int) -> RowWise | None:
    table, dims = call.input, named_axes(call.get(1, "dim"), call.input.dim())
    if dims is None or (x is table and axis in dims):
        return None
    return _spanning(call, [(x, axis)], axis if x is table else dims[0])


@_analysis("__getitem__")
def _getitem(call: Call, x: Tensor, axis: int) -> RowWise | None:
    table, index = call.args
    parts = list(index) if isinstance(index, tuple) else [index]
    if x is not table:  # It holds ids, and looks them up.
        ids = [part for part in parts if _is_ids(part)]
        rest = parts[len(ids) :]
        if not all(part is Ellipsis or isinstance(part, slice) for part in rest) or not ids:
            return None
        return _spanning(call, _broadcast(ids, x, axis), axis + max(map(Tensor.dim, ids)) - x.dim())
    lists = [part for part in parts if isinstance(part, list | Tensor)]
    if not all(_is_ids(part) and part.dim() == 1 for part in map(torch.as_tensor, lists)):
        return None
    if len(lists) > 1 or (lists and any(type(part) is int for part in parts)):
        return None  # Their axis may move to the front.
    at = result = 0
    for part in [*parts, Ellipsis]:
        if part is Ellipsis:
            skipped = x.dim() - sum(p is not None and p is not Ellipsis for p in parts)
            if at + skipped > axis:
                return _spanning(call, [(x, axis)], result + axis - at)
            at, result = at + skipped, result + skipped
        elif part is None:
            result += 1
        elif at == axis:
            is_all = isinstance(part, slice) and part == slice(None)
            return _spanning(call, [(x, axis)], result) if is_all else None
        elif type(part) in (int, slice, list) or isinstance(part, Tensor):
            at, result = at + 1, result + (type(part) is not int)
        else:
            break
    return None


# Products.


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
    spanning = [(other, at) for other, at in having if other.size(at) == x.size(axis)]
    if label not in out and len(spanning) < len(having):
        return None
    return _spanning(call, spanning, out.index(label) if label in out else None)


@_analysis("matmul __matmul__ __rmatmul__ mm mv bmm dot")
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


@_analysis("einsum")
def _einsum(call: Call, x: Tensor, axis: int) -> RowWise | None:
    equation, operands = call.args[0], _operands(call)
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
