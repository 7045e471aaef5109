"""Has Arrow's CSV parser split a text into cells.

The parser gets a line for each cell and a mark for each line end, so it returns one column. It
would spend microseconds on every column of every chunk otherwise, which makes wide tables
quadratic, and it would refuse rows of other lengths, such as comments. Quotes are the parser's
business alone: inside them, the separators and line ends are put back afterwards.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from .lines import LINE_END

Row = tuple[int, list[str]]  # The number of its first line, and its cells.
QUOTED = r'"[^"]*(?:""[^"]*)*"(?!")'
_MARKS = {"\r\n": "\x002", "\r": "\x001", "\n": "\x000"}
_EMPTY = re.compile(r"[ \t,;|]*")
# A spreadsheet's error values begin as comments do.
_COMMENT = re.compile(r"%|#(?!N/A\b|(REF|VALUE|NUM|NULL|DIV/0|SPILL|CALC)!|NAME\?)")


def is_empty(line: str) -> bool:
    return bool(_EMPTY.fullmatch(line))


def is_comment(line: str) -> bool:
    return bool(_COMMENT.match(line))


class Rows:
    """The rows of `text`, which ends with a line end.

    Row `i` has the `widths[i]` cells from `cells[starts[i]]`. It begins at the line `lines[i]`,
    counted from 0, and ends before `lines[i + 1]`. A last row whose quote is open is left out.
    """

    def __init__(self, text: str, separator: str) -> None:
        self.text, self.separator = text, separator
        self.cells = self._split()
        ends = np.flatnonzero(pc.starts_with(self.cells, "\0").to_numpy(zero_copy_only=False))
        self.is_open = not len(ends) or ends[-1] < len(self.cells) - 1
        self.starts = np.append(0, ends + 1)[:-1]
        self.widths = ends - self.starts
        self.lines = np.arange(len(ends) + 1)
        if '"' in text and pc.any(pc.match_substring_regex(self.cells, "[\r\n]")).as_py():
            self.lines[1:] = pc.count_substring(self.cells, "\0").to_numpy().cumsum()[ends]
            self._restore()

    def _split(self) -> pa.Array:
        text, separator = self.text, self.separator
        if separator != " " and f'{separator} "' in text:  # As in `1, "a, b"`.
            text = re.sub(rf"(?<![^{separator}\r\n]) *({QUOTED})", r"\1", text)
        data = text.encode(errors="replace")
        for end, mark in _MARKS.items():
            if end in text:
                data = data.replace(end.encode(), f"{separator}{mark}{separator}".encode())
        data = data.replace(separator.encode(), b"\n")
        data = data.replace(b"\t", b"\r") if separator == " " else data
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=["c"]
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=separator == " "
            ),
            pyarrow.csv.ConvertOptions(column_types={"c": pa.string()}),
        )
        return table.column(0).combine_chunks()

    def _restore(self) -> None:
        changes = {"\r": "\t", "\n": self.separator}
        changes |= {f"{self.separator}{x}{self.separator}": end for end, x in _MARKS.items()}
        for old, new in changes.items():
            self.cells = pc.replace_substring(self.cells, old, new)

    @cached_property
    def raw(self) -> list[str]:
        """The lines as they are written."""
        return LINE_END.split(self.text)

    def rest(self) -> str:
        """The text of the row whose quote is open."""
        if not self.is_open:
            return ""
        starts = [0, *(end.end() for end in LINE_END.finditer(self.text))]
        return self.text[starts[self.lines[-1]] :]

    def row(self, at: int) -> list[str]:
        return [
            cell.strip() for cell in self.cells.slice(self.starts[at], self.widths[at]).tolist()
        ]


def rows_of(text: str, separator: str) -> Iterator[Row]:
    """The rows that are neither empty nor comments, for a look at the start of a file."""
    lines = text.split("\n")
    skipped = next((n for n, x in enumerate(lines) if not (is_empty(x) or is_comment(x))), None)
    if skipped is None:
        return
    rows = Rows("\n".join(lines[skipped:]).replace("\0", " ").removesuffix("\n") + "\n", separator)
    for at in range(len(rows.starts)):
        line = skipped + int(rows.lines[at])
        if not (is_empty(lines[line]) or is_comment(lines[line])):
            yield line + 1, rows.row(at)
