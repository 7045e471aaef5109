"""`report`: how each layer of a step ran, and what to change."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from . import _compat
from .distributed import notes


@dataclass
class _Line:
    note: notes.Note
    count: int = 0
    nbytes: int = 0


@dataclass
class _Running:
    module: Module
    sent_before: int


@dataclass
class Report:
    """`str` gives the table."""

    _lines: dict[tuple[Module | None, str, str], _Line] = field(default_factory=dict)
    _names: dict[Module, str] = field(default_factory=dict)
    _sent: dict[Module, int] = field(default_factory=dict)
    _running: list[_Running] = field(default_factory=list)

    def _enter(self, module: Module, args: Any) -> None:
        if module not in self._names:
            for name, part in module.named_modules():
                kind = type(part).__name__
                self._names.setdefault(part, f"{name} ({kind})" if name else kind)
        self._running.append(_Running(module, notes.traffic.sent))

    def _leave(self, module: Module, args: Any, result: Any) -> None:
        if self._running and self._running[-1].module is module:
            sent = notes.traffic.sent - self._running.pop().sent_before
            self._sent[module] = self._sent.get(module, 0) + sent

    def _take(self, note: notes.Note) -> None:
        modules = [entry.module for entry in self._running]
        layers = [module for module in modules if isinstance(module, MessagePassing)]
        key = ((layers or modules or [None])[-1], note.how, note.why)
        line = self._lines.setdefault(key, _Line(note))
        line.count, line.nbytes = line.count + 1, line.nbytes + note.nbytes

    def __str__(self) -> str:
        rows = [("Where", "How it ran", "Calls", "Bytes", "Why, and what to change")]
        counted: set[Module] = set()
        for (module, how, why), line in self._lines.items():
            size = f"{_size(line.nbytes)} whole" if line.nbytes else ""
            if not size and module is not None and module not in counted:
                counted.add(module)
                size = f"{_size(self._sent.get(module, 0))} sent"
            where = "Outside any module" if module is None else self._names[module]
            reason = ". ".join(filter(None, (why[:1].upper() + why[1:], line.note.advice)))
            rows.append((where, how, str(line.count), size, reason))
        if len(rows) == 1:
            return "No graph layer ran, and nothing was gathered."
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes / 2**10:.1f} KiB"


@contextmanager
def report() -> Iterator[Report]:
    """Prints how each graph layer inside the block ran, each gather, and what to change.

    Rank 0 prints when the block ends. It changes neither results nor traffic. A layer's bytes are
    those that this rank sent in its `forward`. `str` of what it yields is the same text.
    """
    found, modules = Report(), torch.nn.modules.module
    with ExitStack() as stack:
        stack.enter_context(
            modules.register_module_forward_pre_hook(_compat.observer(found._enter))
        )
        stack.enter_context(
            modules.register_module_forward_hook(_compat.observer(found._leave), always_call=True)
        )
        notes.thread.listeners.append(found._take)
        stack.callback(notes.thread.listeners.remove, found._take)
        yield found
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(found)
