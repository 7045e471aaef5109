"""A graph from a table of edges and tables of nodes."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..export import unguarded
from ..store import StoreWriter
from .blocks import MISSING, NAMES, Block, Reading, Table, is_number, plain
from .columns import MASKS, SPLITS, are_texts, edge_columns, is_index, node_columns, open_table
from .ids import Ids, Positions, declare_nodes
from .spool import EdgeSpool, Spool, label_blocks, tensors

MAX_CLASSES = 1 << 16


class NodeTable:
    """Reads one table, and later writes its columns in the order of the nodes."""

    def __init__(self, path: Path, kind: str, reading: Reading) -> None:
        self.table, self.kind = open_table(path, kind, reading), kind
        self.columns = node_columns(self.table, kind, reading)
        self.x, self.y = Spool(reading, np.float32), Spool(reading, np.float64, (1,))
        self.splits = Spool(reading, np.float32)
        self.classes: dict[str, int] = {}
        given = reading.missing_labels
        self.gaps = MISSING if given is None else ("", *map(str.lower, given))
        self.guessed: set[str] = set()  # The words that were taken for no label.
        self.is_numeric: bool | None = None  # Of the labels. It stays open while all are missing.
        label = self.columns.get("label", [])
        if label[1:] or any(
            x.lower() not in MISSING for at in label for x in self.table.sample[at]
        ):
            self.is_numeric = self.table.is_numeric(label[0])
        self.count, self.row_of = 0, np.empty(0, np.int32)

    def load(self, store: StoreWriter, ids: Ids | Positions | None, is_first: bool) -> None:
        """Features that are in the order of the nodes go straight to the store."""
        if "x" in self.columns and (is_first or "id" not in self.columns):
            store.tensor(None, "x", tensors(self._read(ids)))
        else:
            for x in self._read(ids):
                self.x.append(x)

    def _read(self, ids: Ids | Positions | None) -> Iterator[np.ndarray]:
        """Yields the features, and keeps the rest."""
        for block in self.table.blocks():
            if ids is not None and "id" in self.columns:
                self._place(block, ids.find(block, self.columns["id"])[:, 0], ids.count)
            if "label" in self.columns:
                self.y.append(self._labels(block, self.columns["label"]))
            if self._masks:
                self.splits.append(self._splits(block))
            self.count += len(block)
            if "x" in self.columns:
                yield block.numbers(self.columns["x"], np.float32)
        if not self.count:
            raise ValueError(f"{self.table.path} has no rows")

    @property
    def _masks(self) -> list[str]:
        return [name for name in MASKS if name in self.columns or "split" in self.columns]

    def _grow(self, count: int) -> None:
        if (before := len(self.row_of)) < count:
            self.row_of.resize(count + before // 4, refcheck=False)
            self.row_of[before:] = -1

    def _place(self, block: Block, nodes: np.ndarray, count: int) -> None:
        self._grow(count)
        rows, again = np.arange(self.count, self.count + len(nodes)), self.row_of[nodes] >= 0
        self.row_of[nodes[::-1]] = rows[::-1]
        advice = "" if self.table.names else ". If it holds no ids, pass columns={'id': None} "
        advice += "(--column id=)" * bool(advice)
        again |= self.row_of[nodes] != rows
        block.check(again, self.columns["id"][0], f"is the id of an earlier row{advice}")

    def _labels(self, block: Block, columns: list[int]) -> np.ndarray:
        if self.is_numeric is None and (cells := block.filled(columns[0], self.gaps)) != []:
            self.is_numeric = cells is None or 2 * sum(map(is_number, cells)) >= len(cells)
        if self.is_numeric:
            return block.numbers(columns, np.float64, missing=True)
        coded = unguarded(block.texts(columns[0])).dictionary_encode()
        names = coded.dictionary.to_pylist()
        if self.gaps is MISSING:
            self.guessed |= {name for name in names if name and name.lower() in MISSING}
        numbers = [
            np.nan if x.lower() in self.gaps else self.classes.setdefault(x, len(self.classes))
            for x in names
        ]
        out = np.array(numbers, np.float64)[coded.indices.to_numpy()]
        block.check(out >= MAX_CLASSES, columns[0], f"is past the limit of {MAX_CLASSES} classes")
        return out[:, None]

    def _check_gaps(self) -> None:
        """`NA` is R's missing value, and also North America and Namibia."""
        word = min(self.guessed)
        message = (
            f"{self.table.path}: the label {word!r} may be a class, or mean that there is none. "
            f"Pass missing_labels=[] or missing_labels=[{word!r}] (--missing-label=, "
            f"--missing-label={word})"
        )
        if word == "NA" and any(re.fullmatch("[A-Z]{2}", name) for name in self.classes):
            raise ValueError(message)
        warnings.warn(f"{message}. It was read as no label", stacklevel=5)

    def _splits(self, block: Block) -> np.ndarray:
        """A bit for each mask."""
        out = np.zeros(len(block), np.int64)
        for at in self.columns.get("split", ()):
            bits = dict.fromkeys(MISSING, 0) | SPLITS
            words = pc.index_in(pc.utf8_lower(block.texts(at)), pa.array(list(bits)))
            words = words.fill_null(-1).to_numpy()
            block.check(words < 0, at, "is not train, val, test or empty")
            out |= np.array(list(bits.values()))[words]
        for bit, name in enumerate(MASKS):
            for at in self.columns.get(name, ()):
                flags = np.nan_to_num(block.numbers([at], np.float32, missing=True)[:, 0])
                block.check((flags != 0) & (flags != 1), at, "is not 0, 1, true or false")
                out |= (flags == 1) << bit
        return out

    def write(self, store: StoreWriter, count: int, order: np.ndarray | None) -> None:
        rows = None
        if "id" in self.columns:
            self._grow(count)
            rows = self.row_of[:count] if order is None else self.row_of[order]
        if self.count != count and (rows is None or self.x.rows):
            why = "no ids" if rows is None else "features"
            raise ValueError(
                f"{self.table.path} has {self.count} rows, but a table with {why} needs one for "
                f"each of the {count} nodes"
            )
        if self.x.rows:
            store.tensor(None, "x", tensors(self.x.take(rows)))
        if "label" in self.columns:
            labels = label_blocks(self.y, rows, -1 if self.y.shape == (1,) else None)
            if self.classes:
                if self.guessed:
                    self._check_gaps()
                names = sorted(self.classes)
                ranks = np.append(np.argsort([self.classes[name] for name in names]), -1)
                labels = (ranks[y] for y in labels)
                store.value(None, "class_names", names)
            store.tensor(None, "y", tensors(y[:, 0] if y.shape[1] == 1 else y for y in labels))
        for name in self._masks:
            bits = (np.nan_to_num(x).astype(np.uint8) for x in self.splits.take(rows))
            store.tensor(None, name, tensors(x & (1 << MASKS.index(name)) > 0 for x in bits))


