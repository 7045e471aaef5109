"""A P task in a chain: hops with a constant operator. It saves nothing for backward.

The matrix is cut into blocks. A block can run once its sources have arrived, and a chunk of the
result leaves once its blocks have run. So the task overlaps both the T task before it and the one
after it, and drops no edge.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ...graph import Operator, Split
from ...kernels import memory
from ...kernels.matrix import sum_dtype
from ...kernels.spans import span
from .links import Arrival, Chunks, Link, Side, Task


class Multiply(Task):
    """`z = (1 - teleport) * operator @ z + teleport * x`, `hops` times, from `z = x`.

    To begin before all sources are there takes a second copy of the graph, cut by sources. If the
    task is `lean`, it makes none for just the first of several hops.
    """

    def __init__(
        self, side: Side, x: Tensor, operator: Operator, hops: int, teleport: float, lean: bool
    ) -> None:
        super().__init__(side, x.to(torch.promote_types(x.dtype, operator.dtype or x.dtype)))
        self.operator, self.hops, self.teleport = operator, hops, teleport
        self.input_dtype, self.lean = x.dtype, lean

    def forward(self, link: Link) -> Chunks:
        if link.schedule.approximate and link.receives:
            whole = self.operator
            topology, kept = link.schedule.thinned(whole.topology, whole.end)
            values = None if whole.values is None else whole.values[kept]
            self.operator = whole.changed(topology=topology, values=values)
        schedule = link.schedule
        self.splits: list[Split | None] = [None, None]
        if schedule.overlap and not schedule.approximate and len(schedule) > 1:
            # In backward, little comes before several hops, and so there is little to overlap.
            useful = self.hops == 1 or not self.lean, self.hops == 1
            self.splits = [schedule.split() if flag else None for flag in useful]
        if link.receives:  # Sorting edges takes memory, so it is done before features arrive.
            wide, sides = sum_dtype(self.out.dtype), (self.operator, self.operator.t())
            for operator, split in [*zip(sides, self.splits, strict=True)][: 1 + self.keeps]:
                operator.product(wide, split, 0, (0, 0), False)
        return self._run(link, self.operator, self.splits[0], self.out.dtype)

    def backward(self, link: Link, retain: bool) -> Chunks:
        """A polynomial in the operator, whose adjoint is the same in the transpose."""
        return self._run(link, self.operator.t(), self.splits[1], self.input_dtype)

    def _run(
        self, link: Link, operator: Operator, split: Split | None, dtype: torch.dtype
    ) -> Chunks:
        if not link.receives:
            yield from [None] * len(list(link.start()))
            return
        z = memory.empty((operator.shape[1], link.width), self.out, sum_dtype(self.out.dtype))
        arrivals = list(link.start(z))
        restart = z if self.teleport else None
        for _ in range(self.hops - 1):
            out = memory.empty(z.shape, z)
            for _ in self._hop(link, operator, split, z, arrivals, restart, out):
                pass
            z, arrivals, split = out, [], None
        for chunk in self._hop(link, operator, split, z, arrivals, restart, None):
            yield chunk.to(dtype)

    def _hop(
        self, link: Link, operator: Operator, split: Split | None, z: Tensor,
        arrivals: list[Arrival], restart: Tensor | None, whole: Tensor | None,
    ) -> Iterator[Tensor]:  # fmt: skip
        """Finishes the result chunk by chunk, in `whole` or else in a tensor for each chunk."""
        schedule, side = link.schedule, self.side
        count, parts = len(schedule), len(schedule) if split else 1
        outs: dict[int, Tensor] = {}
        done = [0] * count  # How many parts of the sources each chunk of the result has.

        def advance(at: int) -> None:
            if at not in outs:
                shape = (schedule.count(at, side), z.size(1))
                outs[at] = memory.empty(shape, z) if whole is None else whole
            ranges = schedule.ranges(at, side)
            places = [outs[at][top:bottom] for top, bottom in ranges]
            if whole is None:
                places = [block for _, block in schedule.blocks(at, side, outs[at])]
            with span("P"):
                for rows, place in zip(ranges, places, strict=True):
                    operator.product(z.dtype, split, done[at], rows, False)(z, place, done[at] > 0)
                    if restart is not None and done[at] == parts - 1:
                        place.lerp_(restart[slice(*rows)], self.teleport)
            done[at] += 1

        for at in range(count):
            if not split:
                for arrival in arrivals[: at + 1 if schedule.approximate else count]:
                    arrival.wait()
            while done[at] < parts:
                # Rather than wait, work ahead. Each chunk still adds its parts in the same order.
                turn = at
                if split and not arrivals[done[at]].is_ready():
                    turn = next((c for c in range(at, count) if done[c] < done[at]), at)
                if split:
                    arrivals[done[turn]].wait()
                advance(turn)
            yield outs.pop(at)
