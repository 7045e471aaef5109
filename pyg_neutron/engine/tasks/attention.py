"""Attention as a P task in a chain. Each rank takes some heads.

A softmax needs all of a node's neighbours, so forward begins when the last chunk is there, and
overlaps only the T task after it. Backward has a pass by targets, which takes chunks as they
arrive, and a pass by sources, which sends them as they are done.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from ...graph import Edges
from ...graph.attention import attention_graph
from ...kernels import memory
from ...kernels.counter import Key
from ...kernels.keys import EdgeDropout, Keys
from ...kernels.matrix import sum_dtype
from ...kernels.spans import span
from ..attend import one_pass
from .hops import InOnePass, WithWeights
from .links import Chunks, Link, Side, Task


@dataclass(eq=False)
class Attend(Task):
    """Each head of its input has parts of these `widths`. `roles` says which of them are the
    values, the sources' keys and the targets' keys.
    """

    side: Side
    x: Tensor  # The input, for no nodes.
    out: Tensor
    att: Tensor
    widths: list[int]
    roles: list[int]
    edges: Edges
    add_loops: bool
    slope: float
    dropout: tuple[float, Key] | None
    hops: int
    teleport: float

    def __post_init__(self) -> None:
        super().__init__(self.side, self.out, [self.att])
        self.heads = len(self.att) // len(self.side.ranks)

    def _empty(self, count: int, *width: int) -> Tensor:
        return memory.empty((count, self.heads, *width), self.out, sum_dtype(self.out.dtype))

    def forward(self, link: Link) -> Chunks:
        schedule, arrivals, edges = link.schedule, list(link.start()), self.edges
        if not link.receives:
            yield from [None] * len(arrivals)
            return
        if schedule.approximate:
            edges = edges._replace(topology=schedule.thinned(edges.topology, edges.end)[0])
        graph = attention_graph(edges, self.add_loops)
        first = (schedule.rows.group.rank - self.side.ranks.start) * self.heads
        self.own = slice(first, first + self.heads)
        parts = [self._empty(graph.num_sources, width) for width in self.widths]
        value, source, target = (parts[role] for role in self.roles)
        att = self.att.detach()[self.own].to(value.dtype, copy=True)
        keys, dropout = Keys(source, target, att, self.slope), None
        if self.dropout is not None:
            dropout = EdgeDropout(*self.dropout, first * graph.num_edges, graph.num_edges)

        def receive(count: int) -> None:
            for at, arrival in enumerate(arrivals[:count]):
                if (x := arrival.wait()) is not None:
                    x = x.view(len(x), self.heads, sum(self.widths))
                    for rows, block in schedule.blocks(at, self.side, x):
                        for part, piece in zip(parts, block.split(self.widths, 2), strict=True):
                            part[rows] = piece

        hops: InOnePass | WithWeights
        if self.hops == 1 and (kind := one_pass(graph, keys, value, dropout, self.keeps)):
            hops = InOnePass(graph, kind(keys, value, dropout), self.keeps)
        else:
            hops = WithWeights(graph, keys, value, dropout, self.hops, self.teleport, self.keeps)
        if not (schedule.approximate and hops.is_local):
            receive(len(arrivals))
        with span("P"):
            hops.start()
        self.saved = hops.for_backward() if self.keeps else None

        def finish(at: int) -> Tensor:
            out = self._empty(schedule.count(at, self.side), value.size(2))
            with span("P"):
                for rows, place in schedule.blocks(at, self.side, out):
                    hops.forward(rows, place)
                    if self.teleport:
                        place.lerp_(value[rows], self.teleport)
                return out.flatten(1).to(self.out.dtype)

        for at in range(len(arrivals)):
            receive(at + 1)
            yield finish(at)

    def backward(self, link: Link, retain: bool) -> Chunks:
        grad_att = self.att.new_zeros(self.att.shape, dtype=sum_dtype(self.att.dtype))
        self.grads = [grad_att]
        if not link.receives:
            yield from [None] * len(list(link.start()))
            return
        schedule, hops = link.schedule, copy(self.saved)
        self.saved = self.saved if retain else None
        grad = self._empty(hops.graph.num_targets, self.widths[0])
        arrivals = list(link.start(grad.flatten(1)))
        direct = torch.zeros_like(grad) if self.teleport else None

        def branch(grad: Tensor, rows: slice) -> None:
            """The teleport's share of the gradient goes straight to the values."""
            if direct is not None:
                direct[rows].add_(grad[rows], alpha=self.teleport)
                grad[rows].mul_(1 - self.teleport)

        hops.start_backward(grad, grad_att[self.own])
        for at, arrival in enumerate(arrivals):
            arrival.wait()
            with span("P"):
                for rows in (slice(*bounds) for bounds in schedule.ranges(at, self.side)):
                    branch(grad, rows)
                    hops.by_target(rows)
        del grad
        with span("P"):
            hops.earlier_hops(branch)

        for at in range(len(arrivals)):
            out = self._empty(schedule.count(at, self.side), sum(self.widths)).zero_()
            with span("P"):
                for rows, place in schedule.blocks(at, self.side, out):
                    parts = place.split(self.widths, 2)
                    hops.by_source(rows, *(parts[role] for role in self.roles))
                    if direct is not None:
                        parts[0].add_(direct[rows])
            yield out.flatten(1).to(self.x.dtype)
