"""`Blockwise`: runs a function that treats each row alone by blocks, and again in backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..kernels import dense, memory
from ..kernels.matrix import sum_dtype
from .budget import ADVICE, Budget
from .streamed import Computed, Streamed, blocks_of, depth_of, put, snapshot, spill, streams

# Takes a block of each input, the number of its first row, and the weights.
Run = Callable[[Sequence[Tensor], int, Sequence[Tensor]], Sequence[Tensor]]
# On a CPU, a larger tensor leaves the cache, and may get fresh huge pages, which doubled the time.
CPU_BYTES = 3 << 19
DEEPEST = 8  # Computations that each read repeats. Beyond so many, a tensor is written out.


def cached_rows(row_bytes: int, device: torch.device, rows: int) -> int:
    """At most so many `rows`, for a block whose widest tensor has these bytes."""
    return max(1, min(rows, CPU_BYTES // max(1, row_bytes)) if device.type == "cpu" else rows)


@dataclass(frozen=True)
class Blockwise:
    """Only the inputs are saved. The gradient of one that streams does too.

    Args:
        name: For the error that refuses a second derivative.
        again: Stands in for `run` in backward, where the results' values are not read.
        size: The rows of a block.
        reduces: Whether `run` gives one row for each block.
        spills: Whether a result of a width goes to a file, by its number.
        deferred: A sample of the only result, if that is to be computed whenever it is read.
        saves_copies: Whether the user may write to an input before backward.
    """

    name: str
    run: Run
    again: Run
    size: int
    budget: Budget | None = None
    reduces: bool = False
    spills: Callable[[int, int], bool] | None = None
    deferred: Tensor | None = None
    saves_copies: bool = False

    def __call__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        return list(_Blockwise.apply(self, len(inputs), *inputs, *weights))

    def allocate(self, at: int, count: int, like: Tensor) -> Tensor:
        shape, budget = (count, *like.shape[1:]), self.budget
        if budget is not None and not self.reduces:
            if self.spills is not None and len(shape) == 2 and self.spills(at, shape[1]):
                return spill(shape, like.dtype, like.device, budget)
            nbytes = count * like.shape[1:].numel() * like.itemsize
            budget.require(nbytes, f"{shape[-1]} activations for each node", ADVICE)
        return memory.empty(shape, like)


def _in_step(tensors: Sequence[Tensor], size: int) -> Iterator[tuple[int, list[Tensor]]]:
    for blocks in zip(*(blocks_of(x, size) for x in tensors), strict=True):
        yield blocks[0][0], [block for _, block in blocks]


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Blockwise, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, weights, device = tensors[:count], tensors[count:], tensors[0].device.type
        ctx.plan, ctx.count = replace(plan, spills=None), count
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        copies = plan.saves_copies and any(ctx.needs_input_grad)
        ctx.save_for_backward(*(map(snapshot, tensors) if copies else tensors))
        if plan.deferred is not None:
            return (_deferred(ctx.plan, ctx.autocast, inputs, weights),)
        rows = max(1, -(-len(inputs[0]) // plan.size)) if plan.reduces else len(inputs[0])
        outs: list[Tensor] = []
        for start, blocks in _in_step(inputs, plan.size):
            results = plan.run(blocks, start, weights)
            outs = outs or [plan.allocate(at, rows, x) for at, x in enumerate(results)]
            for out, result in zip(outs, results, strict=True):
                put(out, start // plan.size if plan.reduces else start, result)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        plan, count, autocast, saved = ctx.plan, ctx.count, ctx.autocast, ctx.saved_tensors
        dense.refuse_second_derivative(plan.name)
        wanted = [at for at, is_needed in enumerate(ctx.needs_input_grad[2:]) if is_needed]
        first, budget = saved[wanted[0]], plan.budget
        # The gradient of a single input that streams, as a loss has, is computed when it is read.
        depth, is_alone = depth_of(*saved, *grads) + 1, len(wanted) == 1 and wanted[0] < count
        defers = is_alone and streams(first) and depth <= DEEPEST and not plan.reduces
        tensors = [snapshot(x) if defers else x.detach() for x in saved]
        grads, totals = tuple(map(snapshot, grads)) if defers else grads, dict[int, Tensor]()

        def parts(size: int) -> Iterator[tuple[int, Sequence[Tensor]]]:
            seeds = _in_step(grads, 1 if plan.reduces else size)
            weights = [x.detach() for x in tensors[count:]]
            for (start, blocks), (_, seed) in zip(
                _in_step(tensors[:count], size), seeds, strict=True
            ):
                leaves = [*(x.detach() for x in blocks), *weights]
                yield start, _gradients(plan, autocast, start, leaves, count, wanted, seed)

        def blocks(step: int) -> Iterator[Tensor]:
            return (found[0] for _, found in parts(min(step, plan.size)))

        if defers and budget is not None:
            array = Computed(tuple(first.shape), first.dtype, blocks, depth)
            totals[wanted[0]] = Streamed.of(array, budget, first.device)
        else:
            totals = {at: _gradient_for(tensors[at], at >= count, budget) for at in wanted}
            for start, found in parts(plan.size):
                for (at, total), part in zip(totals.items(), found, strict=True):
                    total.add_(part) if at >= count else put(total, start, part)
        return None, None, *(totals.get(at) for at in range(len(saved)))


def _deferred(
    plan: Blockwise, autocast: Any, inputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> Tensor:
    """From copies, since it may be read after the optimiser's step."""
    like, budget = plan.deferred, plan.budget
    assert like is not None and budget is not None
    inputs, weights = (list(map(snapshot, given)) for given in (inputs, weights))
    for x in inputs:
        budget.hold(x)

    def blocks(step: int) -> Iterator[Tensor]:
        for start, blocks in _in_step(inputs, min(step, plan.size)):
            with torch.no_grad(), torch.autocast(*autocast):
                (out,) = plan.run(blocks, start, weights)
            yield out

    array = Computed((len(inputs[0]), *like.shape[1:]), like.dtype, blocks, depth_of(*inputs) + 1)
    return Streamed.of(array, budget, like.device)


def _gradient_for(x: Tensor, is_weight: bool, budget: Budget | None) -> Tensor:
    if is_weight:
        return torch.zeros_like(x, dtype=sum_dtype(x.dtype))
    if streams(x) and budget is not None and x.dim() == 2:
        return spill(x.shape, x.dtype, x.device, budget)
    return memory.empty(x.shape, x)


def _gradients(
    plan: Blockwise,
    autocast: Any,
    start: int,
    leaves: list[Tensor],
    count: int,
    wanted: Sequence[int],
    seeds: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Those of one block. The first `count` leaves are its inputs."""
    learned = [leaves[at].requires_grad_() for at in wanted]
    # Leaving inference mode also brings autograd back, where a torch operation reads the gradient.
    with torch.inference_mode(False), torch.enable_grad():
        with torch.autocast(*autocast):
            results = plan.again(leaves[:count], start, leaves[count:])
        ends = [(x, seed) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]
        outs, grads = zip(*ends, strict=True)
        found = torch.autograd.grad(outs, learned, grads, allow_unused=True)
    return [torch.zeros_like(x) if g is None else g for x, g in zip(learned, found, strict=True)]
