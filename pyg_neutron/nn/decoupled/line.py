"""Turns a container's modules into a chain of tasks, for data under a `Placement`.

Row-wise modules, GCN layers and attention layers join the chain. Any other module ends it: the
chain runs, the module runs as it would outside the container, and a new chain begins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.func import functional_call

from ... import _compat
from ...distributed.agreement import Agreement
from ...engine.placed import require_edges
from ...engine.tasks import Attend, Multiply, Schedule, Side, Task, Transforms, run_chain
from ...graph.forms import is_matrix
from ...kernels import dense
from ...kernels.counter import draw_key
from ...tensor import NodeTensor
from ..attention import TPGATConv, TPGATv2Conv
from ..base import can_reorder, has_hooks, is_simple_linear
from ..gcn import TPGCNConv, normalized
from .blocks import Blocks, Step, through
from .recompute import _flattened, _is_row_wise, _Stretch, recomputed
from .transform import Transform


def is_placed(x: Any) -> TypeGuard[NodeTensor]:
    """Whether `x` lies as a chain needs it."""
    if not isinstance(x, NodeTensor) or x._rows.placement is None:
        return False
    # Activation checkpointing would replay forward on the ranks that saved something, not on all.
    hooked = _compat.intercepts_saved_tensors()
    return x.dim() == 2 and x.is_floating_point() and not hooked and x._rows == x._rows.rows(len(x))


class Line:
    """The tasks that have not run yet, and their input. Every rank builds the same line."""

    def __init__(self, x: NodeTensor, layers: int, training: bool, recompute: bool) -> None:
        assert x._rows.placement is not None
        self.placement, self.layers, self.recompute = x._rows.placement, layers, recompute
        self.schedule, self.layer = Schedule.of(x._rows, training), 0
        self._begin(x)

    def _begin(self, x: Any) -> None:
        self.x, self.stretch, self.tasks = x, None, list[Task]()
        self.frugal = 0  # How many of the stretch's steps save nothing for backward.
        if is_placed(x) and x._rows == self.schedule.rows:
            self.stretch, self.closed = _Stretch(x), x._local.new_empty(0, x.size(1))

    def result(self) -> Any:
        """Runs the chain."""
        if self.stretch is not None and (self.tasks or self.stretch.steps):
            self._close(self.placement.holders)
            with Agreement(self.x._rows.group, "DecoupledSequential") as agreement:
                outline = [(type(t).__name__, t.side, t.out.shape, t.out.dtype) for t in self.tasks]
                agreement.require({**self.x._facts("'x'"), "the tasks": outline})
                agreement.require({"the chunks": self.schedule.chunks})
            self._begin(self.x._like(run_chain(self.schedule, self.tasks, self.x._local)))
        return self.x

    def eagerly(self, run: Callable[[Any], Any]) -> None:
        self._begin(run(self.result()))

    def transform(self, modules: Sequence[nn.Module]) -> None:
        for module in _flattened(modules):
            norm = module.module if type(module) is pyg.BatchNorm else module
            if self.stretch is None and self.recompute:  # As under `tensor`, dropout included.
                self.eagerly(partial(recomputed, [module]))
            elif self.stretch is None or any(map(has_hooks, module.modules())):
                self.eagerly(module)
            elif type(module) is nn.Dropout:
                self.stretch.add_dropout(module)
            elif type(norm) is nn.BatchNorm1d and len(self.x) > 1:
                self._normalize(module, norm)
            elif _is_row_wise(module):
                self.stretch.add_module(module)
            else:
                self.eagerly(module)
            if type(module) is Transform:  # A decoupled layer, whose T task ends here.
                ranks, self.layer = self._group(False), self.layer + 1
                if self.stretch is not None and ranks != self._group(False):
                    self._close(ranks)

    def _normalize(self, module: nn.Module, norm: nn.BatchNorm1d) -> None:
        """Statistics need all rows, so the tasks before them must have run."""
        assert self.stretch is not None
        if norm.training or norm.running_mean is None:
            if not self.recompute:
                return self.eagerly(module)
            if self.tasks:
                self.result()
        return self.stretch.add_norm(norm)

    def convolve(
        self, conv: Any, graph: Any, values: Tensor | None, hops: int, teleport: float, alone: bool
    ) -> bool:
        """Adds a layer if it can be added. With `alone`, its P task is the chain's only one."""
        ranks = self.placement.propagators if alone else self._group(True)
        added = False
        if self.stretch is not None and hops and not any(map(has_hooks, conv.modules())):
            add = {TPGCNConv: self._gcn, TPGATConv: self._attention, TPGATv2Conv: self._attention}
            if type(conv) in add:
                added = add[type(conv)](conv, Side(ranks, True), graph, values, hops, teleport)
        self.layer += 1
        return added

    def _group(self, propagates: bool) -> range:
        side = self.placement.propagators if propagates else self.placement.transformers
        return self.placement.group_of(side, self.layer, self.layers)

    def _sample(self) -> Tensor:
        """The result so far, for no nodes. A wrong width fails here, on all ranks."""
        assert self.stretch is not None
        steps = self.stretch.steps
        with torch.no_grad():
            return through(steps, self.closed, 0, [t for step in steps for t in step.tensors])

    def _stand_in(self) -> NodeTensor:
        """Has the shape of the result so far, for a layer's checks."""
        sample, rows = self._sample(), self.x._rows
        return NodeTensor(sample.new_empty(1, 1).expand(rows.count, sample.size(1)), rows)

    def _close(self, ranks: range) -> None:
        """Makes a T task of the steps so far."""
        assert self.stretch is not None
        if steps := self.stretch.steps:
            self.closed, self.stretch = self._sample(), _Stretch(self.x)
            recomputes, self.frugal = self.recompute and len(steps) > self.frugal, 0
            run = partial(_recomputing if recomputes else through, steps)
            tensors = [tensor for step in steps for tensor in step.tensors]
            self.tasks.append(Transforms(Side(ranks), self.closed, tensors, run))

    def _propagate(self, task: Task) -> None:
        self.tasks.append(task)
        self.closed = task.out

    def _step(self, run: Callable[..., Tensor], *tensors: Tensor, saves: bool = True) -> None:
        assert self.stretch is not None
        self.frugal += not saves
        self.stretch.steps.append(Step(run, self.stretch._shared(*tensors)))

    def _add_bias(self, bias: Tensor | None) -> None:
        if bias is not None:
            self._step(lambda block, _, bias: block + bias, bias, saves=False)

    def _gcn(
        self, conv: Any, side: Side, graph: Any, weight: Any, hops: int, teleport: float
    ) -> bool:
        x, given = self._stand_in(), graph if is_matrix(graph) else weight
        learned = given is not None and torch.is_grad_enabled() and _learns(given)
        if learned or conv._obstacle(x) or not is_simple_linear(conv.lin):
            return False
        operator = conv.propagator._on_backend(normalized(conv, x, graph, weight, conv.improved))
        if operator.requires_grad and torch.is_grad_enabled():
            return False
        with Agreement(x._rows.group, type(conv).__name__, defer=True) as agreement:
            agreement.require({"the settings": (hops, teleport, operator.dtype)})
            require_edges(operator, x, x._rows.group.rank in side.ranks)
        narrow = x.size(1) < conv.out_channels and conv.lin.bias is None
        lin: Any = (
            lambda block, _, *weights: dense.linear(block, *weights),
            *conv.lin.parameters(),
        )
        # Propagating the data itself would hand the P ranks the input features.
        later = narrow and can_reorder(conv.lin, x, operator.dtype) and self.layer > 0
        if not later:
            self._step(*lin)
        self._close(self._group(False))
        if self.tasks and self.tasks[-1].side.by_columns:  # Two P tasks need rows between them.
            self._step(lambda block, _: block, saves=False)
            self._close(self._group(False))
        self._propagate(Multiply(side, self.closed, operator, hops, teleport, self.recompute))
        if later:
            self._step(*lin)
        self._add_bias(conv.bias)
        return True

    def _attention(
        self, conv: Any, side: Side, graph: Any, features: Any, hops: int, teleport: float
    ) -> bool:
        x, heads, count = self._stand_in(), conv.heads, len(side.ranks)
        by_heads = heads % count == 0 and (count == 1 or self.placement.scores == "auto")
        plain = features is None and conv.res is None and all(map(is_simple_linear, conv._maps()))
        if not (by_heads and plain) or conv._attention_obstacle(x, graph, None, False):
            return False
        group, p = x._rows.group, conv.dropout if conv.training else 0.0
        if not 0 <= p <= 1:
            return False  # The layer words the error.
        edges = conv._inputs(x, x).edges(graph, None, conv.flow)
        with Agreement(group, type(conv).__name__, defer=True) as agreement:
            settings = (conv.add_self_loops, conv.negative_slope, p, hops, teleport)
            agreement.require({"the settings": settings})
        projection, sample = _Projection(conv), self._sample()
        with torch.no_grad():
            parts, roles = projection.parts(sample)
        named = projection.used()

        def project(block: Tensor, _: int, *tensors: Tensor) -> Tensor:
            given = dict(zip(named, tensors, strict=True))
            return functional_call(projection, given, block, tie_weights=False)

        self._step(project, *named.values())
        self._close(self._group(False))
        att = conv._score_weights(group, with_features=False)[0]
        out = parts[0].flatten(1).to(torch.promote_types(parts[0].dtype, att.dtype))
        self._propagate(
            Attend(
                side, self.closed, out, att, [part.size(2) for part in parts], roles, edges,
                conv.add_self_loops, float(conv.negative_slope),
                (p, draw_key()) if p else None, hops, teleport,
            )
        )  # fmt: skip
        if not conv.concat and heads > 1:
            self._step(lambda block, _: block.unflatten(1, (heads, -1)).mean(1), saves=False)
        self._add_bias(conv.bias)
        return True


def _learns(x: Any) -> bool:
    return x.requires_grad() if callable(x.requires_grad) else x.requires_grad


def _recomputing(steps: list[Step], block: Tensor, row: int, tensors: Sequence[Tensor]) -> Tensor:
    return Blocks(steps, row)(block, tensors)


class _Projection(nn.Module):
    """An attention layer's T task: its values and keys, side by side within each head."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv

    def used(self) -> dict[str, Tensor]:
        conv = self.conv
        scoring = [conv.att_src, conv.att_dst] if type(conv) is TPGATConv else []
        used = {id(p) for p in [*scoring, *(p for lin in conv._maps() for p in lin.parameters())]}
        return {  # A map that serves twice is listed once, or torch would not restore it.
            name: parameter
            for path, module in self.named_modules()
            for name, parameter in module.named_parameters(path, False)
            if id(parameter) in used
        }

    def parts(self, x: Tensor) -> tuple[list[Tensor], list[int]]:
        """The distinct tensors among the values and the keys, and which is which."""
        three = self.conv._project(x, x, len(x))
        found = {id(part): part for part in three}
        return list(found.values()), [list(found).index(id(part)) for part in three]

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(self.parts(x)[0], 2).flatten(1)
