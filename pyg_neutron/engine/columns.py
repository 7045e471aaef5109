"""A P task under a budget: a block of columns at a time, as wide as the free memory allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..distributed import Layout
from ..distributed.agreement import Agreement
from ..distributed.backward import same_backward
from ..graph import Operator
from ..kernels import memory
from ..kernels.cpu.sparse import tile_width
from ..kernels.dense import linear_map
from ..kernels.matrix import sum_dtype
from ..storage import Budget, Streamed
from ..storage.arrays import TILE, ranges
from ..storage.budget import ADVICE
from ..storage.streamed import columns_of, put, spill

# `run(hops, block, sources, targets)` is the P task on this rank's rows of some columns.
Run = Callable[[Sequence[Operator], Tensor, Layout, Layout], Tensor]


@dataclass(frozen=True)
class ByColumns:
    """A linear map, whose adjoint has the transposed operators in reverse."""

    run: Run
    hops: Sequence[Operator]
    sources: Layout
    targets: Layout
    budget: Budget
    teleports: bool

    def __call__(self, x: Tensor, dtype: torch.dtype, spills: bool, checks: bool = True) -> Tensor:
        """With `spills`, the result goes to a scratch file. Its gradient lies as `x` does."""
        check, kind, spilled = same_backward(self.sources.group), x.dtype, isinstance(x, Streamed)
        transposed = {id(hop): hop.t() for hop in self.hops}
        hops = [transposed[id(hop)] for hop in reversed(self.hops)]
        adjoint = replace(self, hops=hops, sources=self.targets, targets=self.sources)

        def backward(grad: Tensor) -> Tensor:
            check()
            self.budget.hold(grad)
            return adjoint(grad, kind, spilled, checks=False)

        return linear_map(x, lambda x: self._blocks(x, dtype, spills, checks), backward)

    def _blocks(self, x: Tensor, dtype: torch.dtype, spills: bool, checks: bool) -> Tensor:
        budget, group, width = self.budget, self.sources.group, x.size(1)
        # The input and the result of a hop, and what else is as large as they are.
        copies = 2 + self.teleports + (len(self.hops) > 1) + (group.size > 1)
        count = max(self.sources.total, self.targets.total, 1)
        column = count * sum_dtype(dtype).itemsize
        result = 0 if spills else max(self.targets.counts) * width * dtype.itemsize
        with Agreement(group, "propagate"):
            if checks:
                needed = result + column * (copies + 1)
                budget.require(needed, f"propagating {width} features", ADVICE)
        found = group.share((budget.free - result) // column, isinstance(x, Streamed))
        free, tile = min(free for free, _ in found), tile_width(sum_dtype(dtype).itemsize)
        # The product packs a tile of columns, or all of them if they are fewer.
        each = max(1, free // (copies + 2), (free - tile) // copies)
        step = group.size * (each if each < TILE else each // TILE * TILE)
        if group.size == 1 and not spills:  # At once, the input and the result are no copies.
            extra = copies - 2 + found[0][1]
            each = width if extra * width + min(tile, width + TILE) <= free else each

        def block(left: int, right: int) -> Tensor:
            part = columns_of(x, left, right)
            return self.run(self.hops, part, self.sources, self.targets).to(dtype)

        shape = (self.targets.count, width)
        if not spills and width <= group.size * each:
            out = block(0, width)
        else:
            like = torch.empty(0, dtype=dtype, device=x.device)
            out = spill(shape, dtype, x.device, budget) if spills else memory.empty(shape, like)
            for left, right in ranges(width, step):
                put(out, 0, block(left, right), left)
        budget.hold(out)
        return out
