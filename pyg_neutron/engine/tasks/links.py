"""How the nodes are cut into chunks, and how a chunk gets from one task's ranks to the next."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...distributed import Layout, collectives
from ...graph import Split, Topology
from ...graph.operator import Rows
from ...kernels import memory
from ...kernels.spans import span
from ...tensor.rules.random import shared_key

Chunks = Iterator[Any]  # Tensors on a task's ranks, and `None` on the others.
# Pieces that make one subgraph. With more, an edge's fate depends less on the numbering.
PIECES = 4


class Side(NamedTuple):
    """The ranks of a task, which divide a chunk by rows or by columns."""

    ranks: range
    by_columns: bool = False


@dataclass(frozen=True)
class Schedule:
    """`chunks[c][i]` are the ranges of nodes that member `i` of a T group has in chunk `c`."""

    rows: Layout
    chunks: list[list[list[Rows]]]
    overlap: bool
    approximate: bool
    _thinned: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Layout, training: bool) -> Schedule:
        placement = rows.placement
        assert placement is not None
        subgraphs = placement.approximate_subgraphs if training else None
        pieces = torch.arange(placement.num_chunks)[:, None]
        if subgraphs:
            source = torch.Generator().manual_seed(hash(tuple(shared_key(rows.group))))
            pieces = torch.randperm(subgraphs * PIECES, generator=source).view(subgraphs, PIECES)

        def cut(rank: int, piece: int) -> int:
            return rows.bounds[rank] + rows.counts[rank] * piece // pieces.numel()

        chunks = [
            [[(cut(rank, at), cut(rank, at + 1)) for at in chunk] for rank in placement.holders]
            for chunk in pieces.tolist()
        ]
        return cls(rows, chunks, placement.pipeline, bool(subgraphs))

    def __len__(self) -> int:
        return len(self.chunks)

    def backward(self) -> Schedule:
        """Where edges only lead to later chunks, gradients only flow to earlier ones."""
        return replace(self, chunks=self.chunks[::-1]) if self.approximate else self

    def ranges(self, at: int, side: Side, rank: int | None = None) -> list[Rows]:
        """The nodes that a rank, by default this one, has in chunk `at`, in their order."""
        rank = self.rows.group.rank if rank is None else rank
        if rank not in side.ranks:
            return []
        if side.by_columns:
            return [rows for member in self.chunks[at] for rows in member]
        return self.chunks[at][rank - side.ranks.start]

    def count(self, at: int, side: Side, rank: int | None = None) -> int:
        return sum(bottom - top for top, bottom in self.ranges(at, side, rank))

    def blocks(self, at: int, side: Side, x: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """This rank's part `x` of a chunk, range by range."""
        ranges = self.ranges(at, side)
        parts = x.split([bottom - top for top, bottom in ranges]) if len(ranges) > 1 else [x]
        return zip((slice(*rows) for rows in ranges), parts, strict=True)

    def split(self) -> Split:
        """The sources, by the chunk that they arrive in."""
        found = sorted(
            (rows, at) for at, chunk in enumerate(self.chunks) for m in chunk for rows in m
        )
        return Split(tuple(end - top for (top, end), _ in found), tuple(at for _, at in found))

    def thinned(self, topology: Topology, end: int) -> tuple[Topology, Tensor]:
        """The graph without the edges from a later chunk, and which edges remain."""
        if (topology, end) not in self._thinned:
            counts, parts = (torch.tensor(x, device=topology.device) for x in self.split())
            chunk, ends = parts.int().repeat_interleave(counts), topology.ends()
            kept = chunk.index_select(0, ends[1 - end]) <= chunk.index_select(0, ends[end])
            thin = Topology.build(ends[0][kept], ends[1][kept], topology.size)
            self._thinned[topology, end] = thin, kept
        return self._thinned[topology, end]


class Task:
    """A step of a chain. `out` is its result for no nodes, which gives the width and the type."""

    def __init__(self, side: Side, out: Tensor, tensors: Sequence[Tensor] = ()) -> None:
        self.side, self.out, self.tensors = side, out, tensors
        self.grads: list[Tensor | None] = []  # Of `tensors`, once `backward` is exhausted.
        self.keeps = self.passes_back = False  # Whether backward runs, and goes on to the input.
        self.saved: Any = None
        self.failure: Exception | None = None  # On this rank.

    def forward(self, link: Link) -> Chunks:
        raise NotImplementedError

    def backward(self, link: Link, retain: bool) -> Chunks:
        raise NotImplementedError


