"""The one engine: the steps that layers lower themselves to, their rewrites, and the executor."""

from .propagator import ChunkedPropagator, propagate

__all__ = ["ChunkedPropagator", "propagate"]
