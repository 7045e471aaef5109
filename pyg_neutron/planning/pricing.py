"""`Pricing`: the executor, on tensors without values. It records the tasks that would run.

Layers lower themselves as usual, and the same rewrites and pipelines apply. Only what would touch
the graph or another rank is replaced.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from ..engine import reuse
from ..engine.attention import Attention
from ..engine.blocks import Segment, Values
from ..engine.executor import Executor
from ..engine.pending import Outline, is_feature_matrix
from ..engine.pipeline import Task
from ..engine.rewrites import is_worth_recomputing
from ..engine.steps import Aggregate, CallModule, RowMap
from ..engine.sums import Sum
from .recorder import PipelineRanks, Recorder, Sparse, tensors_in


class Pricing(Executor):
    def __init__(self, recorder: Recorder, values: Values, outline: Outline | None = None) -> None:
        self.recorder = recorder
        super().__init__(values, outline)

    def _read_context(self, x: Tensor, outline: Outline) -> None:
        if outline.layers and self.recorder.is_divided(x):
            self.placement = self.recorder.placement

    def _is_on_holders(self, x: object) -> bool:
        return is_feature_matrix(x) and self.recorder.is_divided(x)

    def _bind(self, step: Aggregate) -> None:
        reduction, graph = step.reduction, step.reduction.graph
        graph.placement = None if graph.on_all_ranks else self.recorder.placement
        graph.find_layouts(graph.edge_index)
        weight = graph.edge_weight
        reduction.learns_edges = weight is not None and weight.requires_grad
        if isinstance(reduction, Sum):
            reduction.can_be_kept = not (reduction.learns_edges or reduction.edge_dropout)

    def _takes_files(self, step: Aggregate, x: Tensor) -> bool:
        return False

    def _is_dropped(self, x: Tensor) -> bool:
        return any(x is dropped() for dropped in self.recorder.dropped)

    def _is_constant(self, step: Aggregate) -> bool:
        x, placement = self.values["x"], self.placement
        if not self.recorder.reuses or (placement and placement.approximate_subgraphs):
            return False
        may_reuse = step.reduction.graph.propagator.reuse and step.reduction.graph.layer is not None
        return may_reuse and not x.requires_grad and x.nbytes >= reuse.SMALL

    def _as_row_map(self, call: CallModule) -> RowMap | None:
        if type(module := call.module) is not torch.nn.Dropout:
            return super()._as_row_map(call)
        run = partial(_dropout, p=module.p * module.training)
        return RowMap(run, call.inputs, call.output, saves=False, takes_row=True)

    def _reduce(self, step: Aggregate) -> Tensor:
        inputs, recorder = [self.values[name] for name in step.inputs], self.recorder
        is_once = step.is_kept and any(inputs[0] is known for known in recorder.constants)
        if is_once:  # From then on, the data's own features are only hashed.
            recorder.note(recorder.is_divided(inputs[0]), moved=inputs[0].nbytes)
        out = self._priced(step, inputs, is_once=is_once)
        recorder.constants += [out] * is_once
        return out

    def _priced(self, step: Aggregate, inputs: Sequence[Tensor], **facts: Any) -> Tensor:
        reduction, graph, x = step.reduction, step.reduction.graph, inputs[0]
        weights: list[Tensor] = []
        if isinstance(reduction, Attention):
            weights = [reduction.att]
            inputs = [*inputs, inputs[1].new_empty(0, inputs[1].size(1))][:3]
            facts["heads"], facts["has_loops"] = reduction.heads, reduction.add_self_loops
            facts["keys"] = tuple(key.size(1) for key in inputs[1:])
            facts["is_shared"] = (inputs[1] is inputs[0], inputs[2] is inputs[1])
            facts["returns_weights"] = reduction.returns_weights
            if reduction.returns_weights:
                weight = x.new_empty(graph.edge_index.size(1), reduction.heads)
                reduction.returned = graph.edge_index, weight
        elif isinstance(reduction, Sum):
            facts["relations"], facts["is_sum"] = reduction.relations or 1, reduction.can_be_kept
            facts["is_weighted"] = graph.edge_weight is not None or reduction.relations is not None
        task = Sparse(
            graph=self.recorder.graphs.get(id(graph.edge_index), -1),
            sources=graph.sources.total,
            targets=graph.targets.total,
            edges=graph.edge_index.size(1),
            width=x.size(-1),
            itemsize=x.itemsize,
            settings=graph.propagator,
            learns=tuple(given.requires_grad for given in inputs),
            hops=step.hops,
            is_reversed=graph.flow != "source_to_target",
            is_kept=step.is_kept,
            **facts,
        )
        return self.recorder.task(
            (task.targets, task.width),
            lambda is_backward: {"sparse": task._replace(is_backward=is_backward)},
            *{id(given): given for given in (*inputs, *weights)}.values(),
            then=task.place.after if task.place else ...,
        )

    def _by_blocks(self, segment: Segment, inputs: Sequence[Tensor]) -> list[Tensor]:
        def run(*tensors: Tensor) -> list[Tensor]:
            return segment.run(tensors[: len(inputs)], 0, tensors[len(inputs) :])

        return self.recorder.recomputed(run, *inputs, *segment.weights)

    def _run_blocks(
        self, segment: Segment, reduces: bool, *args: Any, **kwargs: Any
    ) -> list[Tensor]:
        return self._by_blocks(segment, [self.values[name] for name in segment.inputs])

    def _run_pipeline(self, tasks: list[Task]) -> Values:
        assert self.placement is not None
        values = {name: self.values[name] for name in tasks[0].inputs}
        recorder, holders = self.recorder, self.placement.holders
        here = recorder.stage = holders
        for task, following in zip(tasks, [*tasks[1:], None], strict=True):
            values, here = self._handed(values, here, task.ranks, then=task.ranks), task.ranks
            step, layer, _ = task.entries[0]
            if isinstance(step, Aggregate):
                inputs = [values[name] for name in step.inputs]
                here = following.ranks if following else holders
                passing = {name: values[name] for name in task.outputs if name != step.output}
                values = self._handed(passing, task.ranks, here, then=task.ranks)
                place = PipelineRanks(task.ranks, self._workers(layer), here, self.recompute)
                values[step.output] = self._priced(step, inputs, place=place)
            else:
                segment = task.segment
                inputs = [values[name] for name in segment.inputs]
                if self.recompute and is_worth_recomputing(segment.steps):
                    outs = self._by_blocks(segment, inputs)
                else:
                    outs = segment.run(inputs, 0, segment.weights)
                values |= zip(segment.outputs, outs, strict=True)
                del outs
            values = {name: values[name] for name in task.outputs}
            del inputs
        results = {}
        for name, x in values.items():  # The chunks are joined where the data is.
            recorder.stage = here
            results[name] = recorder.task(x.shape, lambda _: {}, x, then=None)
        return results

    def _handed(self, values: Values, senders: range, receivers: range, then: range) -> Values:
        if senders == receivers:
            return values

        def work(size: int, is_backward: bool) -> dict[str, Any]:
            return {
                "handed": (size, *((receivers, senders) if is_backward else (senders, receivers)))
            }

        return {
            name: self.recorder.task(x.shape, partial(work, x.nbytes), x, then=then)
            for name, x in values.items()
        }


def _dropout(x: Tensor, row: int, p: float) -> Tensor:
    return F.dropout(x, p) if len(x) else x


def own_message(recorder: Recorder, layer: Module, name: str, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a layer's `propagate` or `edge_updater`. At most, all sources' rows travel.

    A message is priced as compiled, unless it has a linear map.
    """
    recorder.own_code.add(type(layer).__name__)
    recorder.message_work.clear()
    with recorder.setting("in_message"), torch.no_grad():
        out = getattr(type(layer), name)(layer, *args, **kwargs)
    inputs = [x for x in tensors_in(kwargs) if x.is_floating_point()]
    if not inputs or not isinstance(out, Tensor):
        return out
    kept = [recorder.save(x) for x in inputs]  # They stay alive until backward.
    inputs += layer.parameters()
    fetched = sum(x.nbytes for x in {id(x): x for x in inputs}.values() if recorder.is_divided(x))
    flops, moved, read = (recorder.message_work[key] for key in ("flops", "moved", "read"))
    work = {"flops": flops, "moved": moved if flops else read}

    def run(is_backward: bool, kept: object = kept) -> dict[str, Any]:
        # Compiled, backward is two passes. By blocks, it is forward again and twice its work.
        passes = (3 if flops else 2) if is_backward else 1
        return {"gathered": fetched, **{key: passes * amount for key, amount in work.items()}}

    return recorder.task(out.shape, run, *inputs)
