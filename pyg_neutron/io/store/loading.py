"""Reads a store's attributes for one rank: its own rows, and what every rank holds."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ... import kernels
from ...data.attributes import Place, is_divided
from ...data.budgeting import fixed_bytes, is_streamed
from ...data.dividing import balanced_counts
from ...distributed import Group, Layout
from ...distributed.agreement import Agreement, hash_of
from ...engine.divided import DividedGraph
from ...engine.shards import Cut, EdgeList, Shard
from ...graph import Graph
from ...graph.stored import CPU, StoredTopology
from ...storage import Budget, Streamed
from ...tensor import NodeTensor, origin_of
from .manifest import DTYPES, damaged
from .reader import StoreReader


def load_values(
    path: Any, group: Group, budget: Budget | None, divides_edges: bool = False
) -> tuple[dict[Place, Any], dict[Any, int]]:
    """The attributes, and the number of nodes of each type."""
    with Agreement(group, "load") as agreement:
        try:
            store = StoreReader(path)
            agreement.require({"the saved graph": _content(store.content)})
            agreement.require({"'memory_budget'": budget and budget.total})
            layouts, shares = _own_edges(store, group) if divides_edges else ({}, {})
            values, nodes = _read(store, group, budget, layouts)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(path, f"its manifest is incomplete ({error!r})") from error
    graphs = {}
    for kind in list(shares):  # Building a shard takes exchanges, so it follows all checks.
        graphs[kind, "edge_index"] = DividedGraph.from_shard(Shard(*shares.pop(kind)))
    return graphs | values, nodes


def _own_edges(store: StoreReader, group: Group) -> tuple[dict[Any, Layout], dict[Any, Any]]:
    """Ranges of nodes with about as many edges each, and the arguments of this rank's shards."""
    costs = {_kind(x): torch.ones(x["count"], dtype=torch.int64) for x in store.content["nodes"]}
    entries = {_kind(entry): (entry, store.pointers(entry)) for entry in store.content["edges"]}
    for kind, (_, pointers) in entries.items():
        costs[kind and kind[2]] += pointers.diff()
    layouts = {
        kind: Layout(group, balanced_counts(cost, group.size), row_groups=group.size)
        for kind, cost in costs.items()
    }
    shares = {}
    for kind, (entry, pointers) in entries.items():
        cut = Cut(layouts[kind and kind[0]], layouts[kind and kind[2]], group.size)
        own = pointers[cut.targets.own.start : cut.targets.own.stop + 1]
        source, positions = store.edges(entry, int(own[0]), int(own[-1]))
        target = kernels.expand(own - own[0], len(source)) + cut.targets.own.start
        edges = EdgeList(source, target, positions)
        shares[kind] = (cut, edges, entry["count"], store.fingerprint(entry))
    return layouts, shares


def _content(manifest: dict[str, Any]) -> str:
    """Equal for copies that were saved on different hosts."""
    return f"fingerprint {hash_of([manifest[key] for key in ('nodes', 'edges', 'attributes')]):x}"


def _kind(entry: dict[str, Any]) -> Any:
    return tuple(entry["type"]) if isinstance(entry["type"], list) else entry["type"]


def _read(
    store: StoreReader, group: Group, budget: Budget | None, layouts: dict[Any, Layout]
) -> tuple[dict[Place, Any], dict[Any, int]]:
    """With `layouts` for the node types, it leaves out the graphs."""
    nodes = {_kind(entry): entry["count"] for entry in store.content["nodes"]}
    edges = {_kind(entry): entry for entry in store.content["edges"]}
    plans = {}
    for entry in store.content["attributes"]:
        kind, name = _kind(entry), entry["name"]
        if entry["form"] == "tensor":
            shape, dtype = store.declared(entry["array"]), DTYPES[entry["array"]["dtype"]]
            divided = is_divided(name, shape, dtype, nodes.get(kind))
            count = edges[kind]["count"] if kind in edges else None
            plans[kind, name] = (
                shape,
                dtype,
                divided,
                is_streamed(name, shape, dtype, divided, count),
            )
    if budget is not None:
        sizes = [entry["size"] for entry in edges.values()]
        budget.fixed = fixed_bytes(plans.values(), sizes, group.size)
        budget.require(0, "the labels, masks and degrees of this graph")

    values: dict[Place, Any] = {
        (kind, "edge_index"): Graph(StoredTopology(store.graph(entry), budget))
        for kind, entry in edges.items()
        if not layouts
    }
    for entry in store.content["attributes"]:
        place = (_kind(entry), entry["name"])
        if place not in plans:
            values[place] = store.other(entry)
            continue
        shape, _, divided, streams = plans[place]
        rows = None
        if divided:
            rows = layouts.get(place[0]) or replace(Layout.even(group, shape[0]), budget=budget)
        array = store.array(entry["array"], rows.own if rows else None)
        x = Streamed.of(array, budget, CPU) if budget and streams else array.mapped()
        if budget is not None:
            budget.hold(x, 0)  # It is part of `fixed`.
        values[place] = x if rows is None else NodeTensor(x, rows, origin_of(place, group))
    return values, nodes
