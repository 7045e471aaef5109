"""What the first cells of a column say about it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, Literal

Kind = Literal["empty", "number", "list", "date", "text"]

SAMPLE_ROWS = 200  # The rows that decide what a column holds.
MISSING = ("", "na", "n/a", "#n/a", "nan", "null", r"\n", "<na>")  # In lower case.
EXACT_FLOATS = 2**53  # Beyond it, a float64 no longer tells neighbouring integers apart.
_DIGITS = re.compile(r"(?i)[-+]?((\d[\d.,\xa0\u202f]*|\.\d+)(e[-+]?\d+)?|inf|nan)|true|false")
_GROUPED = r"[-+]?[1-9]\d{0,2}([.,\xa0\u202f])\d{3}(\1\d{3})*((?!\1)[.,]\d*)?"
_NUMBER = re.compile(rf"(?i){_GROUPED}|[-+]?((\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?|inf)|true|false")
_ADDRESS = re.compile(r"[12]\d\d(\.[12]\d\d){3}")
_ITEM = r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?"
_LIST = re.compile(rf"\[\s*{_ITEM}([,\s]+{_ITEM})*\s*\]|{_ITEM}(, ?{_ITEM}){{2,}}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(Z|[-+]\d\d:?\d\d)?)?")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,18}")
_FLOAT = re.compile(r"[-+]?(0|[1-9]\d{0,18})([.]\d{0,30}|,0)?([eE][-+]\d\d?)?")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+|\d{16,}\.0+")


def is_digits(cell: str) -> bool:
    """Whether this is a number, or something else that no header has, such as `01.02.2024`."""
    return bool(_DIGITS.fullmatch(cell))


def is_number(cell: str) -> bool:
    """`1,234.5` counts, so that it is reported and its column is not left out."""
    return bool(_NUMBER.fullmatch(cell)) and not _ADDRESS.fullmatch(cell)


def is_integer(cell: str) -> bool:
    """Whether the integer would be printed as this very text."""
    return bool(_INTEGER.fullmatch(cell))


def filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.lower() not in MISSING]


def mostly(test: Callable[[str], Any], cells: Sequence[str]) -> bool:
    """A majority decides, so that a bad cell is reported and does not change its column's type."""
    cells = filled(cells)
    return 2 * sum(bool(test(cell)) for cell in cells) >= len(cells)


def whole(cell: str) -> int | None:
    """The integer in `7`, `7.0` or `7.000e+00`. Not in `007`, or in a rounded `1.23457E+11`."""
    if not _FLOAT.fullmatch(cell):
        return None
    number = Decimal(cell.replace(",", "."))
    _, digits, exponent = number.as_tuple()
    is_exact = number == int(number) and (int(exponent) <= 0 or len(digits) == 1)
    fits = abs(number) < 2**63 if cell.lstrip("+-").isdigit() else abs(number) < EXACT_FLOATS
    return int(number) if is_exact and fits else None


def is_whole(cell: str) -> bool:
    return whole(cell.removeprefix("'")) is not None


def is_padded(cell: str) -> bool:
    return bool(re.fullmatch(r"'?0\d+", cell))


def is_rounded(cell: str) -> bool:
    """Whether this is a large integer that has passed through a float."""
    return bool(_ROUNDED.fullmatch(cell)) and not is_whole(cell)


def are_texts(cells: Sequence[str]) -> bool:
    """Whether these ids must be kept as text, as `007` must. A rounded id is reported later."""
    return any(map(is_padded, cells)) or not mostly(lambda x: is_whole(x) or is_rounded(x), cells)


def counts_rows(cells: Sequence[str]) -> bool:
    return any(list(cells) == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def kind_of(cells: Sequence[str]) -> Kind:
    if not (cells := filled(cells)):
        return "empty"
    if mostly(is_number, cells):
        return "number"
    if all(map(_DATE.fullmatch, cells)):
        return "date"
    if all(map(_LIST.fullmatch, cells)):
        lengths = {len(re.findall(_ITEM, cell)) for cell in cells}
        return "list" if len(lengths) == 1 else "text"
    return "text"


def floats(cells: Sequence[str]) -> list[float]:
    """The cells that are plain numbers."""
    return [float(cell) for cell in cells if re.fullmatch(_ITEM, cell)]
