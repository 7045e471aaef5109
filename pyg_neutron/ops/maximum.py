"""The maximum or minimum over each node's neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import kernels
from ..graph import Edges
from ..kernels.matrix import sum_dtype
from ..kernels.spans import span
from .base import EdgeOp, Piece, Tile, take


class Maximum(EdgeOp):
    """A node without edges gets zeros. The minimum is the negated maximum of the negated input."""

    name = "The maximum over neighbours"

    def __init__(self, edges: Edges, negates: bool) -> None:
        self.topology, self.end, self.negates = edges.topology, edges.end, negates
        self.num_sources = self.topology.size[1 - self.end]
        self.num_targets = self.topology.size[self.end]

    def forward(
        self, tiles: list[Tile], pieces: Sequence[Piece], dtype: torch.dtype
    ) -> Iterator[Tensor]:
        x = tiles.pop().wait()
        with span("P"):
            x = kernels.readable(-x if self.negates else x)
            out = kernels.maximum(self.topology.matrix(self.end), x)
        self.saved = (x, out)
        for piece in pieces:
            yield -take(out, piece) if self.negates else take(out, piece).to(dtype, copy=True)

    def backward(self, tiles: list[Tile], pieces: Sequence[Piece]) -> Iterator[list[Tensor]]:
        x, out = self.saved
        assert x is not None and out is not None
        with span("P"):
            # Equal values share the gradient. PyG's `scatter` also counts the zero it starts from.
            ties = kernels.sum_ties(self.topology.matrix(self.end), out, x).add_(out == 0)
        share = torch.div(tiles.pop().wait().to(sum_dtype(x.dtype)), ties, out=ties)
        by_source = self.topology.matrix(1 - self.end)
        for piece in pieces:
            with span("P"):
                found = [
                    kernels.sum_ties(by_source.rows(rows.start, rows.stop), x[rows], out, share)
                    for rows in piece
                ]
            yield [found.pop() if len(found) == 1 else torch.cat(found)]
