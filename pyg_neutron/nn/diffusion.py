"""Layers on GCN's normalised operator: SGConv, APPNP, GCN2Conv and LGConv.

In the formulas, :math:`\\hat{A}` is that operator: see `TPGCNConv`.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import APPNP, GCN2Conv, LGConv, SGConv
from torch_geometric.typing import Adj

from ..engine.steps import Aggregate, RowMap, Step, add, linear
from ..engine.sums import Sum, normalized, summed
from ..storage.linear import linear as linear_rows
from ..tensor import NodeTensor
from .base import TPLayer
from .cache import cached_operator


class TPSGConv(TPLayer, SGConv, replaces=SGConv):
    r"""PyG's `SGConv` (Wu et al., 2019), with its arguments and its `state_dict`.

    .. math:: X' = \hat{A}^K X \Theta + b

    :math:`\hat{A}` is GCN's normalised adjacency matrix. Under `tensor`, all hops run between two
    exchanges.

    Args:
        in_channels: The width of the input, or -1 to take it from the first call.
        out_channels: The width of the output.
        K: The number of hops.
        cached: Whether to keep the first :math:`\hat{A}^K X`, whatever later calls bring.
        add_self_loops: Whether :math:`\hat{A}` has self-loops.
        bias: Whether to add :math:`b`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, `edge_index` of `[2, E]`, any `edge_weight` of `[E]`
        - **output:** `[N, out_channels]`

    Example:
        >>> TPSGConv(8, 4, K=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    _cached_x: Tensor | None

    @property
    def _hops(self) -> int:
        return self.K

    @property
    def _joins_chains(self) -> bool:  # type: ignore[override]
        return not self.cached

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        if isinstance(self._cached_x, NodeTensor) and not isinstance(x, NodeTensor):
            self._cached_x = None  # A call on plain tensors must not communicate.
        if self._cached_x is not None:
            return self._execute([linear(self.lin)], self._cached_x.detach())
        if not (self.cached and self.K) or self._obstacle(x):
            return self._run(x, edge_index, edge_weight)
        x = self._execute(self._lower(x, edge_index, edge_weight)[:1], x)
        self._cached_x = x.detach()
        return self._execute([linear(self.lin)], x)

    def _lower(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> list[Step]:
        matrix = partial(normalized, add_self_loops=self.add_self_loops)
        hops = Aggregate(Sum(self._graph(x, edge_index, edge_weight), matrix), hops=self.K)
        return [hops, linear(self.lin)]

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out cached rows, so that one rank can save the model on its own."""
        state = super().__getstate__()
        return {**state, "_cached_x": None} if isinstance(self._cached_x, NodeTensor) else state


class TPAPPNP(TPLayer, APPNP, replaces=APPNP):
    r"""PyG's `APPNP` (Gasteiger et al., 2019), with its arguments.

    .. math:: Z_k = (1 - \alpha) \hat{A} Z_{k-1} + \alpha X, \quad Z_0 = X, \quad X' = Z_K

    :math:`\hat{A}` is GCN's normalised adjacency matrix. Under `tensor`, all hops run between two
    exchanges.

    Args:
        K: The number of hops.
        alpha: The share of the input in each hop.
        dropout: The share of the edges that each hop drops in training.
        cached: Whether to keep the first graph. A graph is prepared only once either way.
        add_self_loops: Whether :math:`\hat{A}` has self-loops.
        normalize: Whether to divide by the degrees.

    Shapes:
        - **input:** `x` of `[N, F]`, `edge_index` of `[2, E]`, any `edge_weight` of `[E]`
        - **output:** `[N, F]`

    Example:
        >>> TPAPPNP(10, 0.1)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 8])
    """

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        return self._run(x, edge_index, edge_weight)

    @property
    def _hops(self) -> int:
        return self.K

    def _prunes(self, x: Tensor, *arguments: Any) -> bool:
        return not (self.training and self.dropout > 0) and super()._prunes(x, *arguments)

    def _lower(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> list[Step]:
        graph, dropout = self._graph(x, edge_index, edge_weight), max(0, self.dropout)
        reduction = Sum(graph, partial(cached_operator, self), dropout * self.training)
        return [Aggregate(reduction, hops=self.K, teleport=self.alpha)]


class TPGCN2Conv(TPLayer, GCN2Conv, replaces=GCN2Conv):
    r"""PyG's `GCN2Conv` (Chen et al., 2020), with its arguments and its `state_dict`.

    .. math:: X' = ((1 - \alpha) \hat{A} X + \alpha X_0) ((1 - \beta) I + \beta \Theta)

    :math:`\hat{A}` is GCN's normalised adjacency matrix, and :math:`X_0` the model's first
    representation.

    Args:
        channels: The width of the input and of the output.
        alpha: The share of :math:`X_0`.
        theta: With `layer`, it gives :math:`\beta = \log(\theta / \ell + 1)`. Otherwise that is 1.
        layer: The layer's number :math:`\ell`.
        shared_weights: With `False`, :math:`X_0` has a :math:`\Theta` of its own.
        cached: Whether to keep the first graph. A graph is prepared only once either way.
        add_self_loops: Whether :math:`\hat{A}` has self-loops.
        normalize: Whether to divide by the degrees.

    Shapes:
        - **input:** `x` and `x_0` of `[N, channels]`, `edge_index` of `[2, E]`, any `edge_weight`
          of `[E]`
        - **output:** `[N, channels]`

    Example:
        >>> x = torch.randn(3, 8)
        >>> TPGCN2Conv(8, 0.1)(x, x, torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 8])
    """

    _joins_chains = False

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Adj, edge_weight: Tensor | None = None
    ) -> Tensor:
        if reason := self._obstacle(x):
            return self._with_pyg(reason, x, x_0, edge_index, edge_weight)
        x_0 = x_0 if x_0.size(0) == x.size(0) else x_0[: x.size(0)]
        return self._execute(self._lower(x, edge_index, edge_weight), x, x_0=x_0)

    def _lower(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> list[Step]:
        graph = self._graph(x, edge_index, edge_weight)
        propagation = Aggregate(Sum(graph, partial(cached_operator, self)))

        def mapped(name: str, weight: Tensor, factor: float) -> RowMap:
            run = partial(_partly_linear, share=self.beta, factor=factor)
            return RowMap(run, (name,), name, (weight,))

        if self.weight2 is None:
            mixed = RowMap(partial(_mixed, alpha=self.alpha), ("x", "x_0"), saves=False)
            return [propagation, mixed, mapped("x", self.weight1, 1)]
        maps = [mapped("x", self.weight1, 1 - self.alpha), mapped("x_0", self.weight2, self.alpha)]
        return [propagation, *maps, add("x", "x_0")]


def _mixed(x: Tensor, x_0: Tensor, alpha: float) -> Tensor:
    return x.lerp(x_0, alpha) if x.dtype == x_0.dtype else (1 - alpha) * x + alpha * x_0


def _partly_linear(x: Tensor, weight: Tensor, share: float, factor: float) -> Tensor:
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    return linear_rows(x, factor * identity.lerp(weight.t(), share))


class TPLGConv(TPLayer, LGConv, replaces=LGConv):
    r"""PyG's `LGConv` (He et al., 2020), with its arguments.

    .. math:: X' = D^{-1/2} A D^{-1/2} X

    :math:`A` is the adjacency matrix without added self-loops, and :math:`D` its degrees.

    Args:
        normalize: Whether to divide by the degrees.

    Shapes:
        - **input:** `x` of `[N, F]`, `edge_index` of `[2, E]`, any `edge_weight` of `[E]`
        - **output:** `[N, F]`

    Example:
        >>> TPLGConv()(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 8])
    """

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        return self._run(x, edge_index, edge_weight)

    def _lower(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> list[Step]:
        matrix = partial(normalized, add_self_loops=False) if self.normalize else summed
        return [Aggregate(Sum(self._graph(x, edge_index, edge_weight), matrix))]
