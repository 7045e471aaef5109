"""Foretells a rank's next exchanges from those that followed the same point of the program before.

A *context* is a hash of the facts and exchanges since the last handshake that had to be made. All
ranks keep the same table from contexts to what came next, so each knows what the others will do.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import xxhash

MAX_ENTRIES = 1 << 14


def hash_of(value: object) -> int:
    """A 63-bit hash of `repr(value)`. Unlike Python's `hash`, it is equal in all processes."""
    return xxhash.xxh3_64_intdigest(repr(value).encode()) >> 1


@dataclass
class Entry:
    """The exchange that followed a context."""

    key: int | None  # A hash of its facts and sizes, or `None` if something else followed.
    streak: int = 1  # How many times in a row.
    patience: int = 2  # The streak from which the ranks rely on it.
    # Each repeats one of this rank's collectives in it, with NaN for data.
    blanks: list[Callable[[], None]] = field(default_factory=list)

    @property
    def is_relied_on(self) -> bool:
        return self.key is not None and self.streak >= self.patience


class Forecast:
    def __init__(self) -> None:
        self.context: int | None = None  # Nothing is foretold or learned without one.
        self._table: dict[Hashable, Entry] = {}

    def next_key(self) -> int | None:
        """The key of the exchange that the ranks will start without a handshake, if any."""
        entry = self._table.get(self.context)
        return entry.key if entry is not None and entry.is_relied_on else None

    def blanks(self) -> Iterator[Callable[[], None]]:
        """All collectives that the other ranks may start before their next handshake."""
        context = self.context
        while (entry := self._table.get(context)) is not None and entry.is_relied_on:
            yield from entry.blanks
            context = hash_of((context, entry.key))

    def advance(self, key: int) -> Entry:
        """Learns that this exchange came next. The caller fills the entry's `blanks`."""
        if self.context is None:
            return Entry(key)
        entry = self._learn(key)
        entry.blanks = []
        self.context = hash_of((self.context, key))
        return entry

    def restart(self, context: int | None) -> None:
        """Learns that something came next which cannot be foretold."""
        if self.context in self._table:
            self._learn(None)
        if len(self._table) > MAX_ENTRIES:  # Facts that change at every step leave entries behind.
            self._table.clear()
        self.context = context

    def _learn(self, key: int | None) -> Entry:
        entry = self._table.get(self.context)
        if entry is None:
            entry = self._table[self.context] = Entry(key)
        elif entry.key == key:
            entry.streak += 1
        else:  # A wrong forecast costs blank exchanges, so a program's branch loses trust.
            entry.patience *= 4 if entry.is_relied_on else 1
            entry.key, entry.streak = key, 1
        return entry
