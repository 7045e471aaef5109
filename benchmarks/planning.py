"""The planner's predictions beside measurements, and beside the papers' epoch times. Linux only.

python benchmarks/planning.py time
python benchmarks/planning.py memory --ranks 4
python benchmarks/planning.py papers
python benchmarks/planning.py where
"""

import argparse
import ctypes
import gc
import os
import re
import statistics
import time
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv

import pyg_neutron as pn

from workloads import Shape, generate

GRAPHS = {
    "sparse": Shape(200_000, 1_600_000, (128, 0, 40)),
    "middling": Shape(150_000, 3_800_000, (100, 0, 47)),
    "dense": Shape(60_000, 3_000_000, (602, 0, 41)),
    "fit A": Shape(120_000, 1_800_000, (200, 0, 24)),
    "fit B": Shape(250_000, 2_500_000, (48, 0, 16)),
}
MODELS = ["GCN", "SAGE", "GATv2", "decoupled GCN"]
# Choose the cost model's constants on the second set, never on the first.
COMBINATIONS = {
    "report": [
        (graph, model, (128, 64)[(row + column) % 2])
        for (row, graph), (column, model) in product(enumerate(list(GRAPHS)[:3]), enumerate(MODELS))
    ],
    "fit": [*(("fit A", model, 96) for model in MODELS), *(("fit B", m, 32) for m in MODELS)],
}
RATES = {"dense": 5e10, "memory": 5e9, "exchange": 1e9}  # Where only bytes are compared.


def build(name, widths):
    """A chain, so that `task` has its pipeline. Only a decoupled one is reordered."""
    torch.manual_seed(0)
    modules = []
    for at, (a, b) in enumerate(pairwise(widths)):
        heads = 1 if at == len(widths) - 2 else 4
        kind = {"GCN": GCNConv, "SAGE": SAGEConv, "GATv2": GATv2Conv, "GAT": GATConv}[
            name.split()[-1]
        ]
        layer = kind(a, b // heads, heads) if "GAT" in name else kind(a, b)
        modules += [torch.nn.ReLU(), layer]
    decoupled = name.startswith("decoupled")
    return pn.DecoupledSequential(*modules[1:], reorder=decoupled, recompute=decoupled)


def trainer(plan, model, data):
    data, model = plan.place(data), pn.parallelize(model, plan)
    optimizer = torch.optim.Adam(model.parameters())

    def epoch():
        dist.barrier()
        start = time.perf_counter()
        optimizer.zero_grad()
        out = model(data.x, data.edge_index)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
        dist.barrier()
        return time.perf_counter() - start

    return epoch


def combinations(name):
    data, made = None, None
    for graph, model, hidden in COMBINATIONS[name]:
        if graph != made:
            inputs, made = generate(GRAPHS[graph]), graph
            data = Data(train_mask=inputs.pop("mask"), **inputs)
        first, _, last = GRAPHS[graph].widths
        widths = [first, *[hidden] * (1 + model.startswith("decoupled")), last]
        yield f"{graph} | {model} | {hidden}", data, lambda m=model, w=widths: build(m, w)


def strategies():
    return ["tensor", "rows", "task", "hybrid", "grid"][: min(5, 1 + dist.get_world_size())]


def show(*cells):
    if not dist.is_initialized() or dist.get_rank() == 0:
        print("|", " | ".join(cells), "|", flush=True)


def beside(predicted, measured, form):
    return f"{predicted:{form}} / {measured:{form}} ({predicted / measured - 1:+.0%})"


def division(plan):
    return plan.placement, plan.grid


def times(name, epochs):
    show("Graph | Model | Hidden", *strategies(), "auto takes", "over the best")
    for label, data, make in combinations(name):
        auto = pn.make_plan(make(), data)
        plans = [
            pn.make_plan(make(), data, strategy=s, hardware=auto.hardware) for s in strategies()
        ]
        plans += [auto] * (division(auto) not in map(division, plans))
        runs = [trainer(plan, make(), data) for plan in plans]
        rounds = [[run() for run in runs] for _ in range(1 + epochs)]  # The strategies take turns.
        measured = [statistics.median(seconds) for seconds in zip(*rounds[1:], strict=True)]
        chosen = measured[[*map(division, plans)].index(division(auto))]
        cells = [beside(plan.time, t, ".2f") for plan, t in zip(plans, measured, strict=True)]
        show(label, *cells[: len(strategies())], auto.strategy, f"{chosen / min(measured) - 1:.0%}")


def resident(reset=False):
    if reset:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def footprint(plan, model, data):
    """Each rank's peak memory, its share of the data included, and its bytes sent."""
    sent, before = [], resident(reset=True)
    epoch = trainer(plan, model, data.clone())
    resident(reset=True)
    epoch()
    exchange, broadcast = dist.all_to_all_single, dist.broadcast

    def count_exchange(out, x, receive, send, group, **kwargs):
        sent.append(sum(send) - send[dist.get_rank(group)])
        return exchange(out, x, receive, send, group, **kwargs)

    def count_broadcast(x, group, group_src, **kwargs):
        sent.append(
            x.nbytes * (dist.get_world_size(group) - 1) * (group_src == dist.get_rank(group))
        )
        return broadcast(x, group=group, group_src=group_src, **kwargs)

    with mock.patch.multiple(dist, all_to_all_single=count_exchange, broadcast=count_broadcast):
        epoch()
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, (resident() - before, sum(sent)))
    return zip(*found, strict=True)


