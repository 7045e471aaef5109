"""Attention whose keys and values do not fit the budget: a head at a time, in `Rounds`.

A score is a sum over channels, so each round adds its part to a file with a number for each edge.
The softmax then takes one pass, and the weighted sum goes by rounds again.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..distributed import Layout
from ..distributed.routes import length
from ..kernels import memory
from ..kernels.counter import Key
from ..kernels.dense import refuse_second_derivative
from ..kernels.keys import EdgeDropout, Keys
from ..kernels.matrix import sum_dtype
from ..ops.phases import dropped, edge_scores, edge_softmax, weighted_sum
from ..storage import FileArray, scratch
from ..storage.streamed import by_columns, spill, streams
from .inputs import LayerGraph
from .rounds import Columns, Rounds
from .streamed_attention import Part, StreamedGraph

TILES = 7  # Two inputs, their gradients, a part's, and what sorting its edges by source takes.


@dataclass
class AttentionInRounds:
    """One call of attention. Tensors on nodes are this rank's rows, `[nodes, heads * channels]`."""

    graph: StreamedGraph
    layer: LayerGraph
    slope: float
    dropout: float
    key: Key | None
    dtype: torch.dtype
    spills: bool

    def __call__(self, value: Tensor, keys: Keys) -> Tensor:
        layer, self.heads = self.layer, len(keys.att)
        self.budget = self.graph.topology.budget
        self.rounds = Rounds(layer.sources, self.budget, value.device, row_groups=1)
        self.like = torch.empty(0, dtype=sum_dtype(self.dtype), device=value.device)
        self.key = None if self.key is None else Key(*layer.group.share(*self.key)[0])
        edge_bytes = self.graph.edge_bytes(10 * self.like.itemsize)
        self.step = max(1, self.budget.working // edge_bytes)
        self.hub_bytes = max(
            0, self.graph.topology.largest_degree * edge_bytes - self.budget.working
        )
        weights = [x.to(self.like.dtype) for x in (keys.att, keys.weight) if x is not None]
        return _InRounds.apply(self, value, keys.source, keys.target, *weights)

    def prepare(self, reserved: int, what: str | None) -> None:
        nodes, column = max(self.graph.topology.size), TILES * self.like.itemsize
        self.each = self.rounds.columns_that_fit(nodes, column, reserved + self.hub_bytes, what)

    def new(self, rows: Layout, width: int, dtype: torch.dtype, spills: bool) -> Tensor:
        if spills:
            return spill((rows.count, width), dtype, self.like.device, self.budget)
        return memory.empty((rows.count, width), self.like, dtype)

    def scores(self, head: int, keys: Keys) -> FileArray:
        """One head's score of each edge, summed over all rounds and ranks, in a file."""
        found = self._on_edges()
        for columns, own in self._keys(head, keys):
            for part in self._parts(columns):
                self._add(found, part, edge_scores(part.graph, self._of_part(own, part)))
            del own
        for part in self._parts():
            found.write(part.start, self.rounds.summed(self._read(found, part)))
        return found

    def sum_into(self, out: Tensor, head: int, scores: FileArray, value: Tensor) -> None:
        """Writes one head's weighted sum of `value` to its columns of `out`."""
        weights, layer = self._weights(head, scores), self.layer
        for columns in self._columns(head, value):
            tile = self._tile(value, layer.sources, columns)
            sums = memory.empty((layer.targets.total, *tile.shape[1:]), tile)
            for part in self._parts(columns):
                sums[part.rows] = weighted_sum(part.graph, self._read(weights, part), tile)
            self._put(sums, out, layer.targets, columns)
            del tile, sums

    def sum_backward(
        self, grad_value: Tensor, head: int, scores: FileArray, value: Tensor, grad: Tensor
    ) -> FileArray:
        """The backward of `sum_into`. It fills `grad_value`, and returns the scores' gradient."""
        weights, found, layer = self._weights(head, scores), self._on_edges(), self.layer
        for columns in self._columns(head, value):
            tile = self._tile(value, layer.sources, columns).requires_grad_()
            seeds, total = self._tile(grad, layer.targets, columns), torch.zeros_like(tile)
            for part in self._parts(columns):
                own = self._read(weights, part).requires_grad_()
                with torch.enable_grad():
                    sums = weighted_sum(part.graph, own, tile)
                parts = torch.autograd.grad(sums, [own, tile], seeds[part.rows])
                self._add(found, part, parts[0])
                total += parts[1]
                del sums, parts
            self._put(total, grad_value, layer.sources, columns)
            del tile, seeds, total
        for part in self._parts():
            own = self._read(scores, part).requires_grad_()
            with torch.enable_grad():
                alpha = self._softmax(head, part, own)
            seed = self.rounds.summed(self._read(found, part))
            found.write(part.start, torch.autograd.grad(alpha, own, seed)[0])
        return found

    def scores_backward(self, grads: Keys, head: int, keys: Keys, seeds: FileArray) -> None:
        """The backward of `scores`, from their gradient `seeds`. It fills `grads`."""
        rank, layer = self.layer.group.rank, self.layer
        for columns, own in self._keys(head, keys):
            source = torch.zeros_like(own.source)
            target = memory.empty(own.target.shape, own.target)
            totals = self._own(grads, head, columns[rank])
            for part in self._parts(columns):
                first, target[part.rows], *rest = self._of_scores(own, part, seeds)
                for total, found in zip((source, *totals), (first, *rest), strict=True):
                    total += found
                del first
            self._put(source, grads.source, layer.sources, columns)
            self._put(target, grads.target, layer.targets, columns)
            del own, source, target

    def _of_scores(self, keys: Keys, part: Part, seeds: FileArray) -> Sequence[Tensor]:
        """The gradients of the sources' and the targets' keys, of `att`, and of any `weight`."""
        keys = self._of_part(keys, part)
        leaves = keys._replace(features=None).mapped(lambda x: x.detach().requires_grad_())
        with torch.enable_grad():
            scores = edge_scores(part.graph, leaves._replace(features=keys.features))
        wanted = [x for x in (*leaves[:3], leaves.weight) if x is not None]
        return torch.autograd.grad(scores, wanted, self._read(seeds, part))

    def _columns(self, head: int, x: Tensor) -> list[Columns]:
        channels = x.size(1) // self.heads
        return self.rounds.of(range(head * channels, (head + 1) * channels), self.each)

    def _tile(self, x: Tensor, rows: Layout, columns: Columns) -> Tensor:
        return self.rounds.gather(x, rows, columns, self.like, self.like.dtype)[:, None].detach()

    def _put(self, tile: Tensor, out: Tensor, rows: Layout, columns: Columns) -> None:
        def produce(targets: slice, place: Tensor) -> None:
            place.copy_(tile[targets, 0])

        self.rounds.scatter(produce, out, rows, columns, self.like, self.like.dtype)

    def _own(self, keys: Keys, head: int, columns: slice) -> list[Tensor]:
        """Views of `att` and of any `weight`, for these columns of the keys."""
        first = head * keys.att.size(1)
        channels = slice(columns.start - first, columns.stop - first)
        return [x[head : head + 1, channels] for x in (keys.att, keys.weight) if x is not None]

    def _keys(self, head: int, keys: Keys) -> Iterator[tuple[Columns, Keys]]:
        for columns in self._columns(head, keys.source):
            source = self._tile(keys.source, self.layer.sources, columns)
            target = self._tile(keys.target, self.layer.targets, columns)
            own = self._own(keys, head, columns[self.layer.group.rank])
            yield columns, _keys_of(self, [source, target, *own])
            del source, target

    def _of_part(self, keys: Keys, part: Part) -> Keys:
        features = None if part.features is None else part.features.to(self.like.dtype)
        return keys._replace(target=keys.target[part.rows], features=features)

    def _parts(self, columns: Columns | None = None) -> Iterator[Part]:
        """The graph's parts. A rank that has no columns in this round gets none."""
        is_idle = columns is not None and not length(columns[self.layer.group.rank])
        return iter(()) if is_idle else self.graph.parts(self.step)

    def _on_edges(self) -> FileArray:
        return scratch((self.graph.num_edges, 1), self.like.dtype)

    def _read(self, array: FileArray, part: Part) -> Tensor:
        return array.read(part.start, part.start + part.graph.num_edges).to(self.like.device)

    def _add(self, array: FileArray, part: Part, x: Tensor) -> None:
        array.write(part.start, self._read(array, part).add_(x))

    def _softmax(self, head: int, part: Part, scores: Tensor) -> Tensor:
        alpha, count = edge_softmax(part.graph, scores), self.graph.num_edges
        if self.key is None:
            return alpha
        return dropped(alpha, EdgeDropout(self.dropout, self.key, head * count + part.start, count))

    def _weights(self, head: int, scores: FileArray) -> FileArray:
        found = self._on_edges()
        for part in self._parts():
            found.write(part.start, self._softmax(head, part, self._read(scores, part)))
        return found


def _keys_of(run: AttentionInRounds, tensors: Sequence[Tensor]) -> Keys:
    source, target, att, *weight = tensors
    return Keys(source, target, att, run.slope, None, *weight)


class _InRounds(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: AttentionInRounds, value: Tensor, *keys: Tensor) -> Tensor:
        ctx.run, ctx.scores = run, []
        targets, width = run.layer.targets, value.size(1)
        ctx.save_for_backward(value, *keys)
        reserved = 0 if run.spills else max(targets.counts) * width * run.dtype.itemsize
        run.prepare(reserved, f"attention over {width} features")
        with run.rounds.together("attention"):
            value, *given = (by_columns(x.detach()) for x in (value, *keys))
            out = run.new(targets, width, run.dtype, run.spills)
            for head in range(run.heads):
                ctx.scores.append(run.scores(head, _keys_of(run, given)))
                run.sum_into(out, head, ctx.scores[head], value)
        run.budget.hold(out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("Attention")
        run = ctx.run
        sources, targets = run.layer.sources, run.layer.targets
        with run.rounds.together("attention"):
            grad, value, *given = (by_columns(x.detach()) for x in (grad, *ctx.saved_tensors))
            pairs = zip((value, *given), (sources, sources, targets), strict=False)
            grads = [run.new(rows, x.size(1), x.dtype, streams(x)) for x, rows in pairs]
            for x in (grad, *grads):
                run.budget.hold(x)
            grads += map(torch.zeros_like, given[2:])
            run.prepare(0, None)
            for head, scores in enumerate(ctx.scores):
                seeds = run.sum_backward(grads[0], head, scores, value, grad)
                run.scores_backward(_keys_of(run, grads[1:]), head, _keys_of(run, given), seeds)
        return None, *grads
