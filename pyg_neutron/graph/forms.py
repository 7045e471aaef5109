"""Reads and checks every form of graph that PyG takes, and prepares each graph once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from .. import kernels
from ..kernels.memory import preparing
from .stamp import stamp
from .topology import MAX_NODES, Topology

Form = Literal["edge_index", "torch.sparse", "SparseTensor"]
Size = tuple[int, int]
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

# An entry lives as long as the caller's object does.
_prepared, _values = WeakIdKeyDictionary(), WeakIdKeyDictionary()
# Some layers flip their `edge_index` at every call. What is prepared of the flips stays with the
# original, which is looked for among the latest indices that layers have read.
_flips = WeakIdKeyDictionary()
_latest: list[weakref.ref[Tensor]] = []
LATEST = 8


class Edges(NamedTuple):
    """A graph as a layer was given it. PyG's rules for self-loops depend on the `form`."""

    topology: Topology
    end: int  # Where messages arrive: 1, or 0 under `flow="target_to_source"`.
    weight: Tensor | None
    form: Form


class Prepared(Tensor):
    """An `edge_index` that brings its own `Topology`."""

    def prepared(self, size: Size) -> Topology:
        raise NotImplementedError


def is_matrix(graph: Any) -> bool:
    return isinstance(graph, SparseTensor) or (
        isinstance(graph, Tensor) and graph.layout != torch.strided
    )


def read_edges(
    graph: Any, edge_weight: Tensor | None, size: Size, flow: str = "source_to_target"
) -> Edges:
    """Reads a graph from `size[0]` senders to `size[1]` receivers.

    As in PyG, a sparse matrix is the transposed adjacency, and its values are the weights.
    """
    if max(size) > MAX_NODES:
        raise ValueError(f"A graph can have at most {MAX_NODES} nodes (got {max(size)})")
    end = 1 if flow == "source_to_target" else 0
    if is_matrix(graph):
        if end == 0:
            raise ValueError(
                "flow='target_to_source' is invalid for a sparse matrix: pass its transpose instead"
            )
        return _read_matrix(graph, size)
    size = size if end else (size[1], size[0])
    topology = graph.prepared(size) if isinstance(graph, Prepared) else read_index(graph, size)
    if end == 0 and topology.outside is not None:
        raise ValueError("A receptive field holds what reaches its nodes under the default 'flow'")
    weight = check_weight(edge_weight, topology.num_edges, topology.device)
    return Edges(topology, end, weight, "edge_index")


def read_index(edge_index: Any, size: Size) -> Topology:
    check_index(edge_index)
    plain = _plain(edge_index)
    if edge_index not in _prepared and (shared := _of_flips(plain)) is not None:
        _prepared[edge_index] = ((stamp(plain),), shared)
    expect_flip(edge_index)
    return _once(edge_index, [plain], size, lambda: (plain[0], plain[1]))


def _plain(edge_index: Tensor) -> Tensor:
    return edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index


def expect_flip(edge_index: Tensor) -> None:
    """Remembers this index among the latest, in case a layer is next given its flip."""
    others = [seen for seen in _latest if seen() is not edge_index]
    _latest[:] = [weakref.ref(edge_index), *others][:LATEST]


def _are_flips(a: Tensor, b: Tensor) -> bool:
    is_alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    return is_alike and torch.equal(a[0], b[1]) and torch.equal(a[1], b[0])


def _of_flips(index: Tensor) -> dict[Size, Topology] | None:
    """If `index` is the flip of a recent one, what has been prepared of its earlier flips."""
    alive = (x for seen in _latest if (x := seen()) is not None)
    if (owner := next((x for x in alive if _are_flips(index, _plain(x))), None)) is None:
        return None
    state = stamp(_plain(owner))
    if owner not in _flips or _flips[owner][0] != state:
        _flips[owner] = (state, {})
    return _flips[owner][1]


def check_index(edge_index: Any) -> None:
    if not isinstance(edge_index, Tensor):
        raise ValueError(
            "'edge_index' must be a tensor of shape [2, num_edges] or a sparse matrix "
            f"(got {type(edge_index).__name__})"
        )
    if edge_index.dtype not in INTEGERS:
        raise ValueError(f"'edge_index' must hold integer node ids (got {edge_index.dtype})")
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        hint = ". Pass 'edge_index.t()'" if edge_index.shape[1:] == (2,) else ""
        raise ValueError(
            f"'edge_index' must have shape [2, num_edges] (got {list(edge_index.shape)}){hint}"
        )


