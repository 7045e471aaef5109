"""OGB's node-property folders, as they are unpacked. Needs no `ogb`, and writes nothing there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..store import StoreWriter
from .blocks import Reading, Table
from .datasets import OGB_NAMES
from .edge_spool import EdgeSpool
from .formats.arrays import ArrayBlock, ArrayTable, members
from .formats.text import Text
from .ids import Positions, declare_nodes
from .spool import Spool, label_blocks, tensors

# The files of ogbn-products and ogbn-proteins hold each edge one way, and `ogb` adds the other.
# The name of the split tells them apart from the rest, whatever the folder is called.
BOTH_WAYS = ("sales_ranking", "species")
Tables = dict[str, Table]  # By OGB's name for the attribute.


def convert_ogb(folder: Path, store: StoreWriter, reading: Reading, undirected: bool) -> None:
    raw, splits = folder / "raw", [x for x in sorted(folder.glob("split/*")) if x.is_dir()]
    counts: dict[Any, int]
    nodes: dict[Any, Tables]
    edges: dict[Any, Tables]
    if (raw / "data.npz").exists():
        archives = [path for path in (raw / "data.npz", raw / "node-label.npz") if path.exists()]
        names = [(path, name) for path in archives for name in members(path)]
        found: Tables = {n: ArrayTable(path, reading, n, n == "edge_index") for path, n in names}
        nodes = edges = {None: found}
        counts = {None: _count(_need(found, "num_nodes_list", raw))}
    elif (raw / "triplet-type-list.csv.gz").exists():
        table = Text.with_header(raw / "num-node-dict.csv.gz", reading, True)
        counts = {kind: _count(table, at) for at, kind in enumerate(table.names or ())}
        nodes = {
            kind: _tables(raw / f"node-feat/{kind}", reading)
            | _tables(raw / f"node-label/{kind}", reading)
            for kind in counts
        }
        listed = Text.with_header(raw / "triplet-type-list.csv.gz", reading, False)
        columns = ([x.texts(at).tolist() for at in range(listed.width)] for x in listed.blocks())
        kinds = sorted(row for cells in columns for row in zip(*cells, strict=True))
        if bad := [k for k in kinds if len(k) != 3 or not {k[0], k[2]} <= counts.keys()]:
            raise ValueError(f"{table.path} does not count the nodes of the relation {bad[0]}")
        edges = {kind: _tables(raw / "relations" / "___".join(kind), reading) for kind in kinds}
    elif (raw / "edge.csv.gz").exists():
        nodes = edges = {None: _tables(raw, reading)}
        counts = {None: _count(_need(nodes[None], "num_nodes_list", raw))}
    else:
        raise ValueError(
            f"{folder} is no OGB folder: raw/ has no edge.csv.gz, triplet-type-list.csv.gz or "
            "data.npz. For tables, name the file of edges"
        )
    if len(splits) != 1:
        raise ValueError(f"{folder / 'split'} must hold one folder of splits (found {len(splits)})")
    if undirected and None not in edges:
        raise ValueError(f"'undirected' needs one type of edge, and {folder} has {len(edges)}")

    for kind, count in counts.items():
        declare_nodes(store, kind, count)
    for kind, count in counts.items():
        ids, inner = Positions(count, str(raw)), splits[0] / (kind or "")
        for part in ("train", "valid", "test") if inner.is_dir() else ():
            table = Text.with_header(inner / f"{part}.csv.gz", reading, False)
            index = (ids.find(block, [0])[:, 0] for block in table.blocks())
            store.tensor(kind, f"{part}_idx", tensors(chain([np.empty(0, np.int64)], index)))
        _write_nodes(store, kind, count, nodes[kind], reading)
    for kind, tables in edges.items():
        source, target = kind[::2] if kind else (None, None)
        size = counts[source], counts[target]
        both_ways = kind is None and splits[0].name in BOTH_WAYS
        _read_edges(tables, size, raw, reading).write(store, kind, size, both_ways, undirected)


def _tables(folder: Path, reading: Reading) -> Tables:
    """The CSV files, under the names that the binary layout has."""
    other = {"edge": "edge_index", "species": "node_species"}
    other |= {f"num_{what}_list": f"num_{what}s_list" for what in ("node", "edge")}
    paths = {x.name.split(".")[0].replace("-", "_"): x for x in sorted(folder.glob("*.csv.gz"))}
    return {
        other.get(name, name): Text.with_header(path, reading, False)
        for name, path in paths.items()
    }


def _need(tables: Tables, name: str, raw: Path) -> Table:
    if name not in tables:
        raise ValueError(f"{raw} is incomplete: it has nothing for {name}")
    return tables[name]


def _count(table: Table, column: int = 0) -> int:
    counts = [n for block in table.blocks() for n in block.integers(column)[:2]]
    if len(counts) != 1:
        raise ValueError(f"{table.path} must describe one graph, as in OGB's node datasets (ogbn-)")
    return int(counts[0])


def _values(table: Table, name: str, count: int, what: str) -> Iterator[np.ndarray]:
    """Arrays keep their type. Text gives floats for features, and else integers where it can."""
    columns, rows = range(len(table.sample)), 0
    whole = all(re.fullmatch(r"-?\d+", cell) for cells in table.sample for cell in cells)
    for block in table.blocks():
        rows += len(block)
        if isinstance(block, ArrayBlock) and isinstance(table, ArrayTable):
            yield block.cells.reshape(len(block), *table.shape[1:])
        elif name == "node_label":
            yield block.numbers(columns, np.float64, gaps=None)
        elif whole and name not in OGB_NAMES:
            yield np.stack([block.integers(at) for at in columns], 1)
        else:
            yield block.numbers(columns, np.float32)
    if rows != count or not rows:
        raise ValueError(f"{table.path} has {rows} rows, but there are {count} {what}")


def _spooled(blocks: Iterator[np.ndarray], reading: Reading) -> Spool:
    spool = None
    for block in blocks:
        spool = spool or Spool(reading, block.dtype)
        spool.append(block)
    assert spool is not None
    return spool


def _write_nodes(
    store: StoreWriter, kind: Any, count: int, tables: Tables, reading: Reading
) -> None:
    for name, table in tables.items():
        if name.startswith("node_"):
            values = _values(table, name, count, "nodes")
            if name == "node_label":
                values = label_blocks(_spooled(values, reading), None, None)
            store.tensor(kind, OGB_NAMES.get(name, name), tensors(values))


def _read_edges(tables: Tables, size: tuple[int, int], raw: Path, reading: Reading) -> EdgeSpool:
    edges, table = EdgeSpool(reading), _need(tables, "edge_index", raw)
    count = _count(_need(tables, "num_edges_list", raw))
    if count and len(table.sample) != 2:
        raise ValueError(f"{table.path} must have two columns (found {len(table.sample)})")
    for block in table.blocks():
        ends = [Positions(limit, str(raw)).find(block, [at]) for at, limit in enumerate(size)]
        edges.pairs.append(np.concatenate(ends, 1, dtype=np.int32))
    if edges.pairs.rows != count:
        raise ValueError(f"{table.path} has {edges.pairs.rows} rows, but there are {count} edges")
    for name, table in tables.items():
        if name.startswith("edge_") and name != "edge_index":
            values = _values(table, name, count, "edges")
            edges.attributes[OGB_NAMES.get(name, name)] = _spooled(values, reading)
    return edges
