"""Reads a column of times without rounding them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .blocks import Block
from .cells import EXACT_FLOATS, MISSING, filled, floats
from .roles import Columns

NO_TIME = np.iinfo(np.int64).min  # NumPy's and pandas' NaT.


class Times:
    """Numbers stay as they are, and dates become nanoseconds since 1970 in UTC."""

    def __init__(self, columns: Columns) -> None:
        table, (self.column,) = columns.table, columns.roles["time"]
        self.are_dates = table.kinds[self.column] != "number"
        largest = max(map(abs, floats(filled(table.sample[self.column]))), default=0)
        self.dtype = np.int64 if self.are_dates or 2 * largest > EXACT_FLOATS else np.float64
        self.absent = NO_TIME if self.dtype == np.int64 else np.nan
        self.are_whole = True
        self.advice = (
            f"To leave the column out, pass {columns.source.how_to('drop', table, self.column)}"
        )

    def read(self, block: Block) -> np.ndarray:
        if self.dtype == np.float64:
            out = block.numbers([self.column], np.float64, gaps=None)[:, 0]
            block.check(abs(out) >= EXACT_FLOATS, self.column, f"is far too large. {self.advice}")
            self.are_whole &= bool(((out == out.round()) | np.isnan(out)).all())
            return out
        cells = block.column(self.column)
        if block.is_text(self.column) or pa.types.is_floating(cells.type):
            texts = block.texts(self.column)
            is_gap = pc.is_in(pc.utf8_lower(texts), pa.array([*MISSING, "nat"]))
            cells = pc.if_else(is_gap, None, texts if block.is_text(self.column) else cells)
        if (times := self._exact(cells)) is None:
            bad = np.array([self._exact(cells.slice(row, 1)) is None for row in range(len(cells))])
            problem = "is no whole number, or no time like 2024-02-01T13:00 from 1678 to 2261"
            block.check(bad, self.column, f"{problem}. {self.advice}")
            raise ValueError(f"{block.where(0)}: only some times have a zone. {self.advice}")
        return times

    def _exact(self, cells: pa.Array) -> np.ndarray | None:
        if self.are_dates and cells.type in (pa.string(), pa.large_string()):
            # pyarrow 15 lets the nanoseconds of other years overflow.
            is_outside = pc.or_(pc.less(cells, "1678"), pc.greater_equal(cells, "2262"))
            if pc.any(is_outside).as_py():
                return None
        types = [pa.timestamp("ns"), pa.timestamp("ns", "UTC")] if self.are_dates else [pa.int64()]
        for type_ in types:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return cells.cast(type_).cast(pa.int64()).fill_null(NO_TIME).to_numpy()
        return None

    def finish(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Integers, unless some time has a fraction."""
        for x in blocks:
            is_float = x.dtype == np.float64 and self.are_whole
            yield np.nan_to_num(x, nan=NO_TIME).astype(np.int64) if is_float else x
