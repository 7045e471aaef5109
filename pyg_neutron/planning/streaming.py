"""What `tensor` needs and costs when the graph and the features stream from files."""

from __future__ import annotations

from ..data.budgeting import COLUMN_BYTES
from ..engine.spills import RESULT_COPIES
from ..engine.streamed_attention import NODE_COPIES
from ..graph.stored import NODE_BYTES
from .workload import Workload

ATTENTION_COPIES = NODE_COPIES + 2  # With those of the exchanges.


def least_room(work: Workload, size: int) -> int:
    """The bytes that a rank must hold in memory. It errs on the high side."""
    fixed = (NODE_BYTES + 2 * COLUMN_BYTES) * work.nodes + work.labels / size
    if work.result:
        whole = max(step.whole for step in work.streamed)
        return int(fixed + whole + RESULT_COPIES * work.result / size)
    most = 0.0
    for step in work.streamed[: work.forward]:
        coming = 0 if step.by_blocks else 2 * step.made  # Gradients.
        if task := step.sparse:
            coming = (
                task.targets * task.row_bytes * (ATTENTION_COPIES + task.hops if task.heads else 2)
            )
        most = max(most, step.whole + (sum(step.rows.values()) - work.features + coming) / size)
    return int(fixed + most)


def bytes_read(work: Workload, size: int) -> float:
    """By a rank in an epoch, at least: the features twice, and the graph for each pass."""
    tasks = [step.sparse for step in work.streamed if step.sparse]
    return 2 * work.features / size + sum(4 * task.edges * task.hops for task in tasks)
