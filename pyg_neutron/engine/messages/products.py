"""Finds messages that are only `weight * x_j`, whose sum or mean is a sparse product (SpMM)."""

from __future__ import annotations

import math

from torch import Tensor

from ... import kernels
from ...distributed import ALONE, notes
from ...graph.forms import is_matrix
from ...ops.expressions import Expression
from ...tensor import NodeTensor, group_of
from ...tensor.node_view import divided_axis, on_axis, rows_first
from ..executor import Executor
from ..inputs import LayerGraph
from ..propagator import ChunkedPropagator, reduction_for
from ..steps import Aggregate
from .deferred import Deferred
from .trace import Trace

# Layers such as `TAGConv` normalise again at every call, so nothing could be reused.
SETTINGS = ChunkedPropagator(reuse=False)


def _before_reshapes(x: Expression) -> Expression:
    while x.kind == "reshape":
        (x,) = x.operands
    return x


def _factors(message: Expression) -> tuple[Expression, Expression | None] | None:
    """The sources' features and the weights, if the message is nothing else."""
    top = _before_reshapes(message)
    parts = [_before_reshapes(x) for x in top.operands] if top.kind == "mul" else [top]
    features = [x for x in parts if x.reads == "sources" and x.dtype in kernels.FLOATS]
    weights = [x for x in parts if x.reads == "edges" and math.prod(x.row_shape) == 1]
    if len(features) != 1 or len(weights) != (top.kind == "mul") or len(parts) != 1 + len(weights):
        return None
    if weights and weights[0].dtype not in kernels.FLOATS:
        return None
    return features[0], weights[0] if weights else None


def as_product(trace: Trace, message: object, axis: int, reduce: str) -> Tensor | None:
    """The aggregated messages, or `None` if they are no such product."""
    if not isinstance(message, Deferred) or message.expression.space != "edges":
        return None
    expression, tile = message.expression, trace.tile
    if not -message.dim() <= axis < message.dim() or axis % message.dim() != expression.axis:
        return None
    if (found := _factors(expression)) is None:
        return None
    (features, weights), x = found, found[0].tensor
    assert x is not None
    if divided_axis(x) != (None if tile.group is ALONE else features.axis):
        return None
    weight = None if weights is None else rows_first(weights.tensor, weights.axis)  # type: ignore[arg-type]
    if weight is not None:
        if is_matrix(tile.edge_index) or group_of(weight) not in (ALONE, tile.group):
            return None
        weight = weight if weight.dim() == 1 else weight.flatten()
        tile.require_equal([] if isinstance(weight, NodeTensor) else [weight])
    trace.computes([expression], stores=False)
    size = (trace.counts["sources"], trace.counts["targets"])
    size = size if tile.flow == "source_to_target" else size[::-1]
    graph = LayerGraph(tile.name, SETTINGS, tile.edge_index, weight, tile.flow, size)
    graph.ignores_values = True
    x = rows_first(x, features.axis)
    executor = Executor({"x": x.reshape(len(x), x.shape[1:].numel())})
    executor.add([Aggregate(reduction_for(reduce, graph))])
    out = executor.result().to(expression.dtype)
    notes.note(notes.FUSED, "its message is a weight times the source")
    return on_axis(out.reshape(len(out), *expression.row_shape), expression.axis).contiguous()
