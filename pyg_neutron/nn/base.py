"""What all `TP*` layers share: when to leave a call to PyG's own code, and how."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial, wraps
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import Linear, MessagePassing, aggr

from .. import _compat
from ..engine import ChunkedPropagator, Inputs
from ..kernels import dense, readings
from ..kernels.eager import eager
from ..tensor import NodeTensor, group_of
from ..tensor.rules.call import leaves
from . import fallback

FEW_ROWS = 1 << 14
SWAPS: dict[type, type] = {}  # From a PyG layer to ours.
_STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
]
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}


class TPLayer(MessagePassing):
    """A mixin that stands before the PyG layer among a `TP*` layer's bases.

    It adds no state that `__init__` must set, so `parallelize` need only change a module's class.
    """

    propagator = ChunkedPropagator()
    _pyg: ClassVar[Any]
    _reductions: ClassVar[tuple[str, ...]] = ("sum",)

    def __init_subclass__(cls, replaces: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls) and cls.__module__.startswith(f"{__package__}."):
            cls.forward = eager(_reading_once(cls.forward))
        if replaces is not None:
            cls._pyg, SWAPS[replaces] = replaces, cls

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG takes the parent's generated `propagate` for the original, but it knows no masks."""
        super()._set_jittable_templates(raise_on_error)
        if getattr(self._orig_propagate, "__module__", "").endswith("_propagate"):
            type(self)._orig_propagate = MessagePassing.propagate

    @property
    def _reduce(self) -> str | None:
        return _REDUCTIONS.get(type(self.aggr_module))

    def _obstacle(self, features: Any) -> str | None:
        """Why the kernels cannot stand in for PyG's message passing, if they cannot."""
        for step in _STEPS:
            if step in self.__dict__ or getattr(type(self), step) is not getattr(self._pyg, step):
                return f"its own '{step}'"
        own = type(self).__mro__[: type(self).__mro__.index(TPLayer)]
        if any(_defines_propagate(holder) for holder in (self, *own)):
            return "its own 'propagate'"
        if self.explain:
            return "an explanation in progress"
        if _compat.is_transforming() or torch.jit.is_tracing() or torch.compiler.is_exporting():
            return "a trace, an export or a torch.func transform"
        aggregation = self.aggr_module
        hooked = aggregation is not None and (
            aggregation._forward_hooks or aggregation._forward_pre_hooks
        )
        if hooked or any(getattr(self, hooks) for hooks in _HOOKS):
            return "message passing hooks"
        if self._reduce not in self._reductions:
            return f"aggr={self.aggr!r}"
        if isinstance(features, tuple | list) and self.flow != "source_to_target":
            return "a pair of features with flow='target_to_source'"
        for x in leaves(features):
            if (
                isinstance(x, Tensor)
                and (x.dim() != 2 or self.node_dim not in (0, -2))
                and x.is_floating_point()
            ):
                return f"features of shape {list(x.shape)} with node_dim={self.node_dim}"
        return None

    def _inputs(self, x: Tensor, x_dst: Tensor | None) -> Inputs:
        parameters = [] if group_of(x, x_dst).size == 1 else fallback.whole_parameters(self)
        return Inputs(type(self).__name__, x, x_dst, parameters)

    def _with_pyg(self, reason: str, *args: Any) -> Any:
        run = partial(self._pyg.forward, self, *fallback.gather_for(self, reason, args))
        return fallback.finish(self, args, run, run())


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
    return x._local if isinstance(x, NodeTensor) else x if isinstance(x, Tensor) else None


def _defines_propagate(holder: Any) -> bool:
    """PyG puts a generated `propagate` on every class, and a bound original on some modules."""
    found = vars(holder).get("propagate")
    function = getattr(found, "__func__", found)
    generated = getattr(function, "__module__", "").endswith("_propagate")
    return found is not None and not generated and function is not MessagePassing.propagate


def swap_layers(model: Module) -> None:
    """Only PyG's own classes are swapped: a subclass may have changed anything."""
    for module in model.modules():
        if type(module) in SWAPS:
            module.__class__ = SWAPS[type(module)]
        elif isinstance(module, MessagePassing) and not isinstance(module, TPLayer):
            fallback.watch(module)


def as_pair(x: Any) -> tuple[Any, Any]:
    """The features of the sources and of the targets."""
    return (x[0], x[1]) if isinstance(x, tuple | list) else (x, x)


def is_small(x: Any) -> TypeGuard[NodeTensor]:
    """Whether `x` is all here, and so short that dispatch would cost as much as the work."""
    rows = x._rows if isinstance(x, NodeTensor) else None
    return rows is not None and rows.group.size == 1 and rows.total < FEW_ROWS and not rows.budget


def has_hooks(module: Module) -> bool:
    """Lazy modules have one until their first call."""
    own = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    return (
        any(own)
        or "forward" in vars(module)
        or bool(torch.nn.modules.module._has_any_global_hook())
    )


def is_simple_linear(lin: Module) -> bool:
    """Whether calling `lin` is `F.linear` and nothing else."""
    return type(lin) in (Linear, torch.nn.Linear) and not has_hooks(lin)


def transform(lin: Any, x: Tensor) -> Tensor:
    """`lin(x)`."""
    return dense.linear(x, lin.weight, lin.bias) if is_simple_linear(lin) else lin(x)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The half type that autocast would give a linear map of `x`, if any."""
    device = x.device.type
    if x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return None
    return torch.get_autocast_dtype(device)


def can_reorder(
    lin: Module, x: Tensor, weights: torch.dtype | None, autocasts: Container[torch.dtype] = ()
) -> bool:
    """Whether `lin` may change places with a propagation, which is cheaper on the narrower side.

    Half types could overflow in between. `autocasts` are those that the caller can deal with.
    """
    half, dtype = autocast_dtype(x), x.dtype
    return (
        is_simple_linear(lin)
        and x.layout == torch.strided
        and (half is None or half in autocasts)
        and (dtype in (torch.float32, torch.float64) or dtype == half == torch.bfloat16)
        and torch.promote_types(dtype, weights or dtype) == dtype
    )


def with_late_bias(out: Tensor, lin: Any) -> Tensor:
    """Ends a `lin` whose weight was applied before the propagation that gave `out`."""
    if (half := autocast_dtype(out)) is None:
        return add_bias(out, lin.bias)
    return add_bias(out.to(half), None if lin.bias is None else lin.bias.to(half))


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """For an `out` that nothing else refers to."""
    if bias is None:
        return out
    return out.add_(bias) if out.dtype == bias.dtype else out + bias
