"""One product across ranks, with exchanges in flight while chunks are computed.

Ranks form a ring, and at step `s` each one trades with the ranks `s` places away. The matrix is
cut by source into parts, so a rank multiplies its own rows, which need no exchange, while the
others' arrive. The last part is cut again by destination: each finished piece leaves at once,
and the rank's own rows, which need not leave, come last.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..distributed import Group, Layout, collectives
from ..graph import Operator, Split
from ..graph.operator import Rows
from ..kernels import memory
from ..kernels.matrix import balanced_bounds, sum_dtype
from ..kernels.spans import span


def source_split(sources: Layout) -> Split:
    """Own rows first, the farther half of the ring last, and any others between.

    Each part is a pass over the output, so there are at most three.
    """
    size, rank = sources.group.size, sources.group.rank
    steps = [(other - rank) % size for other in range(size)]
    parts = tuple((step > 0) + (step >= size // 2 > 1) for step in steps)
    return Split(sources.counts, parts)


class _Ring:
    """Exchanges in flight. They end in order, and a limit on their number bounds their buffers."""

    def __init__(self, group: Group, overlap: bool) -> None:
        self.group, self.overlap, self.limit = group, overlap, group.size // 2
        self.pending: deque[Any] = deque()
        self.started = 0

    def shift(self, x: Tensor, to: int, out: Tensor, source: int) -> None:
        """Starts to send `x` to one rank, and to receive `out` from another."""
        self.wait(self.started + 1 - self.limit)
        receive, send = [0] * self.group.size, [0] * self.group.size
        receive[source], send[to] = out.numel(), x.numel()
        self.pending.append(self.group.trade(out, x, receive, send))
        self.started += 1
        if not self.overlap:
            self.wait(self.started)

    def wait(self, count: int) -> None:
        """Until the first `count` exchanges have ended."""
        while self.started - len(self.pending) < count:
            with span("exchange"):
                self.pending.popleft().wait()


@dataclass(frozen=True)
class Pipeline:
    """`operator @ x` on this rank's `columns`, between the row layouts of its two sides."""

    operator: Operator
    sources: Layout
    targets: Layout
    columns: Layout
    num_chunks: int
    overlap: bool
    wire: torch.dtype | None = None  # A narrower type for float32 to travel in.

    @property
    def group(self) -> Group:
        return self.columns.group

    def adjoint(self) -> Pipeline:
        settings = (self.columns, self.num_chunks, self.overlap, self.wire)
        return Pipeline(self.operator.t(), self.targets, self.sources, *settings)

    def run(
        self,
        x: Tensor,
        start: Tensor | None,
        from_rows: bool,
        to_rows: bool,
        dtype: torch.dtype,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """`start + operator @ x` as `dtype` and, with `keep`, this rank's columns of `x`.

        `x` is `[n, F]` if `from_rows`, else `[N, f]`. `to_rows` says the same of the result.
        `start` is `[N, f]`.
        """
        if self.group.size == 1 or not (from_rows or to_rows):
            return self._at_home(x, start, dtype), x if keep else None
        if self.wire is not None:
            sent = x.to(self.wire) if from_rows and x.dtype == torch.float32 else x
            result = self.wire if to_rows and dtype == torch.float32 else dtype
            out, kept = replace(self, wire=None).run(sent, start, from_rows, to_rows, result, keep)
            return out.to(dtype), None if kept is None else kept.to(x.dtype)
        layouts = (self.sources.counts, self.targets.counts, self.columns.counts)
        pieces = self._pieces() if self.num_chunks > 1 else None
        kinds = (from_rows and x.dtype, to_rows and dtype, x.device.type)
        with self.group.ledger.exchange(layouts, pieces, kinds, self.operator.topology.is_shared):
            return self._run(x, start, from_rows, to_rows, dtype, keep)

    def _at_home(self, x: Tensor, start: Tensor | None, dtype: torch.dtype) -> Tensor:
        """With no exchange on either side."""
        wide, count = sum_dtype(dtype), self.targets.total
        product = self.operator.product(wide, None, 0, (0, count), False)
        adds = start is not None or self.operator.topology.budget is not None
        written = wide if adds else kernels.result_dtype(x, dtype)
        out = memory.empty((count, self.columns.count), x, written)
        with span("P"):
            product(
                kernels.readable(x), out if start is None else out.copy_(start), start is not None
            )
        return out if written == dtype else out.to(dtype)

    def _run(
        self,
        x: Tensor,
        start: Tensor | None,
        from_rows: bool,
        to_rows: bool,
        dtype: torch.dtype,
        keep: bool,
    ) -> tuple[Tensor, Tensor | None]:
        chunked = self.num_chunks > 1
        shared = self.operator.topology.is_shared
        split = source_split(self.sources) if chunked and from_rows and not shared else None
        wide, last = sum_dtype(dtype), split.num_parts - 1 if split else 0
        # Where the result leaves in pieces, each rank's block is a buffer that is freed once sent.
        leaves = chunked and to_rows
        blocks = list(pairwise(self.targets.bounds)) if leaves else [(0, self.targets.total)]
        pieces = self._pieces() if leaves else [blocks]
        # Preparing a product may wait for the device, so all are ready before anything is sent.
        needed = [(part, rows) for part in range(last) for rows in blocks]
        if leaves:  # This rank's own block does not leave, so it is computed in one piece.
            pieces = [[*block] for block in pieces]
            own, pieces[self.group.rank] = pieces[self.group.rank], [blocks[self.group.rank]]
        needed += [(last, rows) for block in pieces for rows in block]
        # Scaling the rows while they are packed is free, and saves the product a read per edge.
        scale = self.operator.col_scale if split and not keep and x.dtype == wide else None
        products = {
            key: self.operator.product(wide, split, *key, scale is not None) for key in needed
        }
        adds = start is not None or last > 0 or self.operator.topology.budget is not None
        written = wide if adds else kernels.result_dtype(x, dtype)
        outs = {
            at: memory.empty((bottom - top, self.columns.count), x, written)
            for at, (top, bottom) in enumerate(blocks)
        }
        if start is not None:
            for at, rows in enumerate(blocks):
                outs[at].copy_(start[slice(*rows)])

        def compute(x: Tensor, part: int, at: int, rows: Rows) -> Tensor:
            out = outs[at][rows[0] - blocks[at][0] : rows[1] - blocks[at][0]]
            with span("P"):
                products[part, rows](x, out, start is not None or part > 0)
            return out

        ring = _Ring(self.group, self.overlap)
        if split is not None:
            arrivals = self._arrivals(ring, x, split, scale)
            for part in range(last):
                ready = kernels.readable(next(arrivals))
                for at, rows in enumerate(blocks):
                    compute(ready, part, at, rows)
            (x,) = arrivals
        elif from_rows:
            x = collectives.to_columns(x, self.sources, self.columns)
        kept, ready = x if keep else None, kernels.readable(x)

        if not leaves:
            compute(ready, last, 0, blocks[0])
            del x, ready
            out = outs.pop(0).to(dtype)
            return collectives.to_rows(out, self.targets, self.columns) if to_rows else out, kept

        rank, size, results = self.group.rank, self.group.size, {}
        ring.limit *= self.num_chunks  # The pieces of one block share their buffers.
        for step in range(1, size):
            to, source = (rank + step) % size, (rank - step) % size
            shape = (self.targets.count, self.columns.counts[source])
            results[source] = memory.empty(shape, x, dtype)
            places = results[source].split([bottom - top for top, bottom in own])
            for rows, place in zip(pieces[to], places, strict=True):
                ring.shift(compute(ready, last, to, rows).to(dtype), to, place, source)
            del outs[to]
        compute(ready, last, rank, blocks[rank])
        del x, ready
        mine = outs.pop(rank).to(dtype)
        out = memory.empty((self.targets.count, self.columns.total), mine)
        kernels.copy_rows(mine, out[:, self.columns.own])
        del mine
        ring.wait(ring.started)
        for source, arrived in results.items():
            kernels.copy_rows(arrived, out[:, self.columns.of(source)])
        return out, kept

    def _arrivals(
        self, ring: _Ring, x: Tensor, split: Split, scale: Tensor | None
    ) -> Iterator[Tensor]:
        """Turns rows into columns. Yields them whenever the rows of one more part are there."""
        rank, size, counts = self.group.rank, self.group.size, self.columns.counts
        factor = None if scale is None else scale[self.sources.own].to(x.dtype).contiguous()

        def pack(to: int, buffer: Tensor) -> Tensor:
            kernels.copy_rows(x[:, self.columns.of(to)], buffer[:, : counts[to]], factor)
            return buffer

        out = memory.empty((self.sources.total, padded(counts[rank], x)), x)
        for part in range(split.num_parts):
            needed = sum(other <= part for other in split.parts) - 1
            for step in range(ring.started + 1, min(needed + ring.limit + 1, size)):
                to, source = (rank - step) % size, (rank + step) % size
                shape, place = (len(x), padded(counts[to], x)), out[self.sources.of(source)]
                ring.shift(pack(to, memory.empty(shape, x)), to, place, source)
            if part == 0:
                pack(rank, out[self.sources.own])
            ring.wait(needed)
            yield out[:, : counts[rank]]

    def _pieces(self) -> list[list[Rows]]:
        """Each rank's rows of the result, in ranges with about as many edges each."""
        topology, end = self.operator.topology, self.operator.end

        def compute() -> list[list[Rows]]:
            rowptr, pieces = topology.pattern(end).rowptr, []
            for top, bottom in pairwise(self.targets.bounds):
                bounds = balanced_bounds(rowptr[top : bottom + 1], self.num_chunks)
                pieces.append(list(pairwise(top + bound for bound in bounds)))
            return pieces

        return topology.derive(("pieces", end, self.targets.counts, self.num_chunks), compute)


def padded(width: int, x: Tensor) -> int:
    """Rounds a row up to half cache lines where that wastes little, so it straddles fewer."""
    extra = -width % (32 // x.itemsize)
    return width + extra if x.is_cpu and 16 * extra <= width else width
