"""Waits that the process group's timeout does not govern."""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from .. import _compat

LONG = timedelta(days=1)


def becomes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """Asks often at first, and then ten times a second."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(0.1, 1.5 * pause)
    return True


def in_background(call: Callable[[], Any]) -> Future[Any]:
    """Starts a call that may never return, on a thread that does not hold up the exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Gathering:
    """An all-gather through a store, for ranks that have no working backend yet."""

    def __init__(
        self, store: dist.Store, name: str, value: Any, rank: int, size: int, seconds: float
    ) -> None:
        self.store, self.keys = store, [f"{name}/{other}" for other in range(size)]
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        store.set(self.keys[rank], json.dumps(value))

    def is_completed(self) -> bool:
        return self.store.check(self.keys) or time.monotonic() > self.deadline

    def wait(self, timeout: timedelta | None = None) -> None:
        becomes_true(self.is_completed, math.inf if timeout is None else timeout.total_seconds())

    def values(self) -> list[Any]:
        """Every rank's value."""
        self.wait()
        if not self.store.check(self.keys):
            late = [rank for rank, key in enumerate(self.keys) if not self.store.check([key])]
            raise TimeoutError(f"Ranks {late} have not answered in {self.seconds:g} s")
        return [json.loads(self.store.get(key)) for key in self.keys]


@contextmanager
def patiently(handle: dist.ProcessGroup | None) -> Iterator[None]:
    """Lifts the group's timeout. A rank that fails or is killed meanwhile is noticed as ever.

    On torch 2.8, gloo keeps the timeout that it started with.
    """
    usual = None if handle is None else _compat.timeout_of(handle)
    if usual is None or usual >= LONG:
        yield
        return
    _compat.set_timeout(LONG, handle)
    try:
        yield
    finally:
        _compat.set_timeout(usual, handle)
