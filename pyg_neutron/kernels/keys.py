"""What the attention kernels take. Edge values are `[E, heads]`, in the order of the CSR."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .counter import Key
from .matrix import Matrix


class Keys(NamedTuple):
    """The inputs of attention's scores.

    Edge `e`, `j -> i`, scores `(att * leaky_relu(z, slope)).sum(-1)`, where `z` is
    `source[j] + target[i] + weight @ features[e]`. That is GATv2's score. GAT's is the case of one
    channel, with `att` all ones.
    """

    source: Tensor  # [sources, heads, channels]
    target: Tensor  # [targets, heads, channels]
    att: Tensor  # [heads, channels]
    slope: float
    features: Tensor | None = None  # [E, edge_dim]
    weight: Tensor | None = None  # [heads, channels, edge_dim]

    def tensors(self) -> list[Tensor]:
        return [x for x in self if isinstance(x, Tensor)]

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> Keys:
        return Keys._make(convert(x) if isinstance(x, Tensor) else x for x in self)


class KeyGradients(NamedTuple):
    """The gradients of the tensors in `Keys`."""

    source: Tensor
    target: Tensor
    att: Tensor
    features: Tensor | None
    weight: Tensor | None


class Neighbours(NamedTuple):
    """The edges by target or by source."""

    matrix: Matrix  # Without weights.
    position: Tensor | None = None  # By source, each entry's position in the CSR by target.
    adds_loops: bool = False  # Whether each row has a self-loop that the CSR does not hold.

    def rows(self, start: int, stop: int) -> Neighbours:
        return self._replace(matrix=self.matrix.rows(start, stop))


class EdgeDropout(NamedTuple):
    """The weight of edge `e` in head `h` has the position `start + h * head_step + e`.

    Positions run through each head in turn, so any division of the heads or edges has one mask.
    """

    p: float
    key: Key
    start: int
    head_step: int
    positions: Tensor | None = None  # In place of `e`, if the edges are no range of a larger graph.