def check_ids(ids: Tensor, count: int) -> None:
    if ids.numel() > 0:
        low, high = map(int, ids.aminmax())
        if low < 0 or high >= count:
            raise IndexError(
                f"The graph names node {low if low < 0 else high}, but there are {count} nodes: "
                f"ids must be at least 0 and below {count}"
            )


def check_weight(weight: Any, count: int, device: torch.device) -> Tensor | None:
    if weight is None:
        return None
    if not isinstance(weight, Tensor) or weight.is_complex():
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"'edge_weight' must be a real tensor (got {found})")
    if weight.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"'edge_weight' must have one value for each of the {count} edges "
            f"(got shape {list(weight.shape)})"
        )
    if weight.device != device:
        raise ValueError(f"'edge_weight' is on {weight.device}, the graph on {device}")
    return weight.flatten()


def _read_matrix(adj_t: Any, size: Size) -> Edges:
    form: Form = "SparseTensor" if isinstance(adj_t, SparseTensor) else "torch.sparse"
    shape = tuple(adj_t.sizes() if form == "SparseTensor" else adj_t.shape)
    if shape[:2] != size[::-1]:
        raise ValueError(
            f"The sparse matrix has shape {list(shape)}, but the features call for "
            f"[{size[1]}, {size[0]}] (destinations by sources)"
        )
    layout = torch.sparse_csr if form == "SparseTensor" else adj_t.layout
    if form == "SparseTensor":
        first, second, values = adj_t.csr()
    elif layout == torch.sparse_coo:
        adj_t = adj_t.coalesce()
        (first, second), values = adj_t.indices(), adj_t.values()
    elif layout == torch.sparse_csr:
        first, second, values = adj_t.crow_indices(), adj_t.col_indices(), adj_t.values()
    elif layout == torch.sparse_csc:
        first, second, values = adj_t.ccol_indices(), adj_t.row_indices(), adj_t.values()
    else:
        raise ValueError(f"A sparse graph must be COO, CSR or CSC (got {layout})")

    def ends() -> tuple[Tensor, Tensor]:
        rows = first if layout == torch.sparse_coo else _expand(first, second.numel())
        return (rows, second) if layout == torch.sparse_csc else (second, rows)

    topology = _once(adj_t, [first, second], size, ends)
    if form == "torch.sparse" and not values.requires_grad:
        values = _same_view(adj_t, values)
    return Edges(topology, 1, check_weight(values, topology.num_edges, topology.device), form)


def _same_view(adj_t: Tensor, values: Tensor) -> Tensor:
    """The same object for the matrix's values at every call, where torch makes a new view.

    The ranks remember by object which tensors they have found equal.
    """
    if adj_t not in _values or not _values[adj_t].is_set_to(values):
        _values[adj_t] = values.detach()
    return _values[adj_t]


def _expand(pointers: Tensor, count: int) -> Tensor:
    if int(pointers[0]) != 0 or int(pointers[-1]) != count or bool((pointers.diff() < 0).any()):
        raise ValueError(
            f"The sparse matrix's pointers must rise from 0 to its {count} entries "
            f"(got {pointers.cpu().numpy()})"
        )
    return kernels.expand(pointers.long().contiguous(), count)


def _once(
    owner: Any, arrays: list[Tensor], size: Size, ends: Callable[[], tuple[Tensor, Tensor]]
) -> Topology:
    """The topology of `owner`, which is built from `ends()` again only if its `arrays` change."""
    state: Hashable = tuple(map(stamp, arrays))
    if owner not in _prepared or _prepared[owner][0] != state:
        _prepared[owner] = (state, {})
    by_size = _prepared[owner][1]
    if size not in by_size:
        with preparing():
            source, destination = (ids if ids.itemsize >= 4 else ids.int() for ids in ends())
            check_ids(source, size[0])
            check_ids(destination, size[1])
            by_size[size] = Topology.build(source, destination, size)
    return by_size[size]
