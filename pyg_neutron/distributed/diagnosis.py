"""What the notes that ranks leave in the group's store say about a collective that does not end.

Waiting alone is no error, because a slow rank looks like one that will not come. A deadlock is
certain only once *every* rank is blocked in a collective for longer than its data can be in
transit, and not all in the same one.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

SMALL = 1 << 16  # Bytes.
ADVICE = (
    "Every rank must run the same steps. Evaluate and save on all ranks, and put only the printing "
    "under `if rank == 0`"
)
_BLOCKING = re.compile(
    r"barrier|broadcast|(all_)?(reduce|gather)|scatter|recv|send|destroy_process_group"
)
_OURS = "data|distributed|engine|graph|io|kernels|nn|ops|planning|storage|tensor"
_LIBRARIES = re.compile(rf"[/\\](torch|torch_geometric|pyg_neutron[/\\]({_OURS}))\b")


class Note(NamedTuple):
    """What a rank last wrote about itself to the group's store."""

    state: str = ""  # "failed", "stopped" (by another), "ended", "waits" (in ours) or "blocked".
    text: str = ""
    overdue: bool = False
    stamp: float = 0.0  # Tells a new note from an old one. Clocks are never compared.
    exchanges: Sequence[int] = ()  # How many it has started with each rank through NCCL.


def blocking_call(frame: FrameType | None) -> tuple[str, str, int] | None:
    """The name, calling line and id of `frame`, if it is a small collective of all ranks."""
    if frame is None or frame.f_globals.get("__name__") != dist.distributed_c10d.__name__:
        return None
    name, values = frame.f_code.co_name, dict(frame.f_locals)
    if not _BLOCKING.fullmatch(name) or values.get("group") not in (None, dist.group.WORLD):
        return None
    if any(x.nbytes > SMALL or not x.is_cpu for x in values.values() if isinstance(x, Tensor)):
        return None
    return name, users_line(frame), id(frame)


def users_line(frame: FrameType) -> str:
    """The innermost line that is the user's own."""
    while frame.f_back and _LIBRARIES.search(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def deadlock(notes: list[Note]) -> RuntimeError | None:
    """An error if every rank is overdue, and some are in a collective of the user's own."""
    if not all(note.overdue for note in notes) or all(note.state == "waits" for note in notes):
        return None
    places = {note.text: rank for rank, note in reversed(list(enumerate(notes)))}
    lines = sorted(f"rank {rank} waits in {text}" for text, rank in places.items())
    return RuntimeError(f"Only some ranks reached this collective: {'; '.join(lines)}. {ADVICE}")


def first_failure(notes: list[Note]) -> RuntimeError | None:
    for rank, note in enumerate(notes):
        if note.state == "failed":
            return consequence(RuntimeError(f"Rank {rank} failed with {note.text}"))
    return None


def left_behind(
    notes: list[Note], waiting: int, exchanges: Sequence[int] | None = None
) -> RuntimeError | None:
    """An error if a rank has ended while rank `waiting` waits for it.

    `exchanges` counts what rank `waiting` has started with each rank. If it is given, a rank that
    took part in all of those before it ended is not missed.
    """
    for rank, note in enumerate(notes):
        if note.state != "ended":
            continue
        if exchanges is None or note.exchanges[waiting] < exchanges[rank]:
            return RuntimeError(
                f"Only some ranks reached this collective: rank {rank} has ended while rank "
                f"{waiting} waits for it. {ADVICE}"
            )
    return None


def consequence(error: Any) -> Any:
    """Marks an error that only passes on the failure of another rank."""
    error._is_consequence = True
    return error


def is_consequence(error: BaseException) -> bool:
    return hasattr(error, "_is_consequence")
