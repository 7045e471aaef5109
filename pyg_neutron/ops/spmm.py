"""Sums and means over neighbours, which are sparse products (SpMM)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..graph import Operator, Split
from ..kernels.matrix import Matrix, Product, sum_dtype
from ..kernels.spans import span
from .base import EdgeOp, Piece, Tile, all_rows, new_piece, places


@dataclass(eq=False)
class Spmm(EdgeOp):
    """`z = (1 - teleport) * operator @ z + teleport * x`, `hops` times, from `z = x`.

    The operator is constant, so backward is the same with its transpose, and nothing is saved.

    The matrix is cut into blocks, by the parts in which its input arrives and the pieces in which
    its result leaves. A block runs once its part is there, and a piece leaves once its blocks
    have run. Cutting by parts takes a second copy of the edges, so each direction can decline it.
    """

    operator: Operator
    dtype: torch.dtype  # Of the result of a hop.
    hops: int = 1
    teleport: float = 0.0
    cuts_forward: bool = True  # Whether to cut the matrix by the parts of the input.
    cuts_backward: bool = True
    # If set, each source has that many columns of the matrix, or each target that many rows, as
    # for relations. They lie along a middle axis of its tensor.
    source_rows: int | None = None
    target_rows: int | None = None
    # The transpose as a product into the same targets, which a symmetric graph allows.
    reverse: Operator | None = None

    def __post_init__(self) -> None:
        rows, columns = self.operator.shape
        self.num_targets = rows // (self.target_rows or 1)
        self.num_sources = columns // (self.source_rows or 1)

    def t(self) -> Spmm:
        return Spmm(
            self.reverse or self.operator.t(),
            self.dtype,
            self.hops,
            self.teleport,
            reverse=self.reverse and self.operator,
            cuts_forward=self.cuts_backward,
            cuts_backward=self.cuts_forward,
            source_rows=self.target_rows,
            target_rows=self.source_rows,
        )

    def row_shape(self, width: int) -> tuple[int, ...]:
        """The shape of one target's result."""
        return (width,) if self.target_rows is None else (self.target_rows, width)

    def source_scale(self, dtype: torch.dtype) -> Tensor | None:
        """What senders may multiply their rows by as they pack them. That saves a read per edge."""
        exact = dtype == sum_dtype(self.dtype) and not self.teleport
        return self.operator.col_scale if exact and self.cuts_forward else None

    def prepare(self, tile: Tile, pieces: Sequence[Piece]) -> None:
        """Builds the blocks before any row travels, as sorting takes memory and waits for a GPU."""
        split = self._split(tile)
        for piece in pieces if self.hops == 1 else all_rows(self.num_targets):
            for rows in piece:
                for part in range(split.num_parts if split else 1):
                    self._product(split, part, rows, tile.is_scaled)

    def forward(
        self, tiles: list[Tile], pieces: Sequence[Piece], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        tile, wide = tiles.pop(), sum_dtype(self.dtype)
        if sum_dtype(tile.tensor.dtype) != wide:  # Kernels mix no other type with float64.
            tile = tile.to(wide)
        start = tile if self.teleport else None
        for _ in range(self.hops - 1):
            (z,) = self._hop(tile, all_rows(self.num_targets), self.dtype, start)
            tile = Tile(z.to(self.dtype))
            del z
        return self._hop(tile, pieces, dtype, start)

    def _split(self, tile: Tile) -> Split | None:
        split = tile.split if self.cuts_forward else None
        return split.times(self.source_rows) if split and self.source_rows else split

    def _product(self, split: Split | None, part: int, rows: slice, is_scaled: bool) -> Product:
        each = self.target_rows or 1
        bounds = (rows.start * each, rows.stop * each)
        return self.operator.product(sum_dtype(self.dtype), split, part, bounds, is_scaled)

    def _hop(
        self, tile: Tile, pieces: Sequence[Piece], dtype: torch.dtype, start: Tile | None
    ) -> Iterator[Tensor]:
        split, like = self._split(tile), tile.tensor
        parts = split.num_parts if split else 1
        adds = parts > 1 or start is not None or self.operator.topology.budget is not None
        written = sum_dtype(self.dtype)
        written = written if adds or written == torch.float64 else kernels.result_dtype(like, dtype)
        shape = self.row_shape(like.size(-1))
        outs: dict[int, Tensor] = {}
        done = [0] * len(pieces)  # How many parts each piece has.
        readable: dict[int, Tensor] = {}  # For each part, or each piece if it has one part.

        def advance(at: int) -> None:
            part = done[at]
            if part == 0:
                outs[at] = new_piece(pieces[at], like, *shape, dtype=written)
            x = tile.wait(part) if split else tile.wait_for(at if len(pieces) > 1 else -1)
            if (key := part if split else at) not in readable:
                readable.clear()
                readable[key] = kernels.readable(x if x.dim() == 2 else x.flatten(0, 1))
            with span("P"):
                for rows, place in places(pieces[at], outs[at]):
                    multiply = self._product(split, part, rows, tile.is_scaled)
                    flat = place if place.dim() == 2 else place.flatten(0, 1)
                    multiply(readable[key], flat, part > 0)
                    if start is not None and part == parts - 1:
                        place.lerp_(start.tensor[rows].to(written), self.teleport)
            done[at] += 1

        for at in range(len(pieces)):
            while done[at] < parts:
                # Rather than wait, work ahead. Each piece still adds its parts in the same order.
                behind = (other for other in range(at, len(pieces)) if done[other] < done[at])
                advance(at if not split or tile.is_ready(done[at]) else next(behind, at))
            yield outs.pop(at)


def spmm(operator: Operator, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`operator @ x`, differentiable any number of times in `x` and in the operator's weights."""
    return _Spmm.apply(x, operator.values, operator.diagonal, operator, dtype)


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        values: Tensor | None,
        diagonal: Tensor | None,
        operator: Operator,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.operator = operator
        ctx.dtype = dtype if dtype == torch.float64 else x.dtype
        if any(ctx.needs_input_grad[1:3]):
            ctx.save_for_backward(x, values, diagonal)
        op = Spmm(operator, dtype)
        (out,) = op.forward([Tile(x)], all_rows(op.num_targets), dtype)
        return out.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operator, (needs_x, needs_values, needs_diagonal) = ctx.operator, ctx.needs_input_grad[:3]
        grad_x = spmm(operator.t(), grad, ctx.dtype) if needs_x else None
        grad_values = grad_diagonal = None
        if needs_values or needs_diagonal:
            x = ctx.saved_tensors[0]
            wide = sum_dtype(torch.promote_types(grad.dtype, x.dtype))
            left, right = (
                side.to(wide) if scale is None else side * scale.to(wide)[:, None]
                for side, scale in ((grad, operator.row_scale), (x, operator.col_scale))
            )
            if needs_values:
                grad_values = sddmm(operator, left, right)
            if needs_diagonal:
                loops = len(operator.diagonal)
                grad_diagonal = (left[:loops] * right[:loops]).sum(1)
        return grad_x, grad_values, grad_diagonal, None, None


def sddmm(operator: Operator, left: Tensor, right: Tensor) -> Tensor:
    """`left[i] @ right[j]` for each edge `j -> i`, in the edges' order."""
    return _Sddmm.apply(left, right, operator)


class _Sddmm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, operator: Operator) -> Tensor:
        ctx.operator = operator
        ctx.save_for_backward(left, right)
        topology, end = operator.topology, operator.end
        a = Matrix(*topology.csr(end), order=topology.row_order(end), cusparse=operator.cusparse)
        with span("P"):
            return topology.unsort(kernels.sddmm(a, left, right), end)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (left, right), given = ctx.saved_tensors, ctx.operator
        operator = Operator(given.topology, given.end, values=grad, cusparse=given.cusparse)
        return spmm(operator, right, left.dtype), spmm(operator.t(), left, left.dtype), None
