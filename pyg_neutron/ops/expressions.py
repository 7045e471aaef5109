"""`Expression`: what a message function computes, in a form that runs on any block of targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

# What a tensor has a row for. A `whole` one, such as a weight, is the same for every block.
Space = Literal["sources", "targets", "edges", "whole"]
# The operations that other code looks for. Any other is a `map`.
Kind = Literal["input", "map", "reshape", "mul", "fill", "sum", "reduction"]


@dataclass(eq=False)
class Expression:
    """Either an input, or `run(block, *operands)`.

    An input's `tensor` has a row for each of the things that it `reads`. A block reads the rows
    of sources once for each edge, so such an input's own `space` is that of the edges.
    """

    space: Space
    axis: int  # That of the rows.
    shape: torch.Size  # With all rows. An operation with several results has that of its first.
    dtype: torch.dtype
    requires_grad: bool
    kind: Kind = "input"
    run: Callable[..., Any] | None = None
    operands: tuple[Expression, ...] = ()
    tensor: Tensor | None = None
    reads: Space | None = None
    names: Space | None = None  # If it holds the id of each edge's source or target, which.
    scratch_bytes: int = 0  # For each row, what `run` needs beside its result.

    @property
    def is_stored(self) -> bool:
        return self.reads == self.space

    @property
    def row_shape(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def shape_for(self, count: int) -> tuple[int, ...]:
        return (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])

    def store(self, tensor: Tensor) -> None:
        """From now on, whatever depends on it reads this."""
        self.kind, self.run, self.operands = "input", None, ()
        self.tensor, self.reads = tensor, self.space


def in_order(outputs: Iterable[Expression]) -> list[Expression]:
    """These and all that they depend on, each after its operands."""
    found: dict[Expression, None] = {}
    pending = [(output, False) for output in outputs][::-1]
    while pending:
        expression, is_ready = pending.pop()
        if is_ready:
            found[expression] = None
        elif expression not in found:
            pending += [(expression, True), *((x, False) for x in expression.operands[::-1])]
    return list(found)
