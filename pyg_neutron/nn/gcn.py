"""`TPGCNConv`."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch_geometric.nn import GCNConv
from torch_geometric.typing import Adj

from ..engine.steps import Aggregate, Step, add_bias, linear
from ..engine.sums import Sum
from .base import TPLayer
from .cache import cached_operator


class TPGCNConv(TPLayer, GCNConv, replaces=GCNConv):
    r"""PyG's `GCNConv` (Kipf and Welling, 2017), with its arguments and its `state_dict`.

    .. math:: X' = \hat{D}^{-1/2} \hat{A} \hat{D}^{-1/2} X \Theta + b

    :math:`\hat{A}` is the adjacency matrix with self-loops, and :math:`\hat{D}` its degrees.

    Args:
        in_channels: The width of the input, or -1 to take it from the first call.
        out_channels: The width of the output.
        improved: Whether the added self-loops have weight 2.
        cached: Whether to keep the first graph. A graph is prepared only once either way.
        add_self_loops: By default, if `normalize`.
        normalize: Whether to divide by the degrees.
        bias: Whether to add :math:`b`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, `edge_index` of `[2, E]`, any `edge_weight` of `[E]`
        - **output:** `[N, out_channels]`

    Example:
        >>> TPGCNConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        return self._run(x, edge_index, edge_weight)

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        return "a pair of features" if isinstance(x, tuple | list) else super()._obstacle(x)

    def _lower(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> list[Step]:
        graph = self._graph(x, edge_index, edge_weight)
        matrix = partial(cached_operator, self, improved=self.improved)
        propagation = Aggregate(Sum(graph, matrix, may_drop_edges=True))
        return [linear(self.lin), propagation, *add_bias(self.bias)]
