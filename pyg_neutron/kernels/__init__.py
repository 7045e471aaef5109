"""Kernels on plain tensors, without autograd. They know nothing of graphs or ranks.

Kernels trust their indices: callers check them first.
"""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from . import cpu, cuda, memory
from .counter import Key
from .matrix import Matrix, Product, sum_dtype
from .passes import Pass, Rows

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
MANY_ROWS = 1 << 14


def backend(x: Tensor) -> ModuleType:
    return cpu if x.is_cpu else cuda


def readable(x: Tensor) -> Tensor:
    """`x` in a type and a layout that its device's kernels read."""
    return backend(x).readable(x)


def result_dtype(x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What kernels on `x` write for a result of `dtype`. On a GPU, they round it themselves."""
    return sum_dtype(dtype) if backend(x) is cpu else dtype


def product(a: Matrix) -> Product:
    """Prepares an SpMM of a `readable` x into a `result_dtype`. `a` has the `sum_dtype` of x."""
    return backend(a.col).product(a)


def copy_rows(x: Tensor, out: Tensor, scale: Tensor | None = None) -> Tensor:
    """`out.copy_(x * scale[:, None])`. On short rows of wider tensors, torch is 3 times slower."""
    if (
        x.dim() == 2
        and len(x) >= MANY_ROWS
        and 0 < x.size(1) <= 64
        and x.dtype == sum_dtype(out.dtype) == out.dtype
        and all(memory.is_plain(a) and a.is_cpu and a.stride(1) == 1 for a in (x, out))
    ):
        cpu.copy_rows(x, scale, out)
        return out
    return out.copy_(x) if scale is None else torch.mul(x, scale[:, None], out=out)


def sddmm(a: Matrix, left: Tensor, right: Tensor) -> Tensor:
    """`left[i] @ right[j]` for each entry `(i, j)` of `a`, whose values play no part."""
    out = memory.empty(a.col.shape, left, sum_dtype(left.dtype)).zero_()
    backend(left).sddmm(a, readable(left), readable(right), out)
    return out


def compress(
    row: Tensor, col: Tensor, num_rows: int, shift: Tensor | None = None, order: bool = False
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Sorts entries by `row + shift[col]`, stably.

    Returns `rowptr`, the sorted `col` and, with `order`, where each entry came from.
    """
    order_dtype = torch.int32 if row.numel() < 2**31 else torch.int64
    return backend(row).compress(row, col, num_rows, shift, order_dtype if order else None)


def expand(rowptr: Tensor, count: int) -> Tensor:
    """The row of each of the `count` entries, as int32."""
    return backend(rowptr).expand(rowptr, count)


def maximum(a: Matrix, x: Tensor) -> Tensor:
    """The largest of the `readable` rows that each row's entries name, or 0 if there are none."""
    out = memory.empty((a.num_rows, x.size(1)), x, result_dtype(x, x.dtype))
    backend(x).maximum(a, x, out)
    return out


def sum_ties(a: Matrix, own: Tensor, other: Tensor, weight: Tensor | None = None) -> Tensor:
    """For each row `i`, the sum of `weight[j] * (own[i] == other[j])` over its entries `j`."""
    out = memory.empty(own.shape, own, sum_dtype(own.dtype))
    backend(own).sum_ties(a, own, other, weight, out)
    return out


def can_fuse(x: Tensor) -> bool:
    return backend(x) is cpu or cuda.uses_triton("run_pass")


def run_pass(steps: Pass, edges: Rows, tensors: dict[str, Tensor], real: torch.dtype) -> bool:
    """Adds what a fused kernel writes to `tensors`. False if the device cannot compile it."""
    for name in steps.reads:
        x = tensors[name] if tensors[name].dim() else tensors[name][None]
        x = x if x.dtype in (*FLOATS, torch.int64) else x.int()
        tensors[name] = readable(x.contiguous().view(len(x), x.shape[1:].numel()))
    return backend(edges.col).run_pass(steps, edges, tensors, real)


def attention(x: Tensor) -> ModuleType:
    """The kernels for `x`'s device that run attention in phases, with a weight for each edge.

    They work on the rows of their matrix, which may be a range. Inputs on nodes have all rows, and
    results only those of the range.
    """
    return import_module(".attention", backend(x).__name__)


def dropout(x: Tensor, p: float, key: Key, start: int) -> Tensor:
    """Dropout of the elements that stand at positions `start`, `start + 1`, ... of a tensor."""
    out = memory.empty(x.shape, x, result_dtype(x, x.dtype))
    backend(x).dropout(key, start, p, readable(x.contiguous()), out)
    return out if out.dtype == x.dtype else out.to(x.dtype)


def random_bits(like: Tensor, key: Key, start: int) -> Tensor:
    """An int32 for each element of `like`, whose positions begin at `start`."""
    out = memory.empty(like.shape, like, torch.int32)
    backend(like).random_bits(key, start, out.view(-1))
    return out
