"""Stops a rank that waits for one that has failed, has ended, or is in another collective.

Each rank leaves notes in the group's store. On a CPU, the main thread reads them while it waits,
and raises. Under NCCL it may wait in any read of a GPU's tensor, where nothing can interrupt it,
so a second thread reads them and ends the process.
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
from collections import Counter, deque
from contextlib import suppress
from datetime import timedelta
from typing import NoReturn, Protocol

import torch.distributed as dist

from .. import _compat
from .diagnosis import (
    ADVICE,
    Note,
    blocking_call,
    consequence,
    deadlock,
    first_failure,
    is_consequence,
    left_behind,
    users_line,
)

POLL = 1.0  # Seconds between looks at the other ranks.
BARRIER_PATIENCE = 5  # In polls: when a collective that carries no data is overdue.
PATIENCE = 30  # The same for a small one of the user's, which may be queued behind a large one.
REMINDER = 60  # In polls: when a rank says whom it is waiting for.
GRACE = 3  # In polls: how long the main thread has to raise before the process is ended.
SLOWEST = 1 << 20  # Bytes for each poll, which any link is taken to carry.
EXIT_SECONDS = 20  # How long a rank that has failed may take to exit.

_LOST = re.compile(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", re.DOTALL)
_DEPARTURES = "departures"  # Counts the last notes, so that one look tells whether there are any.


class Work(Protocol):
    def wait(self, timeout: timedelta = ..., /) -> object: ...

    def is_completed(self) -> bool: ...


class Watch:
    """This process's notes, and its view of the other ranks of the default group."""

    def __init__(self, world: dist.ProcessGroup) -> None:
        self.world, self.rank, self.size = world, world.rank(), world.size()
        self.store = dist.PrefixStore("pyg_neutron", _compat.default_store())
        self.has_left = self.has_failed = self.abandoned = self.uses_nccl = False
        self.exchanges: Counter[tuple[int, ...]] = Counter()  # Through NCCL, by their ranks.
        self.stale: list[Note] = []
        self.stale = self.notes()  # torchrun keeps its store when it restarts the ranks.
        self.over = threading.Event()
        self.thread = threading.Thread(target=self._sample, name="pyg_neutron-watch", daemon=True)
        self.thread.start()

    def post(self, state: str, text: str = "", overdue: bool = False) -> None:
        note = Note(state, text, overdue, time.time(), self._exchanges_by_rank())
        with suppress(RuntimeError):  # The store may have gone with its host.
            self.store.set(str(self.rank), json.dumps(note))
            if state in ("failed", "ended"):
                self.store.add(_DEPARTURES, 1)

    def _exchanges_by_rank(self) -> list[int]:
        counts = list(self.exchanges.items())
        return [sum(n for ranks, n in counts if rank in ranks) for rank in range(self.size)]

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
        if self.has_left:
            return
        self.has_left, self.has_failed = True, error is not None
        if error is not None or not self.uses_nccl:  # Under NCCL, even leaving can wait for others.
            self.close()
        if error is not None:
            self.post("stopped" if is_consequence(error) else "failed", _summary(error))
        elif self.uses_nccl or not _is_store_in_rank_0():  # That rank may have left first.
            self.post("ended")
        if self.uses_nccl and self.rank == 0 and _is_store_in_rank_0():
            time.sleep(2 * POLL)  # The others must read the note before the store goes.

    def close(self) -> None:
        self.over.set()
        self.thread.join(POLL)

    def wait(self, work: Work, nbytes: int) -> None:
        """Waits for a collective on the CPU, in which this rank moves `nbytes`."""
        seen: deque[list[Note]] = deque(maxlen=3)
        polls = 0
        while not _ends(work):
            polls += 1
            overdue = polls > BARRIER_PATIENCE + nbytes // SLOWEST
            self.post("waits", f"pyg_neutron at {users_line(sys._getframe())}", overdue)
            seen.append(notes := self.notes())
            idle = [
                new != old and new.state in ("waits", "blocked")
                for old, new in zip(seen[0], notes, strict=True)
            ]
            error = first_failure(notes) or (overdue and left_behind(notes, self.rank))
            if error := error or (all(idle) and deadlock(notes)):
                self.abandoned = True
                raise error
            if polls == REMINDER and not all(idle):
                busy = [rank for rank in range(self.size) if not idle[rank]]
                logging.getLogger("pyg_neutron").warning(
                    f"Rank {self.rank} has waited {polls * POLL:.0f} s for ranks {busy} in "
                    f"{notes[self.rank].text}, and goes on waiting. {ADVICE}"
                )
        work.wait()

    def _sample(self) -> None:
        """The second thread. It posts and reads notes while the main thread is blocked in torch."""
        last, polls, has_store = None, 0, True
        agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        while not self.over.wait(POLL) and dist.group.WORLD is self.world:
            if agent not in (None, os.getppid()):  # A killed torchrun cannot stop its ranks.
                self._end_process("Its torchrun has gone")
            now = blocking_call(sys._current_frames().get(threading.main_thread().ident or 0))
            last, polls = now, polls + 1 if now == last else 0
            if now is not None and polls > 0:
                self._note_call(*now[:2], polls)
            in_barrier = now is not None and now[0] == "barrier" and polls >= BARRIER_PATIENCE
            if self.uses_nccl and has_store:
                try:
                    self._stop_if_stranded(in_barrier)
                except RuntimeError:  # torch would log each further attempt.
                    has_store = False

    def _note_call(self, name: str, place: str, polls: int) -> None:
        if name == "destroy_process_group":
            self.post("ended")
        else:
            patience = BARRIER_PATIENCE if name == "barrier" else PATIENCE
            self.post("blocked", f"torch.distributed.{name} at {place}", polls >= patience)

    def _stop_if_stranded(self, in_barrier: bool) -> None:
        """Ends the process if a rank has failed, or has ended while this one waits for it."""
        if self.store.add(_DEPARTURES, 0) == 0:
            return
        notes, exchanges = self.notes(), None if in_barrier else self._exchanges_by_rank()
        error = first_failure(notes) or left_behind(notes, self.rank, exchanges)
        if error is not None and not self.over.wait(GRACE * POLL):
            self.post("stopped" if is_consequence(error) else "failed", _summary(error))
            self._end_process(str(error))

    def _end_process(self, reason: str) -> NoReturn:
        with suppress(OSError):
            os.write(2, f"Rank {self.rank} stops. {reason}\n".encode())
        os._exit(1)


