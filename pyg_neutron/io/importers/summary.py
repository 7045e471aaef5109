"""Tells the user what a conversion has read."""

from __future__ import annotations

from pathlib import Path

from ..store.manifest import read_manifest
from .edges import EdgeTable
from .nodes import Nodes, NodeTable

LISTED = 6  # Columns for each role.


def summary_of(edges: list[EdgeTable], nodes: list[Nodes]) -> str:
    lines = []
    tables: list[EdgeTable | NodeTable] = [*edges, *(x for some in nodes for x in some.tables)]
    for table in tables:
        lines += _roles(table)
    if edges[0].table.reading.dry_run:
        lines.append("In the first rows alone:")
    for some in nodes:
        labels = [x.labels.summary(some.count) for x in some.tables if x.labels] or ["no labels"]
        lines.append(f"{_prefix(some.type)}{some.count:,} nodes, {labels[0]}")
    for x in edges:
        relations = f" in {len(x.relations.names):,} relations" if x.relations else ""
        first = ", ".join(x.first) + ", ..." * (x.count > len(x.first))
        lines.append(f"{_prefix(x.type)}{x.count:,} edges{relations}: {first}")
    return "\n".join(lines)


def _prefix(type_: str | tuple[str, ...] | None) -> str:
    return "" if type_ is None else f"{type_ if isinstance(type_, str) else ','.join(type_)}: "


def _roles(reader: EdgeTable | NodeTable) -> list[str]:
    columns, table = reader.columns, reader.table
    roles = {role: at for role, at in reader.roles.items() if role != "other times"}
    roles = dict(sorted(roles.items(), key=lambda item: item[1][0]))
    roles["left out"] = sorted([*columns.left_out(), *columns.dropped])
    lines = [f"{table.path}{' (no header)' * (table.names is None and not table.is_typed)}"]
    if isinstance(reader, NodeTable) and "id" not in roles:
        lines.append(f"  {'id':<11}the row numbers")
    for role, found in roles.items():
        names = [x if isinstance(x := table.name(at), str) else f"position {x}" for at in found]
        text = ", ".join(names[:LISTED]) + f" and {len(names) - LISTED:,} more" * (
            len(names) > LISTED
        )
        if role == "features" and reader.features and (notes := reader.features.notes()):
            text += f" ({'; '.join(notes)})"
        lines += [f"  {role:<11}{text}"] * bool(found)
    return lines


def summary_of_store(path: Path) -> str:
    content = read_manifest(path)
    nodes, edges = (sum(entry["count"] for entry in content[key]) for key in ("nodes", "edges"))
    parts = [f"{nodes:,} nodes", f"{edges:,} edges"]
    for entry in content["attributes"]:
        parts.append(entry["name"] + (str(entry["array"]["shape"]) if "array" in entry else ""))
    return f"Wrote {path}: {', '.join(dict.fromkeys(parts))}"
