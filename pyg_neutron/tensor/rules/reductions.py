"""Rules for reductions over the rows: reduce the stored rows, then combine the ranks' results."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed import collectives
from ...distributed.agreement import Agreement
from ...distributed.layout import Layout
from ...kernels.dense import linear_map
from ...kernels.matrix import sum_dtype
from ..node_tensor import NodeTensor
from .call import RULES, Call, leaves, rule
from .local import localize, locally
from .rowwise import pointwise, spares_rows
from .streaming import must_stream


def warn_if_partial(rows: Layout, name: str) -> None:
    if rows.ids is not None:
        warnings.warn(
            f"'{name}' reduces over the nodes of a receptive field, so the result differs from "
            "that on the whole graph. Layer norm and batch norm in eval mode do not",
            stacklevel=2,
        )


def stored(x: NodeTensor, call: Call) -> Tensor:
    """The stored rows, once the ranks agree on what they reduce."""
    if x.is_floating_point():
        warn_if_partial(x._rows, call.name)
    with Agreement(x._rows.group, call.name) as agreement:
        agreement.require({**x._facts(), "the arguments": f"fingerprint {call.history():x}"})
    return x._local


def _widened(x: Tensor) -> Tensor:
    return x.to(sum_dtype(x.dtype)) if x.is_floating_point() else x


def _reduction(names: str, position: int = 1) -> Any:
    """Registers `combine(call, x, dims, keepdim)`, for reductions that include axis 0."""

    def register(combine: Any) -> Any:
        @rule(names)
        def handler(call: Call) -> Any:
            x, dim = call.input, call.get(position, "dim axis")
            if call.name in ("max", "min") and isinstance(call.get(1, "other"), Tensor):
                return pointwise(call)
            if not isinstance(x, NodeTensor) or any(
                type(d) is not int for d in leaves(dim) if d is not None
            ):
                return NotImplemented
            if spares_rows(dim, x.dim()):
                return locally(call, [x])
            dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
            if x.numel() == 0 or x.is_complex() or not all(-x.dim() <= d < x.dim() for d in dims):
                return NotImplemented
            keep_at = position + 2 if call.name in ("var", "std") else position + 1
            keepdim = call.get(keep_at, "keepdim keepdims", False)
            return combine(call, x, tuple(d % x.dim() for d in dims), keepdim)

        return combine

    return register


def _sum(x: Tensor, rows: Layout, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    return collectives.sum_ranks(_widened(x).sum(dims, keepdim), rows.group)


@_reduction("sum mean")
def _sum_or_mean(call: Call, x: NodeTensor, dims: tuple[int, ...], keepdim: bool) -> Any:
    dtype = call.kwargs.get("dtype")
    if call.name == "mean" and not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    total = _sum(stored(x, call).to(dtype or x.dtype), x._rows, dims, keepdim)
    if call.name == "mean":
        total = total / math.prod(x.size(d) for d in dims)
    return total.to(dtype or (x.dtype if x.is_floating_point() else total.dtype))


@_reduction("any all count_nonzero")
def _count(call: Call, x: NodeTensor, dims: tuple[int, ...], keepdim: bool) -> Any:
    if call.get(1, "dim") in ((), []):
        return NotImplemented
    count = _sum(stored(x, call) != 0, x._rows, dims, keepdim)
    if call.name == "count_nonzero":
        return count
    found = count > 0 if call.name == "any" else count == math.prod(x.size(d) for d in dims)
    return found.byte() if x.dtype == torch.uint8 else found


def _centered(x: Tensor, rows: Layout, dims: tuple[int, ...]) -> tuple[Tensor, Tensor, int]:
    """The stored rows less the mean, the mean, and the number of elements behind each mean."""
    count = rows.total * math.prod(x.size(d) for d in dims if d)
    mean = _sum(x, rows, dims, True) / count
    return _widened(x) - collectives.replicate(mean, rows.group), mean, count


@_reduction("var std")
def _variance(call: Call, x: NodeTensor, dims: tuple[int, ...], keepdim: bool) -> Any:
    if not x.is_floating_point():
        return NotImplemented
    correction = call.get(2, "unbiased correction")
    centered, _, count = _centered(stored(x, call), x._rows, dims)
    freedom = max(0, count - (1 if correction is None else correction))
    variance = _sum(centered.square(), x._rows, dims, keepdim) / freedom
    return (variance if call.name == "var" else _root(variance, 2)).to(x.dtype)


def _root(x: Tensor, order: float) -> Tensor:
    """With the gradient 0 at 0, as torch's norms and `std` have."""
    zero = x == 0
    return x.masked_fill(zero, 1.0).pow(1 / order).masked_fill(zero, 0.0)


