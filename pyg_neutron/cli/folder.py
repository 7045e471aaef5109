"""The folder of a training run, which only rank 0 touches."""

from __future__ import annotations

import csv
import io
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ..distributed import Group
from ..distributed.agreement import Agreement
from ..io.checkpoint import file
from ..io.encodings import CHECKPOINT
from ..storage.atomic import lock, replacing, sync

METRICS = "metrics.csv"
# The settings that a checkpoint lacks if it is older than their flags.
_UNRECORDED = {"--class-weights": "none"}
Row = dict[str, float]


def refuse_earlier(folder: Path | None, outputs: list[Path]) -> None:
    for path in [*([folder / CHECKPOINT, folder / METRICS] if folder else []), *outputs]:
        if path.exists():
            resume = "--resume to continue that run, " * (path.name == CHECKPOINT)
            raise FileExistsError(f"{path} exists. Pass {resume}--overwrite, or another path")


def claim(folder: Path, stack: ExitStack) -> None:
    """Makes the folder, and keeps other runs out of it until `stack` closes or the rank dies."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give --out a folder")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only. Give --out another folder")
    if not lock(folder, stack):
        raise ValueError(f"Another run is writing to {folder}. Give --out another folder")
    if is_new:
        stack.callback(_remove_if_empty, folder)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _earlier(folder: Path) -> list[tuple[Path, Path]]:
    return [(folder / name, folder / f"{name}.replaced") for name in (CHECKPOINT, METRICS)]


def set_aside(folder: Path) -> None:
    """Hides the run that is being replaced, so that `--resume` cannot find it after a kill."""
    for path, aside in _earlier(folder):
        if path.exists():
            path.replace(aside)
    sync(folder)


def put_back(folder: Path) -> None:
    """Undoes `set_aside`, if the new run has no checkpoint yet."""
    for path, aside in _earlier(folder) if not (folder / CHECKPOINT).exists() else ():
        if aside.exists():
            aside.replace(path)


def forget_earlier(folder: Path) -> None:
    for _, aside in _earlier(folder):
        aside.unlink(missing_ok=True)


def read_run(folder: Path, group: Group) -> dict[str, Any] | None:
    """What the checkpoint holds beside weights and history. `None` if there is none."""
    path, extra = folder / CHECKPOINT, None
    found = [flag for (flag,) in group.share(path.exists())]
    with Agreement(group, "reading the run"):
        if any(found) and not found[0]:
            raise ValueError(
                f"{path} is on the host of rank {found.index(True)}, and rank 0 must read it. "
                "Give that host --node-rank 0, or copy the file"
            )
        if group.rank == 0 and found[0]:
            saved = file.read(path)
            if not isinstance(saved["extra"].get("settings"), dict):
                raise ValueError(f"{path} was not written by train. Name another folder")
            extra = {k: x for k, x in saved["extra"].items() if k not in ("best_model", "history")}
            extra["shapes"] = {key: tuple(x.shape) for key, x in saved["model"].items()}
    return group.share_object(extra)[0]


def can_resume(folder: Path, settings: dict[str, Any], group: Group) -> bool:
    """Whether there is a checkpoint. One of a run with other `settings` is refused."""
    if (run := read_run(folder, group)) is None:
        return False
    saved = _UNRECORDED | run["settings"]
    for name, value in settings.items():
        if saved.get(name, value) != value:
            raise ValueError(
                f"{folder / CHECKPOINT} was trained with {name} {saved[name]}, not {value}. Resume "
                "with the same, or give --out another folder"
            )
    return True


def read_metrics(folder: Path, epochs: int) -> list[Row]:
    """The rows of the first epochs. A kill may have cut the last line short."""
    path = folder / METRICS
    if not path.exists():
        return []
    lines = path.read_text().splitlines(keepends=True)
    try:
        cells = csv.DictReader(line for line in lines if line.endswith("\n"))
        rows = [{key: float(x) for key, x in row.items() if x} for row in cells]
        return [row | {"epoch": int(row["epoch"])} for row in rows if row["epoch"] <= epochs]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} was altered. Remove it to resume without its rows") from None


def write_metrics(folder: Path, columns: list[str], rows: list[Row], appends: bool) -> None:
    text = io.StringIO()
    table = csv.DictWriter(text, columns, extrasaction="ignore")
    if not appends:
        table.writeheader()
    table.writerows(rows)
    with ExitStack() as stack:
        path = folder / METRICS if appends else stack.enter_context(replacing(folder / METRICS))
        with open(path, "a", newline="") as out:
            out.write(text.getvalue())
        sync(path)
