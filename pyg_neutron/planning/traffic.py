"""The bytes that each rank sends in a P task, counted along the routes that the engine takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..distributed.placement import Placement
from ..distributed.routes import column_blocks_of, even_ranges, length
from ..engine.inputs import chunks_for
from ..engine.reuse import COLUMNS
from ..engine.transport import padded
from ..engine.weights import by_channels
from .division import Division
from .recorder import Sparse


class Traffic(NamedTuple):
    inward: list[float]  # What each rank sends to tiles.
    outward: list[float]  # What it sends back from its tile.
    between: list[float]  # What it sends to ranks that share its heads.


class Tiles(NamedTuple):
    """The sources or the targets of a P task. Each list has a number for each rank."""

    held: Sequence[float]  # Its own rows.
    blocks: Sequence[int | None]  # Its block of columns.
    peers: int  # Ranks get the held rows of all in their run of this many.
    asked: Sequence[float]  # How many of its rows other runs ask for.
    tiled: Sequence[float]  # The rows of its tile.

    def _widths(self, width: int, unit: int) -> list[int]:
        count = 1 + max(block or 0 for block in self.blocks)
        return [unit * length(columns) for columns in even_ranges(width // unit, count)]

    def inward(self, width: int, unit: int = 1, pad: Callable[[int], int] = int) -> list[float]:
        widths = [pad(each) for each in self._widths(width, unit)]
        total = sum(widths)
        return [
            held * (total - (0 if block is None else widths[block])) + asked * total
            for held, block, asked in zip(self.held, self.blocks, self.asked, strict=True)
        ]

    def outward(self, width: int, unit: int = 1) -> list[float]:
        widths = self._widths(width, unit)
        return [
            0 if block is None else (tiled - held) * widths[block]
            for held, block, tiled in zip(self.held, self.blocks, self.tiled, strict=True)
        ]


def _even(total: int, ranks: range, size: int) -> list[float]:
    found = dict(zip(ranks, map(length, even_ranges(total, len(ranks))), strict=True))
    return [found.get(rank, 0) for rank in range(size)]


def _whole(total: int, holders: range, workers: range, size: int) -> Tiles:
    blocks = column_blocks_of(workers, size)
    return Tiles(_even(total, holders, size), blocks, size, [0] * size, [total] * size)


def _of_shards(division: Division, size: int) -> tuple[Tiles, Tiles]:
    count = size // len(division.edges)
    blocks = [rank % count for rank in range(size)]

    def tiled(held: Sequence[float], halo: Sequence[float]) -> list[float]:
        rows = [sum(held[at * count :][:count]) + extra for at, extra in enumerate(halo)]
        return [rows[rank // count] for rank in range(size)]

    sources, targets = division.sources, division.targets
    return (
        Tiles(sources, blocks, count, division.asked, tiled(sources, division.halo)),
        Tiles(targets, blocks, count, [0] * size, tiled(targets, [0] * len(division.halo))),
    )


def row_groups_for(task: Sparse, size: int, row_groups: int) -> int:
    """A grid divides attention's columns only by whole heads."""
    return size // math.gcd(size // row_groups, task.heads)


def workers_of(task: Sparse, size: int, placement: Placement | None) -> range:
    if task.place is not None:
        return task.place.workers
    return placement.propagators if placement and not task.returns_weights else range(size)


def shares_heads(task: Sparse, workers: range, placement: Placement | None) -> bool:
    is_forced = placement is not None and placement.scores != "auto" and len(workers) > 1
    return bool(task.heads) and (task.heads % len(workers) > 0 or is_forced)


def traffic_of(
    task: Sparse, size: int, placement: Placement | None, division: Division | None, on_cpu: bool
) -> Traffic:
    """What each rank sends in one pass of a P task, which is forward or backward."""
    holders = placement.holders if placement else range(size)
    workers = workers_of(task, size, placement)
    before, after = (task.place.before, task.place.after) if task.place else (holders, holders)
    if division is None:
        sources = _whole(task.sources, before, workers, size)
        keyed, targets = (_whole(task.targets, ranks, workers, size) for ranks in (before, after))
    else:
        sources, targets = _of_shards(division, size)
        keyed = targets
    count = _Count(task, size, on_cpu, in_ring=placement is None, is_sharded=division is not None)
    if division is None and shares_heads(task, workers, placement):
        count.shared_heads(sources, targets, workers, placement)
    elif task.heads:
        count.attention(sources, keyed, targets)
    else:
        is_symmetric = division is not None and division.is_symmetric and not task.is_weighted
        count.columns(sources, targets, reverses=is_symmetric and task.is_sum)
    wire = task.settings.exchange_dtype if task.itemsize == 4 and task.is_sum else None
    factor = 2 if wire is not None and task.place is None else task.itemsize
    return Traffic(*([factor * x for x in side] for side in count.totals))


