"""The maximum over each node's neighbours, and its gradient, over blocks of edges."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..matrix import Matrix
from .compiler import prefers_triton
from .csr import expand
from .segments import segments_of

BLOCK = 1 << 24  # Elements of a block of edges by channels.


def _blocks(a: Matrix, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    step, col = max(1, BLOCK // max(1, width)), a.col[segments_of(a).entries]
    return zip(expand(a.rowptr, len(col)).split(step), col.split(step), strict=True)


@prefers_triton("triton_spmm")
def maximum(a: Matrix, x: Tensor, out: Tensor) -> None:
    out.fill_(-torch.inf)
    for i, j in _blocks(a, x.size(1)):
        out.scatter_reduce_(0, i.long()[:, None].expand(-1, x.size(1)), x[j].to(out.dtype), "amax")
    out.masked_fill_((a.rowptr.diff() == 0)[:, None], 0.0)


@prefers_triton("triton_spmm")
def sum_ties(a: Matrix, own: Tensor, other: Tensor, weight: Tensor | None, out: Tensor) -> None:
    out.zero_()
    for i, j in _blocks(a, own.size(1)):
        ties = own[i] == other[j]
        out.index_add_(
            0, i.long(), ties.to(out.dtype) if weight is None else weight[j].where(ties, 0.0)
        )
