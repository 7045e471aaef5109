"""`Arguments`: those of one call of `propagate` or `edge_updater`, read as PyG reads them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import to_edge_index

from .. import _compat
from ..distributed import ALONE, Layout
from ..engine.divided import DividedGraph
from ..engine.messages import Deferred, EdgeTile, Trace
from ..engine.messages.graph_rules import both_ends
from ..graph import Graph
from ..graph.forms import is_matrix
from ..ops.expressions import Space
from ..tensor import NodeTensor, group_of, layout_of
from ..tensor.node_view import divided_axis, divided_rows, on_axis
from ..tensor.rules.call import leaves, map_tensors
from ..tensor.rules.gathering import whole_of
from . import fallback

_STEPS = {"propagate": ("message", "aggregate", "update"), "edge_updater": ("edge_update",)}


class Arguments:
    """Sides are numbered as the rows of an `edge_index`. Messages go from side `j` to side `i`.

    PyG's generated methods and its general ones differ for pairs and sparse matrices, so this
    follows whichever the layer has.
    """

    def __init__(
        self,
        layer: MessagePassing,
        name: str,
        is_generated: bool,
        graph: Any,
        size: Any,
        kwargs: dict[str, Any],
    ) -> None:
        self.layer, self.name, self.graph, self.kwargs = layer, name, graph, kwargs
        self.is_generated = is_generated
        self.i, self.j = (1, 0) if layer.flow == "source_to_target" else (0, 1)
        size = size if is_generated or name == "propagate" else None
        self.size: list[Any] = _compat.stated_size(layer, graph, size)
        self.is_fused = name == "propagate" and layer.fuse and is_matrix(graph)
        self.ends: dict[str, Any] = {}  # For `x_j`, the `x` that it comes from.
        self.on_side: tuple[list[Tensor], list[Tensor]] = ([], [])
        for parameter in self.names_of(*_STEPS[name]):
            if parameter[-2:] in ("_i", "_j") and parameter not in layer.special_args:
                self._read_end(parameter)

    @classmethod
    def of(
        cls,
        layer: MessagePassing,
        name: str,
        is_generated: bool,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Arguments | str:
        """Reads the arguments, or returns the reason to leave the call to PyG's code.

        PyG also words the error for a malformed call.
        """
        given = {**dict(zip(("edge_index", "size"), args, strict=False)), **kwargs}
        if len(args) > 2 - is_generated or "edge_index" not in given:
            return "arguments that are passed by position"
        graph, size = given.pop("edge_index"), given.pop("size", None)
        graph = whole_of(graph, type(layer).__name__)
        call = cls(layer, name, is_generated, graph, size, given)
        return call._obstacle() or call

    def names_of(self, *steps: str) -> Iterator[str]:
        for step in steps:
            yield from self.layer.inspector.get_param_names(step)

    def _read_end(self, name: str) -> None:
        side = self.j if name.endswith("_j") else self.i
        x = self.kwargs.get(name[:-2], inspect.Parameter.empty)
        if isinstance(x, tuple | list):
            assert len(x) == 2
            for at, item in enumerate(x):
                self._count(item, at)
            x = x[int(name.endswith("_i")) if self.is_generated else side]
        elif isinstance(x, Tensor):
            self._count(x, side)
        is_absent = x is inspect.Parameter.empty
        self.ends[name] = x if isinstance(x, Tensor) or is_absent or not self.is_generated else None

    def _count(self, x: Any, side: int) -> None:
        if isinstance(x, Tensor):
            _compat.set_size(self.layer, self.size, side, x)
            self.on_side[side].append(x)

    def _obstacle(self) -> str | None:
        graph = self.graph
        if self.is_fused:
            return None
        if not self.tensors:
            return "having no tensor among its arguments"
        if isinstance(graph, Graph) and graph._topology.outside:
            return "a receptive field"
        if isinstance(graph, Tensor) and is_matrix(graph) and not _is_sorted_by_row(graph):
            return f"a sparse matrix of layout {graph.layout} that is not sorted by row"
        if is_matrix(graph) and "edge_index" in self.names_of(*_STEPS[self.name]):
            return "a sparse matrix as its 'edge_index'"
        for name, x in ((name, x) for name, x in self.ends.items() if isinstance(x, Tensor)):
            count = self.count(self.j if name.endswith("_j") else self.i)
            if x.size(self.layer.node_dim) != count or x.layout != torch.strided:
                return "sparse features, or a pair of them with flow='target_to_source'"
        return None

    def stated(self, side: int) -> int | None:
        """The size of one side as PyG knows it, which is the other side's if it has none."""
        return self.size[1 - side] if self.size[side] is None else self.size[side]

    def count(self, side: int) -> int:
        """The number of nodes on one side."""
        stated = self.stated(side)
        return self._counts_by_ids[side] if stated is None else stated

    @cached_property
    def _counts_by_ids(self) -> list[int]:
        """Without a size or features on nodes, PyG's result ends at the last target."""
        counts = [int(self.graph[side].max()) + 1 if self.num_edges else 0 for side in (0, 1)]
        known = self.graph._topology.size if isinstance(self.graph, Graph) else counts[::-1]
        counts[self.j] = max(counts[self.j], known[self.j])
        return counts

    @cached_property
    def tensors(self) -> list[Tensor]:
        """The arguments, those on nodes first, and with their divided axis first."""
        found = [*self.on_side[self.i], *self.on_side[self.j], *leaves(self.kwargs)]
        return [divided_rows(x) for x in found if isinstance(x, Tensor)]

    @property
    def features(self) -> list[Tensor]:
        return [*self.on_side[0], *self.on_side[1]]

    @cached_property
    def group(self) -> Any:
        return group_of(*self.tensors)

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @cached_property
    def num_edges(self) -> int:
        graph = self.graph
        if not is_matrix(graph):
            return graph.size(1)
        return graph.nnz() if isinstance(graph, SparseTensor) else len(graph.values())

    @property
    def elements(self) -> int:
        """An estimate of the number of elements in the largest tensor on edges."""
        dim, count = self.layer.node_dim, self.num_edges
        widths = [x.numel() // max(1, x.size(dim)) for x in self.features]
        widths += [x.shape[1:].numel() for x in self.tensors if x.shape[:1] == (count,)]
        return count * max(widths, default=1)

    @cached_property
    def layouts(self) -> list[Layout]:
        """The layouts of the sources and of the targets."""
        if self.group is ALONE:
            return [Layout(ALONE, (self.count(side),)) for side in (self.j, self.i)]
        stored = self.graph.layouts(self.layer.flow) if isinstance(self.graph, DividedGraph) else []
        dim, found = self.layer.node_dim, []
        for at, side in enumerate((self.j, self.i)):
            given = (*self.on_side[side], *self.on_side[1 - side])
            divided = [divided_rows(x) for x in given if divided_axis(x) == dim % x.dim()]
            known = [*(layout_of(x) for x in divided if not layout_of(x).ends), *stored[at:][:1]]
            fitting = next((rows for rows in known if rows.total == self.count(side)), None)
            any_rows = next(layout_of(x) for x in self.tensors if isinstance(x, NodeTensor))
            found.append(fitting or any_rows.rows(self.count(side)))
        return found

    @property
    def divides_edges(self) -> bool:
        return self.layouts[1].divides_indexing

    @property
    def plain_graph(self) -> Any:
        """With int32 ids, PyG's gradients are wrong on torch 2.13, whose `gather` misreads them."""
        is_short = type(self.graph) is Tensor and self.graph.dtype == torch.int32
        return self.graph.long() if is_short and not is_matrix(self.graph) else self.graph

    def divided(self, out: Any) -> Any:
        """Takes this rank's rows of the tensors in a whole result that have one for each target."""
        dim, rows = self.layer.node_dim, self.layouts[1]

        def convert(x: Tensor) -> Tensor:
            if type(x) is not Tensor or not -x.dim() <= dim < x.dim() or x.size(dim) != rows.total:
                return x
            first = x.movedim(dim, 0) if dim % x.dim() else x
            return on_axis(fallback.own_rows(first, rows), dim % x.dim())

        if self.name == "edge_updater":
            return out
        if type(out) is tuple and out:  # The others may be on edges.
            return convert(out[0]), *out[1:]
        return map_tensors(convert, out)

    def collected(
        self, steps: Sequence[str], convert: Callable[[Tensor], Tensor]
    ) -> dict[str, Any]:
        """What PyG would collect for these steps, from tensors that went through `convert`."""
        layer, names, found = self.layer, list(self.names_of(*steps)), {}
        if any(name in layer.special_args or name in self.ends for name in names):
            found = _compat.special_arguments(layer, self.plain_graph, self.size)
            found["ptr"] = self._ptr(steps)
        for name in (name for name in names if name not in layer.special_args):
            x = map_tensors(convert, self.ends[name] if name in self.ends else self._other(name))
            if name in self.ends and isinstance(x, Tensor):
                x = _compat.lift(layer, x, found[f"edge_index{name[-2:]}"])
            found[name] = x
        return found

    # For a trace.

    @cached_property
    def _entries(self) -> tuple[Tensor, Tensor]:
        """A sparse matrix as an `edge_index`, and its values."""
        index, values = to_edge_index(self.graph)
        return index.flip(0), values

    @cached_property
    def _values(self) -> Tensor | None:
        if isinstance(self.graph, SparseTensor):
            return self.graph.storage.value()
        return self.graph.values() if is_matrix(self.graph) else None

    def tile(self) -> EdgeTile:
        has_vectors = self._values is not None and self._values.dim() > 1
        graph = self._entries[0] if has_vectors else self.graph
        sample = torch.empty(0, device=self.device)
        tile = EdgeTile(type(self.layer).__name__, graph, self.layer.flow, self.layouts, sample)
        tile.owner = id(self.layer)
        return tile

    def _row(self, side: int) -> Tensor:
        index = self._entries[0] if is_matrix(self.graph) else self.graph
        return (index.as_tensor() if isinstance(index, EdgeIndex) else index)[side].long()

    def deferred(self, trace: Trace, steps: Sequence[str]) -> dict[str, Any]:
        """What PyG would collect for these steps, with nothing computed yet."""
        spaces: dict[int, Space] = {self.j: "sources", self.i: "targets"}
        rows = [partial(trace.ids, spaces[side], partial(self._row, side)) for side in (0, 1)]
        special: dict[str, Any] = {
            "edge_index_i": rows[self.i],
            "edge_index_j": rows[self.j],
            "index": rows[self.i],
            "edge_index": lambda: both_ends(trace, rows, self.graph),
            "adj_t": lambda: self.graph if is_matrix(self.graph) else None,
            "size": lambda: self.size,
            "size_i": lambda: self.stated(self.i),
            "size_j": lambda: self.stated(self.j),
            "dim_size": lambda: self.stated(self.i),
            "ptr": lambda: self._ptr(steps),
        }
        dim, found = self.layer.node_dim, {}
        for name in dict.fromkeys(self.names_of(*steps)):
            if name in special:
                found[name] = special[name]()
            elif name in self.ends and isinstance(x := self.ends[name], Tensor):
                end = spaces[self.j if name.endswith("_j") else self.i]
                found[name] = Deferred(trace, trace.on_edges(x, end, dim % x.dim()))
            elif name in self.ends:
                found[name] = self.ends[name]
            else:
                x = self._other(name)
                found[name] = trace.perhaps_on_rows(x, (0, dim), "edges", is_foreign=True)
        return found

    def _other(self, name: str) -> Any:
        """A sparse matrix's values stand in for a missing argument on edges."""
        given, values = self.kwargs.get(name, inspect.Parameter.empty), self._values
        if given is not None or values is None:
            return given
        taken = set(self.names_of(*_STEPS[self.name]))
        takers = [x for x in ("edge_weight", "edge_attr", "edge_type") if x in taken]
        if name not in (takers[:1] if self.is_generated else takers):
            return None
        is_kept = not self.is_generated and isinstance(self.graph, SparseTensor)
        return None if name == "edge_attr" and values.dim() == 1 and not is_kept else values

    def _ptr(self, steps: Sequence[str]) -> Tensor | None:
        """The `ptr` argument of these steps.

        PyG has one only for some sorted graphs, so code that also takes `index` can do without it.
        """
        layer, graph = self.layer, self.graph
        has_own = getattr(layer.aggregate, "__func__", None) is not MessagePassing.aggregate

        def needs_ptr(step: str) -> bool:
            names = layer.inspector.get_param_names(step)
            return "ptr" in names and ("index" not in names or (step == "aggregate" and has_own))

        if not any(map(needs_ptr, steps)):
            return None
        if isinstance(graph, EdgeIndex | SparseTensor):
            return _compat.special_arguments(layer, graph, self.size)["ptr"]
        return graph.crow_indices() if graph.layout == torch.sparse_csr else None


def _is_sorted_by_row(matrix: Tensor) -> bool:
    if matrix.layout == torch.sparse_coo:
        return matrix.is_coalesced()
    return matrix.layout == torch.sparse_csr
