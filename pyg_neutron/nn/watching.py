"""Hooks around the `forward` of a layer that runs its own code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch_geometric.nn import FAConv, MessagePassing, TransformerConv

from .. import _compat
from ..distributed import notes
from ..kernels.eager import eager
from ..tensor import NodeTensor, layout_of
from ..tensor.access import gathered
from ..tensor.node_view import NodeView, divided_rows
from ..tensor.rules.call import leaves, map_tensors
from . import fallback
from .passing import UNREAD, reach

# These keep their weights as `_alpha`, and drop them unread unless this argument is given.
_ASKS_FOR_WEIGHTS: dict[Any, int] = {TransformerConv.forward: 3, FAConv.forward: 4}


def watch(layer: MessagePassing) -> None:
    _compat.drop_hooks(layer, (fallback._before_propagate, fallback._after_forward))
    reach(layer)
    if _before_forward not in _compat.forward_hooks(layer):
        layer.register_forward_pre_hook(_before_forward, with_kwargs=True)
        layer.register_forward_hook(_after_forward, with_kwargs=True, always_call=True)


def enter(layer: MessagePassing) -> None:
    notes.thread.layers.append(layer)


def leave(layer: MessagePassing) -> None:
    while layer in notes.thread.layers:
        notes.thread.layers.pop()


def finished(layer: MessagePassing, arguments: Any, run: Callable[[], Any], result: Any) -> Any:
    """Tensors on edges leave a layer whole, unless the user has asked for divided edges."""
    if not any(isinstance(x, NodeTensor | NodeView) for x in leaves(arguments)):
        return result
    for module in layer.modules():
        kept = vars(module)
        kept.update({name: _whole(x) for name, x in kept.items() if _is_private(x)})
    return fallback.finish(layer, arguments, run, map_tensors(_whole, result))


def _is_private(x: object) -> bool:
    """Whether `x` is a divided tensor on edges that must be gathered before the user sees it."""
    rows = divided_rows(x)
    return (
        isinstance(rows, NodeTensor)
        and bool(layout_of(rows).ends)
        and not layout_of(rows).divides_indexing
    )


def _whole(x: Tensor) -> Tensor:
    if not _is_private(x):
        return x
    advice = "Pass divide_edges=True to from_data"
    notes.note(notes.GATHERED, "a tensor on edges leaves the layer", advice, x.numel() * x.itemsize)
    return gathered(x, "propagate")


@eager
def _before_forward(layer: MessagePassing, args: Any, kwargs: Any) -> None:
    reach(layer)  # An explanation replaces `propagate`, and a shallow copy has the original's.
    if (position := _ASKS_FOR_WEIGHTS.get(getattr(layer.forward, "__func__", None))) is not None:
        asked = args[position] if len(args) > position else kwargs.get("return_attention_weights")
        vars(layer)[UNREAD] = asked is None
    enter(layer)


@eager
def _after_forward(layer: MessagePassing, args: Any, kwargs: Any, result: Any = None) -> Any:
    leave(layer)
    vars(layer).pop(UNREAD, None)
    if result is None:  # As after an exception.
        return None
    return finished(layer, (args, kwargs), lambda: layer.forward(*args, **kwargs), result)