def _ends(work: Work) -> bool:
    with suppress(RuntimeError):  # The time is up, or it has failed and will say so again.
        work.wait(timedelta(seconds=POLL))
    return work.is_completed()


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:1000]


def has_torchrun_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_store_in_rank_0() -> bool:
    return "MASTER_PORT" in os.environ and not has_torchrun_store()


def explained(error: BaseException) -> BaseException:
    """`error`, or its cause if it is gloo's report of a lost connection."""
    if _watch is None or not isinstance(error, RuntimeError) or not _LOST.search(str(error)):
        return error
    notes = _watch.notes()
    cause = first_failure(notes) or left_behind(notes, _watch.rank)
    lost = "Another rank has gone without a word: it was killed, crashed, or lost its network"
    return (cause or consequence(RuntimeError(lost))).with_traceback(error.__traceback__)


_watch: Watch | None = None


def watch() -> Watch:
    """The `Watch` of the default group, which must have been started."""
    global _watch
    if dist.group.WORLD is None:
        raise RuntimeError(
            "This needs the other ranks, but the process group has been destroyed. Before that, "
            "finish training and saving, and keep x.full() of each NodeTensor that you will need"
        )
    if _watch is None:
        atexit.register(_at_exit)
    if _watch is None or _watch.world is not dist.group.WORLD:
        _watch = Watch(dist.group.WORLD)
    return _watch


def leave(error: BaseException | None = None) -> None:
    if _watch is not None:
        _watch.leave(error)


def has_failed() -> bool:
    """Whether this rank has left its group with an error."""
    return _watch is not None and _watch.has_failed


def announce_exit() -> None:
    """Tells the other ranks how this process ends. Python keeps an exception that nobody caught."""
    if _watch is None:
        return
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    if uncaught is not None and not _watch.has_left:
        _leave_after(uncaught, _watch)
    _watch.leave()
    if _watch.abandoned:  # gloo would wait for the collective before it lets the process end.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    if _watch.has_failed and hasattr(signal, "alarm"):
        signal.alarm(EXIT_SECONDS)  # An exchange in flight might block the exit too.


def _leave_after(uncaught: BaseException, watch: Watch) -> None:
    error = explained(uncaught)
    if error is not uncaught:
        print(f"Rank {watch.rank} stops. {error}", file=sys.stderr, flush=True)
    watch.leave(error)
    if "TORCHELASTIC_ERROR_FILE" not in os.environ:
        return
    if is_consequence(error):
        time.sleep(GRACE * POLL)  # torchrun blames the rank that exits first.
    elif not os.path.exists(os.environ["TORCHELASTIC_ERROR_FILE"]):
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        try:
            raise error
        except BaseException:  # It reads the traceback of the exception being handled.
            get_error_handler().record_exception(error)


def _at_exit() -> None:
    global _watch
    assert _watch is not None
    announce_exit()
    _watch.close()
    _watch = None
