"""Graphs in files: time and memory under a budget. Linux only.

Each trial is a process of its own. The files take up to 5 GiB in the folder.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_neutron as pn

MIB = 1 << 20
# Nodes, directed edges, and the widths of the model.
SHAPES = {
    "reddit": (233_000, 114_600_000, (602, 256, 41)),
    "dense": (60_000, 60_000_000, (1400, 32, 8)),
}


def write_tables(folder, nodes, edges, widths):
    """Power-law degrees, no locality, edges both ways and unsorted."""
    folder.mkdir()
    torch.manual_seed(0)
    names = torch.randperm(nodes, dtype=torch.int32)
    index = np.lib.format.open_memmap(folder / "edges.npy", "w+", np.int32, (edges // 2 * 2, 2))
    for start in range(0, len(index), 1 << 22):
        block = index[start : start + (1 << 22)]
        ends = names[(torch.rand(len(block) // 2, 2) ** 2.2 * (nodes - 1)).long()]
        block[:] = torch.cat([ends, ends.flip(1)]).numpy()
    np.save(folder / "features.npy", torch.randn(nodes, widths[0]).numpy())
    np.save(folder / "labels.npy", torch.randint(widths[-1], (nodes,)).numpy())
    part = torch.bucketize(torch.rand(nodes), torch.tensor([0.66, 0.76]))
    np.save(folder / "splits.npy", F.one_hot(part, 3).bool().numpy())


def resident(kind):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_peak(function, *args):
    """Its result, with the MiB that it added to the resident size.

    A host may evict the libraries' pages meanwhile, so anonymous memory is also sampled alone.
    """
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first one imports much of torch.
    assert pn.convert and pn.make_plan
    Path("/proc/self/clear_refs").write_text("5")
    before, samples, done = resident("VmRSS"), [resident("RssAnon")], threading.Event()

    def sample():
        while not done.wait(0.02):
            samples.append(resident("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    result = function(*args)
    done.set()
    return result | {"MiB": max(resident("VmHWM") - before, max(samples) - samples[0]) // MIB}


def evict(folder):
    for file in Path(folder).rglob("*.bin"):
        with open(file) as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def model_of(kind, widths):
    torch.manual_seed(0)
    first, hidden, last = widths
    conv = pyg.GATv2Conv if kind == "GATv2" else pyg.GCNConv
    layers = [conv(first, hidden), nn.ReLU(), conv(hidden, last)]
    return pn.parallelize(pn.DecoupledSequential(*layers, reorder=False))


def epochs(model, data, index, count, before=lambda at: None):
    """The seconds and the loss of each."""
    optimizer, seconds, losses = torch.optim.Adam(model.parameters(), lr=0.01), [], []
    for at in range(count):
        before(at)
        start = time.perf_counter()
        optimizer.zero_grad()
        out = model(data.x, data.edge_index)
        loss = F.cross_entropy(out[index], data.y[index])
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return seconds, losses


def convert(folder, budget):
    start, folder = time.perf_counter(), Path(folder)
    files = {name: folder / f"{name}.npy" for name in ("features", "labels", "splits")}
    pn.convert(folder / "edges.npy", folder / "graph", **files, memory_budget=budget)
    return {"seconds": time.perf_counter() - start}


def train(folder, budget, kind, widths, count, cold=False):
    """After one epoch that prepares, `count` warm ones and perhaps a cold one."""
    data = pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget)
    seconds, losses = epochs(
        model_of(kind, widths),
        data,
        data.train_mask,
        1 + count + cold,
        lambda at: evict(folder) if at > count else None,
    )
    warm = statistics.median(seconds[1 : 1 + count])
    return {"seconds": warm, "cold": seconds[-1], "losses": losses[: 1 + count]}


def trial(function, *args):
    command = [sys.executable, __file__, "--trial", json.dumps([function.__name__, *args])]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def run_trial(name, *args):
    print(json.dumps(with_peak(globals()[name], *args)))


def prepared(name, options):
    nodes, edges, widths = SHAPES[name]
    folder = options.folder / f"{name}-{options.scale}"
    if not folder.exists():
        write_tables(folder, int(nodes * options.scale), int(edges * options.scale), widths)
    return str(folder), widths


def show(label, result):
    print(f"  {label:<28}{result['seconds']:7.2f} s {result['MiB']:6} MiB", flush=True)


def under_budget(name, kind, budget, options):
    folder, widths = prepared(name, options)
    converted = trial(convert, folder, budget)
    size = sum(file.stat().st_size for file in Path(folder, "graph").rglob("*.bin"))
    print(f"{kind} on {name}: {size // MIB} MiB of files, a budget of {budget}")
    show("convert", converted)
    show("epoch in memory", whole := trial(train, folder, None, kind, widths, options.epochs))
    ours = trial(train, folder, budget, kind, widths, options.epochs, True)
    show("epoch under the budget", ours)
    error = max(abs(a / b - 1) for a, b in zip(ours["losses"], whole["losses"], strict=True))
    print(
        f"  {ours['seconds'] / whole['seconds']:.2f}x as long. Cold: {ours['cold']:.2f} s.", end=""
    )
    print(f" The losses differ by {error:.1e}")


def ring_step(folder, budget, reach):
    """One step of a GCN, and its error from the closed form."""
    data = pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget)
    model, start = model_of("GCN", (4, 4, 4)), time.perf_counter()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out, data.y).backward()
    seconds, x = time.perf_counter() - start, data.x.full().double()
    for at, conv in enumerate((model[0], model[2])):  # A layer is a mean over a window of the ring.
        sums = F.pad(torch.cat([x[-reach:], x, x[:reach]]).cumsum(0), (0, 0, 1, 0))
        x = (sums[2 * reach + 1 :] - sums[: len(x)]) / (2 * reach + 1)
        x = F.linear(x, conv.lin.weight.double(), conv.bias.double())
        x = x if at else x.relu()
    error = (out.full() - x).abs().max() / x.abs().max()
    return {"seconds": seconds, "edges": data.num_edges, "error": error.item()}


def ring(options):
    """Over 2³¹ edges. It takes 45 GiB of disk, so it runs only if it is named."""
    folder, nodes, reach = options.folder / "ring", int(options.scale * 2**20), 1025
    folder.mkdir()
    offsets = torch.cat([torch.arange(-reach, 0), torch.arange(1, reach + 1)]).int()
    header = {"descr": "<i4", "fortran_order": False, "shape": (nodes * len(offsets), 2)}
    with open(folder / "edges.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for targets in torch.arange(nodes, dtype=torch.int32)[:, None].split(256):
            ends = torch.broadcast_tensors((targets + offsets) % nodes, targets)
            torch.stack(ends, -1).numpy().tofile(file)
    np.save(folder / "features.npy", torch.randn(nodes, 4).numpy())
    np.save(folder / "labels.npy", torch.randint(4, (nodes,)).numpy())
    np.save(folder / "splits.npy", F.one_hot(torch.randint(3, (nodes,))).bool().numpy())
    show("convert", trial(convert, str(folder), "1GiB"))
    show("a first step", found := trial(ring_step, str(folder), "1GiB", reach))
    print(f"  {found['edges']:,} edges. The result is off by {found['error']:.0e}")


PARTS = {
    "gcn": lambda options: under_budget("reddit", "GCN", "350MiB", options),
    "attention": lambda options: under_budget("dense", "GATv2", "190MiB", options),
    "ring": ring,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all but ring")
    parser.add_argument("--folder", type=Path, help="keeps the files for the next run")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1.0, help="of the nodes and edges")
    parser.add_argument("--trial", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trial:
        sys.exit(run_trial(*options.trial))
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(exist_ok=True)
        for part in options.parts or list(PARTS)[:-1]:
            PARTS[part](options)
