"""Attention under a budget: a chunk of targets at a time, and again in backward.

Nothing with a row for each edge outlives its chunk. The ranks divide the heads or else the
channels, whose partial scores they sum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.utils import add_self_loops

from .. import kernels
from ..distributed import collectives
from ..distributed.agreement import Agreement
from ..graph import Edges
from ..graph.attention import AttentionGraph
from ..graph.files import Side
from ..graph.stamp import stamp
from ..graph.stored import CPU, StoredTopology
from ..graph.topology import CSR
from ..kernels import memory
from ..kernels.counter import Key
from ..kernels.dense import refuse_second_derivative
from ..kernels.keys import EdgeDropout, Keys
from ..ops.attention import attend
from ..ops.base import repeat
from ..ops.phases import edge_scores, widened
from ..storage import FileArray, scratch
from ..storage.external import ENTRY_BYTES
from .weights import WithWeights, hops_with_weights

NODE_COPIES = 7  # Besides its inputs: the sums, their gradient, and those of the inputs twice.


def can_stream(edges: Edges, features: Tensor | None) -> bool:
    learns = features is not None and features.requires_grad and torch.is_grad_enabled()
    return edges.topology.budget is not None and edges.end == 1 and not learns


class Part(NamedTuple):
    """A range of targets with all their edges, read from the graph's files."""

    rows: slice
    start: int  # Its first edge in the whole attention graph.
    graph: AttentionGraph
    features: Tensor | None


class StreamedGraph:
    """The `attention_graph` in files, with its edges' features in the same order."""

    def __init__(self, topology: Any, add_loops: bool, features: Tensor | None, fill: Any) -> None:
        self.topology, (self.num_sources, self.num_targets) = topology, topology.size
        kept = topology.derive(("attention files", add_loops), dict)
        filled = stamp(fill) if isinstance(fill, Tensor) else fill
        state = None if features is None else (stamp(features), filled)
        if state not in kept:
            for other in [other for other in kept if other is not None]:
                del kept[other]
            side, extra = topology.side(1), []
            if features is not None:
                extra = [topology.sorted_values(features, 1)[1]]
            if add_loops:
                side, extra = _with_loops(topology, side, extra, fill)
            # Holding the features keeps their address from being reused.
            kept[state] = (side, extra, features, fill)
        self.side, self.extra = kept[state][:2]
        self.num_edges = len(self.side.col)

    def edge_bytes(self, per_head: int) -> int:
        return 24 + per_head + 4 * sum(array.row_bytes for array in self.extra)

    def parts(self, step: int) -> Iterator[Part]:
        for chunk in self.topology.chunks(self.side, step, *self.extra, cut_rows=False):
            graph = AttentionGraph(CSR(chunk.rowptr, chunk.col), self.num_sources)
            rows = slice(chunk.top, chunk.top + graph.num_targets)
            yield Part(rows, chunk.start, graph, _as_rows(chunk.extra[0]) if self.extra else None)


def _as_rows(features: Tensor) -> Tensor:
    return features.view(len(features), features.shape[1:].numel())


def _with_loops(
    topology: StoredTopology, side: Side, extra: list[FileArray], fill: Any
) -> tuple[Side, list[FileArray]]:
    """As in PyG, each node has one loop in place of those it had. It comes last in its row."""
    out = Side(scratch((1,), torch.int64), scratch((0,), torch.int32))
    filled = [scratch((0, *array.shape[1:]), array.dtype) for array in extra]
    step = topology.step(ENTRY_BYTES + 6 * sum(array.row_bytes for array in extra))
    fill = fill.cpu() if isinstance(fill, Tensor) else fill
    for chunk in topology.chunks(side, step, *extra, device=CPU, cut_rows=False):
        rows, count = kernels.expand(chunk.rowptr, len(chunk.col)), len(chunk.rowptr) - 1
        kept = (chunk.col != rows + chunk.top).nonzero().view(-1)
        rows, col = rows.index_select(0, kept), chunk.col.index_select(0, kept)
        nodes = torch.arange(max(0, min(count, min(topology.size) - chunk.top)), dtype=col.dtype)
        rowptr, col, moved = kernels.compress(
            torch.cat([rows, nodes]), torch.cat([col, nodes + chunk.top]), count, order=bool(extra)
        )
        out.rowptr.append(rowptr[1:] + len(out.col))
        out.col.append(col)
        for array, features in zip(filled, chunk.extra, strict=True):
            ends = rows.long().expand(2, -1)
            array.append(add_self_loops(ends, features[kept], fill, count)[1][moved])
    return out, filled


