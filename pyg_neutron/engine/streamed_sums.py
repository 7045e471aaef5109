"""A sparse product under a budget. The graph streams past a tile of the input's columns."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..distributed import Layout
from ..kernels import memory
from ..kernels.cpu.sparse import tile_width
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from ..ops.spmm import Spmm
from ..storage import Budget
from ..storage.streamed import by_columns, column_blocks, spill
from .rounds import Columns, Rounds, span_of
from .transport import wire_dtype

PACK_DEGREE = 8  # From here on, an aligned and scaled copy of the columns pays on the CPU.
CACHED_NODES = 1 << 20  # Up to here, much of a narrow tile stays in a CPU's cache.


@dataclass
class StreamedSum:
    """Runs an `Spmm` hop by hop, each in as many `Rounds` of columns as the budget requires."""

    op: Spmm
    sources: Layout
    targets: Layout
    budget: Budget
    wire: torch.dtype | None  # A narrower type for float32 to travel in.
    checks: bool  # Whether to refuse a budget that is too small. Backward does not.

    def __call__(self, x: Tensor, dtype: torch.dtype, spills: bool) -> Tensor:
        op, z = self.op, x
        row_groups = max(self.sources.row_groups, self.targets.row_groups)
        self.rounds = Rounds(self.sources, self.budget, x.device, row_groups)
        self.like = torch.empty(0, dtype=sum_dtype(op.dtype), device=x.device)
        is_large = self.budget.is_large(self._bytes(x, op.dtype))
        for left in range(op.hops, 0, -1):
            result = (dtype, spills) if left == 1 else (op.dtype, is_large)
            z = self._hop(z, x if op.teleport else None, *result)
        return z

    def _bytes(self, x: Tensor, dtype: torch.dtype) -> int:
        return max(self.targets.counts) * x.size(1) * dtype.itemsize

    def _hop(self, x: Tensor, start: Tensor | None, dtype: torch.dtype, spills: bool) -> Tensor:
        rounds, like, nodes, width = self.rounds, self.like, self.sources.total, x.size(1)
        matrix = self.op.operator.streamed(like.dtype)
        packs = like.is_cpu and self.op.operator.topology.num_edges >= PACK_DEGREE * nodes
        what = f"propagating {width} features" if self.checks else None
        each = rounds.columns_that_fit(
            nodes, like.itemsize, self._bytes(x, dtype) * (not spills), what
        )
        each = min(each, tile_width(like.itemsize)) if packs and nodes <= CACHED_NODES else each
        is_tile = rounds.group.size == 1 and memory.is_plain(x) and x.dtype == like.dtype
        is_tile = is_tile and x.is_contiguous() and not packs
        columns = rounds.of(range(width), max(1, width) if is_tile else each)
        shape, wire = (self.targets.count, width), wire_dtype(like.dtype, self.wire)

        with rounds.together("propagate"):
            out = spill(shape, dtype, x.device, self.budget) if spills else None
            out = memory.empty(shape, like, dtype) if out is None else out
            x = by_columns(x) if len(columns) > 1 else x
            for own in columns:
                scale = None if is_tile else matrix.col_scale
                tile = x
                if not is_tile:
                    tile = rounds.gather(x, self.sources, own, like, wire, scale, pads=like.is_cpu)
                produce = matrix.times(tile, is_scaled=not is_tile, skips_zeros=packs)
                finish = None if start is None else self._teleporting(start, own)
                with span("P"):
                    rounds.scatter(produce, out, self.targets, own, like, wire, finish)
                del tile, produce
        self.budget.hold(out)
        return out

    def _teleporting(self, start: Tensor, columns: Columns) -> partial[Tensor]:
        """The function that mixes each block of a hop's result with that block of `start`."""
        blocks = column_blocks(start, span_of(columns), self.rounds.step(columns))
        return partial(_mixed, blocks=blocks, share=self.op.teleport)


def _mixed(block: Tensor, blocks: Iterator[Tensor], share: float) -> Tensor:
    return block.lerp_(next(blocks).to(block.dtype), share)
