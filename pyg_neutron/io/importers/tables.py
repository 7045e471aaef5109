"""A graph from tables of edges and tables of nodes."""

from __future__ import annotations

from typing import Any

from ..store import StoreWriter
from .blocks import Reading
from .edge_roles import EdgeColumns
from .edges import EdgeTable
from .formats import open_table
from .node_roles import NodeColumns
from .nodes import Nodes
from .options import Options
from .summary import summary_of


def convert_tables(options: Options, store: StoreWriter, reading: Reading) -> str:
    """Returns the summary of what was read. A dry run stops before the graph is written."""
    edges, nodes = _open(options, reading)
    for type_, some in nodes.items():
        ends = [
            (table.table, at)
            for table in edges
            for end, at in zip(table.end_types, table.columns.ends, strict=True)
            if end == type_
        ]
        some.start(store, reading, ends)
    for table in edges:
        table.read(*(nodes[type_].ids for type_ in table.end_types))
    for some in nodes.values():
        some.finish_reading(store)
    for table in edges:
        table.warn_of_counts(nodes[table.end_types[0]].count)
    summary = summary_of(edges, list(nodes.values()))
    if reading.dry_run:
        return summary

    like = options.like or {}
    undirected = options.undirected or like.get("undirected", False)
    store.encoding = _record(edges, nodes, undirected, options)
    numbers = {type_: some.write(store) for type_, some in nodes.items()}
    for table in edges:
        source, target = table.end_types
        size, new = (nodes[source].count, nodes[target].count), (numbers[source], numbers[target])
        table.spool.write(store, table.type, size, undirected=undirected, numbers=new)
        if table.relations:
            store.value(table.type, "relation_names", table.relations.names)
    return summary


def _open(options: Options, reading: Reading) -> tuple[list[EdgeTable], dict[Any, Nodes]]:
    """Gives every column its role before any table is read."""
    tables = [(open_table(source, reading), source) for source in options.sources]
    for table, source in tables:  # A misspelt name explains more than what follows from it.
        source.roles(table)
        for option in ("keep", "drop", "categories"):
            source.select(option, table)
    options.check_matched([table for table, _ in tables])
    of_edges = [EdgeColumns(*pair) for pair in tables if pair[1].kind == "edges"]
    of_nodes = [NodeColumns(*pair) for pair in tables if pair[1].kind != "edges"]
    types = [end for x in of_edges for end in (x.source.type or [None])[::2]]
    for columns in of_nodes:
        if columns.source.type not in types:
            raise ValueError(
                f"No edge has an end of the type {columns.source.type!r}, which "
                f"{columns.table.path} is for. The node types are {', '.join(dict.fromkeys(types))}"
            )
    nodes = {
        type_: Nodes(type_, [x for x in of_nodes if x.source.type == type_], options)
        for type_ in types
    }
    for some in [*of_edges, *of_nodes]:
        some.warn_of_unused()
    is_taken = None in nodes and any("time" in x.roles for x in of_nodes)
    return [EdgeTable(x, "edge_time" if is_taken else "time") for x in of_edges], nodes


def _record(
    edges: list[EdgeTable], nodes: dict[Any, Nodes], undirected: bool, options: Options
) -> dict[str, Any]:
    """What `like` needs to read other tables in the same way. docs/formats.md describes it."""
    columns = [x.columns for x in edges] + [
        x.columns for some in nodes.values() for x in some.tables
    ]
    gaps = options.missing_labels
    return {
        "undirected": bool(undirected),
        "missing_labels": None if gaps is None else list(gaps),
        "tables": {x.source.names[0]: x.record() for x in columns},
        "nodes": {type_ or "": some.record() for type_, some in nodes.items()},
        "edges": {x.columns.source.names[0]: x.record() for x in edges},
    }
