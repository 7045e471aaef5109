"""Time and peak resident memory of `convert` on tables, beside pandas. Needs Linux.

python benchmarks/importing.py
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MIB = 1 << 20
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
    import torch
    from torch_geometric.data import Data

    nodes, edges = pd.read_csv(nodes, index_col="id"), pd.read_csv(edges)
    ends = np.stack([nodes.index.get_indexer(edges[end]) for end in edges])
    y, x = torch.tensor(nodes.pop("label").to_numpy()), torch.tensor(nodes.to_numpy(np.float32))
    torch.save(Data(x=x, y=y, edge_index=torch.from_numpy(ends)), path)


def measure(case, folder, budget):
    """In a process of its own. Loading Arrow and the kernels counts as part of the conversion."""
    import pyg_neutron as pn

    (edges, nodes), options = files_of(case, folder), CASES[case][2]
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident("VmRSS"), time.perf_counter()
    if options is None:
        with_pandas(edges, nodes, folder / "graph.pt")
    else:
        pn.convert(edges, folder / "graph", features=nodes, memory_budget=budget, **options)
    print(time.perf_counter() - start, resident("VmHWM") - before)


def resident(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", default="128MiB")
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--only", default="", help="a pattern for the cases")
    parser.add_argument("--folder", type=Path, help="keeps the generated files for the next run")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        return measure(args.case, args.folder, args.budget)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        found = {case: [] for case in CASES if re.search(args.only, case)}
        for case in found:
            if not files_of(case, folder)[1].exists():
                generate(case, folder)
        for case in list(found) * args.trials:
            options = [f"--case={case}", f"--folder={folder}", f"--budget={args.budget}"]
            printed = subprocess.check_output([sys.executable, "-Wignore", __file__, *options])
            found[case].append([float(word) for word in printed.split()])
        print("| Tables | Files | Memory added | Time |\n|---|---|---|---|")
        for case, trials in found.items():
            size = sum(path.stat().st_size for path in files_of(case, folder))
            seconds, peak = np.median(trials, 0)[0], np.max(trials, 0)[1]
            print(f"| {case} | {size // MIB} MiB | {peak / MIB:.0f} MiB | {seconds:.1f} s |")


if __name__ == "__main__":
    main()
