"""Layers for graphs with several types of edge: `TPRGCNConv` and `TPHeteroConv`."""

from __future__ import annotations

from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import HeteroConv, RGCNConv
from torch_geometric.typing import Adj, SparseTensor

from ..distributed.agreement import Agreement
from ..engine.placed import held, true_count
from ..graph.relations import check_types, relation_operator
from ..storage.linear import linear
from ..tensor.equality import equal_on_all_ranks
from ..tensor.rules.gathering import whole_of
from ..tensor.rules.local import row_wise
from .base import SWAPS, TPLayer, add_bias, as_pair

# Relations are transformed and propagated together, up to this many elements of messages.
MESSAGES = 1 << 26


class TPRGCNConv(TPLayer, RGCNConv, replaces=RGCNConv):
    r"""PyG's `RGCNConv` (Schlichtkrull et al., 2018), with bases or blocks.

    .. math:: x'_i = \Theta_{root} x_i + \sum_r \mathrm{aggr}_{j \in N_r(i)} \Theta_r x_j

    Each rank transforms its rows for many relations at once, and one P task sums over them all.
    Mean and sum run across ranks.
    """

    _reductions = ("sum", "mean")

    def forward(self, x: Any, edge_index: Adj, edge_type: Tensor | None = None) -> Tensor:
        source, target = as_pair(x)
        features = [
            part for part in (source, target) if part is not None and part.is_floating_point()
        ]
        reason = self._obstacle(x)
        if isinstance(edge_index, Tensor) and edge_index.layout != torch.strided:
            raise ValueError(f"{type(self).__name__} takes an 'edge_index' or a SparseTensor")
        if not reason and (len(features) == 1 or (self.num_blocks and not features)):
            reason = "node ids together with features or blocks"
        if reason:
            return self._with_pyg(reason, x, edge_index, edge_type)
        if source is None:
            source = torch.arange(self.in_channels_l, device=self.weight.device)
        target = source if target is None else target

        inputs = self._inputs(source, target)
        if isinstance(edge_index, SparseTensor):
            edge_type = edge_index.storage.value()
        edges = inputs.edges(edge_index, None, self.flow, ids=not features)
        types = whole_of(edge_type, inputs.name)
        with Agreement(inputs.group, inputs.name, defer=True):
            check_types(types, true_count(edges.topology), self.num_relations)
        if not equal_on_all_ranks(inputs.name, [types], inputs.group):
            raise ValueError(
                f"{inputs.name}: the ranks differ in 'edge_type'. Seed the ranks alike"
            )

        out, types = None, held(types, edges.topology)
        step = max(1, MESSAGES // max(1, source.size(0) * self.out_channels))
        for first in range(0, self.num_relations, step):
            relations = range(first, min(first + step, self.num_relations))
            messages = row_wise(self._messages, [source], self.weight, self.comp, relations)
            messages = messages.view(source.size(0) * len(relations), self.out_channels)
            operator = relation_operator(edges, types, relations, self._reduce == "mean")
            part = self.propagator._multiply([operator], inputs.divided(messages)[0], like=target)
            out = part if out is None else out.add_(part)
        assert out is not None
        out = out.to(torch.promote_types(out.dtype, torch.get_default_dtype()))  # As PyG's sum is.
        if self.root is not None:
            out = add_bias(out, row_wise(_times, [target], self.root))
        return add_bias(out, self.bias)

    def _messages(self, x: Tensor, weight: Tensor, comp: Tensor | None, relations: range) -> Tensor:
        """What `x` sends under each of the `relations`, side by side."""
        chosen = slice(relations.start, relations.stop)
        if comp is not None:
            weight = torch.tensordot(comp[chosen], weight, 1)
        elif self.num_blocks is not None:
            weight = torch.stack([torch.block_diag(*blocks) for blocks in weight[chosen]])
        else:
            weight = weight[chosen]
        return _times(x, weight.transpose(0, 1).flatten(1))


def _times(x: Tensor, weight: Tensor) -> Tensor:
    """Node ids stand for one-hot rows."""
    return linear(x, weight.t()) if x.is_floating_point() else F.embedding(x, weight)


class TPHeteroConv(HeteroConv):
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


SWAPS[HeteroConv] = TPHeteroConv
