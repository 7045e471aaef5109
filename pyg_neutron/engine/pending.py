"""The part of the executor that queues steps, and then runs them together.

They run by blocks of rows for recomputation or a budget, and as a pipeline under a placement.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Layout
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..tensor import NodeTensor, facts_of, group_of, history_of, layout_of, local_of, rows_of
from ..tensor.equality import equal_on_all_ranks
from ..tensor.parameters import replicate_all
from ..tensor.rules.streaming import row_bytes
from . import rewrites
from .blocks import Blocks, Segment, Values, sample_after, sample_of
from .chain import Chain
from .immediate import ImmediateSteps
from .inputs import Operand
from .pipeline import Pending, Task, stages_of, tasks_of, workers_of
from .pruning import Pruning
from .schedule import Schedule
from .spills import Spills
from .steps import Aggregate, RowMap, needed_by

NAME = "DecoupledSequential"
# For each input of a P task that can read it from a file, the layout of that task's result.
Passing = dict[str, Layout]


class Outline(NamedTuple):
    """What the executor knows of a `DecoupledSequential` before its steps come."""

    layers: int  # How many of its modules take the graph.
    is_decoupled: bool
    recompute: bool
    training: bool
    result_width: int  # As far as the modules state it.
    pruning: Pruning | None = None


class PendingSteps(ImmediateSteps):
    """`_defer` adds a step to the queue `pending`, and `_flush` runs all of them."""

    placement: Placement | None = None  # If steps may form a pipeline.
    spills: Spills | None = None
    schedule: Schedule  # It is set together with `placement`.
    rows: Layout  # The layout of the pending steps' values.
    is_pipeline: bool  # Whether the pending steps began where a pipeline can begin.

    def __init__(self, values: Values, outline: Outline | None = None) -> None:
        super().__init__(values)
        self.outline = outline
        self.pending: list[Pending] = []
        self.samples: Values = {}  # Of the values that pending steps read or make.
        self.needed = ["x"]  # The values that the current step and later ones read.
        self.layer = 0  # How many graph layers have propagated so far.
        self.norms = 0  # How many batch norms are among the pending steps.
        self.pruning = None if outline is None else outline.pruning
        self.recompute = outline is not None and outline.recompute
        if outline is not None:
            self._read_context(values["x"], outline)

    def _read_context(self, x: Tensor, outline: Outline) -> None:
        """Finds the budget or the placement that the input's layout carries, if any."""
        if not isinstance(x, NodeTensor) or x.dim() != 2:
            return
        rows = layout_of(x)
        # Activation checkpointing would replay forward only on the ranks that saved something.
        can_pipeline = outline.layers and not _compat.intercepts_saved_tensors()
        if rows.budget is not None:
            rows = self.pruning.layout(self.pruning.last) if self.pruning else rows
            self.spills = Spills(rows, x.itemsize, outline.result_width)
        elif rows.placement is not None and can_pipeline and rows == rows.rows(rows.total):
            self.placement, self.schedule = rows.placement, Schedule.of(rows, outline.training)

    @property
    def sees_ahead(self) -> bool:
        """Whether steps may be queued at all: for recomputation, a placement or a budget."""
        return self.recompute or self.placement is not None or self.spills is not None

    def peek(self) -> Tensor:
        """`"x"`, or a stand-in with its shape if it has yet to be computed."""
        if not self.pending:
            return self.values["x"]
        sample = self.samples["x"]
        return sample.new_empty(()).expand(self.rows.total, *sample.shape[1:])

    def _operand(self, name: str) -> Operand:
        if any(entry.step.output == name for entry in self.pending):
            return Operand(self.rows, self.samples[name])
        return Operand(*rows_of(self.values[name]))

    def _can_pipeline(self) -> bool:
        """Whether the pending steps form a pipeline or, with none, whether one can begin."""
        if self.pending or self.placement is None:
            return self.placement is not None and self.is_pipeline
        return all(map(self._is_on_holders, self.values.values()))

    def _is_on_holders(self, x: object) -> bool:
        return (
            isinstance(x, NodeTensor)
            and layout_of(x) == self.schedule.rows
            and is_feature_matrix(x)
        )

    def _can_defer(self) -> bool:
        if self.pending or self._can_pipeline():
            return True
        values = list(self.values.values())
        if not (self.recompute or self.spills) or not all(map(is_feature_matrix, values)):
            return False
        return self.pruning is not None or len(set(map(layout_of, values))) == 1

    def _workers(self, layer: int) -> range:
        """The ranks that run the P task of this graph layer."""
        assert self.placement is not None and self.outline is not None
        return workers_of(self.placement, layer, self.outline.layers, self.outline.is_decoupled)

    def _defer(self, step: RowMap | Aggregate) -> None:
        """Queues a step. It runs on samples now, so that a wrong shape fails on all ranks."""
        if not self.pending:
            self.is_pipeline = self._can_pipeline()
            self.rows = layout_of(self.values[step.inputs[0]])
            self.samples = {name: sample_of(local_of(x)) for name, x in self.values.items()}
        if isinstance(step, Aggregate):
            sample = step.reduction.sample(*(self.samples[name] for name in step.inputs))
        else:
            sample = sample_after(step, self.samples)
            if not equal_on_all_ranks(NAME, step.weights, self.rows.group):
                raise ValueError(f"{NAME}: the ranks differ in a module's weights")
            step = replace(step, weights=tuple(replicate_all(step.weights, self.rows.group)))
        self.samples[step.output] = sample
        self.pending.append(Pending(step, self.layer, sample))

    def _tasks(self, outputs: Sequence[str]) -> list[Task]:
        """The pending steps as a pipeline's tasks, or nothing if they all run where the data is."""
        if not (self.pending and self.is_pipeline):
            return []
        assert self.placement is not None and self.outline is not None
        tasks = tasks_of(self.pending, outputs, self.placement, self.outline.layers)
        is_local = len(tasks) == 1 and isinstance(self.pending[0].step, RowMap)
        return [] if is_local else tasks

    def _flush(
        self, saved: Sequence[str] = (), passing: Passing | None = None, is_deferred: bool = False
    ) -> None:
        """Runs the pending steps.

        Args:
            saved: The results that backward will read. Under a budget, they may spill.
            passing: The results that a P task reads next. They may spill too.
            is_deferred: Whether to compute `"x"` only when it is read, and not to store it.
        """
        if not self.pending:
            return
        passing = passing or {}
        steps = [entry.step for entry in self.pending]
        made = [name for name in self.needed if any(step.output == name for step in steps)]
        first = self.values[needed_by(steps, made)[0][0]]
        if tasks := self._tasks(made):
            results = self._run_pipeline(tasks)
        else:
            segment = Segment([step for step in steps if isinstance(step, RowMap)], made)
            if is_deferred:
                results = {"x": self._run_blocks(segment, False, deferred=self.samples["x"])[0]}
            else:
                results = self._run_segment(segment, saved, passing)
        for name, out in results.items():
            is_divided = isinstance(first, NodeTensor)
            if self.spills is not None and name in passing:  # `Spills` has found room for it.
                self.spills.budget.hold(out, max(self.rows.counts) * row_bytes(out))
            self.values[name] = NodeTensor(out, self.rows, history_of(first)) if is_divided else out
        self.values = {name: self.values[name] for name in self.needed}
        self.pending, self.samples, self.norms, self.fresh = [], {}, 0, set()

    def _run_segment(self, segment: Segment, saved: Sequence[str], passing: Passing) -> Values:
        def spills(name: str, width: int) -> bool:
            if self.spills is None or name not in (*saved, *passing):
                return False
            return self.spills.takes(self.rows, width, name in saved, passing.get(name))

        if self.spills or (self.recompute and rewrites.is_worth_recomputing(segment.steps)):
            outs = self._run_blocks(segment, reduces=False, spills=spills)
        else:
            inputs = [local_of(self.values[name]) for name in segment.inputs]
            outs = segment.run(inputs, self.rows.own.start, segment.weights)
        return dict(zip(segment.outputs, outs, strict=True))

    def _reduce_blocks(self, step: RowMap) -> Tensor:
        """Runs `step` after the pending row maps, with one row of result for each block."""
        steps = [entry.step for entry in self.pending if isinstance(entry.step, RowMap)]
        segment = Segment(rewrites.pruned([*steps, step], step.output), [step.output])
        x = self.values[segment.inputs[0]]
        with Agreement(group_of(x), "batch_norm") as agreement:
            agreement.require(facts_of(x))
        return self._run_blocks(segment, reduces=True)[0]

    def _run_blocks(
        self,
        segment: Segment,
        reduces: bool,
        spills: Callable[[str, int], bool] | None = None,
        deferred: Tensor | None = None,
    ) -> list[Tensor]:
        inputs = [self.values[name] for name in segment.inputs]
        rows = layout_of(inputs[0])
        blocks = Blocks(segment, rows.own.start, reduces, rows.budget, spills, deferred)
        with Agreement(rows.group, NAME, defer=True) if rows.budget else nullcontext():
            return blocks([local_of(x) for x in inputs], segment.weights)

    def _run_pipeline(self, tasks: list[Task]) -> Values:
        assert self.placement is not None and self.outline is not None
        given, group = {name: self.values[name] for name in tasks[0].inputs}, self.rows.group
        inputs = {name: local_of(x) for name, x in given.items()}
        samples = {name: sample_of(x) for name, x in inputs.items()}
        workers = [self._workers(layer) for layer in range(self.outline.layers)]
        stages = stages_of(tasks, samples, self.schedule, workers, self.recompute)
        with Agreement(group, NAME, defer=True) as agreement:
            for name, x in given.items():
                agreement.require(facts_of(x, f"'{name}'"))
        name = f"{NAME} under a task or hybrid plan"
        return Chain(name, stages, group, self.placement.pipeline, self.schedule)(inputs)


def is_feature_matrix(x: object) -> bool:
    if not isinstance(x, Tensor):
        return False
    return x.layout == torch.strided and x.dim() == 2 and x.is_floating_point()
