"""Divides the edges among the ranks: each goes to the rank of its target."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from .. import _compat
from ..distributed import Group, Layout
from ..distributed.agreement import Agreement, hash_of
from ..distributed.layout import RowIds
from ..engine.divided import DividedGraph
from ..engine.placed import unplaced
from ..engine.shards import BLOCK, Cut, cut_out
from ..graph import Graph
from ..graph.stored import StoredTopology, edge_blocks
from ..kernels.digest import digest
from ..kernels.matrix import balanced_bounds
from ..tensor import NodeTensor, history_of, layout_of, local_of
from .attributes import attributes, describe, is_on_edges, name_of, usable_graphs
from .budgeting import budget_of, laid_out_in_files
from .partitions import Partition, owners_of
from .transfer import laid_out

NodeType = str | None


def balanced_counts(costs: Tensor, size: int) -> tuple[int, ...]:
    """The lengths of `size` ranges of nodes that have about the same sum of `costs`."""
    bounds = balanced_bounds(torch.cat([costs.new_zeros(1), costs.cumsum(0)]), size)
    return tuple(torch.tensor(bounds).diff().tolist())


def counts_by_edges(data: Data | HeteroData, size: int) -> dict[NodeType, tuple[int, ...]]:
    """For each node type, the lengths of `size` ranges with about equally many incoming edges.

    Each node counts as one more edge.
    """
    costs = {
        _compat.type_of(store): torch.ones(store.num_nodes or 0, dtype=torch.int64)
        for store in data.node_stores
    }
    for store, (_, targets) in usable_graphs(data):
        costs[targets] += _in_degree(store.edge_index, len(costs[targets]))
    return {kind: balanced_counts(cost, size) for kind, cost in costs.items()}


def _in_degree(graph: Tensor, count: int) -> Tensor:
    if isinstance(graph, Graph) and isinstance(topology := graph._topology, StoredTopology):
        return graph.prepared(topology.size).degree(1).cpu()
    degree = torch.zeros(count, dtype=torch.int64)
    for block in edge_blocks(graph, BLOCK):
        degree += torch.bincount(block[1].cpu(), minlength=count)
    return degree


def _layouts(data: Any, group: Group, partition: Partition | None) -> dict[NodeType, Layout]:
    counts = counts_by_edges(data, group.size)
    layouts = {kind: Layout(group, each) for kind, each in counts.items()}
    for kind, owners in ({} if partition is None else owners_of(data, partition, group)).items():
        own = (owners == group.rank).nonzero().view(-1)
        counts[kind] = tuple(torch.bincount(owners, minlength=group.size).tolist())
        is_ranges = bool((owners.diff() >= 0).all())
        positions = None if is_ranges else RowIds(hash_of(digest(owners)), own)
        layouts[kind] = Layout(group, counts[kind], positions=positions)
    return layouts


def is_receptive_field(data: Any) -> bool:
    graphs = (x for x in attributes(data).values() if isinstance(x, Graph))
    return any(graph._topology.outside is not None for graph in graphs)


def check_division(
    agreement: Agreement, divide_edges: bool, partition: Partition | None, budget: object
) -> None:
    """Refuses a `partition` that the other arguments rule out."""
    agreement.require({"'divide_edges'": divide_edges, "'partition'": type(partition).__name__})
    if partition is not None and not divide_edges:
        raise ValueError("'partition' needs divide_edges=True")
    if partition is not None and budget is not None:
        raise ValueError(
            "A 'partition' cannot stream under a memory_budget, where each rank has a range of the "
            "nodes. Leave out one of the two"
        )


def with_divided_edges(data: Any, group: Group, partition: Partition | None, originals: Any) -> Any:
    """Carries out `divide_edges=True`, on data whose nodes are divided already."""
    if budget_of(data) is not None:
        return laid_out_in_files(data, None, group.size)
    if group.size > 1:
        return divide(data, group, group.size, partition, originals, divides_attributes=True)
    if partition is not None:  # One rank keeps everything, but bad input is still an error.
        owners_of(data, partition, group)
    for store in data.stores:
        for key, x in list(store.items()):
            if isinstance(x, NodeTensor):
                rows = replace(layout_of(x), divides_indexing=True)
                store[key] = NodeTensor(local_of(x), rows, history_of(x))
    return data


def divide(
    data: Any,
    group: Group,
    row_groups: int,
    partition: Partition | None = None,
    originals: Mapping[Any, Any] | None = None,
    divides_attributes: bool = False,
) -> Any:
    """A copy of a `FeatureSlicedData` whose graphs are cut into `row_groups` shards.

    `originals` are its attributes before they were divided, if every rank has those. Data whose
    edges are divided already keeps its nodes where they are, unless there is a `partition`.
    """
    out = copy.copy(data)
    layouts: dict[NodeType, Layout] = {}
    for store, (sources, targets) in usable_graphs(out):
        graph = store.edge_index
        if isinstance(graph, DividedGraph) and partition is None:
            layouts |= {sources: graph.stored.cut.sources, targets: graph.stored.cut.targets}
        else:
            store.edge_index = unplaced(graph)
    if is_receptive_field(out):
        raise ValueError("The edges of a receptive field cannot be divided")
    if not layouts:
        layouts = _layouts(out, group, partition)
        for (kind, key), x in attributes(out).items():
            original = (originals or {}).get((kind, key), x)
            if partition is None and isinstance(original, NodeTensor) and x.requires_grad:
                layouts[kind] = layout_of(x)  # Rows that learn cannot move.
    for kind, rows in layouts.items():
        rows = replace(rows, divides_indexing=rows.divides_indexing or divides_attributes)
        layouts[kind] = replace(rows, row_groups=row_groups, placement=None)
    for (kind, key), x in attributes(out).items():
        if isinstance(x, NodeTensor) and kind in layouts and "edge" not in key:
            original, name = (originals or {}).get((kind, key), x), name_of((kind, key))
            (out if kind is None else out[kind])[key] = laid_out(x, original, layouts[kind], name)
    for store, (sources, targets) in usable_graphs(out):
        cut, graph = Cut(layouts[sources], layouts[targets], row_groups), store.edge_index
        if isinstance(graph, DividedGraph) and not graph._edited():
            shard = graph.shard(cut)
        else:
            blocks = edge_blocks(graph, BLOCK)
            shard = cut_out(blocks, cut, graph.size(1), describe(graph), graph.device)
        store.edge_index = DividedGraph.from_shard(shard)
        if divides_attributes:
            divide_attributes(store)
    return out


def divide_attributes(store: Any) -> None:
    """Divides the edge attributes as the edges are. One that needs a gradient stays whole."""
    graph, rows = store.edge_index, None
    for key, x in list(store.items()):
        is_constant = isinstance(x, Tensor) and x.layout == torch.strided and not x.requires_grad
        if is_constant and is_on_edges(key, x.shape, graph.size(1)):
            rows = rows or graph.stored.edge_layout()
            store[key] = laid_out(x, x, rows, key)
