"""`TPLayer`: a layer lowers itself to steps, or leaves the call to PyG's own code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing, aggr
from torch_geometric.typing import Adj, Size

from .. import _compat
from ..distributed import notes
from ..engine import ChunkedPropagator
from ..engine.executor import Executor
from ..engine.inputs import LayerGraph
from ..engine.steps import CallModule, Step
from ..kernels import readings
from ..kernels.eager import eager
from ..tensor import NodeTensor, layout_like, layout_of, local_of
from ..tensor.node_view import NodeView
from ..tensor.parameters import advise_on_tables
from ..tensor.rules.call import leaves
from ..tensor.rules.gathering import without_view
from . import fallback, watching
from .cache import hand_to_pyg
from .passing import is_generated, overrides, reach

FEW_ROWS = 1 << 14  # Below this, one rank runs the steps on plain tensors, to save dispatch.
SWAPS: dict[type, type] = {}  # From a PyG layer to ours.
_STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}


class PrintsAsPyG:
    """A `TP*` layer prints as PyG's does, so `parallelize` leaves a model's `repr` as it was."""

    def __repr__(self) -> str:
        text, kind = super().__repr__(), type(self)
        theirs = next((pyg for pyg, ours in SWAPS.items() if ours is kind), kind)
        return text.replace(kind.__name__, theirs.__name__, 1)


class TPLayer(PrintsAsPyG, MessagePassing):
    """A mixin that stands before the PyG layer among a `TP*` layer's bases.

    A subclass has PyG's `forward`, which calls `_run`, and `_lower`, which holds its maths. It adds
    no state that `__init__` must set, so `parallelize` need only change a module's class.
    """

    propagator = ChunkedPropagator()
    _pyg: ClassVar[Any]
    _reductions: ClassVar[tuple[str, ...]] = ("sum",)
    _joins_chains = True  # Whether a container may take its steps in place of calling it.
    _executor: Callable[..., Executor] = Executor  # The planner gives its copies another.

    def __init_subclass__(cls, replaces: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls) and cls.__module__.startswith(f"{__package__}."):
            cls.forward = eager(_reading_once(cls.forward))
        if replaces is not None:
            cls._pyg, SWAPS[replaces] = replaces, cls

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Restores the general `propagate` as the original, which PyG uses for explanations.

        PyG would take the one that it generated for the parent class, which applies no edge masks.
        """
        super()._set_jittable_templates(raise_on_error)
        if getattr(self._orig_propagate, "__module__", "").endswith("_propagate"):
            type(self)._orig_propagate = MessagePassing.propagate

    @property
    def _reduce(self) -> str | None:
        return _REDUCTIONS.get(type(self.aggr_module))

    @property
    def _hops(self) -> int:
        return 1

    def _prunes(self, x: Tensor, *arguments: Any) -> bool:
        """Whether its steps can run on some targets of a receptive field, for a matrix like `x`."""
        is_stateless = self._joins_chains and not getattr(self, "cached", False)
        return (
            is_stateless and self.flow == "source_to_target" and not self._obstacle(x, *arguments)
        )

    def _lower(self, x: Any, *arguments: Any) -> list[Step]:
        """The steps of a call of `forward`. Only the shape and the type of `x` count."""
        raise NotImplementedError

    def _graph(
        self, x: Any, edge_index: Adj, edge_weight: Tensor | None = None, size: Size = None
    ) -> LayerGraph:
        """The graph of this call, as the steps refer to it. The executor binds it later."""
        source, target = as_pair(x)
        name = None if target is None else "x" if target is source else "x_dst"
        arguments = (edge_index, edge_weight, self.flow, size)
        return LayerGraph(type(self).__name__, self.propagator, *arguments, name, self)

    def _run(self, x: Any, *arguments: Any) -> Tensor:
        if reason := self._obstacle(x, *arguments):
            return self._with_pyg(reason, x, *arguments)
        return self._execute(self._lower(x, *arguments), x)

    def _execute(self, steps: Sequence[Step], x: Any, **others: Tensor) -> Tensor:
        """Runs the steps on `x`. `others` are further inputs, under the names that steps read."""
        source, target = as_pair(x)
        notes.note(notes.FUSED)
        if not isinstance(source, NodeTensor):
            advise_on_tables(self, [source])
        values = {"x": source, **{name: without_view(x, name) for name, x in others.items()}}
        if target is not None and target is not source:
            values["x_dst"] = target
        is_small = all(map(_is_small, values.values()))
        if is_small := is_small and not any(isinstance(step, CallModule) for step in steps):
            values = {name: local_of(value) for name, value in values.items()}
        executor = self._executor(values)
        executor.add(steps)
        out = executor.result()
        if not is_small:
            return out
        return NodeTensor(out, layout_like(layout_of(source).group, len(out), target, source))

    def _obstacle(self, x: Any, *arguments: Any) -> str | None:
        """Why steps cannot stand in for PyG's message passing in this call, if they cannot."""
        for step in _STEPS:
            if step in self.__dict__ or getattr(type(self), step) is not getattr(self._pyg, step):
                return f"its own '{step}'"
        subclasses = type(self).__mro__[: type(self).__mro__.index(TPLayer)]
        written = [vars(kind).get("propagate", MessagePassing.propagate) for kind in subclasses]
        is_stock = all(
            f is MessagePassing.propagate or is_generated(f, "propagate") for f in written
        )
        if not is_stock or overrides(self, "propagate"):
            return "its own 'propagate'"
        if self.explain:
            return "an explanation in progress"
        if _compat.is_traced():
            return "a trace, an export or a torch.func transform"
        aggregation = self.aggr_module
        is_hooked = aggregation is not None and _compat.has_forward_hooks(aggregation)
        if is_hooked or _compat.has_message_hooks(self):
            return "message passing hooks"
        if self._reduce not in self._reductions:
            return f"aggr={self.aggr!r}"
        if isinstance(x, tuple | list) and self.flow != "source_to_target":
            return "a pair of features with flow='target_to_source'"
        for side in leaves(x):
            own = local_of(side)
            if isinstance(side, NodeView):
                return f"features whose nodes lie along axis {side.axis}"
            is_other = isinstance(own, Tensor) and (own.dim() != 2 or self.node_dim not in (0, -2))
            if is_other and own.is_floating_point():
                return f"features of shape {list(side.shape)} with node_dim={self.node_dim}"
        return None

    def _with_pyg(self, reason: str, *args: Any) -> Any:
        """PyG's own `forward`, whose `propagate` is divided like that of any other layer."""
        reach(self)
        hand_to_pyg(self)
        if _compat.is_transforming() or self.explain or _compat.has_message_hooks(self):
            run = partial(self._pyg.forward, self, *fallback.gather_for(self, reason, args))
        else:
            run = partial(self._pyg.forward, self, *args)
        watching.enter(self)
        try:
            result = run()
        finally:
            watching.leave(self)
        return watching.finished(self, args, run, result)


