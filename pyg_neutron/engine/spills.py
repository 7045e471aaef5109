"""Which activations of a chain go to scratch files, under a budget.

Only what lies between a T task and a P task is ever whole. It stays in memory while the budget
has room for it and for the gradients that are still to come.
"""

from __future__ import annotations

import torch

from ..distributed import Layout
from ..distributed.agreement import Agreement

# The result, that of the step before, the rows that the loss reads, and two gradients.
RESULT_COPIES = 4.5


class Spills:
    def __init__(self, rows: Layout, itemsize: int, result_width: int) -> None:
        budget, group = rows.budget, rows.group
        assert budget is not None
        self.column = max(rows.counts) * itemsize
        self.result = self.column * result_width
        self.spare = int(self.result * (RESULT_COPIES if torch.is_grad_enabled() else 2))
        with Agreement(group, "DecoupledSequential"):
            what = "the model's result and its gradients"
            budget.require_in_all(budget.fixed + self.spare, what, "More ranks divide them")
        # All ranks decide alike, since the number of exchanges depends on it.
        self.free = min(free for (free,) in group.share(budget.free))

    def takes(self, width: int, is_saved: bool) -> bool:
        """Whether an activation goes to a file. A saved one lives until backward."""
        size = self.column * width
        kept = size if is_saved and torch.is_grad_enabled() else 0
        if max(4 * size + self.result, kept + self.spare) > self.free:
            return True
        self.free -= kept
        return False
