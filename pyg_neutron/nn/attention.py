"""`TPGATConv` and `TPGATv2Conv`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch_geometric.nn import GATConv, GATv2Conv
from torch_geometric.typing import Adj, Size

from ..engine.attention import Attention
from ..engine.divided import DividedGraph
from ..engine.inputs import LayerGraph, divides_edges
from ..engine.steps import Aggregate, RowMap, Step, add, add_bias, is_simple_linear, linear
from ..graph.forms import is_matrix
from ..tensor import NodeTensor, group_of, layout_like, layout_of
from ..tensor.access import in_ranges, moved
from ..tensor.rules.call import leaves, map_tensors
from .base import TPLayer, as_pair


class TPAttention(TPLayer):
    """The base of `TPGATConv` and `TPGATv2Conv`."""

    def _maps(self) -> tuple[Any, Any]:
        """The linear maps of the sources and of the targets."""
        raise NotImplementedError

    def _run_attention(self, x: Any, *arguments: Any) -> Any:
        """The last argument is `return_attention_weights`."""
        if self._needs_all_edges(x, *arguments):
            return self._on_all_edges(x, *arguments)
        if reason := self._obstacle(x, *arguments):
            return self._with_pyg(reason, x, *arguments)
        steps = self._lower(x, *arguments)
        out = self._execute(steps, x)
        attention: Any = next(step.reduction for step in steps if isinstance(step, Aggregate))
        return (out, attention.returned) if arguments[-1] else out

    def _needs_all_edges(self, x: Any, graph: Any, edge_attr: Any = None, *options: Any) -> bool:
        """Whether the edges are divided, and a rank's own are not enough for this call."""
        source, target = as_pair(x)
        layouts = [layout_of(side) for side in (source, target) if isinstance(side, NodeTensor)]
        if not divides_edges(graph, *layouts):
            return False
        is_bipartite = source is not target and layouts[1:] != layouts[:1]
        # PyG fills a loop's features from the edges into its node, even against the flow.
        fills = edge_attr is not None and isinstance(self.fill_value, str)
        fills_from_others = fills and self.flow != "source_to_target"
        returns_weights = bool(options and options[-1])
        return returns_weights or (self.add_self_loops and (is_bipartite or fills_from_others))

    def _on_all_edges(self, x: Any, graph: Any, *arguments: Any) -> Any:
        """Runs as under `tensor`, and returns the rows to where they were."""
        sides = [side for side in leaves(x) if isinstance(side, NodeTensor)]
        found = {id(side): in_ranges(side) for side in sides}
        found = {at: moved(y, replace(layout_of(y), row_groups=1)) for at, y in found.items()}
        x = map_tensors(lambda side: found.get(id(side), side), x)
        graph = graph._materialize() if isinstance(graph, DividedGraph) else graph
        result = self._run_attention(x, graph, *arguments)
        out, *weights = result if isinstance(result, tuple) else (result,)
        out = moved(out, layout_like(group_of(*sides), len(out), *reversed(sides)))
        return (out, *weights) if weights else out

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        graph, edge_attr, *options = (*arguments, None) if len(arguments) == 1 else arguments
        with_weights, (source, target) = options and options[-1], as_pair(x)
        if is_matrix(graph) and (with_weights or self.lin_edge is not None):
            return "a sparse matrix together with 'edge_dim' or 'return_attention_weights'"
        if self._needs_all_edges(x, *arguments):
            return "its need for edges that other ranks hold"
        if reason := super()._obstacle(x):
            return reason
        self._initialize(source, target, edge_attr)
        if edge_attr is not None and self.lin_edge is not None:
            is_plain = is_simple_linear(self.lin_edge) and self.lin_edge.bias is None
            return None if is_plain else "a changed 'lin_edge'"
        return None

    def _prunes(self, x: Tensor, *arguments: Any) -> bool:
        """It calls the base's `_obstacle`, because its own gives lazy maps the width of `x`."""
        has_features = any(argument is not None for argument in arguments[1:])
        return self.flow == "source_to_target" and not (has_features or TPLayer._obstacle(self, x))

    def _initialize(self, source: Tensor, target: Tensor | None, edge_attr: Tensor | None) -> None:
        """Initialises lazy linear maps in PyG's order, so that they draw PyG's random values."""
        maps = (self.res, *self._maps(), self.lin_edge)
        for lin, x in zip(maps, (target, source, target, edge_attr), strict=True):
            if x is not None and hasattr(lin, "weight") and is_lazy(lin.weight):
                lin(torch.empty(0, x.shape[1:].numel(), dtype=lin.weight.dtype, device=x.device))

    def _projections(self, graph: LayerGraph) -> tuple[list[Step], str | None]:
        """The steps that map the sources to `"value"`, and the name of the mapped targets."""
        (lin, lin_dst), target = self._maps(), graph.target
        steps: list[Step] = [linear(lin, "x", "value")]
        if target is None or (target == "x" and lin_dst is lin):
            return steps, target and "value"
        return [*steps, linear(lin_dst, target, "target")], "target"

    def _attend(
        self,
        graph: LayerGraph,
        keys: tuple[str, ...],
        att: Tensor,
        edge_attr: Tensor | None,
        returns_weights: bool | None,
    ) -> list[Step]:
        """The steps after the linear maps: attention, mean of heads, residual and bias."""
        attention = Attention(graph, att, self.negative_slope, self.add_self_loops)
        attention.dropout = self.dropout if self.training else 0.0
        attention.returns_weights = graph.on_all_ranks = bool(returns_weights)
        if edge_attr is not None and self.lin_edge is not None:
            attention.edge_attr, attention.edge_map = edge_attr, self.lin_edge.weight
            attention.edge_att = getattr(self, "att_edge", None)
            attention.fill_value = self.fill_value
        steps: list[Step] = [Aggregate(attention, ("value", *keys), "value")]
        if not self.concat and self.heads > 1:
            mean = partial(_mean_of_heads, heads=self.heads)
            steps += [RowMap(mean, ("value",), "value", saves=False)]
        if self.res is not None and graph.target:
            steps += [linear(self.res, graph.target, "residual"), add("value", "residual")]
        return [*steps, *add_bias(self.bias, "value")]


