"""What the attention kernels take. Edge values are `[E, heads]`, in the order of the CSR."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Keys(NamedTuple):
    """Edge `j -> i` scores `(att * leaky_relu(source[j] + target[i], slope)).sum(-1)`.

    That is GATv2's score. GAT's is the case of one channel, with `att` all ones.
    """

    source: Tensor  # [sources, heads, channels]
    target: Tensor  # [targets, heads, channels]
    att: Tensor  # [heads, channels]
    slope: float


class Transposed(NamedTuple):
    """The CSR by sources, and for each entry its position in the CSR by targets."""

    rowptr: Tensor
    col: Tensor
    position: Tensor
