"""Layers for graphs with several types of edge or node."""

from __future__ import annotations

from functools import cache, partial, reduce
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import HeteroConv, HeteroLinear, RGCNConv
from torch_geometric.typing import Adj, SparseTensor

from ..distributed.agreement import Agreement
from ..engine.inputs import LayerGraph
from ..engine.steps import Aggregate, RowMap, Step, add, add_bias
from ..engine.sums import Sum
from ..graph import Operator
from ..graph.relations import check_range, check_types, relation_operator
from ..storage.linear import linear
from ..tensor import NodeTensor, local_of
from ..tensor.rules.local import row_wise
from .base import SWAPS, PrintsAsPyG, TPLayer, as_pair

# Relations are transformed and propagated together, as many as make a message for every other
# edge, but within these numbers of elements.
FEW_MESSAGES, MESSAGES = 1 << 20, 1 << 26


class TPRGCNConv(TPLayer, RGCNConv, replaces=RGCNConv):
    r"""PyG's `RGCNConv` (Schlichtkrull et al., 2018), with its arguments and its `state_dict`.

    .. math:: x'_i = \Theta_{root} x_i + \sum_r \mathrm{aggr}_{j \in N_r(i)} \Theta_r x_j + b

    Each node is transformed for many relations :math:`r` at once, and one P task sums over them.

    Args:
        in_channels: The width of the input, or a pair for sources and targets. Without features,
            the number of nodes.
        out_channels: The width of the output.
        num_relations: How many types of edge there are.
        num_bases: If given, each :math:`\Theta_r` is a mix of so many matrices.
        num_blocks: If given, each is block-diagonal.
        aggr: `"mean"` and `"sum"` are divided among the ranks.
        root_weight: Whether to add :math:`\Theta_{root} x_i`.
        bias: Whether to add :math:`b`.

    Shapes:
        - **input:** `x` of `[N, in_channels]`, node ids, `None` or a pair, `edge_index` of
          `[2, E]`, `edge_type` of `[E]`
        - **output:** `[targets, out_channels]`

    Example:
        >>> index, types = torch.tensor([[0, 1], [1, 2]]), torch.tensor([0, 1])
        >>> TPRGCNConv(8, 4, 2)(torch.randn(3, 8), index, types).shape
        torch.Size([3, 4])
    """

    _reductions = ("sum", "mean")

    def forward(self, x: Any, edge_index: Adj, edge_type: Tensor | None = None) -> Tensor:
        if reason := self._obstacle(x, edge_index):
            return self._with_pyg(reason, x, edge_index, edge_type)
        source, target = as_pair(x)
        if source is None:
            source = torch.arange(self.in_channels_l, device=self.weight.device)
        x = (source, source if target is None else target)
        return self._execute(self._lower(x, edge_index, edge_type), x)

    def _prunes(self, x: Tensor, *arguments: Any) -> bool:
        return False

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        if isinstance(arguments[0], Tensor) and arguments[0].layout != torch.strided:
            raise ValueError(f"{type(self).__name__} takes an 'edge_index' or a SparseTensor")
        features = [side for side in as_pair(x) if side is not None and side.is_floating_point()]
        is_mixed = len(features) == 1 or (self.num_blocks and not features)
        reason = super()._obstacle(x)
        return reason or ("node ids together with features or blocks" if is_mixed else None)

    def _lower(self, x: Any, edge_index: Adj, edge_type: Tensor | None = None) -> list[Step]:
        graph = self._graph(x, edge_index)
        graph.takes_ids, graph.ignores_values = not as_pair(x)[0].is_floating_point(), True
        edge_type = (
            edge_index.storage.value() if isinstance(edge_index, SparseTensor) else edge_type
        )

        @cache
        def types(graph: LayerGraph) -> Tensor:
            count = graph.edges.topology.total_edges
            with Agreement(graph.group, graph.name, defer=True):
                given = check_types(edge_type, count)
                check_range(local_of(given), self.num_relations)
            return graph.on_edges("edge_type", given)

        def matrix(relations: range, graph: LayerGraph) -> Operator:
            return relation_operator(graph.edges, types(graph), relations, self._reduce == "mean")

        steps: list[Step] = []
        weights = (self.weight,) if self.comp is None else (self.weight, self.comp)
        edges = edge_type.numel() if isinstance(edge_type, Tensor) else 0
        elements = min(MESSAGES, max(FEW_MESSAGES, edges * self.out_channels // 2))
        count = max(1, elements // max(1, len(as_pair(x)[0]) * self.out_channels))
        for first in range(0, self.num_relations, count):
            relations, name = range(self.num_relations)[first:][:count], f"sum {first}"
            reduction = Sum(graph, partial(matrix, relations), relations=len(relations))
            steps += [RowMap(partial(self._messages, relations), ("x",), name, weights)]
            steps += [Aggregate(reduction, (name,), name), *[add("sum 0", name)] * (first > 0)]
        steps += [RowMap(_in_default_dtype, ("sum 0",), "out", saves=False)]
        if self.root is not None:
            steps += [
                RowMap(_times, (str(graph.target),), "root", (self.root,)),
                add("out", "root"),
            ]
        return [*steps, *add_bias(self.bias, "out")]

    def _messages(
        self, relations: range, x: Tensor, weight: Tensor, comp: Tensor | None = None
    ) -> Tensor:
        """What `x` sends under each of the `relations`, as `[nodes, relations, out_channels]`."""
        chosen = slice(relations.start, relations.stop)
        if comp is not None:
            weight = torch.tensordot(comp[chosen], weight, 1)
        elif self.num_blocks is not None:
            weight = torch.stack([torch.block_diag(*blocks) for blocks in weight[chosen]])
        else:
            weight = weight[chosen]
        messages = _times(x, weight.transpose(0, 1).flatten(1))
        return messages.unflatten(1, (len(relations), self.out_channels))


def _in_default_dtype(x: Tensor) -> Tensor:
    """Promotes `x` as PyG does, whose sum over the relations starts from default-type zeros."""
    return x.to(torch.promote_types(x.dtype, torch.get_default_dtype()))


def _times(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight`, where an `x` of node ids stands for one-hot rows."""
    return linear(x, weight.t()) if x.is_floating_point() else F.embedding(x, weight)


class TPHeteroConv(PrintsAsPyG, HeteroConv):
    """PyG's `HeteroConv`, which joins its layers' results without moving rows between ranks."""

    def forward(self, *args_dict: Any, **kwargs_dict: Any) -> dict[str, Tensor]:
        results: dict[str, list[Tensor]] = {}
        for edge_type, conv in self.convs.items():
            # PyG picks the arguments. With one layer, it has nothing to stack along axis 0.
            single = SimpleNamespace(convs={edge_type: conv}, aggr="sum")
            for node_type, out in HeteroConv.forward(single, *args_dict, **kwargs_dict).items():
                results.setdefault(node_type, []).append(out)
        return {node_type: self._joined(parts) for node_type, parts in results.items()}

    def _joined(self, parts: list[Tensor]) -> Tensor:
        if self.aggr is None:
            return torch.stack(parts, 1)
        if len(parts) == 1:
            return parts[0]
        if self.aggr == "cat":
            return torch.cat(parts, -1)
        if self.aggr == "sum" and len({part.shape for part in parts}) == 1:
            return reduce(torch.add, parts)
        out = getattr(torch, self.aggr)(torch.stack(parts, 1), dim=1)
        return out[0] if isinstance(out, tuple) else out


class TPHeteroLinear(PrintsAsPyG, HeteroLinear):
    """PyG's `HeteroLinear`, as in HGT and HEAT, with each rank sorting its own rows by type."""

    def forward(self, x: Tensor, type_vec: Tensor) -> Tensor:
        is_divided = isinstance(x, NodeTensor) and x.dim() == 2 and len(x) > 0
        if not (is_divided and type_vec.shape == x.shape[:1] and self._has_valid(type_vec)):
            return super().forward(x, type_vec)
        return row_wise(_by_type, [x, type_vec], self.weight, self.bias)

    def _has_valid(self, type_vec: Tensor) -> bool:
        """Whether the types are in range, and sorted if promised. If not, PyG's code runs."""
        if not 0 <= int(type_vec.min()) <= int(type_vec.max()) < self.num_types:
            return False
        return not self.is_sorted or bool((type_vec[1:] >= type_vec[:-1]).all())


def _by_type(x: Tensor, types: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    order = types.argsort(stable=True)
    parts = x[order].split(torch.bincount(types, minlength=len(weight)).tolist())
    out = torch.cat([part @ matrix for part, matrix in zip(parts, weight, strict=True)])
    out = out[order.argsort()]
    return out if bias is None else out + bias[types]


SWAPS.update({HeteroConv: TPHeteroConv, HeteroLinear: TPHeteroLinear})
