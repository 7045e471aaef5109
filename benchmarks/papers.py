"""A graph of papers100M's shape: pruning beside sampling, and every strategy under a budget.

Each trial is a process of its own, or one for each rank. Linux only. At a fiftieth, the files take
8 GiB, and the cases without a budget 16 GiB of memory.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_neutron as pn

from large import epochs, with_peak
from run import CORES, environment, spawn
from systems import import_dgl

NODES, CITATIONS, WIDTHS, TOPICS = 111_000_000, 14.4, (128, 128, 172), 91  # A topic is 1.1%.
LAYERS = {"GCN": pyg.GCNConv, "SAGE": pyg.SAGEConv, "GATv2": pyg.GATv2Conv}
LABELS = ("topic", "anywhere")
RATES = {"dense": 1e11, "memory": 1e10, "exchange": 1e9}  # A named strategy needs no probe.


def write_graph(folder, nodes):
    """Papers cite earlier ones: older ones more often, and 4 in 5 within their own topic."""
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


def model_of(kind, depth=2):
    torch.manual_seed(0)
    widths, layers = [*WIDTHS[:1], *WIDTHS[1:2] * (depth - 1), WIDTHS[-1]], []
    for before, after in pairwise(widths):
        layers += [LAYERS[kind](before, after), nn.ReLU()]
    return pn.parallelize(pn.DecoupledSequential(*layers[:-1], reorder=False))


def few_labels(folder, labels, kind, depth, budget, prunes, count):
    data = pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget)
    index, start = torch.load(Path(folder, "labelled.pt"))[labels], time.perf_counter()
    if prunes:
        data, index = data.receptive_field(index, depth)
    model = model_of(kind, depth)
    _, (loss,) = epochs(model, data, index, 1)
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()]).tolist()
    first = time.perf_counter() - start
    seconds = statistics.median(epochs(model, data, index, count)[0])
    return {"seconds": seconds, "first": first, "loss": loss, "gradient": gradient}


def sampling(folder, labels, count):
    """DGL's sampler and layers, with all in memory. Worker processes are slower on few cores."""
    dgl, data = import_dgl(), pn.FeatureSlicedData.load(Path(folder, "graph"))
    source, target = torch.from_numpy(np.load(Path(folder, "edges.npy"))).long().t()
    graph = dgl.graph((source, target), num_nodes=data.num_nodes).formats("csc")
    x, y, index = data.x.full(), data.y.full(), torch.load(Path(folder, "labelled.pt"))[labels]
    convs = nn.ModuleList(
        dgl.nn.GraphConv(a, b, allow_zero_in_degree=True) for a, b in pairwise(WIDTHS)
    )
    sampler = dgl.dataloading.NeighborSampler([10, 15])  # The last is that of the seeds.
    optimizer, seconds = torch.optim.Adam(convs.parameters(), lr=0.01), []
    for _ in range(1 + count):
        start = time.perf_counter()
        for batch in index[torch.randperm(len(index))].split(1024):
            sources, _, blocks = sampler.sample(graph, batch)
            optimizer.zero_grad()
            hidden = convs[0](blocks[0], x.index_select(0, sources)).relu()
            F.cross_entropy(convs[1](blocks[1], hidden), y[batch]).backward()
            optimizer.step()
        seconds.append(time.perf_counter() - start)
    return {"seconds": statistics.median(seconds[1:]), "first": seconds[0]}


def all_labels(folder, strategy, budget, count, predicts):
    data, model = (
        pn.FeatureSlicedData.load(Path(folder, "graph"), memory_budget=budget),
        model_of("GCN"),
    )
    if strategy != "tensor":
        data = pn.make_plan(model, data, strategy=strategy, hardware=RATES).place(data)
    seconds, losses = epochs(model, data, torch.ones(data.num_nodes, dtype=torch.bool), 1 + count)
    if predicts:
        with torch.no_grad():
            out = model(data.x, data.edge_index)
            columns = {"prediction": out.argmax(1), "probability": out.softmax(1).amax(1)}
            data.write_table(Path(folder, "predictions.parquet"), **columns)
    return {"seconds": statistics.median(seconds[1:]), "first": seconds[0], "losses": losses}


