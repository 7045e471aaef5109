"""`ChunkedPropagator`, and `propagate` for people who write their own layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..graph.forms import is_matrix
from ..kernels.eager import eager
from ..tensor.rules.gathering import without_view
from .executor import Executor
from .inputs import LayerGraph
from .reduction import Extreme, Reduction
from .steps import Aggregate
from .sums import Sum, averaged, summed

REDUCTIONS = ("sum", "add", "mean", "max", "min")
BACKENDS = ("auto", "cusparse")


@dataclass(frozen=True)
class ChunkedPropagator:
    """Runs P tasks: rows to columns, a sparse product, and columns back to rows.

    One chunk's exchange is in flight while another is computed, forward and backward. The
    settings change the speed and the rounding only. Each `TP*` layer has one, as `propagator`.
    Under a `task` or `hybrid` plan, the plan's settings count instead, apart from `backend`.

    Args:
        num_chunks: In how many pieces a result travels to each rank. With 1, there is a single
            exchange before the product and one after it. By default, small inputs take 1 and
            others 2.
        overlap: With `False`, each exchange ends before the next chunk begins.
        reuse: With `False`, a first layer does not keep the propagation of its constant input,
            which is as large as that input.
        exchange_dtype: `torch.bfloat16` halves the bytes that float32 sums and means exchange, and
            rounds them to 3 digits.
        backend: What runs sums, means and their gradients on a GPU. `"auto"` takes this package's
            Triton kernels, or cuSPARSE where there is no Triton. `"cusparse"` always takes
            cuSPARSE. A CPU ignores it.
    """

    num_chunks: int | None = None
    overlap: bool = True
    reuse: bool = True
    exchange_dtype: torch.dtype | None = None
    backend: str = "auto"

    def __post_init__(self) -> None:
        chunks = self.num_chunks
        if chunks is not None and (not isinstance(chunks, int) or chunks < 1):
            raise ValueError(f"'num_chunks' must be a positive integer or None (got {chunks!r})")
        if self.exchange_dtype not in (None, torch.bfloat16):
            raise ValueError(
                f"'exchange_dtype' must be None or torch.bfloat16 (got {self.exchange_dtype!r})"
            )
        if self.backend not in BACKENDS:
            raise ValueError(
                f"'backend' must be one of {', '.join(BACKENDS)} (got {self.backend!r})"
            )

    @eager
    def __call__(
        self, x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, *, reduce: str = "sum"
    ) -> Tensor:
        """`propagate`, with these settings."""
        if reduce not in REDUCTIONS:
            raise ValueError(f"'reduce' must be one of {', '.join(REDUCTIONS)} (got {reduce!r})")
        if reduce in ("max", "min") and _has_weights(edge_index, edge_weight):
            raise ValueError(f"reduce={reduce!r} takes no edge weights")
        x = without_view(x, "propagate")
        graph = LayerGraph("propagate", self, edge_index, edge_weight)
        executor = Executor({"x": x if x.dim() == 2 else x.reshape(len(x), x.shape[1:].numel())})
        executor.add([Aggregate(reduction_for(reduce, graph))])
        out = executor.result()
        return out if x.dim() == 2 else out.view(len(out), *x.shape[1:])


def reduction_for(reduce: str | None, graph: LayerGraph) -> Reduction:
    """The reduction that PyG calls `reduce`."""
    if reduce in ("max", "min"):
        return Extreme(graph, is_minimum=reduce == "min")
    return Sum(graph, averaged if reduce == "mean" else summed)


def _has_weights(graph: Any, edge_weight: Tensor | None) -> bool:
    if not is_matrix(graph):
        return edge_weight is not None
    values = graph.to_sparse_coo().coalesce().values() if torch.is_tensor(graph) else graph.csr()[2]
    return values is not None and not bool((values == 1).all())


def propagate(
    x: Tensor, edge_index: Any, edge_weight: Tensor | None = None, *, reduce: str = "sum"
) -> Tensor:
    """Reduces `edge_weight * x[source]` over the edges into each node.

    Differentiable in `x` and `edge_weight`. No tensor with a row for each edge is built.

    Args:
        x: Features of shape `[N, ...]`. A `NodeTensor` is propagated across its ranks.
        edge_index: The graph, in any form that PyG takes. A sparse matrix brings its own weights.
        edge_weight: A number for each edge.
        reduce: `"sum"`, `"mean"` or, without weights, `"max"` or `"min"`. A node without edges
            gets zeros.
    """
    return ChunkedPropagator()(x, edge_index, edge_weight, reduce=reduce)
