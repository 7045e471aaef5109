"""Reads a store's attributes for one rank: its own rows, and what every rank holds."""

from __future__ import annotations

from typing import Any

from ...data.attributes import Place, is_divided
from ...data.budgeting import fixed_bytes, is_streamed
from ...distributed import Group, Layout
from ...distributed.agreement import Agreement, hash_of
from ...graph import Graph
from ...graph.stored import CPU, StoredTopology
from ...storage import Budget, Streamed
from ...tensor import NodeTensor
from .manifest import DTYPES, damaged
from .reader import StoreReader


def load_values(
    path: Any, group: Group, budget: Budget | None
) -> tuple[dict[Place, Any], dict[Any, int]]:
    """The attributes, and the number of nodes of each type."""
    with Agreement(group, "load") as agreement:
        try:
            store = StoreReader(path)
            agreement.require({"the saved graph": _content(store.content)})
            agreement.require({"'memory_budget'": budget and budget.total})
            return _read(store, group, budget)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(path, f"its manifest is incomplete ({error!r})") from error


def _content(manifest: dict[str, Any]) -> str:
    """Equal for copies that were saved on different hosts."""
    return f"fingerprint {hash_of([manifest[key] for key in ('nodes', 'edges', 'attributes')]):x}"


def _kind(entry: dict[str, Any]) -> Any:
    return tuple(entry["type"]) if isinstance(entry["type"], list) else entry["type"]


def _read(
    store: StoreReader, group: Group, budget: Budget | None
) -> tuple[dict[Place, Any], dict[Any, int]]:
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
    }
    for entry in store.content["attributes"]:
        place = (_kind(entry), entry["name"])
        if place not in plans:
            values[place] = store.other(entry)
            continue
        shape, _, divided, streams = plans[place]
        rows = (
            Layout(group, Layout.even(group, shape[0]).counts, budget=budget) if divided else None
        )
        array = store.array(entry["array"], rows.own if rows else None)
        x = Streamed.of(array, budget, CPU) if budget and streams else array.mapped()
        if budget is not None:
            budget.hold(x, 0)  # It is part of `fixed`.
        values[place] = x if rows is None else NodeTensor(x, rows, hash_of(place))
    return values, nodes
