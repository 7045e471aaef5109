"""Runs a chain of stages as one step of autograd, forward and backward."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..distributed.backward import same_backward
from ..kernels import memory
from ..kernels.dense import refuse_second_derivative
from ..ops.base import places, take
from .blocks import Values
from .exchanges import Exchanges
from .schedule import Schedule
from .stages import Stage, Stream, learned


@dataclass(eq=False)
class Chain:
    """Stages that run one after another, on inputs and results that are this rank's rows.

    The `schedule` cuts those rows into chunks. Without one, they are a single chunk.
    """

    name: str
    stages: Sequence[Stage]
    group: Group
    overlap: bool = True
    schedule: Schedule | None = None

    def __call__(self, values: Values) -> Values:
        """`forward`, differentiable once."""
        inputs = [values[name] for name in self.stages[0].inputs]
        weights = [weight for stage in self.stages for weight in stage.weights]
        grads: Values = {}
        outs = _Run.apply(self, grads, *inputs, *weights)
        results = dict(zip(self.stages[-1].outputs, outs, strict=True))
        return {
            name: _Deposit.apply(x, grads, name) if x.requires_grad else x
            for name, x in results.items()
        }

    def forward(self, values: Values) -> Values:
        passes = [stage.forward for stage in self.stages]
        return self._flow("forward", values, passes, self.stages[-1].outputs, self.schedule)

    def backward(self, grads: Values) -> Values:
        stages = [stage for stage in self.stages[::-1] if learned(stage.outputs)]
        schedule = self.schedule and self.schedule.backward()
        passes = [stage.backward for stage in stages]
        return self._flow("backward", grads, passes, learned(stages[-1].inputs), schedule)

    def _flow(
        self,
        direction: str,
        values: Values,
        passes: Sequence[Callable[[Stream, Exchanges], Stream]],
        samples: Values,
        schedule: Schedule | None,
    ) -> Values:
        exchanges = Exchanges(self.group, self.overlap)
        with self.group.ledger.exchange(direction, [stage.key for stage in self.stages]):
            stream = _taken(values) if schedule is None else _cut(values, schedule)
            for run in passes:
                stream = run(stream, exchanges)
                stream = stream if self.overlap else _all_first(stream)
            if schedule is None:
                (results,) = stream
            else:
                results = _join(stream, samples, schedule)
            exchanges.finish()
        if schedule is not None:  # Only the rank that ran a T task knows whether it failed.
            with Agreement(self.group, self.name):
                for failure in filter(None, (stage.failure for stage in self.stages)):
                    raise failure
        return results


def _all_first(stream: Stream) -> Stream:
    """Finishes a stage before the next begins, which turns the overlap off."""
    chunks = deque(stream)
    while chunks:
        yield chunks.popleft()


def _taken(values: Values) -> Stream:
    """Yields `values` as one chunk and empties it, so a stage can free what it has sent."""
    yield {name: values.pop(name) for name in list(values)}


def _cut(values: Values, schedule: Schedule) -> Stream:
    for piece in schedule.held():
        yield {name: take(x, piece) for name, x in values.items()}
    values.clear()


def _join(stream: Stream, samples: Values, schedule: Schedule) -> Values:
    outs: Values = {}
    for piece, chunk in zip(schedule.held(), stream, strict=True):
        for name, like in samples.items():
            if name not in outs:
                outs[name] = memory.empty((schedule.rows.count, *like.shape[1:]), like)
            for rows, block in places(piece, chunk[name]) if piece else ():
                outs[name][rows] = block
        chunk.clear()
    return outs


def _groups(flat: Sequence[Any], counts: Sequence[int]) -> Iterator[list[Any]]:
    """Cuts `flat` into consecutive lists with these lengths."""
    remaining = iter(flat)
    return ([next(remaining) for _ in range(count)] for count in counts)


class _Deposit(torch.autograd.Function):
    """Hands a gradient to `_Run` through `grads`, and gives autograd a placeholder.

    Autograd would keep the gradient alive until `_Run.backward` has ended.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, grads: Values, name: str) -> Tensor:
        ctx.grads, ctx.key = grads, name
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        ctx.grads[ctx.key] = grad
        return grad.new_zeros(()).expand_as(grad), None, None


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: Chain, grads: Values, *tensors: Tensor) -> tuple[Tensor, ...]:
        stages, names = chain.stages, chain.stages[0].inputs
        ctx.chain, ctx.name, ctx.check = chain, chain.name, same_backward(chain.group)
        ctx.grads = grads
        results = chain.forward({name: tensors[at].detach() for at, name in enumerate(names)})
        ctx.counts = [len(stage.saved) for stage in stages]
        # With the weights among them, every rank notices one that was changed in place.
        ctx.save_for_backward(*(x for stage in stages for x in stage.saved), *tensors[len(names) :])
        for stage in stages:
            stage.saved = ()
        outputs = stages[-1].outputs
        ctx.mark_non_differentiable(*(results[n] for n in outputs if not outputs[n].requires_grad))
        return tuple(results[name] for name in outputs)

    @staticmethod
    def backward(ctx: Any, *zeros: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(ctx.name)
        ctx.check()
        if (chain := ctx.chain) is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        stages = chain.stages
        for stage, saved in zip(stages, _groups(ctx.saved_tensors, ctx.counts), strict=True):
            stage.saved = saved
        del saved
        _compat.release_saved(ctx)  # So each stage frees its own as it ends.
        unused = dict(zip(stages[-1].outputs, zeros, strict=True))
        names = learned(stages[-1].outputs)
        found = chain.backward({name: ctx.grads.pop(name, unused[name]) for name in names})
        grad_weights = [
            g for stage in stages for g in stage.grad_weights or [None] * len(stage.weights)
        ]
        if not _compat.retains_graph():
            ctx.chain = None
        return None, None, *(found.get(name) for name in stages[0].inputs), *grad_weights
