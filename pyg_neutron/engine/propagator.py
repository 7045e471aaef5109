"""`ChunkedPropagator`, and `propagate` for people who write their own layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributed import Layout
from ..distributed.agreement import Agreement
from ..distributed.collectives import to_columns, to_rows
from ..graph import Edges, Operator
from ..graph.normalization import mean_operator, sum_operator
from ..kernels.eager import eager
from ..tensor import NodeTensor, layout_like, rows_of
from .columns import ByColumns
from .hop import hop
from .inputs import Inputs
from .maximum import Maximum
from .pipeline import Pipeline
from .placed import require_edges

# Below this many bytes of features for each rank, an exchange is too short to be worth hiding.
SMALL = 1 << 20
CHUNKS = 2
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
        edges = Inputs("propagate", x).edges(edge_index, edge_weight)
        given = edges.weight if reduce in ("max", "min") else None
        if given is not None and (edges.form == "edge_index" or not bool((given == 1).all())):
            raise ValueError(f"reduce={reduce!r} takes no edge weights")
        return self._reduce(edges, x, reduce)

    def _on_backend(self, operator: Operator) -> Operator:
        return operator.using(cusparse=self.backend == "cusparse")

    def _reduce(self, edges: Edges, x: Tensor, reduce: Any, like: Tensor | None = None) -> Tensor:
        """The result's rows are divided as those of `like`, if it is a `NodeTensor`."""
        if reduce not in ("max", "min"):
            build = mean_operator if reduce == "mean" else sum_operator
            return self._multiply([build(edges, x.dtype)], x, like=like)
        sides = _Sides(Operator(edges.topology, edges.end), x, like, reduce)
        z = to_columns(sides.local, sides.sources, sides.columns)
        z = Maximum.apply(z, edges) if reduce == "max" else -Maximum.apply(-z, edges)
        return sides.result(to_rows(z.to(x.dtype, copy=True), sides.targets, sides.columns))

    def _multiply(
        self,
        hops: Sequence[Operator],
        x: Tensor,
        teleport: float = 0.0,
        like: Tensor | None = None,
        spills: bool = False,
    ) -> Tensor:
        """`z = (1 - teleport) * operator @ z + teleport * x` for each operator, from `z = x`.

        However many there are, the layout changes twice. Under a budget, `spills` sends the result
        to a scratch file.
        """
        if not hops:
            return x
        dtype = torch.promote_types(x.dtype, hops[0].dtype or x.dtype)
        sides = _Sides(hops[0], x, like, (self, len(hops), teleport))
        small = x.numel() * x.itemsize < SMALL * sides.sources.group.size
        budget = hops[0].topology.budget
        settings = (1 if budget else self.num_chunks or (1 if small else CHUNKS), self.overlap)
        if sides.sources.placement:  # The ring is for ranks that each have rows and columns.
            settings = (1, False)
        ready = {id(operator): self._on_backend(operator) for operator in hops}
        if teleport:
            ready = {key: operator.times(1 - teleport) for key, operator in ready.items()}
        hops = [ready[id(operator)] for operator in hops]

        def run(hops: Sequence[Operator], x: Tensor, sources: Layout, targets: Layout) -> Tensor:
            columns = sources.columns(x.size(1))
            z, restart, last = x, None, len(hops) - 1
            for step, operator in enumerate(hops):
                pipeline = Pipeline(
                    operator, sources, targets, columns, *settings, self.exchange_dtype
                )
                restarts = bool(teleport) and step == 0 < last
                z, kept = hop(pipeline, z, restart, step == 0, step == last, dtype, restarts)
                if restarts:
                    z = z.add_(restart := teleport * kept)
            return z.add_(x, alpha=teleport) if teleport and last == 0 else z

        varies = teleport and any(operator is not hops[0] for operator in hops)
        if budget is None or varies or any(operator.requires_grad for operator in hops):
            return sides.result(run(hops, sides.local, sides.sources, sides.targets))
        by_columns = ByColumns(run, hops, sides.sources, sides.targets, budget, bool(teleport))
        return sides.result(by_columns(sides.local, dtype, spills))


class _Sides:
    """The layouts on both sides of a P task, on which the ranks have agreed."""

    def __init__(self, operator: Operator, x: Tensor, like: Tensor | None, settings: Any) -> None:
        self.sources, local = rows_of(x)
        group, width = self.sources.group, math.prod(x.shape[1:])
        with Agreement(group, "propagate", defer=True) as agreement:
            self.columns = self.sources.columns(width)
            require_edges(operator, x, self.columns.count > 0)
            if isinstance(x, NodeTensor):
                agreement.require({**x._facts("'x'"), "the settings": settings})
        self.x, self.local = x, local if x.dim() == 2 else local.reshape(self.sources.count, width)
        self.targets = layout_like(group, operator.shape[0], like, x)

    def result(self, z: Tensor) -> Tensor:
        x = self.x
        z = z if x.dim() == 2 else z.view(self.targets.count, *x.shape[1:])
        return NodeTensor(z, self.targets, x._history) if isinstance(x, NodeTensor) else z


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
