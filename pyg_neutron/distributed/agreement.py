"""Makes ranks agree before they exchange data, and fail together if they cannot."""

from __future__ import annotations

from contextlib import nullcontext
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from ..kernels.digest import digests
from .forecast import hash_of
from .group import Group
from .ledger import OPERATION, Facts
from .waiting import patiently

__all__ = ["Agreement", "close_on_all_ranks", "hash_of"]

# In or before an `Agreement` of these names, one rank may download, convert or write for hours.
PATIENT = {"convert", "from_data", "load", "partition", "predict", "save", "train", "write_table"}


class Agreement:
    """A block of local work that every rank ends together.

    An exception inside it is raised on every rank. So is a `ValueError` if the facts given to
    `require` differ. Afterwards, `alike` says whether the values given to `compare` were equal.

    With `defer`, a rank that has not failed goes on at once, and such an error comes at its next
    handshake. That is for the path of a training step, and leaves nothing to `compare`.

    At the end of a block whose name is in `PATIENT`, ranks wait beyond the group's timeout.
    """

    def __init__(self, group: Group, name: str, defer: bool = False) -> None:
        self.group, self.name, self.defer = group, name, defer
        self.facts: Facts = {OPERATION: name}
        self.compared: list[Any] = []
        self.alike = True

    def require(self, facts: Facts) -> None:
        self.facts.update(facts)

    def compare(self, *values: Any) -> None:
        assert not self.defer
        if self.group.size > 1:
            found = iter(digests([x for x in values if isinstance(x, Tensor)]))
            self.compared += [next(found) if isinstance(x, Tensor) else x for x in values]

    def __enter__(self) -> Agreement:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self.group.size == 1 or not isinstance(error, Exception | None):
            return
        self.group.ledger.note(self.facts)
        if error is not None or not self.defer:
            rows = [[hash_of(self.compared)]] * self.group.size
            with patiently(self.group.handle) if self.name in PATIENT else nullcontext():
                found = self.group.ledger.handshake(rows, error)
            self.alike = all(row == rows[0] for row in found)


def close_on_all_ranks(x: Tensor, group: Group) -> bool:
    """Whether `x` is rank 0's up to rounding. torch's sums on a GPU do not repeat bit for bit."""
    x = x.detach()
    first = group.broadcast(x.clone(memory_format=torch.contiguous_format), 0)
    slack = 0.0
    if x.is_floating_point() and x.numel() > 0:
        scale = float(first.nan_to_num(0.0, 0.0, 0.0).abs().max())
        slack = min(1e-2, 64 * torch.finfo(x.dtype).eps) * scale
    close = torch.allclose(x, first, rtol=0.0, atol=slack, equal_nan=True)
    return all(flag for (flag,) in group.share(close))
