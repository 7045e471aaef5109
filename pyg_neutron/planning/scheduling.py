"""The task scheduling model of NeutronTask (2025), section 5.2."""

from __future__ import annotations

from .hardware import Hardware
from .workload import Workload

GAMMA = 0.5  # Of equation 6. The paper leaves it to experiment.


def schedule(work: Workload, hardware: Hardware, size: int) -> int:
    """How many of `size` ranks do T tasks, by equations 5 to 8.

    Scoring an edge takes `2 d` operations here, in place of the paper's `2 d^2`, and belongs to P.
    """
    transform = propagate = 0.0
    for step in work.streamed:
        transform += step.flops / hardware.dense
        if task := step.sparse:
            width, passes = task.width, task.hops + bool(task.heads)
            compute = 2 * task.edges * width / hardware.dense
            access = (task.edges * (1 + 2 * width) + task.targets) * task.itemsize / hardware.sparse
            propagate += passes * (GAMMA * compute + (1 - GAMMA) * access)
    share = propagate / (propagate + transform) if propagate else 0.0
    return size - min(max(round(size * share), 1), size - 1)