def _mean_of_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(1, (heads, -1)).mean(1)


def _scores(x: Tensor, att: Tensor) -> Tensor:
    return (x.unflatten(1, att.shape[1:]) * att).sum(-1)


class TPGATv2Conv(TPAttention, GATv2Conv, replaces=GATv2Conv):
    r"""PyG's `GATv2Conv` (Brody et al., 2022), with its arguments and its `state_dict`.

    .. math:: x'_i = \sum_j \mathrm{softmax}_j(a^\top \mathrm{LeakyReLU}(W_l x_j + W_r x_i)) W_l x_j

    That is one head, over the neighbours :math:`j` of node :math:`i`. The layer stores nothing
    wider than `[E, heads]`.

    Args:
        in_channels: The width of the input, or a pair for sources and targets. With -1, it is
            taken from the first call.
        out_channels: The width of a head.
        heads: Their number. It is fastest if the ranks divide it.
        concat: With `False`, the heads are averaged.
        negative_slope: That of the leaky ReLU.
        dropout: The share of the attention weights that is dropped in training.
        add_self_loops: Whether each node attends to itself.
        edge_dim: The width of any `edge_attr`, whose linear map joins the sum in the ReLU.
        fill_value: The features of the added self-loops: a value, or a reduction such as `"mean"`.
        bias: Whether the maps and the output have a bias.
        share_weights: Whether :math:`W_r` is :math:`W_l`.
        residual: Whether to add a linear map of :math:`x_i`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, or a pair for a bipartite graph, `edge_index` of
          `[2, E]`, any `edge_attr` of `[E, edge_dim]`
        - **output:** `[targets, heads * out_channels]`. With `return_attention_weights`, also the
          edges with their self-loops, and a weight for each of those and each head

    Example:
        >>> TPGATv2Conv(8, 4, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 8])
    """

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run_attention(x, edge_index, edge_attr, return_attention_weights)

    def _maps(self) -> tuple[Any, Any]:
        return self.lin_l, self.lin_r

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        name = type(self).__name__
        if as_pair(x)[1] is None:
            raise ValueError(f"{name} needs features for the targets (got None)")
        if arguments[1:] and arguments[1] is not None and self.lin_edge is None:
            raise ValueError(f"{name} got 'edge_attr', but was built without 'edge_dim'")
        return super()._obstacle(x, *arguments)

    def _lower(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> list[Step]:
        graph = self._graph(x, edge_index)
        steps, target = self._projections(graph)
        keys = ("value", str(target))
        return [*steps, *self._attend(graph, keys, self.att, edge_attr, return_attention_weights)]


class TPGATConv(TPAttention, GATConv, replaces=GATConv):
    r"""PyG's `GATConv` (Veličković et al., 2018), with its arguments and its `state_dict`.

    .. math::
        x'_i = \sum_j \mathrm{softmax}_j(\mathrm{LeakyReLU}(a_s^\top W x_j + a_t^\top W x_i)) W x_j

    That is one head, over the neighbours :math:`j` of node :math:`i`.

    Args:
        in_channels: The width of the input, or a pair for sources and targets. With -1, it is
            taken from the first call.
        out_channels: The width of a head.
        heads: Their number. It is fastest if the ranks divide it.
        **kwargs: As for `TPGATv2Conv`, apart from `share_weights`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, or a pair for a bipartite graph, `edge_index` of
          `[2, E]`, any `edge_attr` of `[E, edge_dim]`
        - **output:** as for `TPGATv2Conv`

    Example:
        >>> TPGATConv(8, 4, heads=2)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape
        torch.Size([3, 8])
    """

    def forward(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        return self._run_attention(x, edge_index, edge_attr, size, return_attention_weights)

    def _maps(self) -> tuple[Any, Any]:
        return (self.lin_src, self.lin_dst) if self.lin is None else (self.lin, self.lin)

    def _lower(
        self,
        x: Any,
        edge_index: Adj,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> list[Step]:
        graph = self._graph(x, edge_index, None, size)
        steps, target = self._projections(graph)
        steps += [RowMap(_scores, ("value",), "source", (self.att_src,))]
        if target is not None:
            steps += [RowMap(_scores, (target,), "target", (self.att_dst,))]
        keys = ("source",) if target is None else ("source", "target")
        ones = self.att_src.new_ones(1, self.heads, 1)  # GAT is GATv2 with keys of one channel.
        return [*steps, *self._attend(graph, keys, ones, edge_attr, return_attention_weights)]
