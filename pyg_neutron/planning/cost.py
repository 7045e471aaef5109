"""The cost model: the time, memory and traffic of each rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby, product
from typing import NamedTuple

from ..distributed.placement import Placement
from ..engine.propagator import CHUNKS, SMALL
from ..nn.constant import COLUMNS
from ..nn.decoupled.blocks import BLOCK_ROWS
from .hardware import BACKWARD, Hardware, attention_bytes, sparse_bytes
from .recorder import Sparse, Stage, Step
from .workload import Workload

CALL = 6e-5  # Seconds that Python takes to start an operation.
STEP_MESSAGES, TASK_MESSAGES = 5, 4  # Small ones: in a step, and for each P task of a placement.
ONE_WAY = 0.2  # What a CPU spends on bytes that only leave or arrive, as a share of an exchange.
DROPPING = 0.15  # What a CPU spends to leave out rows of zeros, as a share of the product.
WAITING = 1.1  # Tasks end when their slowest rank does, and run between others, on cold caches.
SLACK = 32 << 20  # Freed memory that the allocator holds on to.


class Load(NamedTuple):
    """One rank in one epoch."""

    busy: float  # Seconds.
    memory: int  # Bytes at the peak, with the rank's share of the data.
    sent: int  # Bytes.


class Epoch:
    """Plays the recorded steps on `size` ranks. `None` is the placement of `tensor`."""

    def __init__(
        self, work: Workload, hardware: Hardware, size: int, placement: Placement | None
    ) -> None:
        self.work, self.hardware, self.size, self.placement = work, hardware, size, placement
        self.chunks = placement.num_chunks if placement and placement.pipeline else 1
        self.free, self.busy, self.sent, self.peak, self.saved = ([0.0] * size for _ in range(5))
        self.lasting = [0.0 if placement else float(work.graph)] * size
        self.prepared: set[tuple[int, int, str]] = set()
        self.first = self.last = 0.0  # When the latest result's first and last chunks are ready.
        steps = work.placed if placement else work.steps
        for is_sparse, run in groupby(steps, lambda step: step.sparse is not None):
            stretches: dict[tuple[range, bool], list[Step]] = {}
            for step in run:
                if is_sparse:
                    self._propagate(step)
                else:
                    stretches.setdefault((self._group(step.stage), not step.stage), []).append(step)
            for (group, whole), stretch in stretches.items():
                self._transform(stretch, group, 1 if whole else self.chunks)
        # Gradients are summed where they arise and averaged after backward, each in a ring.
        self.seconds = self.last + self._send(range(size), 4 * work.parameters * (1 - 1 / size))
        self.seconds += STEP_MESSAGES * hardware.latency * (size > 1)
        self.loads = tuple(
            Load(busy, int(peak + lasting + min(SLACK, peak)), int(sent))
            for busy, peak, lasting, sent in zip(
                self.busy, self.peak, self.lasting, self.sent, strict=True
            )
        )

    def _group(self, stage: Stage, propagates: bool = False) -> range:
        if not (placement := self.placement):
            return range(self.size)
        if stage is None:
            return placement.propagators if propagates else placement.holders
        side = placement.propagators if propagates else placement.transformers
        return placement.group_of(side, *stage)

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

    def _held(self, step: Step, group: range) -> float:
        rows = sum(size for stage, size in step.rows.items() if self._group(stage) == group)
        return step.whole + rows / len(group)

    def _send(self, ranks: Sequence[int], size: float) -> float:
        for rank in ranks:
            self.sent[rank] += size
        return size / self.hardware.exchange

    def _transform(self, steps: list[Step], group: range, chunks: int) -> None:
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
            if step.handed and step.stage:
                after = self._group((step.stage[0] + 1, step.stage[1]))
                size = step.handed / len(group) * (after != group)
                seconds += self._send([*group, *after], size) * ONE_WAY * 2 * rates.cpu
                for rank in after if step.by_blocks else ():  # It recomputes from there.
                    self.lasting[rank] += size
        self._hold(group, most)
        self._hold(range(self.size), max(step.whole for step in steps))
        self._run(group, seconds, chunks)

    def _propagate(self, step: Step) -> None:
        task, rates, count = step.sparse, self.hardware, self.size
        assert task is not None
        if task.once:  # Only its memory counts. It takes a block of columns at a time.
            group, width = self._group(None, True), min(task.width, COLUMNS * count * task.itemsize)
            columns = (task.sources + task.targets) * width / len(group) * (count > 1)
            self._product(task, group, len(group), self._held(step, group) + columns, 1)
            return None
        if not step.divides:  # On plain tensors, every rank does everything.
            held = step.whole + sum(step.rows.values()) / count
            return self._run(range(count), self._product(task, range(count), 1, held, 1), 1)
        inward, outward = task.sources * (task.width + task.keys), task.targets * task.width
        small = count == 1 or inward < SMALL * count
        inward, outward = (outward, inward) if task.backward else (inward, outward)
        group = self._group(None if task.reordered else task.stage, True)
        columns = (inward + outward) / len(group) * (count > 1)
        if not self.placement:
            chunks = 1 if task.heads or small else CHUNKS
            wire = self._send(group, columns * (1 - 1 / count))
            held = self._held(step, group) + columns / 2
            seconds = self._product(task, group, count, held, chunks + (chunks > 1 and count > 3))
            wire -= 0 if rates.cpu else min(wire, seconds) * (1 - 1 / chunks)
            waits = 2 * chunks * rates.latency * (count > 1)
            return self._run(group, seconds + wire + waits, 1)

        chunks = self.chunks if task.stage and task.heads % len(group) == 0 else 1
        if task.heads % len(group):
            group = self._group(None, True)
        rows, columns = self._group(task.stage), (inward + outward) / len(group)
        passing = max(inward, outward) * min(1, 2 / chunks)
        if task.heads % len(group):  # Nothing is chunked, and each P rank may get all the keys.
            passing += inward + outward + task.sources * task.keys * (len(group) - 1)
        self._hold(rows, self._held(step, rows) + passing / len(rows))
        self._send(self._group(task.then) if task.backward else rows, inward / len(rows))
        self._send(group, outward / len(group))
        # Only a product whose matrix is cut by sources can begin before they have all arrived.
        cut = not task.heads and (task.hops == 1 or not (task.backward or task.lean))
        seconds = self._product(task, group, len(group), step.whole + columns, chunks if cut else 1)
        seconds += (TASK_MESSAGES + 2 * chunks) * rates.latency
        halves = task.heads and task.backward  # One pass by targets, and one by sources.
        share = 1 / max(1, task.hops) / (2 if halves else 1)
        ends = (share if cut or halves else 0, share)
        before, after = (x / min(len(rows), len(group)) / rates.exchange for x in (inward, outward))
        if rates.cpu:  # Both sides copy the bytes themselves.
            seconds += ONE_WAY * (before + after)
            before, after = ONE_WAY * before, ONE_WAY * after
            for rank in rows:
                self.free[rank] += before + after
        self._run((), before, chunks)
        self._run(group, seconds, chunks, ends)
        self._run((), after, chunks)

    def _product(self, task: Sparse, ranks: range, parts: int, held: float, passes: int) -> float:
        """The sparse work of a P task in `parts`, and what it holds beyond `held`."""
        rates, nodes, edges = self.hardware, task.targets, task.edges
        width = task.itemsize * math.ceil(task.width / task.itemsize / parts)
        self._prepare(task, ranks, passes, held)
        held += nodes * width * (task.hops > 1)
        later = max(0, task.hops - 1) * sparse_bytes(nodes, edges, width) / rates.sparse
        if not task.heads:
            self._hold(ranks, held)
            share = min(1, task.nonzero + DROPPING) if rates.cpu else 1
            again = (passes - 1) * nodes * (32 + width)
            return later + (sparse_bytes(nodes, share * edges, width) + again) / rates.sparse
        scores = (edges + nodes) * task.heads * task.itemsize
        saved = task.sources * (task.width + task.keys) / parts + scores / parts
        work, seconds = attention_bytes(nodes, edges, width, task.heads / parts), 0.0
        if task.heads % parts:  # Weights are divided by nodes or channels, then shared.
            work = 1.5 * attention_bytes(nodes, edges, width, task.heads)
            shared = min(scores, task.sources * (task.keys or task.width)) + scores
            seconds = self._send(ranks, shared * (1 - 1 / parts))
            saved += scores
        saved += nodes * width * (task.hops - 1)
        self._hold(ranks, held + scores / (1 if task.heads % parts else parts))
        for rank in ranks:
            self.saved[rank] += -saved if task.backward else saved
        return seconds + (later + work / rates.attention) * (BACKWARD if task.backward else 1)

    def _prepare(self, task: Sparse, ranks: range, passes: int, held: float) -> None:
        """Each form of a graph is built once, and kept."""
        nodes, edges = task.targets, task.edges
        copies = 1 if task.graph in self.work.symmetric else 2
        forms = {"csr": (4 * edges + 8 * nodes) * (1 if task.heads else copies)}
        if task.heads:
            forms["attention"] = 12 * (edges + nodes) + 16 * nodes
        elif passes > 1:
            forms["cut"] = (4 * edges + 8 * nodes * passes) * copies
        for rank, (form, size) in product(ranks, forms.items()):
            if (rank, task.graph, form) not in self.prepared:
                self.prepared.add((rank, task.graph, form))
                self.lasting[rank] += size
                self._hold([rank], held + 8 * edges + 16 * nodes)  # While the edges are sorted.
