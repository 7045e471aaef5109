"""The facts that ranks must agree on, and the handshakes that compare them.

Backends do not notice ranks that disagree on a size: they return garbage, or abort. So facts go
into a running hash, which every small message between the ranks carries. Such a *handshake*
precedes an exchange of data, unless the `Forecast` shows that the same facts led to the same
exchange before.

A rank that fails, or does something else than was foretold, first serves the foretold exchanges
with NaN. That brings the others to their next handshake with every size intact, and all raise the
error there. A CPU that is sent such a *blank* makes that handshake at once. A GPU cannot look at
what it was sent without waiting, so it makes one after forward's last foretold exchange.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, Protocol

from .. import _compat
from ..kernels.spans import span
from .diagnosis import consequence
from .forecast import Entry, Forecast, hash_of

Facts = dict[str, Any]
Rows = Sequence[Sequence[int]]
OPERATION = "the operation"
NUMBERS = 4  # How many integers a handshake carries for its caller. Fewer are padded.
MAX_FACTS = 1 << 12


class Changing(str):
    """The value of a fact that may differ from step to step, and decides no size."""


class Messenger(Protocol):
    """What a `Ledger` needs of its `Group`. These calls bypass the ledger."""

    size: int

    def swap_numbers(self, rows: Rows) -> list[list[int]]: ...

    def swap_objects(self, value: Any) -> list[Any]: ...


class Ledger:
    """One group's facts since its last handshake, and its forecast of the next exchanges."""

    def __init__(self, group: Messenger) -> None:
        self._group = group
        self.handshakes = self.errors = 0  # So far, on every rank alike.
        # Whether this rank has a hook that needs each parameter's whole gradient during backward,
        # and whether any rank had one at the last handshake.
        self.has_hooks = self.any_has_hooks = False
        self._reset()

    def _reset(self) -> None:
        self._forecast = Forecast()
        self._entry: Entry | None = None  # That of the exchange in progress.
        self._log: list[Facts] = []  # All facts since the last handshake.
        self._running = 0  # Their hash.
        self._recent = 0  # The hash of those since the last exchange that are not `Changing`.
        self._opening = 0  # What that hash was at the last handshake that had to be made.
        self._model: int | None = 0
        self._is_settled = True
        self.got_blank = False  # Whether a failed rank has sent NaN in the current exchange.
        self.is_blind = False  # Whether its data came to a GPU, where that cannot be checked.

    @property
    def position(self) -> str:
        """Names the point of the program that this rank has reached."""
        return f"step {self.handshakes}.{len(self._log)}"

    @property
    def place_in_step(self) -> int:
        """Names that point by what has led to it, so that it is the same in the next step."""
        return hash_of((self._forecast.context, self._recent))

    @property
    def is_exchanging(self) -> bool:
        return self._entry is not None

    def note(self, facts: Facts) -> None:
        """Takes facts for the next handshake."""
        lasting = hash_of([fact for fact in facts.items() if type(fact[1]) is not Changing])
        self._recent = hash_of((self._recent, lasting))
        self._append(facts, (lasting, [x for x in facts.values() if type(x) is Changing]))
        self._is_settled = False
        if len(self._log) >= MAX_FACTS:
            self.settle()

    def _append(self, facts: Facts, summary: object) -> None:
        self._log.append(facts)
        self._running = hash_of((self._running, summary))

    def settle(self) -> None:
        """Makes a handshake if there is anything to compare."""
        if not self._is_settled:
            self.handshake()

    def handshake(
        self, rows: Rows | None = None, error: Exception | None = None
    ) -> list[list[int]]:
        """Sends `rows[r]` to rank `r`, and returns what each rank sent here.

        It raises if the facts differ, or if another rank has an `error`. The caller raises its own.
        """
        found = self._compare(rows or [()] * self._group.size, error)
        self._opening, self._recent = self._recent, 0
        self._forecast.restart(self._context())
        return found

    def _context(self) -> int | None:
        """A handshake without facts does not tell which point of the program it is."""
        if self._model is None or self._opening == 0:
            return None
        return hash_of((self._model, self._opening))

    def set_model(self, model: int | None) -> None:
        """Keeps the forecasts of different models apart. All ranks call it after one handshake.

        `None` stops forecasts until backward ends, as a model's first step is unlike its others.
        """
        self._model = model
        self._forecast.context = self._context()

    def end_step(self) -> None:
        self.settle()
        self._model = self._model or 0

    @contextmanager
    def exchange(self, *sizes: object) -> Iterator[None]:
        """Wraps one exchange of data, and makes a handshake first unless it was foretold.

        `sizes` must be equal on all ranks, and decide the sizes of every collective inside.
        """
        if self._group.size == 1 or self._entry is not None:
            yield
            return
        key, foretold = hash_of((self._recent, sizes)), self._forecast.next_key()
        self._append({OPERATION: "an exchange", "the sizes of an exchange": sizes}, key)
        if key != foretold and (foretold is not None or not self._is_settled):
            self._compare([()] * self._group.size, None)
        self._entry, self._recent = self._forecast.advance(key), 0
        try:
            yield
        except BaseException:
            self._entry.key = None
            raise
        finally:
            self._entry = None
        is_last = key == foretold and self._forecast.next_key() is None
        in_forward = _compat.backward_id() < 0
        is_blind, self.is_blind = self.is_blind, False
        if self.got_blank or (is_blind and is_last and in_forward):
            self._compare([()] * self._group.size, None)

    def before_collective(self, blank: Callable[[], None] | None = None) -> None:
        """To be called before each collective.

        Inside an `exchange`, it records `blank`, which repeats the collective with NaN for data.
        Outside one, the sizes cannot be foretold, so any pending facts are compared first.
        """
        if self._entry is not None:
            assert blank is not None
            self._entry.blanks.append(blank)
            return
        if not self._is_settled or self._forecast.next_key() is not None:
            self.handshake()
        context = self._forecast.context
        self._forecast.restart(None if context is None else hash_of((context,)))

    def _compare(self, rows: Rows, error: Exception | None) -> list[list[int]]:
        count = len(rows[0])
        header = (error is not None, self.has_hooks, hash_of((self._running, count)))
        with span("exchange"):
            for blank in self._forecast.blanks():
                blank()
            padding = (0,) * (NUMBERS - count)
            found = self._group.swap_numbers([(*header, *row, *padding) for row in rows])
        failed, hooks, hashes = zip(*(row[: len(header)] for row in found), strict=True)
        self.handshakes += 1
        self.any_has_hooks = any(hooks)
        log, self._log, self._running, self._is_settled = self._log, [], 0, True
        if any(failed) or len(set(hashes)) > 1:
            self.errors += 1
            self._reset()
            texts = [{subject: str(value) for subject, value in facts.items()} for facts in log]
            cause = None if error is None else (type(error).__name__, str(error))
            logs, causes = zip(*self._group.swap_objects((texts, cause)), strict=True)
            _raise(logs, causes, error)
        return [row[len(header) :][:count] for row in found]


