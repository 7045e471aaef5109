"""Checks a P task's inputs on all ranks together, before any kernel reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..distributed import Group, NodeTensor, collectives
from ..distributed.agreement import Agreement, close_on_all_ranks
from ..distributed.parameters import reconcile
from ..distributed.rules.gathering import whole_of
from ..graph import Edges, read_edges

ALONE = Group(None)


def group_of(*tensors: Any) -> Group:
    """Distribution travels with the data: plain tensors never communicate."""
    return next((x._rows.group for x in tensors if isinstance(x, NodeTensor)), ALONE)


class Inputs:
    """What a layer named `name` was called with. `x` has the nodes on its first axis."""

    def __init__(
        self,
        name: str,
        x: Tensor,
        x_dst: Tensor | None = None,
        parameters: Sequence[Tensor] = (),
    ) -> None:
        self.name, self.x, self.x_dst, self.parameters = name, x, x_dst, parameters
        self.group = group_of(x, x_dst)

    def edges(
        self,
        graph: Any,
        edge_weight: Tensor | None = None,
        flow: str = "source_to_target",
        size: tuple[int | None, int | None] | None = None,
    ) -> Edges:
        """The prepared graph, with weights whose gradient is summed over the ranks."""
        group, x = self.group, self.x
        graph, weight = (whole_of(value, self.name) for value in (graph, edge_weight))  # type: ignore[arg-type]
        with Agreement(group, self.name) as agreement:
            if x.dtype not in kernels.FLOATS:
                raise ValueError(f"{self.name} needs floating-point features (got {x.dtype})")
            edges = read_edges(graph, weight, self._size(graph, flow, size), flow)
            if edges.topology.device != x.device:
                raise ValueError(f"The graph is on {edges.topology.device}, 'x' on {x.device}")
            weight = edges.weight
            shared = [*self.parameters, *([] if weight is None else [weight])]
            if group.size > 1:
                learns = [p.requires_grad and torch.is_grad_enabled() for p in shared]
                agreement.require({"the graph ('edge_index')": edges.topology.fingerprint})
                agreement.require({"the type of 'edge_weight'": weight is None or weight.dtype})
                agreement.require({"which weights need a gradient": learns})
                agreement.compare(*shared)
        equal = agreement.alike or reconcile(self.name, shared, group)
        if weight is None:
            return edges
        if not equal and not close_on_all_ranks(weight, group):
            raise ValueError(
                f"{self.name}: the ranks differ in 'edge_weight'. Seed the ranks alike"
            )
        return edges._replace(weight=collectives.replicate(weight, group))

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
        return self.x.size(0), self.x.size(0) if receivers is None else receivers
