"""`Reduction`: what an `Aggregate` step computes, and how that runs across ranks."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..distributed.routes import Route
from ..graph.levels import Level
from ..ops.base import EdgeOp, on_tile
from ..ops.maximum import Maximum
from .blocks import sample_of
from .chain import Chain
from .inputs import LayerGraph
from .schedule import Schedule, Tiling
from .stages import Handover, Propagate
from .steps import Aggregate
from .transport import Port


class PipelinePlace(NamedTuple):
    """The place of a P task in a pipeline."""

    schedule: Schedule
    before: Route  # From the T group before it.
    after: Route  # To the T group after it.
    bypass: Handover  # For the values that only later tasks read.
    recomputes: bool


@dataclass(eq=False)
class Reduction:
    """The base of `Sum`, `Extreme` and `Attention`. A layer makes one for each call.

    The executor calls `bind`, and then either `run` or, in a pipeline, `stage`. Tensors on nodes
    hold this rank's rows.
    """

    graph: LayerGraph

    is_linear = False  # Whether it commutes with a linear map of the columns.
    can_be_kept = False  # Whether it depends on nothing but its input and constant edges.
    # The type of its weights, if it has any. The result's type is promoted with it.
    dtype: torch.dtype | None = field(default=None, init=False)
    learns_edges = False  # Whether its edge weights need a gradient.
    spills = False  # Whether the result goes to a scratch file, under a budget.
    keeps_result = False  # After `run`, whether backward reads the result.

    def bind(self, step: Aggregate) -> None:
        """Reads the graph. All ranks do so together."""
        raise NotImplementedError

    def takes_files(self, step: Aggregate, x: Tensor) -> bool:
        """Whether its inputs and its result may stay in files. All ranks ask before they `run`."""
        return False

    @property
    def adds_loops(self) -> bool:
        """Whether it adds a self-loop to each node."""
        return False

    def on_level(self, level: Level, graph: LayerGraph) -> Reduction:
        """A copy of this bound reduction, for the edges into one level of a receptive field."""
        out = copy.copy(self)
        out.graph = graph
        return out

    def identity(self) -> tuple[object, Hashable]:
        """What a kept result depends on, for a reduction that `can_be_kept`.

        Returns an object that lives as long as the edges do, and the reduction's settings.
        """
        raise NotImplementedError

    def result_dtype(self, x: Tensor) -> torch.dtype:
        return torch.promote_types(x.dtype, self.dtype or x.dtype)

    def learns(self) -> bool:
        """Whether it has weights that need a gradient."""
        return self.learns_edges

    def sample(self, x: Tensor, *others: Tensor) -> Tensor:
        """A tensor without rows that has the type and the width of its result."""
        learns = self.learns() or any(given.requires_grad for given in (x, *others))
        out = torch.empty(0, x.size(-1), dtype=self.result_dtype(x), device=x.device)
        return out.requires_grad_(learns and torch.is_grad_enabled())

    def run(self, step: Aggregate, *inputs: Tensor) -> Tensor:
        """Runs it on its own, differentiably."""
        raise NotImplementedError

    def joins(self, workers: range) -> bool:
        """Whether it can be a stage of a pipeline, with its tiles on these ranks."""
        return True

    def stage(self, step: Aggregate, samples: Sequence[Tensor], place: PipelinePlace) -> Propagate:
        """The reduction as a stage of a pipeline, for inputs like `samples`."""
        raise NotImplementedError

    def _run_op(
        self, op: EdgeOp, inputs: Sequence[Tensor], tiling: Tiling, heads: int = 0
    ) -> Tensor:
        """Runs an op across the ranks. With `heads`, they divide columns by whole heads."""
        like = self.sample(*inputs)
        if tiling.group.size == 1:
            out = on_tile(op, inputs, like.dtype)
        else:
            routes = [tiling.sources] * len(inputs)
            routes[-1] = tiling.targets if op.takes_targets else tiling.sources
            values = {f"input {at}": x for at, x in enumerate(inputs)}
            ports = [
                (name, port(route, sample_of(x), heads))
                for route, (name, x) in zip(routes, values.items(), strict=True)
            ]
            stage = Propagate(op, ports, ("out", port(tiling.targets, like, heads)))
            out = Chain(op.name, [stage], tiling.group, tiling.overlap)(values)["out"]
        self.keeps_result = op.keeps_result and tiling.targets.is_home
        return out

    def _stage(
        self,
        op: EdgeOp,
        step: Aggregate,
        inputs: dict[str, Tensor],
        place: PipelinePlace,
        heads: int = 0,
        is_causal: bool = False,
    ) -> Propagate:
        return Propagate(
            op,
            [(name, port(place.before, like, heads)) for name, like in inputs.items()],
            (step.output, port(place.after, self.sample(*inputs.values()), heads)),
            bypass=place.bypass,
            is_causal=is_causal,
            is_reversed=place.schedule.is_approximate,
        )


def port(route: Route, like: Tensor, heads: int = 0) -> Port:
    return Port(route, like, max(1, like.size(-1) // heads) if heads else 1)


@dataclass(eq=False)
class Extreme(Reduction):
    """The maximum or the minimum over each node's neighbours."""

    is_minimum: bool = False
    can_be_kept = True

    def bind(self, step: Aggregate) -> None:
        assert step.is_one_hop
        self.graph.edges  # noqa: B018

    def identity(self) -> tuple[object, Hashable]:
        edges = self.graph.edges
        return edges.topology.derive("identity", set), (edges.end, self.is_minimum)

    def run(self, step: Aggregate, *inputs: Tensor) -> Tensor:
        op = Maximum(self.graph.edges, self.is_minimum)
        return self._run_op(op, inputs, self.graph.tiling(inputs[0]))

    def stage(self, step: Aggregate, samples: Sequence[Tensor], place: PipelinePlace) -> Propagate:
        op = Maximum(self.graph.edges, self.is_minimum)
        return self._stage(op, step, {step.inputs[0]: samples[0]}, place)
