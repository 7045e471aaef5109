"""`Route`: which rows and columns of a divided tensor each rank's tile has, and when they travel.

Rows lie on their *holders*. A P task needs them as *tiles*: some rows and a block of columns on
each rank that works. Every strategy is such a route, and rows travel along it in either direction.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor

from ..graph import Split

Rows = slice | Tensor  # A range, or positions without repeats.
Chunks = Sequence[Sequence[Sequence[slice]]]  # For each chunk and holder, ranges of all rows.


class Share(NamedTuple):
    """The rows that one peer gets or gives in an exchange."""

    peer: int
    rows: Rows


class Round(NamedTuple):
    """One all-to-all. Its shares are in the order of their peers."""

    held: list[Share]  # Rows of this rank's chunk that are in the peer's tile.
    tiled: list[Share]  # Rows of this rank's tile that the peer holds. They are always ranges.
    chunk: int = 0
    part: int = 0  # Of the tile's `Split`.
    is_local: bool = False  # Whether all ranks have only their own share in it.

    @property
    def piece(self) -> list[slice]:
        """The `tiled` ranges, with neighbours joined."""
        found: list[slice] = []
        for _, rows in self.tiled:
            assert isinstance(rows, slice)
            joins = bool(found) and found[-1].stop == rows.start
            found.append(slice(found.pop().start if joins else rows.start, rows.stop))
        return found or [slice(0, 0)]


@dataclass(frozen=True)
class Route:
    """One rank's view of the exchanges between the holders of the rows and the tiles."""

    rank: int
    key: Hashable  # It is equal on all ranks, and decides all their sizes.
    column_blocks: tuple[int | None, ...]  # Each rank's, or `None` if it has no tile.
    chunk_rows: list[int]  # How many rows this rank holds in each chunk.
    tile_rows: int
    inward: list[Round]  # To the tiles.
    outward: list[Round]  # Back to the holders.
    split: Split | None = None  # The tile's rows, by the part that they arrive in.

    @property
    def works(self) -> bool:
        return self.column_blocks[self.rank] is not None

    @cached_property
    def is_home(self) -> bool:
        """Whether each rank's tile is its own rows."""
        return len(self.inward) == 1 and self.inward[0].is_local

    @cached_property
    def num_blocks(self) -> int:
        return 1 + max(block or 0 for block in self.column_blocks)

    @cached_property
    def pieces(self) -> list[list[slice]]:
        return [round.piece for round in self.outward]

    def columns(self, width: int, unit: int = 1) -> list[slice]:
        """Each rank's columns, in whole units such as heads."""
        blocks = even_ranges(width // unit, self.num_blocks)
        found = (slice(0, 0) if block is None else blocks[block] for block in self.column_blocks)
        return [slice(columns.start * unit, columns.stop * unit) for columns in found]

    def is_copy(self, held: Share) -> bool:
        """Whether this rank's own tile, or its row group's, has the same elements too."""
        has_same_columns = self.column_blocks[held.peer] == self.column_blocks[self.rank]
        return isinstance(held.rows, Tensor) or (has_same_columns and held.peer != self.rank)

    def undivided(self) -> Route:
        """The same route, with all columns in every tile."""
        return replace(self, key=(self.key, "whole"), column_blocks=(0,) * len(self.column_blocks))

    def reversed(self) -> Route:
        """The same route, with its chunks in the opposite order."""
        last = len(self.chunk_rows) - 1
        rounds = [r._replace(chunk=last - r.chunk, part=last - r.part) for r in self.inward[::-1]]
        return replace(self, chunk_rows=self.chunk_rows[::-1], inward=rounds, outward=rounds)


def even_ranges(total: int, count: int) -> list[slice]:
    share, extra = divmod(total, count)
    return ranges_of([share + (at < extra) for at in range(count)])


def ranges_of(counts: Sequence[int]) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(accumulate(counts, initial=0))]


def length(rows: Rows) -> int:
    return rows.stop - rows.start if isinstance(rows, slice) else len(rows)


