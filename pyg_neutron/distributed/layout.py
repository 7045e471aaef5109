"""How one axis of a tensor is divided among the ranks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ..storage import Budget
from .group import Group
from .placement import Placement


@dataclass(frozen=True)
class Layout:
    """Rank `r` holds the next `counts[r]` positions. Any count may be zero.

    A layout of rows carries the `placement`, if there is one, to the P tasks that they reach.
    """

    group: Group
    counts: tuple[int, ...]
    placement: Placement | None = field(default=None, compare=False)
    budget: Budget | None = field(default=None, compare=False, repr=False)
    # In a receptive field, the ids that the rows of all ranks have in the whole graph.
    ids: Tensor | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.ids is not None and len(self.ids) != self.total:  # These are other rows.
            object.__setattr__(self, "ids", None)

    @classmethod
    def even(cls, group: Group, total: int, among: range | None = None) -> Layout:
        if group.size == 1:
            return cls(group, (total,))
        among = among or range(group.size)
        share, extra = divmod(total, len(among))
        counts = (share + (r - among.start < extra) if r in among else 0 for r in range(group.size))
        return cls(group, tuple(counts))

    def rows(self, total: int) -> Layout:
        """Another number of rows, over the ranks that hold rows."""
        among = self.placement.holders if self.placement else None
        return replace(self, counts=Layout.even(self.group, total, among).counts)

    def columns(self, total: int) -> Layout:
        """The columns of a P task on these rows."""
        return Layout.even(
            self.group, total, self.placement.propagators if self.placement else None
        )

    @cached_property
    def bounds(self) -> list[int]:
        return list(accumulate(self.counts, initial=0))

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def count(self) -> int:
        return self.counts[self.group.rank]

    @property
    def own(self) -> slice:
        return self.of(self.group.rank)

    def of(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def times(self, factor: int) -> Layout:
        ids = self.ids
        if ids is not None and factor != 1:
            ids = (ids[:, None] * factor + torch.arange(factor, device=ids.device)).flatten()
        return replace(self, counts=tuple(count * factor for count in self.counts), ids=ids)
