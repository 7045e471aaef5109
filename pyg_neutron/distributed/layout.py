"""How one axis of a tensor is divided among the ranks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from .group import Group


@dataclass(frozen=True)
class Layout:
    """Rank `r` holds the next `counts[r]` positions. Any count may be zero."""

    group: Group
    counts: tuple[int, ...]

    @classmethod
    def even(cls, group: Group, total: int) -> Layout:
        share, extra = divmod(total, group.size)
        return cls(group, tuple(share + (rank < extra) for rank in range(group.size)))

    @cached_property
    def bounds(self) -> list[int]:
        return list(accumulate(self.counts, initial=0))

    @property
    def total(self) -> int:
        return self.bounds[-1]

    @property
    def count(self) -> int:
        return self.counts[self.group.rank]

    @property
    def own(self) -> slice:
        return self.of(self.group.rank)

    def of(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def times(self, factor: int) -> Layout:
        return Layout(self.group, tuple(count * factor for count in self.counts))
