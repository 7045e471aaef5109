"""`Rounds`: a P task under a budget, for every strategy.

In a round, each worker holds a tile with a few columns of all sources. Rows pass to it, and results
back, a block at a time. So nothing else with a row for each node need be in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..distributed import Layout, collectives
from ..distributed.agreement import Agreement
from ..distributed.routes import even_ranges, length
from ..graph.stored import COLUMN_BYTES
from ..kernels import copy_rows, memory
from ..kernels.cpu.sparse import aligned
from ..storage import Budget
from ..storage.arrays import TILE
from ..storage.budget import ADVICE
from ..storage.streamed import column_blocks, put

Columns = list[slice]  # Those of each rank in one round.
Produce = Callable[[slice, Tensor], object]  # Writes the result for these targets.
COPIES = 8  # Of a block: two that are read, what is sent and what arrives, and as many going back.


class _Told(BaseException):
    """Carries another rank's error past the `Agreement`, which would report it a second time."""


class Rounds:
    """Moves blocks of rows to the workers' tiles with `gather`, and back with `scatter`.

    Under `rows` and `grid`, a worker serves the targets of its own row group alone.
    """

    def __init__(self, rows: Layout, budget: Budget, device: torch.device, row_groups: int) -> None:
        self.group, self.budget, self.device = rows.group, budget, device
        self.workers = rows.placement.propagators if rows.placement else range(self.group.size)
        self.row_groups, self.blocks = row_groups, len(self.workers) // row_groups

    def columns_that_fit(
        self, nodes: int, column_bytes: int, reserved: int, what: str | None
    ) -> int:
        """How many columns of `nodes` rows a worker can hold beside `reserved` bytes.

        If not even one fits, the error names the task `what`. Without `what`, it returns 1.
        """
        (taken,) = max(self.group.share(self.budget.taken + reserved - COLUMN_BYTES * nodes))
        if what is not None:
            self.budget.require_in_all(taken + nodes * column_bytes, what, ADVICE)
        count = max(1, (self.budget.room - taken) // max(1, nodes * column_bytes))
        return count // TILE * TILE or 1 << count.bit_length() - 1

    def of(self, columns: range, each: int) -> list[Columns]:
        """The rounds for these columns, with at most `each` for a worker."""
        found = []
        for first in range(columns.start, columns.stop, each * self.blocks):
            parts = even_ranges(min(each * self.blocks, columns.stop - first), self.blocks)
            parts = [slice(first + part.start, first + part.stop) for part in parts]
            found.append([slice(first, first)] * self.workers.start + parts * self.row_groups)
        return found

    def step(self, columns: Columns) -> int:
        """How many rows of a rank travel in one block."""
        return self.budget.rows(
            8 * self.group.size * max(map(length, columns)), COPIES, self.device
        )

    def _pieces(self, rows: Layout, columns: Columns) -> Iterator[list[slice]]:
        """For each block, the rows of each rank."""
        step = self.step(columns)
        for start in range(0, max(rows.counts), step):
            yield [
                slice(first + min(start, count), first + min(start + step, count))
                for first, count in zip(rows.bounds, rows.counts, strict=False)
            ]

    @contextmanager
    def together(self, name: str) -> Iterator[None]:
        """An error on one rank, such as a full disk, reaches the others before their next trade."""
        try:
            with Agreement(self.group, name):
                yield
        except _Told as told:
            raise told.args[0] from None

    def _hear(self) -> None:
        """Makes a handshake, which raises if another rank has failed."""
        try:
            if self.group.size > 1:
                self.group.ledger.handshake()
        except Exception as error:
            raise _Told(error) from None

    def _trade(self, sent: Tensor, receive: list[int], send: list[int]) -> Tensor:
        self._hear()
        return collectives.send_rows(sent, self.group, receive, send)

    def summed(self, x: Tensor) -> Tensor:
        """Sums `x` over the ranks, in place."""
        self._hear()
        return self.group.all_reduce(x)

    def gather(
        self,
        x: Tensor,
        rows: Layout,
        columns: Columns,
        like: Tensor,
        wire: torch.dtype,
        scale: Tensor | None = None,
        pads: bool = False,
    ) -> Tensor:
        """This rank's tile, in the type of `like`. Each row is multiplied by its `scale`."""
        rank, span = self.group.rank, span_of(columns)
        width = length(columns[rank])
        stride = aligned(width, like.itemsize) if pads and width else width
        tile = memory.empty((rows.total, stride), like)[:, :width]
        blocks = column_blocks(x, span, self.step(columns))
        for piece in self._pieces(rows, columns):
            own = piece[rank]
            block = next(blocks) if length(own) else like.new_empty(0, length(span))
            factors = None if scale is None else scale[own]
            if self.group.size == 1:
                copy_rows(block, tile[own], factors)
                continue
            send = [length(own) * length(theirs) for theirs in columns]
            receive = [length(theirs) * width for theirs in piece]
            sent = like.new_empty(sum(send), dtype=wire)
            for part, theirs in zip(sent.split(send), columns, strict=True):
                chosen = block[:, theirs.start - span.start : theirs.stop - span.start]
                copy_rows(chosen, part.view(chosen.shape), factors)
            arrived = self._trade(sent, receive, send)
            for part, theirs in zip(arrived.split(receive), piece, strict=True):
                copy_rows(part.view(length(theirs), width), tile[theirs])
        return tile

    def scatter(
        self,
        produce: Produce,
        out: Any,
        rows: Layout,
        columns: Columns,
        like: Tensor,
        wire: torch.dtype,
        finish: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """Fills these columns of `out`, which has this rank's rows, from the workers' results.

        `produce` computes a worker's result for some targets. `finish` may change each block before
        it is written.
        """
        rank, span, size = self.group.rank, span_of(columns), self.group.size
        width = length(columns[rank])
        if size == 1 and finish is None and memory.is_plain(out) and out.dtype == like.dtype:
            produce(slice(0, len(out)), out[:, span])
            return
        meets = [
            self.row_groups == 1 or r // self.blocks == rank // self.blocks for r in range(size)
        ]
        for piece in self._pieces(rows, columns):
            count = length(piece[rank])
            send = [length(theirs) * width * meets[r] for r, theirs in enumerate(piece)]
            receive = [count * length(theirs) * meets[r] for r, theirs in enumerate(columns)]
            sent = like.new_empty(sum(send))
            for part, theirs in zip(sent.split(send), piece, strict=True):
                if len(part):
                    produce(theirs, part.view(length(theirs), width))
            if size == 1 or self.blocks == 1 < self.row_groups:
                block = sent.view(count, width)
            else:
                arrived = self._trade(sent.to(wire), receive, send)
                block = _side_by_side(arrived.split(receive), count, like)
            if count:
                block = block if finish is None else finish(block)
                put(out, piece[rank].start - rows.own.start, block, span.start)


def span_of(columns: Columns) -> slice:
    return slice(columns[0].start, columns[-1].stop)


def _side_by_side(parts: Any, count: int, like: Tensor) -> Tensor:
    parts = [part.view(count, -1) for part in parts if len(part)]
    if len(parts) == 1:
        return parts[0].to(like.dtype)
    block, at = like.new_empty(count, sum(part.size(1) for part in parts)), 0
    for part in parts:
        copy_rows(part, block[:, at : (at := at + part.size(1))])
    return block
