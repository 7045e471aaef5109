"""The nodes of one type, from their tables."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...graph.topology import MAX_NODES
from ..store import StoreWriter
from .blocks import Block, Reading, Table, warn
from .cells import MISSING, are_texts, filled, is_integer
from .features import Features
from .ids import Ids, Positions, declare_nodes
from .labels import Labels
from .names import MASKS, plain
from .node_roles import SPLITS, NodeColumns
from .options import Options
from .spool import Spool, tensors
from .times import Times


class NodeTable:
    """Reads one table, and later writes its columns in the order of the nodes."""

    def __init__(self, columns: NodeColumns, earlier: dict[str, Any]) -> None:
        self.columns, self.table, self.roles = columns, columns.table, columns.roles
        roles, reading, self.type = self.roles, self.table.reading, columns.source.type
        self.features = Features(columns, earlier.get("x")) if "features" in roles else None
        self.labels = Labels(columns, earlier.get("class_names")) if "label" in roles else None
        self.times = Times(columns) if "time" in roles else None
        self.masks = [name for name in MASKS if name in roles or "split" in roles]
        self.x = Spool(reading, self.features.dtype if self.features else np.float32)
        self.time = Spool(reading, self.times.dtype if self.times else np.int64)
        self.splits = Spool(reading, np.uint8)
        self.count, self.row_of = 0, np.empty(0, np.int32)

    def load(self, store: StoreWriter, ids: Ids | Positions | None, is_first: bool) -> None:
        """Features that are in the order of the nodes go straight to the store."""
        is_in_order = is_first or "id" not in self.roles
        if self.features and is_in_order and not self.features.needs_all_rows:
            store.tensor(self.type, "x", tensors(self.features.encode(self._read(ids))))
        else:
            for x in self._read(ids):
                self.x.append(x)
        if self.features:
            self.features.check()
        if self.labels:
            self.labels.check()

    def _read(self, ids: Ids | Positions | None) -> Iterator[np.ndarray]:
        """Yields the raw features, and keeps the rest."""
        numbers = self.features.numbers if self.features else []
        if len(self.roles.get("label", ())) > 1:
            numbers = numbers + self.roles["label"]
        for block in self.columns.blocks(numbers):
            if ids is not None and "id" in self.roles:
                self._place(block, ids.find(block, self.roles["id"])[:, 0])
            if self.labels:
                self.labels.read(block)
            if self.times:
                self.time.append(self.times.read(block))
            if self.masks:
                self.splits.append(self._splits(block))
            self.count += len(block)
            if self.features:
                yield self.features.read(block)
        if not self.count:
            raise ValueError(f"{self.table.path} has no rows")

    def _grow(self, count: int) -> None:
        if (before := len(self.row_of)) < count:
            self.row_of.resize(count + before // 4, refcheck=False)
            self.row_of[before:] = -1

    def _place(self, block: Block, nodes: np.ndarray) -> None:
        self._grow(int(nodes.max()) + 1)
        rows, again = np.arange(self.count, self.count + len(nodes)), self.row_of[nodes] >= 0
        self.row_of[nodes[::-1]] = rows[::-1]
        again |= self.row_of[nodes] != rows
        if again.any():
            choice = self.columns.source.how_to_choose(self.table, id=None)
            problem = f"is the id of an earlier row. If it holds no ids, pass {choice}"
            block.check(again, self.roles["id"][0], problem)

    def _splits(self, block: Block) -> np.ndarray:
        """A bit for each mask."""
        out = np.zeros(len(block), np.int64)
        for at in self.roles.get("split", ()):
            bits = dict.fromkeys(MISSING, 0) | SPLITS
            words = pc.index_in(pc.utf8_lower(block.texts(at)), pa.array(list(bits)))
            words = words.fill_null(-1).to_numpy()
            block.check(words < 0, at, "is not train, val, test or empty")
            out |= np.array(list(bits.values()))[words]
        for bit, name in enumerate(MASKS):
            for at in self.roles.get(name, ()):
                flags = np.nan_to_num(block.numbers([at], np.float32, gaps=None)[:, 0])
                block.check((flags != 0) & (flags != 1), at, "is not 0, 1, true or false")
                out |= (flags == 1) << bit
        return out

    def write(self, store: StoreWriter, count: int, order: np.ndarray | None) -> None:
        rows = None
        if "id" in self.roles:
            self._grow(count)
            rows = self.row_of[:count] if order is None else self.row_of[order]
        if self.count != count and (rows is None or self.features):
            why = "no ids" if rows is None else "features"
            raise ValueError(
                f"{self.table.path} has {self.count} rows, but a table with {why} needs one for "
                f"each of the {count} nodes"
            )
        if self.features and self.x.rows:
            store.tensor(self.type, "x", tensors(self.features.encode(self.x.take(rows))))
        if self.labels:
            self.labels.write(store, self.type, rows)
        if self.times:
            times = self.times.finish(self.time.take(rows, self.times.absent))
            store.tensor(self.type, "time", tensors(times))
        for name in self.masks:
            bit = 1 << MASKS.index(name)
            store.tensor(self.type, name, tensors(x & bit > 0 for x in self.splits.take(rows, 0)))


class Nodes:
    """The tables of a node type, and the ids that they or the edges give its nodes."""

    ids: Ids | Positions

    def __init__(self, type_: Any, columns: list[NodeColumns], options: Options) -> None:
        self.type, self.options = type_, options
        self.earlier = (options.like or {}).get("nodes", {}).get(type_ or "", {})
        _settle_overlaps(columns)
        _leave_out_labels(columns)
        self.tables = [NodeTable(x, self.earlier) for x in columns]
        # The first table that has a row for each node numbers them.
        whole = [x for x in self.tables if x.columns.kind in ("nodes", "features")]
        self.first = next(iter(whole + [x for x in self.tables if "id" not in x.roles]), None)
        if self.earlier.get("x") and not any(x.features for x in self.tables):
            raise ValueError(
                f"The earlier graph had features{f' for {type_!r}' if type_ else ''}, so this one "
                "needs a table with the same columns (--features)"
            )

    def start(self, store: StoreWriter, reading: Reading, ends: list[tuple[Table, int]]) -> None:
        """Decides what the ids are. `ends` are the columns of edges that hold them."""
        given = self.options.by_type("num_nodes", self.options.num_nodes).get(self.type)
        matrix, end = next(((table, at) for table, at in ends if table.size), (None, 0))
        if given is not None or matrix is not None:
            self.first = None
        first = self.first
        declare_nodes(store, self.type, given or (first and first.table.rows) or 0)
        if given is not None:
            self.ids = Positions(given, "num_nodes", matrix.first_id if matrix else 0)
        elif matrix and matrix.size:
            self.ids = Positions(matrix.size[end], str(matrix.path), matrix.first_id)
        elif first is None:
            self.ids = Ids(reading, self._are_texts(ends))
        elif "id" in first.roles:
            (column,) = first.roles["id"]
            self.ids = Ids(reading, self._are_texts([(first.table, column)]))
            first.load(store, self.ids, True)
            if not reading.dry_run:  # The first edges may name nodes of later rows.
                self.ids.closed = f"column {column + 1} of {first.table.path}"
        else:
            first.load(store, None, True)
            _check_empty_rows(first.table)
            count = MAX_NODES if reading.dry_run else first.count
            self.ids = Positions(count, f"the rows of {first.table.path}")
        if not reading.dry_run:
            declare_nodes(store, self.type, self.ids.count)

    def _are_texts(self, columns: list[tuple[Table, int]]) -> bool:
        """Ids that a file declares as text are integers only if they would be printed alike."""
        if self.options.text_ids is not None:
            return self.options.text_ids
        for table, at in columns:
            cells = table.sample[at]
            if not all(map(is_integer, filled(cells))) if at in table.texts else are_texts(cells):
                return True
        return self.earlier.get("text_ids", False)

    def finish_reading(self, store: StoreWriter) -> None:
        for table in self.tables:
            if table is not self.first:
                table.load(store, self.ids, False)
        self.count = self.ids.count
        if self.first and self.first.table.reading.dry_run and isinstance(self.ids, Positions):
            self.count = self.first.count

    def record(self) -> dict[str, Any]:
        features = next((x.features for x in self.tables if x.features), None)
        labels = next((x.labels for x in self.tables if x.labels), None)
        return {
            "text_ids": isinstance(self.ids, Ids) and self.ids.text,
            "has_unlabelled": labels is not None and labels.labelled < self.count,
            "x": features and features.record(),
            "class_names": labels.classes.names if labels else self.earlier.get("class_names"),
        }

    def write(self, store: StoreWriter) -> np.ndarray | None:
        """Returns the nodes' new numbers, if they have changed since the edges were read."""
        declare_nodes(store, self.type, self.count)
        order = self.ids.write(store, self.type)
        del self.ids, self.first  # Sorting the edges needs their memory.
        while self.tables:
            self.tables.pop().write(store, self.count, order)
        if order is None:
            return None
        numbers = np.empty(self.count, np.int32)
        numbers[order] = np.arange(self.count, dtype=np.int32)
        return numbers


