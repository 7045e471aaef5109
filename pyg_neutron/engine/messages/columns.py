"""`ColumnTile`: all edges, and this rank's block of the columns or heads of a compiled message."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...distributed.routes import even_ranges, length
from ...ops.blocks import EdgesByTarget
from ...ops.compiler import Columns, Fused
from ...ops.expressions import Expression, inputs_of
from ...tensor import NodeTensor
from ...tensor.node_view import divided_rows
from ..inputs import divides_edges
from ..transport import collect, spread
from .tile import EdgeTile

_ENDS = ("sources", "targets")


def suits_columns(tile: EdgeTile, results: Sequence[Expression]) -> bool:
    """Whether blocks of columns would be better than the edges by target, if there are any.

    They are under a placement, whose T ranks have no edges, and under a budget, where a rank would
    hold all sources. Else they must send fewer bytes than a rank's halo may have.
    """
    size, inputs = tile.group.size, inputs_of(results)
    on_edges = [x for x in inputs if x.reads == "edges"]
    if size == 1 or divides_edges(tile.edge_index, tile.sources, tile.targets):
        return False
    if any(x.space == "edges" for x in results):
        return False
    if any(isinstance(divided_rows(x.tensor), NodeTensor) for x in on_edges):
        return False
    counts = {"sources": tile.sources.total, "targets": tile.targets.total}
    sent = {end: sum(x.row_bytes for x in inputs if x.reads == end) * counts[end] for end in _ENDS}
    returned = sum(x.row_bytes for x in results) * counts["targets"]
    summed = sum(x.shape.numel() * x.dtype.itemsize for x in on_edges if x.requires_grad)
    is_less = (sum(sent.values()) + returned) / size + summed < sent["sources"]
    return is_less or tile.streams or len(_workers(tile)) < size


def _workers(tile: EdgeTile) -> range:
    placement = None if tile.sources.budget else tile.sources.placement
    return placement.propagators if placement else range(tile.group.size)


class ColumnTile(EdgeTile):
    """An `EdgeTile` with all edges, and a block of the columns of each tensor on nodes.

    Each tensor is cut into the same number of `groups`, such as heads. One whose width they do not
    divide is whole on every worker.
    """

    by_targets = False
    groups: int

    @classmethod
    def of(
        cls, tile: EdgeTile, results: Sequence[Expression], fused: Fused
    ) -> tuple[ColumnTile, Columns] | None:
        """The tile and this rank's columns, or `None` if the message mixes its columns."""
        found = cls(
            tile.name, tile.edge_index, tile.flow, (tile.sources, tile.targets), tile.sample
        )
        inputs = inputs_of(results)
        widest = max(x.row_size for x in results)
        workers = _workers(tile)
        for found.groups in (n for n in range(widest, len(workers) - 1, -1) if widest % n == 0):
            blocks = [found._columns(inputs, results, rank) for rank in range(tile.group.size)]
            if all(fused.sliced(columns) for columns in blocks):
                return found, blocks[tile.group.rank]
        return None

    def _unit(self, x: Expression) -> int:
        return x.row_size if x.row_size % self.groups else x.row_size // self.groups

    def _is_shared(self, x: Expression) -> bool:
        return self._unit(x) == x.row_size

    def _columns(
        self, inputs: list[Expression], results: Sequence[Expression], rank: int
    ) -> Columns:
        workers = _workers(self)

        def own(x: Expression) -> range:
            """A result that is not cut comes from the first worker."""
            if rank not in workers:
                return range(0)
            block = even_ranges(x.row_size // self._unit(x), len(workers))[rank - workers.start]
            return range(block.start * self._unit(x), block.stop * self._unit(x))

        def of_input(x: Expression) -> range | None:
            if x.reads not in _ENDS:
                return None
            return range(x.row_size) if self._is_shared(x) and rank in workers else own(x)

        return Columns(tuple(map(of_input, inputs)), tuple(map(own, results)))

    def to_tile(self, own: Tensor, input: Expression) -> Tensor:
        if input.reads not in _ENDS:
            return own
        flat = own.reshape(len(own), input.row_size)
        flat = flat.repeat(1, len(_workers(self))) if self._is_shared(input) else flat
        return spread(
            flat, getattr(self.graph.tiling(None), input.reads), self.group, self._unit(input)
        )

    def to_rows(self, out: Tensor, result: Expression) -> Tensor:
        route = self.graph.tiling(None).targets
        own = collect(out, route, self.group, result.row_size, self._unit(result))
        return own.view(len(own), *result.row_shape)

    def _own_edges(self, x: Tensor) -> Tensor:
        return self._all_edges(x)

    def _count_edges(self) -> list[Tensor]:
        """As in `EdgeTile`. The first worker counts, and sends the result to the holders."""
        edges, tiling, found = self.edges, self.graph.tiling(None), []
        assert isinstance(edges, EdgesByTarget)
        for route, ids in ((tiling.sources, edges.sources), (tiling.targets, edges.targets)):
            width = length(route.columns(1)[route.rank])
            named = torch.zeros(route.tile_rows, width, device=ids.device).index_fill_(
                0, ids.long(), 1
            )
            found.append(collect(named, route, self.group, 1)[:, 0])
        return found
