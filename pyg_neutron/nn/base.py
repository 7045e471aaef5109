"""What all `TP*` layers share: when to leave a call to PyG's own code, and how."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch_geometric.nn import Linear, MessagePassing, aggr

from ..distributed import Layout, NodeTensor, collectives
from ..distributed.agreement import close_on_all_ranks
from ..distributed.rules.call import leaves, map_tensors
from ..distributed.rules.gathering import whole_of
from ..distributed.rules.local import equal_on_all_ranks
from ..kernels import dense
from ..propagation import ChunkedPropagator, Inputs
from ..propagation.inputs import group_of

SWAPS: dict[type, type] = {}  # From a PyG layer to ours.
_STEPS = ("message", "aggregate", "message_and_aggregate", "update", "edge_update")
_HOOKS = [
    f"_{step}_forward_{when}hooks"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
]
_REDUCTIONS = {aggr.SumAggregation: "sum", aggr.MeanAggregation: "mean"}


class TPLayer(MessagePassing):
    """A mixin that stands before the PyG layer among a `TP*` layer's bases.

    It adds no state that `__init__` must set, so `parallelize` need only change a module's class.
    """

    propagator = ChunkedPropagator()
    _pyg: ClassVar[Any]
    _reductions: ClassVar[tuple[str, ...]] = ("sum",)
    _warned = False

    def __init_subclass__(cls, replaces: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if replaces is not None:
            cls._pyg, SWAPS[replaces] = replaces, cls

    @property
    def _reduce(self) -> str | None:
        return _REDUCTIONS.get(type(self.aggr_module))

    def _obstacle(self, *features: Any) -> str | None:
        """Why the kernels cannot stand in for PyG's message passing, if they cannot."""
        for step in _STEPS:
            if step in self.__dict__ or getattr(type(self), step) is not getattr(self._pyg, step):
                return f"its own '{step}'"
        own = type(self).__mro__[: type(self).__mro__.index(TPLayer)]
        if any(_defines_propagate(holder) for holder in (self, *own)):
            return "its own 'propagate'"
        if self.explain:
            return "an explanation in progress"
        if any(getattr(self, hooks) for hooks in _HOOKS):
            return "message passing hooks"
        if self._reduce not in self._reductions:
            return f"aggr={self.aggr!r}"
        for x in leaves(features):
            if isinstance(x, Tensor) and (x.dim() != 2 or self.node_dim not in (0, -2)):
                return f"features of shape {list(x.shape)} with node_dim={self.node_dim}"
        return None

    def _inputs(self, x: Tensor, x_dst: Tensor | None = None) -> Inputs:
        parameters = [] if group_of(x, x_dst).size == 1 else self._whole_parameters()
        return Inputs(type(self).__name__, x, x_dst, parameters)

    def _whole_parameters(self) -> list[Tensor]:
        return [p for p in self.parameters() if not is_lazy(p) and not isinstance(p, NodeTensor)]

    def _with_pyg(self, reason: str, *args: Any) -> Any:
        """PyG's `forward` on whole tensors. The rows of its result are divided again."""
        divided = [x for x in leaves(args) if isinstance(x, NodeTensor)]
        if not divided:
            return self._pyg.forward(self, *args)
        name, group = type(self).__name__, divided[0]._rows.group
        if group.size > 1 and not self._warned:
            self._warned = True
            warnings.warn(
                f"{name} cannot divide its work among the ranks because of {reason}. Every rank "
                "runs PyG's code on the whole graph",
                stacklevel=2,
            )
        equal_on_all_ranks(name, self._whole_parameters(), group)
        result = self._pyg.forward(self, *map_tensors(lambda x: whole_of(x, name), args))
        out, *extra = result if isinstance(result, tuple) else (result,)
        if equal_on_all_ranks(name, [out], group) or close_on_all_ranks(out, group):
            fitting = [x._rows for x in divided if x.size(0) == out.size(0)]
            rows = fitting[-1] if fitting else Layout.even(group, out.size(0))
            out = NodeTensor(collectives.shard(out, rows).clone(), rows)
        return (out, *extra) if extra else out


def _defines_propagate(holder: Any) -> bool:
    """PyG puts a generated `propagate` on every class, and a bound original on some modules."""
    found = vars(holder).get("propagate")
    function = getattr(found, "__func__", found)
    generated = getattr(function, "__module__", "").endswith("_propagate")
    return found is not None and not generated and function is not MessagePassing.propagate


def is_simple_linear(lin: Module) -> bool:
    """Whether calling `lin` is `F.linear` and nothing else."""
    hooks = (
        lin._forward_pre_hooks,
        lin._forward_hooks,
        lin._backward_pre_hooks,
        lin._backward_hooks,
    )
    everywhere = torch.nn.modules.module._has_any_global_hook()
    return type(lin) in (Linear, torch.nn.Linear) and not any(hooks) and not everywhere


def transform(lin: Any, x: Tensor) -> Tensor:
    """`lin(x)`."""
    return dense.linear(x, lin.weight, lin.bias) if is_simple_linear(lin) else lin(x)


def can_reorder(lin: Module, x: Tensor) -> bool:
    """Whether `lin` may change places with a propagation, which is cheaper on the narrower side."""
    return (
        is_simple_linear(lin)
        and x.layout == torch.strided
        and x.dtype in (torch.float32, torch.float64)  # Half types could overflow in between.
        and not torch.is_autocast_enabled(x.device.type)
    )


def add_bias(out: Tensor, bias: Tensor | None) -> Tensor:
    """For an `out` that nothing else refers to."""
    if bias is None:
        return out
    return out.add_(bias) if out.dtype == bias.dtype else out + bias
