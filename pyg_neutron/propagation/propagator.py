"""`ChunkedPropagator`, and `propagate` for people who write their own layer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributed import Layout, NodeTensor
from ..distributed.agreement import Agreement
from ..graph import Operator
from ..graph.normalization import mean_operator, sum_operator
from .hop import hop
from .inputs import ALONE, Inputs
from .pipeline import Pipeline

# Below this many bytes of features for each rank, an exchange is too short to be worth hiding.
SMALL = 1 << 20
CHUNKS = 2
OPERATORS = {"sum": sum_operator, "add": sum_operator, "mean": mean_operator}


@dataclass(frozen=True)
class ChunkedPropagator:
    """Runs P tasks: rows to columns, a sparse product, and columns back to rows.

    One chunk's exchange is in flight while another is computed, forward and backward. The
    settings change the speed and the rounding only. Each `TP*` layer has one, as `propagator`.

    Args:
        num_chunks: In how many pieces a result travels to each rank. With 1, there is a single
            exchange before the product and one after it. By default, small inputs take 1 and
            others 2.
        overlap: With `False`, each exchange ends before the next chunk begins.
    """

    num_chunks: int | None = None
    overlap: bool = True

    def __post_init__(self) -> None:
        chunks = self.num_chunks
        if chunks is not None and (not isinstance(chunks, int) or chunks < 1):
            raise ValueError(f"'num_chunks' must be a positive integer or None (got {chunks!r})")

    def __call__(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, *, reduce: str = "sum"
    ) -> Tensor:
        """`propagate`, with these settings."""
        if reduce not in OPERATORS:
            raise ValueError(f"'reduce' must be one of {', '.join(OPERATORS)} (got {reduce!r})")
        edges = Inputs("propagate", x).edges(edge_index, edge_weight)
        return self._multiply(OPERATORS[reduce](edges, x.dtype), x)

    def _multiply(
        self, operator: Operator, x: Tensor, hops: int = 1, teleport: float = 0.0
    ) -> Tensor:
        """`z = (1 - teleport) * operator @ z + teleport * x`, `hops` times from `z = x`.

        Whatever `hops` is, the layout changes twice.
        """
        if hops == 0:
            return x
        dtype = torch.promote_types(x.dtype, operator.dtype or x.dtype)
        sources, local = rows_of(x)
        group, width = sources.group, math.prod(x.shape[1:])
        with Agreement(group, "propagate") as agreement:
            if x.size(0) != operator.shape[1] or x.device != operator.topology.device:
                raise ValueError(
                    f"The graph has {operator.shape[1]} nodes on {operator.topology.device}, but "
                    f"'x' has {x.size(0)} on {x.device}"
                )
            if isinstance(x, NodeTensor):
                agreement.require({**x._facts("'x'"), "the settings": (self, hops, teleport)})
        square = operator.shape[0] == operator.shape[1]
        targets = sources if square else Layout.even(group, operator.shape[0])
        small = x.numel() * x.itemsize < SMALL * group.size
        chunks = self.num_chunks or (1 if small else CHUNKS)
        if teleport:
            factor = local.new_full((targets.total,), 1 - teleport, dtype=torch.float64)
            operator = operator.scaled(factor)
        columns = Layout.even(group, width)
        pipeline = Pipeline(operator, sources, targets, columns, chunks, self.overlap)

        z = local = local.reshape(sources.count, width)
        if teleport and hops > 1:
            z, first = hop(pipeline, z, None, True, False, dtype, keep=True)
            restart = teleport * first
            z = z + restart
            for step in range(1, hops):
                z = hop(pipeline, z, restart, False, step == hops - 1, dtype)[0]
        else:
            for step in range(hops):
                z = hop(pipeline, z, None, step == 0, step == hops - 1, dtype)[0]
            z = z.add_(local, alpha=teleport) if teleport else z
        z = z if x.dim() == 2 else z.view(targets.count, *x.shape[1:])
        return NodeTensor(z, targets, x._history) if isinstance(x, NodeTensor) else z


def rows_of(x: Tensor) -> tuple[Layout, Tensor]:
    """The layout of `x` and the rows stored here. A plain tensor is one rank on its own."""
    return (x._rows, x._local) if isinstance(x, NodeTensor) else (Layout(ALONE, (len(x),)), x)


def propagate(
    x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, *, reduce: str = "sum"
) -> Tensor:
    """Reduces `edge_weight * x[source]` over the edges into each node.

    Differentiable in `x` and `edge_weight`. No tensor with a row for each edge is built.

    Args:
        x: Features of shape `[N, ...]`. A `NodeTensor` is propagated across its ranks.
        edge_index: The graph, in any form that PyG takes. A sparse matrix brings its own weights.
        edge_weight: A number for each edge.
        reduce: `"sum"` or `"mean"`. A node without edges gets zeros.
    """
    return ChunkedPropagator()(x, edge_index, edge_weight, reduce=reduce)