@dataclass
class StreamedAttention(WithWeights):
    """Attention whose edges stream from files, while its nodes' features stay in memory.

    `graph` is a `StreamedGraph`. Edge features come with its parts, so `keys` has only their
    `weight`.
    """

    def __call__(self, dtype: torch.dtype, hops: int, teleport: float) -> Tensor:
        graph: Any = self.graph
        group, step = self.group, self._step(hops)
        value = self._tile(self.value)
        keys, wide = widened(self._keys(value), value)
        assert wide is not None
        value = wide
        weights = [keys.att, *([] if keys.weight is None else [keys.weight])]
        key = None if self.key is None else Key(*group.share(*self.key)[0])
        first_head = group.rank * value.size(1) if self.by_heads else 0

        def on_part(part: Part, target: Tensor, z: Tensor, source: Tensor, *own: Tensor) -> Tensor:
            features = None if part.features is None else part.features.to(self.wide)
            keys = Keys(source, target, own[0], self.keys.slope, features, *own[1:])
            start = first_head * graph.num_edges + part.start
            dropout = key and EdgeDropout(self.dropout, key, start, graph.num_edges)
            if self.by_heads:
                return attend(part.graph, keys, z, dropout)
            scores = collectives.sum_ranks(edge_scores(part.graph, keys), group)
            scores = collectives.replicate(scores, group)
            return hops_with_weights(part.graph, scores, z, dropout, hops=1, teleport=0.0)[0]

        def hop(_: int, z: Tensor) -> Tensor:
            parts = partial(graph.parts, step)
            return _ByParts.apply(on_part, parts, keys.target, z, keys.source, *weights)

        return self._rows(repeat(hop, value, hops, teleport).to(dtype))

    def _step(self, hops: int) -> int:
        """How many edges a chunk has, on every rank. It refuses a budget that is too small."""
        graph: Any = self.graph
        topology, budget, size = graph.topology, graph.topology.budget, self.group.size
        heads = self.heads // size if self.by_heads else self.heads
        width = heads * (self.channels if self.by_heads else -(-self.channels // size))
        per_head = heads * self.wide.itemsize * (3 if self.by_heads and not self.dropout else 8)
        edge_bytes = graph.edge_bytes(per_head)
        hub = topology.largest_degree
        copies = NODE_COPIES + hops - 1 + 2 * (size > 1)
        with Agreement(self.group, "attention"):
            budget.require(
                copies * max(topology.size) * width * self.wide.itemsize
                + max(0, hub * edge_bytes - budget.working),
                f"attention over {self.heads * self.channels} features",
                "Attention over several hops holds its nodes' features. More ranks divide them",
            )
        return max(1, budget.working // edge_bytes)


class _ByParts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, attend: Callable[..., Tensor], parts: Any, target: Tensor, *whole: Tensor
    ) -> Tensor:
        ctx.attend, ctx.parts = attend, parts
        ctx.first = [[x is y for y in whole].index(True) for x in whole]
        ctx.save_for_backward(target, *whole)
        out = memory.empty((len(target), *whole[0].shape[1:]), whole[0])
        for part in parts():
            out[part.rows] = attend(part, target[part.rows], *whole)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        target, *whole = (x.detach() for x in ctx.saved_tensors)
        leaves = {at: whole[at].requires_grad_() for at in ctx.first}
        grad_target, sums = memory.empty(target.shape, target), dict[int, Tensor]()
        for part in ctx.parts():
            own = target[part.rows].requires_grad_()
            with torch.enable_grad():
                out = ctx.attend(part, own, *(leaves[at] for at in ctx.first))
            grad_target[part.rows], *found = torch.autograd.grad(
                out, [own, *leaves.values()], grad[part.rows]
            )
            for at in leaves:
                sums[at] = sums[at].add_(found.pop(0)) if at in sums else found.pop(0)
        return None, None, grad_target, *(sums.get(at) for at in range(len(whole)))
