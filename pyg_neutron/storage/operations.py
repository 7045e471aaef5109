"""The operations that pass a `Streamed` through memory in blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels import dense
from ..kernels.matrix import sum_dtype
from .arrays import FileArray
from .streamed import BY_BLOCKS, Streamed, aten, blocks_of, put, spill, streams


def _convert(x: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor | None:
    if not streams(x):
        return None
    device = x.device if device is None else torch.empty(0, device=device).device
    if dtype in (None, x.dtype):
        return Streamed(replace(x.source, device=device))
    return x.mapped(lambda block, _: block.to(dtype), dtype=dtype, device=device)


def _view(x: Any, shape: Sequence[int]) -> Tensor | None:
    same = streams(x) and torch.empty(x.shape, device="meta").view(shape).shape == x.shape
    with torch.inference_mode(x.is_inference()):
        return Streamed(x.source) if same else None


def _mm(a: Any, b: Any, bias: Tensor | None = None) -> Tensor | None:
    if a.size(1) != b.size(0) or a.dtype != b.dtype or a.device != b.device:
        return None  # torch words the error.
    if streams(a) and type(b) is not Streamed:
        out = a.source.allocate((len(a), b.size(1)), f"{b.size(1)} activations for each node")
        for start, block in a.source.blocks():
            dense.product(block, b.t(), bias, out[start : start + len(block)])
        return out
    if streams(b) and type(a) is not Streamed and bias is None:
        total = a.new_zeros((len(a), b.size(1)), dtype=sum_dtype(a.dtype))
        for start, block in b.source.blocks():
            total += dense.gram(a[:, start : start + len(block)].t(), block)
        return total.to(a.dtype)
    if type(a) is Streamed and a.flipped and type(b) is not Streamed and bias is None:
        flipped = _mm(b.t(), Streamed(a.source))
        return None if flipped is None else flipped.t().contiguous()
    return None


def _addmm(bias: Tensor, a: Any, b: Any, **scales: Any) -> Tensor | None:
    return None if scales or bias.dim() != 1 else _mm(a, b, bias)


def _index_select(x: Any, dim: int, index: Tensor, out: Any = None) -> Tensor | None:
    if not streams(x) or dim != 0 or index.dim() != 1 or type(index) is not Tensor:
        return None
    wanted, places = index.to(x.device, torch.int64).sort()
    if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < len(x):
        bad = int(wanted[0] if wanted[0] < 0 else wanted[-1])
        raise IndexError(f"index {bad} is out of bounds for {len(x)} rows")
    shape = (len(index), *x.shape[1:])
    if out is None:
        out = x.source.allocate(shape, f"{len(index)} rows of a streamed tensor")
    elif type(out) is not Tensor or (out.shape, out.dtype) != (shape, x.dtype):
        return None
    for start, block in x.source.blocks() if len(wanted) else ():
        found = slice(*torch.searchsorted(wanted, wanted.new_tensor([start, start + len(block)])))
        out.index_copy_(0, places[found], block.index_select(0, wanted[found] - start))
    return out


def _index(x: Any, indices: Sequence[Any]) -> Tensor | None:
    index = indices[0]
    if len(indices) != 1 or index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    return _index_select(x, 0, index.where(index >= 0, index + len(x)))


def _add(a: Any, b: Any, **alpha: Any) -> Tensor | None:
    """Autograd adds the gradients of an activation that was used twice."""
    if alpha or not (streams(a) and streams(b)) or isinstance(a.source.array, FileArray):
        return None
    if (a.shape, a.dtype) != (b.shape, b.dtype) or a.dim() != 2:
        return None
    out = spill(a.shape, a.dtype, a.device, a.source.budget)
    step = a.source.budget.rows(a.size(1) * a.itemsize, 6, a.device)
    for (start, left), (_, right) in zip(blocks_of(a, step), blocks_of(b, step), strict=True):
        put(out, start, left + right)
    return out


def _sum(x: Any, dims: Any = None, keepdim: bool = False, **dtype: Any) -> Tensor | None:
    if not streams(x) or x.itemsize < 4 or (dims and not {0, -x.dim()} & set(dims)):
        return None
    total = None
    for _, block in x.source.blocks():
        part = block.sum(dims, keepdim, **dtype)
        total = part if total is None else total + part
    return total


BY_BLOCKS |= {
    aten.sum.default: _sum,
    aten.sum.dim_IntList: _sum,
    aten._to_copy.default: _convert,
    aten.clone.default: _convert,
    aten.view.default: _view,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.index_select.default: _index_select,
    aten.index_select.out: _index_select,
    aten.index.Tensor: _index,
    aten.add.Tensor: _add,
}
