"""Propagates a constant input only when it changes, and keeps the result in memory or in a file.

The order of a layer's tasks follows from the call alone, and a kept result is the one that would be
computed again. So no bit depends on what ran before.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.agreement import Agreement
from ..kernels import copy_rows, memory
from ..kernels.digest import digest
from ..storage import Streamed
from ..storage.arrays import ranges
from ..storage.streamed import stowed, streams
from ..tensor import NodeTensor, facts_of, history_of, rows_of
from .inputs import LayerGraph
from .shards import Shard
from .steps import Aggregate

SMALL = 4 << 20  # Bytes of input below which there is nothing to gain.
COLUMNS = 32  # Of a tile at a time, which bounds the buffers of the exchange.


class _Kept(NamedTuple):
    sources: list[weakref.ref[object]]  # The input and the edges. The result dies with either.
    state: Hashable
    result: list[Tensor]


# Each layer's last input. It is not in the module, so it is neither copied nor saved.
_kept = WeakIdKeyDictionary()


def is_constant(x: Tensor, graph: LayerGraph, may_use_files: bool) -> bool:
    """Whether a layer is training on an `x` whose propagation it may keep."""
    if not (graph.propagator.reuse and torch.is_grad_enabled()) or x.requires_grad:
        return False
    rows, own = rows_of(x)
    if graph.layer is None or rows.group is not graph.group or x.layout != torch.strided:
        return False
    if rows.budget is not None or graph.topology.budget is not None:
        if not may_use_files or graph.topology.budget is None:
            return False
        # A tensor in a file cannot change, since an edit brings it into memory for good.
        in_file = isinstance(own, Streamed) and streams(own) and not own.source.maps
        return all(flag for (flag,) in rows.group.share(in_file))
    is_readable = isinstance(x, NodeTensor) or memory.is_plain(x)
    return x.numel() * x.itemsize >= SMALL and is_readable


def reused(step: Aggregate, x: Tensor) -> Tensor:
    """This rank's rows of the step's result, kept from before if possible. Do not write to them."""
    reduction, graph, (rows, own) = step.reduction, step.reduction.graph, rows_of(x)
    edges, settings = reduction.identity()
    in_file = isinstance(own, Streamed)
    sources = (own.source if isinstance(own, Streamed) else x, edges)
    last = _kept.pop(graph.layer, None)
    is_same = last is not None and all(
        known() is source for known, source in zip(last.sources, sources, strict=True)
    )
    state = None
    if is_same or last is None or in_file:  # An input that is new at every step is not hashed.
        # All values count, because torch does not see edits through `.data` or NumPy.
        values = None if in_file else digest(own)
        options = (settings, step.hops, step.teleport, graph.propagator)
        state = (values, history_of(x), rows, graph.targets, options)
    result = list(last.result) if is_same and last.state == state else []
    if last is not None:
        last.result.clear()
    with Agreement(rows.group, graph.name) as agreement:
        agreement.require(facts_of(x, "'x'"))
        agreement.compare(bool(result))
    if not (result and agreement.alike):
        result.clear()
        result.append(_propagated(step, own))
    out, kept = result[0], result if state else []
    references = [weakref.ref(source, lambda _: kept.clear()) for source in sources]
    _kept[graph.layer] = _Kept(references, state, kept)
    return out


def _propagated(step: Aggregate, x: Tensor) -> Tensor:
    reduction, graph = step.reduction, step.reduction.graph
    if isinstance(x, Streamed):
        reduction.spills = True
        return stowed(reduction.run(step, x), x.source.budget)
    if graph.group.size == 1:
        return reduction.run(step, x)
    out = memory.empty((graph.targets.count, x.size(1)), x, reduction.result_dtype(x))
    topology = graph.topology
    blocks = len(topology.cut.members) if isinstance(topology, Shard) else graph.group.size
    for left, right in ranges(x.size(1), COLUMNS * blocks):
        copy_rows(reduction.run(step, x[:, left:right]), out[:, left:right])
    return out
