"""What the table formats share: blocks of rows, and their cells as numbers, ids or text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tqdm import tqdm

from ..export import unguarded

SAMPLE_ROWS = 200  # The rows that decide what a column holds.
MAX_COLUMNS = 16384
MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
SEPARATORS = ("\t", ";", "|", ",", " ")
INDEX = "Unnamed: 0"  # What pandas calls a first column that has no name.
NAMES = {
    "source": "source src from sourceid srcid fromid sourcenode fromnode fromnodeid startid",
    "target": "target dst to targetid dstid toid targetnode tonode tonodeid endid dest destination",
    "weight": "weight weights edgeweight",
    "id": "id node nodeid vertex vertexid",
    "label": "label labels class y",
    "split": "split",
    **{f"{part}_mask": f"{part} {part}mask" for part in ("train", "test")},
    "val_mask": "val valmask valid validmask",
}
_NUMBER = re.compile(
    r"[-+]?((\d[\d.,\xa0\u202f]*|\.\d+)(e[-+]?\d+)?|inf|nan)|true|false", re.IGNORECASE
)


@dataclass
class Reading:
    """How one conversion reads its files."""

    block_bytes: int
    scratch: Path
    progress: bool = False
    header: bool | None = None  # For all tables, unlike `headers`.
    headers: dict[str, bool] = field(default_factory=dict)
    separators: dict[str, str] = field(default_factory=dict)
    missing_labels: Sequence[str] | None = None
    columns: dict[str, str | None] = field(default_factory=dict)

    def role(self, name: str) -> str | None:
        """What a column of this name holds, whatever its case and punctuation."""
        chosen = {plain(column): role for role, column in self.columns.items() if column}
        usual = (role for role in NAMES if plain(name) in NAMES[role].split())
        return chosen.get(plain(name)) or next((r for r in usual if r not in self.columns), None)

    def bar(self, name: str, total: int, unit: str) -> Any:
        return tqdm(desc=name, total=total, unit=unit, unit_scale=True, disable=not self.progress)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def mostly(test: Callable[[str], Any], cells: Sequence[str]) -> bool:
    """A majority decides, so that a bad cell is reported and does not change its column's type."""
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    return 2 * sum(bool(test(cell)) for cell in filled) >= len(filled)


def whole(cell: str) -> int | None:
    """The integer in `7`, `7.0` or `7.000e+00`. Not in `007`, or in a rounded `1.23457E+11`."""
    if not re.fullmatch(r"[-+]?(0|[1-9]\d{0,18})([.]\d{0,30}|,0)?([eE][-+]?\d\d?)?", cell):
        return None
    number = Decimal(cell.replace(",", "."))
    _, digits, exponent = number.as_tuple()
    exact = number == int(number) and (int(exponent) <= 0 or len(digits) == 1)
    return int(number) if exact and abs(number) < 2**63 else None


class Table:
    """A file of rows. `sample` has each column's first cells as text."""

    path: Path
    names: list[str] | None = None
    rows: int | None = None
    sample: list[list[str]]

    def blocks(self) -> Iterator[Block]:
        raise NotImplementedError

    def is_numeric(self, column: int) -> bool:
        return mostly(is_number, self.sample[column])


@dataclass
class Block:
    """Consecutive rows. `where` names the file and line of one of them."""

    cells: Any  # An Arrow table, or a NumPy array with two or more axes.
    where: Callable[[int], str]
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(self.cells)

    def check(self, bad: np.ndarray, column: int, problem: str) -> None:
        if bad.any():
            row = int(bad.argmax())
            cell = self._column(column)[row].as_py()
            shown = "an empty cell" if cell in (None, "") else repr(cell)[:80]
            raise ValueError(f"{self.where(row)}: {shown} in column {column + 1} {problem}")

    def _column(self, column: int) -> Any:
        if isinstance(self.cells, np.ndarray):
            return pa.array(self.cells[:, column])
        cells = self.cells.column(column).combine_chunks()
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        return cells.cast(pa.string()) if pa.types.is_large_string(cells.type) else cells

    def texts(self, column: int) -> Any:
        return pc.utf8_trim_whitespace(self._column(column).cast(pa.string())).fill_null("")

    def filled(self, column: int, gaps: Sequence[str]) -> list[str] | None:
        """The first texts that are not among `gaps`. `None` if the column's type is not text."""
        if not pa.types.is_string(self._column(column).type):
            return None
        cells = self.texts(column)
        kept = pc.invert(pc.is_in(pc.utf8_lower(cells), pa.array(gaps)))
        return cells.filter(kept)[:SAMPLE_ROWS].to_pylist()

    def integers(self, column: int, advice: str = "") -> np.ndarray:
        cells = self._column(column)
        if not pa.types.is_string(cells.type):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                out = cells.cast(pa.int64()).to_numpy()
                if pa.types.is_floating(cells.type):
                    exact = 2 ** (np.finfo(f"f{cells.type.bit_width // 8}").nmant + 1)
                    self.check(abs(out) > exact, column, "is a float too large to be an exact id")
                return out
            cells = self.texts(column)
        for tidy in (False, True):
            if tidy:
                cells = pc.replace_substring_regex(unguarded(self.texts(column)), r"\.0$", "")
            padded = pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1))
            if not pc.any(padded).as_py():
                with suppress(pa.ArrowInvalid):
                    return cells.cast(pa.int64()).to_numpy()
        values = [whole(cell) for cell in cells.to_pylist()]
        self.check(np.array([x is None for x in values]), column, f"is not an integer{advice}")
        return np.array(values, np.int64)

    def numbers(self, columns: Sequence[int], dtype: Any, missing: bool = False) -> np.ndarray:
        """`[rows, len(columns)]`, wider for columns of lists. A missing value is NaN."""
        if isinstance(self.cells, np.ndarray) and self.cells.dtype.kind in "biuf":
            parts = [self.cells if len(columns) == self.cells.shape[1] else self.cells[:, columns]]
        else:
            parts = [self._floats(column) for column in columns]
        with np.errstate(over="ignore"):
            parts = [part.astype(dtype, copy=False) for part in parts]
        out = parts[0] if len(parts) == 1 else np.concatenate([x.T for x in parts]).T
        if not missing and not np.isfinite(out).all():
            row, at = np.argwhere(~np.isfinite(out))[0, :2].tolist()
            place = f" in column {columns[at] + 1}" if out.shape[1] == len(columns) else ""
            raise ValueError(f"{self.where(row)}: a value{place} is missing, infinite or too large")
        return out

    def _floats(self, column: int) -> np.ndarray:
        cells, width = self._column(column), 1
        if hasattr(cells.type, "value_type"):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            cells, width = cells.flatten(), lengths[0]
            self.check(lengths != width, column, f"does not have {width} values")
        if not self.decimal_comma:
            with suppress(pa.ArrowInvalid):
                out = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
                return out.reshape(len(self), width)
        cells = pc.utf8_lower(self.texts(column))
        cells = pc.if_else(pc.is_in(cells, pa.array(MISSING)), "nan", cells)
        for old, new in [("true", "1"), ("false", "0")]:
            cells = pc.if_else(pc.equal(cells, old), new, cells)
        mark, name = (",", "comma") if self.decimal_comma else (r"\.", "point")
        number = rf"^[-+]?((\d+{mark}?\d*|{mark}\d+)(e[-+]?\d+)?|inf|nan)$"
        bad = ~pc.match_substring_regex(cells, number).to_numpy(zero_copy_only=False)
        self.check(bad, column, f"is not a plain number with a decimal {name}")
        return pc.replace_substring(cells, ",", ".").cast(pa.float64()).to_numpy()[:, None]
