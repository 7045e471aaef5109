"""Compiles the expressions of a message into fused kernels.

1. `rewrites` splits linear maps, and moves them behind a sum.
2. `stages` cuts off what can run on the nodes, before and after the work on edges.
3. `tracing` runs the rest on one edge, with its backward, under torch's tracer.
4. `lowering` turns the traced operations into `kernels.terms`, by the table in `pointwise`.
5. `fused` puts the terms into passes by target and by source, which each back end emits.
6. `slicing` cuts the terms into blocks of columns or heads, for ranks that divide those.

The first two steps also serve what cannot be compiled, and so runs by blocks.

GAT, GATv2 and max keep kernels of their own. Compiled, they would join no pipeline, and GATv2 would
take two kernels, since its `edge_updater` returns its weights.
"""

from .fused import Fused, compiled
from .slicing import Columns, on_columns
from .stages import Stage, staged

__all__ = ["Columns", "Fused", "Stage", "compiled", "on_columns", "staged"]
