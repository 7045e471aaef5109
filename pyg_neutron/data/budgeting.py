"""Puts data under a memory budget: what is large goes to files, and the rest is counted."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Layout, collectives
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..engine.placed import PlacedGraph
from ..graph import Graph
from ..graph.files import sort_graph
from ..graph.forms import is_matrix
from ..graph.stored import COLUMN_BYTES, NODE_BYTES, StoredTopology, edge_blocks
from ..storage import Budget, Streamed, parse_bytes
from ..storage.arrays import ranges, scratch
from ..storage.external import ENTRY_BYTES
from ..storage.streamed import Reader, blocks_of, stowed, streams
from ..tensor import NodeTensor, group_of, history_of, layout_of, local_of, placement_of
from ..tensor.rules.streaming import row_bytes
from .attributes import Place, attributes, filled, name_of, sizes_of

# A tensor's shape and type, whether its rows are divided, and whether it is streamed.
Outline = tuple[Sequence[int], torch.dtype, bool, bool]


def is_streamed(
    name: str, shape: Sequence[int], dtype: torch.dtype, divided: bool, edges: int | None
) -> bool:
    """Whether an attribute goes to files under a budget.

    Node features and values on edges do. Labels, masks and indices stay in memory.
    """
    if divided:
        return name != "y" and len(shape) == 2 and (name == "x" or dtype.is_floating_point)
    return "edge" in name and tuple(shape[:1]) == (edges,) and len(shape) <= 2


def fixed_bytes(tensors: Iterable[Outline], sizes: Iterable[Sequence[int]], ranks: int) -> int:
    """The bytes of the data that stay in memory, on the rank with the most rows."""
    total = sum((NODE_BYTES + COLUMN_BYTES) * max(size) for size in sizes)
    for shape, dtype, divided, in_files in tensors:
        shape = (-(-shape[0] // ranks), *shape[1:]) if divided else shape
        total += 0 if in_files else math.prod(shape) * dtype.itemsize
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
        if budget is not None and any(isinstance(x, PlacedGraph) for x in values.values()):
            raise ValueError(
                "Data whose graph is already placed or divided among the ranks cannot stream under "
                "a memory_budget. Give the budget to make_plan, or to the data before that"
            )
        graphs = _graphs(data, budget is not None)
        tensors = {
            at: _outline(at, x, values.get((at[0], "edge_index")))
            for at, x in values.items()
            if isinstance(x, Tensor) and at not in graphs and not is_matrix(x)
        }
        if budget is not None:
            holders = placement_of(*values.values())
            count = len(holders.holders) if holders else group.size
            budget.fixed = fixed_bytes(tensors.values(), graphs.values(), count)
            budget.require(0, "the labels, masks and degrees of this graph")
        for at, size in graphs.items():
            values[at] = _graph(values[at], size, budget)
        for at, (*_, in_files) in tensors.items():
            values[at] = _tensor(values[at], in_files, budget)
    return filled(out, values)


def laid_out_in_files(data: Any, placement: Placement | None, row_groups: int) -> Any:
    """Lays out data that is under a budget for a strategy.

    Only the nodes' rows move. Every rank keeps the files of the whole graph.
    """
    out, budget = copy.copy(data), budget_of(data)
    assert budget is not None
    if placement is not None:  # Without a pipeline, a later T group would have nothing to do.
        placement = replace(placement, strategy="hybrid", stages=1)
    for (kind, name), x in attributes(data).items():
        if isinstance(x, NodeTensor):
            old, own = layout_of(x), local_of(x)
            rows = replace(old, placement=placement, row_groups=row_groups).rows(old.total)
            if rows != old:
                own = _moved(own, old, rows, budget)
            if rows != old and not streams(own):
                budget.hold(own, max(0, max(rows.counts) - max(old.counts)) * row_bytes(own))
            (out if kind is None else out[kind])[name] = NodeTensor(own, rows, history_of(x))
    return out


def _moved(x: Tensor, old: Layout, new: Layout, budget: Budget) -> Tensor:
    """`move_rows`, a block at a time. If any rank's rows were in files, the result is too."""
    if not any(flag for (flag,) in old.group.share(streams(x))):
        return collectives.move_rows(x, old, new)
    array = scratch((0, *x.shape[1:]), x.dtype)
    step = budget.rows(array.row_bytes, 6, x.device)
    reader = Reader(block for _, block in blocks_of(x, step))

    def within(rows: Layout, start: int, stop: int) -> Layout:
        bounds = (min(max(bound, start), stop) for bound in rows.bounds)
        return Layout(rows.group, tuple(b - a for a, b in pairwise(bounds)))

    with Agreement(old.group, "place"):
        for span in ranges(old.total, step):
            before, after = within(old, *span), within(new, *span)
            array.append(collectives.move_rows(reader.take(before.count), before, after))
    return Streamed.of(array, budget, x.device)


def _graphs(data: Any, required: bool) -> dict[Place, tuple[int, int]]:
    """The numbers of sources and targets of each graph that will take the budget.

    With `required`, that is every graph, and one that cannot stream is an error.
    """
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
    in_files = not x.requires_grad and is_streamed(place[1], x.shape, x.dtype, divided, edges)
    return x.shape, x.dtype, divided, in_files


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


def _tensor(x: Tensor, in_files: bool, budget: Budget | None) -> Tensor:
    own = local_of(x) if isinstance(x, NodeTensor) else x
    if budget is not None and in_files:
        own = stowed(own, budget)
    elif isinstance(own, Streamed):
        unlimited = Streamed(replace(own.source, budget=Budget(1 << 61)), own.flipped)
        own = unlimited.whole("memory_budget")
    if budget is not None:
        budget.hold(own, 0)  # It is part of `fixed`.
    if isinstance(x, NodeTensor):
        return NodeTensor(own, replace(layout_of(x), budget=budget), history_of(x))
    return own
