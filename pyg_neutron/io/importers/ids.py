"""Numbers the user's ids."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from torch import Tensor

from ...graph.topology import MAX_NODES
from ..store.writer import NODE_BYTES, StoreWriter
from .blocks import Block, Reading, warn
from .cells import MISSING
from .spool import Spool, tensors

BYTES_PER_ID = {False: 80, True: 96}  # Of the budget. At 64 and 80, 128 MiB was just exceeded.
STEP = 1 << 16


def declare_nodes(store: StoreWriter, kind: Any, count: int) -> None:
    """Refuses too many now, rather than after all the edges are read."""
    store.nodes(kind, count)
    if store.budget:
        store.budget.require(NODE_BYTES * count, f"sorting the edges of {count} nodes")


class Positions:
    """Ids that are row numbers, counted from `first`."""

    def __init__(self, count: int, origin: str, first: int = 0) -> None:
        self.count, self.first = count, first
        self.known = f"a node from {first} to {first + count - 1}, as numbered by {origin}"

    def find(self, block: Block, columns: list[int]) -> np.ndarray:
        out = np.stack([block.integers(at, f": it must be {self.known}") for at in columns])
        out -= self.first
        if out.size and not 0 <= out.min() <= out.max() < self.count:
            for at, ids in zip(columns, out, strict=True):
                block.check((ids < 0) | (ids >= self.count), at, f"is not {self.known}")
        return out.T

    def write(self, store: StoreWriter, kind: Any) -> None:
        if self.first:
            store.tensor(kind, "node_id", [torch.arange(self.first, self.first + self.count)])


class Ids:
    """Numbers ids in the order in which they appear, until `closed` names the table of nodes.

    A hash table with linear probing, worked a block at a time. Text stays on disk, and is known
    here by a 128-bit hash.
    """

    def __init__(self, reading: Reading, text: bool) -> None:
        self.reading, self.text, self.closed = reading, text, ""
        self.count, self.keys, self.slots = 0, bytearray(), np.full(1024, -1, np.int32)
        self.lengths, self.letters = (Spool(reading, x) for x in (np.int64, np.uint8))

    def find(self, block: Block, columns: list[int]) -> np.ndarray:
        """`[rows, len(columns)]` node numbers."""
        cells = pa.concat_arrays([self._read(block, at) for at in columns])
        if self.closed:
            out = self._lookup(self._keys_of(cells)).reshape(len(columns), -1)
            for at, found in zip(columns, out, strict=True):
                block.check(found < 0, at, f"is not an id in {self.closed}")
            return out.T
        across = np.arange(len(cells)).reshape(len(columns), -1).T.ravel()
        coded = cells.take(across).dictionary_encode()
        keys = self._keys_of(coded.dictionary)
        numbers = self._lookup(keys)
        if len(new := np.flatnonzero(numbers < 0)):
            numbers[new] = np.arange(self.count, self.count + len(new))
            self._add(keys[new], coded.dictionary.take(new), block)
        return numbers[coded.indices.to_numpy()].reshape(-1, len(columns))

    def _read(self, block: Block, column: int) -> Any:
        if not self.text:
            advice = ", as most ids are. If ids are text, pass text_ids=True (--text-ids)"
            advice += ". If they have passed through floats, their last digits are lost"
            return pa.array(block.integers(column, advice))
        cells = block.texts(column)
        block.check(_lengths(cells) == 0, column, "is no id")
        return cells

    def _keys_of(self, ids: Any) -> np.ndarray:
        if not self.text:
            return ids.to_numpy().view(np.uint64)[:, None]
        texts, hashes = ids.cast(pa.binary()), bytearray()
        for start in range(0, len(texts), 1 << 13):  # Each is a Python object for a moment.
            part = texts.slice(start, 1 << 13).to_numpy(zero_copy_only=False)
            hashes += b"".join(map(xxhash.xxh3_128_digest, part))
        return np.frombuffer(hashes, np.uint64).reshape(-1, 2)

    def stored(self) -> np.ndarray:
        return np.frombuffer(self.keys, np.uint64).reshape(-1, 1 + self.text)

    def _home(self, keys: np.ndarray) -> np.ndarray:
        mixed = keys[:, 0] * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        return (mixed >> np.uint64(65 - len(self.slots).bit_length())).view(np.int64)

    def _lookup(self, keys: np.ndarray) -> np.ndarray:
        out, stored = np.full(len(keys), -1, np.int32), self.stored()
        left, slot = np.arange(len(keys)), self._home(keys)
        while len(left):
            found = self.slots[slot]
            left, slot, found = (x[found >= 0] for x in (left, slot, found))
            equal = stored.take(found, 0) == keys.take(left, 0)
            same = equal[:, 0] & equal[:, -1]
            out[left[same]] = found[same]
            left, slot = left[~same], (slot[~same] + 1) & (len(self.slots) - 1)
        return out

    def _add(self, keys: np.ndarray, ids: Any, block: Block) -> None:
        first, self.count = self.count, self.count + len(keys)
        if self.count > MAX_NODES:
            raise ValueError(f"{block.where(0)}: more ids than the limit of {MAX_NODES} nodes")
        self.reading.id_bytes += len(keys) * BYTES_PER_ID[self.text]
        if self.reading.budget and self.reading.id_bytes > self.reading.budget:
            raise ValueError(
                f"{block.where(0)}: memory_budget is too small for the ids. It must be at least "
                f"{BYTES_PER_ID[self.text]} bytes for each node, and there are {self.count} so far"
            )
        self.keys += keys.tobytes()
        if self.text:
            _warn_of_gaps(ids, block)
            self.lengths.append(lengths := _lengths(ids))
            self.letters.append(np.frombuffer(ids.buffers()[2], np.uint8, lengths.sum()))
        if 2 * self.count > len(self.slots):
            del self.slots
            first, self.slots = 0, np.full(1 << (2 * self.count - 1).bit_length(), -1, np.int32)
        for start in range(first, self.count, STEP):
            slot = self._home(self.stored()[start : start + STEP])
            left = np.arange(start, start + len(slot))
            while len(left):
                free = self.slots[slot] < 0
                self.slots[slot[free]] = left[free]
                lost = self.slots[slot] != left
                left, slot = left[lost], (slot[lost] + 1) % len(self.slots)

    def write(self, store: StoreWriter, kind: Any) -> np.ndarray | None:
        """Writes `node_id`.

        Without a table of nodes, integer ids are sorted. The result is then each node's old number.
        """
        del self.slots
        if self.text:
            store.texts(kind, "node_id", self._texts())
            return None
        ids = self.stored().view(np.int64)[:, 0]
        order = None if self.closed else ids.argsort().astype(np.int32)
        if order is not None:
            ids.sort()
        store.tensor(kind, "node_id", tensors([ids]))
        return order

    def _texts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The ids in order, as offsets and bytes."""
        with open(self.letters.path, "rb") as file:
            for lengths in self.lengths.blocks():
                for part in np.array_split(lengths, 1 + (int(lengths.sum()) >> 22)):
                    offsets = np.concatenate([[0], part.cumsum()])
                    letters = np.fromfile(file, np.uint8, offsets[-1])
                    yield torch.from_numpy(offsets), torch.from_numpy(letters)


def _lengths(texts: Any) -> np.ndarray:
    return pc.binary_length(texts).to_numpy()


def _warn_of_gaps(ids: Any, block: Block) -> None:
    gaps = ids.filter(pc.is_in(pc.utf8_lower(ids), pa.array([*MISSING, "none", "total"])))
    for word in gaps.tolist():
        warn(
            f"{block.where(0)} or below: {word!r} was read as the id of one node. If it is none, "
            "remove its rows"
        )
