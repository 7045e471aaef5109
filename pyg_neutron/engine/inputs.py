"""Checks a P task's inputs on all ranks together, before any kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from .. import kernels
from ..distributed import ALONE, collectives
from ..distributed.agreement import Agreement, close_on_all_ranks
from ..graph import Edges, Operator, read_edges
from ..graph.forms import is_matrix
from ..graph.normalization import gcn_operator
from ..tensor import NodeTensor, group_of, layout_like, placement_of
from ..tensor.equality import equal_on_all_ranks
from ..tensor.parameters import replicate_all
from ..tensor.rules.gathering import whole_of
from .placed import PlacedGraph, held


class Inputs:
    """What a layer named `name` was called with: the sources' `x`, and perhaps the targets'."""

    def __init__(
        self, name: str, x: Tensor, x_dst: Tensor | None = None, parameters: Sequence[Tensor] = ()
    ) -> None:
        self.name, self.x, self.x_dst, self.parameters = name, x, x_dst, parameters
        self.group, self.placement = group_of(x, x_dst), placement_of(x, x_dst)

    def edges(
        self,
        graph: Any,
        edge_weight: Tensor | None = None,
        flow: str = "source_to_target",
        size: tuple[int | None, int | None] | None = None,
        ids: bool = False,
    ) -> Edges:
        """The prepared graph, with weights whose gradient is summed over the ranks.

        With `ids`, `x` may hold node ids in place of features. Under a placement, a T rank may get
        a `Blank` graph.
        """
        group, x = self.group, self.x
        graph, weight = whole_of(graph, self.name), whole_of(edge_weight, self.name)
        # Without parameters or gradients, nothing else would tell that only some ranks are here.
        learns = group.size > 1 and torch.is_grad_enabled() and x.requires_grad
        with Agreement(group, self.name, defer=learns or bool(self.parameters)) as agreement:
            if x.dtype not in kernels.FLOATS and not ids:
                raise ValueError(f"{self.name} needs floating-point features (got {x.dtype})")
            sizes, edges = self._size(graph, flow, size), None
            if isinstance(graph, PlacedGraph):
                edges = graph.edges(self.placement, weight, sizes, flow)
            edges = edges or read_edges(graph, weight, sizes, flow)
            if edges.topology.device != x.device:
                raise ValueError(f"The graph is on {edges.topology.device}, 'x' on {x.device}")
            edges.topology.count_call()
            weight = edges.weight
            if group.size > 1:
                agreement.require({"the graph ('edge_index')": edges.topology.fingerprint})
                agreement.require({"the type of 'edge_weight'": weight is None or weight.dtype})
                agreement.require({"whether 'x' needs a gradient": learns})
        shared = [*self.parameters, *([] if weight is None else [weight])]
        equal = equal_on_all_ranks(self.name, shared, group, uses=False)
        if weight is None:
            return edges
        if not equal:
            self._require_close("'edge_weight'", weight)
        return edges._replace(weight=held(replicate_all([weight], group)[0], edges.topology))

    def normalized(self, edges: Edges, improved: bool, add_loops: bool) -> Operator:
        """GCN's operator. Under a placement, only the P ranks see what is wrong with weights."""
        shared = self.placement is not None and edges.weight is not None
        with Agreement(self.group if shared else ALONE, self.name):
            return gcn_operator(edges, self.x.dtype, improved, add_loops)

    def edge_values(self, name: str, values: Any, shapes: list[tuple[int, ...]]) -> Tensor | None:
        """Another argument with a row for each edge, whole, and equal on all ranks."""
        values = whole_of(values, self.name)
        with Agreement(self.group, self.name, defer=True) as agreement:
            if values is not None and tuple(values.shape) not in shapes:
                raise ValueError(
                    f"'{name}' must have shape {list(shapes[0])} (got {list(values.shape)})"
                )
            agreement.require(
                {f"the type of '{name}'": values is None or (values.dtype, values.dim())}
            )
        if values is not None and not equal_on_all_ranks(
            self.name, [values], self.group, uses=False
        ):
            self._require_close(f"'{name}'", values)
        return values

    def divided(self, *tensors: Tensor) -> list[Tensor]:
        """Where one side of a bipartite graph is a `NodeTensor`, divides the other side too."""
        found = {id(x): x for x in tensors}
        for key, x in found.items():
            if self.group is not ALONE and not isinstance(x, NodeTensor):
                if not equal_on_all_ranks(self.name, [x], self.group):
                    self._require_close("the features", x)
                rows = layout_like(self.group, len(x), self.x, self.x_dst)
                found[key] = NodeTensor(collectives.shard(x, rows), rows)
        return [found[id(x)] for x in tensors]

    def _require_close(self, what: str, x: Tensor) -> None:
        if not close_on_all_ranks(x, self.group):
            raise ValueError(f"{self.name}: the ranks differ in {what}. Seed the ranks alike")

    def _size(
        self, graph: Any, flow: str, size: tuple[int | None, int | None] | None
    ) -> tuple[int, int]:
        """The numbers of senders and receivers."""
        senders, receivers = (size or (None, None))[:: 1 if flow == "source_to_target" else -1]
        for stated, x in ((senders, self.x), (receivers, self.x_dst)):
            if stated is not None and x is not None and stated != x.size(0):
                raise ValueError(f"'size' states {stated} nodes, but the features have {x.size(0)}")
        if self.x_dst is not None:
            receivers = self.x_dst.size(0)
        elif receivers is None and is_matrix(graph):
            receivers = graph.size(0)
        elif receivers is None and isinstance(graph, EdgeIndex):
            receivers = graph.sparse_size(1 if flow == "source_to_target" else 0)
        return self.x.size(0), self.x.size(0) if receivers is None else receivers