def run_trial(name, *args):
    print(json.dumps({"result": with_peak(globals()[name], *args)}))


def alternate(cases, rounds):
    """Each case is a label, its ranks, a function and its arguments. Gives the last results."""
    found = {label: [] for label, *_ in cases}
    for _ in range(rounds):
        for label, ranks, function, *args in cases:
            env = environment(max(1, CORES // ranks))
            results = spawn(Path(__file__).name, [function.__name__, *args], env, [()] * ranks)
            if isinstance(results, str):
                sys.exit(f"{label}: {results}")
            found[label].append(results[0] | {"MiB": max(rank["MiB"] for rank in results)})
    for label, trials in found.items():
        times = sorted(trial["seconds"] for trial in trials)
        first, peak = statistics.median(t["first"] for t in trials), max(t["MiB"] for t in trials)
        epoch = f"{statistics.median(times):7.2f} s ({times[0]:.2f} to {times[-1]:.2f})"
        print(f"{label:<44}{epoch}, first {first:.0f} s, {peak} MiB")
    sys.stdout.flush()
    return [trials[-1] for trials in found.values()]


def compare_pruning(folder, labels, kind, depth, budget, options, rounds, others=()):
    name, model = f"{kind} x {depth}, {labels}", (folder, labels, kind, depth)
    whole, pruned, *_ = alternate(
        [
            (f"{name}, whole graph", 1, few_labels, *model, None, False, 1),
            (
                f"{name}, pruned, budget {budget}",
                1,
                few_labels,
                *model,
                budget,
                True,
                options.epochs,
            ),
            *others,
        ],
        rounds,
    )
    ours, theirs = (torch.tensor(result["gradient"]) for result in (pruned, whole))
    loss, gradient = abs(pruned["loss"] / whole["loss"] - 1), (ours - theirs).norm() / theirs.norm()
    print(f"  The loss differs by {loss:.0e}, and the gradient by {gradient:.0e}", flush=True)


def pruning(options):
    folder = prepared(options, 50)
    for labels in LABELS:
        peer = (f"DGL's sampling, {labels}", 1, sampling, folder, labels, options.epochs)
        compare_pruning(folder, labels, "GCN", 2, "1GiB", options, options.rounds, [peer])


def models(options):
    for kind, depth, budget in (("GCN", 3, "1GiB"), ("SAGE", 2, "1GiB"), ("GATv2", 2, None)):
        compare_pruning(prepared(options, 50), "anywhere", kind, depth, budget, options, 1)


def strategies(options):
    folder = prepared(options, 50)
    for strategy in ("tensor", "rows", "task"):
        cases = [
            (
                f"{strategy}, 2 ranks, budget {budget}",
                2,
                all_labels,
                folder,
                strategy,
                budget,
                1,
                bool(budget),
            )
            for budget in (None, "512MiB")
        ]
        whole, ours = alternate(cases, options.rounds)
        error = max(abs(a / b - 1) for a, b in zip(ours["losses"], whole["losses"], strict=True))
        print(f"  The losses differ by {error:.0e}", flush=True)


def scaling(options):
    cases = [
        (
            f"1/{share}, budget 256MiB",
            1,
            all_labels,
            prepared(options, share),
            "tensor",
            "256MiB",
            1,
            False,
        )
        for share in (500, 50)
    ]
    alternate(cases, options.rounds)


def prepared(options, share):
    folder = options.folder / f"papers-{share}-{options.scale}"
    if not (folder / "graph").exists():
        folder.mkdir(exist_ok=True)
        write_graph(folder, int(NODES / share * options.scale))
    return str(folder)


PARTS = {part.__name__: part for part in (pruning, models, strategies, scaling)}

if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("["):
        sys.exit(run_trial(*json.loads(sys.argv[1])))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--folder", type=Path, help="keeps the files for the next run")
    parser.add_argument("--rounds", type=int, default=3, help="alternating trials of each case")
    parser.add_argument("--epochs", type=int, default=5, help="timed ones, in a quick case")
    parser.add_argument("--scale", type=float, default=1.0, help="of the nodes and edges")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        options.folder = options.folder or Path(temporary)
        options.folder.mkdir(exist_ok=True)
        for part in options.parts or PARTS:
            PARTS[part](options)
