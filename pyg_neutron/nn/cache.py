"""What a layer with `cached=True` keeps of its first graph."""

from __future__ import annotations

import warnings

from torch import Tensor

from .. import _compat
from ..graph import Edges, Operator
from ..kernels import readings


class CachedGraph:
    """Stands in PyG's `_cached_edge_index`, so PyG's code can reset it and read it as a pair."""

    placed = False  # Whether it is of a graph under a `Placement`.

    def __init__(self, operator: Operator, edges: Edges, placed: bool) -> None:
        self.operator, self.placed = operator, placed
        self.source: tuple[str, str] | None = _identity(edges)

    def __getitem__(self, position: int) -> Tensor:
        if self.placed:
            raise ValueError(
                "A layer with cached=True keeps a graph that only the P ranks hold, so PyG's code "
                "cannot run on it. Pass cached=False: a graph is prepared only once either way"
            )
        with _compat.without_tracing():  # A trace would record the buffers, but not the kernels.
            return self.operator.edge_list()[position]

    def is_replaced_by(self, edges: Edges) -> bool:
        """Whether `edges` are the ones that this has only on the P ranks."""
        unweighted = edges.weight is None and self.operator.values is None
        same = edges.topology.fingerprint == self.operator.topology.fingerprint
        return self.placed and unweighted and same

    def warn_if_other(self, name: str, edges: Edges) -> None:
        if self.source is not None and self.source != _identity(edges):
            self.source = None
            warnings.warn(
                f"{name} has cached=True, so it ignores the new graph and keeps using its first. "
                "Pass cached=False: a graph is prepared only once either way",
                stacklevel=2,
            )


def _identity(edges: Edges) -> tuple[str, str]:
    (of_weight,) = readings.fingerprints([edges.weight])
    return edges.topology.fingerprint, of_weight
