"""Puts data under a memory budget: what is large goes to files, and the rest is counted."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed.agreement import Agreement
from ..engine.divided import DividedGraph
from ..engine.placed import PlacedGraph
from ..graph import Graph
from ..graph.files import sort_graph
from ..graph.forms import is_matrix
from ..graph.stored import NODE_BYTES, StoredTopology, edge_blocks
from ..storage import Budget, Streamed, parse_bytes
from ..storage.external import ENTRY_BYTES
from ..storage.streamed import stowed
from ..tensor import NodeTensor, group_of, history_of, layout_of, local_of, placement_of
from .attributes import Place, attributes, name_of, sizes_of

# A tensor's shape and type, whether its rows are divided, and whether it is streamed.
Outline = tuple[Sequence[int], torch.dtype, bool, bool]
COLUMN_BYTES = 24  # For each node, what propagating a single column takes.


def is_streamed(
    name: str, shape: Sequence[int], dtype: torch.dtype, divided: bool, edges: int | None
) -> bool:
    """Features of nodes and values on edges are. Labels, masks and indices stay in memory."""
    if divided:
        return name != "y" and len(shape) == 2 and (name == "x" or dtype.is_floating_point)
    return "edge" in name and tuple(shape[:1]) == (edges,) and len(shape) <= 2


def fixed_bytes(tensors: Iterable[Outline], sizes: Iterable[Sequence[int]], ranks: int) -> int:
    """What the largest rank holds of the data all the time."""
    total = sum((NODE_BYTES + COLUMN_BYTES) * max(size) for size in sizes)
    for shape, dtype, divided, streams in tensors:
        shape = (-(-shape[0] // ranks), *shape[1:]) if divided else shape
        total += 0 if streams else math.prod(shape) * dtype.itemsize
    return total


def budget_of(data: Any) -> Budget | None:
    for x in attributes(data).values():
        holder = layout_of(x) if isinstance(x, NodeTensor) else getattr(x, "_topology", None)
        if holder is not None and holder.budget is not None:
            return holder.budget
    return None


def with_budget(data: Any, memory_budget: Any) -> Any:
    """A `FeatureSlicedData` like `data` under another budget, or with `None` under none."""
    values = attributes(data)
    group, out = group_of(*values.values()), copy.copy(data)
    with Agreement(group, "memory_budget") as agreement:
        budget = None if memory_budget is None else Budget(parse_bytes(memory_budget))
        agreement.require({"'memory_budget'": budget and budget.total})
        if budget is not None and placement_of(*values.values()):
            raise ValueError(
                "Data that is placed for strategy='task' or 'hybrid' cannot stream under a "
                "memory_budget. Give the budget to make_plan, and place the data with that plan"
            )
        if budget is not None and any(isinstance(x, DividedGraph) for x in values.values()):
            raise ValueError(
                "Data whose edges are divided, as under strategy='rows' or 'grid', cannot stream "
                "under a memory_budget. Give the budget to make_plan, or to the undivided data"
            )
        graphs = _graphs(data, budget is not None)
        tensors = {
            at: _outline(at, x, values.get((at[0], "edge_index")))
            for at, x in values.items()
            if isinstance(x, Tensor) and at not in graphs and not is_matrix(x)
        }
        if budget is not None:
            budget.fixed = fixed_bytes(tensors.values(), graphs.values(), group.size)
            budget.require(0, "the labels, masks and degrees of this graph")
        for at, size in graphs.items():
            values[at] = _graph(values[at], size, budget)
        for at, (*_, streams) in tensors.items():
            values[at] = _tensor(values[at], streams, budget)
    for (kind, name), x in values.items():
        (out if kind is None else out[kind])[name] = x
    return out


def _graphs(data: Any, required: bool) -> dict[Place, tuple[int, int]]:
    found = {}
    for store in data.edge_stores:
        for name in ("edge_index", "adj_t", "adj"):
            graph, size = store.get(name), sizes_of(data, store)
            if isinstance(graph, Graph):
                found[_compat.type_of(store), name] = graph._topology.size
            elif required and graph is not None and (is_matrix(graph) or None in size):
                place = (_compat.type_of(store), name)
                raise ValueError(
                    f"{name_of(place)} cannot be streamed under a memory_budget. "
                    "Give the graph as an 'edge_index', and the number of its nodes"
                )
            elif required and graph is not None and name == "edge_index":
                found[_compat.type_of(store), name] = size
    return found


def _outline(place: Place, x: Tensor, graph: Any) -> Outline:
    divided, edges = isinstance(x, NodeTensor), None if graph is None else graph.size(1)
    streams = not x.requires_grad and is_streamed(place[1], x.shape, x.dtype, divided, edges)
    return x.shape, x.dtype, divided, streams


def _graph(graph: Tensor, size: tuple[int, int], budget: Budget | None) -> Tensor:
    if isinstance(graph, PlacedGraph) and budget is None:
        return graph
    old = graph.prepared(size) if isinstance(graph, Graph) else None
    if isinstance(old, StoredTopology):
        files = old.files
    elif budget is None:
        return graph
    else:
        step = max(1, min(1 << 22, budget.working // ENTRY_BYTES))
        files = sort_graph(edge_blocks(graph, step), size, step)
    topology = StoredTopology(files, budget, graph.device)
    topology.outside = old.outside if old else None
    return Graph(topology)


def _tensor(x: Tensor, streams: bool, budget: Budget | None) -> Tensor:
    own = local_of(x) if isinstance(x, NodeTensor) else x
    if budget is not None and streams:
        own = stowed(own, budget)
    elif isinstance(own, Streamed):
        unlimited = Streamed(replace(own.source, budget=Budget(1 << 61)), own.flipped)
        own = unlimited.whole("memory_budget")
    if budget is not None:
        budget.hold(own, 0)  # It is part of `fixed`.
    if isinstance(x, NodeTensor):
        return NodeTensor(own, replace(layout_of(x), budget=budget), history_of(x))
    return own
