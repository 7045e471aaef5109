"""Runs a chain of tasks as one step of autograd, forward and backward."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...distributed.agreement import Agreement
from ...distributed.backward import same_backward
from ...kernels import memory
from ...kernels.dense import refuse_second_derivative
from ...kernels.spans import span
from .links import Chunks, Link, Schedule, Side, Task

Stage = tuple[Side, Callable[[Link], Chunks], Tensor]  # Who, what, and the result for no nodes.


def run_chain(schedule: Schedule, tasks: Sequence[Task], x: Tensor) -> Tensor:
    """This rank's rows `x` through the tasks. The result's rows are divided in the same way."""
    learns = torch.is_grad_enabled() and x.requires_grad
    for task in tasks:
        task.passes_back = learns
        learns = learns or (torch.is_grad_enabled() and any(t.requires_grad for t in task.tensors))
        task.keeps = learns
    return _Chain.apply(schedule, tasks, x, *(t for task in tasks for t in task.tensors))


def _flow(schedule: Schedule, x: Tensor, stages: list[Stage], returns: bool) -> Any:
    """Feeds `x` to the stages and, if the last one `returns` chunks, joins them where `x` was."""
    rows, pending = schedule.rows, deque[Any]()
    assert rows.placement is not None
    home, first = Side(rows.placement.holders), rows.own.start

    def own(at: int) -> Tensor | None:
        blocks = [x[top - first : end - first] for top, end in schedule.ranges(at, home)]
        return (blocks[0] if len(blocks) == 1 else torch.cat(blocks)) if blocks else None

    source: Chunks = map(own, range(len(schedule)))
    side, like, out = home, x.new_empty(0, x.size(1)), None
    for receiver, run, result in stages:
        source = run(Link(schedule, source, like, side, receiver, pending))
        side, like = receiver, result
    if returns:
        out = memory.empty((rows.count, like.size(1)), like)
        link, waiting = Link(schedule, source, like, side, home, pending), deque[Any]()

        def store(at: int, arrival: Any) -> None:
            if (chunk := arrival.wait()) is not None:
                for nodes, block in schedule.blocks(at, home, chunk):
                    out[nodes.start - first : nodes.stop - first] = block

        for entry in enumerate(link.start()):
            waiting.append(entry)
            while waiting and waiting[0][1].is_ready():
                store(*waiting.popleft())
        for entry in waiting:
            store(*entry)
    else:
        deque(source, maxlen=0)
    with span("exchange"):
        while pending:
            pending.popleft().wait()
    return out


def _raise_together(schedule: Schedule, tasks: Sequence[Task]) -> None:
    with Agreement(schedule.rows.group, "DecoupledSequential"):
        for task in tasks:
            if task.failure is not None:
                raise task.failure


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, schedule: Schedule, tasks: Sequence[Task], x: Tensor, *tensors: Tensor
    ) -> Tensor:
        ctx.schedule, ctx.tasks, ctx.like = schedule, tasks, x.new_empty(0, x.size(1))
        ctx.check = same_backward(schedule.rows.group)
        ctx.save_for_backward(*tensors)
        stages: list[Stage] = [(task.side, task.forward, task.out) for task in tasks]
        out = _flow(schedule, x.detach(), stages, True)
        _raise_together(schedule, tasks)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("DecoupledSequential under a task or hybrid plan")
        ctx.check()
        if ctx.tasks is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        _ = ctx.saved_tensors  # Every rank notices a weight that was changed in place.
        tasks, retain = ctx.tasks, _compat.retains_graph()
        inputs = [ctx.like, *(task.out for task in tasks)]
        stages: list[Stage] = [
            (task.side, lambda link, task=task: task.backward(link, retain), like)  # type: ignore[misc]
            for task, like in zip(tasks, inputs, strict=False)
            if task.keeps
        ]
        of_x = _flow(ctx.schedule.backward(), grad, stages[::-1], ctx.needs_input_grad[2])
        _raise_together(ctx.schedule, tasks)
        grads = [g for task in tasks for g in task.grads or [None] * len(task.tensors)]
        if not retain:
            ctx.tasks = ctx.schedule = None
        return None, None, of_x, *grads
