"""`Texts`: a text for each node, read from a store as it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from ...storage.arrays import FileArray, ranges, raw

BLOCK = 1 << 14


class Texts(Sequence[str]):
    def __init__(self, offsets: FileArray, content: FileArray) -> None:
        self.offsets, self.content = offsets, content

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """PyG subsets a sequence along with the nodes only if it passes for a list or a tuple.

        A real subclass would look empty to compiled code, which reads a tuple's items directly.
        """
        return tuple

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def block(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Offsets from 0, and UTF-8 bytes."""
        offsets = self.offsets.read(start, stop + 1)
        return offsets - offsets[0], self.content.read(int(offsets[0]), int(offsets[-1]))

    def _between(self, start: int, stop: int) -> list[str]:
        offsets, content = self.block(start, stop)
        return [str(raw(content)[a:b], "utf-8") for a, b in pairwise(offsets.tolist())]

    def __getitem__(self, index: Any) -> Any:
        if hasattr(index, "tolist"):
            index = index.tolist()
        if isinstance(index, list):
            if index and isinstance(index[0], bool):
                return [text for text, kept in zip(self, index, strict=True) if kept]
            return [self[at] for at in index]
        found = range(len(self))[index]
        if isinstance(found, int):
            return self._between(found, found + 1)[0]
        if found and found.step == 1:
            return self._between(found.start, found.stop)
        return self[list(found)]

    def __iter__(self) -> Iterator[str]:
        for rows in ranges(len(self), BLOCK):
            yield from self._between(*rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Texts:
        return self

    def __repr__(self) -> str:
        return f"Texts({len(self)})"
