"""Writes tables, and converts them."""

import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import pyg_neutron as pn

from support import whole


def saved(folder, name, content):
    """Text, bytes, an array, a dict of columns, a `DataFrame`, or a file that exists."""
    if isinstance(content, Path):
        return content
    if isinstance(content, np.ndarray):
        np.save(path := folder / f"{name}.npy", content)
    elif hasattr(content, "to_parquet"):
        content.to_parquet(path := folder / f"{name}.parquet")
    elif isinstance(content, dict):
        pq.write_table(pa.table(content), path := folder / f"{name}.parquet", row_group_size=300)
    else:
        content = content.encode() if isinstance(content, str) else content
        path = folder / (f"{name}.csv" + ".gz" * content.startswith(b"\x1f\x8b"))
        path.write_bytes(content)
    return path


def lists_of(store):
    return {
        key: whole(x).tolist() if torch.is_tensor(x) else list(x)
        for key, x in store.items()
        if key != "num_nodes"
    }


def converted(folder, edges, **options):
    """The graph's attributes as lists."""
    for name in options.keys() & {"nodes", "features", "labels", "splits"}:
        options[name] = saved(folder, name, options[name])
    pn.convert(saved(folder, "edges", edges), folder / "graph", **options)
    return lists_of(pn.FeatureSlicedData.load(folder / "graph"))


def with_warnings(folder, edges, **options):
    """The attributes, with `pairs` for the edges under their ids, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        found = converted(folder, edges, **options)
    ids = found.get("node_id", range(1 << 31))
    found["pairs"] = [(ids[a], ids[b]) for a, b in zip(*found["edge_index"], strict=True)]
    return found, "\n".join(str(x.message) for x in caught if x.category is UserWarning)
