"""`TPGCNConv`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import GCNConv
from torch_geometric.typing import Adj

from ..graph import Operator
from ..graph.normalization import sum_operator
from ..kernels import dense
from .base import (
    TPLayer,
    add_bias,
    autocast_dtype,
    can_reorder,
    is_simple_linear,
    is_small,
    transform,
)
from .cache import CachedGraph
from .constant import goes_first, propagated

HALF_TYPES = (torch.bfloat16, torch.float16)


def normalized(
    layer: Any, x: Tensor, edge_index: Adj, edge_weight: Tensor | None, improved: bool = False
) -> Operator:
    """The operator of a layer with GCN's options: `normalize`, `add_self_loops` and `cached`."""
    inputs = layer._inputs(x, x)
    if not layer.normalize:
        return sum_operator(inputs.edges(edge_index, edge_weight, layer.flow), x.dtype)
    cache = layer._cached_adj_t if layer._cached_edge_index is None else layer._cached_edge_index
    if cache is not None and not isinstance(cache, CachedGraph):  # PyG's code filled it.
        graph, weight = cache if isinstance(cache, tuple) else (cache, None)
        return sum_operator(inputs.edges(graph, weight, layer.flow), x.dtype)
    edges = inputs.edges(edge_index, edge_weight, layer.flow)
    if cache is not None and not (inputs.placement is None and cache.is_replaced_by(edges)):
        cache.warn_if_other(inputs.name, edges)
        return cache.operator
    operator = inputs.normalized(edges, improved, layer.add_self_loops)
    if layer.cached:
        layer._cached_edge_index = CachedGraph(operator, edges, inputs.placement is not None)
    return operator


class TPGCNConv(TPLayer, GCNConv, replaces=GCNConv):
    r"""PyG's `GCNConv` (Kipf and Welling, 2017), with its arguments and its `state_dict`.

    .. math:: X' = \hat{D}^{-1/2} \hat{A} \hat{D}^{-1/2} X \Theta + b

    Takes `x` of shape `[N, in_channels]` and gives `[N, out_channels]`. On a `NodeTensor`, the
    linear map runs on each rank's rows, and the sparse product on each rank's columns of the
    narrower side. On a plain tensor, nothing is communicated.
    """

    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        reason = "a pair of features" if isinstance(x, tuple | list) else self._obstacle(x)
        if reason:
            return self._with_pyg(reason, x, edge_index, edge_weight)
        if is_small(x) and is_simple_linear(self.lin):
            return x._like(self._convolve(x._local, edge_index, edge_weight))
        return self._convolve(x, edge_index, edge_weight)

    def _convolve(
        self,
        x: Tensor,
        edge_index: Adj,
        edge_weight: Tensor | None,
        hops: int = 1,
        teleport: float = 0.0,
    ) -> Tensor:
        operator = normalized(self, x, edge_index, edge_weight, self.improved)
        run = partial(self.propagator._multiply, [operator] * hops, teleport=teleport)
        lin = self.lin
        movable = can_reorder(lin, x, operator.dtype, autocasts=HALF_TYPES) and lin.bias is None
        fixed = hops > 0 and not operator.requires_grad
        if movable and fixed and goes_first(self, x, operator.topology, lin):
            x = propagated(self, x, operator, run, (hops, teleport))
        elif movable and x.size(1) < self.out_channels:
            x = run(x)
        else:
            return add_bias(run(transform(lin, x)), self.bias)
        if (half := autocast_dtype(x)) is not None:
            # The sums could overflow float16, though PyG's order would not.
            with torch.autocast(x.device.type, half, enabled=half == torch.bfloat16):
                out = transform(lin, x)
            out = add_bias(out, self.bias)
            return out.to(torch.promote_types(out.dtype, x.dtype))
        if self.bias is not None and self.bias.dtype == x.dtype:
            return dense.linear(x, lin.weight, self.bias)
        return add_bias(transform(lin, x), self.bias)
