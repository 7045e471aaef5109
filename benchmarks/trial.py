"""One rank of one trial, in a process of its own. `run.py` starts these. Linux only."""

import ctypes
import gc
import json
import re
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist

from cases import Case
from systems import SYSTEMS
from workloads import SHAPES

LONG = 12  # Seconds.


class Meter:
    """Peak memory above what is in use now: resident on the CPU, allocated on a GPU."""

    def __init__(self, device):
        self.cuda = device == "cuda"
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
        else:
            gc.collect()  # The planner's probe leaves a heap, which would hide what is added.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self.before = self.peak()

    def peak(self):
        if self.cuda:
            return torch.cuda.max_memory_allocated()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def now(self):
        if self.cuda:
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()
        return time.perf_counter()


def goes_on(marks, epochs, seconds):
    """Rank 0 decides. The first epoch does not count, and one very long one is enough."""
    epochs = 1 if len(marks) > 2 and marks[2] - marks[1] > LONG else epochs
    verdict = torch.tensor(len(marks) < 2 + epochs or marks[-1] - marks[1] < seconds).int()
    if dist.is_initialized():
        dist.broadcast(verdict, 0)
    return bool(verdict)


def measure(case, path, epochs, seconds):
    torch.set_num_threads(case.threads)
    system = SYSTEMS[case.system](case)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first one imports much of torch.
    inputs = system.place(path)

    meter, losses = Meter(case.device), []
    marks = [meter.now()]
    torch.manual_seed(0)
    features, hidden, classes = SHAPES[case.shape].widths
    model, graph = system.setup(inputs, [features, *[hidden] * (case.depth - 1), classes])
    optimizer = torch.optim.Adam(model.to(case.device).parameters(), lr=0.01)
    while goes_on(marks, epochs, seconds):
        optimizer.zero_grad()
        losses.append(system.step(model, graph, inputs).item())
        optimizer.step()
        marks.append(meter.now())
    return {
        "first": marks[1] - marks[0],
        "epochs": [end - start for start, end in pairwise(marks[1:])],
        "added": meter.peak() - meter.before,
        "graph": system.graph_bytes(inputs) if hasattr(system, "graph_bytes") else None,
        "chosen": system.chosen,
        "loss": losses[1],  # After one step, so it depends on the gradients too.
    }


if __name__ == "__main__":
    case, *rest = json.loads(sys.argv[1])
    print(json.dumps({"result": measure(Case(*case), *rest)}))
