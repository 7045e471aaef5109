"""Layers on GCN's normalised operator: SGConv, APPNP, GCN2Conv and LGConv."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import APPNP, GCN2Conv, LGConv, SGConv
from torch_geometric.typing import Adj

from ..graph import Operator
from ..graph.normalization import sum_operator
from ..kernels import dense
from ..storage.linear import linear
from ..tensor import NodeTensor, group_of
from ..tensor.rules.local import row_wise
from ..tensor.rules.random import dropout_from, shared_key
from .base import TPLayer, can_reorder, transform, with_late_bias
from .gcn import normalized


class TPSGConv(TPLayer, SGConv, replaces=SGConv):
    r"""PyG's `SGConv` (Wu et al., 2019): :math:`\hat{A}^K X \Theta`.

    All `K` hops run on each rank's columns, between two changes of layout.
    """

    _cached_x: Tensor | None

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        if isinstance(self._cached_x, NodeTensor) and not isinstance(x, NodeTensor):
            self._cached_x = None  # A call on plain tensors must not communicate.
        if self._cached_x is not None:
            return transform(self.lin, self._cached_x.detach())
        if reason := self._obstacle(x):
            return self._with_pyg(reason, x, edge_index, edge_weight)
        inputs = self._inputs(x, x)
        edges = inputs.edges(edge_index, edge_weight, self.flow)
        hops = [inputs.normalized(edges, False, self.add_self_loops)] * self.K
        narrows = self.K > 0 and not self.cached and self.out_channels < x.size(1)
        if narrows and can_reorder(self.lin, x, edges.dtype, autocasts=[torch.bfloat16]):
            out = self.propagator._multiply(hops, dense.linear(x, self.lin.weight))
            return with_late_bias(out, self.lin)
        x = self.propagator._multiply(hops, x)
        self._cached_x = x.detach() if self.cached and self.K > 0 else None
        return transform(self.lin, x)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out cached rows, so that one rank can save the model on its own."""
        state = super().__getstate__()
        return {**state, "_cached_x": None} if isinstance(self._cached_x, NodeTensor) else state


class TPAPPNP(TPLayer, APPNP, replaces=APPNP):
    r"""PyG's `APPNP` (Gasteiger et al., 2019).

    .. math:: Z_k = (1 - \alpha) \hat{A} Z_{k-1} + \alpha X

    All `K` hops run on each rank's columns, between two changes of layout.
    """

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        if reason := self._obstacle(x):
            return self._with_pyg(reason, x, edge_index, edge_weight)
        operator = normalized(self, x, edge_index, edge_weight)
        dropping = self.dropout > 0 and self.training
        hops = list(self._thinned(operator, x)) if dropping else [operator] * self.K
        return self.propagator._multiply(hops, x, self.alpha)

    def _thinned(self, operator: Operator, x: Tensor) -> Iterator[Operator]:
        """As in PyG, each hop drops edges from what the hop before it left."""
        if self.dropout > 1:
            raise ValueError(
                f"dropout probability has to be between 0 and 1, but got {self.dropout}"
            )
        operator = operator.explicit()
        for _ in range(self.K):
            key, values, loops = shared_key(group_of(x)), operator.values, operator.diagonal
            assert values is not None
            operator = operator.changed(
                values=dropout_from(values, self.dropout, key, 0),
                diagonal=None
                if loops is None
                else dropout_from(loops, self.dropout, key, len(values)),
            )
            yield operator


class TPGCN2Conv(TPLayer, GCN2Conv, replaces=GCN2Conv):
    r"""PyG's `GCN2Conv` (Chen et al., 2020).

    .. math:: X' = ((1 - \alpha) \hat{A} X + \alpha X_0) ((1 - \beta) I + \beta \Theta)
    """

    def forward(
        self, x: Tensor, x_0: Tensor, edge_index: Adj, edge_weight: Tensor | None = None
    ) -> Tensor:
        if reason := self._obstacle(x):
            return self._with_pyg(reason, x, x_0, edge_index, edge_weight)
        out = self.propagator._multiply([normalized(self, x, edge_index, edge_weight)], x)
        x_0 = x_0 if x_0.size(0) == x.size(0) else x_0[: x.size(0)]
        if self.weight2 is None:
            return self._mapped(
                torch.add(out.mul_(1 - self.alpha), x_0, alpha=self.alpha), self.weight1, 1
            )
        return self._mapped(out, self.weight1, 1 - self.alpha) + self._mapped(
            x_0, self.weight2, self.alpha
        )

    def _mapped(self, x: Tensor, weight: Tensor, factor: float) -> Tensor:
        return row_wise(_partly_linear, [x], weight, self.beta, factor)


def _partly_linear(x: Tensor, weight: Tensor, share: float, factor: float) -> Tensor:
    identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    return linear(x, factor * identity.lerp(weight.t(), share))


class TPLGConv(TPLayer, LGConv, replaces=LGConv):
    r"""PyG's `LGConv` (He et al., 2020): :math:`D^{-1/2} A D^{-1/2} X`, on each rank's columns."""

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        if reason := self._obstacle(x):
            return self._with_pyg(reason, x, edge_index, edge_weight)
        inputs = self._inputs(x, x)
        edges = inputs.edges(edge_index, edge_weight, self.flow)
        operator = (
            inputs.normalized(edges, False, False)
            if self.normalize
            else sum_operator(edges, x.dtype)
        )
        return self.propagator._multiply([operator], x)