def _reading_once(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Lets the layers of one training step share what they read from a GPU."""

    @wraps(forward)
    def run(self: TPLayer, *args: Any, **kwargs: Any) -> Any:
        x = _first_rows(args[0] if args else kwargs.get("x"))
        if x is None or x.is_cpu or not torch.is_grad_enabled() or _compat.is_transforming():
            return forward(self, *args, **kwargs)
        return readings.call_layer(self, x, lambda: forward(self, *args, **kwargs), _first_rows)

    return run


def _first_rows(value: Any) -> Any:
    """The stored rows of a tensor, or of the first in a pair. `None` for anything else."""
    x = value[0] if isinstance(value, tuple | list) and value else value
    return local_of(x) if isinstance(x, Tensor) else None


def swap_layers(model: Module, watches: bool = True) -> None:
    """Gives PyG's layers their `TP*` classes. With `watches`, other layers get hooks.

    Only PyG's own classes are swapped, because a subclass may have changed anything.
    """
    for module in model.modules():
        if type(module) in SWAPS:
            module.__class__ = SWAPS[type(module)]
        elif watches and isinstance(module, MessagePassing) and not isinstance(module, TPLayer):
            watching.watch(module)


def as_pair(x: Any) -> tuple[Any, Any]:
    """The features of the sources and of the targets."""
    return (x[0], x[1]) if isinstance(x, tuple | list) else (x, x)


def _is_small(x: Tensor) -> bool:
    """Whether `x` is all here, and so short that dispatch would cost as much as the work."""
    rows = layout_of(x) if isinstance(x, NodeTensor) else None
    return rows is not None and rows.group.size == 1 and rows.total < FEW_ROWS and not rows.budget