def convert_tables(
    source: Path,
    paths: dict[str, Path],
    store: StoreWriter,
    reading: Reading,
    num_nodes: int | None,
    text_ids: bool | None,
    undirected: bool,
) -> None:
    table = open_table(source, "edges", reading)
    tables = [NodeTable(path, kind, reading) for kind, path in paths.items()]
    _check_names(reading, [table, *(x.table for x in tables)])
    columns = edge_columns(table, reading)
    _settle_overlaps(tables)
    _warn_unused(table, columns)
    for other in tables:
        _warn_unused(other.table, other.columns)

    # The first table that has a row for each node numbers them.
    first = next((x for x in tables if x.kind in ("nodes", "features")), None)
    first = first or next((x for x in tables if "id" not in x.columns), None)
    declare_nodes(store, None, num_nodes or (first and first.table.rows) or 0)
    ids: Any = None
    if num_nodes is not None:
        ids, first = Positions(num_nodes, "num_nodes"), None
    elif first is None or "id" in first.columns:
        sample, at = (first.table, first.columns["id"]) if first else (table, columns["ends"])
        if text_ids is None:
            text_ids = any(are_texts(sample.sample[column]) for column in at)
        ids = Ids(reading, text_ids, store.budget.total if store.budget else None)
    if first is not None:
        first.load(store, ids, True)
        ids = ids or Positions(first.count, f"the rows of {first.table.path}")
        for column in first.columns.get("id", ()):
            ids.closed = f"column {column + 1} of {first.table.path}"
        declare_nodes(store, None, ids.count)

    edges = _read_edges(table, columns, ids, reading)
    for other in tables:
        if other is not first:
            other.load(store, ids, False)

    count, order, numbers = ids.count, None, None
    declare_nodes(store, None, count)
    if isinstance(ids, Ids):
        order = ids.write(store)
    del ids
    while tables:
        tables.pop().write(store, count, order)
    if order is not None:
        numbers = np.empty(count, np.int32)
        numbers[order] = np.arange(count, dtype=np.int32)
    order = first = other = None  # type: ignore[assignment]  # Sorting needs their memory.
    edges.write(store, None, (count, count), undirected=undirected, numbers=numbers)


def _read_edges(
    table: Table, columns: dict[str, list[int]], ids: Any, reading: Reading
) -> EdgeSpool:
    edges = EdgeSpool(reading)
    edges.attributes = {name: Spool(reading, np.float32) for name in columns if name != "ends"}
    for block in table.blocks():
        edges.pairs.append(ids.find(block, columns["ends"]))
        for name, spool in edges.attributes.items():
            values = block.numbers(columns[name], np.float32)
            spool.append(values.reshape(len(block)) if name == "edge_weight" else values)
    if not edges.pairs.rows:
        raise ValueError(f"{table.path} has no rows")
    return edges


def _check_names(reading: Reading, tables: list[Table]) -> None:
    names = [name for table in tables for name in table.names or ()]
    for role, name in reading.columns.items():
        if role not in NAMES:
            raise ValueError(f"{role!r} is no role of a column. The roles are {', '.join(NAMES)}")
        if name is not None and plain(name) not in map(plain, names):
            found = ", ".join(names[:12]) or "none has a header"
            raise ValueError(f"No table has a column {name!r} for the {role} (found: {found})")


def _settle_overlaps(tables: list[NodeTable]) -> None:
    """Where tables overlap, the one for that purpose counts."""
    homes = {("x",): "features", ("label",): "labels", ("split", *MASKS): "splits"}
    for roles, kind in homes.items():
        holders = [x for x in tables if x.columns.keys() & set(roles)]
        for other in sorted(holders, key=lambda x: x.kind == kind)[:-1]:
            other.columns = {role: at for role, at in other.columns.items() if role not in roles}


def _warn_unused(table: Table, columns: dict[str, list[int]]) -> None:
    used = {at for some in columns.values() for at in some}
    unused = [at for at in range(len(table.sample)) if at not in used and not is_index(table, at)]
    if unused:
        names = [repr(table.names[at]) if table.names else f"column {at + 1}" for at in unused]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        warnings.warn(f"{table.path}: left out {', '.join(names[:8])}{more}", stacklevel=4)
