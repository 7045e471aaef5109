"""Finds the record of how a graph's tables were read. docs/formats.md describes it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from .checkpoint import file
from .store.manifest import NAME, read_manifest

CHECKPOINT = "checkpoint.pt"  # In the folder of a run.


def recorded_encoding(path: str | os.PathLike[str]) -> dict[str, Any] | None:
    """That of a saved graph, or of the graph of a run. Only `convert` records one, for tables."""
    if Path(path, CHECKPOINT).is_file() and not Path(path, NAME).exists():
        return file.read(Path(path, CHECKPOINT))["extra"].get("inputs", {}).get("encoding")
    return read_manifest(Path(path)).get("encoding")


def encoding_of(path: str | os.PathLike[str]) -> dict[str, Any]:
    if (encoding := recorded_encoding(path)) is None:
        raise ValueError(
            f"{path} does not record how its tables were read. Leave out 'like', and pass the "
            "options that they were converted with"
        )
    return encoding
