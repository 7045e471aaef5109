"""A P task on a block of columns at a time, which bounds its tiles and its exchanges."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..distributed import Layout
from ..distributed.agreement import Agreement
from ..kernels import copy_rows, memory
from ..kernels.cpu.sparse import tile_width
from ..kernels.matrix import sum_dtype
from ..storage import Budget, Streamed
from ..storage.arrays import TILE, ranges
from ..storage.budget import ADVICE
from ..storage.streamed import columns_of, put, spill

Run = Callable[[Tensor], Tensor]  # The P task, on this rank's rows of some columns.


def fill(out: Tensor, run: Run, x: Tensor, step: int) -> Tensor:
    for left, right in ranges(x.size(1), step):
        block = run(columns_of(x, left, right))
        if isinstance(out, Streamed):
            put(out, 0, block, left)
        else:
            copy_rows(block, out[:, left:right])
        del block
    return out


def within_budget(
    run: Run,
    x: Tensor,
    dtype: torch.dtype,
    sources: Layout,
    targets: Layout,
    budget: Budget,
    copies: int,
    *,
    spills: bool,
    checks: bool,
) -> Tensor:
    """Takes blocks as wide as the free memory allows, if a block is there in so many `copies`."""
    group, width = sources.group, x.size(1)
    column = max(sources.total, targets.total, 1) * sum_dtype(dtype).itemsize
    result = 0 if spills else max(targets.counts) * width * dtype.itemsize
    with Agreement(group, "propagate"):
        if checks:
            budget.require(result + column * (copies + 1), f"propagating {width} features", ADVICE)
    found = group.share((budget.free - result) // column, isinstance(x, Streamed))
    free, tile = min(free for free, _ in found), tile_width(sum_dtype(dtype).itemsize)
    # The product packs a tile of columns, or all of them if they are fewer.
    each = max(1, free // (copies + 2), (free - tile) // copies)
    step = group.size * (each if each < TILE else each // TILE * TILE)
    if group.size == 1 and not spills:  # In one block, the input and the result are no copies.
        extra = copies - 2 + found[0][1]
        each = width if extra * width + min(tile, width + TILE) <= free else each

    shape = (targets.count, width)
    if not spills and width <= group.size * each:
        out = run(columns_of(x, 0, width))
    elif spills:
        out = fill(spill(shape, dtype, x.device, budget), run, x, step)
    else:
        out = fill(memory.empty(shape, torch.empty(0, dtype=dtype, device=x.device)), run, x, step)
    budget.hold(out)
    return out
