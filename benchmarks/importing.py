"""The time and memory of `convert` on tables, beside pandas."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

import pyg_neutron as pn

from harness import Job, Meter, Suite

BUDGET = "128MiB"
CASES = {  # The format; the nodes, features and edges; and the options.
    "CSV, sparse integer ids": ("integer.csv", (400_000, 64, 12_000_000), {}),
    "The same, a tenth": ("integer.csv", (40_000, 64, 1_200_000), {}),
    "The same with pandas": ("integer.csv", (400_000, 64, 12_000_000), None),
    "CSV, text ids, undirected, scaled": (
        "text.csv",
        (400_000, 64, 12_000_000),
        {"undirected": True, "scale": True},
    ),
    "Parquet, sparse integer ids": ("integer.parquet", (400_000, 64, 12_000_000), {}),
    "Parquet, with an unused text": ("notes.parquet", (100_000, 4, 100_000), {}),
    **{
        f"{name}, {width:,} columns": (f"integer.{name.lower()}", (2000, width, 2000), {})
        for name in ("CSV", "Parquet")
        for width in (1000, 10_000)
    },
}


def files_of(case, folder):
    ending, sizes, _ = CASES[case]
    return [folder / "-".join([name, *map(str, sizes), ending]) for name in ("edges", "nodes")]


def generate(case, folder):
    if files_of(case, folder)[1].exists():
        return
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    ending, (count, width, edges), _ = CASES[case]
    rng = np.random.default_rng(0)
    ids = rng.choice(10**12, count, replace=False)
    ids = pa.array([f"user{x}" for x in ids] if ending.startswith("text") else ids)
    features = {f"f{at}": rng.standard_normal(count, np.float32) for at in range(width)}
    nodes = {"id": ids, **features, "label": rng.integers(40, size=count)}
    if ending.startswith("notes"):
        nodes["note"] = [f"note {at} " * (1 if at < 300 else 300) for at in range(count)]
    ends = {end: ids.take(rng.integers(count, size=edges)) for end in ("src", "dst")}
    write = pyarrow.csv.write_csv if ending.endswith("csv") else pyarrow.parquet.write_table
    for path, columns in zip(files_of(case, folder), (ends, nodes), strict=True):
        write(pa.table(columns), path)


def with_pandas(edges, nodes, path):
    """The usual way: read everything, map the ids, and save a `Data`. It does not sort."""
    import pandas as pd

    nodes, edges = pd.read_csv(nodes, index_col="id"), pd.read_csv(edges)
    ends = np.stack([nodes.index.get_indexer(edges[end]) for end in edges])
    y, x = torch.tensor(nodes.pop("label").to_numpy()), torch.tensor(nodes.to_numpy(np.float32))
    torch.save(Data(x=x, y=y, edge_index=torch.from_numpy(ends)), path)


def measure(case, folder):
    """Loading Arrow and the kernels counts as part of the conversion."""
    (edges, nodes), options, meter = files_of(case, Path(folder)), CASES[case][2], Meter()
    start, path = meter.now(), Path(folder, "converted")
    if options is None:
        with_pandas(edges, nodes, path.with_suffix(".pt"))
    else:
        pn.convert(edges, path, features=nodes, memory_budget=BUDGET, **options)
    return {"seconds": meter.now() - start, "added": meter.added()}


def jobs(options):
    for case, (_, sizes, _) in CASES.items():
        cells = (case, *(f"{count:,}" for count in sizes))
        yield Job(cells, measure, (case, options.folder), partial(generate, case, options.folder))


SUITES = {"conversion": Suite("Tables | Nodes | Features | Edges", jobs)}
