"""Keeps columns on disk until the store takes them."""

from __future__ import annotations

import ctypes
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .blocks import Reading


class Spool:
    """Rows in a temporary file. They have the shape of the first block."""

    def __init__(self, reading: Reading, dtype: Any, shape: tuple[int, ...] = ()) -> None:
        handle, self.path = tempfile.mkstemp(dir=reading.scratch)
        os.close(handle)
        self.reading, self.dtype, self.shape, self.rows = reading, np.dtype(dtype), shape, 0

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * int(np.prod(self.shape))

    @property
    def step(self) -> int:
        return max(1, min(self.reading.block_bytes // 4, 8 << 20) // max(8, self.row_bytes))

    def append(self, rows: np.ndarray) -> None:
        assert not self.rows or rows.shape[1:] == self.shape
        with open(self.path, "ab") as file:
            file.write(np.ascontiguousarray(rows, self.dtype).ravel().data)
        self.rows, self.shape = self.rows + len(rows), rows.shape[1:]

    def _read(self, start: int, count: int) -> np.ndarray:
        flat = np.fromfile(
            self.path, np.uint8, count * self.row_bytes, offset=start * self.row_bytes
        )
        return flat.view(self.dtype).reshape(-1, *self.shape)

    def whole(self) -> np.ndarray:
        return self._read(0, self.rows)

    def blocks(self, step: int = 0) -> Iterator[np.ndarray]:
        """At least one."""
        step = step or self.step
        return (self._read(start, step) for start in range(0, max(1, self.rows), step))

    def take(self, rows: np.ndarray | None, absent: Any = np.nan) -> Iterator[np.ndarray]:
        """The given rows, and `absent` for row -1. `None` is all of them."""
        if rows is None:
            yield from self.blocks()
            return
        size = self.row_bytes
        stored = self.whole() if size <= 8 or self.rows <= 8 * self.step else None
        with open(self.path, "rb", buffering=0) as file:
            for start in range(0, max(1, len(rows)), self.step):
                wanted = rows[start : start + self.step]
                out = np.full((len(wanted), *self.shape), absent, self.dtype)
                if stored is not None:
                    out[wanted >= 0] = stored[wanted[wanted >= 0]]
                for at in np.flatnonzero(wanted >= 0) if stored is None else ():
                    os.preadv(file.fileno(), [out[at : at + 1].data], int(wanted[at]) * size)
                yield out

    def remove(self) -> None:
        os.unlink(self.path)


def release() -> None:
    """Arrow and the C library keep what was freed, which the next step would add to."""
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def tensors(blocks: Iterable[np.ndarray]) -> Iterator[Tensor]:
    return (torch.from_numpy(np.require(rows, requirements=["C", "W"])) for rows in blocks)


def label_blocks(labels: Spool, rows: np.ndarray | None, gap: float | None) -> Iterator[np.ndarray]:
    """Floats and NaN, unless all labels are whole and their `gap` is -1 or there is none."""

    def is_whole(y: np.ndarray) -> bool:
        whole = (y == y.round()) & (abs(y) < 2**53)
        return bool((whole if gap is None else whole | np.isnan(y)).all())

    if gap in (None, -1) and all(map(is_whole, labels.blocks())):
        return (np.nan_to_num(y, nan=-1).astype(np.int64) for y in labels.take(rows))
    return (y.astype(np.float32) for y in labels.take(rows))
