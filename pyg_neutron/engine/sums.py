"""`Sum`: a weighted sum over each node's neighbours, under every strategy and budget."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .. import kernels
from ..distributed import Layout
from ..distributed.agreement import Agreement
from ..distributed.backward import same_backward
from ..graph import Operator
from ..graph.levels import Level
from ..graph.normalization import gcn_operator, mean_operator, sum_operator
from ..kernels.dense import linear_map
from ..ops.base import Differentiated, EdgeOp, Tile, all_rows, repeat
from ..ops.spmm import Spmm, spmm
from ..storage import Streamed
from ..tensor.rules.random import dropout_from, shared_key
from .blocks import sample_of
from .chain import Chain
from .inputs import LayerGraph
from .placed import Blank
from .reduction import PipelinePlace, Reduction
from .schedule import Tiling
from .shards import Shard
from .stages import Propagate
from .steps import Aggregate
from .streamed_sums import StreamedSum
from .transport import Port, collect, spread, wire_dtype


def summed(graph: LayerGraph) -> Operator:
    return sum_operator(graph.edges, graph.x.sample.dtype)


def averaged(graph: LayerGraph) -> Operator:
    return mean_operator(graph.edges, graph.x.sample.dtype)


def normalized(graph: LayerGraph, improved: bool = False, add_self_loops: bool = True) -> Operator:
    """GCN's normalisation. Only the ranks that have an edge see what is wrong with its weight."""
    edges = graph.edges
    if edges.weight is None:
        return gcn_operator(edges, graph.x.sample.dtype, improved, add_self_loops)
    with Agreement(graph.group, graph.name, defer=True):
        return gcn_operator(edges, graph.x.sample.dtype, improved, add_self_loops)


@dataclass(eq=False)
class Sum(Reduction):
    """A sparse product (SpMM) with a matrix that is derived from the graph.

    Args:
        build: Makes the matrix from the graph, as `summed`, `averaged` and `normalized` do.
        edge_dropout: As in PyG's `APPNP`, each hop drops edges from what the hop before it left.
        relations: If given, the input has this many rows for each node along a middle axis, and
            the matrix a column for each.
        may_drop_edges: Whether an approximate pipeline may leave out edges from later chunks.
    """

    build: Callable[[LayerGraph], Operator] = summed
    edge_dropout: float = 0.0
    relations: int | None = None
    may_drop_edges: bool = False

    is_linear = True

    def bind(self, step: Aggregate) -> None:
        graph = self.graph
        self.operator = self.build(graph).using(cusparse=graph.propagator.backend == "cusparse")
        with Agreement(graph.group, graph.name, defer=True):
            self._check()
        self.dtype = self.operator.dtype
        self.learns_edges = self.operator.requires_grad
        self.can_be_kept = not (self.learns_edges or self.edge_dropout)
        self.keys = [shared_key(graph.group) for _ in range(step.hops if self.edge_dropout else 0)]

    def takes_files(self, step: Aggregate, x: Tensor) -> bool:
        return self.can_be_kept

    def _check(self) -> None:
        """Checks that the matrix suits this call.

        It may not, because a layer with `cached=True` brings the matrix of an earlier call.
        """
        graph, topology, x = self.graph, self.operator.topology, self.graph.x.sample
        if self.relations is not None:
            return
        cuts = [
            given.cut if isinstance(given, Shard) else None for given in (topology, graph.topology)
        ]
        lacks_edges = isinstance(topology, Blank) and graph.group.rank in graph.workers
        if cuts[0] != cuts[1] or lacks_edges:
            raise ValueError(
                "A layer with cached=True keeps a graph that was placed on other ranks. Use the "
                "placed data, or cached=False: a graph is prepared only once either way"
            )
        nodes = graph.sources.total if isinstance(topology, Shard) else self.operator.shape[1]
        if nodes != graph.sources.total or topology.device != x.device:
            raise ValueError(
                f"The graph has {nodes} nodes on {topology.device}, but 'x' has "
                f"{graph.sources.total} on {x.device}"
            )
        graph.topology = topology

    @property
    def adds_loops(self) -> bool:
        return self.operator.diagonal is not None

    def on_level(self, level: Level, graph: LayerGraph) -> Sum:
        out, key = copy.copy(self), ("level", level.source_level, level.level)
        out.graph = graph
        out.operator = self.operator.restricted(key, lambda: level.operator(self.operator))
        return out

    def identity(self) -> tuple[object, Hashable]:
        return self.operator.identity, None

    def _operators(self, operator: Operator, hops: int) -> Iterator[Operator]:
        """The matrix of each hop. They differ only under `edge_dropout`."""
        if not self.edge_dropout:
            yield from [operator] * hops
            return
        if (p := self.edge_dropout) > 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
        operator = operator.explicit()
        edges, loops = operator.topology.dropout_positions()
        for key in self.keys:
            values, diagonal = operator.values, operator.diagonal
            assert values is not None
            diagonal = None if diagonal is None else dropout_from(diagonal, p, key, loops)
            values = dropout_from(values, p, key, edges)
            operator = operator.changed(values=values, diagonal=diagonal)
            yield operator

    def _with_autograd(self, step: Aggregate, operator: Operator, tile: Tensor) -> Tensor:
        """All hops on one tile, for edge weights that need a gradient or differ by hop."""
        operators, dtype = list(self._operators(operator, step.hops)), self.result_dtype(tile)
        return repeat(lambda k, z: spmm(operators[k], z, dtype), tile, step.hops, step.teleport)

    def run(self, step: Aggregate, *inputs: Tensor) -> Tensor:
        (x,), graph = inputs, self.graph
        if not isinstance(graph.topology, Shard):
            return self._multiply(step, self.operator, x)
        # A shard's sources are other ranks' targets, so rows travel between two hops.
        operators = list(self._operators(self.operator, step.hops))
        one, once = replace(self, edge_dropout=0.0), replace(step, hops=1, teleport=0.0)
        one.dtype = self.dtype
        return repeat(
            lambda k, z: one._multiply(once, operators[k], z), x, step.hops, step.teleport
        )

    def _multiply(self, step: Aggregate, operator: Operator, x: Tensor) -> Tensor:
        graph, dtype = self.graph, self.result_dtype(x)
        wire = graph.propagator.exchange_dtype if graph.group.size > 1 else None
        if operator.requires_grad or self.edge_dropout:
            group, sources, targets, _ = graph.tiling(None)
            tile = spread(x.to(wire_dtype(x.dtype, wire)), sources, group).to(x.dtype)
            out = self._with_autograd(step, operator, tile).to(wire_dtype(dtype, wire))
            return collect(out, targets, group, x.size(1)).to(dtype)
        topology = operator.topology
        op = Spmm(operator, dtype, step.hops, step.teleport, source_rows=self.relations)
        op.cuts_forward = op.cuts_backward = not topology.is_shared
        if isinstance(topology, Shard) and x.requires_grad and torch.is_grad_enabled():
            op.reverse = topology.reverse(operator)
        product = DistributedSpmm(op, graph.tiling(x), graph.sources, graph.targets, wire)
        return product(x, dtype, self.spills)

    def stage(self, step: Aggregate, samples: Sequence[Tensor], place: PipelinePlace) -> Propagate:
        operator, (x,) = self.operator, samples
        is_causal = place.schedule.is_approximate and self.may_drop_edges and self.can_be_kept
        if is_causal and place.before.works:
            topology, kept = place.schedule.thinned(operator.topology, operator.end)
            values = None if operator.values is None else operator.values[kept]
            operator = operator.changed(topology=topology, values=values)
        op: EdgeOp
        if self.can_be_kept:
            op = Spmm(
                operator, self.result_dtype(x), step.hops, step.teleport, source_rows=self.relations
            )
            # Little comes before several hops in backward, and so there is little to overlap.
            overlaps = place.schedule.rows.placement.pipeline  # type: ignore[union-attr]
            op.cuts_forward = overlaps and (step.hops == 1 or not place.recomputes)
            op.cuts_backward = overlaps and step.hops == 1
        else:
            names = [name for name in ("values", "diagonal") if getattr(operator, name) is not None]

            def run(tile: Tensor, *weights: Tensor) -> Tensor:
                given = replace(operator, **dict(zip(names, weights, strict=True)))  # type: ignore[arg-type]
                return self._with_autograd(step, given, tile)

            op = Differentiated(run, [getattr(operator, name) for name in names], False)
        return self._stage(op, step, {step.inputs[0]: x}, place, is_causal=is_causal)


