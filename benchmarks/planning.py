"""The planner's predictions beside measurements, on two ranks."""

import statistics
import time
from itertools import pairwise, product

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GATv2Conv, GCNConv, SAGEConv

import pyg_neutron as pn

from counts import sent_in
from harness import Job, Meter, Suite, table
from systems import RATES
from workloads import Shape, generate

STRATEGIES = ("tensor", "rows", "task")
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


def build(name, widths):
    """A chain, so that `task` has its pipeline. Only a decoupled one is reordered."""
    torch.manual_seed(0)
    modules = []
    for at, (a, b) in enumerate(pairwise(widths)):
        heads = 1 if at == len(widths) - 2 else 4
        kind = {"GCN": GCNConv, "SAGE": SAGEConv, "GATv2": GATv2Conv}[name.split()[-1]]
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
        yield data, lambda m=model, w=widths: build(m, w)


def footprint(plan, model, data):
    """Its epoch, the largest rank's peak memory with its share of the data, and all bytes sent."""
    held = Meter()
    epoch = trainer(plan, model, data.clone())
    held.added()
    meter = Meter()
    epoch()
    sent, found = sum(sent_in(epoch)), [None] * dist.get_world_size()
    dist.all_gather_object(found, (meter.before - held.before + meter.added(), sent))
    return epoch, max(peak for peak, _ in found), sum(sent for _, sent in found)


def measure(name, rounds):
    inputs = generate(Shape(20_000, 100_000, (64, 0, 16)))
    small = Data(train_mask=inputs.pop("mask"), **inputs)
    for kind, strategy in product(MODELS, STRATEGIES):  # Loads the compiler and the libraries.
        model = build(kind, [64, 32, 16])
        trainer(pn.make_plan(model, small, strategy=strategy, hardware=RATES), model, small)()

    found = {"time": [], "memory": [], "traffic": [], "auto": []}
    for data, make in combinations(name):
        auto = pn.make_plan(make(), data)
        plans = [pn.make_plan(make(), data, strategy=x, hardware=auto.hardware) for x in STRATEGIES]
        epochs, peaks, sent = zip(*(footprint(plan, make(), data) for plan in plans), strict=True)
        turns = [[epoch() for epoch in epochs] for _ in range(rounds)]
        seconds = [statistics.median(times) for times in zip(*turns, strict=True)]
        del epochs
        for plan, *measured in zip(plans, seconds, peaks, sent, strict=True):
            predicted = (plan.time, max(plan.memory), sum(plan.traffic))
            for key, a, b in zip(("time", "memory", "traffic"), predicted, measured, strict=True):
                found[key].append(a / b)
        found["auto"].append(seconds[STRATEGIES.index(auto.strategy)] / min(seconds))
    titles = {key: f"Predicted {key} over measured" for key in found}
    titles["auto"] = 'The time under `"auto"` over the fastest'
    rows = [
        [titles[key], len(ratios), *(f"{f(ratios):.2f}" for f in (min, statistics.median, max))]
        for key, ratios in found.items()
    ]
    return {"table": table("Ratio | Cases | Least | Median | Most", rows)}


SUITES = {
    "planner": Suite("", lambda x: [Job(("planner",), measure, ("report", x.rounds), ranks=2)]),
    "planner-fit": Suite("", lambda x: [Job(("fit",), measure, ("fit", x.rounds), ranks=2)], False),
}
