"""`NodeTensor`: a tensor that means all rows and stores this rank's.

The object that users hold has the whole tensor's shape and no storage. Operations reach
`__torch_function__`, where a rule runs them on the stored rows, which carry the autograd graph.

A custom `autograd.Function` bypasses that, and attaches itself to the outer object. So the outer
object is in the graph as well: `_Link` leads from it to the stored rows, and `_Adopt` back. The
Function then gets `NodeTensor`s in forward and in backward, which mean what it expects.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import collectives
from ..distributed.agreement import Agreement, hash_of
from ..distributed.layout import Layout
from ..distributed.ledger import Changing
from ..kernels.eager import eager
from ..kernels.memory import are_aliases
from ..storage.streamed import in_memory, streams
from .dispatch import DividedTensor
from .workers import pickled_refusal, refuse_in_worker


class NodeTensor(DividedTensor):
    """A tensor of shape `[N, ...]` whose rows are divided among the ranks.

    Use it as the whole tensor: `shape` is the whole shape, and indices are global node ids.
    Operations that treat each row alone run on the stored rows and give a `NodeTensor`. Losses,
    reductions and indexing move little data. Any other operation gathers the rows and gives a
    plain tensor. All ranks must run the same operations; printing never communicates.

    `FeatureSlicedData.from_data` makes these. They are not built directly.
    """

    _rows: Layout
    _stored: Tensor
    _origin: int  # A hash of the data, operations and Python numbers that it was computed from.
    _edits: list[int]  # One such hash for the writes to its memory, shared with its aliases.
    _parent: NodeTensor | None  # What it is a view of.
    _node: Any  # The outer object's `grad_fn`, as last seen.
    _linked_at: int  # The version of the stored rows at that time.
    _dropped = False  # Whether dropout made it, so that the next step will bring other values.

    def __new__(cls, stored: Tensor, rows: Layout, history: int = 0) -> NodeTensor:
        assert stored.size(0) == rows.count, "the stored rows do not fit the layout"
        shape = (rows.total, *stored.shape[1:])
        if rows.budget is not None:  # By the largest share, so that all ranks decide alike.
            rows.budget.admit(stored, max(rows.counts) * stored.shape[1:].numel() * stored.itemsize)
        self = _compat.make_wrapper(cls, shape, dtype=stored.dtype, device=stored.device)
        self._rows, self._stored, self._origin, self._edits = rows, stored, history, [0]
        self._parent = self._node = None
        if stored.requires_grad and torch.is_grad_enabled():
            self._link()
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @eager
    def local(self) -> Tensor:
        """The stored rows, as a plain tensor that shares their memory. Differentiable."""
        return collectives.release(self._local, self._rows.group)

    @eager
    def full(self) -> Tensor:
        """A plain copy of the whole tensor. Differentiable. Every rank must call it."""
        whole = self._gather("full")
        if self._rows.group.size > 1:
            return whole
        return in_memory(whole, "full") if streams(whole) else whole.clone()

    def _gather(self, name: str) -> Tensor:
        refuse_in_worker(self._rows.group)
        with Agreement(self._rows.group, name) as agreement:
            agreement.require(self._facts())
        return collectives.gather(self._local, self._rows)

    def _facts(self, role: str = "the NodeTensor") -> dict[str, Any]:
        """What ranks must agree on before they exchange its rows."""
        local, history = self._local, Changing(f"fingerprint {self._history:x}")
        return {
            f"the shape of {role}": (self._rows.signature, *local.shape[1:], local.dtype),
            f"whether {role} needs a gradient": local.requires_grad and torch.is_grad_enabled(),
            f"the data, operations or Python numbers that {role} comes from (for a step that "
            "depends on the rank, call .full() or .local() first)": history,
        }

    @property
    def _history(self) -> int:
        """A hash that is equal on ranks that computed this tensor in the same way."""
        return self._origin ^ self._edits[0]

    def _like(
        self, stored: Tensor, rows: Layout | None = None, history: int | None = None
    ) -> NodeTensor:
        """A `NodeTensor` made from this one, whose memory it may share."""
        out = NodeTensor(stored, rows or self._rows, self._history if history is None else history)
        if are_aliases(stored, self._stored):
            out._edits, out._origin = self._edits, out._origin ^ self._edits[0]
            out._parent = self if _compat.is_view(stored) else None
        return out

    @eager
    def set_(self, *args: Any, **kwargs: Any) -> NodeTensor:
        """Only as `set_(tensor)`, with the same shape. torch does not dispatch this method."""
        if kwargs or len(args) != 1 or not isinstance(args[0], Tensor):
            raise RuntimeError("'set_' on a NodeTensor takes one tensor of the same shape")
        self.data = args[0]
        return self

    def _own_gradient(self, grad: Tensor) -> Tensor:
        """The stored rows' share of a gradient for the whole tensor."""
        return _own_gradient(grad, self._rows)

    @property
    def _local(self) -> Tensor:
        """The stored rows, after their autograd graph has caught up with the outer object's."""
        with _compat.DisableTorchFunctionSubclass():
            node = self.grad_fn
        if node is not self._node and node is not None:
            with torch.enable_grad():
                self._stored = _Adopt.apply(self)
            self._link()
        elif node is not None and self._linked_at != self._stored._version:
            node.stale = not self._stored.is_leaf
            self._link()
        return self._stored

    def _link(self) -> None:
        with _compat.DisableTorchFunctionSubclass():
            self._node = None
            if not self._stored.requires_grad or torch.is_inference_mode_enabled():
                Tensor.detach_(self)
                return
            with torch.enable_grad():
                _Link.apply(self._stored, [self])
            self._node = self.grad_fn
        self._linked_at = self._stored._version

    def _written(self, history: int) -> None:
        """To be called after the stored rows were changed in place."""
        self._edits[0] = hash_of((self._edits, history))
        self._relink_after_write()

    def _relink_after_write(self) -> None:
        if not self._stored.is_inference():
            with _compat.DisableTorchFunctionSubclass():
                torch.autograd.graph.increment_version(self)
            if self._stored.requires_grad and torch.is_grad_enabled():
                self._link()
            else:
                self._linked_at = self._stored._version
        if self._parent is not None:
            self._parent._relink_after_write()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        rows, group = self._rows, self._rows.group
        own = f"{rows.count} rows" if rows.positions else f"rows {rows.own.start}:{rows.own.stop}"
        return (
            f"NodeTensor(shape={list(self.shape)}, {own} on rank "
            f"{group.rank} of {group.size}:\n{self._stored})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> NodeTensor:
        out = self._like(copy.deepcopy(self._local, memo))
        if isinstance(self, torch.nn.Parameter):
            out._is_param = True
        return out

    def __copy__(self) -> NodeTensor:
        return self._like(self._local)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as the whole plain tensor, so every rank must take part."""
        if refusal := pickled_refusal(self._rows.group):
            return refusal
        whole = self.detach().full()  # type: ignore[attr-defined]
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(whole, self.requires_grad).__reduce_ex__(protocol)
        return whole.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _own_gradient(grad: Tensor, rows: Layout) -> Tensor:
    if not isinstance(grad, NodeTensor):
        return collectives.scatter_mean(grad, rows)
    if grad._rows == rows:
        return grad._local
    return collectives.shard(grad._gather("backward"), rows)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stored: Tensor, outer: list[NodeTensor]) -> NodeTensor:
        ctx.rows, ctx.stale = outer[0]._rows, False
        return outer[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        if ctx.stale:
            raise RuntimeError(
                "A NodeTensor went into a custom autograd.Function and was changed in place "
                "through another view of its memory. Pass the Function a clone()"
            )
        return _own_gradient(grad, ctx.rows), None


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outer: NodeTensor) -> Tensor:
        ctx.rows, ctx.adopts = outer._rows, True
        return outer._stored.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NodeTensor:
        return NodeTensor(grad, ctx.rows)
