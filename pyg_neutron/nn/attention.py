"""`TPGATConv` and `TPGATv2Conv`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import GATConv, GATv2Conv
from torch_geometric.typing import Adj, Size
from torch_geometric.utils import add_self_loops, remove_self_loops

from .. import kernels
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..engine import Inputs
from ..engine.attention import Attention
from ..engine.placed import held, true_count
from ..engine.streamed_attention import StreamedAttention, StreamedGraph, can_stream
from ..graph import Edges
from ..graph.attention import attention_graph, listed_ends, listed_order
from ..graph.forms import is_matrix
from ..kernels.keys import Keys
from ..tensor import NodeTensor, rows_of
from ..tensor.parameters import replicate_all
from .base import TPLayer, add_bias, as_pair, is_simple_linear, is_small, transform


class TPAttention(TPLayer):
    """What the two layers share."""

    def _maps(self) -> tuple[Any, Any]:
        """The linear maps of the sources and of the targets."""
        raise NotImplementedError

    def _keys(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """What the results of `_maps` add to a score."""
        raise NotImplementedError

    def _score_weights(self, group: Group, with_features: bool) -> tuple[Tensor, Tensor | None]:
        """`att`, and the map from edge features to keys, for work that the ranks divide."""
        raise NotImplementedError

    def _project(
        self, x: Tensor, x_dst: Tensor | None, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The values, the sources' keys, and the keys of the `count` targets."""
        (lin, lin_dst), shape = self._maps(), (self.heads, self.out_channels)
        first = second = transform(lin, x).unflatten(1, shape)
        if x_dst is not None and (x_dst is not x or lin_dst is not lin):
            second = transform(lin_dst, x_dst).unflatten(1, shape)
        keys = self._keys(first, second)
        if x_dst is None:
            return first, keys[0], keys[0].new_zeros(count, self.heads, 1)
        return first, *keys

    def _attention_obstacle(
        self, x: Any, graph: Any, edge_attr: Any, with_weights: Any
    ) -> str | None:
        if is_matrix(graph) and (with_weights or self.lin_edge is not None):
            return "a sparse matrix together with 'edge_dim' or 'return_attention_weights'"
        if reason := self._obstacle(x):
            return reason
        source, target = as_pair(x)
        maps = [
            (self.res, target),
            *zip(self._maps(), (source, target), strict=True),
            (self.lin_edge, edge_attr),
        ]
        for lin, features in maps:  # Lazy maps draw their values in PyG's order.
            if lin is not None and features is not None and any(map(is_lazy, lin.parameters())):
                lin(
                    torch.empty(
                        0,
                        features.shape[1:].numel(),
                        dtype=lin.weight.dtype,
                        device=features.device,
                    )
                )
        if edge_attr is not None and self.lin_edge is not None:
            plain = is_simple_linear(self.lin_edge) and self.lin_edge.bias is None
            return None if plain else "a changed 'lin_edge'"
        return None

    def _attend(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        size: Size = None,
        with_weights: bool | None = None,
        hops: int = 1,
        teleport: float = 0.0,
    ) -> Any:
        maps = [lin for lin in (*self._maps(), self.res) if lin is not None] if is_small(x) else []
        if maps and all(map(is_simple_linear, maps)) and not with_weights:
            plain = self._attend(x._local, edge_index, edge_attr, size, None, hops, teleport)
            return NodeTensor(plain, x._rows)
        inputs = self._inputs(*as_pair(x))
        if with_weights:  # Every rank returns all edges, so all ranks may as well work on them.
            inputs.placement = None
        edges = inputs.edges(edge_index, None, self.flow, size)
        group, features = inputs.group, self._given_features(inputs, edges, edge_attr)
        graph: Any
        if streams := not with_weights and can_stream(edges, features):
            graph = StreamedGraph(edges.topology, self.add_self_loops, features, self.fill_value)
        else:
            graph = attention_graph(edges, self.add_self_loops)
            features = None if features is None else self._listed(inputs, edges, features)
        value, source, target = self._project(inputs.x, inputs.x_dst, graph.num_targets)
        att, edge_weight = self._score_weights(group, with_features=features is not None)
        value, source, target = inputs.divided(value, source, target)
        dropout = self.dropout if self.training else 0.0
        with Agreement(group, inputs.name, defer=True) as agreement:
            if not 0 <= dropout <= 1:
                raise ValueError(
                    f"dropout probability has to be between 0 and 1, but got {dropout}"
                )
            settings = (
                self.add_self_loops,
                self.negative_slope,
                dropout,
                bool(with_weights),
                hops,
                teleport,
            )
            agreement.require({"the settings": settings})
            for role, part in (("the sources", value), ("the targets", target)):
                agreement.require(part._facts(role) if isinstance(part, NodeTensor) else {})

        (sources, own_value), (targets, own_target) = rows_of(value), rows_of(target)
        keys = Keys(rows_of(source)[1], own_target, att, float(self.negative_slope))
        if edge_weight is not None:
            keys = keys._replace(features=None if streams else features, weight=edge_weight)
        dtype = torch.promote_types(value.dtype, att.dtype)
        attention = (StreamedAttention if streams else Attention)(
            graph, sources, targets, keys, own_value, dropout, inputs.placement
        )
        out, alpha = attention.run(dtype, hops, teleport, bool(with_weights))

        out = out.flatten(1) if self.concat or self.heads == 1 else out.mean(1)
        out = NodeTensor(out, targets, value._history) if isinstance(value, NodeTensor) else out
        if self.res is not None and inputs.x_dst is not None:
            out = add_bias(out + transform(self.res, inputs.x_dst), self.bias)
        elif hops and kernels.backend(own_value) is kernels.cpu:
            out = add_bias(out, self.bias)
        else:  # The caller may write to the result, but backward reads `out`.
            out = out.clone() if self.bias is None else out + self.bias
        if alpha is None:
            return out
        listed = torch.empty_like(alpha).index_put(
            (listed_order(edges, self.add_self_loops),), alpha
        )
        return out, (torch.stack(listed_ends(edges, self.add_self_loops)).long(), listed.to(dtype))

    def _given_features(self, inputs: Inputs, edges: Edges, edge_attr: Any) -> Tensor | None:
        if self.lin_edge is None:
            return None
        width, count = (
            self.lin_edge.weight.size(-1) if edge_attr is not None else 0,
            true_count(edges.topology),
        )
        return inputs.edge_values(
            "edge_attr", edge_attr, [(count, width), *[(count,)] * (width == 1)]
        )

    def _listed(self, inputs: Inputs, edges: Edges, features: Tensor) -> Tensor:
        """`[E, edge_dim]` in the order of the attention graph, those of added loops included."""
        features = held(replicate_all([features], inputs.group)[0], edges.topology)
        if self.add_self_loops:
            index, features = remove_self_loops(torch.stack(edges.topology.ends()).long(), features)
            features = add_self_loops(index, features, self.fill_value, min(edges.topology.size))[1]
        features = features.index_select(0, listed_order(edges, self.add_self_loops))
        return features.view(-1, self.lin_edge.weight.size(-1))


