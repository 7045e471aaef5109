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

from ..store import StoreWriter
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

    def take(self, rows: np.ndarray | None) -> Iterator[np.ndarray]:
        """The given rows, and NaN for row -1. `None` is all of them."""
        if rows is None:
            yield from self.blocks()
            return
        size = self.row_bytes
        stored = self.whole() if size <= 8 or self.rows <= 8 * self.step else None
        with open(self.path, "rb", buffering=0) as file:
            for start in range(0, max(1, len(rows)), self.step):
                wanted = rows[start : start + self.step]
                out = np.full((len(wanted), *self.shape), np.nan, self.dtype)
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


def label_blocks(labels: Spool, rows: np.ndarray | None, fill: int | None) -> Iterator[np.ndarray]:
    """Integers if all labels are whole, and `fill` for a missing one. Otherwise floats and NaN."""

    def is_whole(y: np.ndarray) -> bool:
        whole = (y == y.round()) & (abs(y) < 2**53)
        return bool((whole if fill is None else whole | np.isnan(y)).all())

    if all(map(is_whole, labels.blocks())):
        return (np.nan_to_num(y, nan=fill or 0).astype(np.int64) for y in labels.take(rows))
    return (y.astype(np.float32) for y in labels.take(rows))


class EdgeSpool:
    """Pairs of nodes, and attributes with a row for each pair."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.pairs = reading, Spool(reading, np.int32, (2,))
        self.attributes: dict[str, Spool] = {}

    def _blocks(self, both_ways: bool, numbers: np.ndarray | None) -> Iterator[np.ndarray]:
        """With `both_ways`, each edge is followed by its reverse, as in OGB."""
        for pairs in self.pairs.blocks(self._step):
            pairs = pairs if numbers is None else numbers[pairs]
            yield np.stack([pairs, pairs[:, ::-1]], 1).reshape(-1, 2) if both_ways else pairs

    @property
    def _step(self) -> int:
        return min(spool.step for spool in [self.pairs, *self.attributes.values()]) // 2 + 1

    def write(
        self,
        store: StoreWriter,
        kind: Any,
        size: tuple[int, int],
        both_ways: bool = False,
        undirected: bool = False,
        numbers: np.ndarray | None = None,
    ) -> None:
        """`numbers` gives the nodes new numbers."""
        if undirected:
            release()
            self._merge(size[0], numbers, 2 * store.block_bytes)
            both_ways, numbers = False, None
        for name, spool in self.attributes.items():
            rows = (np.repeat(x, 2, 0) if both_ways else x for x in spool.blocks())
            store.tensor(kind, name, tensors(rows))
            spool.remove()

        def ends() -> Iterator[Tensor]:
            yield from (pairs.t() for pairs in tensors(self._blocks(both_ways, numbers)))
            self.pairs.remove()

        release()
        store.edges(kind, size, ends())

    def _merge(self, count: int, numbers: np.ndarray | None, nbytes: int) -> None:
        """Keeps each pair once in each direction, with the attributes of its first row.

        Deals the edges into files by ranges of targets, each small enough to sort in memory.
        """
        part = np.zeros(count, np.int64)
        for pairs in self._blocks(False, numbers):
            np.add.at(part, pairs.ravel(), 1)
        columns = list(self.attributes.values())
        np.cumsum(part, out=part)
        part //= max(1, nbytes // (16 + sum(spool.row_bytes for spool in columns)))
        dealt: dict[Any, list[Spool]] = {}
        sources = [self._blocks(True, numbers), *(x.blocks(self._step) for x in columns)]
        with self.reading.bar("Merging", 4 * self.pairs.rows, " edges") as bar:
            for pairs, *values in zip(*sources, strict=True):
                parts = part[pairs[:, 1]]
                keys = pairs.view("<i8").ravel()  # The target is the upper half.
                order = parts.astype(np.min_scalar_type(part[-1])).argsort(kind="stable")
                sizes = np.bincount(parts)
                for at, stop in zip(np.flatnonzero(sizes), sizes.cumsum()[sizes > 0], strict=True):
                    rows = order[stop - sizes[at] : stop]
                    if at not in dealt:
                        dealt[at] = [Spool(self.reading, x.dtype) for x in (keys, *values)]
                    dealt[at][0].append(keys[rows])
                    for spool, x in zip(dealt[at][1:], values, strict=True):
                        spool.append(x[rows // 2])
                bar.update(len(pairs))
            for spool in [self.pairs, *columns]:
                os.truncate(spool.path, 0)
                spool.rows = 0
            for _, spools in sorted(dealt.items()):
                keys = spools[0].whole()
                order = keys.argsort(kind="stable") if columns else np.empty(0, np.int64)
                keys.sort()
                first = np.concatenate([[True], keys[1:] != keys[:-1]])
                self.pairs.append(keys[first].view("<i4").reshape(-1, 2))
                for column, spool in zip(columns, spools[1:], strict=True):
                    column.append(spool.whole()[order[first]])
                for spool in spools:
                    spool.remove()
                bar.update(len(keys))
