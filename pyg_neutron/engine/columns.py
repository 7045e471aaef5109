"""A P task on a block of columns at a time, which bounds its tiles and its exchanges."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from ..kernels import copy_rows
from ..storage.arrays import ranges

Run = Callable[[Tensor], Tensor]  # The P task, on this rank's rows of some columns.


def fill(out: Tensor, run: Run, x: Tensor, step: int) -> Tensor:
    for left, right in ranges(x.size(1), step):
        copy_rows(run(x[:, left:right]), out[:, left:right])
    return out
