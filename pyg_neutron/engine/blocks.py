"""`Segment`: row maps that run together, at once or by blocks of rows and again in backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels import dense, memory
from ..kernels.matrix import sum_dtype
from ..storage import Budget, blocks_of
from ..storage.budget import ADVICE
from ..storage.streamed import put, spill, streams
from .rewrites import is_read_later
from .steps import Linear, RowMap, needed_by

# Rows in a block. On CPU a block's activations stay in cache; a GPU needs more to stay busy.
BLOCK_ROWS = {"cpu": 4096, "cuda": 1 << 17}
Values = dict[str, Tensor]


@dataclass(frozen=True)
class Segment:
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
        """On the rows from `row` on, with other tensors in place of the steps' weights."""
        values, remaining = dict(zip(self.inputs, inputs, strict=True)), iter(weights)
        for step, needed in zip(self.steps, self._needed[1:], strict=True):
            own = [next(remaining) for _ in step.weights]
            values[step.output] = run_map(step, values, row, own)
            values = {name: values[name] for name in needed}
        return [values[name] for name in self.outputs]

    def with_last_maps(self, run: Callable[..., Tensor]) -> Segment:
        """With `run` in place of each linear map whose result no step reads."""
        steps = [
            replace(step, run=run)
            if isinstance(step, Linear) and not is_read_later(self.steps, at)
            else step
            for at, step in enumerate(self.steps)
        ]
        return Segment(steps, self.outputs)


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

    def __call__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        return list(_ByBlocks.apply(self, *inputs, *weights))

    def size(self, inputs: Sequence[Tensor]) -> int:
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
        return max(1, min(size, self.budget.working // max(1, row_bytes)))

    def allocate(self, name: str, count: int, like: Tensor) -> Tensor:
        shape, budget = (count, *like.shape[1:]), self.budget
        if budget is not None and not self.reduces:
            if self.spills is not None and len(shape) == 2 and self.spills(name, shape[1]):
                return spill(shape, like.dtype, like.device, budget)
            nbytes = count * like.shape[1:].numel() * like.itemsize
            budget.require(nbytes, f"{shape[-1]} activations for each node", ADVICE)
        return memory.empty(shape, like)


class _ByBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Blocks, *tensors: Tensor) -> tuple[Tensor, ...]:
        segment = plan.segment
        inputs, weights = tensors[: len(segment.inputs)], tensors[len(segment.inputs) :]
        device, size, count = inputs[0].device.type, plan.size(inputs), len(inputs[0])
        ctx.plan, ctx.size = replace(plan, spills=None), size
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.save_for_backward(*tensors)
        segment = segment if ctx.autocast[2] else segment.with_last_maps(_linear)
        count, outs = max(1, -(-count // size)) if plan.reduces else count, list[Tensor]()
        for blocks in zip(*(blocks_of(x, size) for x in inputs), strict=True):
            start = blocks[0][0]
            results = segment.run([x for _, x in blocks], plan.first_row + start, weights)
            named = zip(segment.outputs, results, strict=True)
            outs = outs or [plan.allocate(name, count, result) for name, result in named]
            for out, result in zip(outs, results, strict=True):
                put(out, start // size if plan.reduces else start, result)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        dense.refuse_second_derivative("recompute=True")
        plan, needs, saved = ctx.plan, ctx.needs_input_grad[1:], ctx.saved_tensors
        segment = plan.segment
        segment = segment if ctx.autocast[2] else segment.with_last_maps(_UnreadLinear.apply)
        count = len(segment.inputs)
        weights = [
            x.detach().requires_grad_(needs[at]) for at, x in enumerate(saved[count:], count)
        ]
        totals: dict[int, Tensor] = {}
        for at, x in ((at, x) for at, x in enumerate(saved) if needs[at]):
            if at >= count:
                totals[at] = torch.zeros_like(x, dtype=sum_dtype(x.dtype))
            elif streams(x) and plan.budget is not None:
                totals[at] = spill(x.shape, x.dtype, x.device, plan.budget)
            else:
                totals[at] = memory.empty(x.shape, x)
        inputs = zip(*(blocks_of(x, ctx.size) for x in saved[:count]), strict=True)
        seeds = zip(*(blocks_of(x, 1 if plan.reduces else ctx.size) for x in grads), strict=True)
        for blocks, seed in zip(inputs, seeds, strict=True):
            start = blocks[0][0]
            leaves = [x.detach().requires_grad_(needs[at]) for at, (_, x) in enumerate(blocks)]
            with torch.enable_grad(), torch.autocast(*ctx.autocast):
                results = segment.run(leaves, plan.first_row + start, weights)
            ends = [
                (x, grad) for x, (_, grad) in zip(results, seed, strict=True) if x.requires_grad
            ]
            wanted = [[*leaves, *weights][at] for at in totals]
            found = torch.autograd.grad([x for x, _ in ends], wanted, [grad for _, grad in ends])
            for (at, total), part in zip(totals.items(), found, strict=True):
                if at >= count:
                    total.add_(part)
                else:
                    put(total, start, part)
        return None, *(totals.get(at) for at in range(len(saved)))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dim() != 2 or x.size(1) != weight.size(1):
        return F.linear(x, weight, bias)
    return dense.product(x, weight, bias, x.new_empty(len(x), len(weight)))


class _UnreadLinear(torch.autograd.Function):
    """A last step of a recomputation: only its backward is needed."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.new_zeros(()).expand(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (needs_x, needs_weight, *needs_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _linear(grad, weight.t()) if needs_x else None,
            dense.gram(grad, x) if needs_weight else None,
            *(grad.sum(0) if needs else None for needs in needs_bias),
        )
