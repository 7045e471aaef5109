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
from ..store import StoreWriter, save_data
from ..store.loading import load_values
from .blocks import SEPARATORS, Reading
from .columns import is_text_file
from .datasets import as_data, locate
from .ogb import convert_ogb
from .tables import convert_tables

File = str | os.PathLike[str]


def convert(
    source: Any,
    path: File,
    *,
    nodes: File | None = None,
    features: File | None = None,
    labels: File | None = None,
    splits: File | None = None,
    num_nodes: int | None = None,
    undirected: bool = False,
    header: bool | Mapping[str, bool] | None = None,
    separator: Mapping[str, str] | None = None,
    missing_labels: Sequence[str] | None = None,
    text_ids: bool | None = None,
    columns: Mapping[str, str | None] | None = None,
    memory_budget: int | str | None = None,
    progress: bool | None = None,
) -> None:
    """Writes the folder `path`, which `FeatureSlicedData.load` opens.

    Every rank must call this, and rank 0 does the work. After an error, `path` is as it was.

    Args:
        source: A table of edges (text, `.parquet` or `.npy`), an unpacked OGB folder, a dataset of
            PyG or of `ogb`, or a `Data`.
        path: A new folder, or a saved graph to replace.
        nodes: A table whose rows are the nodes, in order. By default that is `features`.
        features: A table for `x`. Like `nodes`, it may also have a `label` and a `split` column.
        labels: A table for `y`.
        splits: A table for `train_mask`, `val_mask` and `test_mask`.
        num_nodes: Says that the ids are the numbers from 0 to `num_nodes - 1`.
        undirected: Stores each pair of joined nodes once in each direction.
        header: Whether text tables have a header, by table, as in `{"edges": True}`. A plain
            `True` or `False` is for all of them, and one that looks otherwise is refused.
        separator: What separates the cells of text tables, by table, as in `{"edges": ","}`.
        missing_labels: The texts that mean no label, beside an empty cell. By default `NA` and
            the like.
        text_ids: Whether ids are text rather than integers. By default the first rows decide.
        columns: Names of columns by their role, such as `{"source": "buyer", "label": "topic"}`.
            `{"id": None}` says that no column holds ids.
        memory_budget: What the conversion may use, as bytes or as text like `"2GiB"`.
        progress: Whether to show progress bars. By default they appear on a terminal.
    """
    files = {"nodes": nodes, "features": features, "labels": labels, "splits": splits}
    options: dict[str, Any] = {"num_nodes": num_nodes, "header": header, "text_ids": text_ids}
    options |= {"columns": columns, "separator": separator, "missing_labels": missing_labels}
    given = [name for name, value in (files | options).items() if value is not None]
    progress = bool(sys.stderr and sys.stderr.isatty()) if progress is None else progress
    group = ranks_of(source) if isinstance(source, Data | HeteroData) else Group.join()
    data = None
    with Agreement(group, "convert") as agreement:
        agreement.require({"'path'": os.fspath(path)})
    with Agreement(group, "convert"):
        if not isinstance(source, str | os.PathLike):
            _refuse(given + ["undirected"] * undirected, "a dataset, which has its own transforms")
            data = as_data(source)
        elif group.rank == 0:
            if is_folder := Path(source).is_dir():
                _refuse(given, f"the folder {source}")
            with StoreWriter(path, memory_budget, progress) as store:
                reading = Reading(store.block_bytes, store.scratch, progress)
                if is_folder:
                    convert_ogb(Path(source), store, reading, undirected)
                else:
                    paths = {kind: Path(file) for kind, file in files.items() if file is not None}
                    _set_options(reading, {"edges": Path(source)} | paths, options)
                    convert_tables(
                        Path(source), paths, store, reading, num_nodes, text_ids, undirected
                    )
    if data is not None:
        divided = any(isinstance(x, NodeTensor) for x in attributes(data).values())
        writers = ranks_of(data) if divided else ALONE
        with Agreement(group, "convert"):
            if divided or group.rank == 0:
                save_data(data, path, memory_budget, progress and group.rank == 0, writers)


def _set_options(reading: Reading, paths: dict[str, Path], options: dict[str, Any]) -> None:
    header, separator, missing = (options[x] for x in ("header", "separator", "missing_labels"))
    texts = [kind for kind, path in paths.items() if is_text_file(path)]
    if isinstance(header, Mapping):
        reading.headers = dict(header)
    elif header is not None and len(texts) == 1:
        reading.headers = {texts[0]: bool(header)}
    elif header is not None:
        reading.header = bool(header)
    for name, given, allowed in [
        ("header", reading.headers, (True, False)),
        ("separator", separator or {}, SEPARATORS),
    ]:
        items = given.items() if isinstance(given, Mapping) else [(None, None)]
        if any(kind not in paths or value not in allowed for kind, value in items):
            raise ValueError(
                f"'{name}' must map tables ({', '.join(paths)}) to one of {allowed} (got {given!r})"
            )
    reading.separators, reading.columns = dict(separator or {}), dict(options["columns"] or {})
    reading.missing_labels = [missing] if isinstance(missing, str) else missing


def open_dataset(name: str, root: File) -> Data | HeteroData:
    """A dataset by its name, whole and with its splits. It does not communicate."""
    if not isinstance(found := locate(name, root), Path):
        return as_data(found)
    with tempfile.TemporaryDirectory() as path:  # Mapped files outlive their names.
        with StoreWriter(path) as store:
            convert_ogb(found, store, Reading(store.block_bytes, store.scratch), False)
        values, counts = load_values(path, ALONE, None)
    data = Data() if None in counts else HeteroData()
    for (kind, key), x in (values | {(k, "num_nodes"): n for k, n in counts.items()}).items():
        (data if kind is None else data[kind])[key] = x.local() if isinstance(x, NodeTensor) else x
    return data


def _refuse(options: list[str], what: str) -> None:
    if options:
        raise ValueError(f"The option '{options[0]}' is for tables, and does not apply to {what}")
