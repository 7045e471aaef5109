"""The one engine: the steps that layers lower themselves to, their rewrites, and the executor."""

from . import sparse_products  # noqa: F401  (adds a rule for NodeTensors)
from .propagator import ChunkedPropagator, propagate

__all__ = ["ChunkedPropagator", "propagate"]
