"""`Executor`, which runs steps under every strategy and budget.

Outside a `DecoupledSequential`, each step runs at once. Inside one, the executor sees the whole
chain, so it may let steps wait and run them together: by blocks of rows for recomputation or a
budget, and as a pipeline under a placement.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..distributed import ALONE, Layout
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..storage.streamed import streams
from ..tensor import NodeTensor, facts_of, group_of, history_of, layout_of, local_of, rows_of
from ..tensor.access import is_dropped
from ..tensor.equality import equal_on_all_ranks
from ..tensor.parameters import replicate_all
from ..tensor.rules.local import row_wise
from ..tensor.rules.streaming import is_large, row_bytes
from . import modules, reuse, rewrites
from .blocks import Blocks, Segment, Values, sample_after, sample_of
from .chain import Chain
from .inputs import LayerGraph, Operand, refuse_deferred
from .pipeline import Pending, Task, stages_of, tasks_of, workers_of
from .pruning import Pruning
from .schedule import Schedule
from .spills import Spills
from .steps import Add, Aggregate, CallModule, Linear, RowMap, Select, Step, needed_by

MAX_NORMS = 4  # Each batch norm repeats the steps that wait before it, so after this many they run.
NAME = "DecoupledSequential"
ROLES = ("'x'", "the sources' keys", "the targets' keys")  # Of an `Aggregate`'s inputs.
Passing = dict[str, Layout]  # The inputs of a P task that takes files, and the rows of its result.


class Outline(NamedTuple):
    """What the executor knows of a `DecoupledSequential` before its steps come."""

    layers: int  # How many take the graph.
    is_decoupled: bool
    recompute: bool
    training: bool
    result_width: int  # As far as the modules state it.
    pruning: Pruning | None = None


class Executor:
    """Takes the steps of one module after another. Each module reads `"x"`, and replaces it."""

    placement: Placement | None = None  # If steps may form a pipeline.
    spills: Spills | None = None

    def __init__(self, values: Values, outline: Outline | None = None) -> None:
        self.values, self.outline = values, outline
        refuse_deferred(values.values())
        self.fresh: set[str] = set()  # Values that nothing else refers to, not even backward.
        self.pending: list[Pending] = []
        self.samples: Values = {}  # Of the values that pending steps read or make.
        self.needed = ["x"]
        self.layer = self.norms = 0
        self.pruning = None if outline is None else outline.pruning
        self.recompute = outline is not None and outline.recompute
        if outline is not None:
            self._read_context(values["x"], outline)

    def _read_context(self, x: Tensor, outline: Outline) -> None:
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
        """Whether it would let steps wait."""
        return self.recompute or self.placement is not None or self.spills is not None

    def peek(self) -> Tensor:
        """`"x"`, or a stand-in with its shape if it has yet to be computed."""
        if not self.pending:
            return self.values["x"]
        sample = self.samples["x"]
        return sample.new_empty(()).expand(self.rows.total, *sample.shape[1:])

    def add(self, steps: Sequence[Step], is_layer: bool = False, level: int | None = None) -> None:
        """With a `level` of the receptive field, only its rows of the result will be read."""
        steps = self._rewritten(steps, level)
        if steps and steps[-1].output != "x":
            steps[-1] = replace(steps[-1], output="x")
        propagations = [at for at, step in enumerate(steps) if isinstance(step, Aggregate)]
        last, needed = (propagations or [len(steps) - 1])[-1], needed_by(steps, ["x"])
        for at, step in enumerate(steps):
            self.needed = needed[at]
            self._add(step)
            self.layer += is_layer and at == last
            if not self.pending:
                self.values = {name: self.values[name] for name in needed[at + 1]}
        self.needed = ["x"]
        self.layer += is_layer and not steps

    def result(self) -> Tensor:
        """Under a budget, a large one stays in files, and its last steps run when it is read."""
        is_deferred = False
        if self.spills and (self.pending or isinstance(self.values["x"], NodeTensor)):
            rows, x = self._operand("x")
            is_deferred = is_large(x, rows)
            if not is_deferred and streams(x):
                self._defer(RowMap(torch.clone))
        self._flush(is_deferred=is_deferred)
        out = self.values.pop("x")
        return self.pruning.restored(out) if self.pruning else out

    def _operand(self, name: str) -> Operand:
        if any(entry.step.output == name for entry in self.pending):
            return Operand(self.rows, self.samples[name])
        return Operand(*rows_of(self.values[name]))

    def _rewritten(self, steps: Sequence[Step], level: int | None) -> list[Step]:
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
        return is_dropped(x)

    def _is_constant(self, step: Aggregate) -> bool:
        if self.placement is not None and self.schedule.is_approximate:
            return False
        may_use_files = self.spills is not None and step.reduction.is_linear
        return reuse.is_constant(self.values["x"], step.reduction.graph, may_use_files)

    def _can_pipeline(self) -> bool:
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
        """Runs the pending steps, and decides which of its tensors spill."""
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
        if not (self.sees_ahead and self._can_defer()):
            return False
        if self.pending or step.saves or step.takes_row or self._can_pipeline():
            return True
        return any(streams(local_of(self.values[name])) for name in step.inputs)

    def _joins(self, step: Aggregate) -> bool:
        if self.placement is None or step.is_kept or not self._can_pipeline():
            return False
        graph = step.reduction.graph
        return graph.sources == graph.targets and step.reduction.joins(self._workers(self.layer))

    def _workers(self, layer: int) -> range:
        assert self.placement is not None and self.outline is not None
        return workers_of(self.placement, layer, self.outline.layers, self.outline.is_decoupled)

    def _as_row_map(self, call: CallModule) -> RowMap | None:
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

    # Steps that run at once.

    def _map(self, step: RowMap) -> None:
        inputs = [self.values[name] for name in step.inputs]
        first, other, run = inputs[0], [*inputs, *step.weights][-1], step.run
        is_divided = isinstance(first, NodeTensor) or group_of(*inputs) is ALONE
        if isinstance(step, Add) and step.inputs[0] in self.fresh and is_divided:
            run = Tensor.add_ if first.dtype == other.dtype else run
        self.values[step.output] = out = row_wise(run, inputs, *step.weights)
        is_fresh = step.inputs[0] in self.fresh if out is first else isinstance(step, Linear | Add)
        self.fresh.discard(step.output)
        if step.saves or out is first:
            self.fresh.difference_update(step.inputs)
        if is_fresh:
            self.fresh.add(step.output)

    def _propagate(self, step: Aggregate) -> Tensor:
        out, keeps_result = self._reduce(step), step.reduction.keeps_result
        self.fresh -= {*step.inputs, step.output}
        if keeps_result and step.output == "x":
            return out.clone()  # The caller may write to it.
        if not (step.is_kept or keeps_result):
            self.fresh.add(step.output)
        return out

    def _reduce(self, step: Aggregate) -> Tensor:
        reduction, graph = step.reduction, step.reduction.graph
        given = [self.values[name] for name in step.inputs]
        if not isinstance(x := given[0], NodeTensor) and x.layout != torch.strided:
            raise ValueError(
                f"{graph.name} propagates 'x' itself, so it must be dense (got {x.layout}). Pass "
                "x.to_dense(), or apply a linear map first"
            )
        if step.is_kept:
            out = reuse.reused(step, given[0])
        else:
            out = reduction.run(step, *self._own_rows(step, given, graph))
        return out if graph.group is ALONE else NodeTensor(out, graph.targets, history_of(given[0]))

    def _own_rows(self, step: Aggregate, given: list[Tensor], graph: LayerGraph) -> list[Tensor]:
        """Inputs that are one tensor stay one."""
        if graph.group.size == 1:
            return [local_of(x) for x in given]
        found: dict[tuple[int, Layout], Tensor] = {}
        layouts = [graph.sources, graph.sources, graph.targets][: len(given)]
        for x, rows in zip(given, layouts, strict=True):
            if (id(x), rows) not in found:
                found[id(x), rows] = graph.own_rows(x, rows)
        with Agreement(graph.group, graph.name, defer=True) as agreement:
            agreement.require({"the settings": (graph.propagator, step.hops, step.teleport)})
            for x, role in zip(given, ROLES, strict=False):
                agreement.require(facts_of(x, role))
        return [found[id(x), rows] for x, rows in zip(given, layouts, strict=True)]

    # Steps that wait.

    def _defer(self, step: RowMap | Aggregate) -> None:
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

        Under a budget, the results named here may go to files. Backward will read the `saved` ones.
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
