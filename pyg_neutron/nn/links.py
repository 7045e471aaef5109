"""PyG's models for link prediction, with their scores from `edge_dot`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric.nn import InnerProductDecoder, LightGCN
from torch_geometric.typing import Adj
from torch_geometric.utils import is_sparse, to_edge_index

from ..engine.scores import edge_dot
from .base import SWAPS


class TPInnerProductDecoder(InnerProductDecoder):
    def forward(self, z: Tensor, edge_index: Tensor, sigmoid: bool = True) -> Tensor:
        if not _is_usual(z, edge_index):
            return super().forward(z, edge_index, sigmoid)
        scores = edge_dot(z, z, edge_index)
        return scores.sigmoid() if sigmoid else scores


class TPLightGCN(LightGCN):
    def forward(
        self,
        edge_index: Adj,
        edge_label_index: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        if edge_label_index is None:
            edge_label_index = to_edge_index(edge_index)[0] if is_sparse(edge_index) else edge_index
        if not _is_usual(self.embedding.weight, edge_label_index):
            return super().forward(edge_index, edge_label_index, edge_weight)
        z = self.get_embedding(edge_index, edge_weight)
        return edge_dot(z, z, edge_label_index)


def _is_usual(z: Tensor, edge_index: object) -> bool:
    """Whether `edge_dot` takes these. PyG's code takes more, such as a pair of index tensors."""
    if not isinstance(edge_index, Tensor) or edge_index.shape[:-1] != (2,):
        return False
    return z.dim() == 2 and z.is_floating_point() and edge_index.dtype in (torch.int32, torch.int64)


SWAPS.update({InnerProductDecoder: TPInnerProductDecoder, LightGCN: TPLightGCN})
