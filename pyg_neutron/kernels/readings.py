"""Reads a GPU tensor once for a training step, since each reading makes the host wait.

torch counts a tensor's edits, except those through `.data`. To notice these too, fingerprints are
taken afresh in each step. Within a step they are not: PyG's own backward would be wrong after such
an edit. A *step* here is from a layer's first call with gradients until backward passes that layer.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import _compat
from .digest import digests
from .memory import is_plain

T = TypeVar("T")


class TrainingStep:
    """The readings of one training step.

    Autograd's graph keeps it alive, so a forward pass that is dropped ends it too.
    """

    def __init__(self) -> None:
        self.layers: set[int] = set()
        self.answers: dict[Hashable, Any] = {}
        self.is_over = False

    def end(self, *_: Any) -> None:
        self.is_over = True
        self.answers.clear()


class _Thread(threading.local):
    step: Callable[[], TrainingStep | None] = staticmethod(lambda: None)
    in_layer = False


_thread = _Thread()


def _current() -> TrainingStep | None:
    step = _thread.step()
    return step if step is not None and not step.is_over and torch.is_grad_enabled() else None


def call_layer(layer: object, x: Tensor, run: Callable[[], T], first: Callable[[T], Tensor]) -> T:
    """`run()`, as a call of `layer` on `x`. `first` finds the tensor in its result.

    A new step begins unless `x` was computed with gradients and the layer is new to this one.
    """
    step = _current()
    begins = step is None or x.grad_fn is None or id(layer) in step.layers
    if step is None or begins:
        step = TrainingStep()
        _thread.step = weakref.ref(step)
    step.layers.add(id(layer))
    outer, _thread.in_layer = _thread.in_layer, True
    try:
        result = run()
    finally:
        _thread.in_layer = outer
    if begins and (node := first(result).grad_fn) is not None:
        node.register_prehook(step.end)
    return result


def _key(x: Tensor | None, question: str) -> Hashable:
    """`None` for a tensor that is read at every use."""
    if x is None or x.is_cpu or not is_plain(x) or x.is_inference():
        return None
    place = (x.storage_offset(), x.shape, x.stride(), x.dtype)
    return question, _compat.StorageWeakRef(x.untyped_storage()), place, x._version


def once(x: Tensor, question: str, ask: Callable[[], T], in_layers: bool = False) -> T:
    """`ask()`, which reads `x` alone. With `in_layers`, only a layer gets an earlier answer."""
    step = None if x.is_cpu or (in_layers and not _thread.in_layer) else _current()
    if step is None or (key := _key(x, question)) is None:
        return ask()
    if key not in step.answers:
        step.answers[key] = ask()
    return step.answers[key]


def fingerprints(tensors: Sequence[Tensor | None], afresh: bool = False) -> list[str]:
    """Their `digests`, with at most one wait."""
    if (step := _current()) is None:
        return digests(tensors)
    keys = [_key(x, "digest") for x in tensors]
    found = [None if afresh else step.answers.get(key) for key in keys]
    missing = [at for at, answer in enumerate(found) if answer is None]
    for at, answer in zip(missing, digests([tensors[at] for at in missing]), strict=True):
        found[at] = answer
        if keys[at] is not None:
            step.answers[keys[at]] = answer
    return [str(answer) for answer in found]
