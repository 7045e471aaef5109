"""`Expression`: what a message function computes, in a form that runs on any block of targets."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..kernels.terms import Space, in_order

__all__ = ["Expression", "Kind", "Space", "filled", "in_order", "inputs_of", "rebuilt"]

# The operations that other code looks for. Any other that treats each row alone is a `map`.
Kind = Literal[
    "input",
    # These treat each row alone. Their `run` takes the number of rows.
    "map",
    "results",  # An operation with several. A `view` picks each of them.
    "fill",
    "pointwise",  # A power has a constant exponent as its `detail`.
    "add",  # These four have two operands, or one and a number as their `detail`.
    "sub",
    "mul",
    "div",
    "reshape",
    "view",  # Any other rearrangement.
    "select",  # A view that leaves the last axis whole.
    "cat",  # Along the last axis.
    "linear",  # With the operands of `F.linear`.
    "matmul",  # By one matrix, from the right.
    "lookup",  # In a table, by one id for each row. If negative ids wrap, `detail` is true.
    # Their `run` takes the block.
    "lift",  # From the targets to their edges.
    "dropout",  # Its `detail` is the rate and the key.
    "sum",
    "max",
    "min",
    "reduction",  # Any other, over each target's edges.
]
REDUCTIONS = ("sum", "max", "min", "reduction")


@dataclass(eq=False)
class Expression:
    """Either an input, or the result of `run` on its operands.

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
    name: str = ""  # The operation's, for the user.
    # With the kind, the operands and the result's shape, it tells all that `run` does. An
    # operation that has `None` is never compiled.
    key: Hashable = ()
    detail: Any = None
    tensor: Tensor | None = None
    reads: Space | None = None
    names: Space | None = None  # If it holds the id of each edge's source or target, which.
    scratch_bytes: int = 0  # For each row, what `run` needs beside its result.

    @property
    def is_stored(self) -> bool:
        """Whether its value exists as a tensor, with a row for each thing in its `space`."""
        return self.reads == self.space

    @property
    def takes_block(self) -> bool:
        return self.kind in ("lift", "dropout", *REDUCTIONS)

    @property
    def row_shape(self) -> tuple[int, ...]:
        if self.space == "whole":
            return tuple(self.shape)
        return (*self.shape[: self.axis], *self.shape[self.axis + 1 :])

    @property
    def row_size(self) -> int:
        return math.prod(self.row_shape)

    @property
    def row_bytes(self) -> int:
        return self.row_size * self.dtype.itemsize

    def shape_for(self, count: int) -> tuple[int, ...]:
        if self.space == "whole":
            return tuple(self.shape)
        return (*self.shape[: self.axis], count, *self.shape[self.axis + 1 :])

    def as_input(self, reads: Space) -> Expression:
        """An input that stands for it."""
        space: Space = "edges" if reads == "sources" else reads
        return Expression(space, self.axis, self.shape, self.dtype, self.requires_grad, reads=reads)

    def store(self, tensor: Tensor) -> None:
        """Turns it into an input with this value, which whatever depends on it then reads."""
        self.kind, self.run, self.operands, self.key, self.detail = "input", None, (), (), None
        self.tensor, self.reads = tensor, self.space


def filled(
    shape: Any, value: float, dtype: torch.dtype, space: Space, axis: int, device: torch.device
) -> Expression:
    def run(count: int) -> Tensor:
        return torch.full(
            (*shape[:axis], count, *shape[axis + 1 :]), value, dtype=dtype, device=device
        )

    return Expression(space, axis, torch.Size(shape), dtype, False, "fill", run, key=repr(value))


def inputs_of(outputs: Iterable[Expression]) -> list[Expression]:
    """The inputs that these depend on, in the order in which programs and kernels take them."""
    return [x for x in in_order(outputs) if x.run is None]


def rebuilt(
    outputs: Iterable[Expression],
    change: Callable[[Expression], Expression] = lambda x: x,
    known: dict[Expression, Expression] | None = None,
) -> list[Expression]:
    """Copies the outputs, with each expression in `known` replaced by its entry there.

    Every other expression passes through `change`, after its operands have.
    """
    outputs, found = list(outputs), dict(known or {})
    for x in in_order(outputs, found.__contains__):
        if x not in found:
            operands = tuple(found[operand] for operand in x.operands)
            found[x] = change(x if operands == x.operands else replace(x, operands=operands))
    return [found[x] for x in outputs]
