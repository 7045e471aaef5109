"""Keeps divided data out of a loader's worker processes, which are no ranks.

A forked worker shares its rank's connections, so a collective there would hang or garble them.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch.utils.data import get_worker_info

from .. import _compat
from ..distributed import Group

MESSAGE = (
    "Data that is divided among the ranks cannot be used in another process, such as a loader's "
    "worker. Pass num_workers=0, or give the loader the PyG data and call from_data on each batch "
    "in the training loop"
)


def refuse() -> NoReturn:
    raise RuntimeError(MESSAGE)


def refuse_in_worker(group: Group) -> None:
    if group.size > 1 and get_worker_info() is not None:
        refuse()


def pickled_refusal(group: Group) -> Any:
    """What `__reduce_ex__` must return in a worker, and `None` in a rank.

    A worker pickles its batch in a thread that drops errors, so the error comes on unpickling.
    """
    if group.size > 1 and _compat.is_spawning():
        refuse()
    return (refuse, ()) if group.size > 1 and get_worker_info() is not None else None
