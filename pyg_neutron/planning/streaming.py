"""What a strategy needs and costs when the graph and the features stream from files."""

from __future__ import annotations

import math

from ..distributed.placement import Placement
from ..engine.attention_rounds import TILES
from ..engine.streamed_attention import NODE_COPIES
from ..graph.stored import COLUMN_BYTES, NODE_BYTES
from ..storage import Budget
from ..storage.arrays import TILE
from .cost import WAITING, Load
from .hardware import BACKWARD, Hardware, sparse_bytes
from .workload import Workload

ATTENTION_COPIES = NODE_COPIES + 2  # With those of the exchanges.
LOSS_BYTES = 32  # For each row of a result that streams: its place, label, loss and gradient.
RECOMPUTED = 1.5  # T tasks run again in backward, and the last also for the loss's gradient.


def least_room(work: Workload, holders: int) -> int:
    """An upper estimate of the bytes that a rank keeps in memory, if `holders` ranks have rows."""
    attends = any(step.sparse and step.sparse.heads for step in work.streamed)
    fixed = (NODE_BYTES + COLUMN_BYTES + 4 * TILES * attends) * work.nodes + work.labels / holders
    if work.result:
        whole = max(step.whole for step in work.streamed)
        # A result that is not large stays in memory, and takes up to half of the room.
        return int(fixed + whole + 2 * LOSS_BYTES * work.nodes / holders)
    most = 0.0
    for step in work.streamed[: work.forward]:
        coming = 0 if step.by_blocks else 2 * step.made  # Gradients.
        if task := step.sparse:
            coming = (
                task.targets * task.row_bytes * (ATTENTION_COPIES + task.hops if task.heads else 2)
            )
        most = max(most, step.whole + (sum(step.rows.values()) - work.features + coming) / holders)
    return int(fixed + COLUMN_BYTES * work.nodes + most)


def streamed_loads(
    work: Workload,
    rates: Hardware,
    size: int,
    placement: Placement | None,
    grid: tuple[int, int] | None,
    budget: int,
) -> tuple[Load, ...]:
    """Each rank's load, assuming that all activations spill and that no read overlaps work."""
    holders = placement.transformers if placement else range(size)
    workers = placement.propagators if placement else range(size)
    row_groups = grid[0] if grid else 1
    blocks, free = len(workers) // row_groups, Budget(budget).room - least_room(work, len(holders))
    transform, propagate = 2 * work.features / len(holders) / rates.storage, 0.0
    inward = outward = 0.0  # The bytes that a holder and a worker send.
    for step in work.steps if work.result else work.streamed:
        if (task := step.sparse) is None:
            seconds = RECOMPUTED * (step.flops / rates.dense + step.moved / rates.memory)
            transform += seconds / len(holders) if step.divides else seconds
        elif not task.is_once:
            column = task.sources * task.itemsize * (TILES if task.heads else 1)
            width, fitting = math.ceil(task.width / blocks), max(1, free // max(1, column))
            each = min(width, fitting // TILE * TILE or fitting)
            passes = math.ceil(width / each) * task.hops
            passes *= 2 * (BACKWARD if task.is_backward else 1) if task.heads else 1
            edges, nodes = task.edges / row_groups, task.targets // row_groups
            product = sparse_bytes(nodes, edges, each * task.itemsize) / rates.sparse
            propagate += passes * (product + 4 * edges / rates.storage)
            moved = task.hops * task.sources * task.row_bytes
            transform += 4 * moved / len(holders) / rates.storage  # Both ends are written and read.
            stays = 0 if placement else 1 / len(workers)
            inward += moved * row_groups * (1 - stays) / len(holders)
            outward += moved * (1 - stays * row_groups) / len(workers)

    def load(rank: int) -> Load:
        busy = transform * (rank in holders) + propagate * (rank in workers)
        sent = inward * (rank in holders) + outward * (rank in workers)
        return Load(WAITING * busy + sent / rates.exchange, budget, int(sent))

    return tuple(map(load, range(size)))
