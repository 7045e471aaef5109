"""Dense graphs in files, under a memory budget."""

import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_neutron as pn

from harness import Job, Meter, Suite

LAYERS = {"GCN": pyg.GCNConv, "GATv2": pyg.GATv2Conv}
REACH = 1025  # The neighbours of a ring's node on each side.
# The model, the budget, the nodes, the directed edges, and the model's widths.
GRAPHS = [
    ("GCN", "350MiB", 233_000, 114_600_000, (602, 256, 41)),
    ("GATv2", "190MiB", 60_000, 60_000_000, (1400, 32, 8)),
]


def write_graph(folder, nodes, edges, widths):
    """Power-law degrees, no locality, edges both ways and unsorted."""
    if (folder / "graph").exists():
        return
    folder.mkdir(exist_ok=True)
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
    convert(folder, None)


def write_ring(folder, nodes):
    if (folder / "splits.npy").exists():
        return
    folder.mkdir(exist_ok=True)
    offsets = torch.cat([torch.arange(-REACH, 0), torch.arange(1, REACH + 1)]).int()
    header = {"descr": "<i4", "fortran_order": False, "shape": (nodes * len(offsets), 2)}
    with open(folder / "edges.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for targets in torch.arange(nodes, dtype=torch.int32)[:, None].split(256):
            ends = torch.broadcast_tensors((targets + offsets) % nodes, targets)
            torch.stack(ends, -1).numpy().tofile(file)
    np.save(folder / "features.npy", torch.randn(nodes, 4).numpy())
    np.save(folder / "labels.npy", torch.randint(4, (nodes,)).numpy())
    np.save(folder / "splits.npy", F.one_hot(torch.randint(3, (nodes,))).bool().numpy())


def convert(folder, budget):
    files = {name: Path(folder, f"{name}.npy") for name in ("features", "labels", "splits")}
    pn.convert(Path(folder, "edges.npy"), Path(folder, "graph"), **files, memory_budget=budget)


def model_of(kind, widths):
    torch.manual_seed(0)
    layers = [x for pair in pairwise(widths) for x in (LAYERS[kind](*pair), nn.ReLU())]
    return pn.parallelize(pn.DecoupledSequential(*layers[:-1], reorder=False))


def trained(model, data, index, count):
    """After one epoch that prepares, `count` timed ones."""
    optimizer, seconds, losses = torch.optim.Adam(model.parameters(), lr=0.01), [], []
    for _ in range(1 + count):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.x, data.edge_index)[index], data.y[index])
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return {"first": seconds[0], "seconds": statistics.median(seconds[1:]), "loss": losses[1]}


def train(folder, budget, kind, widths):
    meter, data = Meter(), pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget)
    return trained(model_of(kind, widths), data, data.train_mask, 1) | {"added": meter.added()}


def ring_conversion(folder):
    meter = Meter()
    start = meter.now()
    convert(folder, "1GiB")
    return {"seconds": meter.now() - start, "added": meter.added()}


def ring_step(folder):
    """A first step of a GCN, which must equal its closed form."""
    meter, data = Meter(), pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget="1GiB")
    model, start = model_of("GCN", (4, 4, 4)), meter.now()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out, data.y).backward()
    found, x = {"seconds": meter.now() - start, "added": meter.added()}, data.x.full().double()
    for at, conv in enumerate((model[0], model[2])):  # A layer is a mean over a window of the ring.
        sums = F.pad(torch.cat([x[-REACH:], x, x[:REACH]]).cumsum(0), (0, 0, 1, 0))
        x = (sums[2 * REACH + 1 :] - sums[: len(x)]) / (2 * REACH + 1)
        x = F.linear(x, conv.lin.weight.double(), conv.bias.double())
        x = x if at else x.relu()
    error = (out.full() - x).abs().max() / x.abs().max()
    assert error < 1e-5, f"the result is off by {error:.0e}"
    return found


def dense(options):
    for kind, limit, *sizes, widths in GRAPHS:
        nodes, edges = (int(count * options.scale) for count in sizes)
        folder = options.folder / f"dense-{nodes}"
        prepare = partial(write_graph, folder, nodes, edges, widths)
        for budget in (None, limit):
            cells = (f"{kind}, {widths}", f"{nodes:,}", f"{edges:,}", budget or "None")
            yield Job(cells, train, (folder, budget, kind, widths), prepare, same=kind)


def ring(options):
    """Over 2³¹ edges. It takes 45 GiB of disk."""
    nodes = int(options.scale * 2**20)
    folder, edges = options.folder / f"ring-{nodes}", f"{2 * REACH * nodes:,}"
    yield Job(("Converting", edges), ring_conversion, (folder,), partial(write_ring, folder, nodes))
    yield Job(("A first step", edges), ring_step, (folder,))


SUITES = {
    "dense": Suite("Model, widths | Nodes | Edges | Budget", dense),
    "ring": Suite("Work | Edges", ring, is_default=False),
}