def _settle_overlaps(tables: list[NodeColumns]) -> None:
    """Where tables overlap, the one for that purpose counts."""
    homes = {("features",): "features", ("time",): "features", ("label",): "labels"}
    for roles, kind in (homes | {("split", *MASKS): "splits"}).items():
        holders = [x for x in tables if x.roles.keys() & set(roles)]
        for other in sorted(holders, key=lambda x: x.kind == kind)[:-1]:
            other.roles = {role: at for role, at in other.roles.items() if role not in roles}


def _leave_out_labels(tables: list[NodeColumns]) -> None:
    """A column that has the label's name must not reach the features from another table."""
    labels = {plain(x.name(at)) for x in tables for at in x.roles.get("label", ())}
    for x in (x for x in tables if labels and "features" in x.roles and "label" not in x.roles):
        is_coordinate = "x" in map(plain, x.table.names or ())
        for at in (at for at in x.roles["features"] if at not in x.asked):
            name, title = plain(x.name(at)), x.table.title(at)
            if name and name in labels and not (name == "y" and is_coordinate):
                warn(f"{x.table.path}: left out {title}, which may be the label")
                x.dropped.add(at)
            elif name == "target":
                advice = x.source.how_to("drop", x.table, at)
                warn(f"{x.table.path}: {title} is a feature. If it is the label, pass {advice}")
        x.roles["features"] = [at for at in x.roles["features"] if at not in x.dropped]
        if not x.roles["features"]:
            del x.roles["features"]


def _check_empty_rows(table: Table) -> None:
    """Where rows are numbered, one that is skipped gives all later nodes another's values."""
    if table.empty_row is None:
        return
    place, has_cells = table.empty_row
    message = f"{place}: the empty row may be a node without values, as the table has no ids"
    if has_cells:
        raise ValueError(f"{message}. Remove it, or write NA in its cells")
    if len(table.sample) == 1:
        warn(f"{message}. It was skipped. If it is a node, write NA there")
