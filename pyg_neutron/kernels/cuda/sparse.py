"""SpMM and SDDMM, by the Triton kernels or by cuSPARSE."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

from torch import Tensor

from ..cpu.jit import has_dense_rows
from ..matrix import Matrix, Product
from . import cusparse
from .compiler import prefers_triton, uses_triton
from .segments import segments_of


def readable(x: Tensor) -> Tensor:
    """Half types are read as they are."""
    return x if has_dense_rows(x) else x.contiguous()


def product(a: Matrix) -> Product:
    """Whatever waits for the device happens here, and not while exchanges are in flight."""
    if a.cusparse or not uses_triton("spmm"):
        return cusparse.product(a)
    segments_of(a)
    return partial(spmm, a, cache(partial(cusparse.product, a)))


@prefers_triton("triton_spmm")
def spmm(
    a: Matrix, fallback: Callable[[], Product], x: Tensor, out: Tensor, accumulate: bool
) -> None:
    fallback()(x, out, accumulate)


def sddmm(a: Matrix, left: Tensor, right: Tensor, out: Tensor) -> None:
    (cusparse.sddmm if a.cusparse else edge_dots)(a, left, right, out)


@prefers_triton("triton_sddmm")
def edge_dots(a: Matrix, left: Tensor, right: Tensor, out: Tensor) -> None:
    cusparse.sddmm(a, left, right, out)
