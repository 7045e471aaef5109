"""What a layer with `cached=True` keeps of its first graph."""

from __future__ import annotations

import warnings

from torch import Tensor

from ..graph import Edges, Operator
from ..kernels.digest import digest


class CachedGraph:
    """Stands in PyG's `_cached_edge_index`, so PyG's code can reset it and read it as a pair."""

    def __init__(self, operator: Operator, edges: Edges) -> None:
        self.operator = operator
        self.source: tuple[str, str] | None = _identity(edges)

    def __getitem__(self, position: int) -> Tensor:
        return self.operator.edge_list()[position]

    def warn_if_other(self, name: str, edges: Edges) -> None:
        if self.source is not None and self.source != _identity(edges):
            self.source = None
            warnings.warn(
                f"{name} has cached=True, so it ignores the new graph and keeps using its first. "
                "Pass cached=False: a graph is prepared only once either way",
                stacklevel=2,
            )


def _identity(edges: Edges) -> tuple[str, str]:
    return edges.topology.fingerprint, digest(edges.weight)
