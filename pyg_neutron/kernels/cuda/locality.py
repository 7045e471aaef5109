"""Finds groups of rows that have neighbours in common.

Random vectors are smoothed over the graph, which makes those of a community alike, and are then
clustered by k-means. The groups repeat from run to run: the generator is our own, and no sum uses
atomics.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..matrix import Matrix
from .csr import compress
from .sparse import product

GROUP = 4096  # Rows in a group, on average.
WIDTH = 32
ROUNDS = 3
BLOCK = 1 << 25  # Elements of a block of rows by centres.


def row_groups(hops: Sequence[Matrix], num_cols: int) -> Tensor:
    """A group for each row of the last matrix. The first has `num_cols` columns."""
    device = hops[0].col.device
    source = torch.Generator(device).manual_seed(0)
    x = torch.randn(num_cols, WIDTH, generator=source, device=device, dtype=torch.float32)
    with torch.autocast(device.type, enabled=False):
        for a in hops:
            x = _sums(a, x)
            x.div_(a.rowptr.diff().clamp_(min=1)[:, None])
            F.normalize(x.sub_(x.mean(0)), dim=1, out=x)
        count = max(1, len(x) // GROUP)
        centres = x[torch.randperm(len(x), generator=source, device=device)[:count]]
        groups = _nearest(x, centres)
        for _ in range(ROUNDS - 1):
            members = torch.arange(len(x), dtype=torch.int32, device=device)
            rowptr, col, _ = compress(groups, members, count, None, None)
            groups = _nearest(x, F.normalize(_sums(Matrix(rowptr, col), x), dim=1))
    return groups


def _sums(a: Matrix, x: Tensor) -> Tensor:
    out = x.new_empty(a.num_rows, x.size(1))
    product(a)(x, out, False)
    return out


def _nearest(x: Tensor, centres: Tensor) -> Tensor:
    blocks = x.split(max(1, BLOCK // len(centres)))
    return torch.cat([(block @ centres.t()).argmax(1).int() for block in blocks])
