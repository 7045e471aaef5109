"""Sorts, checks and describes the attributes of a `Data`."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import SparseTensor

from ..distributed import NodeTensor
from ..distributed.agreement import hash_of
from ..graph import Graph
from ..graph.forms import check_ids, check_index, check_weight, is_matrix
from ..kernels.digest import digest

_WHOLE = re.compile(r"mask|index|indices|idx|edge|adj|(^|_)(batch|ptr|id|face)$")


def divided_keys(data: Data) -> list[str]:
    """The per-node features and labels: dense, with a row for each node, and no mask or index."""
    return [
        key
        for key, x in data.to_dict().items()
        if isinstance(x, Tensor)
        and not isinstance(x, NodeTensor)
        and x.layout == torch.strided
        and x.shape[:1] == (data.num_nodes,)
        and (key in ("x", "y") or (x.dtype != torch.bool and not _WHOLE.search(key)))
    ]


def check_graph(data: Data) -> None:
    edge_index = data.edge_index
    if edge_index is None or is_matrix(edge_index) or isinstance(edge_index, Graph):
        return
    check_index(edge_index)
    if type(data).__inc__ is Data.__inc__:  # Subclasses may number two sets of nodes.
        check_ids(edge_index, data.num_nodes)
    check_weight(data.edge_weight, edge_index.size(1), edge_index.device)


def describe(value: Any) -> str:
    """Equal for equal values. Objects of other kinds are told apart by their type alone."""
    if isinstance(value, NodeTensor):
        return f"a NodeTensor of shape {list(value.shape)}"
    if isinstance(value, Graph):
        return value.prepared(value._topology.size).fingerprint
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)} with fingerprint {digest(value)}"
    if isinstance(value, SparseTensor):
        return f"a SparseTensor with fingerprint {digest(*value.csr())}"
    if isinstance(value, np.ndarray):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return f"an array of shape {list(value.shape)} with fingerprint {hash_of(content):x}"
    if isinstance(value, dict):
        return describe(sorted(value.items(), key=lambda item: str(item[0])))
    if isinstance(value, list | tuple):
        return f"{len(value)} items with fingerprint {hash_of([describe(x) for x in value]):x}"
    return repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
