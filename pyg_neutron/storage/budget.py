"""`Budget`: how one rank's memory is shared out, and what is taken.

It counts tensors rather than asking the operating system, so that one program gets one answer
whatever else its process holds.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from typing import Any

import torch
from torch import Tensor

from .. import _compat

MIB = 1 << 20
RUNTIME = 64 * MIB  # The code and scratch space of the compiler and of BLAS, once they have run.
SMALLEST = 64 << 10
# A block that a CPU reads stays in its cache until it is used. A GPU needs more to stay busy.
BLOCK = {"cpu": 8 * MIB, "cuda": 256 * MIB}
_UNITS = {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
} | {"": 1, "b": 1}
ADVICE = (
    "A model built as DecoupledSequential(..., reorder=False) gives the same result and streams "
    "its activations. More ranks divide them"
)


class OverBudget(ValueError):
    """No other way to compute the result is tried after it, as that would take more."""


def parse_bytes(value: Any) -> int:
    """A number of bytes, or text like `"2GiB"` or `"500 MB"`."""
    count = value
    if isinstance(value, str):
        found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?)\s*([a-z]*)\s*", value.lower())
        count = float(found[1]) * _UNITS[found[2]] if found and found[2] in _UNITS else None
    if isinstance(count, bool) or not isinstance(count, int | float) or not 1 <= count < 2**62:
        raise ValueError(
            "A memory budget is a positive number of bytes, or text such as '2GiB' or '500MB' "
            f"(got {value!r})"
        )
    return int(count)


def format_bytes(count: int) -> str:
    """Rounded up, as text that `parse_bytes` reads."""
    for unit, size in (("GiB", 1 << 30), ("MiB", MIB), ("KiB", 1 << 10)):
        if count >= 10 * size or count % size == 0 < count:
            return f"{math.ceil(count / size)}{unit}"
    return f"{count}B"


def _room(total: int) -> int:
    return total - min(RUNTIME, total // 4) - total // 5


def smallest_budget(room: int) -> int:
    """The smallest budget that leaves `room` for whole tensors."""
    return bisect_left(range(2 * room + SMALLEST + 1), room, SMALLEST, key=_room)


class Budget:
    """A fifth is for blocks in passing, and up to `RUNTIME` is set aside. The rest is `room`."""

    def __init__(self, total: int) -> None:
        self.total, self.working, self.room = total, total // 5, _room(total)
        self.fixed = 0  # Of the room, what the data takes for as long as it lives.
        self._held: dict[int, tuple[_compat.StorageWeakRef, int]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Budget:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Budget, (self.total,)

    def rows(self, row_bytes: int, copies: int, device: torch.device) -> int:
        """How many rows a block may have, if `copies` such blocks are in memory at once."""
        largest = BLOCK["cpu" if device.type == "cpu" else "cuda"]
        return max(1, min(largest, self.working // copies) // max(1, row_bytes))

    @property
    def taken(self) -> int:
        self._held = {key: entry for key, entry in self._held.items() if not entry[0].expired()}
        return self.fixed + sum(size for _, size in self._held.values())

    @property
    def free(self) -> int:
        return self.room - self.taken

    def is_large(self, nbytes: int) -> bool:
        """Whether a result should stay out of memory, as the loss would copy it several times."""
        return 9 * nbytes > self.room - self.fixed

    def hold(self, x: Tensor, nbytes: int | None = None) -> bool:
        """Counts `x` for as long as its memory lives. Says whether that is new."""
        if type(x) not in (Tensor, torch.nn.Parameter) or x.layout != torch.strided:
            return False
        reference = _compat.StorageWeakRef(x.untyped_storage())
        if reference.cdata in self._held:
            return False
        self._held[reference.cdata] = (reference, x.nbytes if nbytes is None else nbytes)
        return True

    def admit(self, x: Tensor, nbytes: int) -> None:
        """Holds an activation, and refuses it unless backward has room for two gradients."""
        if self.hold(x, nbytes):
            copies = 2 if x.requires_grad else 0
            self.require(copies * nbytes, "the model's activations up to this point", ADVICE)

    def require(self, nbytes: int, what: str, advice: str = "") -> None:
        """Refuses `what` unless `nbytes` more fit."""
        self.require_in_all(self.taken + nbytes, what, advice)

    def require_in_all(self, nbytes: int, what: str, advice: str = "") -> None:
        if nbytes > self.room or self.total < SMALLEST:
            raise OverBudget(
                f"memory_budget={format_bytes(self.total)!r} is too small for {what}. The smallest "
                f"that would do is {format_bytes(smallest_budget(nbytes))!r}"
                + (f". {advice}" if advice else "")
            )
