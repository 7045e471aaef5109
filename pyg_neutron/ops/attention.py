"""Attention on one tile: scores, softmax, dropout and the weighted sum.

A softmax needs all of a node's neighbours, so forward begins when all rows have arrived. Backward
has a pass by targets, which takes rows as they arrive, and a pass by sources, whose results leave
as they are done.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.attention import AttentionGraph
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from .base import EdgeOp, Piece, Tile, new_piece, on_tile, places
from .one_pass import InOnePass
from .phases import InPhases


class Roles(NamedTuple):
    """Which inputs are the sources' keys and the targets' keys. The first is always the values."""

    source: int
    target: int


def distinct(
    value: Tensor, source: Tensor, target: Tensor, shares_rows: bool
) -> tuple[list[Tensor], Roles, bool]:
    """The inputs of `Attend`, their roles, and whether the last is one on targets.

    The targets' keys can be another input only if sources and targets are the same rows.
    """
    inputs = [value] if source is value else [value, source]
    at = len(inputs) - 1
    if shares_rows and target is source:
        return inputs, Roles(at, at), False
    return [*inputs, target], Roles(at, at + 1), True


class Attend(EdgeOp):
    """Attention as an op. Its inputs and its result are `[nodes, heads * channels]`.

    Its `weights` are `att`, and with edge features also those and their linear map: see `Keys`.
    """

    name = "Attention"

    def __init__(
        self,
        graph: AttentionGraph,
        roles: Roles,
        takes_targets: bool,
        weights: Sequence[Tensor],
        slope: float,
        dropout: EdgeDropout | None,
    ) -> None:
        self.graph, self.roles, self.takes_targets = graph, roles, takes_targets
        self.weights, self.slope, self.dropout = weights, slope, dropout
        self.num_sources, self.num_targets = graph.num_sources, graph.num_targets
        self.heads = len(weights[0])

    def _by_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, x.size(1) // self.heads))

    def _arguments(self, inputs: Sequence[Tensor], att: Tensor, *edge_term: Tensor) -> Keys:
        return Keys(
            inputs[self.roles.source], inputs[self.roles.target], att, self.slope, *edge_term
        )

    def forward(
        self, tiles: list[Tile], pieces: Sequence[Piece], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        width = tiles[0].tensor.size(1)
        inputs = [self._by_heads(tile.wait_for(0 if len(pieces) > 1 else -1)) for tile in tiles]
        keys, value = self._arguments(inputs, *self.weights), inputs[0]
        one_pass = InOnePass.if_possible(self.graph, keys, value, self.dropout, self.learns)
        self.run = run = one_pass or InPhases(self.graph, self.dropout)
        if not run.reads_in_place(keys, value):
            for tile in tiles:
                tile.wait()
        with span("P"):
            run.start(keys, value)
        wide = sum_dtype(value.dtype)
        del inputs, keys, value
        for at, piece in enumerate(pieces):
            out = new_piece(piece, tiles[0].wait_for(at), width, dtype=wide)
            for tile in tiles[1:]:
                tile.wait_for(at)
            with span("P"):
                for rows, place in places(piece, out):
                    run.forward(rows, self._by_heads(place))
            if at == len(pieces) - 1:
                tiles.clear()
                self.saved, self.keeps_result = run.suspend(), run.keeps_result
            yield out
            del out

    def backward(self, tiles: list[Tile], pieces: Sequence[Piece]) -> Iterator[list[Tensor]]:
        run, roles = self.run, self.roles
        tile, self.saved = run.resume(self.saved, tiles.pop()), ()
        grad = self._by_heads(tile.tensor)
        for rows in tile.arrivals():
            with span("P"):
                run.by_target(rows, grad)
        with span("P"):
            grad_target = run.end_targets().flatten(1)
        self.grad_target = grad_target if self.takes_targets else None
        for piece in pieces:
            with span("P"):
                found = [run.by_source(rows, grad) for rows in piece]
                grads = [_joined([pair[at] for pair in found]) for at in range(roles.source + 1)]
                if not self.takes_targets:
                    for rows, place in places(piece, grads[roles.target]):
                        place += grad_target[rows]
            del found
            yield grads
            del grads
        self.grad_weights = run.end()


def _joined(parts: list[Tensor]) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1)


def attend(graph: AttentionGraph, keys: Keys, value: Tensor, dropout: EdgeDropout | None) -> Tensor:
    """`Attend` on `[nodes, heads, channels]` tensors that are all here, in their `sum_dtype`.

    Backward may read the result, so it must not be written to.
    """
    inputs, roles, takes_targets = distinct(value, keys.source, keys.target, shares_rows=True)
    op = Attend(graph, roles, takes_targets, keys.tensors()[2:], keys.slope, dropout)
    out = on_tile(op, [x.flatten(1) for x in inputs], sum_dtype(value.dtype))
    return out.unflatten(1, value.shape[1:])
