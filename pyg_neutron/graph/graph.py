"""`Graph`: a prepared graph that can stand wherever an `edge_index` can."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor
from torch_geometric.utils.num_nodes import maybe_num_nodes

from .. import _compat
from ..kernels.eager import eager
from ..kernels.memory import preparing
from .forms import Prepared, Size, check_index, expect_flip, is_matrix, read_edges, read_index
from .stamp import stamp
from .topology import Topology

RIM = (
    "Other code than pyg_neutron's layers reads the edges of a receptive field. Degrees that it "
    "counts there are too low at the rim, which changes the result"
)
_COPIES = (Tensor.clone, torch.clone, Tensor.detach, Tensor.contiguous)
_METADATA = {
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "__len__", "is_floating_point")),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_nested")
    ),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta", "is_sparse")),
}


class Graph(Prepared):
    """A graph prepared for the kernels, which means an int64 `edge_index` of shape `[2, E]`.

    Layers prepare any graph they are given, so few programs need this class. It saves memory:
    it holds 32-bit CSR arrays, and builds the `edge_index` only if other code reads it.

    The edges keep the order they were given in, repeats included, and no loops are added.

    Args:
        edge_index: An `edge_index`, an `EdgeIndex`, or an unweighted `adj_t` (torch COO, CSR or
            CSC, or `SparseTensor`), whose edges are taken in the order they are stored.
        num_nodes: The number of nodes, or of sources and destinations. By default, the size of
            the matrix or the largest id plus one.
    """

    _topology: Topology
    _index: Tensor | None
    _stamp: Hashable

    @eager
    def __new__(cls, edge_index: Any, num_nodes: int | Size | None = None) -> Graph:
        if isinstance(edge_index, Topology):
            return cls._wrap(edge_index)
        if not is_matrix(edge_index):
            check_index(edge_index)
        if num_nodes is None and is_matrix(edge_index):
            num_nodes = (edge_index.size(1), edge_index.size(0))
        elif num_nodes is None:
            num_nodes = maybe_num_nodes(edge_index)
        size = num_nodes if isinstance(num_nodes, tuple) else (num_nodes, num_nodes)
        edges = read_edges(edge_index, None, size)
        if edges.weight is not None and not bool((edges.weight == 1).all()):
            kind = "SparseTensor" if isinstance(edge_index, SparseTensor) else "matrix"
            raise ValueError(
                f"A Graph holds no weights, and this {kind} has some. Pass it to the layer as it "
                "is, or pass its values as 'edge_weight'"
            )
        return cls._wrap(edges.topology)

    def __init__(self, edge_index: Any, num_nodes: int | Size | None = None) -> None:
        pass

    @classmethod
    def _wrap(cls, topology: Topology) -> Graph:
        shape = (2, topology.num_edges)
        graph = _compat.make_wrapper(cls, shape, dtype=torch.int64, device=topology.device)
        graph._topology, graph._index = topology, None
        return graph

    def _materialize(self) -> Tensor:
        """The plain `edge_index`, which is built on first use."""
        if self._index is None:
            if self._topology.outside is not None:
                warnings.warn(RIM, stacklevel=3)
            with torch.inference_mode(False):
                self._index = torch.stack(self._topology.ends()).long()
            self._stamp = stamp(self._index)
        return self._index

    def _edited(self) -> bool:
        """Whether other code has written to the `edge_index` that was built for it."""
        return self._index is not None and stamp(self._index) != self._stamp

    def prepared(self, size: Size) -> Topology:
        if self._edited() or size != self._topology.size:
            return read_index(self._materialize(), size)
        return self._topology

    def _flipped(self) -> Tensor:
        expect_flip(index := self._materialize())
        return index.flip(0)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Graph, (self.prepared(self._topology.size),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return Graph(self.prepared(self._topology.size))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Graph(num_nodes={self._topology.size}, num_edges={self._topology.num_edges})"

    @classmethod
    @eager
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with _compat.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func in _COPIES and args and type(graph := args[0]) is Graph:
            topology = graph.prepared(graph._topology.size)
            if topology.outside is not None or topology.budget is not None:  # A tensor has neither.
                return Graph(topology) if func.__name__ == "clone" else graph
        if func is torch.cat and args and len(args[0]) == 1 and kwargs.get("out") is None:
            return copy.deepcopy(args[0][0])  # As a loader batches one graph. It shares the edges.
        if func in (Tensor.flip, torch.flip) and args:
            dims = [*args[1:], *kwargs.values()]
            if dims in ([0], [[0]], [(0,)]):
                return args[0]._flipped()
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda) and isinstance(graph := args[0], Graph):
            sample = torch.empty(0, dtype=graph.dtype, device=graph.device)
            if (probe := func(sample, *args[1:], **kwargs)) is sample:
                return graph
            if probe.dtype == graph.dtype:
                with preparing():
                    return Graph(graph.prepared(graph._topology.size).to(probe.device))
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _compat.tree_map_only(Graph, Graph._materialize, (args, kwargs or {}))
        return func(*args, **kwargs)
