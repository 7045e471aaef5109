"""How each layer ran, and what was gathered. `report` prints it, and repeated work warns once."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

from torch.nn import Module

LARGE_GATHER = 4 << 20  # Bytes. A smaller one warns only for features, inside a graph layer.
FUSED, BLOCKS, STORED, WHOLE = "fused", "by blocks", "edges stored", "PyG's code"
GATHERED, REPEATED = "gathered", "repeated on every rank"


class Note(NamedTuple):
    how: str
    why: str = ""
    advice: str = ""
    nbytes: int = 0  # Of a tensor that was gathered.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.layers: list[Module] = []  # The graph layers whose `forward` is running.
        self.listeners: list[Callable[[Note], None]] = []


class _Traffic:
    sent = 0  # The bytes of data that this process has sent to other ranks.


thread, traffic = _Thread(), _Traffic()
_warned: set[str] = set()


def note(how: str, why: str = "", advice: str = "", nbytes: int = 0) -> None:
    for listener in thread.listeners:
        listener(Note(how, why, advice, nbytes))


def warn_once(layer: Module, message: str) -> None:
    if not vars(layer).get("_warned"):
        vars(layer)["_warned"] = True
        warnings.warn(message, stacklevel=3)


def note_gather(name: str, nbytes: int, is_vector: bool) -> None:
    """Every rank gets all rows of a tensor, and so repeats whatever is done with them."""
    advice = "Use operations that treat each row alone, or reduce over the rows"
    note(GATHERED, f"'{name}' needs all rows", advice, nbytes)
    cost = "The result is right, but this step is not divided among the ranks"
    if thread.layers and (not is_vector or nbytes >= LARGE_GATHER):
        layer = thread.layers[-1]
        kind = type(layer).__name__
        warn_once(layer, f"{kind} cannot divide all its work: '{name}' gathers a tensor. {cost}")
    elif nbytes >= LARGE_GATHER and name not in _warned:
        _warned.add(name)
        size = f"{nbytes / 2**20:.0f} MiB"
        warnings.warn(
            f"'{name}' gathers {size} of a NodeTensor on every rank. {cost}", stacklevel=3
        )
