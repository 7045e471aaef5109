"""Keeps edges and their attributes on disk, and merges them for an undirected graph."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from ..store import StoreWriter
from .blocks import Reading
from .spool import Spool, release, tensors

Numbers = tuple[np.ndarray | None, np.ndarray | None]  # New ones for the sources and the targets.


class EdgeSpool:
    """Pairs of nodes, and attributes with a row for each pair."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.pairs = reading, Spool(reading, np.int32, (2,))
        self.attributes: dict[str, Spool] = {}
        # What turns the rows of an attribute into their final form, if they do not have it.
        self.finishers: dict[str, Callable[[Iterable[np.ndarray]], Iterable[np.ndarray]]] = {}

    def _blocks(self, both_ways: bool, numbers: Numbers) -> Iterator[np.ndarray]:
        """With `both_ways`, each edge is followed by its reverse, as in OGB."""
        for pairs in self.pairs.blocks(self._step):
            for end, new in enumerate(numbers):
                if new is not None:
                    pairs[:, end] = new[pairs[:, end]]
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
        numbers: Numbers = (None, None),
    ) -> None:
        """Between two node types, `undirected` adds a reverse type, as `ToUndirected` does."""
        if undirected and kind is not None and kind[0] != kind[2]:
            reverse = (kind[2], f"rev_{kind[1]}", kind[0])
            self._write_attributes(store, reverse, False)
            pairs = (x.t().flip(0) for x in tensors(self._blocks(False, numbers)))
            store.edges(reverse, size[::-1], pairs)
        elif undirected:
            release()
            self._merge(size[0], numbers, 2 * store.block_bytes)
            both_ways, numbers = False, (None, None)
        self._write_attributes(store, kind, both_ways)
        for spool in self.attributes.values():
            spool.remove()

        def ends() -> Iterator[Tensor]:
            yield from (pairs.t() for pairs in tensors(self._blocks(both_ways, numbers)))
            self.pairs.remove()

        release()
        store.edges(kind, size, ends())

    def _write_attributes(self, store: StoreWriter, kind: Any, both_ways: bool) -> None:
        for name, spool in self.attributes.items():
            rows = (np.repeat(x, 2, 0) if both_ways else x for x in spool.blocks())
            finish = self.finishers.get(name)
            store.tensor(kind, name, tensors(finish(rows) if finish else rows))

    def _merge(self, count: int, numbers: Numbers, nbytes: int) -> None:
        """Keeps each pair once in each direction and relation, with its first row's attributes.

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
                relations = dict(zip(self.attributes, spools[1:], strict=True)).get("edge_type")
                order, first = _sorted(keys, relations and relations.whole(), bool(columns))
                self.pairs.append(keys[first].view("<i4").reshape(-1, 2))
                for column, spool in zip(columns, spools[1:], strict=True):
                    column.append(spool.whole()[order[first]])
                for spool in spools:
                    spool.remove()
                bar.update(len(keys))


def _sorted(keys: np.ndarray, relations: Any, needs_order: bool) -> tuple[np.ndarray, np.ndarray]:
    """Sorts `keys` in place. Returns the order, and which entries differ from the one before."""
    order = np.empty(0, np.int64)
    if needs_order:
        order = np.lexsort((keys,) if relations is None else (relations, keys))
    keys.sort()
    differs = keys[1:] != keys[:-1]
    if relations is not None:
        differs |= np.diff(relations[order]) != 0
    return order, np.concatenate([[True], differs])
