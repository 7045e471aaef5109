"""The cost model: the time, memory and traffic of each rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby, product
from typing import NamedTuple

from ..distributed.placement import Placement
from ..engine.blocks import BLOCK_ROWS
from ..engine.inputs import chunks_for
from ..engine.reuse import COLUMNS
from .division import Division
from .hardware import BACKWARD, Hardware, attention_bytes, sparse_bytes
from .recorder import Record, Sparse, TGroup
from .traffic import Traffic, row_groups_for, shares_heads, traffic_of, workers_of
from .workload import Workload

CALL = 6e-5  # Seconds that Python takes to start an operation.
MESSAGES = 5  # The handshakes of a step.
ONE_WAY = 0.2  # What a CPU spends on bytes that only leave or arrive, as a share of an exchange.
DROPPING = 0.15  # What a CPU spends to leave out rows of zeros, as a share of the product.
WAITING = 1.1  # Tasks end when their slowest rank does, and run between others, on cold caches.
SLACK = 32 << 20  # Freed memory that the allocator holds on to.


class Load(NamedTuple):
    """What one epoch costs one rank."""

    busy: float  # Seconds.
    memory: int  # Bytes at the peak, with the rank's share of the data.
    sent: int  # Bytes.


class Grid(NamedTuple):
    """The strategy `rows` or `grid`."""

    row_groups: int
    division: Callable[[Sparse, int], Division]  # Takes a task and a number of shards.


class Epoch:
    """Plays the recorded steps on `size` ranks. Without a placement or a grid, it is `tensor`."""

    def __init__(
        self,
        work: Workload,
        hardware: Hardware,
        size: int,
        placement: Placement | None,
        grid: Grid | None = None,
    ) -> None:
        self.work, self.hardware, self.size, self.placement = work, hardware, size, placement
        self.grid = grid
        self.chunks = placement.num_chunks if placement and placement.pipeline else 1
        # Each of these lists has a number for each rank.
        self.free = [0.0] * size  # The time at which it ends its latest task.
        self.busy = [0.0] * size  # Seconds of work.
        self.sent = [0.0] * size  # Bytes.
        self.peak = [0.0] * size  # Bytes, without the forms of the graph, which are `lasting`.
        self.saved = [0.0] * size  # Bytes that attention keeps for backward.
        self.lasting = [0.0 if placement or grid else float(work.graph)] * size
        self.prepared: set[tuple[int, int, str]] = set()
        self.first = self.last = 0.0  # When the latest result's first and last chunks are ready.
        steps = work.placed(placement) if placement and work.placed else work.steps
        for is_sparse, run in groupby(steps, lambda step: step.sparse is not None):
            by_group: dict[tuple[range, bool], list[Record]] = {}
            for step in run:
                if is_sparse:
                    self._propagate(step)
                else:
                    by_group.setdefault((self._group(step.stage), not step.stage), []).append(step)
            for (group, whole), records in by_group.items():
                self._transform(records, group, 1 if whole else self.chunks)
        # Gradients are summed after backward, in a ring.
        self.seconds = self.last + self._send(range(size), 2 * work.parameters * (1 - 1 / size))
        self.seconds += MESSAGES * hardware.latency * (size > 1)
        self.loads = tuple(
            Load(busy, int(peak + lasting + min(SLACK, peak)), int(sent))
            for busy, peak, lasting, sent in zip(
                self.busy, self.peak, self.lasting, self.sent, strict=True
            )
        )

    def _group(self, stage: TGroup) -> range:
        return stage or (self.placement.holders if self.placement else range(self.size))

    def _run(
        self, ranks: Sequence[int], seconds: float, chunks: int, ends: Sequence[float] = ()
    ) -> None:
        """Advances the clocks by a task that draws on the latest result.

        A P task's `ends` are the shares of it that can run while chunks arrive, and while they
        leave. Any other task passes each chunk on by itself.
        """
        seconds *= WAITING
        start, rest = max(self.first, *(self.free[rank] for rank in ranks), 0), 1 - 1 / chunks
        lead, tail = ends or (1, 1)
        last = max(start + seconds, self.last + seconds * (1 - lead * rest))
        first = max(self.last, last - seconds * tail * rest)
        self.first, self.last = first if ends or chunks == 1 else start + seconds / chunks, last
        for rank in ranks:
            self.free[rank], self.busy[rank] = last, self.busy[rank] + seconds

    def _hold(self, ranks: Sequence[int], size: float) -> None:
        for rank in ranks:
            self.peak[rank] = max(self.peak[rank], size + self.saved[rank])

    def _held(self, step: Record, group: range) -> float:
        rows = sum(size for stage, size in step.rows.items() if self._group(stage) == group)
        return step.whole + rows / len(group)

    def _send(self, ranks: Sequence[int], size: float) -> float:
        for rank in ranks:
            self.sent[rank] += size
        return size / self.hardware.exchange

    def _transform(self, steps: list[Record], group: range, chunks: int) -> None:
        rates, seconds, most = self.hardware, 0.0, 0.0
        blocks = self.work.nodes / len(group) / BLOCK_ROWS["cpu" if rates.cpu else "cuda"]
        for step in steps:
            alone = step.flops / rates.dense + step.moved / rates.memory
            alone += step.made / rates.allocation
            seconds += alone / len(group) if step.divides else alone
            seconds += CALL * max(chunks, blocks * step.by_blocks)
            if step.gathered:
                seconds += self._send(range(self.size), step.gathered * (1 - 1 / self.size))
            passing = step.moved / chunks / len(group) if step.stage and not step.by_blocks else 0
            most = max(most, self._held(step, group) + passing)
            if step.handed:
                size, senders, _ = step.handed
                seconds += self._send(senders, size / len(senders)) * ONE_WAY * 2 * rates.cpu
        self._hold(group, most)
        self._hold(range(self.size), max(step.whole for step in steps))
        self._run(group, seconds, chunks)

    def _propagate(self, step: Record) -> None:
        task, size = step.sparse, self.size
        assert task is not None
        if not step.divides:  # On plain tensors, every rank does everything.
            held = step.whole + sum(step.rows.values()) / size
            return self._run(range(size), self._product(task, range(size), 1, held, 1), 1)
        division = None
        if self.grid is not None:
            division = self.grid.division(task, row_groups_for(task, size, self.grid.row_groups))
        if task.is_once:  # Only its memory counts. It takes a block of columns at a time.
            blocks = size if division is None else size // len(division.edges)
            task = task._replace(width=min(task.width, COLUMNS * blocks))
            workers = workers_of(task, size, self.placement)
            held = self._held(step, workers) + self._tiles(task, len(workers), division)
            self._product(task, workers, len(workers), held, 1, division)
            return None
        on_cpu = self.hardware.cpu if self.work.on_cpu is None else self.work.on_cpu
        traffic = traffic_of(task, size, self.placement, division, on_cpu)
        self.sent = [sum(amounts) for amounts in zip(self.sent, *traffic, strict=True)]
        if self.placement is None:
            return self._on_all_ranks(step, task, traffic, division)
        return self._on_p_ranks(step, task, traffic)

    def _tiles(self, task: Sparse, workers: int, division: Division | None) -> float:
        """The bytes of a rank's input and result, unless those are its own rows."""
        inward = task.relations * task.row_bytes + task.key_bytes
        if division is None:
            return (
                (task.sources * inward + task.targets * task.row_bytes) / workers * (self.size > 1)
            )
        blocks = self.size // len(division.edges)
        sources = max(division.halo) + blocks * max(division.sources)
        return sources * inward / blocks + max(division.targets) * task.row_bytes * (blocks > 1)

    def _on_all_ranks(
        self, step: Record, task: Sparse, traffic: Traffic, division: Division | None
    ) -> None:
        rates, size, ranks = self.hardware, self.size, range(self.size)
        chunks = chunks_for(task.settings, task.sources * task.row_bytes, size)
        chunks = 1 if size == 1 or (not division and shares_heads(task, ranks, None)) else chunks
        passes = 2 if division else chunks + (chunks > 1 and size > 3)
        held = self._held(step, ranks) + self._tiles(task, size, division) / (1 if division else 2)
        seconds = self._product(task, ranks, size, held, passes if task.is_sum else 1, division)
        wire = max(map(sum, zip(*traffic, strict=True))) / rates.exchange
        hidden = 0.0 if rates.cpu else 1 - 1 / max(chunks, passes)
        exchanges = 2 * chunks * (task.hops if division else 1) * (size > 1)
        self._run(
            ranks, seconds + wire - hidden * min(wire, seconds) + exchanges * rates.latency, 1
        )

    def _on_p_ranks(self, step: Record, task: Sparse, traffic: Traffic) -> None:
        rates, place = self.hardware, task.place
        workers = workers_of(task, self.size, self.placement)
        rows, chunks = self._group(place and place.before), self.chunks if place else 1
        tiles = self._tiles(task, len(workers), None)
        passing = max(max(traffic.inward), max(traffic.outward) * len(workers) / len(rows))
        self._hold(rows, self._held(step, rows) + passing * min(1, 2 / chunks))
        # Only a product whose matrix is cut by sources can begin before they have all arrived.
        spares_memory = task.is_backward or (place is not None and place.recomputes)
        is_cut = task.is_sum and (task.hops == 1 or not spares_memory)
        passes = chunks if is_cut else 1
        seconds = self._product(task, workers, len(workers), step.whole + tiles, passes)
        seconds += 2 * chunks * rates.latency + max(traffic.between) / rates.exchange
        halves = task.heads and task.is_backward  # One pass by targets, and one by sources.
        share = 1 / max(1, task.hops) / (2 if halves else 1)
        links = min(len(rows), len(workers))
        before, after = (sum(sent) / links / rates.exchange for sent in traffic[:2])
        if rates.cpu:  # Both sides copy the bytes themselves.
            seconds += ONE_WAY * (before + after)
            before, after = ONE_WAY * before, ONE_WAY * after
            for rank in rows:
                self.free[rank] += before + after
        self._run((), before, chunks)
        self._run(workers, seconds, chunks, (share if is_cut or halves else 0, share))
        self._run((), after, chunks)

    def _product(
        self,
        task: Sparse,
        ranks: range,
        parts: int,
        held: float,
        passes: int,
        division: Division | None = None,
    ) -> float:
        """The seconds of a P task's sparse work, when `parts` ranks share it.

        It also raises the ranks' peak memory to `held` and what the work itself needs.
        """
        rates, nodes, sources, edges = self.hardware, task.targets, task.sources, task.edges
        if division is not None:
            parts //= len(division.edges)
            nodes, edges = int(parts * max(division.targets)), int(max(division.edges))
            sources = int(parts * max(division.sources) + max(division.halo))
        width = task.itemsize * math.ceil(task.width / parts)
        self._prepare(task, ranks, passes, held, nodes, edges, sources if division else None)
        held += nodes * width * (task.hops > 1)
        later = max(0, task.hops - 1) * sparse_bytes(nodes, edges, width) / rates.sparse
        if division is not None and rates.cpu:
            # Own rows are copied into the tile. An exchange's rate covers as many as travel.
            copied = max(0, sources - 2 * max(division.halo))
            later += task.hops * copied * width * (2 / rates.memory + 1 / rates.allocation)
        if not task.heads:
            self._hold(ranks, held)
            share = min(1, task.nonzero + DROPPING) if rates.cpu else 1
            again = (passes - 1) * nodes * (32 + width)
            return later + (sparse_bytes(nodes, share * edges, width) + again) / rates.sparse
        scores = (edges + nodes) * task.heads * task.itemsize
        saved = sources * (task.row_bytes + task.key_bytes) / parts + scores / parts
        work = attention_bytes(nodes, edges, width, task.heads / parts)
        if task.heads % parts:  # Weights are divided by nodes or channels, then shared.
            work = 1.5 * attention_bytes(nodes, edges, width, task.heads)
            saved += scores
        saved += nodes * width * (task.hops - 1)
        self._hold(ranks, held + scores / (1 if task.heads % parts else parts))
        for rank in ranks:
            self.saved[rank] += -saved if task.is_backward else saved
        return (later + work / rates.attention) * (BACKWARD if task.is_backward else 1)

    def _prepare(
        self,
        task: Sparse,
        ranks: range,
        passes: int,
        held: float,
        nodes: int,
        edges: int,
        shard_sources: int | None,
    ) -> None:
        """Counts the memory of each form of the graph, which a rank builds once and keeps."""
        copies = 1 if task.graph in self.work.symmetric else 2
        forms = {"csr": (4 * edges + 8 * nodes) * (1 if task.heads else copies)}
        if shard_sources is not None:  # It is cut from the start, and knows its edges' positions.
            forms["shard"] = 4 * edges + 8 * nodes + 12 * shard_sources
        if task.heads:
            forms["attention"] = 12 * (edges + nodes) + 16 * nodes
        elif passes > 1 and shard_sources is None:
            forms["cut"] = (4 * edges + 8 * nodes * passes) * copies
        for rank, (form, size) in product(ranks, forms.items()):
            if (rank, task.graph, form) not in self.prepared:
                self.prepared.add((rank, task.graph, form))
                self.lasting[rank] += size
                self._hold([rank], held + 8 * edges + 16 * nodes)  # While the edges are sorted.