class _Count:
    """Adds up elements. Backward sends the gradient of each tensor the opposite way."""

    def __init__(
        self, task: Sparse, size: int, on_cpu: bool, in_ring: bool, is_sharded: bool
    ) -> None:
        self.task, self.size, self.is_sharded = task, size, is_sharded
        self.pads = on_cpu and in_ring and task.is_sum and task.relations == 1
        self.repeats = task.hops if is_sharded else 1  # Rows travel between a shard's hops.
        self.totals = Traffic([0.0] * size, [0.0] * size, [0.0] * size)

    def _add(self, total: list[float], amounts: Sequence[float], factor: float = 1) -> None:
        total[:] = [known + factor * amount for known, amount in zip(total, amounts, strict=True)]

    def _move(self, tiles: Tiles, width: int, unit: int, to_tiles: bool, factor: int = 1) -> None:
        if to_tiles != self.task.is_backward:
            self._add(self.totals.inward, tiles.inward(width, unit), factor * self.repeats)
        else:
            self._add(self.totals.outward, tiles.outward(width, unit), factor * self.repeats)

    def columns(self, sources: Tiles, targets: Tiles, reverses: bool) -> None:
        task, factors = self.task, [self.task.relations, 1]
        if task.is_backward and not reverses:
            sources, targets, factors = targets, sources, factors[::-1]
        step = COLUMNS * sources.peers if task.is_kept else max(1, task.width)
        for start in range(0, task.width, step):
            width = min(step, task.width - start)
            chunks = chunks_for(task.settings, task.sources * width * task.itemsize, self.size)
            pads = self.pads and (self.is_sharded or chunks > 1)
            pad = (lambda each: padded(each, task.itemsize)) if pads else int
            self._add(self.totals.inward, sources.inward(width, 1, pad), factors[0] * self.repeats)
            self._add(self.totals.outward, targets.outward(width), factors[1] * self.repeats)

    def _needs(self, at: int) -> bool:
        return not self.task.is_backward or self.task.learns[at]

    def attention(self, sources: Tiles, keyed: Tiles, targets: Tiles) -> None:
        task, (is_value, is_source) = self.task, self.task.is_shared
        inputs = [(sources, task.width), (sources, task.keys[0]), (keyed, task.keys[1])]
        is_own = [True, not is_value, not is_source or self.is_sharded]
        for at, (tiles, width) in enumerate(inputs):
            if is_own[at] and self._needs(at):
                self._move(tiles, width, width // task.heads, to_tiles=True)
        self._move(targets, task.width, task.width // task.heads, to_tiles=False)
        if self.is_sharded and is_value and task.hops > 1:  # Only the first hop's value is its key.
            self.repeats -= 1
            self._move(sources, task.width, task.width // task.heads, to_tiles=True)

    def shared_heads(
        self, sources: Tiles, targets: Tiles, workers: range, placement: Placement | None
    ) -> None:
        task, heads, (is_value, is_source) = self.task, self.task.heads, self.task.is_shared
        edges = task.edges + task.has_loops * min(task.sources, task.targets)
        # Gathering values on edges, and summing their gradients, each take this from each worker.
        scores = [edges * heads * (1 - 1 / len(workers)) * (r in workers) for r in range(self.size)]
        self._add(self.totals.between, scores)
        self._move(sources, task.width // heads, 1, to_tiles=True, factor=heads * self._needs(0))
        self._move(targets, task.width // heads, 1, to_tiles=False, factor=heads)
        depth, scheme = task.keys[0] // heads, placement.scores if placement else "auto"
        if by_channels(scheme, edges, task.sources, depth):
            self._add(self.totals.between, scores)
            self._move(
                sources, depth, 1, to_tiles=True, factor=heads * (self._needs(1) and not is_value)
            )
            self._move(
                targets, depth, 1, to_tiles=True, factor=heads * (self._needs(2) and not is_source)
            )
            return
        everywhere = sources._replace(blocks=[None if b is None else 0 for b in sources.blocks])
        if task.is_backward:
            self._add(self.totals.outward, everywhere.outward(task.keys[0]), self._needs(1))
        else:
            others = [held * (len(workers) - (r in workers)) for r, held in enumerate(sources.held)]
            self._add(self.totals.inward, others, task.keys[0])
        if placement is not None and self._needs(2):  # Under `tensor`, few targets change rank.
            moved = _even(task.targets, workers, self.size) if task.is_backward else targets.held
            self._add(
                self.totals.outward if task.is_backward else self.totals.inward, moved, task.keys[1]
            )
