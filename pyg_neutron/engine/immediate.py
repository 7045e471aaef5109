"""The part of the executor that runs one step at once, on this rank's rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ..distributed import ALONE, Layout
from ..distributed.agreement import Agreement
from ..tensor import NodeTensor, facts_of, group_of, history_of, local_of
from ..tensor.rules.local import row_wise
from . import reuse
from .blocks import Values
from .inputs import LayerGraph, refuse_deferred
from .steps import Add, Aggregate, Linear, RowMap

ROLES = ("'x'", "the sources' keys", "the targets' keys")  # Of an `Aggregate`'s inputs.


class ImmediateSteps:
    """Holds the named `values` that steps read and write, and runs a step on them."""

    def __init__(self, values: Values) -> None:
        self.values = values
        refuse_deferred(values.values())
        self.fresh: set[str] = set()  # Values that nothing else refers to, not even backward.

    def _map(self, step: RowMap) -> None:
        """Runs a row map. An `Add` works in place if its first input is `fresh`."""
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
        """Runs a P task, and notes whether later steps may overwrite its result."""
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
        """This rank's rows of each input, which the ranks also check that they agree on.

        A tensor that is given twice comes back as one object, so that it travels only once.
        """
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
