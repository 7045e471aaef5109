"""Launches Triton kernels, and falls back to torch's operations where they cannot be compiled."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

failures: dict[str, str] = {}  # The functions whose Triton form has failed, with the cause.


class CompileError(RuntimeError):
    """A Triton kernel did not start, so it has written nothing."""


@cache
def has_triton() -> bool:
    """CUDA builds of torch bring it, except on Windows."""
    return find_spec("triton") is not None


def uses_triton(name: str) -> bool:
    """Whether the function `name` runs its Triton form."""
    return has_triton() and name not in failures


def cdiv(a: int, b: int) -> int:
    """Triton's own helpers take microseconds."""
    return -(-a // b)


def power_of_two(at_least: int) -> int:
    return 1 << max(0, at_least - 1).bit_length()


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Runs `kernel(first, *args)` on the current stream of the device that holds `first`."""
    device = first.get_device()
    is_current = not first.is_cuda or device == torch.cuda.current_device()
    try:
        with nullcontext() if is_current else torch.cuda.device(device):
            kernel[grid](first, *args, **{"enable_fp_fusion": True, **options})
    except Exception as error:  # Triton, ptxas and the C compiler each raise their own kinds.
        raise CompileError(f"{type(error).__name__}: {error}") from error


def prefers_triton(module: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorates a function in torch's operations. Its namesake in `module` runs if it can."""

    def decorate(fallback: Callable[P, T]) -> Callable[P, T]:
        name = fallback.__name__

        @cache
        def compiled() -> Callable[P, T]:
            return getattr(import_module(f".{module}", __package__), name)

        @wraps(fallback)
        def run(*args: P.args, **kwargs: P.kwargs) -> T:
            if uses_triton(name):
                try:
                    return compiled()(*args, **kwargs)
                except (CompileError, ImportError) as error:
                    _give_up(name, error)
            return fallback(*args, **kwargs)

        return run

    return decorate


def _give_up(name: str, error: Exception) -> None:
    cause = str(error).strip()[-500:]
    if not failures:
        warnings.warn(
            f"Triton cannot compile the kernel for '{name}'. This kernel, and any other that "
            "fails, falls back to cuSPARSE or torch's operations, which give the same result more "
            f"slowly. The cause: {cause}",
            stacklevel=2,
        )
    failures[name] = cause
