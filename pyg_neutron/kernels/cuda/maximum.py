"""The maximum over each node's neighbours, and its gradient, over blocks of edges."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .sparse import expand

BLOCK = 1 << 24  # Elements of a block of edges by channels.


def _blocks(rowptr: Tensor, col: Tensor, width: int) -> Iterator[tuple[Tensor, Tensor]]:
    step = max(1, BLOCK // max(1, width))
    return zip(expand(rowptr, col.numel()).split(step), col.split(step), strict=True)


def maximum(rowptr: Tensor, col: Tensor, x: Tensor, out: Tensor) -> None:
    out.fill_(-torch.inf)
    for i, j in _blocks(rowptr, col, x.size(1)):
        out.scatter_reduce_(0, i.long()[:, None].expand(-1, x.size(1)), x[j], "amax")
    out.masked_fill_((rowptr.diff() == 0)[:, None], 0.0)


def sum_ties(
    rowptr: Tensor, col: Tensor, own: Tensor, other: Tensor, weight: Tensor | None, out: Tensor
) -> None:
    out.zero_()
    for i, j in _blocks(rowptr, col, own.size(1)):
        ties = own[i] == other[j]
        out.index_add_(
            0, i.long(), ties.to(out.dtype) if weight is None else weight[j].where(ties, 0.0)
        )
