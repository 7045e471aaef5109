"""How one axis of a tensor is divided among the ranks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..storage import Budget
from .forecast import hash_of
from .group import Group
from .placement import Placement


@dataclass(frozen=True)
class RowIds:
    """Which rows of the whole tensor this rank holds, where they are not a contiguous range."""

    fingerprint: int  # It is equal on all ranks, and stands for all their positions.
    own: Tensor = field(compare=False, repr=False)  # Ascending, and on the CPU.
    derived: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class Layout:
    """Rank `r` holds `counts[r]` rows: a contiguous range, or else those in `positions`.

    A row's *position* is its index in the whole tensor. Its *slot* is its index when all ranks'
    rows are concatenated. Without `positions`, the two are equal. Any count may be zero.

    A layout also carries the strategy and the budget, so a P task learns them from its input.
    """

    group: Group
    counts: tuple[int, ...]
    placement: Placement | None = field(default=None, compare=False)
    budget: Budget | None = field(default=None, compare=False, repr=False)
    # In a receptive field, the ids that the rows of all ranks have in the whole graph.
    ids: Tensor | None = field(default=None, compare=False, repr=False)
    row_groups: int = field(default=1, compare=False)  # The number of shards of a graph.
    positions: RowIds | None = None
    # Under `divide_edges=True`, `x[index]` is divided too, with a row for each entry of the index.
    divides_indexing: bool = field(default=False, compare=False, repr=False)
    # If the rows are edges, or entries of an index, the layouts of the nodes that they name.
    ends: tuple[Layout, ...] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.ids is not None and len(self.ids) != self.total:  # These are other rows.
            object.__setattr__(self, "ids", None)

    @classmethod
    def even(cls, group: Group, total: int, among: range | None = None) -> Layout:
        """Ranges of nearly equal length, on all ranks or only on the ranks `among`."""
        if group.size == 1:
            return cls(group, (total,))
        among = among or range(group.size)
        share, extra = divmod(total, len(among))
        counts = (share + (r - among.start < extra) if r in among else 0 for r in range(group.size))
        return cls(group, tuple(counts))

    def rows(self, total: int) -> Layout:
        """An even layout of `total` rows, with this one's strategy and budget."""
        among = self.placement.holders if self.placement else None
        counts = Layout.even(self.group, total, among).counts
        return replace(self, counts=counts, positions=None, ends=())

    def selected(self, counts: tuple[int, ...], positions: RowIds | None = None) -> Layout:
        """The layout of a selection of these rows, each of which stays on its rank."""
        return Layout(
            self.group,
            counts,
            positions=positions,
            divides_indexing=self.divides_indexing,
            ends=self.ends,
        )

    @property
    def signature(self) -> tuple[object, ...]:
        """A summary by which the ranks compare their layouts."""
        return self.counts if self.positions is None else (self.counts, self.positions.fingerprint)

    def index(self, device: torch.device) -> slice | Tensor:
        """The slice or index that takes this rank's rows from a whole tensor on `device`."""
        if self.positions is None:
            return self.own
        if device not in self.positions.derived:
            with torch.inference_mode(False):
                self.positions.derived[device] = self.positions.own.to(device)
        return self.positions.derived[device]

    def own_ids(self, device: torch.device) -> Tensor:
        """The positions of this rank's rows."""
        own = self.index(device)
        return own if isinstance(own, Tensor) else torch.arange(own.start, own.stop, device=device)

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
        """This rank's slots."""
        return self.of(self.group.rank)

    def of(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def times(self, factor: int) -> Layout:
        """The layout after a reshape that turns each row into `factor` rows."""
        if factor == 1:
            return self

        def spread(ids: Tensor) -> Tensor:
            return (ids[:, None] * factor + torch.arange(factor, device=ids.device)).flatten()

        positions = self.positions
        if positions is not None:
            fingerprint = hash_of((positions.fingerprint, factor))
            positions = RowIds(fingerprint, spread(positions.own))
        counts = tuple(count * factor for count in self.counts)
        ids = None if self.ids is None else spread(self.ids)
        return replace(self, counts=counts, ids=ids, positions=positions)
