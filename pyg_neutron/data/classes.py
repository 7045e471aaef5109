"""Keeps the class of the user's data: a subclass with its methods, or a `Batch`."""

from __future__ import annotations

import copy
import pickle
from functools import cache
from typing import Any

import cloudpickle
from torch_geometric.data import Batch


def emptied(data: Any) -> Any:
    """A copy with its class, its stores and its private state, but with no attributes."""
    out = copy.copy(data)
    for store in out.stores:
        for key in list(store):
            del store[key]
    return out


def pickled(empty: Any) -> bytes:
    """Pickles the class by name if it can, so that other ranks use their own copy of it.

    A class that was defined inside a function has no such name, and goes by value.
    """
    try:
        return pickle.dumps(empty)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(empty)


def also_of(data: Any, sliced: Any) -> Any:
    """Makes `data` an instance of the class `sliced` too, in place. Its own methods win."""
    object.__setattr__(data, "__class__", _joined(data.__class__, sliced))
    return data


@cache
def _joined(own: Any, sliced: Any) -> type:
    if issubclass(own, sliced):
        return own
    if issubclass(sliced, own):
        return sliced

    def reduce(self: Any, protocol: int) -> Any:
        """The joined class cannot be imported by name, so unpickling joins it again."""
        return also_of, (object.__new__(own), sliced), vars(self)

    # A `Batch` makes its examples of its last base.
    last = _joined(own.__bases__[-1], sliced) if issubclass(own, Batch) else sliced
    return type(own)(f"FeatureSliced{own.__name__}", (own, last), {"__reduce_ex__": reduce})
