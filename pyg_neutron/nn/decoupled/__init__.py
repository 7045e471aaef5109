"""`DecoupledSequential`: a chain of modules that we can see, and so reorder and recompute."""

from .container import DecoupledSequential

__all__ = ["DecoupledSequential"]
