"""Turns edges of several types into one graph, whose sources are pairs of a node and a type."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..kernels import readings
from ..kernels.memory import preparing
from .forms import INTEGERS, Edges
from .operator import Operator
from .stamp import stamp
from .topology import Topology


def check_types(edge_type: Tensor | None, num_edges: int) -> Tensor:
    if not isinstance(edge_type, Tensor) or edge_type.dtype not in INTEGERS:
        found = edge_type.dtype if isinstance(edge_type, Tensor) else edge_type
        raise ValueError(f"'edge_type' must be a tensor of integers (got {found})")
    if edge_type.shape != (num_edges,):
        raise ValueError(
            f"'edge_type' must have one value for each of the {num_edges} edges "
            f"(got shape {list(edge_type.shape)})"
        )
    return edge_type


def check_range(edge_type: Tensor, num_relations: int) -> None:
    low = high = 0
    if len(edge_type):
        low, high = readings.once(edge_type, "range", lambda: list(map(int, edge_type.aminmax())))
    if low < 0 or high >= num_relations:
        raise ValueError(
            f"'edge_type' holds {low if low < 0 else high}, but there are {num_relations} relations"
        )


def relation_operator(edges: Edges, edge_type: Tensor, relations: range, mean: bool) -> Operator:
    """Sums, over `relations`, the sum or mean of each node's neighbours of that type.

    Column `j * len(relations) + k` stands for node `j` under `relations[k]`.
    """
    topology, end = edges.topology, edges.end
    # Holding the types keeps their address, which is in the stamp, from being reused.
    cache: dict[Any, Any] = topology.derive(("relations", end), dict)
    if cache.get("stamp") != (state := stamp(edge_type)):
        cache.clear()
        cache.update(stamp=state, held=edge_type.detach())
    if (relations, mean) not in cache:
        with preparing():
            chosen = (edge_type.long() >= relations.start) & (edge_type.long() < relations.stop)
            ends, kind = topology.ends(), edge_type[chosen].long() - relations.start
            source, target = ends[1 - end][chosen].long(), ends[end][chosen].long()
            size = (topology.size[1 - end] * len(relations), topology.size[end])
            values = None
            if mean:
                pairs = target * len(relations) + kind
                values = 1 / torch.bincount(pairs)[pairs].double()
            stacked = Topology.build(source * len(relations) + kind, target, size)
            cache[relations, mean] = Operator(stacked, 1, None, values)
    cache[relations, mean].topology.count_call()
    return cache[relations, mean]
