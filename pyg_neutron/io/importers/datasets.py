"""Datasets that are objects already: PyG's, and those of the `ogb` package."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Batch, Data, Dataset, HeteroData, TemporalData

from .blocks import warn

# What `ogb` calls attributes, without the `_dict` of those that it keeps by type.
OGB_NAMES = {"node_feat": "x", "node_label": "y", "edge_feat": "edge_attr"}
FAMILIES = {
    "Planetoid": ("Cora", "CiteSeer", "PubMed"),
    "Amazon": ("Photo", "Computers"),
    "Coauthor": ("CS", "Physics"),
    "HeterophilousGraphDataset": (
        "Roman-empire",
        "Amazon-ratings",
        "Minesweeper",
        "Tolokers",
        "Questions",
    ),
}
# These have datasets with the names of others', such as Cora.
SHARED_NAMES = ("AttributedGraphDataset", "CitationFull", "CoraFull")


def locate(name: str, root: str | os.PathLike[str]) -> Any:
    """The folder of an OGB dataset, or one of PyG's datasets, which PyG may download."""
    from torch_geometric import datasets

    if name.startswith("ogbn-"):
        short, usual = name.removeprefix("ogbn-"), name.replace("-", "_")
        for folder in (usual, f"{usual}_pyg", name, short, f"{short}-bin"):
            if Path(root, folder, "raw").is_dir():
                return Path(root, folder)
        raise ValueError(f"{Path(root, usual)} does not exist. Download {name} and unpack it there")
    known = {x.lower(): f"{kind}/{x}" for kind, names in FAMILIES.items() for x in names}
    kind, *rest = known.get(name.lower(), name).split("/", 1)
    if kind not in datasets.__all__:
        raise ValueError(
            f"There is no dataset {name!r}. Names are like Cora, ogbn-arxiv, or a class of "
            "torch_geometric.datasets and its name, as in WebKB/Texas"
        )
    try:
        family = getattr(datasets, kind)
        return family(os.fspath(_own_folder(family, Path(root), rest)), *rest)
    except (TypeError, AssertionError, KeyError) as error:
        raise ValueError(
            f"PyG cannot open {name!r} ({error!r}). Check the name, or give the dataset to "
            "pyg_neutron.convert"
        ) from error


def _own_folder(family: Any, root: Path, name: list[str]) -> Path:
    """Many classes keep their files in the root, where another would take them for its own."""
    kind = family.__name__
    has_subfolder = family.processed_dir is not Dataset.processed_dir and bool(name)
    if (has_subfolder and kind not in SHARED_NAMES) or root.resolve().name.lower() == kind.lower():
        return root
    folder = root / kind if has_subfolder else root.joinpath(kind, *name)
    if not folder.exists() and (root / "raw").is_dir():
        warn(
            f"{kind} is kept in {folder}. If {root / 'raw'} holds its download, stop, and move "
            "that folder there"
        )
    return folder


def as_data(source: Any) -> Data | HeteroData:
    """One graph. Several become their disjoint union, with `batch` and `ptr`."""
    if hasattr(source, "get_idx_split") and len(source) == 1:
        return _from_ogb(source[0], source.get_idx_split())
    if isinstance(source, TemporalData):
        return Data(edge_index=source.edge_index, num_nodes=source.num_nodes, **source.to_dict())
    if isinstance(source, Data | HeteroData):
        return source
    listed = isinstance(source, torch.utils.data.Dataset | list | tuple)
    graphs = [source[at] for at in range(len(source))] if listed else []
    if not graphs or not all(isinstance(x, Data | HeteroData | TemporalData) for x in graphs):
        raise TypeError(
            "convert takes a file of edges, an OGB folder, a PyG Data, or a dataset with at least "
            f"one graph (got {type(source).__name__})"
        )
    return as_data(graphs[0]) if len(graphs) == 1 else Batch.from_data_list(graphs)


def _from_ogb(item: Any, splits: dict[str, Any]) -> Data | HeteroData:
    if any(isinstance(x, dict) and "edge" in x for x in splits.values()):
        raise ValueError("Of OGB's datasets, convert takes those for node properties (ogbn-)")
    values = item[0] | {"y": item[1]} if isinstance(item, tuple) else item.to_dict()
    values |= {f"{part}_idx": index for part, index in splits.items()}
    typed = "edge_index_dict" in values
    data = HeteroData() if typed else Data()
    for key, value in values.items():
        name = OGB_NAMES.get(key.removesuffix("_dict"), key.removesuffix("_dict"))
        by_type = value if typed and isinstance(value, dict) else {None: value}
        for kind, x in by_type.items() if not key.startswith("__") else ():
            if name == "num_nodes" and x is not None:
                x = int(x)
            elif hasattr(x, "__array__") and not isinstance(x, torch.Tensor):
                x = torch.from_numpy(x if x.flags.writeable else x.copy())
                if name == "y":  # As `ogb` gives them to PyG.
                    x = x.long() if (x == x.long()).all() else x.float()
            if x is not None:
                (data if kind is None else data[kind])[name] = x
    return data
