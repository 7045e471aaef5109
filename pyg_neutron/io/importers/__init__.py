"""`convert`: writes the on-disk form from tables, an OGB folder or a PyG dataset."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_geometric.data import Data, HeteroData

from ...data.attributes import attributes, ranks_of
from ...distributed import ALONE, Group
from ...distributed.agreement import Agreement
from ...tensor import NodeTensor
from ..encodings import encoding_of
from ..store import StoreWriter, save_data
from ..store.loading import load_values
from .blocks import Reading
from .datasets import as_data, locate
from .formats import is_text_file
from .ogb import convert_ogb
from .options import Column, Options
from .summary import summary_of_store
from .tables import convert_tables

File = str | os.PathLike[str]
Files = File | Mapping[str, File]  # One table, or one for each node type.


def convert(
    source: Any,
    path: File,
    *,
    nodes: Files | None = None,
    features: Files | None = None,
    labels: Files | None = None,
    splits: Files | None = None,
    node_types: Sequence[str] | None = None,
    num_nodes: int | Mapping[str, int] | None = None,
    undirected: bool = False,
    header: bool | Mapping[str, bool] | None = None,
    separator: Mapping[str, str] | None = None,
    missing_labels: Sequence[str] | None = None,
    text_ids: bool | None = None,
    columns: Mapping[str, Column | None] | None = None,
    keep: Sequence[Column] | None = None,
    drop: Sequence[Column] | None = None,
    categories: Sequence[Column] | None = None,
    fill: float | str | None = None,
    scale: bool = False,
    like: File | None = None,
    dry_run: bool = False,
    memory_budget: int | str | None = None,
    progress: bool | None = None,
) -> str:
    """Writes the folder `path`, which `FeatureSlicedData.load` opens, and says what it has read.

    Every rank must call this, and rank 0 does the work. After an error, `path` is as it was.

    Args:
        source: A table of edges, a dict of those by edge type, an unpacked OGB folder, a dataset of
            PyG or of `ogb`, or a `Data`. With edge types, each table below is a dict by node type.
        path: A new folder, or a saved graph to replace.
        nodes: A table whose rows are the nodes, in order. By default that is `features`.
        features: A table for `x`. Like `nodes`, it may also have a `label` and a `split` column.
        labels: A table for `y`.
        splits: A table for `train_mask`, `val_mask` and `test_mask`.
        node_types: The types of the sources and the targets in one table, such as
            `("user", "item")`. The relation is `"to"`, unless it is named between them.
        num_nodes: Says that the ids are the numbers from 0 to `num_nodes - 1`.
        undirected: Stores each pair of joined nodes once in each direction.
        header: Whether text tables have a header, by table, as in `{"edges": True}`. A plain
            `True` or `False` is for all of them, and one that looks otherwise is refused.
        separator: What separates the cells of text tables, by table, as in `{"edges": ","}`.
        missing_labels: The texts that mean no label, beside an empty cell. By default `NA` and
            the like.
        text_ids: Whether ids are text rather than integers. By default the first rows decide.
        columns: Columns by their role, as in `{"source": "buyer", "label": 3}`. A column is a name,
            or a position from 0. `{"id": None}` says that no column holds ids.
        keep: The only columns of their table that become features, beside `categories`.
        drop: Columns to leave out. `"edges.note"` and `"edges.2"` are columns of one table.
        categories: Columns that become a feature for each of their values.
        fill: What a missing number among the features becomes: `"mean"`, or a number.
        scale: Gives each number among the features the mean 0 and the deviation 1.
        like: A converted graph, or a run of `train`. The tables are read and encoded as its were.
        dry_run: Reads only the first rows of the tables, and writes nothing.
        memory_budget: What the conversion may use, as bytes or as text like `"2GiB"`.
        progress: Whether to show progress bars. By default they appear on a terminal.

    Returns:
        A summary to print: each column's role, the counts, and the first edges.
    """
    tables = {"nodes": nodes, "features": features, "labels": labels, "splits": splits}
    options: dict[str, Any] = {"num_nodes": num_nodes, "header": header, "text_ids": text_ids}
    options |= {"columns": columns, "separator": separator, "missing_labels": missing_labels}
    options |= {"keep": keep, "drop": drop, "categories": categories, "fill": fill}
    others = {
        "node_types": node_types,
        "like": like,
        "scale": scale or None,
        "dry_run": dry_run or None,
    }
    given = [name for name, value in (tables | options | others).items() if value is not None]
    progress = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    group = ranks_of(source) if isinstance(source, Data | HeteroData) else Group.join()
    data, summary = None, ""
    with Agreement(group, "convert") as agreement:
        agreement.require({"'path'": os.fspath(path)})
    with Agreement(group, "convert"):
        if not isinstance(source, str | os.PathLike) and not (
            isinstance(source, Mapping) and source
        ):
            _refuse(given + ["undirected"] * undirected, "a dataset, which has its own transforms")
            data = as_data(source)
        elif group.rank == 0 and not isinstance(source, Mapping) and Path(source, "raw").is_dir():
            _refuse(given, f"the folder {source}")
            with StoreWriter(path, memory_budget, progress) as store:
                convert_ogb(Path(source), store, _reading(store), undirected)
        elif group.rank == 0:
            earlier = None if like is None else encoding_of(like)
            chosen = Options(**options, undirected=undirected, scale=scale, like=earlier)
            chosen.add_tables(_by_edge_type(source, node_types), tables)
            summary = _from_tables(chosen, None if dry_run else path, memory_budget, progress)
    if data is not None:
        divided = any(isinstance(x, NodeTensor) for x in attributes(data).values())
        writers = ranks_of(data) if divided else ALONE
        with Agreement(group, "convert"):
            if divided or group.rank == 0:
                save_data(data, path, memory_budget, progress and group.rank == 0, writers)
    with Agreement(group, "convert"):
        if group.rank == 0:
            last = "Nothing was written" if dry_run else summary_of_store(Path(path))
            summary = f"{summary}\n{last}".lstrip()
    return group.share_object(summary)[0]


def _by_edge_type(source: Any, node_types: Sequence[str] | None) -> dict[Any, Any]:
    if not isinstance(source, Mapping):
        source = {node_types: source} if node_types is None else {_edge_type(node_types): source}
        return dict(source)
    if node_types is not None:
        raise ValueError("The edge types name the node types already, so leave out 'node_types'")
    return {_edge_type(type_): file for type_, file in source.items()}


def _edge_type(given: Any) -> tuple[str, ...]:
    names = list(given) if isinstance(given, list | tuple) else []
    if len(names) not in (2, 3) or not all(isinstance(name, str) and name for name in names):
        raise ValueError(
            f"An edge type is like ('user', 'item') or ('user', 'rates', 'item') (got {given!r})"
        )
    return (names[0], "to", names[1]) if len(names) == 2 else tuple(names)


def _from_tables(options: Options, path: File | None, budget: Any, progress: bool) -> str:
    """Without a `path`, this is a dry run."""
    texts = [source for source in options.sources if is_text_file(source.path)]
    if isinstance(options.header, bool) and len(texts) == 1:
        options.header = {texts[0].names[0]: options.header}
    if path is not None:
        with StoreWriter(path, budget, progress) as store:
            return convert_tables(options, store, _reading(store))
    with tempfile.TemporaryDirectory() as folder, StoreWriter(folder, budget) as store:
        return convert_tables(options, store, _reading(store, dry_run=True))


def _reading(store: StoreWriter, dry_run: bool = False) -> Reading:
    budget = None if store.budget is None else store.budget.total
    return Reading(store.block_bytes, store.scratch, store.progress, budget, dry_run)


def open_dataset(name: str, root: File) -> Data | HeteroData:
    """A dataset by its name, whole and with its splits. It does not communicate."""
    if not isinstance(found := locate(name, root), Path):
        return as_data(found)
    with tempfile.TemporaryDirectory() as path:  # Mapped files outlive their names.
        with StoreWriter(path) as store:
            convert_ogb(found, store, _reading(store), False)
        values, counts = load_values(path, ALONE, None)
    data = Data() if None in counts else HeteroData()
    for (kind, key), x in (values | {(k, "num_nodes"): n for k, n in counts.items()}).items():
        (data if kind is None else data[kind])[key] = x.local() if isinstance(x, NodeTensor) else x
    return data


def _refuse(options: list[str], what: str) -> None:
    if options:
        raise ValueError(f"The option '{options[0]}' is for tables, and does not apply to {what}")
