"""`Deferred`: a tensor on edges or targets that has a shape, but no values yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ... import _compat
from ...ops.expressions import Expression
from ..inputs import Untraceable

if TYPE_CHECKING:
    from .trace import Trace


@dataclass(eq=False)
class Memory:
    """Stands for a deferred tensor's storage. Views of one tensor share this object."""

    # Whether a real tensor has this memory too, so that a write would have to reach that.
    is_foreign: bool = False


class Deferred(Tensor):
    """Stands for the whole tensor that PyG would have computed. `expression` says how."""

    precedes_node_tensors = True
    _dispatch: Callable[[Any, Any, Any], Any]  # Set by `rules`, which depends on this module.

    owner: Trace
    expression: Expression
    memory: Memory
    make: Callable[[], Tensor] | None  # Gives the real tensor, if that is cheaper than by blocks.
    fill: float | None  # The value of all its elements, if it was made so.
    ends: Sequence[Callable[[], Deferred]] = ()  # The rows of an `edge_index`.

    def __new__(
        cls,
        trace: Trace,
        expression: Expression,
        memory: Memory | None = None,
        make: Callable[[], Tensor] | None = None,
    ) -> Deferred:
        self = _compat.make_wrapper(
            cls, expression.shape, dtype=expression.dtype, device=trace.device
        )
        self.owner, self.expression, self.memory = trace, expression, memory or Memory()
        self.make, self.fill = make, None
        _compat.refuse_data_pointer(self)  # A compiled extension would read a null pointer.
        trace.remember(self)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        rows = f"a row for each of the {self.expression.space} along axis {self.expression.axis}"
        return f"Deferred(shape={list(self.shape)}, {self.dtype}, {rows})"

    def __format__(self, spec: str) -> str:
        return format(repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.owner.values([self], "pickle")[0].__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.owner.values([self], "deepcopy")[0].__deepcopy__(memo)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls._dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise Untraceable(f"compiled code that calls '{func.overloadpacket.__name__}'")
