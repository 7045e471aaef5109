"""The file: what `torch.save` writes, then a line with the format's version and a checksum."""

from __future__ import annotations

import io
import os
import pickle
import re
from pathlib import Path
from typing import Any

import torch
import xxhash

from ...storage.atomic import replacing

VERSION = 1
_SEAL = re.compile(rb"\npyg_neutron checkpoint (\d+) (\w+)\n\Z")


def check_storable(name: str, value: Any) -> None:
    """Finds out now, not after a crash, that a value would not load."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        raise TypeError(
            f"A checkpoint cannot hold '{name}': it takes tensors, numbers, text and containers "
            "of them. Pass an object's state_dict(), or an array's tolist()"
        ) from None


def _checksum(path: Path, size: int) -> bytes:
    found = xxhash.xxh3_64()
    with open(path, "rb") as file:
        while chunk := file.read(min(1 << 20, size - file.tell())):
            found.update(chunk)
    return found.hexdigest().encode()


def write(path: Path, state: dict[str, Any]) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. A checkpoint is one file")
    with replacing(path) as temporary, open(temporary, "wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        file.flush()
        file.write(
            b"\npyg_neutron checkpoint %d %s\n" % (VERSION, _checksum(temporary, file.tell()))
        )


def read(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - 256))
        seal = _SEAL.search(file.read())
    if seal is None:
        raise ValueError(f"{path} is cut short, or was not written by save_checkpoint")
    if int(seal[1]) != VERSION:
        raise ValueError(
            f"{path} has checkpoint format {int(seal[1])}, and this pyg_neutron reads format "
            f"{VERSION}. Upgrade pyg_neutron"
        )
    if _checksum(path, start + seal.start()) != seal[2]:
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise ValueError(f"{path} holds Python objects, which are never loaded") from None