def memory(name):
    show(
        "Graph | Model | Hidden",
        *(f"{s}, {what}" for s in strategies() for what in ("peak", "sent")),
    )
    inputs = generate(Shape(20_000, 100_000, (64, 0, 16)))
    small = Data(train_mask=inputs.pop("mask"), **inputs)
    for model, strategy in product(MODELS, strategies()):  # Loads the compiler and the libraries.
        model = build(model, [64, 32, 16])
        trainer(pn.make_plan(model, small, strategy=strategy, hardware=RATES), model, small)()
    for label, data, make in combinations(name):
        cells = []
        for strategy in strategies():
            plan = pn.make_plan(make(), data, strategy=strategy, hardware=RATES)
            peaks, sent = footprint(plan, make(), data)
            cells.append(beside(max(plan.memory) / 2**20, max(peaks) / 2**20, ".0f"))
            cells.append(beside(sum(plan.traffic) / 2**20, max(1, sum(sent)) / 2**20, ".0f"))
        show(label, *cells)


# Nodes, edges as the papers count them, features and classes.
PAPER_GRAPHS = {
    "Reddit": (232_960, 114_620_000, 602, 41),
    "ogbn-products": (2_450_000, 61_860_000, 100, 47),
    "ogbn-papers100M": (111_060_000, 1_620_000_000, 128, 172),
    "Friendster": (65_600_000, 2_500_000_000, 256, 64),
}
# The makers' peak rates. Then each graph's hidden width, and its seconds for GCN and for GAT.
PAPERS = {
    "NeutronTP, 16 T4": (
        (16, "tensor", {"dense": 8.1e12, "memory": 320e9, "exchange": 6e9 / 8}),
        [(256, 0.40, 1.29), (64, 0.50, 3.03), (128, 134.4, 235.4), (128, 90.5, 167.9)],
    ),
    "NeutronTask, 4 A5000": (
        (4, "hybrid", {"dense": 27.8e12, "memory": 768e9, "exchange": 32e9}),
        [(256, 0.10, 0.26), (256, 0.35, 0.67), (128, 25.88, 54.84), (128, 18.98, 43.33)],
    ),
}


def papers():
    show("Paper | Graph | GCN, paper | GCN, predicted | GAT, paper | GAT, predicted")
    for paper, ((ranks, strategy, rates), rows) in PAPERS.items():
        for (graph, sizes), (hidden, *reported) in zip(PAPER_GRAPHS.items(), rows, strict=True):
            given = dict(zip(("num_nodes", "num_edges", "num_features"), sizes, strict=False))
            cells = []
            for name, seconds in zip(("GCN", "GAT"), reported, strict=True):
                model = build(f"decoupled {name}", [sizes[2], hidden, sizes[3]])
                plan = pn.make_plan(
                    model, given, strategy=strategy, world_size=ranks, hardware=rates
                )
                cells += [f"{seconds} s", f"{plan.time:.2g} s, {max(plan.memory) / 2**30:.1f} GiB"]
            show(paper, graph, *cells)


def where():
    """Which strategy the model favours on 8 A100s, with fast links and with slow ones."""
    show("Graph | Model | Links | tensor | Best of rows and grid | Best of task and hybrid")
    graphs = [(name, PAPER_GRAPHS[name]) for name in ("Reddit", "ogbn-products")]
    for (graph, sizes), name, links in product(graphs, ("GCN", "GATv2", "decoupled GAT"), (300, 3)):
        given = dict(zip(("num_nodes", "num_edges", "num_features"), sizes, strict=False))
        rates = {"dense": 19.5e12, "memory": 2039e9, "exchange": links * 1e9}
        plan = partial(
            pn.make_plan,
            build(name, [sizes[2], 256, sizes[3]]),
            given,
            world_size=8,
            hardware=rates,
        )
        other = min((plan(transform_ranks=count) for count in range(1, 8)), key=lambda p: p.time)
        split = f"{other.placement.transform_ranks} T + {other.placement.propagate_ranks} P"
        grid = min((plan(grid=(rows, 8 // rows)) for rows in (8, 4, 2)), key=lambda p: p.time)
        cells = [f"{1000 * p.time:.0f} ms" for p in (plan(strategy="tensor"), grid, other)]
        cells[1] += ", {} x {}".format(*grid.grid)
        cells[2] += f", {other.strategy}, {split}"
        show(graph, name, f"{links} GB/s", *cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=["time", "memory", "papers", "where"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--combinations", choices=COMBINATIONS, default="report")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if args.table in ("papers", "where"):
        (papers if args.table == "papers" else where)()
    elif args.table == "memory":
        pn.launch(memory, args.combinations, nprocs=args.ranks)
    elif args.ranks > len(os.sched_getaffinity(0)):
        parser.error("times mean nothing with more ranks than cores")
    else:
        pn.launch(times, args.combinations, args.epochs, nprocs=args.ranks)
