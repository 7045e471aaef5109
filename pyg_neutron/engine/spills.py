"""Which activations of a chain leave the device's memory, under a budget.

Only what lies between a T task and a P task is ever whole. It stays in memory while the budget
has room for it and for the gradients that are still to come.

A T task computes its activations again from its own spilled input. Starting from the first T
rank's, as NeutronTask's Algorithm 2 does, would repeat every P task before it.
"""

from __future__ import annotations

import torch

from ..distributed import Layout

# A result in memory, that of the step before, the rows that the loss reads, and two gradients.
RESULT_COPIES = 4.5
TILE_BYTES = 128  # For each row, what a P task should have beside its input and its result.


class Spills:
    """Counts the budget's free bytes through one forward pass."""

    def __init__(self, rows: Layout, itemsize: int, result_width: int) -> None:
        """`rows` is the layout of the chain's result."""
        assert rows.budget is not None
        self.budget, self.itemsize, self.result_width = rows.budget, itemsize, result_width
        result = max(rows.counts) * itemsize * result_width
        self.result = 0 if self.budget.is_large(result) else result
        self.spare = int(self.result * (RESULT_COPIES if torch.is_grad_enabled() else 2))
        # All ranks decide alike, since the number of exchanges depends on it.
        self.free = min(free for (free,) in rows.group.share(self.budget.free))

    def takes(self, rows: Layout, width: int, is_saved: bool, other: Layout | None = None) -> bool:
        """Whether an activation goes to a file. If not, its memory is counted as used.

        One that `is_saved` lives until backward. It is the input or the result of a P task, whose
        opposite end has the layout `other`, or by default `rows`.
        """
        size = max(rows.counts) * self.itemsize * width
        kept = size if is_saved and torch.is_grad_enabled() else 0
        passing = size + kept + max((other or rows).counts) * self.itemsize * width
        passing += min(size, TILE_BYTES * rows.total) + self.result
        may_be_result = is_saved and self.result_width in (0, width) and self.budget.is_large(size)
        if may_be_result or max(passing, kept + self.spare) > self.free:
            return True
        self.free -= kept
        return False
