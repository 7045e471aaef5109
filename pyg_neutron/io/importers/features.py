"""Turns columns into features: numbers, filled and scaled on request, and one-hot categories."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from .blocks import Block, warn
from .options import find
from .roles import Columns
from .vocabulary import Vocabulary

MAX_VALUES = 1024  # Of a category. Each takes a column of every row.


class Features:
    """`read` gives raw rows, and `encode` gives the features once all rows have been read.

    With an `earlier` record, the columns are found by their names and encoded as they were then.
    """

    def __init__(self, columns: Columns, earlier: dict[str, Any] | None) -> None:
        self.table, self.source, self.earlier = columns.table, columns.source, earlier
        options, found = self.source.options, columns.roles["features"]
        self.fill, self.scale = options.fill, options.scale
        self.numbers = [at for at in found if at not in columns.categories]
        known: dict[int, list[str]] = {at: [] for at in found if at in columns.categories}
        if earlier is not None:
            self.fill = earlier["fill"] if self.fill is None else self.fill
            self.scale = earlier["deviation"] is not None
            known = self._match(earlier, found)
        limit, problem = MAX_VALUES, f"is past the limit of {MAX_VALUES} values of a category"
        self.categories = {
            at: Vocabulary(limit if earlier is None else sys.maxsize, problem, values)
            for at, values in known.items()
        }
        is_encoded = bool(self.categories) or self.fill is not None or self.scale
        self.dtype = np.float64 if is_encoded else np.float32
        self.needs_all_rows = is_encoded and earlier is None
        self.sums: Any = None  # Of each number: a shift, a count, and the sums of two powers.
        self.filled = 0

    def _match(self, earlier: dict[str, Any], found: list[int]) -> dict[int, list[str]]:
        """Sets `numbers` in the earlier order, and returns the values of each category."""
        table = self.table
        names = [*(earlier["numbers"] or ()), *(name for name, _ in earlier["categories"])]
        had_header = any(isinstance(name, str) for name in names)
        if earlier["numbers"] is None or table.is_array or had_header != bool(table.names):
            if earlier["categories"]:
                raise ValueError(
                    f"{table.path} must have {'a' if had_header else 'no'} header, as the earlier "
                    "table had, so that its categories can be found"
                )
            return {}
        places = {table.name(at): at for at in found}
        columns = [places[x] if x in places else find(table, x, not had_header) for x in names]
        if absent := [name for name, at in zip(names, columns, strict=True) if at not in found]:
            raise ValueError(
                f"{table.path} lacks the feature {absent[0]!r}, which the earlier table had"
                + f", and {len(absent) - 1} more" * (len(absent) > 1)
            )
        present, count = [at for at in columns if at is not None], len(earlier["numbers"])
        self.numbers = present[:count]
        return {at: x for at, (_, x) in zip(present[count:], earlier["categories"], strict=True)}

    def read(self, block: Block) -> np.ndarray:
        """The numbers, then a code for each category."""
        out = np.empty((len(block), 0), self.dtype)
        if self.numbers:
            advice = ". Pass fill='mean' or fill=0 (--fill mean), or leave the column out (--drop)"
            out = block.numbers(self.numbers, self.dtype, advice if self.fill is None else None)
        self._tally(out.reshape(len(out), -1), block)
        codes = [x.encode(block, at, _values(block, at)) for at, x in self.categories.items()]
        return np.column_stack([out, *codes]) if codes else out

    def _tally(self, x: np.ndarray, block: Block) -> None:
        width = len(self.earlier["mean"]) if self.earlier else None
        width = width if self.sums is None else self.sums.shape[1]
        if width not in (None, x.shape[1]):
            raise ValueError(
                f"{block.where(0)}: there are {x.shape[1]} numbers in a row, and the earlier "
                f"{'table' if self.sums is None else 'rows'} had {width}"
            )
        self.sums = np.zeros((4, x.shape[1])) if self.sums is None else self.sums
        shift, count, first, second = self.sums
        if self.dtype == np.float32:
            count += len(x)
            first += x.sum(0, np.float64)
            return
        # Sums of differences from a column's first value keep the deviation of large numbers.
        present = ~np.isnan(x)
        firsts = np.nan_to_num(x[present.argmax(0), np.arange(x.shape[1])])
        shift[:] = np.where(count > 0, shift, firsts)
        x = np.where(present, x - shift, 0)
        count += present.sum(0)
        first += x.sum(0)
        second += np.einsum("ij,ij->j", x, x)
        self.filled += present.size - int(present.sum())

    def record(self) -> dict[str, Any]:
        """The encoding, as the manifest keeps it."""
        if self.earlier is not None:
            return self.earlier
        shift, count, first, second = self.sums
        mean, square = first / np.maximum(count, 1), second / np.maximum(count, 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        return {
            "numbers": None if self.table.is_array else [*map(self.table.name, self.numbers)],
            "categories": [[self.table.name(at), x.names] for at, x in self.categories.items()],
            "mean": (shift + mean).tolist(),
            "deviation": np.where(deviation > 0, deviation, 1).tolist() if self.scale else None,
            "fill": self.fill,
        }

    def encode(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        if self.dtype == np.float32:
            yield from blocks
            return
        record = self.record()
        mean, widths = np.array(record["mean"]), [len(x) for _, x in record["categories"]]
        starts = len(mean) + np.cumsum([0, *widths])
        step = self.table.reading.rows(8 * int(starts[-1]))
        for raw in (x[at : at + step] for x in blocks for at in range(0, len(x), step)):
            shape, raw = raw.shape[1:], raw.reshape(len(raw), -1)
            x = raw[:, : len(mean)]
            if self.fill is not None:
                x = np.where(np.isnan(x), mean if self.fill == "mean" else self.fill, x)
            out = np.zeros((len(raw), starts[-1]), np.float32)
            with np.errstate(over="ignore"):
                out[:, : len(mean)] = (x - mean) / record["deviation"] if self.scale else x
            if not np.isfinite(out).all():
                raise ValueError(f"{self.table.path}: a value is too large for a float32")
            for at, vocabulary in enumerate(self.categories.values()):
                values = raw[:, len(mean) + at].astype(np.int64)
                values = values if self.earlier else vocabulary.numbers()[values]
                rows = np.flatnonzero((values >= 0) & (values < widths[at]))
                out[rows, starts[at] + values[rows]] = 1
            yield out if self.categories else out.reshape(len(out), *shape)

    def check(self) -> None:
        """Warns of what looks wrong once all rows have been read."""
        for at, vocabulary in self.categories.items():
            vocabulary.warn_of_twins(self.table, at)
            if self.earlier and (new := vocabulary.names[len(vocabulary.earlier) :]):
                warn(
                    f"{self.table.path}: {self.table.title(at)} has {len(new)} value(s) that the "
                    f"earlier table lacked, such as {new[0]!r}. They are encoded as no value"
                )

    def notes(self) -> list[str]:
        """What was done to the columns, for the summary."""
        table, way = self.table, "the mean" if self.fill == "mean" else self.fill
        found = [f"{table.name(at)} has {len(x.names)} values" for at, x in self.categories.items()]
        found += [f"{self.filled:,} gaps filled with {way}"] * bool(self.filled)
        return found + ["scaled"] * self.scale


def _values(block: Block, column: int) -> Any:
    """A category's texts. pandas writes `3.0` for 3 once a column has a gap, and Arrow `true`."""
    cells = pc.replace_substring_regex(block.texts(column), r"^(-?\d+)\.0$", r"\1")
    lower = pc.utf8_lower(cells)
    return pc.if_else(pc.match_substring_regex(lower, "^(true|false)$"), lower, cells)
