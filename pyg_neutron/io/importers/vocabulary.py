"""Numbers the texts of a column: classes, categories or relations."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from .blocks import Block, Table, warn


class Vocabulary:
    """Texts get codes as they appear. In `names`, the new ones follow the `earlier`, sorted."""

    def __init__(self, limit: int, problem: str, earlier: Sequence[str] = ()) -> None:
        self.limit, self.problem, self.earlier = limit, problem, list(earlier)
        self.codes = {name: code for code, name in enumerate(earlier)}

    def encode(
        self, block: Block, column: int, cells: Any, gaps: Sequence[str] = ("",)
    ) -> np.ndarray:
        """The codes of a column's `cells`, and -1 for `gaps`, which are in lower case."""
        coded, codes = pc.dictionary_encode(cells), self.codes
        found = [
            -1 if name.lower() in gaps else codes.setdefault(name, len(codes))
            for name in coded.dictionary.tolist()
        ]
        out = np.array(found, np.int64)[coded.indices.to_numpy()]
        block.check(out >= self.limit, column, self.problem)
        return out

    def warn_of_twins(self, table: Table, column: int) -> None:
        """`Oslo`, `OSLO` and `Oslo.` are more likely one value than three."""
        first: dict[str, str] = {}
        for name in self.codes:
            other = first.setdefault(
                unicodedata.normalize("NFKC", name).casefold().rstrip("."), name
            )
            if other != name:
                warn(f"{table.path}: {other!a} and {name!a} in {table.title(column)} count as two")
                return

    @property
    def names(self) -> list[str]:
        return self.earlier + sorted(list(self.codes)[len(self.earlier) :])

    def numbers(self) -> np.ndarray:
        """For each code its place in `names`, and -1 for the code -1."""
        return np.append(np.argsort([self.codes[name] for name in self.names]), -1).astype(np.int64)
