"""One rank of one trial, in a process of its own. `run.py` starts these. Linux only."""

import json
import re
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

from cases import Case
from systems import SYSTEMS
from workloads import SHAPES


class Meter:
    """Peak memory above what is in use now: resident on the CPU, allocated on a GPU."""

    def __init__(self, device):
        self.cuda = device == "cuda"
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
        else:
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


def measure(case, path, epochs):
    torch.set_num_threads(case.threads)
    system = SYSTEMS[case.system](case)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first one imports much of torch.
    inputs = system.place(torch.load(path))
    x, y, mask = inputs["x"], inputs["y"], inputs["mask"]

    meter = Meter(case.device)
    marks = [meter.now()]
    torch.manual_seed(0)
    features, hidden, classes = SHAPES[case.shape].widths
    model, graph = system.setup(inputs, [features, *[hidden] * (case.depth - 1), classes])
    optimizer = torch.optim.Adam(model.to(case.device).parameters(), lr=0.01)
    for _ in range(1 + epochs):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x, graph)[mask], y[mask])
        loss.backward()
        optimizer.step()
        marks.append(meter.now())
    return {
        "first": marks[1] - marks[0],
        "epochs": [end - start for start, end in pairwise(marks[1:])],
        "added": meter.peak() - meter.before,
        "graph": system.graph_bytes(inputs) if hasattr(system, "graph_bytes") else None,
        "loss": loss.item(),
    }


if __name__ == "__main__":
    case, path, epochs = json.loads(sys.argv[1])
    print(json.dumps(measure(Case(*case), path, epochs)))
