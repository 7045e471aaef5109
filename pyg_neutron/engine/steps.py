"""The steps that a layer lowers itself to.

Steps read and write named values, each with a row for every node. A layer finds its input in
`"x"`, and its result is that of its last step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import Linear as PyGLinear

from .. import _compat
from ..storage.linear import linear as linear_rows

if TYPE_CHECKING:
    from .reduction import Reduction


@dataclass(frozen=True)
class RowMap:
    """A T task: `output = run(*inputs, *weights)`, where `run` treats each row alone.

    It gets plain tensors, perhaps a block of rows at a time and again in backward. So it must
    have no state, and no tensor other than its arguments.
    """

    run: Callable[..., Tensor]
    inputs: tuple[str, ...] = ("x",)
    output: str = "x"
    weights: tuple[Tensor, ...] = ()
    saves: bool = True  # Whether backward reads an input or the output.
    takes_row: bool = False  # Whether `run` also gets the number of its first row, as `row`.


class Linear(RowMap):
    """`F.linear`, with its weight and any bias. It may change places with a sum over neighbours."""


class Add(RowMap):
    """The sum of two values, or of a value and a bias. It works in place where it can."""


@dataclass(frozen=True)
class CallModule:
    """`output = module(input, *arguments)`, for any module. It may run hooks, or mix rows."""

    module: Callable[..., Tensor]
    inputs: tuple[str, ...] = ("x",)
    output: str = "x"
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Aggregate:
    """A P task: `z = (1 - teleport) * reduction(z) + teleport * x`, `hops` times, from `z = x`.

    Here `x` is the first input. Attention also takes the sources' keys and any targets' keys.
    """

    reduction: Reduction
    inputs: tuple[str, ...] = ("x",)
    output: str = "x"
    hops: int = 1
    teleport: float = 0.0
    is_kept: bool = False  # Whether its input is constant, so that it runs only once.

    @property
    def is_one_hop(self) -> bool:
        """Whether it is the reduction alone: one hop, and no teleport."""
        return self.hops == 1 and not self.teleport


@dataclass(frozen=True)
class Select:
    """Picks the rows of `level` from a value on the wider `source_level` of a receptive field."""

    inputs: tuple[str, ...]
    output: str
    source_level: int
    level: int


Step = RowMap | CallModule | Aggregate | Select


def is_simple_linear(module: object) -> bool:
    """Whether calling it is `F.linear` and nothing else."""
    return type(module) in (PyGLinear, torch.nn.Linear) and not _compat.has_hooks(module)  # type: ignore[arg-type]


def linear(module: Module, input: str = "x", output: str = "x") -> Linear | CallModule:
    """The step that applies a module which is usually a linear map."""
    if not is_simple_linear(module):
        return CallModule(module, (input,), output)
    weights: Any = (module.weight,) if module.bias is None else (module.weight, module.bias)
    return Linear(linear_rows, (input,), output, weights)


def add(name: str, other: str) -> Add:
    return Add(torch.add, (name, other), name, saves=False)


def add_bias(bias: Tensor | None, name: str = "x") -> list[Step]:
    """The step that adds `bias` to the value `name`, or no step if there is no bias."""
    return [] if bias is None else [Add(torch.add, (name,), name, (bias,), saves=False)]


def needed_by(steps: Sequence[Step], results: Iterable[str]) -> list[list[str]]:
    """Before each step, and after the last, the values that are still to be read."""
    found = [list(results)]
    for step in reversed(steps):
        later = [name for name in found[-1] if name != step.output]
        found.append(list(dict.fromkeys([*step.inputs, *later])))
    return found[::-1]
