"""`Trace`: one call of `propagate` or `edge_updater`, and the tensors that it has deferred."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ...distributed import notes
from ...distributed.agreement import Agreement, hash_of
from ...kernels import memory
from ...kernels.digest import digests
from ...ops.blocks import lifted
from ...ops.expressions import Expression, Space, in_order
from ...storage import Streamed
from ...tensor import NodeTensor, history_of, layout_of, local_of
from ...tensor.node_view import NodeView, divided_rows
from ...tensor.rules.call import leaves, map_tensors
from ..inputs import Untraceable
from .deferred import Deferred, Memory
from .evaluation import Evaluation
from .tile import EdgeTile, stored_version

WATCHED = 1 << 20  # Elements. In a larger weight, only the writes that torch counts are noticed.
_DEFERRABLE = (Tensor, torch.nn.Parameter, NodeTensor, NodeView, Streamed)


class Trace:
    def __init__(self, tile: EdgeTile, num_edges: int, is_small: bool) -> None:
        """A call that `is_small` draws torch's own dropout masks, as it does in one process."""
        self.tile, self.is_small, self.device = tile, is_small, tile.sample.device
        self.counts = {
            "sources": tile.sources.total,
            "targets": tile.targets.total,
            "edges": num_edges,
        }
        self.mode = _mode()
        self.history = 0  # A hash of the recorded calls, which must be equal on all ranks.
        self.trusted: set[int] = set()  # Ids of tensors that need no comparing between the ranks.
        self.stored_for: str | None = None  # The first operation that needed real edge tensors.
        self.is_over = False
        self._notes: list[notes.Note] = []
        self._deferred: list[weakref.ref[Deferred]] = []
        self._versions: dict[Expression, int] = {}
        self._first_values: dict[int, tuple[Tensor, Tensor]] = {}
        self._passed: set[Expression] = set()  # Those that were computed, but not stored.

    def remember(self, x: Deferred) -> None:
        self._deferred.append(weakref.ref(x))

    def alive(self) -> list[Deferred]:
        return [x for reference in self._deferred if (x := reference()) is not None]

    def check_mode(self, name: str) -> None:
        """Autograd knows nothing of a deferred tensor, so nothing else may rely on its graph."""
        if self.is_over:
            raise RuntimeError(
                f"This tensor was kept in a call of {self.tile.name} that failed or started again, "
                "so it has no values"
            )
        if _mode() != self.mode:
            raise Untraceable(f"'{name}' under no_grad, a custom autograd.Function or a checkpoint")

    # Inputs.

    def input(self, x: Tensor, reads: Space, axis: int = 0) -> Expression:
        """Makes `x` an input expression, with a row along `axis` for each thing that it `reads`."""
        space: Space = "edges" if reads == "sources" else reads
        found = Expression(space, axis, x.shape, x.dtype, x.requires_grad, tensor=x, reads=reads)
        if reads == "sources":
            found.shape = torch.Size(found.shape_for(self.counts["edges"]))
            found.requires_grad = x.requires_grad and torch.is_grad_enabled()
        self._versions[found] = stored_version(x)
        return found

    def watch(self, x: Tensor) -> None:
        """Keeps a copy of a small tensor, to notice writes to it and to undo them.

        torch's version counter misses writes through `.data`, and batch norm's to its statistics.
        """
        is_small = memory.is_plain(x) and x.numel() <= WATCHED and 0 not in x.stride()
        if is_small and id(x) not in self._first_values:
            self._first_values[id(x)] = (x, x.detach().clone())

    def _written(self) -> list[tuple[Tensor, Tensor]]:
        pairs = list(self._first_values.values())
        found = iter(digests([x for pair in pairs for x in pair]))
        return [pair for pair in pairs if next(found) != next(found)]

    def undo_writes(self) -> None:
        """Restores the watched tensors, before the call starts again."""
        for x, first in self._written():
            x.data = x.data.copy_(first) if x.shape == first.shape else first

    def on_edges(self, x: Tensor, end: Space, axis: int) -> Expression:
        """For each edge, the row of its source or target."""
        found = self.input(x, end, axis)
        return found if end == "sources" else self.lifted(found)

    def lifted(self, x: Expression) -> Expression:
        return lifted(x, self.counts["edges"])

    def ids(self, end: Space, make: Callable[[], Tensor]) -> Deferred:
        """One row of the `edge_index`."""
        ids = torch.arange(self.counts[end], device=self.device)
        self.trusted.add(id(ids))
        expression = self.on_edges(ids, end, 0)
        expression.names = end
        return Deferred(self, expression, Memory(is_foreign=True), make)

    def perhaps_on_rows(self, x: Any, axes: Sequence[int], space: Space, is_foreign: bool) -> Any:
        """Defers a tensor whose size suggests that it has such rows.

        The guess cannot make a result wrong. An operation that uses it otherwise, as a table for
        instance, gets the tensor itself.
        """
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.device != self.device:
            return x
        axes = [x.axis] if isinstance(x, NodeView) else axes
        axes = [axis % x.dim() for axis in axes if -x.dim() <= axis < x.dim()]
        axis = next((axis for axis in axes if x.size(axis) == self.counts[space]), None)
        if axis is None or type(x) not in _DEFERRABLE:
            return x
        return Deferred(self, self.input(x, space, axis), Memory(is_foreign))

    # Evaluation.

    def values(self, tensors: Sequence[Deferred], name: str | None = None) -> list[Tensor]:
        """The real tensors. `name` is the operation that needs them, if any."""
        missing = [x.expression for x in tensors if x.make is None and not x.expression.is_stored]
        if name is not None and any(x.space == "edges" for x in missing):
            self.stored_for = self.stored_for or name
        for x in (x for x in tensors if x.fill is not None):  # The caller may take a view of it.
            made = self.input(x.make(), x.expression.space, x.expression.axis)  # type: ignore[misc]
            x.expression, x.make, x.fill = made, None, None
        # One that another depends on comes first, so that the gradient passes through it.
        inner = set(in_order(operand for x in missing for operand in x.operands))
        for first in in_order(missing):
            if first in inner and first in missing:
                self._evaluate([first])
        self._evaluate([x for x in dict.fromkeys(missing) if not x.is_stored])
        return [x.make() if x.make else x.expression.tensor for x in tensors]  # type: ignore[misc]

    def computes(self, outputs: Sequence[Expression], stores: bool = True) -> None:
        """Checks that no input has changed, before these outputs are computed or enter a product.

        It also notes the expressions that are computed along the way, but not stored.
        """
        order = in_order(outputs)
        inputs = [(x, x.tensor) for x in order if x.tensor is not None]
        if any(self._versions[x] != stored_version(held) for x, held in inputs) or self._written():
            raise Untraceable("a write to a tensor that the message has read")
        self._passed.update(x for x in order if not (x.is_stored or (stores and x in outputs)))

    def _evaluate(self, outputs: list[Expression]) -> None:
        if not outputs:
            return
        self.computes(outputs)
        given = [history_of(divided_rows(x.tensor)) for x in in_order(outputs) if x.run is None]
        history, evaluation = hash_of((self.history, given)), Evaluation(self.tile, self.history)
        with torch.set_grad_enabled(self.mode[0]):
            outs = evaluation.run(outputs, self.trusted, may_compile=not self.is_small)
            for at, (x, own) in enumerate(zip(outputs, outs, strict=True)):
                x.store(value := self.tile.divided(own, x, history + at))
                self._versions[x] = stored_version(value)
        self._notes += filter(None, [evaluation.note])

    def finish(self, boxed: list[Any]) -> Any:
        """The real form of the result in `boxed`, which must be its only reference.

        Any other deferred tensor that is still alive was kept by the user's code, as on the module.
        It is evaluated first, so that the result is computed from it, and becomes the real tensor.
        """
        result = boxed.pop()
        returned = [x for x in leaves(result) if isinstance(x, Deferred)]
        kept = [x for x in self.alive() if not any(x is other for other in returned)]
        with Agreement(self.tile.group, self.tile.name) as agreement:
            agreement.compare([x() is None for x in self._deferred])
        if not agreement.alike:
            raise Untraceable("a tensor that only some ranks keep", lasts=False)
        if any(x.expression.requires_grad and x.expression in self._passed for x in kept):
            raise Untraceable("a kept tensor whose gradient would miss a path")
        values = self.values([*returned, *kept])
        found = dict(zip(map(id, returned), values, strict=False))
        result = map_tensors(lambda x: found.get(id(x), x), result)
        del returned, kept
        self._replace_survivors(set(map(id, found.values())))
        self._note()
        return result

    def _replace_survivors(self, returned: set[int]) -> None:
        survivors = self.alive()
        values = self.values(survivors)
        self._deferred.clear()
        for table in (self._versions, self._first_values, self._passed):
            table.clear()
        self.tile.forget()
        for x, value in zip(survivors, values, strict=True):
            _become(x, value, may_take=not x.memory.is_foreign and id(value) not in returned)

    def _note(self) -> None:
        if self.stored_for is not None:
            why = f"'{self.stored_for}' is not known to treat each edge alone"
            notes.note(notes.STORED, why, "Move it out of the message, or apply it to the nodes")
            return
        for note in dict.fromkeys(self._notes):
            notes.note(*note)


def _mode() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        _compat.is_in_custom_function(),
        _compat.saved_tensors_hooks(),
        _compat.is_transforming(),
    )


def _become(x: Deferred, value: Tensor, may_take: bool) -> None:
    """Turns the object into an alias of `value`, or takes its place if nothing else holds it."""
    if isinstance(value, NodeView):
        alias: Tensor = NodeView(value.rows, value.axis, value.outline)
    elif isinstance(value, NodeTensor):
        alias = NodeTensor(local_of(value), layout_of(value), history_of(value))
    else:
        alias = value if may_take else value.view_as(value)
    _compat.swap_tensors(x, alias)
