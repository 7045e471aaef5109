"""Runs a container's modules under a budget: T tasks by row blocks, P tasks by column blocks.

Only what lies between a T task and a P task is ever whole. It stays in memory while the budget
has room for it and for the gradients that are still to come, and goes to a scratch file otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...distributed.agreement import Agreement
from ...storage.streamed import stowed, streams
from ...tensor import NodeTensor
from ..base import add_bias, can_reorder, has_hooks
from ..constant import WIDER
from ..gcn import TPGCNConv, normalized
from .recompute import recomputed
from .transform import Bias

# The result, that of the step before, the rows that the loss reads, and two gradients.
RESULT_COPIES = 4.5
_kept: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()  # See `_reuse`.


def has_budget(x: Any) -> TypeGuard[NodeTensor]:
    return isinstance(x, NodeTensor) and x._rows.budget is not None and x.dim() == 2


class Streaming:
    """The T tasks that have not run yet, and their input. It is driven as a `Line` is."""

    def __init__(self, x: NodeTensor, container: nn.Module) -> None:
        budget, group = x._rows.budget, x._rows.group
        assert budget is not None
        self.x: Any = x
        self.pending: list[nn.Module] = []
        self.column = max(x._rows.counts) * x.itemsize
        self.out = self.column * _last_width(container)
        self.spare = int(self.out * (RESULT_COPIES if torch.is_grad_enabled() else 2))
        with Agreement(group, "DecoupledSequential"):
            budget.require_in_all(
                budget.fixed + self.spare,
                "the model's result and its gradients",
                "More ranks divide them",
            )
        # All ranks decide alike, since the number of exchanges depends on it.
        self.free = min(free for (free,) in group.share(budget.free))

    def _spills(self, width: int, saved: bool) -> bool:
        """Whether an activation goes to a file. A `saved` one lives until backward."""
        size = self.column * width
        kept = size if saved and torch.is_grad_enabled() else 0
        if max(4 * size + self.out, kept + self.spare) > self.free:
            return True
        self.free -= kept
        return False

    def _run(self, saved: bool) -> Any:
        modules, self.pending = self.pending, []
        return recomputed(modules, self.x, lambda width: self._spills(width, saved))

    def transform(self, modules: Sequence[nn.Module]) -> None:
        self.pending += modules

    def eagerly(self, run: Callable[[Any], Any]) -> None:
        self.x = run(self._run(saved=True))

    def convolve(
        self, conv: Any, graph: Any, weight: Tensor | None, hops: int, teleport: float, alone: bool
    ) -> bool:
        """Runs a GCN layer with its linear map and its bias inside the T tasks beside it."""
        plain = type(conv) is TPGCNConv and not any(map(has_hooks, conv.modules()))
        if not (plain and hops) or conv._obstacle(self.x):
            return False
        bias = [] if conv.bias is None else [Bias(conv.bias)]
        widens = conv.lin.weight.size(1) < conv.out_channels and conv.lin.bias is None
        movable = can_reorder(conv.lin, self.x, None if weight is None else weight.dtype)
        if movable and self._reuse(conv, graph, weight, hops, teleport):
            self.pending = [conv.lin, *bias]
            return True
        later = widens and movable
        self.pending += [] if later else [conv.lin]
        z, self.x = self._run(saved=False), None
        operator = normalized(conv, z, graph, weight, conv.improved)
        spills = self._spills(z.size(1), saved=True)
        self.x = conv.propagator._multiply([operator] * hops, z, teleport, spills=spills)
        self.pending = [conv.lin] * later + bias
        return True

    def _reuse(self, conv: Any, graph: Any, weight: Any, hops: int, teleport: float) -> bool:
        """Propagates the input features, if they are constant, once: the result stays in a file.

        A tensor in a file cannot change, since an edit brings it into memory for good.
        """
        x, learns = self.x, torch.is_grad_enabled() and conv.lin.weight.requires_grad
        fits = conv.lin.bias is None and x.size(1) <= WIDER * conv.out_channels
        if self.pending or x.requires_grad or not (learns and fits and conv.propagator.reuse):
            return False
        operator, own = normalized(conv, x, graph, weight, conv.improved), x._local
        constant = streams(own) and not own.source.maps and not operator.requires_grad
        state = (operator.identity, (hops, teleport, conv.propagator))
        last = _kept.get(own.source) if constant else None
        known = last is not None and last[0] is state[0] and last[1] == state[1]
        found = x._rows.group.share(constant, known)
        if not all(constant for constant, _ in found):
            return False
        if not all(known for _, known in found):
            _kept.pop(own.source, None)
            out = conv.propagator._multiply([operator] * hops, x, teleport, spills=True)
            _kept[own.source] = (*state, stowed(out._local, x._rows.budget))
        self.x = NodeTensor(_kept[own.source][2], x._rows, x._history)
        return True

    def result(self) -> Any:
        x, pending = self.x, self.pending
        in_file = isinstance(x, NodeTensor) and streams(x._local)
        if not in_file and len(pending) == 1 and isinstance(pending[0], Bias):
            return add_bias(x, pending[0].bias)
        return recomputed(pending or [nn.Identity()] * in_file, x)


def _last_width(container: nn.Module) -> int:
    """The width of the result, as far as the modules state it."""
    for module in reversed(list(container.children())):
        if isinstance(module, nn.Sequential) and (inner := _last_width(module)):
            return inner
        width = getattr(module, "out_channels", None) or getattr(module, "out_features", None)
        if isinstance(width, int):
            return width * (getattr(module, "heads", 1) if getattr(module, "concat", 0) else 1)
    return 0
