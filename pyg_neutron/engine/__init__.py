"""P tasks: sparse products on each rank's columns, with the exchanges around them."""

from .inputs import Inputs
from .propagator import ChunkedPropagator, propagate

__all__ = ["ChunkedPropagator", "Inputs", "propagate"]
