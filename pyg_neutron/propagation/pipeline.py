"""One product across ranks, with exchanges in flight while chunks are computed.

Ranks form a ring, and at step `s` each one trades with the ranks `s` places away. The matrix is
cut by source into parts, so a rank multiplies its own rows, which need no exchange, while the
others' arrive. The last part is cut again by destination: each finished piece leaves at once,
and the rank's own rows, which need not leave, come last.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..distributed import Group, Layout, collectives
from ..graph import Operator, Split
from ..kernels import memory
from ..kernels.matrix import balanced_bounds, sum_dtype


def source_split(sources: Layout) -> Split:
    """Own rows first, the farther half of the ring last, and any others between.

    Each part is a pass over the output, so there are at most three.
    """
    size, rank = sources.group.size, sources.group.rank
    steps = [(other - rank) % size for other in range(size)]
    parts = tuple((step > 0) + (step >= size // 2 > 1) for step in steps)
    return Split(sources.counts, parts)


@dataclass(frozen=True)
class Pipeline:
    """`operator @ x` on this rank's `columns`, between the row layouts of its two sides."""

    operator: Operator
    sources: Layout
    targets: Layout
    columns: Layout
    num_chunks: int
    overlap: bool

    @property
    def group(self) -> Group:
        return self.columns.group

    def adjoint(self) -> Pipeline:
        return replace(self, operator=self.operator.t(), sources=self.targets, targets=self.sources)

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
        chunked = self.num_chunks > 1 and self.group.size > 1
        split = source_split(self.sources) if chunked and from_rows else None
        wide, last = sum_dtype(dtype), split.num_parts - 1 if split else 0
        pieces = self._pieces() if chunked and to_rows else None
        # Preparing a product may wait for the device, so all are ready before anything is sent.
        early = [self.operator.product(wide, split, part) for part in range(last)]
        ranges = [rows for own in pieces for rows in own] if pieces else [None]
        late = {rows: self.operator.product(wide, split, last, rows) for rows in ranges}

        out = memory.empty((self.targets.total, self.columns.count), x, wide)
        if start is not None:
            out.copy_(start)
        if split is not None:
            x, arrivals = self._receive(x, split)
            for part, multiply in enumerate(early):
                _wait(arrivals[part])
                multiply(kernels.readable(x), out, start is not None or part > 0)
            _wait(arrivals[last])
        elif from_rows:
            x = collectives.to_columns(x, self.sources, self.columns)
        kept, x, add = x if keep else None, kernels.readable(x), start is not None or last > 0

        if pieces is None:
            late[None](x, out, add)
            del x
            out = out.to(dtype)
            return collectives.to_rows(out, self.targets, self.columns) if to_rows else out, kept

        rank, size, offset = self.group.rank, self.group.size, self.targets.own.start
        blocks, departures = {}, []
        for step in range(1, size):
            to, source = (rank + step) % size, (rank - step) % size
            block = blocks[source] = memory.empty(
                (self.targets.count, self.columns.counts[source]), out, dtype
            )
            for rows, (top, bottom) in zip(pieces[to], pieces[rank], strict=True):
                late[rows](x, piece := out[slice(*rows)], add)
                departures += self._shift(
                    block[top - offset : bottom - offset], source, piece.to(dtype), to
                )
        for rows in pieces[rank]:
            late[rows](x, out[slice(*rows)], add)
        del x
        blocks[rank] = out[self.targets.own].to(dtype)
        _wait(departures)
        return collectives.join_columns([blocks[other] for other in range(size)]), kept

    def _receive(self, x: Tensor, split: Split) -> tuple[Tensor, list[list[Any]]]:
        """Starts to turn rows into columns. Returns them, and what each part must wait for."""
        rank, size = self.group.rank, self.group.size
        out = memory.empty((self.sources.total, self.columns.count), x)
        arrivals: list[list[Any]] = [[] for _ in range(split.num_parts)]
        for step in range(1, size):
            to, source = (rank - step) % size, (rank + step) % size
            part = x[:, self.columns.of(to)]
            packed = memory.empty(part.shape, x).copy_(part)
            arrivals[split.parts[source]] += self._shift(
                out[self.sources.of(source)], source, packed, to
            )
        out[self.sources.own] = x[:, self.columns.own]
        return out, arrivals

    def _shift(self, out: Tensor, source: int, x: Tensor, to: int) -> list[Any]:
        """Sends `x` to one rank and receives `out` from another. Returns what is in flight."""
        receive, send = [0] * self.group.size, [0] * self.group.size
        receive[source], send[to] = out.numel(), x.numel()
        pending = [self.group.all_to_all(out, x, receive, send)]
        if not self.overlap:
            _wait(pending)
        return pending

    def _pieces(self) -> list[list[tuple[int, int]]]:
        """Each rank's rows of the result, in ranges with about as many edges each."""
        topology, end = self.operator.topology, self.operator.end

        def compute() -> list[list[tuple[int, int]]]:
            rowptr, pieces = topology.csr(end).rowptr, []
            for top, bottom in pairwise(self.targets.bounds):
                bounds = balanced_bounds(rowptr[top : bottom + 1], self.num_chunks)
                pieces.append(list(pairwise(top + bound for bound in bounds)))
            return pieces

        return topology.derive(("pieces", end, self.targets.counts, self.num_chunks), compute)


def _wait(pending: list[Any]) -> None:
    """Dropping a finished exchange frees its buffers."""
    while pending:
        pending.pop(0).wait()
