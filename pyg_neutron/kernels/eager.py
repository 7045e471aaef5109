"""Keeps `torch.compile` out of this package."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
REASON = (
    "pyg_neutron runs its own kernels and collectives, which cannot be traced. Leave out "
    "fullgraph=True, and the code between its calls is compiled"
)


def eager(function: F) -> F:
    """Stops `torch.compile` at a function. Each entry point that a `forward` can call needs it."""
    return torch.compiler.disable(function, reason=REASON)
