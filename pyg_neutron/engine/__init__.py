"""The engine: the steps that layers lower themselves to, their rewrites, and the executor.

Start with `steps.py` and `executor.py`. These words recur throughout:

- A *sample* is a tensor without rows. It tells the type and the width of a value that has not been
  computed yet, and whether that value needs a gradient.
- A tensor *learns* if it needs a gradient.
- The *holders* of a P task are the ranks that store its rows. Its *workers* compute its tiles.
- To *spill* a tensor is to keep it in a scratch file, under a memory budget.
- `end` is a row of an `edge_index`. Messages arrive at end 1, or at 0 under the opposite `flow`.
"""

from . import sparse_products  # noqa: F401  (adds a rule for NodeTensors)
from .propagator import ChunkedPropagator, propagate

__all__ = ["ChunkedPropagator", "propagate"]
