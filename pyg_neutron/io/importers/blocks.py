"""What all formats give: tables, blocks of their rows, and cells as numbers, ids or text."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from ..export import unguarded
from .cells import EXACT_FLOATS, MISSING, Kind, is_integer, kind_of, whole

MAX_COLUMNS = 16384


@dataclass
class Reading:
    """What the tables of one conversion share."""

    block_bytes: int
    scratch: Path
    progress: bool = False
    budget: int | None = None
    dry_run: bool = False  # Only the first block of each table is read.
    id_bytes: int = 0  # What the ids of all node types take so far.

    def bar(self, name: str, total: int | None, unit: str) -> Any:
        return tqdm(desc=name, total=total, unit=unit, unit_scale=True, disable=not self.progress)

    def rows(self, row_bytes: int) -> int:
        """How many such rows a block has."""
        return max(1, min(self.block_bytes // 2, 8 << 20) // max(1, row_bytes))


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


@contextmanager
def named(path: Path) -> Iterator[None]:
    """Adds the file's name to what libraries say about a damaged one."""
    try:
        yield
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def row_of(path: Path, first: int, row: int) -> str:
    return f"{path}, row {first + row} (from 0)"


class Table:
    """A file of rows. `sample` has each column's first cells as text."""

    path: Path
    reading: Reading
    sample: list[list[str]]
    names: list[str] | None = None
    rows: int | None = None
    is_typed = True  # Whether the file tells the text "1" from the number 1.
    is_array = False
    has_own_header = True  # Otherwise the `names` are only what a comment suggests.
    index: Sequence[int] = ()  # The columns that the file declares to be pandas' index.
    texts: Sequence[int] = ()  # The columns that the file declares to be text.
    size: tuple[int, int] | None = None  # The shape of an adjacency matrix.
    first_id = 0  # What such a matrix calls its first row.
    comments: Sequence[str] = ()  # Those above the rows.
    empty_row: tuple[str, bool] | None = None  # The first among the rows, and if it has cells.

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        """Blocks that have at least the `columns`, and the `numbers` for `Block.numbers`."""
        raise NotImplementedError

    @cached_property
    def kinds(self) -> list[Kind]:
        return [kind_of(cells) for cells in self.sample]

    def name(self, column: int) -> str | int:
        """What the options call this column."""
        return self.names[column] if self.names and self.names[column] else column

    def title(self, column: int) -> str:
        name = self.name(column)
        return repr(name) if isinstance(name, str) else f"the column at position {column}"


class Block:
    """Consecutive rows. `where` names the file and the line of one of them."""

    is_typed = True
    decimal_comma = False

    def __init__(self, count: int, where: Callable[[int], str], columns: dict[int, Any]) -> None:
        self.count, self.where, self.columns = count, where, columns

    def __len__(self) -> int:
        return self.count

    def column(self, column: int) -> Any:
        """An Arrow array."""
        return self.columns[column]

    def _matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        """These columns as numbers, if that takes no step for each column."""
        return None

    def check(self, bad: np.ndarray, column: int, problem: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            cell = self.column(column)[row].as_py()
            shown = "an empty cell" if cell in (None, "") else repr(cell)[:80]
            raise ValueError(f"{self.where(row)}: {shown} in column {column + 1} {problem}")

    def is_text(self, column: int) -> bool:
        return pa.types.is_string(self.column(column).type)

    def texts(self, column: int) -> Any:
        """Without spaces around them, and without the apostrophes of `write_table`."""
        cells = self.column(column)
        if pa.types.is_nested(cells.type):
            self.check(np.ones(1, bool), column, "is not a single value")
        if pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        cells = pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")
        return cells if self.is_typed else unguarded(cells)

    def integers(self, column: int, advice: str = "") -> np.ndarray:
        cells = self.column(column)
        if not pa.types.is_string(cells.type):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                out = cells.cast(pa.int64()).to_numpy()
                if pa.types.is_floating(cells.type):
                    exact = 2 ** (np.finfo(f"f{cells.type.bit_width // 8}").nmant + 1)
                    self.check(abs(out) >= exact, column, "is a float too large to be exact")
                return out
        elif (out := _plain_integers(cells)) is not None:
            return out
        is_strict = self.is_typed and self.is_text(column)  # There, "1.0" and "1" are two ids.
        cells = self.texts(column)
        out = _plain_integers(
            cells if is_strict else pc.replace_substring_regex(cells, r"\.0$", "")
        )
        if out is not None and abs(out).max() < EXACT_FLOATS:
            return out
        values = [None if is_strict and not is_integer(x) else whole(x) for x in cells.to_pylist()]
        self.check(np.array([x is None for x in values]), column, f"is not an integer{advice}")
        return np.array(values, np.int64)

    def numbers(self, columns: Sequence[int], dtype: Any, gaps: str | None = "") -> np.ndarray:
        """`[rows, len(columns)]`, wider for columns of lists.

        `gaps` is the advice for a missing value. If it is `None`, that becomes NaN.
        """
        if (matrix := self._matrix(columns)) is None:
            matrix = np.concatenate([self._floats(column).T for column in columns]).T
        with np.errstate(over="ignore"):
            out = matrix.astype(dtype, copy=False)
        if (bad := np.isinf(out) if gaps is None else ~np.isfinite(out)).any():
            first = tuple(np.argwhere(bad)[0])
            place = f" in column {columns[first[1]] + 1}" if out.shape[1] == len(columns) else ""
            problem = f"missing{gaps}" if np.isnan(out[first]) else "infinite or too large"
            raise ValueError(f"{self.where(int(first[0]))}: a value{place} is {problem}")
        return out

    def _floats(self, column: int) -> np.ndarray:
        cells = self.column(column)
        if not hasattr(cells.type, "value_type"):
            return self._parsed(cells, [column], self.decimal_comma)
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        width = int(lengths.max())
        problem = f"is a list that does not have {width} values"
        self.check((lengths != width) & (lengths > 0), column, problem)
        out = np.full((len(self), width), np.nan)
        if width:
            out[lengths > 0] = self._parsed(cells.flatten(), [column] * width, False, lengths > 0)
        return out

    def _parsed(
        self, cells: Any, columns: Sequence[int], comma: bool, rows: Any = slice(None)
    ) -> np.ndarray:
        """The numbers in the cells of `columns` and `rows`, which are given row after row."""
        if not comma:
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                out = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
                return out.reshape(-1, len(columns))
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(cells.cast(pa.string()))).fill_null("")
        cells = pc.if_else(pc.is_in(cells, pa.array(MISSING)), "nan", cells)
        for old, new in [("true", "1"), ("false", "0")]:
            cells = pc.if_else(pc.equal(cells, old), new, cells)
        mark, name = (",", "comma") if comma else (r"\.", "point")
        number = rf"^[-+]?((\d+{mark}?\d*|{mark}\d+)(e[-+]?\d+)?|inf|nan)$"
        good = np.ones((len(self), len(columns)), bool)
        matches = pc.match_substring_regex(cells, number).to_numpy(zero_copy_only=False)
        good[rows] = matches.reshape(-1, len(columns))
        at = int(good.argmin()) % len(columns)
        self.check(~good[:, at], columns[at], f"is not a plain number with a decimal {name}")
        out = pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy()
        return out.reshape(-1, len(columns))


def _plain_integers(cells: Any) -> np.ndarray | None:
    """Arrow would also read `007` and `0x1f`."""
    padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))
    if not pc.any(padded).as_py():
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64()).to_numpy()
    return None
