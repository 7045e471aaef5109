"""`Executor`, which runs steps under every strategy and budget.

Outside a `DecoupledSequential`, each step runs at once. Inside one, the executor sees the whole
chain, so it may let steps wait and run them together: by blocks of rows for recomputation or a
budget, and as a pipeline under a placement.

This file rewrites the steps, and decides which of them wait. `immediate.py` runs those that do
not, and `pending.py` queues and runs the others.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..storage.streamed import streams
from ..tensor import NodeTensor, local_of
from ..tensor.access import is_dropped
from ..tensor.rules.streaming import is_large
from . import modules, reuse, rewrites
from .blocks import sample_of
from .pending import PendingSteps
from .steps import Aggregate, CallModule, RowMap, Select, Step, needed_by

MAX_NORMS = 4  # Each batch norm repeats the steps that wait before it, so after this many they run.


class Executor(PendingSteps):
    """Takes the steps of one module after another. Each module reads `"x"`, and replaces it.

    The planner's subclass, `Pricing`, overrides the methods that would touch the graph or another
    rank.
    """

    def add(self, steps: Sequence[Step], is_layer: bool = False, level: int | None = None) -> None:
        """Rewrites the steps of one module, and runs or queues each.

        Args:
            is_layer: Whether the module takes the graph. A placement deals out its ranks by layers.
            level: On a receptive field, the level whose rows of the result later modules read.
        """
        steps = self._rewritten(steps, level)
        if steps and steps[-1].output != "x":
            steps[-1] = replace(steps[-1], output="x")
        propagations = [at for at, step in enumerate(steps) if isinstance(step, Aggregate)]
        last = propagations[-1] if propagations else len(steps) - 1
        needed = needed_by(steps, ["x"])
        for at, step in enumerate(steps):
            self.needed = needed[at]
            self._add(step)
            self.layer += is_layer and at == last
            if not self.pending:
                self.values = {name: self.values[name] for name in needed[at + 1]}
        self.needed = ["x"]
        self.layer += is_layer and not steps

    def result(self) -> Tensor:
        """Runs any pending steps, and returns `"x"`.

        Under a budget, a large result stays in files, and its last steps run when it is read.
        """
        is_deferred = False
        if self.spills and (self.pending or isinstance(self.values["x"], NodeTensor)):
            rows, x = self._operand("x")
            is_deferred = is_large(x, rows)
            if not is_deferred and streams(x):
                self._defer(RowMap(torch.clone))
        self._flush(is_deferred=is_deferred)
        out = self.values.pop("x")
        return self.pruning.restored(out) if self.pruning else out

    def _rewritten(self, steps: Sequence[Step], level: int | None) -> list[Step]:
        """Binds each `Aggregate` to its graph, and then applies the rewrites and any pruning."""
        pruning = None if level is None else self.pruning
        if any(isinstance(step, Aggregate) and step.hops == 0 for step in steps):
            steps = rewrites.with_hops(steps, 0, 0.0)
        aggregates = [step for step in steps if isinstance(step, Aggregate)]
        for step in aggregates:
            graph, source = step.reduction.graph, self._operand("x")
            target = self._operand(graph.target) if graph.target else None
            if pruning:  # The layer reads the whole field first, for its degrees.
                source = source._replace(rows=pruning.rows)
            graph.bind(source, source if pruning and target else target)
            self._bind(step)
        if aggregates:
            x = rewrites.Input(
                sample=self._operand("x").sample,
                is_constant=not self.pending and self._is_constant(aggregates[0]),
                is_dropped=not self.pending and self._is_dropped(self.values["x"]),
                is_data=self.layer == 0 and self._can_pipeline(),
                shrinks=pruning is not None and level is not None and pruning.shrinks(level),
            )
            steps = rewrites.keeping_constant(rewrites.on_narrower_side(steps, x), x)
        if pruning and level is not None:
            steps = pruning.rewritten(steps, level)
        if not self.sees_ahead:
            return list(steps)
        return [part for step in steps for part in modules.flattened(step)]

    def _bind(self, step: Aggregate) -> None:
        step.reduction.bind(step)

    def _is_dropped(self, x: Tensor) -> bool:
        """Whether `x` comes from dropout, and so is new at every training step."""
        return is_dropped(x)

    def _is_constant(self, step: Aggregate) -> bool:
        """Whether the propagation of `"x"` may be kept from one training step to the next."""
        if self.placement is not None and self.schedule.is_approximate:
            return False
        may_use_files = self.spills is not None and step.reduction.is_linear
        return reuse.is_constant(self.values["x"], step.reduction.graph, may_use_files)

    def _add(self, step: Step) -> None:
        if isinstance(step, Select):
            return self._select(step)
        is_map = not isinstance(step, Aggregate)
        if self.pending and is_map and self._operand(step.inputs[0]).rows != self.rows:
            self._flush(saved=self.needed)
        if isinstance(step, CallModule) and self.sees_ahead and self._can_defer():
            step = self._as_row_map(step) or step
        if isinstance(step, RowMap) and self._should_wait(step):
            self._defer(step)
        elif isinstance(step, RowMap):
            self._map(step)
        elif isinstance(step, CallModule):
            self._flush(saved=self.needed)
            self.values[step.output] = step.module(self.values[step.inputs[0]], *step.arguments)
            self.fresh -= {*step.inputs, step.output}
        elif self._joins(step):
            self._defer(step)
        else:
            self._make_inputs(step)
            self.values[step.output] = self._propagate(step)

    def _make_inputs(self, step: Aggregate) -> None:
        """Runs the pending steps before a P task, and decides which of its tensors spill."""
        reduction, x = step.reduction, sample_of(self._operand(step.inputs[0]).sample)
        takes_files = self._takes_files(step, x)
        saves_files = takes_files and not reduction.is_linear  # A sum saves nothing.
        saved = [name for name in self.needed if saves_files or name not in step.inputs]
        self._flush(saved, dict.fromkeys(step.inputs * takes_files, reduction.graph.targets))
        if self.spills is not None and takes_files and not step.is_kept:
            reduction.spills = self.spills.takes(reduction.graph.targets, x.size(-1), is_saved=True)

    def _takes_files(self, step: Aggregate, x: Tensor) -> bool:
        return step.reduction.takes_files(step, x)

    def _select(self, step: Select) -> None:
        assert self.pruning is not None
        if any(entry.step.output in (*step.inputs, step.output) for entry in self.pending):
            self._flush(saved=self.needed)
        self.values[step.output] = out = self.pruning.selected(self.values[step.inputs[0]], step)
        self.fresh.discard(step.output)
        if self.pending:
            self.samples[step.output] = sample_of(local_of(out))

    def _should_wait(self, step: RowMap) -> bool:
        """Whether to queue a row map. One that saves nothing for backward may not need to wait."""
        if not (self.sees_ahead and self._can_defer()):
            return False
        if self.pending or step.saves or step.takes_row or self._can_pipeline():
            return True
        return any(streams(local_of(self.values[name])) for name in step.inputs)

    def _joins(self, step: Aggregate) -> bool:
        """Whether this P task can be queued as a stage of the pipeline."""
        if self.placement is None or step.is_kept or not self._can_pipeline():
            return False
        graph = step.reduction.graph
        return graph.sources == graph.targets and step.reduction.joins(self._workers(self.layer))

    def _as_row_map(self, call: CallModule) -> RowMap | None:
        """The call as a row map that can be queued, or `None` if the module itself must run."""
        rows = self._operand(call.inputs[0]).rows
        if (norm := modules.batch_norm_of(call)) is None or rows.total <= 1:
            return modules.as_row_map(call, rows)
        if modules.uses_batch_statistics(norm):  # These need all rows, so no pipeline can go on.
            if self._can_pipeline() and not self.recompute:
                return None
            if self.norms == MAX_NORMS or self._tasks(self.needed):
                self._flush()
            self.norms += 1
        return modules.batch_norm(call, norm, rows, self._reduce_blocks)
