"""On a receptive field, lets each step compute only the rows that later steps read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..distributed import Layout
from ..graph import Graph, Topology
from ..graph.levels import Level, nodes_of
from ..storage import Budget, FileArray
from ..storage.selection import placed, taken
from ..storage.streamed import blocks_of, in_memory, stowed, streams
from ..tensor import NodeTensor, history_of, layout_of, local_of
from ..tensor.rules.streaming import is_large, row_bytes
from .steps import Aggregate, RowMap, Select, Step

DENSE = 16 << 20  # Bytes. Up to here, a result is written out for all rows.


def field_of(graph: object) -> Topology | None:
    """The graph's topology, if it is a receptive field that knows its levels."""
    outside = graph._topology.outside if isinstance(graph, Graph) else None
    return graph._topology if outside is not None and outside.distance is not None else None  # type: ignore[attr-defined]


class Pruning:
    """Prunes one call of a `DecoupledSequential`. `graph/levels.py` explains the levels.

    `level` is that of the rows which `"x"` has so far. It falls from `widest` to `last`.
    """

    def __init__(self, field: Topology, rows: Layout, last: int) -> None:
        """`last` is the level of the chain's result."""
        assert field.outside is not None
        self.field, self.rows, self.last = field, rows, last
        self.level = self.widest = field.outside.hops

    @classmethod
    def of(cls, x: object, graph: Any, last: int) -> Pruning | None:
        if (field := field_of(graph)) is None or type(graph) is not Graph:
            return None
        if not isinstance(x, NodeTensor) or x.dim() != 2 or not x.is_floating_point():
            return None
        rows = layout_of(x)
        is_usual = rows.budget is not None or (rows.placement is None and rows.row_groups == 1)
        if rows.ids is None or rows.positions is not None or not is_usual:
            return None
        return cls(field, rows, last) if graph.prepared((rows.total,) * 2) is field else None

    def shrinks(self, level: int) -> bool:
        """Whether that level has at most half the rows of `"x"`."""
        return 2 * self.layout(level).total <= self.layout(self.level).total

    def layout(self, level: int) -> Layout:
        """The layout of a level's nodes, each of which stays on its rank."""
        rows = self.rows

        def compute() -> tuple[tuple[int, ...], Tensor]:
            mask = nodes_of(self.field, level)
            assert rows.ids is not None
            ids = rows.ids[mask.to(rows.ids.device)]
            return tuple(int(part.sum()) for part in mask.split(rows.counts)), self._held(ids)

        if level == self.widest:
            return rows
        counts, ids = self.field.derive(("rows", level, rows.counts), compute)
        return replace(rows, counts=counts, ids=ids)

    def _held(self, x: Tensor) -> Tensor:
        if self.rows.budget is not None:
            self.rows.budget.hold(x)
        return x

    def _index(self, source_level: int, level: int) -> Tensor:
        """This rank's rows of one level, among those of a wider one."""
        own = self.rows.own

        def compute() -> Tensor:
            mask = nodes_of(self.field, level)[own][nodes_of(self.field, source_level)[own]]
            return mask.nonzero().view(-1).to(self.field.device)

        return self.field.derive(("index", source_level, level, own.start, own.stop), compute)

    def rewritten(self, steps: Sequence[Step], level: int) -> list[Step]:
        """The steps of one module, whose result is read at `level`. Its graph must be bound."""
        steps = [part for step in steps for part in _hop_by_hop(step)]
        if not steps:
            return []
        needed, levels = {steps[-1].output: level}, []
        for step in reversed(steps):
            levels.append(own := needed.pop(step.output))
            for at, name in enumerate(step.inputs):
                needed[name] = max(needed.get(name, 0), own + _is_source(step, at))

        found: list[Step] = []
        has = {"x": self.level}
        for step, own in zip(steps, reversed(levels), strict=True):
            inputs = list(step.inputs)
            for at, name in enumerate(step.inputs):
                if has[name] > own and not _is_source(step, at):
                    inputs[at] = f"{name} at {own}"
                    found.append(Select((name,), inputs[at], has[name], own))
            if isinstance(step, Aggregate):
                step = self._on_level(step, has[inputs[0]], own)
            found.append(replace(step, inputs=tuple(inputs)))
            has[step.output] = own
        self.level = level
        return found

    def _on_level(self, step: Aggregate, source_level: int, level: int) -> Aggregate:
        edges = Level.of(self.field, source_level, level, step.reduction.adds_loops)
        ends = self.layout(source_level), self.layout(level)
        graph = step.reduction.graph.between(edges.topology, *ends)
        return replace(step, reduction=step.reduction.on_level(edges, graph))

    def selected(self, x: Tensor, step: Select) -> Tensor:
        own: Any = local_of(x)
        rows, index = self.layout(step.level), self._index(step.source_level, step.level)
        choose = partial(taken, own, index, is_large(own, rows))
        is_data = streams(own) and isinstance(own.source.array, FileArray) and not own.source.maps
        if not is_data or own.requires_grad:
            return NodeTensor(choose(), rows, history_of(x))
        kept = self.field.derive(("chosen", step.level), WeakKeyDictionary[object, Tensor])
        if own.source not in kept:  # Each step would read all of the file for these.
            with torch.inference_mode(False):
                kept[own.source] = stowed(taken(own, index, True), own.source.budget)
        return NodeTensor(kept[own.source].clone(), rows, history_of(x))

    def restored(self, x: Tensor) -> Tensor:
        """Pads the result to a row for each node of the field, with copies of its first row.

        Zeros could become NaN in later code, and that would reach the gradient of its weights.
        """
        if self.level == self.widest:
            return x
        own, rows, index = local_of(x), self.rows, self._index(self.widest, self.level)
        own = placed(own, index, rows.count, rows.budget or Budget(1 << 61), _first_row(x))
        is_small = max(rows.counts) * row_bytes(own) <= DENSE and not is_large(own, rows)
        return NodeTensor(in_memory(own, "a result") if is_small else own, rows, history_of(x))


def _first_row(x: Tensor) -> Tensor:
    rows, (_, block) = layout_of(x), next(blocks_of(local_of(x).detach(), 1 << 10))
    first = block[:1].clone() if len(block) else block.new_zeros(1, *block.shape[1:])
    holder = next((rank for rank, count in enumerate(rows.counts) if count), 0)
    return rows.group.broadcast(first, holder) if rows.group.size > 1 else first


def _is_source(step: Step, at: int) -> bool:
    """Whether the step reads this input of each edge's source."""
    return isinstance(step, Aggregate) and at < 2


def _hop_by_hop(step: Step) -> Iterator[Step]:
    if not isinstance(step, Aggregate) or step.is_one_hop:
        yield step
        return
    (start,), one = step.inputs, replace(step, hops=1, teleport=0.0)
    for at in range(step.hops):
        output = step.output if at == step.hops - 1 else "hop"
        inputs, is_kept = ("hop" if at else start,), step.is_kept and at == 0
        yield replace(
            one, inputs=inputs, output="hop" if step.teleport else output, is_kept=is_kept
        )
        if step.teleport:
            mix = partial(_mixed, share=step.teleport)
            yield RowMap(mix, ("hop", start), output, saves=False)


def _mixed(z: Tensor, start: Tensor, share: float) -> Tensor:
    return z.lerp(start.to(z.dtype), share)
