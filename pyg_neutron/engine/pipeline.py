"""Deals steps out to the T and P groups of a `Placement`, and makes stages of them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torch import Tensor

from ..distributed.placement import Placement
from .blocks import Segment, Values
from .reduction import PipelinePlace
from .rewrites import is_worth_recomputing
from .schedule import Schedule
from .stages import Handover, Stage
from .steps import Aggregate, RowMap, needed_by
from .transform import Transform


class Pending(NamedTuple):
    """A step that has not run yet."""

    step: RowMap | Aggregate
    layer: int  # How many of the chain's graph layers have propagated before it.
    sample: Tensor  # Its result for no rows.


class Task(NamedTuple):
    """Row maps that run together, or one `Aggregate`."""

    entries: list[Pending]
    ranks: range  # The T group that has its inputs.
    inputs: list[str]  # These and the outputs include values that only pass by.
    outputs: list[str]

    @property
    def segment(self) -> Segment:
        steps = [entry.step for entry in self.entries if isinstance(entry.step, RowMap)]
        return Segment(steps, [x for x in self.outputs if any(step.output == x for step in steps)])


def workers_of(placement: Placement, layer: int, layers: int, is_decoupled: bool) -> range:
    """The ranks that run a layer's P task. A decoupled model has one, on all P ranks."""
    ranks = placement.propagators
    return ranks if is_decoupled else placement.group_of(ranks, layer, layers)


def tasks_of(
    pending: Sequence[Pending], outputs: Sequence[str], placement: Placement, layers: int
) -> list[Task]:
    """Groups the pending steps into tasks, and gives each its T group.

    The inputs begin on the ranks that hold the data, and the last T task runs there.
    """

    def place(entry: Pending) -> tuple[range, int | None]:
        ranks = placement.holders
        if entry.layer < layers:
            ranks = placement.group_of(placement.transformers, entry.layer, layers)
        return ranks, id(entry) if isinstance(entry.step, Aggregate) else None

    needed, tasks, at = needed_by([entry.step for entry in pending], outputs), list[Task](), 0
    for (ranks, is_aggregate), run in groupby(pending, place):
        entries = list(run)
        if is_aggregate and not tasks:
            ranks = placement.holders
        elif is_aggregate and isinstance(tasks[-1].entries[0].step, RowMap):
            ranks = tasks[-1].ranks
        elif not is_aggregate and at + len(entries) == len(pending):
            ranks = placement.holders
        tasks.append(Task(entries, ranks, needed[at], needed[at + len(entries)]))
        at += len(entries)
    return tasks


def stages_of(
    tasks: Sequence[Task],
    samples: Values,
    schedule: Schedule,
    workers: Sequence[range],
    recompute: bool,
) -> list[Stage]:
    """The chain's stages for these tasks, with a `Handover` wherever the T group changes.

    `samples` are those of the inputs, and `workers` has the P group of each layer.
    """
    assert schedule.rows.placement is not None
    stages: list[Stage] = []
    here = holders = schedule.rows.placement.holders
    for task, following in zip(tasks, [*tasks[1:], None], strict=True):
        inputs = {name: samples[name] for name in task.inputs}
        samples = samples | {entry.step.output: entry.sample for entry in task.entries}
        outputs = {name: samples[name] for name in task.outputs}
        step, layer, _ = task.entries[0]
        if task.ranks != here:
            stages.append(Handover(inputs, schedule, here, task.ranks))
        here = task.ranks
        if isinstance(step, Aggregate):
            here = following.ranks if following else holders
            passing = {name: x for name, x in outputs.items() if name != step.output}
            before, after = (schedule.route(ranks, workers[layer]) for ranks in (task.ranks, here))
            bypass = Handover(passing, schedule, task.ranks, here)
            place = PipelinePlace(schedule, before, after, bypass, recompute)
            stages.append(step.reduction.stage(step, [inputs[n] for n in step.inputs], place))
        else:
            recomputes = recompute and is_worth_recomputing(task.segment.steps)
            stages.append(Transform(task.segment, inputs, outputs, schedule, here, recomputes))
    return stages