def _raise(
    logs: Sequence[list[dict[str, str]]],
    causes: Sequence[tuple[str, str] | None],
    own_error: Exception | None,
) -> None:
    """Raises for what went wrong first: a rank's error, or a difference in the facts."""
    failures = [(len(logs[r]) - 1, r, cause) for r, cause in enumerate(causes) if cause is not None]
    for at, facts in enumerate(zip_longest(*logs, fillvalue={})):
        if failures and at >= min(failures)[0]:
            break
        if any(other != facts[0] for other in facts):
            raise ValueError(_difference(facts))
    if not failures:  # Only the numbers that they sent differ in kind.
        raise ValueError(_difference([{OPERATION: f"message {r}"} for r in range(len(logs))]))
    if own_error is None:
        at, rank, (kind, message) = min(failures)
        raise _relayed(logs[rank][at][OPERATION], rank, kind, message)


def _relayed(name: str, rank: int, kind: str, message: str) -> Exception:
    error = getattr(builtins, kind, RuntimeError)
    known = kind in ("ValueError", "TypeError", "IndexError", "NotImplementedError")
    error = error if known or issubclass(error, OSError) else RuntimeError
    return consequence(error(f"{name} failed on rank {rank}: {message}"))


def _difference(reports: Sequence[dict[str, str]]) -> str:
    subject, rank = next(
        (subject, rank)
        for subject in dict.fromkeys(key for report in reports for key in report)
        for rank, report in enumerate(reports)
        if report.get(subject) != reports[0].get(subject)
    )
    name = next(report[OPERATION] for report in reports if report)
    first, other = (reports[r].get(subject, "nothing") for r in (0, rank))
    return (
        f"{name}: the ranks differ in {subject}. Rank 0 has {first}, and rank {rank} has {other}. "
        "Every rank must run the same steps on the same data: seed the ranks alike, and use no "
        "DistributedSampler (in Lightning, use_distributed_sampler=False)"
    )
