"""Sorts, checks and describes the attributes of a `Data` or a `HeteroData`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.typing import SparseTensor

from .. import _compat
from ..distributed import Group
from ..distributed.agreement import hash_of
from ..engine.placed import PlacedGraph
from ..graph import Graph
from ..graph.forms import check_ids, check_index, check_weight, is_matrix
from ..kernels.digest import digest
from ..tensor import NodeTensor, layout_of
from ..tensor.node_view import NodeView

Place = tuple[Any, str]  # A node or edge type, or `None`, and an attribute's name.
_WHOLE = re.compile(r"mask|index|indices|idx|edge|adj|(^|_)(batch|ptr|id|face)$")


def attributes(data: Data | HeteroData) -> dict[Place, Any]:
    """Every attribute of every store, by its node or edge type and its name."""
    return {
        (_compat.type_of(store), key): value
        for store in data.stores
        for key, value in store.items()
    }


def filled(out: Any, values: dict[Place, Any]) -> Any:
    """Sets these attributes on `out`, and returns it."""
    for (kind, key), value in values.items():
        (out if kind is None else out[kind])[key] = value
    return out


def ranks_of(data: Data | HeteroData) -> Group:
    """The group of the data's `NodeTensor`s, or the default group if it has none."""
    found = (layout_of(x).group for x in attributes(data).values() if isinstance(x, NodeTensor))
    return next(found, None) or Group.join(None)


def name_of(place: Place) -> str:
    kind, key = place
    return f"data.{key}" if kind is None else f"data[{kind!r}].{key}"


def is_divided(name: str, shape: Sequence[int], dtype: torch.dtype, nodes: int | None) -> bool:
    """Whether a node attribute is divided by rows. Features and labels are; masks and ids not."""
    return tuple(shape[:1]) == (nodes,) and (
        name in ("x", "y") or (dtype != torch.bool and not _WHOLE.search(name))
    )


def divided_places(data: Data | HeteroData) -> set[Place]:
    """The plain tensors that `from_data` will turn into `NodeTensor`s."""
    return {
        (_compat.type_of(store), key)
        for store in data.node_stores
        for key, x in store.items()
        if isinstance(x, Tensor)
        and not isinstance(x, NodeTensor)
        and x.layout == torch.strided
        and is_divided(key, x.shape, x.dtype, store.num_nodes)
    }


def batched_places(data: Data | HeteroData) -> dict[Place, int]:
    """Features and labels of shape `[batch, ..., N, F]`, each with the axis of its nodes."""
    return {
        (_compat.type_of(store), key): x.dim() - 2
        for store in data.node_stores
        for key, x in store.items()
        if key in ("x", "y") and type(x) is Tensor and x.layout == torch.strided and x.dim() > 2
        if len(x) != store.num_nodes == x.size(-2)
    }


def check_graphs(data: Data | HeteroData) -> None:
    for store in data.edge_stores:
        edge_index = store.get("edge_index")
        if edge_index is None or is_matrix(edge_index) or isinstance(edge_index, Graph):
            continue
        try:
            check_index(edge_index)
            check_weight(store.get("edge_weight"), edge_index.size(1), edge_index.device)
            for ids, count in zip(edge_index, sizes_of(data, store), strict=True):
                if count is not None:
                    check_ids(ids, count)
        except (ValueError, IndexError) as error:
            name = name_of((_compat.type_of(store), "edge_index"))
            hint = _batch_hint(data) if isinstance(error, IndexError) else ""
            raise type(error)(f"{name}: {error}{hint}") from None


def _batch_hint(data: Data | HeteroData) -> str:
    """Advice for an `x` with a batch axis in front, which PyG takes for the axis of nodes."""
    for store in data.node_stores:
        if isinstance(x := store.get("x"), Tensor) and x.dim() > 2 and "num_nodes" not in store:
            return f". If 'x' of shape {list(x.shape)} is a batch, set num_nodes={x.size(-2)}"
    return ""


def sizes_of(data: Data | HeteroData, store: Any) -> Any:
    """The numbers of sources and of targets, each `None` where it is not known."""
    if _compat.type_of(store) is not None:
        return tuple(
            data[k].num_nodes if k in data.node_types else None for k in _compat.type_of(store)[::2]
        )
    count = data.num_nodes
    if type(data).__inc__ is not Data.__inc__ and "edge_index" in store:
        step = data.__inc__("edge_index", store.edge_index, store)
        count = count if isinstance(step, int) and step == count else None  # Two sets of nodes.
    return count, count


def usable_graphs(data: Data | HeteroData) -> Iterator[tuple[Any, tuple[Any, Any]]]:
    """The stores with an `edge_index` between known nodes, and the types of those nodes."""
    for store in data.edge_stores:
        graph, size = store.get("edge_index"), sizes_of(data, store)
        if not isinstance(graph, Tensor) or is_matrix(graph) or None in size:
            continue
        is_checked = isinstance(graph, Graph) or graph.numel() == 0
        if is_checked or all(int(ids.max()) < n for ids, n in zip(graph, size, strict=True)):
            yield store, (_compat.type_of(store) or (None,) * 3)[::2]


def is_on_edges(name: str, shape: Sequence[int], edges: int | None) -> bool:
    return "edge" in name and "index" not in name and tuple(shape[:1]) == (edges,)


def describe(value: Any) -> str:
    """A text by which ranks compare an attribute. An unknown object gives only its type."""
    if isinstance(value, NodeTensor | NodeView):
        return f"a NodeTensor of shape {list(value.shape)}"
    if isinstance(value, PlacedGraph) and not value._edited():
        return value._topology.fingerprint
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
