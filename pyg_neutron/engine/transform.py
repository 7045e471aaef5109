"""A T task as a stage of a chain."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .. import _compat
from ..distributed.routes import length
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from ..ops.base import Piece, places
from .blocks import Blocks, Segment, Values
from .exchanges import Exchanges
from .schedule import Schedule
from .stages import Stage, Stream, learned


@dataclass(eq=False)
class Transform(Stage):
    """Runs a segment on each range of rows, with an autograd graph for each.

    Only the graphs' ends are kept, so a chunk's memory goes unless an operation saves it.
    """

    segment: Segment
    inputs: Values
    outputs: Values
    schedule: Schedule
    ranks: range
    recomputes: bool

    def __post_init__(self) -> None:
        self.weights = self.segment.weights
        self.learns = any(self.outputs[name].requires_grad for name in self.segment.outputs)
        self.graphs: dict[int, tuple[dict[str, GradientEdge], dict[str, GradientEdge]]] = {}

    @property
    def key(self) -> object:
        return self.ranks

    def forward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        self.leaves = [x.detach().requires_grad_(x.requires_grad) for x in self.weights]
        return self._each(chunks, self.schedule, self._forward, self.outputs)

    def backward(self, chunks: Stream, exchanges: Exchanges) -> Stream:
        self.grad_weights = [
            torch.zeros_like(x, dtype=sum_dtype(x.dtype)) if x.requires_grad else None
            for x in self.leaves
        ]
        return self._each(chunks, self.schedule.backward(), self._backward, learned(self.inputs))

    def _each(
        self,
        chunks: Stream,
        schedule: Schedule,
        run: Callable[[int, Values], Values],
        samples: Values,
    ) -> Stream:
        for at, chunk in enumerate(chunks):
            found = self._attempt(run, schedule.ranges(at, self.ranks), chunk, samples)
            chunk.clear()
            yield found
            del found

    def _attempt(
        self, run: Callable[[int, Values], Values], piece: Piece, chunk: Values, samples: Values
    ) -> Values:
        """Runs one chunk. After an error it returns zeros, until the other ranks can be told."""
        piece = [rows for rows in piece if length(rows)]
        if piece and self.failure is None:
            try:
                blocks = {name: [x for _, x in places(piece, x)] for name, x in chunk.items()}
                with span("T"):
                    found = [
                        run(rows.start, {name: blocks[name][at] for name in blocks})
                        for at, rows in enumerate(piece)
                    ]
                    return {name: _joined([each[name] for each in found]) for name in samples}
            except Exception as error:
                self.failure = error
        count = sum(map(length, piece))
        return {name: x.new_zeros(count, *x.shape[1:]) for name, x in samples.items()}

    def _forward(self, row: int, values: Values) -> Values:
        segment, inputs, starts = self.segment, [], {}
        with torch.set_grad_enabled(self.learns):
            for name in segment.inputs:
                inputs.append(values[name].detach().to(self.inputs[name].dtype))
                if self.learns and self.inputs[name].requires_grad:
                    inputs[-1] = _Entry.apply(torch.empty(0, requires_grad=True), inputs[-1])
                    starts[name] = get_gradient_edge(inputs[-1])
            if self.recomputes:
                outs = Blocks(segment, row)(inputs, self.leaves)
            else:
                outs = segment.run(inputs, row, self.leaves)
            results = dict(zip(segment.outputs, outs, strict=True))
            # On torch 2.8, an edge to a custom Function's node does not keep it alive.
            ends = {
                name: get_gradient_edge(x.view_as(x))
                for name, x in results.items()
                if self.outputs[name].requires_grad
            }
        self.graphs[row] = starts, ends
        return values | {name: x.detach() for name, x in results.items()}

    def _backward(self, row: int, grads: Values) -> Values:
        starts, ends = self.graphs[row]
        passing = {name: x for name, x in grads.items() if name not in self.segment.outputs}
        if not ends:
            return passing
        seeds = [grads[name].to(self.outputs[name].dtype) for name in ends]
        wanted: list[Any] = [*starts.values(), *(x for x in self.leaves if x.requires_grad)]
        found = torch.autograd.grad([*ends.values()], wanted, seeds, _compat.retains_graph())
        for name, grad in zip(starts, found, strict=False):
            passing[name] = passing[name] + grad if name in passing else grad
        totals = (total for total in self.grad_weights if total is not None)
        for total, grad in zip(totals, found[len(starts) :], strict=True):
            total += grad
        return passing


def _joined(blocks: Sequence[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks))


class _Entry(torch.autograd.Function):
    """Makes `x` the start of a graph. Unlike a leaf, it is not kept alive by that graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
