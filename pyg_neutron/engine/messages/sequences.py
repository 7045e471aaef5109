"""Aggregations that sort or pad each target's messages. Their own code runs on each block."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn import Module
from torch_geometric.nn import aggr

from ... import _compat
from ...ops.blocks import Block
from ...ops.expressions import Expression
from .deferred import Deferred
from .trace import Trace

# These exact classes treat each target alone, once they know the largest degree.
_UNORDERED = (aggr.MedianAggregation, aggr.QuantileAggregation)
_PADDED = (aggr.LSTMAggregation, aggr.GRUAggregation, aggr.SortAggregation)
_STATES = 12  # About so many tensors that a recurrent cell keeps for each step.


def as_sequences(
    trace: Trace, module: Module, message: object, index: Tensor, axis: int
) -> Tensor | None:
    """The aggregated messages, or `None` if the module is of another kind."""
    if type(module) not in (*_UNORDERED, *_PADDED) or not isinstance(message, Deferred):
        return None
    given, is_padded = message.expression, type(module) in _PADDED
    if (given.space, given.axis, message.dim(), axis % 2) != ("edges", 0, 2, 0):
        return None
    if any(_compat.has_hooks(part) or getattr(part, "dropout", 0) for part in module.modules()):
        return None
    options = {}
    if is_padded:
        module.assert_sorted_index(index)  # type: ignore[operator]
        degrees = trace.tile.edges.bounds.diff()
        largest = trace.tile.group.share(int(degrees.max()) if len(degrees) else 0)
        options["max_num_elements"] = max(degree for (degree,) in largest)
    weights = dict(module.named_parameters())

    def reduce(x: Tensor, index: Tensor, count: int, *values: Tensor) -> Tensor:
        """One more target gets an edge, since these modules fail without any."""
        x = torch.cat([x, x.new_zeros(1, x.size(1))])
        index = torch.cat([index, index.new_full((1,), count)])
        state = dict(zip(weights, values, strict=True))
        arguments = {"dim_size": count + 1, **options}
        return functional_call(module, state, (x, index), arguments)[:count]

    def run(block: Block, x: Tensor, *values: Tensor) -> Tensor:
        return reduce(x, block.index.long(), block.count("targets"), *values)

    nothing = torch.empty(0, message.size(1), dtype=message.dtype, device=trace.device)
    sample = reduce(
        nothing.requires_grad_(given.requires_grad), nothing[:, 0].long(), 0, *weights.values()
    )
    shape = torch.Size((trace.counts["targets"], *sample.shape[1:]))
    operands = (given, *(trace.input(x, "whole") for x in weights.values()))
    out = Expression(
        "targets", 0, shape, sample.dtype, sample.requires_grad, "reduction", run, operands
    )
    out.name, out.key = type(module).__name__, None
    out.scratch_bytes = options.get("max_num_elements", 0) * _STATES * given.row_bytes
    return Deferred(trace, out)
