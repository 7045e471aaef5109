"""Runs any message function, and any aggregation, on the edges into each rank's own targets.

The layer's own code runs once, on `Deferred` tensors that have the whole graph's shapes. An
operation that is known to treat each edge alone, or each target's edges, is only recorded, and runs
later by blocks. Any other operation gets real tensors, divided by target, so it is never wrong.
"""

from . import rules  # noqa: F401  (tells Deferred how to dispatch)
from .deferred import Deferred
from .products import as_product
from .sequences import as_sequences
from .tile import EdgeTile
from .trace import Trace

__all__ = ["Deferred", "EdgeTile", "Trace", "as_product", "as_sequences"]
