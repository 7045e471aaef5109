"""Explains why a collective does not end, from notes that the ranks leave in the group's store.

A rank notes that it has failed, has ended, or is blocked. Waiting alone never raises, because a
slow rank looks like one that will not come. A deadlock is certain only once *every* rank is
blocked in a collective for longer than its data can be in transit, and not all in the same one.
"""

from __future__ import annotations

import atexit
import json
import logging
import os
import re
import signal
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from .. import _compat

POLL = 1.0  # Seconds between looks at the other ranks.
BARRIER_PATIENCE = 5  # In polls. A barrier carries no data,
PATIENCE = 30  # but another collective may be queued behind a large one.
REMINDER = 60  # In polls: when a rank says whom it is waiting for.
SMALL = 1 << 16  # Bytes.
SLOWEST = 1 << 20  # Bytes for each poll, which any link is taken to carry.

_ADVICE = (
    "Every rank must run the same steps. Evaluate and save on all ranks, and put only the printing "
    "under `if rank == 0`"
)
_LOST = re.compile(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", re.DOTALL)
_BLOCKING = re.compile(r"barrier|broadcast|(all_)?(reduce|gather)|scatter|recv|send")
_OURS = "data|distributed|engine|io|nn|planning|tensor"
_LIBRARIES = re.compile(rf"[/\\](torch|torch_geometric|pyg_neutron[/\\]({_OURS}))\b")


class Note(NamedTuple):
    state: str = ""  # "failed", "stopped" (by another), "ended", "waits" (in `wait`) or "blocked".
    text: str = ""
    overdue: bool = False
    stamp: float = 0.0  # Tells a new note from an old one. Clocks are never compared.


class Watch:
    """This process's notes, and its view of the other ranks of the default group."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        self.world, self.rank, self.size = world, world.rank(), world.size()
        self.store = dist.PrefixStore("pyg_neutron", _compat.default_store())
        self.over, self.abandoned = threading.Event(), False
        self.stale: list[Note] = []
        self.stale = self.notes()  # torchrun keeps its store when it restarts the ranks.
        self.thread = threading.Thread(target=self._sample, daemon=True)
        self.thread.start()

    def post(self, state: str, text: str = "", overdue: bool = False) -> None:
        with suppress(RuntimeError):  # The store may have gone with its host.
            self.store.set(str(self.rank), json.dumps(Note(state, text, overdue, time.time())))

    def notes(self) -> list[Note]:
        found = [Note()] * self.size
        with suppress(RuntimeError):
            for rank in range(self.size):
                if self.store.check([str(rank)]):
                    note = Note(*json.loads(self.store.get(str(rank))))
                    found[rank] = Note() if note in self.stale else note
        return found

    def leave(self, error: BaseException | None = None) -> None:
        """Posts this rank's last note."""
        if self.over.is_set():
            return
        self.over.set()
        self.thread.join(POLL)
        if error is not None:
            has_failed.set()
            text = "".join(traceback.format_exception_only(error)).strip()[:1000]
            self.post("stopped" if is_consequence(error) else "failed", text)
        elif "MASTER_PORT" not in os.environ or os.getenv("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self.post("ended")  # Otherwise rank 0 holds the store, and may have left first.

    def wait(self, work: dist.Work, nbytes: int) -> None:
        """Waits for a collective on the CPU, in which this rank moves `nbytes`."""
        seen: deque[list[Note]] = deque(maxlen=3)
        polls = 0
        while not _ends(work):
            polls += 1
            overdue = polls > BARRIER_PATIENCE + nbytes // SLOWEST
            self.post("waits", f"pyg_neutron at {_place(sys._getframe())}", overdue)
            seen.append(notes := self.notes())
            idle = [
                new != old and new.state in ("waits", "blocked")
                for old, new in zip(seen[0], notes, strict=True)
            ]
            error = _first_failure(notes) or (overdue and _left_behind(notes, self.rank))
            if error := error or (all(idle) and _deadlock(notes)):
                self.abandoned = True
                raise error
            if polls == REMINDER and not all(idle):
                busy = [rank for rank in range(self.size) if not idle[rank]]
                logging.getLogger("pyg_neutron").warning(
                    f"Rank {self.rank} has waited {polls * POLL:.0f} s for ranks {busy} in "
                    f"{notes[self.rank].text}, and goes on waiting. {_ADVICE}"
                )
        work.wait()

    def _sample(self) -> None:
        """Notes when the main thread stays in a collective of `torch.distributed`'s own."""
        last, polls = None, 0
        agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        while not self.over.wait(POLL) and dist.group.WORLD is self.world:
            if agent not in (None, os.getppid()):  # A killed torchrun cannot stop its ranks.
                with suppress(OSError):
                    os.write(2, b"Rank %d stops, because torchrun has gone\n" % self.rank)
                os._exit(1)
            now = _blocked(sys._current_frames().get(threading.main_thread().ident or 0))
            last, polls = now, polls + 1 if now == last else 0
            if now and polls:
                name, place, _ = now
                patience = BARRIER_PATIENCE if name == "barrier" else PATIENCE
                self.post("blocked", f"torch.distributed.{name} at {place}", polls >= patience)


def _ends(work: dist.Work) -> bool:
    with suppress(RuntimeError):  # The time is up, or it has failed and will say so again.
        work.wait(timedelta(seconds=POLL))
    return work.is_completed()


def _blocked(frame: FrameType | None) -> tuple[str, str, int] | None:
    """The call that `frame` is, if it is a small collective of all ranks."""
    if frame is None or frame.f_globals.get("__name__") != dist.distributed_c10d.__name__:
        return None
    name, values = frame.f_code.co_name, dict(frame.f_locals)
    if not _BLOCKING.fullmatch(name) or values.get("group") not in (None, dist.group.WORLD):
        return None
    if any(x.nbytes > SMALL or not x.is_cpu for x in values.values() if isinstance(x, Tensor)):
        return None
    return name, _place(frame), id(frame)


def _place(frame: FrameType) -> str:
    """The innermost line that is the user's own."""
    while frame.f_back and _LIBRARIES.search(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _deadlock(notes: list[Note]) -> RuntimeError | None:
    if not all(note.overdue for note in notes) or all(note.state == "waits" for note in notes):
        return None
    places = {note.text: rank for rank, note in reversed(list(enumerate(notes)))}
    lines = sorted(f"rank {rank} waits in {text}" for text, rank in places.items())
    return RuntimeError(f"Only some ranks reached this collective: {'; '.join(lines)}. {_ADVICE}")


def _first_failure(notes: list[Note]) -> RuntimeError | None:
    for rank, note in enumerate(notes):
        if note.state == "failed":
            return consequence(RuntimeError(f"Rank {rank} failed with {note.text}"))
    return None


def _left_behind(notes: list[Note], waiting: int) -> RuntimeError | None:
    for rank, note in enumerate(notes):
        if note.state == "ended":
            return RuntimeError(
                f"Only some ranks reached this collective: rank {rank} has ended while rank "
                f"{waiting} waits for it. {_ADVICE}"
            )
    return None


def consequence(error: Any) -> Any:
    """Marks an error that only passes on the failure of another rank."""
    error._is_consequence = True
    return error


def is_consequence(error: BaseException) -> bool:
    return hasattr(error, "_is_consequence")


def explained(error: BaseException) -> BaseException:
    """`error`, or its cause if it is gloo's report of a lost connection."""
    if _watch is None or not isinstance(error, RuntimeError) or not _LOST.search(str(error)):
        return error
    notes = _watch.notes()
    cause = _first_failure(notes) or _left_behind(notes, _watch.rank)
    lost = "Another rank has gone without a word: it was killed, crashed, or lost its network"
    return (cause or consequence(RuntimeError(lost))).with_traceback(error.__traceback__)


_watch: Watch | None = None
has_failed = threading.Event()  # Whether this rank has left its group with an error.


def watch() -> Watch:
    """That of the default group, which must have been started."""
    global _watch
    if _watch is None:
        atexit.register(_at_exit)
        shown = sys.excepthook
        sys.excepthook = lambda kind, error, trace: _on_uncaught(explained(error), shown)
    if _watch is None or _watch.world is not dist.group.WORLD:
        assert dist.group.WORLD is not None
        _watch = Watch(dist.group.WORLD)
    return _watch


def leave(error: BaseException | None = None) -> None:
    if _watch is not None:
        _watch.leave(error)


def _on_uncaught(error: BaseException, show: Any) -> None:
    if _watch is None or _watch.world is not dist.group.WORLD or hasattr(sys, "ps1"):
        return show(type(error), error, error.__traceback__)
    under_torchrun = "TORCHELASTIC_ERROR_FILE" in os.environ
    if is_consequence(error):
        print(f"Rank {_watch.rank} stops. {error}", file=sys.stderr, flush=True)
        _watch.leave(error)
        time.sleep(3 * under_torchrun)  # torchrun blames the rank that exits first.
        return
    show(type(error), error, error.__traceback__)
    if under_torchrun and not os.path.exists(os.environ["TORCHELASTIC_ERROR_FILE"]):
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        try:
            raise error
        except BaseException:  # It reads the traceback of the exception being handled.
            get_error_handler().record_exception(error)
    _watch.leave(error)


def _at_exit() -> None:
    global _watch
    assert _watch is not None
    if _watch.abandoned:  # gloo would wait for the collective before it lets the process end.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    if _watch.over.is_set() and hasattr(signal, "alarm"):
        signal.alarm(20)  # After a failure, so might an exchange that is still in flight.
    _watch.leave()
    _watch = None