class TPGATv2Conv(TPAttention, GATv2Conv, replaces=GATv2Conv):
    r"""PyG's `GATv2Conv` (Brody et al., 2022), with its arguments and its `state_dict`.

    .. math:: x'_i = \sum_j \mathrm{softmax}_j(a^\top \mathrm{LeakyReLU}(W_l x_j + W_r x_i)) W_l x_j

    Takes `x` of shape `[N, in_channels]`, or a pair for a bipartite graph. It stores nothing
    wider than `[E, heads]`. On a `NodeTensor`, the ranks divide the heads, or else their channels.
    """

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if as_pair(x)[1] is None:
            raise ValueError(f"{type(self).__name__} needs features for the targets (got None)")
        if edge_attr is not None and self.lin_edge is None:
            raise ValueError(
                f"{type(self).__name__} got 'edge_attr', but was built without 'edge_dim'"
            )
        if reason := self._attention_obstacle(x, edge_index, edge_attr, return_attention_weights):
            return self._with_pyg(reason, x, edge_index, edge_attr, return_attention_weights)
        return self._attend(x, edge_index, edge_attr, None, return_attention_weights)

    def _maps(self) -> tuple[Any, Any]:
        return self.lin_l, self.lin_r

    def _keys(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return first, second

    def _score_weights(self, group: Group, with_features: bool) -> tuple[Tensor, Tensor | None]:
        if not with_features:
            return replicate_all([self.att], group)[0].squeeze(0), None
        att, weight = replicate_all([self.att, self.lin_edge.weight], group)
        return att.squeeze(0), weight.unflatten(0, (self.heads, -1))


class TPGATConv(TPAttention, GATConv, replaces=GATConv):
    r"""PyG's `GATConv` (Veličković et al., 2018), with its arguments and its `state_dict`.

    .. math::
        x'_i = \sum_j \mathrm{softmax}_j(\mathrm{LeakyReLU}(a_s^\top W x_j + a_t^\top W x_i)) W x_j

    Shapes, memory and the division among ranks are those of `TPGATv2Conv`.
    """

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        if reason := self._attention_obstacle(x, edge_index, edge_attr, return_attention_weights):
            return self._with_pyg(reason, x, edge_index, edge_attr, size, return_attention_weights)
        return self._attend(x, edge_index, edge_attr, size, return_attention_weights)

    def _maps(self) -> tuple[Any, Any]:
        return (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)

    def _keys(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return (first * self.att_src).sum(-1, True), (second * self.att_dst).sum(-1, True)

    def _score_weights(self, group: Group, with_features: bool) -> tuple[Tensor, Tensor | None]:
        ones = self.att_src.new_ones(self.heads, 1)
        if not with_features:
            return ones, None
        att, weight = replicate_all([self.att_edge, self.lin_edge.weight], group)
        by_heads = weight.unflatten(0, (self.heads, -1))
        return ones, (by_heads * att[0, :, :, None]).sum(1, keepdim=True)
