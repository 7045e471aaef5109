"""A T task in a chain: anything that treats each row alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ...kernels.matrix import sum_dtype
from ...kernels.spans import span
from .links import Arrival, Chunks, Link, Side, Task


class Transforms(Task):
    """`run(block, first_row, tensors)` on each range of rows, with an autograd graph for each.

    Only the graphs' ends are kept, so a chunk's memory goes unless an operation saves it.
    """

    def __init__(
        self, side: Side, out: Tensor, tensors: Sequence[Tensor], run: Callable[..., Tensor]
    ) -> None:
        super().__init__(side, out, tensors)
        self.run = run

    def forward(self, link: Link) -> Chunks:
        leaves = [x.detach().requires_grad_(self.keeps and x.requires_grad) for x in self.tensors]
        self.saved, self.like = (leaves, {}), link.like
        for at, arrival in enumerate(_one_ahead(link.start())):
            yield self._turn(link, at, self.out, self._forward, arrival)

    def _turn(
        self, link: Link, at: int, like: Tensor, run: Callable[..., Any], arrival: Arrival
    ) -> Tensor | None:
        """After an error, zeros keep the other ranks going until they can be told."""
        if not link.receives:
            return None
        x = arrival.wait()
        if self.failure is None:
            try:
                return run(link, at, x)
            except Exception as error:
                self.failure = error
        return like.new_zeros(link.schedule.count(at, self.side), like.size(1))

    def _forward(self, link: Link, at: int, x: Tensor) -> Tensor:
        (leaves, graphs), outs = self.saved, []
        with span("T"), torch.set_grad_enabled(self.keeps):
            for rows, block in link.schedule.blocks(at, self.side, x):
                if self.passes_back:
                    block = _Entry.apply(torch.empty(0, requires_grad=True), block)
                entry = [get_gradient_edge(block)] if self.passes_back else []
                out = self.run(block, rows.start, leaves)
                if self.keeps and rows.stop > rows.start:
                    # On torch 2.8, an edge to a custom Function's node does not keep it alive.
                    graphs[rows.start] = get_gradient_edge(out.view_as(out)), entry
                outs.append(out.detach())
            return outs[0] if len(outs) == 1 else torch.cat(outs)

    def backward(self, link: Link, retain: bool) -> Chunks:
        self.grads = [
            torch.zeros_like(x, dtype=sum_dtype(x.dtype)) if x.requires_grad else None
            for x in self.saved[0]
        ]
        for at, arrival in enumerate(_one_ahead(link.start())):
            yield self._turn(link, at, self.like, partial(self._backward, retain=retain), arrival)

    def _backward(self, link: Link, at: int, grad: Tensor, retain: bool) -> Tensor | None:
        (leaves, graphs), outs = self.saved, list[Tensor]()
        learned = [x for x in leaves if x.requires_grad]
        with span("T"):
            for rows, seed in link.schedule.blocks(at, self.side, grad):
                if rows.stop == rows.start:
                    continue
                end, entry = graphs[rows.start]
                found = torch.autograd.grad([end], [*learned, *entry], [seed], retain)
                for total, part in zip(
                    (x for x in self.grads if x is not None), found, strict=False
                ):
                    total += part
                outs += found[len(learned) :]
            return (outs[0] if len(outs) == 1 else torch.cat(outs)) if outs else None


def _one_ahead(arrivals: Iterator[Arrival]) -> Iterator[Arrival]:
    """Starts the next chunk's exchange before this chunk is worked on."""
    current = next(arrivals)
    for following in arrivals:
        yield current
        current = following
    yield current


class _Entry(torch.autograd.Function):
    """Makes `x` the start of a graph. Unlike a leaf, it is not kept alive by that graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None
