"""What the user said about the tables, and which of it is meant for which table."""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .blocks import Table
from .names import EDGE_ROLES, MASKS, NODE_ROLES, ROLES, plain, usual_role

SEPARATORS = ("\t", ";", "|", ",", " ")
NODE_TABLES = ("nodes", "features", "labels", "splits")
Column = str | int  # A name, or a position from 0.
_HOMES = {"label": "labels", "split": "splits"} | dict.fromkeys(MASKS, "splits")


@dataclass
class Options:
    """The arguments of `convert` that concern tables. `like` is what an earlier one recorded."""

    num_nodes: int | Mapping[str, int] | None = None
    undirected: bool = False
    header: bool | Mapping[str, bool] | None = None
    separator: Mapping[str, str] | None = None
    missing_labels: Sequence[str] | None = None
    text_ids: bool | None = None
    columns: Mapping[str, Column | None] | None = None
    keep: Sequence[Column] | None = None
    drop: Sequence[Column] | None = None
    categories: Sequence[Column] | None = None
    fill: float | str | None = None
    scale: bool = False
    like: dict[str, Any] | None = None
    sources: list[Source] = field(default_factory=list)
    end_names: set[tuple[str | None, str]] = field(default_factory=set)  # With their node types.
    matched: set[tuple[str, Column]] = field(default_factory=set)

    def __post_init__(self) -> None:
        for name in ("missing_labels", "keep", "drop", "categories"):
            if isinstance(value := getattr(self, name), Column):
                setattr(self, name, [value])
        is_number = isinstance(self.fill, int | float) and math.isfinite(self.fill)
        if self.fill not in (None, "mean") and not is_number:
            raise ValueError(f"'fill' must be 'mean' or a number (got {self.fill!r})")
        if self.like is not None and self.missing_labels is None:
            self.missing_labels = self.like["missing_labels"]
        if self.like is not None and (self.keep or self.categories or self.scale):
            raise ValueError(
                "The features are encoded as they were before, so leave out 'keep', 'categories' "
                "and 'scale'"
            )
        for key, column in (self.columns or {}).items():
            if (role := key.rpartition(".")[2]) not in ROLES:
                raise ValueError(
                    f"{role!r} is no role of a column. The roles are {', '.join(ROLES)}"
                )
            if not isinstance(column, Column | None):
                raise TypeError(f"The {role} must be a name, a position or None (got {column!r})")

    def add_tables(self, edges: Mapping[Any, Any], tables: Mapping[str, Any]) -> None:
        """`edges` has the files by edge type, and `tables` has those of the nodes by their kind."""
        self.sources = [Source(Path(file), "edges", type_, self) for type_, file in edges.items()]
        for kind, given in tables.items():
            files = self.by_type(kind, given)
            self.sources += [Source(Path(x), kind, type_, self) for type_, x in files.items()]
        known = dict.fromkeys(name for source in self.sources for name in source.names)
        headers = self.header if isinstance(self.header, Mapping) else {}
        for name, given, allowed in [
            ("header", headers, (True, False)),
            ("separator", self.separator or {}, SEPARATORS),
        ]:
            items = given.items() if isinstance(given, Mapping) else [(None, None)]
            if any(table not in known or value not in allowed for table, value in items):
                raise ValueError(
                    f"'{name}' must map tables ({', '.join(known)}) to one of {allowed} "
                    f"(got {given!r})"
                )
        for key in self.columns or {}:
            if "." in key and key.rpartition(".")[0] not in known:
                raise ValueError(f"{key!r} names no table. The tables are {', '.join(known)}")

    def by_type(self, name: str, given: Any) -> dict[Any, Any]:
        """An option that a typed graph takes for each node type."""
        is_typed = self.sources[0].type is not None
        if given is None or isinstance(given, Mapping) == is_typed:
            return {} if given is None else dict(given) if is_typed else {None: given}
        if is_typed:
            example = {self.sources[0].type[0]: os.fspath(given) if name in NODE_TABLES else given}
            raise ValueError(
                f"The graph has node types, so give '{name}' by type, as in {name}={example} "
                f"(--{name.replace('_', '-')} TYPE=...)"
            )
        raise ValueError(
            f"'{name}' is given by node type, so the edges need types too. Pass "
            "node_types=('user', 'item') (--node-types user,item)"
        )

    def check_matched(self, tables: Sequence[Table]) -> None:
        """Refuses a name or a position that is in no table."""
        asked = [(f"the {key}", x) for key, x in (self.columns or {}).items() if x is not None]
        for name in ("keep", "drop", "categories"):
            asked += [(repr(name), column) for column in getattr(self, name) or ()]
        for purpose, column in asked:
            if (purpose, column) not in self.matched:
                names = [name for table in tables for name in table.names or ()]
                found = ", ".join(names[:12]) or "none has a header, and positions count from 0"
                if str(column).isdigit() and len(tables) > 1:
                    example = f"{self.sources[-1].names[0]}.{column}"
                    found += f". A position may need its table, as in {example}"
                raise ValueError(f"No table has a column {column!r} for {purpose} (found: {found})")