@dataclass(frozen=True)
class DistributedSpmm:
    """A constant `Spmm` across ranks. It is linear, so it has derivatives of any order."""

    op: Spmm
    tiling: Tiling
    sources: Layout
    targets: Layout
    wire: torch.dtype | None  # A narrower type for float32 to travel in.
    checks: bool = True  # Whether to refuse a budget that is too small. Backward does not.

    def t(self) -> DistributedSpmm:
        tiling = self.tiling if self.op.reverse else self.tiling.t()
        return DistributedSpmm(
            self.op.t(), tiling, self.targets, self.sources, self.wire, checks=False
        )

    def __call__(self, x: Tensor, dtype: torch.dtype, spills: bool) -> Tensor:
        """Multiplies this rank's rows. With `spills`, the result goes to a scratch file.

        The gradient of `x` goes to a file if `x` is in one.
        """
        budget, check = self.op.operator.topology.budget, same_backward(self.tiling.group)
        given, is_spilled = x.dtype, isinstance(x, Streamed)

        def forward(x: Tensor) -> Tensor:
            if budget is None:
                return self._run(x, dtype)
            run = StreamedSum(self.op, self.sources, self.targets, budget, self.wire, self.checks)
            return run(x, dtype, spills)

        def backward(grad: Tensor) -> Tensor:
            check()
            if budget is not None:
                budget.hold(grad)
            if given.itemsize == 2 and kernels.backend(grad) is kernels.cuda:
                grad = grad.to(given)  # Half the bytes for each edge. PyG rounds each message too.
            return self.t()(grad, given, is_spilled)

        return linear_map(x, forward, backward)

    def _run(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        op, (group, sources, targets, overlap) = self.op, self.tiling
        if group.size == 1:
            (out,) = op.forward([Tile(x)], all_rows(op.num_targets), dtype)
            return out.to(dtype)
        like = sample_of(x).detach().to(wire_dtype(x.dtype, self.wire))
        result = like.new_empty(0, *op.row_shape(x.size(-1)), dtype=wire_dtype(dtype, self.wire))
        stage = Propagate(op, [("x", Port(sources, like))], ("x", Port(targets, result)))
        return Chain("propagate", [stage], group, overlap).forward({"x": x})["x"].to(dtype)
