"""Where a backward pass across ranks begins and ends. Each of the two has a handshake."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

from .. import _compat
from .agreement import Agreement
from .group import Group
from .ledger import Changing


class Model(Protocol):
    def has_gradient_hooks(self) -> bool: ...


class Passes:
    """What one group keeps about its backward passes, which autograd's task ids tell apart."""

    def __init__(self) -> None:
        self.models: WeakSet[Model] = WeakSet()  # Those that are parallelized in it.
        self.begun: int | None = None  # The latest pass whose beginning the ranks have compared.
        self.endings: dict[int, list[Callable[[], None]]] = {}


_passes: WeakKeyDictionary[Group, Passes] = WeakKeyDictionary()


def passes_of(group: Group) -> Passes:
    return _passes.get(group) or _passes.setdefault(group, Passes())


def same_backward(group: Group, shakes_hands: bool = False) -> Callable[[], None]:
    """Call this in forward, and its result in backward before anything is exchanged there.

    Ranks that differentiate different results would otherwise pair unrelated exchanges.
    `shakes_hands` says that the exchange itself is a handshake.
    """
    if group.size == 1:
        return _nothing
    position, place = group.ledger.position, group.ledger.place_in_step

    def check() -> None:
        passes, task = passes_of(group), _compat.backward_id()
        begins, passes.begun = passes.begun != task, task
        if begins:
            group.ledger.has_hooks = any(model.has_gradient_hooks() for model in passes.models)
            when_backward_ends(group, _nothing)
        with Agreement(group, "backward", defer=shakes_hands or not begins) as agreement:
            agreement.require({"which result of forward they differentiate": Changing(position)})
            agreement.require({"the steps that led to that result": place})

    return check


def when_backward_ends(group: Group, run: Callable[[], None]) -> None:
    """Calls `run` once when the current backward pass ends, before its last handshake."""
    endings, task = passes_of(group).endings, _compat.backward_id()
    if task not in endings:

        def end() -> None:
            for run in endings.pop(task):
                run()
            group.ledger.end_step()

        endings[task] = []
        # Last in the queue: `DistributedDataParallel` writes gradients until its own callback.
        _compat.after_backward(lambda: _compat.after_backward(end))
    if run not in endings[task]:
        endings[task].append(run)


def _nothing() -> None:
    pass
