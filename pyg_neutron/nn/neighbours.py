"""Layers that aggregate neighbours without normalising: SAGE, GraphConv and GIN."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GINConv, GraphConv, SAGEConv
from torch_geometric.typing import Adj, Size, SparseTensor

from ..engine.inputs import LayerGraph
from ..engine.modules import treats_rows_alone
from ..engine.propagator import reduction_for
from ..engine.steps import Aggregate, CallModule, RowMap, Step, add, linear
from ..graph.forms import is_matrix
from ..kernels import dense
from .base import TPLayer, as_pair


class _Neighbours(TPLayer):
    _reductions = ("sum", "mean", "max", "min")

    def _weight_obstacle(self, graph: Adj, edge_weight: Tensor | None = None) -> str | None:
        if self._reduce in ("max", "min") and (is_matrix(graph) or edge_weight is not None):
            return f"aggr={self.aggr!r} over weighted edges or a sparse matrix"
        return None

    def _unweighted(self, x: Any, edge_index: Adj, size: Size) -> LayerGraph:
        """PyG drops a `SparseTensor`'s values here, but not those of torch's matrices."""
        graph = self._graph(x, edge_index, None, size)
        graph.ignores_values = isinstance(edge_index, SparseTensor)
        return graph

    def _aggregate(self, graph: LayerGraph, input: str = "x") -> Aggregate:
        return Aggregate(reduction_for(self._reduce, graph), (input,), "out")


class TPSAGEConv(_Neighbours, SAGEConv, replaces=SAGEConv):
    r"""PyG's `SAGEConv` (Hamilton et al., 2017), with its arguments and its `state_dict`.

    .. math:: x'_i = W_r x_i + W_l \, \mathrm{aggr}_{j \in N(i)} x_j + b

    Args:
        in_channels: The width of the input, or a pair for sources and targets. With -1, it is
            taken from the first call.
        out_channels: The width of the output.
        aggr: `"mean"`, `"sum"`, `"max"` and `"min"` are divided among the ranks.
        normalize: Whether each row of the output gets length 1.
        root_weight: Whether to add :math:`W_r x_i`.
        project: Whether the sources first pass through a linear map and a ReLU.
        bias: Whether to add :math:`b`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, or a pair for a bipartite graph, and `edge_index`
          of `[2, E]`
        - **output:** `[targets, out_channels]`

    Example:
        >>> TPSAGEConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def forward(self, x: Any, edge_index: Adj, size: Size = None) -> Tensor:
        return self._run(x, edge_index, size)

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        x = as_pair(x) if self.project else x  # PyG's projection makes a pair of the features.
        return self._weight_obstacle(arguments[0]) or super()._obstacle(x)

    def _lower(self, x: Any, edge_index: Adj, size: Size = None) -> list[Step]:
        graph, steps = self._unweighted(x, edge_index, size), list[Step]()
        if self.project:
            steps += [linear(self.lin, "x", "out"), RowMap(dense.relu, ("out",), "out")]
        steps += [self._aggregate(graph, "out" if self.project else "x")]
        steps += [linear(self.lin_l, "out", "out")]
        if self.root_weight and graph.target:
            steps += [linear(self.lin_r, graph.target, "root"), add("out", "root")]
        if self.normalize:
            steps += [RowMap(partial(F.normalize, p=2.0, dim=-1), ("out",), "out")]
        return steps


class TPGraphConv(_Neighbours, GraphConv, replaces=GraphConv):
    r"""PyG's `GraphConv` (Morris et al., 2019), with its arguments and its `state_dict`.

    .. math:: x'_i = W_1 x_i + W_2 \, \mathrm{aggr}_{j \in N(i)} e_{ji} x_j + b

    Args:
        in_channels: The width of the input, or a pair for sources and targets. With -1, it is
            taken from the first call.
        out_channels: The width of the output.
        aggr: `"add"` and `"mean"` are divided among the ranks, and so are `"max"` and `"min"`
            without edge weights :math:`e_{ji}`.
        bias: Whether to add :math:`b`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, or a pair for a bipartite graph, `edge_index` of
          `[2, E]`, any `edge_weight` of `[E]`
        - **output:** `[targets, out_channels]`

    Example:
        >>> TPGraphConv(8, 4)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def forward(
        self, x: Any, edge_index: Adj, edge_weight: Tensor | None = None, size: Size = None
    ) -> Tensor:
        return self._run(x, edge_index, edge_weight, size)

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        return self._weight_obstacle(*arguments[:2]) or super()._obstacle(x)

    def _lower(
        self, x: Any, edge_index: Adj, edge_weight: Tensor | None = None, size: Size = None
    ) -> list[Step]:
        graph = self._graph(x, edge_index, edge_weight, size)
        steps: list[Step] = [self._aggregate(graph), linear(self.lin_rel, "out", "out")]
        if graph.target:
            steps += [linear(self.lin_root, graph.target, "root"), add("out", "root")]
        return steps


class TPGINConv(_Neighbours, GINConv, replaces=GINConv):
    r"""PyG's `GINConv` (Xu et al., 2019), with its arguments and its `state_dict`.

    .. math:: x'_i = h((1 + \epsilon) x_i + \sum_{j \in N(i)} x_j)

    Args:
        nn: The module :math:`h`, from `[N, in_channels]` to `[N, out_channels]`.
        eps: The first value of :math:`\epsilon`.
        train_eps: Whether that is learned.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, or a pair for a bipartite graph, and `edge_index`
          of `[2, E]`
        - **output:** `[targets, out_channels]`

    Example:
        >>> conv = TPGINConv(torch.nn.Linear(8, 4))
        >>> conv(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 4])
    """

    def forward(self, x: Any, edge_index: Adj, size: Size = None) -> Tensor:
        return self._run(x, edge_index, size)

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        return self._weight_obstacle(arguments[0]) or super()._obstacle(x)

    def _prunes(self, x: Tensor, *arguments: Any) -> bool:
        is_known = isinstance(self.nn, torch.nn.Module) and treats_rows_alone(self.nn)
        return is_known and super()._prunes(x, *arguments)

    def _lower(self, x: Any, edge_index: Adj, size: Size = None) -> list[Step]:
        graph = self._unweighted(x, edge_index, size)
        steps: list[Step] = [self._aggregate(graph)]
        if graph.target:
            steps += [RowMap(_with_own, ("out", graph.target), "out", (self.eps,))]
        return [*steps, CallModule(self.nn, ("out",))]


def _with_own(out: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    return torch.addcmul(out, 1 + eps, x)
