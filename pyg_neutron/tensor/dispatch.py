"""`DividedTensor`: how a torch call on a `NodeTensor` or a `NodeView` reaches the rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


class DividedTensor(Tensor):
    """A tensor that has the whole shape but no storage, and hands every operation to `rules`."""

    # Set by `rules`, which depends on this module.
    _dispatch: Callable[[Any, Any, Any], Any]
    _dispatch_below_autograd: Callable[[Any, Any, Any], Any]

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # The deferred tensors of a traced message have this attribute, and take the call first.
        if len(types) > 1 and any(hasattr(kind, "precedes_node_tensors") for kind in types):
            return NotImplemented
        return cls._dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls._dispatch_below_autograd(func, args, kwargs or {})
