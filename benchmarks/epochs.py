"""The time and memory of a training epoch, for pyg_neutron and its peers."""

import sys
from functools import partial
from importlib import util
from itertools import pairwise
from statistics import median

import torch
import torch.distributed as dist

from cases import CASES, CSR, EDGE_INDEX, METIS, OURS, Case
from harness import CORES, Job, Meter, Suite
from systems import SYSTEMS
from workloads import SHAPES, partition, store


def goes_on(marks, seconds):
    """Rank 0 decides. The first epoch does not count."""
    verdict = torch.tensor(len(marks) < 3 or marks[-1] - marks[1] < seconds).int()
    if dist.is_initialized():
        dist.broadcast(verdict, 0)
    return bool(verdict)


def measure(fields, folder, seconds):
    case = Case(*fields)
    system = SYSTEMS[case.system](case)
    inputs = system.place(store(case.shape, folder))

    meter, losses = Meter(case.device), []
    marks = [meter.now()]
    torch.manual_seed(0)
    model, graph = system.setup(inputs, case.widths(SHAPES))
    optimizer = torch.optim.Adam(model.to(case.device).parameters(), lr=0.01)
    while goes_on(marks, seconds):
        optimizer.zero_grad()
        losses.append(system.step(model, graph, inputs).item())
        optimizer.step()
        marks.append(meter.now())
    return {
        "first": marks[1] - marks[0],
        "seconds": median(end - start for start, end in pairwise(marks[1:])),
        "added": meter.added(),
        "loss": losses[1],  # After one step, so it depends on the gradients too.
        "note": f" ({system.chosen})" if case.strategy == "auto" else "",
    }


def prepare(case, folder):
    path = store(case.shape, folder)
    if case.strategy == METIS:
        partition(path, case.ranks)


def jobs(cases, options):
    for case in cases(CORES):
        case = case._replace(device=options.device or "cpu", shape=options.shape or case.shape)
        package = (
            "dgl" if case.system == "DGL" else "pymetis" if case.strategy == METIS else "torch"
        )
        if util.find_spec(package) is None:
            print(f"{case.label} is left out, as {package} is not installed", file=sys.stderr)
            continue
        is_alike = case.system in (OURS, CSR, EDGE_INDEX) and not (case.dropout or case.autocast)
        yield Job(
            (case.title, case.shape, case.label),
            measure,
            (case, options.folder, options.seconds),
            partial(prepare, case, options.folder),
            case.ranks,
            case.threads,
            f"{case.title} {case.shape}" * is_alike,
        )


SUITES = {name: Suite("Model | Shape | System", partial(jobs, x)) for name, x in CASES.items()}
