"""The folder of a training run, which only rank 0 touches."""

from __future__ import annotations

import csv
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..distributed import Group
from ..distributed.agreement import Agreement
from ..io.checkpoint import file
from ..storage.atomic import lock

CHECKPOINT, METRICS = "checkpoint.pt", "metrics.csv"


def refuse_earlier(folder: Path | None, outputs: list[Path]) -> None:
    for path in [*([folder / CHECKPOINT, folder / METRICS] if folder else []), *outputs]:
        if path.exists():
            resume = "--resume to continue that run, " * (path.name == CHECKPOINT)
            raise FileExistsError(f"{path} exists. Pass {resume}--overwrite, or another path")


def claim(folder: Path, stack: ExitStack) -> None:
    """Makes the folder, and keeps other runs out of it until `stack` closes or the rank dies."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Give --out a folder")
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder} is read-only. Give --out another folder")
    if not lock(folder, stack):
        raise ValueError(f"Another run is writing to {folder}. Give --out another folder")


def can_resume(folder: Path, settings: dict[str, Any], group: Group) -> bool:
    """Whether there is a checkpoint. One of a run with other `settings` is refused."""
    path = folder / CHECKPOINT
    found = [flag for (flag,) in group.share(path.exists())]
    with Agreement(group, "train"):
        if any(found) and not found[0]:
            raise ValueError(
                f"{path} is on the host of rank {found.index(True)}, and rank 0 must read it. "
                "Give that host --node-rank 0, or copy the file"
            )
        if group.rank == 0 and found[0]:
            saved = file.read(path)["extra"].get("settings")
            if not isinstance(saved, dict):
                raise ValueError(f"{path} was not written by train. Give --out another folder")
            for name, value in settings.items():
                if saved.get(name, value) != value:
                    raise ValueError(
                        f"{path} was trained with {name} {saved[name]}, not {value}. Resume with "
                        "the same, or give --out another folder"
                    )
    return bool(found[0])


def write_metrics(folder: Path, history: list[dict[str, float]], group: Group) -> None:
    with Agreement(group, "train"):
        if group.rank == 0:
            with file.replaced(folder / METRICS) as path, open(path, "w", newline="") as out:
                table = csv.DictWriter(out, list({key: None for row in history for key in row}))
                table.writeheader()
                table.writerows(history)