class Arrival:
    """A chunk on its way to this rank."""

    def __init__(self, work: Any, parts: list[Tensor], places: Any = None) -> None:
        self.work, self.parts, self.places = work, parts, places

    def is_ready(self) -> bool:
        return self.work is None or self.work.is_completed()

    def wait(self) -> Any:
        """The chunk, which is handed over once."""
        work, parts, places = self.work, self.parts, self.places
        self.work, self.parts, self.places = None, [], None
        if not parts:
            return None
        with span("exchange"):
            if work is not None:
                work.wait()
            for place, block in places or ():
                place.copy_(block)
            return parts[0] if len(parts) == 1 else collectives.join_columns(parts)


@dataclass
class Link:
    """Carries `source`, whose chunks have the width and type of `like`, to the `receiver`."""

    schedule: Schedule
    source: Iterable[Any]
    like: Tensor
    sender: Side
    receiver: Side
    pending: deque[Any]  # The chain's exchanges that bring this rank nothing.

    @property
    def receives(self) -> bool:
        return self.schedule.rows.group.rank in self.receiver.ranks

    @property
    def width(self) -> int:
        return self._columns(self.receiver).count

    def start(self, into: Tensor | None = None) -> Iterator[Arrival]:
        """Starts an exchange for each chunk. A P task may name an `[N, f]` place for them."""
        if self.schedule.overlap:
            for at, chunk in enumerate(self.source):
                yield self._start(at, chunk, into)
            return
        chunks = deque(self.source)
        arrivals = [self._start(at, chunks.popleft(), into) for at in range(len(chunks))]
        with span("exchange"):
            for work in [a.work for a in arrivals if a.work is not None]:
                work.wait()
            while self.pending:
                self.pending.popleft().wait()
        yield from arrivals

    def _columns(self, side: Side) -> Layout:
        return Layout.even(self.schedule.rows.group, self.like.size(1), side.ranks)

    def _counts(self, at: int, own: Side, other: Side) -> list[int]:
        """How many elements of chunk `at` this rank, in `own`, shares with each in `other`."""
        schedule, group = self.schedule, self.schedule.rows.group
        if group.rank not in own.ranks:
            return [0] * group.size
        if other.by_columns:
            return [schedule.count(at, own) * width for width in self._columns(other).counts]
        rows = [schedule.count(at, other, rank) for rank in range(group.size)]
        if own.by_columns:
            return [count * self._columns(own).count for count in rows]
        peer = other.ranks[group.rank - own.ranks.start]
        return [count * self.like.size(1) * (rank == peer) for rank, count in enumerate(rows)]

    def _start(self, at: int, x: Tensor | None, into: Tensor | None) -> Arrival:
        schedule, sender, receiver, like = self.schedule, self.sender, self.receiver, self.like
        if sender == receiver:
            return Arrival(None, [] if x is None else [x])
        with span("exchange"):
            send, receive = self._counts(at, sender, receiver), self._counts(at, receiver, sender)
            if x is not None and receiver.by_columns and len(receiver.ranks) > 1:
                parts, x = x.split(self._columns(receiver).counts, 1), memory.empty([x.numel()], x)
                for place, part in zip(x.split(send), parts, strict=True):
                    place.view(part.shape).copy_(part)
            ranges, count = schedule.ranges(at, receiver), schedule.count(at, receiver)
            if into is not None and len(ranges) == 1 and into.dtype == like.dtype:
                out, into = into[slice(*ranges[0])], None
            else:
                out = memory.empty(
                    (count, self.width if receiver.by_columns else like.size(1)), like
                )
            outgoing = like if x is None else x.contiguous()
            work = schedule.rows.group.all_to_all(out, outgoing, receive, send)
            while self.pending and self.pending[0].is_completed():  # That frees what was sent.
                self.pending.popleft().wait()
        if not self.receives:
            self.pending.append(work)
            return Arrival(None, [])  # The work would keep what was sent alive.
        if sender.by_columns:
            pieces, widths = out.view(-1).split(receive), self._columns(sender).counts
            return Arrival(work, [pieces[r].view(count, widths[r]) for r in sender.ranks])
        places = None
        if into is not None:
            places = [(into[rows], block) for rows, block in schedule.blocks(at, receiver, out)]
        return Arrival(work, [out], places)