@_reduction("norm vector_norm", position=2)
def _norm(call: Call, x: NodeTensor, dims: tuple[int, ...], keepdim: bool) -> Any:
    order = call.get(1, "p ord")
    if call.func is torch.linalg.norm and order is not None and len(dims) > 1:
        return NotImplemented  # A matrix norm.
    order = 2 if order in (None, "fro") else order
    if order not in (1, 2) or call.kwargs.get("dtype") or not x.is_floating_point():
        return NotImplemented
    powers = _widened(stored(x, call)).abs().pow(order)
    return _root(_sum(powers, x._rows, dims, keepdim), order).to(x.dtype)


def _candidates(partial: Tensor, rows: Layout) -> Tensor:
    """One row from each rank that has any."""
    return collectives.gather(partial, Layout(rows.group, tuple(min(1, n) for n in rows.counts)))


@_reduction("max min amax amin argmax argmin")
def _extreme(call: Call, x: NodeTensor, dims: tuple[int, ...], keepdim: bool) -> Any:
    name, along = call.name[-3:], call.get(1, "dim axis") is not None
    if call.name.startswith("arg") and len(dims) > 1:
        return NotImplemented
    local, rows = stored(x, call), x._rows

    if call.name.startswith("arg") or (call.name == name and along):
        # The first of equal values wins, within a rank and between ranks.
        values, ids = getattr(local, name)(0, True) if len(local) else (local, local.long())
        own = rows.index(ids.device)
        ids = _candidates(ids + own.start if isinstance(own, slice) else own[ids], rows)
        ids, order = ids.sort(0)
        values, winner = getattr(_candidates(values, rows).gather(0, order), name)(0, True)
        ids = ids.gather(0, winner)
        pair = (values, ids) if keepdim else (values.squeeze(0), ids.squeeze(0))
        return pair[1] if call.name != name else getattr(torch.return_types, name)(pair)

    reduce, values = getattr(torch, f"a{name}"), local.detach()
    partial = reduce(values, dims, True) if len(local) else values.sum(dims, True)[:0].to(x.dtype)
    best = reduce(_candidates(partial, rows), 0, True)
    if local.requires_grad and torch.is_grad_enabled():
        # Equal values share the gradient, wherever they are stored.
        ties = (values == best) | (values.isnan() & best.isnan())
        share = _sum(local.where(ties, 0.0), rows, dims, True) / _sum(ties, rows, dims, True)
        best = linear_map(share.to(x.dtype), lambda _, value=best: value, lambda g: g)  # type: ignore[misc]
    return best if keepdim else best.squeeze(dims)


def _batch_norm(call: Call) -> Any:
    x, options = call.input, call.kwargs
    if not isinstance(x, NodeTensor) or x.dim() < 2:
        return NotImplemented
    if options["training"]:
        warn_if_partial(x._rows, call.name)
    is_all_here = x._rows.group.size == 1 and not must_stream([x._local], x._rows)
    if not options["training"] or is_all_here:
        return locally(call, [x])
    affine = Call(call.func, (x, options["weight"], options["bias"]), {})
    if x.numel() <= x.size(1) or (found := localize(affine, [x])) is None:
        return NotImplemented
    _, weight, bias = found[0].args
    dims, shape = (0, *range(2, x.dim())), (x.size(1), *[1] * (x.dim() - 2))
    centered, mean, count = _centered(stored(x, call), x._rows, dims)
    variance = _sum(centered * centered, x._rows, dims, False) / count
    with torch.no_grad():
        unbiased = variance * (count / (count - 1))
        for running, value in zip(call.args[1:], (mean.view(-1), unbiased), strict=True):
            if running is not None:
                running.data.lerp_(value.to(running.dtype), options["momentum"])
    scale = collectives.replicate((variance + options["eps"]).rsqrt(), x._rows.group)
    out = centered * (scale if weight is None else scale * weight).view(shape)
    out = out if bias is None else out.add_(bias.view(shape))
    return x._like(out.to(x.dtype))


RULES[F.batch_norm] = _batch_norm
