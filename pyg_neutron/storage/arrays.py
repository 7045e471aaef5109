"""Arrays in files, and reading them block by block while the block before is worked on.

Streaming copies into buffers rather than mapping the files. A buffer can be pinned, and its size
is all that the process then holds: the rest is page cache, which the system takes back at will.
"""

from __future__ import annotations

import copy
import errno
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import IO, Any

import torch
from torch import Tensor

from . import host

Range = tuple[int, int]
TILE = 16  # Columns that lie together in a `Tiled` array.
PIECE = 1 << 13  # Rows of a tile that pass through memory at once.


def ranges(count: int, step: int) -> list[Range]:
    """At least one range, so that an empty array gives an empty block."""
    return [(start, min(start + step, count)) for start in range(0, max(1, count), step)]


def raw(x: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU."""
    return x.detach().as_strided((x.numel(),), (1,)).view(torch.uint8).numpy().data


class OpenFile:
    """Stays readable after its name is removed, and is closed with its last array."""

    def __init__(self, file: IO[bytes], name: str | None = None) -> None:
        self.descriptor, self.name = file.fileno(), name or file.name
        weakref.finalize(self, file.close)
        if not hasattr(os, "preadv"):
            raise OSError("Saved graphs and memory budgets need Linux. On Windows, use WSL")


class FileArray:
    """A row-major array."""

    def __init__(self, file: OpenFile, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.file, self.shape, self.dtype, self.offset = file, tuple(shape), dtype, 0
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return len(self) * self.row_bytes

    def rows(self, start: int, stop: int) -> FileArray:
        part = copy.copy(self)
        part.shape, part.offset = (stop - start, *self.shape[1:]), self._at(start)
        return part

    def _at(self, row: int) -> int:
        return self.offset + row * self.row_bytes

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        out = torch.empty((stop - start, *self.shape[1:]), dtype=self.dtype) if out is None else out
        rest, at = raw(out), self._at(start)
        while rest:
            if not (count := os.preadv(self.file.descriptor, [rest[: 1 << 30]], at)):
                raise OSError(f"{self.file.name} was cut short while it was in use")
            rest, at = rest[count:], at + count
        return out

    def announce(self, start: int, stop: int) -> None:
        """These rows will be read next."""
        if hasattr(os, "posix_fadvise") and (size := (stop - start) * self.row_bytes):
            os.posix_fadvise(self.file.descriptor, self._at(start), size, os.POSIX_FADV_WILLNEED)

    def write(self, start: int, block: Tensor) -> None:
        block = block.to("cpu", self.dtype).resolve_conj().resolve_neg().contiguous()
        rest, at = raw(block), self._at(start)
        while rest:
            try:
                count = os.pwrite(self.file.descriptor, rest[: 1 << 30], at)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                raise OSError(error.errno, f"{error.strerror}, for {self.file.name}") from None
            rest, at = rest[count:], at + count

    def append(self, block: Tensor) -> None:
        self.write(len(self), block)
        self.shape = (len(self) + len(block), *self.shape[1:])

    def mapped(self) -> Tensor:
        """A tensor whose pages all processes share. An edit stays private, and off the disk."""
        if self.nbytes == 0:
            return torch.empty(self.shape, dtype=self.dtype)
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        # Without MAP_NORESERVE, Linux refuses a writable map that is larger than its memory.
        flags = mmap.MAP_PRIVATE | (0x4000 if os.uname().sysname == "Linux" else 0)
        pages = mmap.mmap(
            self.file.descriptor, skip + self.nbytes, flags, offset=self.offset - skip
        )
        flat = torch.frombuffer(pages, dtype=self.dtype, offset=skip)
        return flat.view(self.shape).detach()


def scratch(shape: Sequence[int], dtype: torch.dtype, folder: Any = None) -> FileArray:
    """An array of zeros in a file without a name, which even a kill does not leave behind."""
    name = f"a scratch file in '{folder or tempfile.gettempdir()}'"
    name += "" if folder else " (TMPDIR chooses that folder)"
    file = OpenFile(tempfile.TemporaryFile(buffering=0, dir=folder), name)  # noqa: SIM115
    array = FileArray(file, shape, dtype)
    os.ftruncate(file.descriptor, array.nbytes)
    return array


class Tiled:
    """A scratch matrix of which a block of rows and a block of columns are both cheap.

    For a GPU it lies in the host's memory while that has room, and otherwise in a file.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: Any = None) -> None:
        self.shape, self.dtype, self.first = tuple(shape), dtype, 0
        count, starts = shape[0], range(0, shape[1], TILE)
        self.tiles: dict[int, FileArray | host.HostArray]
        is_gpu = device is not None and device.type != "cpu"
        self.is_pinned = is_gpu and host.has_room(len(starts), (count, TILE), dtype)
        if self.is_pinned:
            self.tiles = {at: host.HostArray((count, TILE), dtype, device) for at in starts}
            return
        whole = scratch((count * len(starts), TILE), dtype)
        self.tiles = {at: whole.rows(at // TILE * count, (at // TILE + 1) * count) for at in starts}

    def columns(self, span: slice) -> Tiled:
        part = copy.copy(self)
        part.shape, part.first = (self.shape[0], span.stop - span.start), self.first + span.start
        return part

    def _pieces(
        self, start: int, block: Tensor, first: int
    ) -> Iterator[tuple[Any, Range, slice, Tensor]]:
        """For each part of `block`: its tile, its rows and its columns there, and the part."""
        first, step = first + self.first, max(1, len(block)) if self.is_pinned else PIECE
        for top, bottom in ranges(len(block), step):
            for at, tile in self.tiles.items():
                left, right = max(at, first), min(at + TILE, first + block.size(1))
                if left < right:
                    part = block[top:bottom, left - first : right - first]
                    yield tile, (start + top, start + bottom), slice(left - at, right - at), part

    def announce(self, start: int, stop: int) -> None:
        for at, tile in self.tiles.items():
            if isinstance(tile, FileArray) and -TILE < at - self.first < self.shape[1]:
                tile.announce(start, stop)

    def read(self, start: int, stop: int, out: Tensor, first: int = 0) -> Tensor:
        """Fills `out` from column `first` on."""
        for tile, rows, columns, part in self._pieces(start, out, first):
            part.copy_(tile.read(*rows).to(out.device, non_blocking=self.is_pinned)[:, columns])
        return out

    def write(self, start: int, block: Tensor, first: int = 0) -> None:
        for tile, rows, columns, part in self._pieces(start, block, first):
            if part.size(1) < TILE:
                piece = tile.read(*rows)
                piece[:, columns] = part.cpu()
                part = piece
            tile.write(rows[0], part)


def stream(
    arrays: Sequence[FileArray | Tiled], parts: Sequence[Range], device: torch.device
) -> Iterator[list[Tensor]]:
    """Each range of rows of all arrays, on `device`. A block is overwritten after the next one."""
    if not parts:
        return
    link, largest = _FileLink(device), max(stop - start for start, stop in parts)
    with torch.inference_mode(False):
        buffers = [[link.buffer(a, largest) for a in arrays] for _ in parts[:2]]
    if device.type == "cpu":  # A thread would take a core from torch's, so the system reads ahead.
        for at, part in enumerate(parts):
            for array in arrays if at + 1 < len(parts) else ():
                array.announce(*parts[at + 1])
            yield link.send(arrays, buffers[at % 2], *part)[0]
        return

    def load(at: int) -> Any:
        link.wait_until_free(at % 2)
        return link.send(arrays, buffers[at % 2], *parts[at])

    with ThreadPoolExecutor(1, "pyg_neutron-prefetch") as reader:
        ready = load(0)
        for at in range(len(parts)):
            following = reader.submit(load, at + 1) if at + 1 < len(parts) else None
            yield link.receive(*ready)
            link.mark_used(at % 2)
            ready = following and following.result()


@cache
def _copy_stream(device: torch.device) -> Any:
    """One for all, because torch's allocator keeps freed blocks apart for each stream."""
    return torch.cuda.Stream(device)


class _FileLink:
    """From the host's buffers to a GPU, on a stream of its own. On the CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copies = _copy_stream(device) if device.type == "cuda" else None
        self.used: dict[int, Any] = {}

    def buffer(self, array: FileArray | Tiled, count: int) -> Tensor | None:
        if isinstance(array, Tiled) and array.is_pinned:
            return None
        is_pinned = self.copies is not None
        return torch.empty((count, *array.shape[1:]), dtype=array.dtype, pin_memory=is_pinned)

    def wait_until_free(self, slot: int) -> None:
        """Waiting for the work, not just the copy, keeps the host from piling up blocks."""
        if slot in self.used:
            self.used.pop(slot).synchronize()

    def send(
        self, arrays: Sequence[Any], buffers: Sequence[Tensor | None], start: int, stop: int
    ) -> tuple[list[Tensor], Any]:
        def read(array: Any, out: Tensor | None) -> Tensor:
            if out is None:
                shape = (stop - start, *array.shape[1:])
                out = torch.empty(shape, dtype=array.dtype, device=self.device)
            block = array.read(start, stop, out[: stop - start])
            return block.to(self.device, non_blocking=self.copies is not None)

        if self.copies is None:
            return list(map(read, arrays, buffers)), None
        # A new thread's GPU is the first one, on which leaving the stream would open a context.
        with torch.cuda.device(self.device), torch.cuda.stream(self.copies):
            return list(map(read, arrays, buffers)), self.copies.record_event()

    def receive(self, blocks: list[Tensor], arrived: Any) -> list[Tensor]:
        if arrived is not None:
            current = torch.cuda.current_stream(self.device)
            current.wait_event(arrived)
            for block in blocks:
                block.record_stream(current)
        return blocks

    def mark_used(self, slot: int) -> None:
        if self.copies is not None:
            self.used[slot] = torch.cuda.current_stream(self.device).record_event()
