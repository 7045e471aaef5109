"""The graph under a `Placement`: whole on the P ranks, and a stand-in on the T ranks.

A T rank has no columns, so it runs a P task's code on a graph without edges. That keeps the
exchanges, the random keys and autograd's graph in step on all ranks, with no code of their own.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..graph import Edges, Graph, Topology, read_edges
from ..graph.forms import Size, read_index
from ..graph.graph import RIM
from ..graph.stamp import stamp
from ..graph.topology import CSR
from ..tensor.node_view import NodeView
from ..tensor.workers import pickled_refusal, refuse_in_worker


class Blank(Topology):
    """No edges, but the size and the fingerprint of a graph that other ranks hold."""

    def __init__(
        self, size: Size, count: int, fingerprint: str, outside: Any, device: torch.device
    ) -> None:
        rowptr = torch.zeros(size[1] + 1, dtype=torch.int64, device=device)
        super().__init__(size, 1, CSR(rowptr, rowptr.new_empty(0, dtype=torch.int32)), None)
        self.total_edges, self.fingerprint, self.outside = count, fingerprint, outside

    def _ends(self) -> tuple[Tensor, Tensor]:
        """Without a kernel, so that a T rank need not load the compiler."""
        return self._csr.col, self._csr.col

    def __reduce__(self) -> tuple[Any, ...]:
        return Blank, (self.size, self.total_edges, self.fingerprint, self.outside, self.device)

    def to(self, device: torch.device) -> Blank:
        return Blank(self.size, self.total_edges, self.fingerprint, self.outside, device)

    def of_edges(self, name: str, values: Tensor) -> Tensor:
        return values[:0]


class PlacedGraph(Graph):
    """Stands for the whole `edge_index` on every rank, though only the P ranks have the edges.

    Reading its values sends the edges to all ranks, so all of them must read it together.
    """

    _group: Group
    _holders: range
    _whole: Topology | None = None
    _LOSS = "the T ranks no longer save that memory"

    @classmethod
    def spread(cls, graph: Tensor, size: Size, group: Group, placement: Placement) -> PlacedGraph:
        """Takes a `graph` that every rank has, and keeps its edges on the P ranks alone."""
        topology, outside = None, None
        with Agreement(group, "place"):
            if group.rank in placement.propagators:
                topology = read_edges(graph, None, size).topology
            elif isinstance(graph, Graph):
                outside = graph.prepared(size).outside
        fingerprint = group.share_object(topology and topology.fingerprint)[-1]
        topology = topology or Blank(size, graph.size(1), fingerprint, outside, graph.device)
        return cls.of(topology, group, placement.propagators)

    @classmethod
    def of(cls, topology: Topology, group: Group, holders: range) -> PlacedGraph:
        shape = (2, topology.total_edges)
        graph = _compat.make_wrapper(cls, shape, dtype=torch.int64, device=topology.device)
        graph._topology, graph._index, graph._group, graph._holders = topology, None, group, holders
        return graph

    def edges(self, placement: Placement | None, size: Size, flow: str) -> Edges | None:
        """`read_edges` with no exchange, if the ranks that will need the edges have them."""
        end, topology = int(flow == "source_to_target"), self._topology
        serves = self._serves(placement) and (end == 1 or topology.outside is None)
        if not serves or self._edited() or (size if end else size[::-1]) != topology.size:
            return None
        return Edges(topology, end, None, "edge_index")

    def _serves(self, placement: Placement | None) -> bool:
        return placement is not None and placement.propagators == self._holders

    def _copy(self, device: torch.device) -> PlacedGraph:
        topology = self._topology if device == self.device else self._topology.to(device)
        return self.of(topology, self._group, self._holders)

    def _whereabouts(self) -> str:
        return f"on ranks {list(self._holders)}"

    def restored(self) -> Graph:
        """The graph, whole on every rank. This one stays as it is."""
        if self._index is not None:
            return Graph(self.prepared(self._topology.size))
        return Graph(self._built(self._fetched()))

    def _fetched(self) -> Tensor:
        refuse_in_worker(self._group)
        with Agreement(self._group, "reading 'edge_index'") as agreement:
            agreement.require({"the graph": self._topology.fingerprint})
        with torch.inference_mode(False):
            return self._index_from_ranks()

    def _index_from_ranks(self) -> Tensor:
        if self._group.rank == self._holders[0]:
            index = torch.stack(self._topology.ends())
        else:
            index = torch.empty(self.shape, dtype=torch.int32, device=self.device)
        return self._group.broadcast(index, self._holders[0])

    def _built(self, index: Tensor) -> Topology:
        with torch.inference_mode(False):
            topology = Topology.build(index[0], index[1], self._topology.size)
        topology.outside = self._topology.outside
        return topology

    def _materialize(self) -> Tensor:
        if self._index is None:
            with torch.inference_mode(False):
                self._index = self._fetched().long()
            self._stamp = stamp(self._index)
            warnings.warn(
                f"Code reads 'edge_index', so every rank now holds its {self.size(1)} edges. The "
                f"result is right, but {self._LOSS}"
                if self._topology.outside is None
                else RIM,
                stacklevel=2,
            )
        return self._index

    def prepared(self, size: Size) -> Topology:
        index = self._materialize()
        if self._edited() or size != self._topology.size:
            return read_index(index, size)
        self._whole = self._whole or self._built(index)
        return self._whole

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pickled_refusal(self._group) or super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        if self._edited():
            return super().__deepcopy__(memo)
        return self._copy(self.device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        sizes = f"num_nodes={self._topology.size}, num_edges={self.size(1)}"
        return f"Graph({sizes}, {self._whereabouts()})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        moves = func in (Tensor.to, Tensor.cpu, Tensor.cuda)
        if moves and isinstance(graph := args[0], PlacedGraph) and not graph._edited():
            sample = torch.empty(0, dtype=graph.dtype, device=graph.device)
            probe = func(sample, *args[1:], **(kwargs or {}))
            if probe is not sample and probe.dtype == graph.dtype:
                return graph._copy(probe.device)
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = _compat.tree_map_only(
            Graph, lambda x: x._materialize(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


def unplaced(value: Any) -> Any:
    """Makes a placed graph or a `NodeView` whole, so that one rank can read it on its own.

    Every rank must call this.
    """
    if isinstance(value, NodeView):
        return value.rows.full().movedim(0, value.axis)
    return value.restored() if isinstance(value, PlacedGraph) else value
