"""Times a training epoch on one GPU beside PyG, at the sizes of real graphs, within 5 minutes.

The graphs are generated on the device. The systems of a row take turns, and each trial has a new
model and its own copy of the graph, so that its memory includes preparing that graph.
"""

import argparse
import gc
import re
import statistics
import sys
import time
import warnings
from itertools import groupby
from typing import NamedTuple

import torch

from cases import CSR, EDGE_INDEX, OURS, Case
from report import MIB, table
from run import machine
from systems import SYSTEMS
from trial import Meter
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


def trial(case, hidden, graph, seconds, profiles=False):
    system = SYSTEMS[case.system](case)
    inputs = system.take({**graph, "edge_index": graph["edge_index"].clone()})
    gc.collect()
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
    if profiles:
        print(f"\n{case.model}, {case.shape}, {case.label}\n\n{profile(epoch)}", flush=True)
    return Result(statistics.median(times), meter.peak() - meter.before, losses[1])


def profile(epoch):
    """The kernels of one epoch that take longest."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        epoch()
    kernels = [k for k in profiler.key_averages() if k.self_device_time_total > 0]
    kernels.sort(key=lambda k: -k.self_device_time_total)
    lines = [(k.key[:100], k.count, k.self_device_time_total / 1e3) for k in kernels]
    lines = [("All", *(sum(line[at] for line in lines) for at in (1, 2))), *lines[:16]]
    return table("Kernel | Launches | ms", [(*line[:2], f"{line[2]:.2f}") for line in lines])


def measure(row, graph, args):
    cases = [row.case._replace(device=args.device, **change) for change in [{}, *row.others]]
    found = {case: [] for case in cases}
    for turn in range(args.rounds):
        for case in cases:
            profiles = args.profile and case.system == OURS and turn == args.rounds - 1
            found[case].append(trial(case, row.hidden, graph, args.seconds, profiles))
    for case, results in found.items():
        times = sorted(1e3 * result.epoch for result in results)
        yield [
            *(f"{case.model}, {row.hidden}", case.shape, case.label),
            *(f"{statistics.median(times):.4g}", f"{times[0]:.4g} to {times[-1]:.4g}"),
            f"{max(result.added for result in results) / MIB:,.0f}",
            "" if case.dropout else f"{results[0].loss:.6f}",
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default="", help="a regular expression for 'model shape'")
    add("--rounds", type=int, default=3, help="trials of each system")
    add("--seconds", type=float, default=0.5, help="least time that a trial's epochs take")
    add("--profile", action="store_true", help="also list the kernels that take longest")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="a CPU is for trying the script")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of torch")
    warnings.filterwarnings("ignore", "Sparse")

    start, lines = time.monotonic(), []
    chosen = [row for row in rows() if re.search(args.only, f"{row.case.model} {row.case.shape}")]
    for shape, of_shape in groupby(chosen, lambda row: row.case.shape):
        graph = generate(FULL_SHAPES[shape], args.device)
        degree = int(graph["edge_index"][0].bincount().max())
        print(f"{shape}: {graph['edge_index'].size(1):,} edges, largest degree {degree:,}")
        for row in of_shape:
            for line in measure(row, graph, args):
                print(f"{time.monotonic() - start:4.0f} s:", *line, file=sys.stderr, flush=True)
                lines.append(line)
    print("\n" + "; ".join(f"{key}: {value}" for key, value in machine(args.device).items()))
    head = "Model, width | Shape | System | Epoch, ms | Spread | Memory added, MiB | Loss"
    print("\n" + table(head, lines))


if __name__ == "__main__":
    main()
