"""`Segment`: row maps that run together, at once or by blocks of rows and again in backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import dense
from ..storage import Budget
from ..storage.blockwise import Blockwise, Run, cached_rows
from .rewrites import is_read_later
from .steps import Linear, RowMap, needed_by

# Rows in a block. On CPU a block's activations stay in cache; a GPU needs more to stay busy.
BLOCK_ROWS = {"cpu": 4096, "cuda": 1 << 17}
Values = dict[str, Tensor]


@dataclass(frozen=True)
class Segment:
    """Consecutive row maps, and the names of the values that are wanted from them."""

    steps: Sequence[RowMap]
    outputs: Sequence[str]

    @cached_property
    def _needed(self) -> list[list[str]]:
        return needed_by(self.steps, self.outputs)

    @property
    def inputs(self) -> list[str]:
        return self._needed[0]

    @property
    def weights(self) -> list[Tensor]:
        return [weight for step in self.steps for weight in step.weights]

    def run(self, inputs: Sequence[Tensor], row: int, weights: Sequence[Tensor]) -> list[Tensor]:
        """Runs it on rows that begin at `row`, with `weights` in place of the steps' own."""
        values, remaining = dict(zip(self.inputs, inputs, strict=True)), iter(weights)
        for step, needed in zip(self.steps, self._needed[1:], strict=True):
            own = [next(remaining) for _ in step.weights]
            values[step.output] = run_map(step, values, row, own)
            values = {name: values[name] for name in needed}
        return [values[name] for name in self.outputs]

    def for_blocks(self, is_repeated: bool) -> Segment:
        """A copy whose linear maps suit small blocks.

        If it `is_repeated` for backward, it skips the forward of any map whose result no step
        reads.
        """

        def changed(at: int, step: RowMap) -> RowMap:
            is_unread = is_repeated and not is_read_later(self.steps, at)
            run = _UnreadLinear.apply if is_unread else _block_linear
            return replace(step, run=run) if isinstance(step, Linear) else step

        return Segment([changed(*pair) for pair in enumerate(self.steps)], self.outputs)


def run_map(step: RowMap, values: Values, row: int, weights: Sequence[Tensor]) -> Tensor:
    inputs = [values[name] for name in step.inputs]
    return step.run(*inputs, *weights, row=row) if step.takes_row else step.run(*inputs, *weights)


def sample_of(x: Tensor) -> Tensor:
    """A plain tensor of the same kind without rows, which needs a gradient if `x` does."""
    sample = torch.empty((0, *x.shape[1:]), dtype=x.dtype, device=x.device)
    return sample.requires_grad_(x.requires_grad and torch.is_grad_enabled())


def sample_after(step: RowMap, samples: Values) -> Tensor:
    """The result for no rows. A wrong width fails here, on all ranks."""
    with torch.no_grad():
        out = sample_of(run_map(step, samples, 0, step.weights))
    sources = [*(samples[name] for name in step.inputs), *step.weights]
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in sources)
    return out.requires_grad_(learns and out.is_floating_point())


@dataclass(frozen=True)
class Blocks:
    """Runs a segment by blocks of rows, and keeps only its inputs for backward.

    It gives a row for each row or, if the last step `reduces`, one for each block.
    """

    segment: Segment
    first_row: int
    reduces: bool = False
    budget: Budget | None = None
    spills: Callable[[str, int], bool] | None = None  # Whether a result of a width goes to a file.
    deferred: Tensor | None = None  # A sample of the result, if that is computed when it is read.

    def __call__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        segment, first_row, spills = self.segment, self.first_row, self.spills
        is_cast = torch.is_autocast_enabled(inputs[0].device.type)

        def run(is_repeated: bool) -> Run:
            own = segment if is_cast else segment.for_blocks(is_repeated)
            return lambda blocks, row, weights: own.run(blocks, first_row + row, weights)

        name = "recompute=True" if self.budget is None else "A chain under a memory_budget"
        plan = Blockwise(name, run(False), run(True), self.size(inputs), self.budget, self.reduces)
        if spills is not None:
            plan = replace(plan, spills=lambda at, width: spills(segment.outputs[at], width))
        return replace(plan, deferred=self.deferred)(inputs, weights)

    def size(self, inputs: Sequence[Tensor]) -> int:
        """How many rows a block has."""
        size = BLOCK_ROWS["cpu" if inputs[0].device.type == "cpu" else "cuda"]
        if self.budget is None:
            return size
        samples = dict(zip(self.segment.inputs, map(sample_of, inputs), strict=True))
        widths = [x.shape[1:].numel() for x in samples.values()]
        ends = sum(widths)
        for step in self.segment.steps:
            samples[step.output] = sample_after(step, samples)
            widths.append(samples[step.output].shape[1:].numel())
        ends += 2 * sum(samples[name].shape[1:].numel() for name in self.segment.outputs)
        # What backward saves, its gradients, and the buffers that files are read into.
        row_bytes = (sum(widths) + 2 * max(widths) + ends) * inputs[0].itemsize
        size = min(size, self.budget.working // max(1, row_bytes))
        return cached_rows(max(widths) * inputs[0].itemsize, inputs[0].device, size)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return dense.product(x, weight, bias, x.new_empty(len(x), len(weight)))


def _block_linear(x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    is_usual = x.dim() == 2 and x.size(1) == weight.size(1)
    return _BlockLinear.apply(x, weight, *bias) if is_usual else F.linear(x, weight, *bias)


class _BlockLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _linear(x, weight, *bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, *needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _linear(grad, weight.t()) if needs_x else None,
            dense.gram(grad, x) if needs_weight else None,
            *(grad.sum(0) if needs else None for needs in needs_bias),
        )


class _UnreadLinear(_BlockLinear):
    """A last step of a recomputation: only its backward is needed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_zeros(()).expand(len(x), len(weight))
