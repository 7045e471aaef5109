"""A graph of papers100M's shape: pruning beside sampling, and every strategy under a budget.

At a fiftieth, the files take 8 GiB, and the cases without a budget 16 GiB of memory.
"""

import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import pyg_neutron as pn

from budgets import model_of, trained
from harness import Job, Meter, Suite
from systems import RATES, import_dgl

NODES, CITATIONS, WIDTHS, TOPICS = 111_000_000, 14.4, (128, 128, 172), 91  # A topic is 1.1%.
EPOCHS = 5  # Timed ones, in a quick case.


def write_graph(folder, nodes):
    """Papers cite earlier ones: older ones more often, and 4 in 5 within their own topic."""
    if (folder / "graph").exists():
        return
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    names, count = torch.randperm(nodes, dtype=torch.int32), int(CITATIONS * nodes)
    index = np.lib.format.open_memmap(folder / "edges.npy", "w+", np.int32, (2 * count, 2))
    for start in range(0, count, 1 << 21):
        citing = torch.randint(TOPICS, nodes, (min(1 << 21, count - start),))
        cited = ((citing - TOPICS) * torch.rand(len(citing), dtype=torch.float64) ** 2).long()
        cited += (citing - cited) % TOPICS * (torch.rand(len(citing)) < 0.8)
        ends = names[torch.stack([citing, cited], 1)]
        index[2 * start :][: 2 * len(ends)] = torch.cat([ends, ends.flip(1)]).numpy()
    np.save(folder / "features.npy", torch.randn(nodes, WIDTHS[0]).numpy())
    np.save(folder / "labels.npy", torch.randint(WIDTHS[-1], (nodes,)).numpy())
    topic = names[::TOPICS].long().sort().values
    anywhere = torch.randperm(nodes)[: len(topic)].sort().values
    torch.save({"topic": topic, "anywhere": anywhere}, folder / "labelled.pt")
    files = {name: folder / f"{name}.npy" for name in ("features", "labels")}
    pn.convert(folder / "edges.npy", folder / "graph", **files)
    (folder / "features.npy").unlink()


def few_labels(folder, labels, prunes):
    meter, budget = Meter(), "1GiB" if prunes else None
    data = pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget)
    index, start = torch.load(Path(folder, "labelled.pt"))[labels], meter.now()
    if prunes:
        data, index = data.receptive_field(index, 2)
    taken = meter.now() - start
    found = trained(model_of("GCN", WIDTHS), data, index, EPOCHS if prunes else 1)
    return found | {"first": taken + found["first"], "added": meter.added()}


def sampling(folder, labels):
    """DGL's sampler and layers, with all in memory. Worker processes are slower on few cores."""
    dgl, meter = import_dgl(), Meter()
    data = pn.FeatureSlicedData.load(Path(folder, "graph"))
    source, target = torch.from_numpy(np.load(Path(folder, "edges.npy"))).long().t()
    graph = dgl.graph((source, target), num_nodes=data.num_nodes).formats("csc")
    x, y, index = data.x.full(), data.y.full(), torch.load(Path(folder, "labelled.pt"))[labels]
    convs = nn.ModuleList(
        dgl.nn.GraphConv(a, b, allow_zero_in_degree=True) for a, b in pairwise(WIDTHS)
    )
    sampler = dgl.dataloading.NeighborSampler([10, 15])  # The last is that of the seeds.
    optimizer, seconds = torch.optim.Adam(convs.parameters(), lr=0.01), []
    for _ in range(1 + EPOCHS):
        start = time.perf_counter()
        for batch in index[torch.randperm(len(index))].split(1024):
            sources, _, blocks = sampler.sample(graph, batch)
            optimizer.zero_grad()
            hidden = convs[0](blocks[0], x.index_select(0, sources)).relu()
            F.cross_entropy(convs[1](blocks[1], hidden), y[batch]).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds[1:]), "first": seconds[0], "added": meter.added()}


def all_labels(folder, strategy, budget):
    """Under a budget, it also writes every node's prediction."""
    meter, model = Meter(), model_of("GCN", WIDTHS)
    data = pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget)
    if strategy != "tensor":
        data = pn.make_plan(model, data, strategy=strategy, hardware=RATES).place(data)
    found = trained(model, data, torch.ones(data.num_nodes, dtype=torch.bool), 1)
    if budget is not None:
        with torch.no_grad():
            out = model(data.x, data.edge_index)
            columns = {"prediction": out.argmax(1), "probability": out.softmax(1).amax(1)}
            data.write_table(Path(folder, "predictions.parquet"), **columns)
    return found | {"added": meter.added()}


def graph_of(options, share):
    nodes = int(NODES / share * options.scale)
    folder = options.folder / f"papers-{nodes}"
    return folder, partial(write_graph, folder, nodes)


def pruning(options):
    folder, prepare = graph_of(options, 50)
    for labels in ("topic", "anywhere"):
        for name, prunes in (("The whole graph", False), ("Pruned, under 1 GiB", True)):
            yield Job((labels, name), few_labels, (folder, labels, prunes), prepare, same=labels)
        yield Job((labels, "DGL's sampling"), sampling, (folder, labels), prepare)


def streaming(options):
    folder, prepare = graph_of(options, 50)
    limited = [(strategy, "512MiB") for strategy in ("tensor", "rows", "task")]
    for strategy, budget in [("tensor", None), *limited]:
        arguments = (folder, strategy, budget)
        yield Job((strategy, budget or "None"), all_labels, arguments, prepare, 2, same="all")


def scaling(options):
    for share in (500, 50):
        folder, prepare = graph_of(options, share)
        yield Job((f"1/{share}",), all_labels, (folder, "tensor", "256MiB"), prepare)


SUITES = {
    "pruning": Suite("Labelled nodes | Training", pruning),
    "streaming": Suite("Strategy | Budget", streaming),
    "scaling": Suite("Share of papers100M", scaling, is_default=False),
}
