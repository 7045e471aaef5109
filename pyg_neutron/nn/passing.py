"""Stands in for `propagate` and `edge_updater` of any `MessagePassing` layer.

It takes the best way that is provably right: a sparse product, blocks, edge tensors that are
divided, or at last PyG's code on gathered tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing, aggr

from .. import _compat
from ..distributed import ALONE, notes
from ..engine.inputs import Untraceable, refuse_deferred
from ..engine.messages import Deferred, Trace, as_product, as_sequences
from ..engine.messages.tile import has_budget
from ..graph import Graph
from ..kernels.eager import eager
from ..kernels.memory import is_out_of_memory
from ..storage.budget import OverBudget
from ..tensor import NodeTensor
from ..tensor.access import gathered
from ..tensor.node_view import NodeView
from ..tensor.parameters import advise_on_tables
from ..tensor.rules.call import leaves
from . import fallback
from .arguments import Arguments

# Below this many elements in a tensor on edges, one process is fastest with PyG's own code.
SMALL = 1 << 21
# Up to this many, PyG's code is tried after an error, which deferred tensors may have caused.
AFFORDABLE = 1 << 27
_OF_CODE = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)
_LINEAR = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}
_STEPS = {"propagate": ("message", "aggregate"), "edge_updater": ("edge_update",)}
_REASONS = "_neutron_reasons"
UNREAD = "_neutron_drops_alpha"  # On a layer whose running `forward` will not read `_alpha`.


class Passing:
    """A callable that a layer holds as its `propagate` or `edge_updater`, hiding the method."""

    def __init__(self, layer: MessagePassing, name: str, inner: Callable[..., Any] | None) -> None:
        """`inner` is what the layer itself held under that name, as it does while it explains."""
        self.layer, self.name, self.inner = layer, name, inner

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the method that this object hides."""
        if self.inner is not None:
            return self.inner(*args, **kwargs)
        return getattr(type(self.layer), self.name)(self.layer, *args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = leaves((args, kwargs))
        if any(map(_is_ours, given)):
            return self._call(args, kwargs)
        if torch.compiler.is_compiling() or self._is_surely_small(given):
            return self.stock(*args, **kwargs)
        return self._call(args, kwargs)

    def _is_surely_small(self, given: list[Any]) -> bool:
        """A quick test for mini-batches, where reading the arguments would cost too much."""
        graph, dim = given[0] if given else None, self.layer.node_dim
        if type(graph) is not Tensor or graph.layout != torch.strided or notes.thread.listeners:
            return False
        tensors = [x for x in given[1:] if isinstance(x, Tensor) and -x.dim() <= dim < x.dim()]
        width = max((x.numel() // max(1, min(len(x), x.size(dim))) for x in tensors), default=1)
        return graph.numel() // 2 * width < SMALL

    @eager
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_deferred(leaves((args, kwargs)))
        if reason := self._obstacle():
            return self._with_pyg(reason, args, kwargs)
        call = Arguments.of(self.layer, self.name, self._is_generated(), args, kwargs)
        if isinstance(call, str):
            return self._with_pyg(call, args, kwargs)
        if call.is_fused:  # Its `message_and_aggregate` meets the rules of any other code.
            return self.stock(*args, **kwargs)
        if call.group is ALONE:
            advise_on_tables(self.layer, call.features)
        is_small = call.elements < SMALL
        is_all_here = call.group.size == 1 and not call.divides_edges and not has_budget(call.graph)
        if call.num_edges < 2 or (is_small and is_all_here):
            notes.note(notes.WHOLE, "the graph is small")
            return self.stock(*args, **kwargs) if call.group is ALONE else self._on_whole(call)
        try:
            with _repeatable(self.layer, call.device):
                out = self._traced(call, is_small)
        except Untraceable as error:
            if error.lasts:
                vars(self.layer).setdefault(_REASONS, {})[self.name] = error.reason
            reason = error.reason
        else:
            return self._updated(call, out)
        return self._with_pyg(reason, args, kwargs)

    def _is_generated(self) -> bool:
        function = self.inner or getattr(type(self.layer), self.name)
        return is_generated(function, self.name)

    def _obstacle(self) -> str | None:
        layer = self.layer
        if _compat.is_traced():
            return "a trace, an export or a torch.func transform"
        if layer.explain:
            return "an explanation in progress"
        if _compat.has_message_hooks(layer):
            return "message passing hooks"
        if overrides(layer, self.name):
            return f"its own '{self.name}'"
        if layer.decomposed_layers > 1:
            return "decomposed_layers"
        return vars(layer).get(_REASONS, {}).get(self.name)

    def _with_pyg(self, reason: str, args: Any, kwargs: Any) -> Any:
        args, kwargs = fallback.gather_for(self.layer, reason, (args, kwargs))
        return self.stock(*args, **kwargs)

    def _on_whole(self, call: Arguments) -> Any:
        """Runs the steps on whole tensors, for a small graph on one rank or under two edges."""
        values = call.collected(_STEPS[self.name], lambda x: gathered(x, self.name))
        return self._updated(call, call.divided(self._steps([values])))

    def _traced(self, call: Arguments, is_small: bool) -> Any:
        trace = Trace(call.tile(), call.num_edges, is_small)
        try:
            return trace.finish([self._steps([call.deferred(trace, _STEPS[self.name])], trace)])
        except Untraceable:
            trace.undo_writes()
            raise
        except _OF_CODE as error:
            if call.elements > AFFORDABLE or is_out_of_memory(error) or type(error) is OverBudget:
                raise
            trace.undo_writes()
            raise Untraceable(f"an error on deferred tensors ({error!r:.80})", False) from error
        finally:
            trace.is_over = True

    def _steps(self, boxed: list[dict[str, Any]], trace: Trace | None = None) -> Any:
        """Runs `message` and `aggregate`, or else `edge_update`.

        Their arguments come in a list that is emptied here, so the caller keeps no reference to
        them.
        """
        layer, values = self.layer, boxed.pop()
        pick = layer.inspector.collect_param_data
        if self.name == "edge_updater":
            return layer.edge_update(**pick("edge_update", values))
        message = layer.message(**pick("message", values))
        if vars(layer).get(UNREAD):
            layer._alpha = None
        if trace is not None and _has_stock_aggregate(layer):
            module, axis = layer.aggr_module, layer.node_dim
            if type(module) in _LINEAR:
                out = as_product(trace, message, axis, _LINEAR[type(module)])
            else:
                out = as_sequences(trace, module, message, values["index"], axis)
            if out is not None:
                return out
        return layer.aggregate(message, **pick("aggregate", values))

    def _updated(self, call: Arguments, out: Any) -> Any:
        if self.name == "edge_updater":
            return out
        values = call.collected(["update"], lambda x: x)
        return self.layer.update(out, **self.layer.inspector.collect_param_data("update", values))


def reach(layer: MessagePassing) -> None:
    """Puts a `Passing` before each of the two methods, unless one is there."""
    for name in _STEPS:
        held = vars(layer).get(name)
        if not isinstance(held, Passing) or held.layer is not layer:
            inner = held.inner if isinstance(held, Passing) else held
            vars(layer)[name] = Passing(layer, name, inner)


def is_generated(function: Any, name: str) -> bool:
    """PyG writes a `propagate` and an `edge_updater` for each class from a template."""
    return getattr(getattr(function, "__func__", function), "__module__", "").endswith(f"_{name}")


def overrides(layer: MessagePassing, name: str) -> bool:
    """Whether the user has written this method. A generated one hides those of the bases."""
    held = vars(layer).get(name)
    function = (held.inner if isinstance(held, Passing) else held) or getattr(type(layer), name)
    function = getattr(function, "__func__", function)
    return not is_generated(function, name) and function is not getattr(MessagePassing, name)


def _has_stock_aggregate(layer: MessagePassing) -> bool:
    is_stock = getattr(layer.aggregate, "__func__", None) is MessagePassing.aggregate
    module = layer.aggr_module
    return is_stock and module is not None and not _compat.has_forward_hooks(module)


def _is_ours(x: Any) -> bool:
    return isinstance(x, (NodeTensor, NodeView, Graph, Deferred))


@contextmanager
def _repeatable(layer: MessagePassing, device: torch.device) -> Iterator[None]:
    """If the call has to start again, it does so with the same buffers and random values."""
    buffers = [(x, x.clone()) for x in layer.buffers() if type(x) is Tensor]
    on_cpu = torch.get_rng_state()
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    except Untraceable:
        for x, old in buffers:
            x.data.copy_(old)
        torch.set_rng_state(on_cpu)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu, device)
        raise
