"""`timeline`: what each rank did, and when."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.distributed import ProcessGroup

from .distributed import Group
from .distributed.agreement import Agreement
from .kernels.spans import PREFIX

COLOURS = {"T": "#0072b2", "P": "#e69f00", "exchange": "#cccccc"}
SUFFIXES = (".png", ".svg", ".pdf")
_WHOLE = PREFIX + "timeline"
# Work outside our own spans is known by the names that torch gives it.
_NAMES = {
    **{PREFIX + kind: kind for kind in COLOURS},
    **dict.fromkeys(("aten::linear", "aten::mm", "aten::addmm"), "T"),
}


class Span(NamedTuple):
    """In seconds since the ranks entered the block."""

    rank: int
    kind: str
    start: float
    end: float


@contextmanager
def timeline(
    path: str | os.PathLike[str], *, group: ProcessGroup | None = None
) -> Iterator[list[Span]]:
    """Profiles a block on every rank, and draws its T tasks, P tasks and exchanges.

    Every rank must enter it. Rank 0 writes the picture, which needs matplotlib. After the block,
    the list that it gave holds `(rank, kind, start, end)` for each span of each rank.

    Args:
        path: The picture's file. Its suffix, `.png`, `.svg` or `.pdf`, sets the format.
        group: The process group, if not the default one.
    """
    ranks, spans = Group.join(group), list[Span]()
    with Agreement(ranks, "timeline"):
        if ranks.rank == 0:
            _check(path)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or every rank prints that it starts and stops.
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        ranks.share(0)  # The ranks' clocks start together.
        with torch.profiler.record_function(_WHOLE):
            yield spans
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
    for found in ranks.share_object(_spans(profile.events() or [], ranks.rank)):
        spans += found
    with Agreement(ranks, "timeline"):
        if ranks.rank == 0:
            _draw(spans, ranks.size, path)


def _check(path: str | os.PathLike[str]) -> None:
    if find_spec("matplotlib") is None:
        raise ImportError("timeline needs matplotlib: pip install matplotlib")
    if os.path.splitext(path)[1].lower() not in SUFFIXES:
        raise ValueError(f"timeline's path must end in one of {', '.join(SUFFIXES)} (got '{path}')")
    if not os.path.isdir(folder := os.path.dirname(path) or "."):
        raise FileNotFoundError(f"timeline cannot write to '{folder}', which is no folder")


def _spans(events: Iterable[Any], rank: int) -> list[Span]:
    """Spans that do not overlap. Of nested ones, our own count, and of those the innermost."""
    events = [e for e in events if e.name in _NAMES or e.name == _WHOLE]
    # A rank without rows still passes through the linear maps.
    events = [e for e in events if not any(0 in shape for shape in e.input_shapes or ())]
    origin = min(e.time_range.start for e in events if e.name == _WHOLE)
    events = [e for e in events if e.time_range.start >= origin]
    # A GPU runs behind the program, and the profiler then repeats our spans with its times.
    on_gpu = [e for e in events if e.device_type != DeviceType.CPU and e.name != _WHOLE]
    timed = [e for e in on_gpu or events if e.name != _WHOLE]
    marks = [(e.time_range.start, at) for at, e in enumerate(timed)]
    marks += [(e.time_range.end, at) for at, e in enumerate(timed)]
    spans: list[Span] = []
    active: dict[int, str] = {}
    before = origin
    for time, at in sorted(marks):
        if active and time > before:
            names = list(active.values())
            kind = _NAMES[next((n for n in names[::-1] if n.startswith(PREFIX)), names[0])]
            span = Span(rank, kind, (before - origin) / 1e6, (time - origin) / 1e6)
            if spans and spans[-1].kind == kind and spans[-1].end == span.start:
                span = span._replace(start=spans.pop().start)
            spans.append(span)
        if active.pop(at, None) is None:
            active[at] = timed[at].name
        before = time
    return spans


def _draw(spans: list[Span], size: int, path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(10, 1.3 + 0.45 * size), layout="constrained")
    axes, labels = figure.subplots(), []
    total = max((span.end for span in spans), default=1e-3)
    for rank in range(size):
        own = [span for span in spans if span.rank == rank]
        bars = [(1e3 * span.start, 1e3 * (span.end - span.start)) for span in own]
        axes.broken_barh(bars, (rank - 0.4, 0.8), facecolors=[COLOURS[span.kind] for span in own])
        busy = sum(span.end - span.start for span in own if span.kind != "exchange")
        labels.append(f"rank {rank}\n{busy / total:.0%} in tasks")
    axes.set_yticks(range(size), labels)
    axes.set(xlim=(0, 1e3 * total), ylim=(size - 0.5, -0.5), xlabel="milliseconds")
    names = {"T": "T task", "P": "P task", "exchange": "exchange, or waiting for one"}
    handles = [Patch(color=COLOURS[kind], label=name) for kind, name in names.items()]
    handles.append(Patch(facecolor="white", edgecolor="black", label="other work"))
    figure.legend(handles=handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)
