"""Runs a message on edges that arrive in parts, each with all the edges of some targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels import memory
from ..kernels.spans import span
from ..storage import Budget
from .blocks import EdgesByTarget, Program
from .compiler import Fused
from .messages import (
    as_results,
    at_once,
    block_by_block,
    forward_of,
    gradients,
    saved_as,
    zeros_for,
)


class Part(NamedTuple):
    graph: EdgesByTarget
    targets: slice
    streamed: dict[int, Tensor]  # Its rows of the inputs that are in files, by their places.

    def place(self, space: str | None) -> Tensor | slice:
        """The part's rows in an input that is in memory."""
        if space == "edges":
            return self.graph.ids_of_rows()
        return self.targets if space == "targets" else slice(None)

    def read(self, program: Program, inputs: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for at, (x, (space, _)) in enumerate(zip(inputs, program.reads, strict=True)):
            if at in self.streamed:
                found.append(self.streamed[at])
            else:
                found.append(x[self.place(space)] if space in ("edges", "targets") else x)
        return found


class Parts(NamedTuple):
    num_targets: int
    in_turn: Callable[[], Iterator[Part]]  # At least one. Each is overwritten after the next.
    as_one: Callable[[], Part]  # For a second derivative.
    budget: Budget


def by_parts(
    program: Program,
    fused: Fused | None,
    parts: Parts,
    inputs: Sequence[Tensor],
    is_private: Sequence[bool],
) -> list[Tensor]:
    """As `messages.on_edges`, a part at a time. All results must have a row for each target."""
    return list(_ByParts.apply(program, fused, parts, *saved_as(inputs, is_private)))


class _ByParts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, program: Program, fused: Fused | None, parts: Parts, *inputs: Tensor
    ) -> Any:
        joined: list[Tensor] = []
        with span("P"):
            for part in parts.in_turn():
                outs, saved = forward_of(program, fused, part.graph, part.read(program, inputs))
                if saved is None:
                    fused, joined = None, joined[: len(outs)]
                found = [*outs, *(saved or [])]
                joined = joined or [
                    memory.empty((parts.num_targets, *x.shape[1:]), x) for x in found
                ]
                for whole, x in zip(joined, found, strict=True):
                    whole[part.targets] = x
        ctx.program, ctx.fused, ctx.parts = program, fused, parts
        ctx.save_for_backward(*inputs, *joined[len(outs) :])
        pairs = zip(inputs, program.reads, strict=True)
        for x in (*joined, *(x for x, (space, _) in pairs if space in ("sources", "targets"))):
            parts.budget.hold(x)
        return as_results(ctx, program, joined[: len(outs)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        inputs, saved = tensors[: len(needs)], tensors[len(needs) :]
        learned = [at for at, is_needed in enumerate(needs) if is_needed]
        with torch.autocast(inputs[0].device.type, enabled=False), span("P"):
            if torch.is_grad_enabled():
                part, views = ctx.parts.as_one(), [x.view_as(x) for x in inputs]
                outs = at_once(ctx.program, part.graph, part.read(ctx.program, views))
                every = gradients(outs, grads, [views[at] for at in learned])
                found = dict(zip(learned, every, strict=True))
            else:
                totals: dict[int, Tensor] = {}
                for part in ctx.parts.in_turn():
                    _add_gradients(ctx, part, inputs, saved, learned, grads, totals)
                found = {at: total.to(inputs[at].dtype) for at, total in totals.items()}
        return None, None, None, *(found.get(at) for at in range(len(inputs)))


def _add_gradients(
    ctx: Any,
    part: Part,
    inputs: Sequence[Tensor],
    saved: Sequence[Tensor],
    learned: Sequence[int],
    grads: Sequence[Tensor | None],
    totals: dict[int, Tensor],
) -> None:
    program, own, found = ctx.program, part.read(ctx.program, inputs), None
    grads = [None if grad is None else grad[part.targets] for grad in grads]
    if ctx.fused is not None:
        found = ctx.fused.backward(part.graph, own, [x[part.targets] for x in saved], grads)
    if found is None:  # Blocks add to what all parts share in place.
        shared = {at: x for at, x in totals.items() if program.reads[at][0] in ("sources", "whole")}
        found = block_by_block(program, part.graph, own, learned, grads, shared)
    for at, grad in found.items():
        space = program.reads[at][0]
        if space in ("sources", "whole"):
            if totals.setdefault(at, grad) is not grad:
                totals[at] += grad
        else:
            if at not in totals:
                totals[at] = zeros_for(inputs[at])
            totals[at][part.place(space)] = grad
