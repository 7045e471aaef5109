"""Layers that aggregate neighbours without normalising: SAGE, GraphConv and GIN."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import GINConv, GraphConv, SAGEConv
from torch_geometric.typing import Adj, Size

from ..engine import Inputs
from ..graph import Edges
from ..graph.forms import is_matrix
from ..graph.normalization import mean_operator, sum_operator
from ..kernels import dense
from ..tensor import NodeTensor, group_of
from ..tensor.rules.local import row_wise
from .base import (
    TPLayer,
    add_bias,
    as_pair,
    can_reorder,
    is_simple_linear,
    transform,
    with_late_bias,
)
from .constant import goes_first, is_constant, propagated


class _Neighbours(TPLayer):
    _reductions = ("sum", "mean", "max", "min")

    def _neighbour_obstacle(self, x: Any, graph: Any, edge_weight: Any = None) -> str | None:
        if self._reduce in ("max", "min") and (is_matrix(graph) or edge_weight is not None):
            return f"aggr={self.aggr!r} over weighted edges or a sparse matrix"
        return self._obstacle(x)

    def _unweighted(self, inputs: Inputs, edge_index: Adj, size: Size) -> Edges:
        """PyG drops a `SparseTensor`'s values here, but not those of torch's matrices."""
        edges = inputs.edges(edge_index, None, self.flow, size)
        return edges._replace(weight=None) if edges.form == "SparseTensor" else edges

    def _aggregate(self, inputs: Inputs, edges: Edges, x: Tensor) -> Tensor:
        (x,) = inputs.divided(x)
        return self.propagator._reduce(edges, x, self._reduce, inputs.x_dst)

    def _kept(self, inputs: Inputs, edges: Edges, x: Tensor) -> Tensor:
        """The aggregate of an `x` that `is_constant`. Do not write to it."""
        learns = edges.weight is not None and edges.weight.requires_grad
        if learns or group_of(x) is not inputs.group:
            return self._aggregate(inputs, edges, x)
        operator = (mean_operator if self._reduce == "mean" else sum_operator)(edges, x.dtype)
        run = partial(self.propagator._reduce, edges, reduce=self._reduce, like=inputs.x_dst)
        targets = inputs.x_dst._rows if isinstance(inputs.x_dst, NodeTensor) else None
        return propagated(self, x, operator, run, (self._reduce, targets))

    def _mapped(self, lin: Any, inputs: Inputs, edges: Edges, x: Tensor) -> Tensor:
        """`lin` of the aggregate, propagating on its narrower side unless `x` is constant."""
        linear = self._reduce in ("sum", "mean")
        movable = linear and can_reorder(lin, x, edges.dtype, autocasts=[torch.bfloat16])
        narrows = movable and lin.weight.size(0) < x.size(1)
        if narrows and not goes_first(self, x, edges.topology, lin):
            out = self._aggregate(inputs, edges, dense.linear(x, lin.weight))
            return with_late_bias(out, lin)
        # Backward holds the input of a `lin` that learns, so keeping it costs nothing at the peak.
        keeps = is_simple_linear(lin) and lin.weight.requires_grad
        aggregate = (
            self._kept if keeps and is_constant(self, x, edges.topology) else self._aggregate
        )
        return transform(lin, aggregate(inputs, edges, x))


class TPSAGEConv(_Neighbours, SAGEConv, replaces=SAGEConv):
    r"""PyG's `SAGEConv` (Hamilton et al., 2017): :math:`W_r x_i + W_l \, \mathrm{aggr}_j x_j`.

    Mean, sum, max and min run across ranks, by columns.
    """

    def forward(self, x: Any, edge_index: Adj, size: Size = None) -> Tensor:
        # PyG's projection makes a pair of the features.
        if reason := self._neighbour_obstacle(as_pair(x) if self.project else x, edge_index):
            return self._with_pyg(reason, x, edge_index, size)
        inputs = self._inputs(*as_pair(x))
        edges = self._unweighted(inputs, edge_index, size)
        source = transform(self.lin, inputs.x).relu() if self.project else inputs.x
        out = self._mapped(self.lin_l, inputs, edges, source)
        if self.root_weight and inputs.x_dst is not None:
            out = _plus(out, self.lin_l, transform(self.lin_r, inputs.x_dst))
        return F.normalize(out, p=2.0, dim=-1) if self.normalize else out


class TPGraphConv(_Neighbours, GraphConv, replaces=GraphConv):
    r"""PyG's `GraphConv` (Morris et al., 2019): :math:`W_1 x_i + W_2 \sum_j e_{ji} x_j`.

    Sum and mean run across ranks, by columns, and so do max and min without edge weights.
    """

    def forward(
        self, x: Any, edge_index: Adj, edge_weight: Tensor | None = None, size: Size = None
    ) -> Tensor:
        if reason := self._neighbour_obstacle(x, edge_index, edge_weight):
            return self._with_pyg(reason, x, edge_index, edge_weight, size)
        inputs = self._inputs(*as_pair(x))
        edges = inputs.edges(edge_index, edge_weight, self.flow, size)
        out = self._mapped(self.lin_rel, inputs, edges, inputs.x)
        if inputs.x_dst is None:
            return out
        return _plus(out, self.lin_rel, transform(self.lin_root, inputs.x_dst))


class TPGINConv(_Neighbours, GINConv, replaces=GINConv):
    r"""PyG's `GINConv` (Xu et al., 2019): :math:`h((1 + \epsilon) x_i + \sum_j x_j)`.

    The sum runs on each rank's columns, and `h` on its rows.
    """

    def forward(self, x: Any, edge_index: Adj, size: Size = None) -> Tensor:
        if reason := self._neighbour_obstacle(x, edge_index):
            return self._with_pyg(reason, x, edge_index, size)
        inputs = self._inputs(*as_pair(x))
        edges = self._unweighted(inputs, edge_index, size)
        if inputs.x_dst is None:
            return self.nn(self._aggregate(inputs, edges, inputs.x))
        aggregate = self._kept if is_constant(self, inputs.x, edges.topology) else self._aggregate
        out = aggregate(inputs, edges, inputs.x)
        return self.nn(row_wise(_with_own, [out, inputs.x_dst], self.eps))


def _with_own(out: Tensor, x: Tensor, eps: Tensor) -> Tensor:
    return torch.addcmul(out, 1 + eps, x)


def _plus(out: Tensor, lin: Any, root: Tensor) -> Tensor:
    """`out + root`, in place unless a hook on `lin` may have kept `out`."""
    return add_bias(out, root) if is_simple_linear(lin) else out + root
