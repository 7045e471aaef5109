"""The manifest, and the checksums that tie a store's arrays to it."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

import torch
import xxhash

from ...graph.topology import MAX_NODES
from ...storage.arrays import FileArray, ranges, raw

NAME, FORMAT, VERSION = "manifest.json", "pyg_neutron.graph", 1
MAX_MANIFEST = 64 << 20  # bytes
MAX_BYTES = 1 << 48  # of one array
SUM_BLOCK = 1 << 20
FOLDER = re.compile(r"arrays-[0-9a-f]{8}")
_FILE = re.compile(r"\w[\w.-]*")
_DIGEST = re.compile(rb'("digest":\s*")([0-9a-f]{16})')
_TYPES = """
    bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex64 complex128
"""
DTYPES = {name: getattr(torch, name) for name in _TYPES.split()}


def encode(content: dict[str, Any]) -> bytes:
    head = {"format": FORMAT, "version": VERSION, "digest": "0" * 16}
    text = json.dumps(head | content, indent=1).encode() + b"\n"
    if len(text) > MAX_MANIFEST:
        raise ValueError(
            f"The attributes that are no tensors take {len(text)} bytes, and may take "
            f"{MAX_MANIFEST}. Make tensors of the large ones"
        )
    return _DIGEST.sub(rb"\g<1>" + xxhash.xxh3_64_hexdigest(text).encode(), text, 1)


def is_store(path: Path) -> bool:
    if not (path / NAME).is_file():
        return False
    with open(path / NAME, "rb") as file:
        return FORMAT.encode() in file.read(MAX_MANIFEST)


def read_manifest(path: Path) -> dict[str, Any]:
    """Refuses what is newer, past the limits or altered, in that order."""
    if not (path / NAME).is_file():
        raise FileNotFoundError(
            f"{path} is no saved graph: it has no {NAME}. data.save and pyg-neutron convert "
            "write one"
        )
    with open(path / NAME, "rb") as file:
        text = file.read(MAX_MANIFEST + 1)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path / NAME, f"it is not JSON of under {MAX_MANIFEST} bytes") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is no saved graph: its {NAME} is another program's")
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, and this pyg_neutron reads "
            f"version {VERSION}. Upgrade pyg_neutron"
        )
    try:
        counts = [entry["count"] for entry in content["nodes"]]
        counts += [count for entry in content["edges"] for count in entry["size"]]
    except (KeyError, TypeError) as error:
        raise damaged(path / NAME, f"it is incomplete ({error!r})") from error
    for count in counts:
        if type(count) is not int or not 0 <= count <= MAX_NODES:
            raise ValueError(f"{path} claims {count!r} nodes, and a graph has at most {MAX_NODES}")
    blank, found = _DIGEST.sub(rb"\g<1>" + b"0" * 16, text, 1), content.get("digest")
    if xxhash.xxh3_64_hexdigest(blank) != found:
        raise damaged(path / NAME, "it does not match its digest")
    return content


def damaged(path: Any, reason: str) -> ValueError:
    return ValueError(
        f"{path} is damaged or was altered: {reason}. Save or convert the graph again"
    )


def check_name(path: Path, name: str) -> str:
    if not _FILE.fullmatch(name):
        raise damaged(path, f"it names {name!r}, which is no plain file name")
    return name


def check_shape(path: Path, shape: list[int], dtype: torch.dtype) -> None:
    whole = all(type(size) is int and size >= 0 for size in shape)
    if not whole or math.prod(max(1, size) for size in shape) * dtype.itemsize > MAX_BYTES:
        raise ValueError(f"{path} claims the shape {shape}, and an array has at most 2**48 bytes")


def checksums(array: FileArray, first: int = 0, last: int | None = None) -> bytes:
    """Eight bytes for each block of the whole file, from block `first` up to `last`."""
    content = FileArray(array.file, (array.nbytes,), torch.uint8)
    parts = ranges(array.nbytes, SUM_BLOCK)[first:last] if array.nbytes else []
    buffer = torch.empty(min(SUM_BLOCK, array.nbytes), dtype=torch.uint8)
    return b"".join(
        xxhash.xxh3_64_digest(raw(content.read(start, stop, buffer[: stop - start])))
        for start, stop in parts
    )
