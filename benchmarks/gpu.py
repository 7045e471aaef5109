"""Times a training epoch on one GPU beside PyG, at the sizes of real graphs, within 5 minutes.

The graphs are generated on the device. The systems of a row take turns, and each trial has a new
model and its own copy of the graph, so that its memory includes preparing that graph. All
trials share one process, as starting CUDA for each would take longer than they do.
"""

import re
import statistics
from itertools import groupby
from typing import NamedTuple

import torch

from cases import CSR, EDGE_INDEX, OURS, Case
from harness import MIB, Job, Meter, Suite, table
from systems import SYSTEMS
from workloads import FULL_SHAPES, generate

WARM = 6  # Epochs that do not count. A large graph gets its order of rows in the fifth.


class Row(NamedTuple):
    case: Case
    hidden: int
    others: list[dict]  # What each other system or setting changes in the case.


def rows():
    csr, index, cusparse = {"system": CSR}, {"system": EDGE_INDEX}, {"backend": "cusparse"}
    half = {"autocast": True}
    deep = {"depth": 3, "dropout": 0.5, "norm": "batch"}
    yield Row(Case("GCN", "Reddit"), 256, [cusparse, csr])
    yield Row(Case("SAGE", "Reddit"), 64, [{"aggr": "max"}, csr])
    yield Row(Case("GATv2", "Reddit"), 256, [half])  # One of PyG's [E, F] tensors takes 109 GiB.
    yield Row(Case("GCN", "products"), 64, [cusparse, csr])
    yield Row(Case("GCN", "products", **deep), 256, [half, csr])
    yield Row(Case("GATv2", "products"), 64, [])
    yield Row(Case("GCN", "arxiv", **deep), 256, [index, csr])
    yield Row(Case("GATv2", "arxiv"), 256, [index])
    yield Row(Case("Transformer", "arxiv"), 256, [index])
    yield Row(Case("GCN", "Cora", dropout=0.5), 16, [index, csr])
    yield Row(Case("GATv2", "Cora"), 64, [index])


class Result(NamedTuple):
    epoch: float  # The median, in seconds.
    added: int
    loss: float  # After one step, so it depends on the gradients too.


def trial(case, hidden, graph, seconds, profiles):
    system = SYSTEMS[case.system](case)
    inputs = system.take({**graph, "edge_index": graph["edge_index"].clone()})
    meter = Meter(case.device)
    torch.manual_seed(0)
    features, _, classes = FULL_SHAPES[case.shape].widths
    model, edges = system.setup(inputs, [features, *[hidden] * (case.depth - 1), classes])
    optimizer = torch.optim.Adam(model.to(case.device).parameters(), lr=0.01)

    def epoch():
        start = meter.now()
        optimizer.zero_grad()
        loss = system.step(model, edges, inputs).detach()
        optimizer.step()
        return meter.now() - start, loss

    losses = [float(epoch()[1]) for _ in range(WARM if case.system == OURS else 2)]
    times = []
    while len(times) < 3 or sum(times) < seconds:
        times.append(epoch()[0])
    added = meter.added()
    if profiles is not None:
        profiles.append(f"{case.title}, {case.shape}, {case.label}\n\n{profile(epoch)}")
    return Result(statistics.median(times), added, losses[1])


def profile(epoch):
    """The kernels of one epoch that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        epoch()
    kernels = [k for k in profiler.key_averages() if k.self_device_time_total > 0]
    kernels.sort(key=lambda k: -k.self_device_time_total)
    lines = [(k.key[:100], k.count, k.self_device_time_total / 1e3) for k in kernels]
    lines = [("All", *(sum(line[at] for line in lines) for at in (1, 2))), *lines[:16]]
    return table("Kernel | Launches | ms", [(*line[:2], f"{line[2]:.2f}") for line in lines])


def in_turns(row, graph, device, rounds, seconds, profiles):
    cases = [row.case._replace(device=device, **change) for change in [{}, *row.others]]
    found = {case: [] for case in cases}
    for turn in range(rounds):
        for case in cases:
            kept = profiles if case.system == OURS and turn == rounds - 1 else None
            found[case].append(trial(case, row.hidden, graph, seconds, kept))
    for case, results in found.items():
        times = sorted(1e3 * result.epoch for result in results)
        yield [
            *(f"{case.title}, width {row.hidden}", case.shape, case.label),
            *(f"{statistics.median(times):.4g}", f"{times[0]:.4g} to {times[-1]:.4g}"),
            f"{max(result.added for result in results) / MIB:,.0f}",
            "" if case.dropout else f"{results[0].loss:.6f}",
        ]


def measure(only, device, rounds, seconds, has_profiles):
    lines, profiles = [], [] if has_profiles else None
    chosen = [row for row in rows() if re.search(only, f"{row.case.model} {row.case.shape}")]
    for shape, of_shape in groupby(chosen, lambda row: row.case.shape):
        graph = generate(FULL_SHAPES[shape], device)
        for row in of_shape:
            lines += in_turns(row, graph, device, rounds, seconds, profiles)
    head = "Model | Shape | System | Milliseconds | Range | Memory added, MiB | Loss"
    return {"table": "\n".join([table(head, lines), *(profiles or ())])}


def jobs(options):
    arguments = (options.device or "cuda", options.rounds, options.seconds / 4, options.profile)
    names = tuple(f"{row.case.model} {row.case.shape}," for row in rows())
    yield Job(names, measure, (options.only, *arguments))


SUITES = {"gpu": Suite("", jobs, is_default=torch.cuda.is_available())}