def _cut(share: Share, at: int, count: int) -> Share:
    """One of `count` pieces. Both of the ranks that trade it cut it alike."""
    peer, rows = share
    start, stop = (length(rows) * k // count for k in (at, at + 1))
    if isinstance(rows, slice):
        return Share(peer, slice(rows.start + start, rows.start + stop))
    return Share(peer, rows[start:stop])


def _in_pieces(held: list[Share], tiled: list[Share], count: int) -> list[Round]:
    def cut(shares: list[Share], at: int) -> list[Share]:
        return [_cut(share, at, count) for share in shares]

    return [Round(cut(held, at), cut(tiled, at)) for at in range(count)]


def split_of(rounds: Sequence[Round]) -> Split:
    found = [(rows.start, length(rows), r.part) for r in rounds for _, rows in r.tiled]  # type: ignore[union-attr]
    _, counts, parts = zip(*sorted(found), strict=True)
    return Split(counts, parts)


def column_blocks_of(workers: range, size: int) -> tuple[int | None, ...]:
    """Each rank's block of columns if the `workers` take one each, and `None` for other ranks."""
    return tuple(rank - workers.start if rank in workers else None for rank in range(size))


@lru_cache(256)
def by_columns(rank: int, counts: tuple[int, ...], workers: range, num_chunks: int) -> Route:
    """Each of the `workers` has all rows. With one chunk, they travel in a single exchange.

    With more, the ranks form a ring, and at step `s` each trades with the ranks `s` places away.
    A rank's own rows need no exchange, so it works on them first and finishes them last. Each part
    is a pass over the result, so the others' rows make at most two.
    """
    size, own, key = len(counts), slice(0, counts[rank]), (counts, workers, num_chunks)
    tiled = [Share(*entry) for entry in enumerate(ranges_of(counts))] if rank in workers else []
    sizes = (column_blocks_of(workers, size), [counts[rank]], sum(counts))
    if size == 1 or num_chunks == 1:
        rounds = [Round([Share(peer, own) for peer in workers], tiled, is_local=size == 1)]
        return Route(rank, key, *sizes, rounds, rounds)
    inward, outward = [], []
    for step in range(1, size):
        held, arriving = [Share((rank - step) % size, own)], [tiled[(rank + step) % size]]
        inward.append(Round(held, arriving, part=1 + (step >= size // 2 > 1)))
        outward += _in_pieces(held, arriving, num_chunks)
    local = Round([Share(rank, own)], [tiled[rank]], is_local=True)
    return Route(rank, key, *sizes, [*inward, local], [*outward, local], split_of([*inward, local]))


def by_chunks(rank: int, size: int, chunks: Chunks, holders: range, workers: range) -> Route:
    """The route of a pipeline: rows pass chunk by chunk, and each worker's tile has them all."""
    rounds, counts = [], []
    for at, chunk in enumerate(chunks):
        counts.append(sum(map(length, chunk[rank - holders.start])) if rank in holders else 0)
        held = [Share(peer, slice(0, counts[-1])) for peer in workers if rank in holders]
        tiled = [Share(peer, rows) for at, peer in enumerate(holders) for rows in chunk[at]]
        rounds.append(Round(held, tiled if rank in workers else [], chunk=at, part=at))
    total = sum(length(rows) for round in rounds for _, rows in round.tiled)
    split = split_of(rounds) if rank in workers and len(chunks) > 1 else None
    key = (chunks, holders, workers)
    return Route(rank, key, column_blocks_of(workers, size), counts, total, rounds, rounds, split)


def by_needs(
    rank: int,
    key: Hashable,
    column_blocks: tuple[int, ...],
    held: list[Share],
    tiled: list[Share],
    num_chunks: int,
) -> Route:
    """The route of a shard: a tile has its rank's own rows, and the halo that it asked for."""
    (own_held,), (own_tiled,) = ([s for s in shares if s.peer == rank] for shares in (held, tiled))
    sent, arriving = ([s for s in shares if s.peer != rank] for shares in (held, tiled))
    inward = outward = [Round([own_held], [own_tiled], is_local=True)]
    if has_remote := len(held) > 1:
        inward = [*inward, Round(sent, arriving, part=1)]
        outward = [*_in_pieces(sent, arriving, num_chunks), *outward]
    sizes = ([length(own_held.rows)], sum(length(rows) for _, rows in tiled))
    split = split_of(inward) if has_remote else None
    return Route(rank, (key, num_chunks), column_blocks, *sizes, inward, outward, split)