@dataclass
class Source:
    """One table: its file, its `kind` (`edges` or one of `NODE_TABLES`), and its type."""

    path: Path
    kind: str
    type: Any = None
    options: Options = field(default_factory=Options)

    @property
    def names(self) -> list[str]:
        """What options may call this table. The first is its own."""
        if self.type is None:
            return [self.kind]
        if self.kind == "edges":
            return [",".join(self.type), self.type[1], "edges"]
        return [f"{self.type}.{self.kind}", self.type, self.kind]

    def said(self, option: Any) -> Any:
        """This table's entry of an option that goes by table."""
        by_table = option if isinstance(option, Mapping) else {}
        return next((by_table[name] for name in self.names if name in by_table), None)

    @property
    def earlier(self) -> dict[str, Any]:
        """What the conversion that this one is `like` recorded about this table."""
        tables, name = (self.options.like or {}).get("tables", {}), self.names[0]
        other = {"nodes": "features", "features": "nodes"}.get(self.kind, self.kind)
        return tables.get(name) or tables.get(name.removesuffix(self.kind) + other) or {}

    def chosen(self) -> dict[str, tuple[str, Column | None]]:
        """For each role that the user gave to a column here, their key and that column."""
        found: dict[str, tuple[str, Column | None]] = {}
        columns = self.options.columns or {}
        for role in EDGE_ROLES if self.kind == "edges" else NODE_ROLES:
            keys = [*(f"{name}.{role}" for name in self.names), role]
            for key in [key for key in keys if key in columns][:1]:
                found[role] = (key, columns[key])
        return found

    def role_of(self, name: str) -> str | None:
        """What a column of this name holds. A role that the user gave away has no usual names."""
        chosen = self.chosen()
        for role, (_, column) in chosen.items():
            if isinstance(column, str) and not column.isdigit() and plain(column) == plain(name):
                return role
        usual = usual_role(name)
        return None if usual in chosen else usual

    def roles(self, table: Table) -> dict[str, int | None]:
        """The roles that the user or an earlier conversion settled. `None` is no column."""
        found: dict[str, int | None] = {}
        for role, (key, column) in self.chosen().items():
            has_home = any(x.kind == _HOMES.get(role) for x in self.options.sources)
            by_position = key != role or not has_home or self.kind == _HOMES[role]
            by_position &= key != "time" or self.kind == "edges"
            found[role] = None if column is None else find(table, column, by_position)
            if column is not None and found[role] is not None:
                self.options.matched.add((f"the {key}", column))
            elif column is not None and role in ("id", "time"):
                del found[role]  # It is another table's.
        for role, column in self._earlier_roles(table).items():
            is_comparable = isinstance(column, str) == (table.names is not None)
            at = find(table, column) if column is not None and is_comparable else None
            is_free = at is not None and at not in found.values()
            if role not in self.chosen() and (column is None or is_free):
                found[role] = at
        taken = [at for at in found.values() if at is not None]
        if twice := [at for at in taken if taken.count(at) > 1]:
            raise ValueError(f"{table.path}: {table.title(twice[0])} was given two roles")
        return found

    def _earlier_roles(self, table: Table) -> dict[str, Column | None]:
        """Without the header that the earlier table had, the ends are at the same positions."""
        roles, ends = self.earlier.get("roles", {}), self.earlier.get("ends")
        if table.names is not None or ends is None or not self.earlier["header"]:
            return roles
        if len(table.sample) != self.earlier["width"] and ends != [0, 1] and not self.chosen():
            raise ValueError(
                f"{table.path} has no header, and other columns than the earlier table. Choose the "
                f"ends, as in {self.how_to_choose(table, source=0, target=1)}"
            )
        return roles | {"source": ends[0], "target": ends[1]}

    def select(self, option: str, table: Table) -> list[int]:
        """This table's columns among `keep`, `drop` or `categories`."""
        found = []
        for given in getattr(self.options, option) or ():
            own = [str(given).removeprefix(f"{name}.") for name in self.names]
            column = next((x for x in own if x != str(given)), given)
            is_alone = column != given or len(self.options.sources) == 1
            if (at := find(table, given, is_alone)) is None and column != given:
                at = find(table, column)
            if at is not None:
                self.options.matched.add((repr(option), given))
                found.append(at)
            elif not is_alone and isinstance(given, int):
                example = f"{self.options.sources[-1].names[0]}.{given}"
                raise ValueError(f"A position in '{option}' needs its table, as in {example!r}")
        return found

    def how_to_choose(self, table: Table, **roles: int | None) -> str:
        """The option and the flags that give these columns their roles."""
        given: dict[str, Column | None] = {}
        for role, at in roles.items():
            is_shared = self.type is not None or role == "time"
            key = f"{self.names[0]}.{role}" if is_shared else role
            given[key] = None if at is None else table.name(at)
        pairs = [f"{key}={'' if name is None else name}" for key, name in given.items()]
        return f"columns={given} ({' '.join(f'--column {shlex.quote(x)}' for x in pairs)})"

    def how_to(self, option: str, table: Table, at: int) -> str:
        """The option and the flag that put a column into `keep`, `drop` or `categories`."""
        name = table.name(at)
        name = name if isinstance(name, str) else f"{self.names[0]}.{name}"
        flag = "category" if option == "categories" else option
        return f"{option}={[name]} (--{flag} {shlex.quote(name)})"


def find(table: Table, column: Column, by_position: bool = True) -> int | None:
    """A column by its exact name, by its name in any case and punctuation, or by its position."""
    names = table.names or []
    if isinstance(column, str):
        found = [at for at, name in enumerate(names) if name == column]
        found = found or [at for at, name in enumerate(names) if plain(name) == plain(column)]
        if len(found) > 1:
            raise ValueError(
                f"{table.path}: the columns at positions {found[0]} and {found[1]} are both called "
                f"{column!r}. Give the position"
            )
        if found or not column.isdigit():
            return found[0] if found else None
    width = len(table.sample)
    return int(column) % width if by_position and -width <= int(column) < width else None
