"""Delimited text: CSV, TSV, or columns between spaces."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..blocks import MAX_COLUMNS, Block, Reading, Table, warn
from ..cells import SAMPLE_ROWS, is_digits
from ..options import Source
from .dialect import Dialect
from .lines import MAX_LINE, chunks, count_lines, head_of, whole_lines
from .rows import QUOTED, Rows, is_comment, is_empty, rows_of

# `1,234` alone does not tell a decimal comma from a comma between thousands.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))([eE].\d+)?")


class Text(Table):
    """`first` is the first part of the same table, whose layout this one has."""

    is_typed = False

    def __init__(
        self, path: Path, reading: Reading, source: Source, head: str, first: Table | None = None
    ) -> None:
        self.path, self.reading = path, reading
        if "\0" in head:
            line = 1 + head.count("\n", 0, head.index("\0"))
            raise ValueError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8")
        self.dialect: Dialect
        self.header_line: str | None = None
        self.comment_line = 0  # That of the header, if it is in a comment.
        if isinstance(first, Text):
            self.dialect, self.names = first.dialect, first.names
            self.header_line = first.header_line
            rows, self.start = list(islice(rows_of(head, self.dialect.separator), SAMPLE_ROWS)), 1
            if rows and rows[0][1] == self.dialect.header:
                self.start = rows[0][0] + 1
            elif rows and self.names and self.dialect.looks_like_header(rows[0][1]):
                self.names = rows[0][1]
        else:
            self.dialect = Dialect(path, head, source)
            rows = self.dialect.rows
            self._find_start(head)
        self.width = self.dialect.width
        if self.width > MAX_COLUMNS:
            advice = ". Edges need a row each: save edge_index.T" * (source.kind == "edges")
            raise ValueError(
                f"{path} has {self.width} columns, over the limit of {MAX_COLUMNS}{advice}"
            )
        body = [cells for line, cells in rows if line >= self.start and len(cells) == self.width]
        if self.header_line is not None:
            body = [cells for cells in body if cells != self.dialect.header]
        self.sample = [[cells[at] for cells in body] for at in range(self.width)]
        self.decimal_comma = any(_DECIMAL_COMMA.fullmatch(x) for cells in body for x in cells)
        above = head.split("\n", self.start - 1)[:-1]
        self.comments = list(filter(is_comment, above))
        for line, text in enumerate(above, 1):
            if is_comment(text) and self.header_line is None and line != self.comment_line:
                self._check_comment(line, text, False)
        if not body and not rows:
            self.sample = []

    @classmethod
    def with_header(cls, path: Path, reading: Reading, header: bool) -> Text:
        path.open("rb").close()  # The system words it best if there is no such file.
        source = Source(path, "table")
        source.options.header = {"table": header}
        return cls(path, reading, source, head_of(path))

    def _find_start(self, head: str) -> None:
        """Sets `names`, and `start`, the first line of data."""
        self.names, line = self.dialect.find_header()
        self.start, lines = line, head.split("\n", line)
        if found := self.dialect.header_in_comment(lines[: line - 1], self.names):
            self.names, self.comment_line = found
            self.has_own_header = self.dialect.is_header(self.names)
            return
        if self.names is None:
            return
        self.start += 1 + sum(name.count("\n") for name in self.names)
        self.dialect.header = next(cells for at, cells in self.dialect.rows if at == line)
        if not all(map(is_digits, self.names)):
            self.header_line = lines[line - 1]  # `cat` repeats it.

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        size, rest = min(self.reading.block_bytes // 4, 2 << 20), ""
        lists = {at for at in numbers if self.kinds[at] == "list"}
        self._empty: tuple[int, bool] | None = None
        for first, text in chunks(self.path, size, self.reading, self.start):
            text = whole_lines(self.path, first, text)
            first -= count_lines(rest)
            rows = Rows(rest + text, self.dialect.separator)
            rest, open_line = rows.rest(), first + rows.lines[-1]
            if len(rest) > MAX_LINE:
                break
            if len(kept := self._data_rows(rows, first)):
                where = partial(_line, self.path, first + rows.lines[kept])
                yield _TextBlock(rows.cells, rows.starts[kept], where, self.decimal_comma, lists)
        if rest:
            raise ValueError(f"{self.path}, line {open_line}: unclosed quote in {rest[:40]!r}")

    def _data_rows(self, rows: Rows, first: int) -> np.ndarray:
        """The rows that are no comments, empty rows or repeated headers."""
        keeps, heads = np.ones(len(rows.starts), bool), rows.cells.take(rows.starts)
        suspect = _begin_with(heads, b"#% \t,;|\0\xef")
        if self.header_line is not None and self.dialect.header:
            named = pc.equal(pc.ascii_rtrim_whitespace(heads), self.dialect.header[0])
            suspect |= named.to_numpy(zero_copy_only=False)
        for at in np.flatnonzero(suspect):
            line, text = int(first + rows.lines[at]), rows.raw[rows.lines[at]]
            if is_empty(text):
                self._empty = self._empty or (line, len(text) + 1 == self.width > 1)
            elif is_comment(text):
                if rows.lines[at + 1] - rows.lines[at] > 1:
                    raise ValueError(f"{self.path}, line {line}: unclosed quote in a comment")
                self._check_comment(line, text, True)
            elif text.removeprefix("\ufeff") != self.header_line:
                continue
            keeps[at] = False
        kept = np.flatnonzero(keeps)
        if len(kept) and self._empty and self._empty[0] < first + rows.lines[kept[-1]]:
            self.empty_row = (f"{self.path}, line {self._empty[0]}", self._empty[1])
        if rows.lines[-1] > len(rows.starts):
            self._check_quotes(rows.text.removesuffix(rows.rest()), first)
        for at in kept[rows.widths[kept] != self.width][:1]:
            line = first + rows.lines[at]
            title = ". If it is a title, put # before it"
            advice = title if line == self.start and self.names is None else ""
            raise ValueError(
                f"{self.path}, line {line}: expected {self.width} cells, found {rows.widths[at]}"
                f"{advice}{self.dialect.about_spaces}"
            )
        return kept

    def _check_quotes(self, text: str, first: int) -> None:
        """A file that does not quote its cells may have two that merely begin with a quote."""
        ends = f"{self.dialect.separator}\r\n" + "\t" * (self.dialect.separator == " ")
        padding = "" if self.dialect.separator == " " else " *"
        for cell in re.finditer(rf"(?<![^{ends}]){padding}{QUOTED}({padding}[^{ends} ])?", text):
            if cell[1] and count_lines(cell[0]):
                line = first + count_lines(text[: cell.start()])
                raise ValueError(
                    f"{self.path}, line {line}: unclosed quote in {cell[0][:40]!r}. A cell with a "
                    "quote must be in quotes itself, with its own doubled"
                )

    def _check_comment(self, line: int, text: str, is_in_body: bool) -> None:
        """`#tag,other` may be a row."""
        separator, content = self.dialect.separator, text.lstrip("#%")
        if not self.sample or (separator != " " and content.count(separator) < self.width - 1):
            return
        cells = next(rows_of(f"x{content}", separator), (0, []))[1]
        if len(cells) != self.width or self.dialect.is_header([cells[0][1:].strip(), *cells[1:]]):
            return
        has_text_ids = self.kinds[0] != "number"
        numbers = [
            is_digits(cells[at]) for at in range(1, self.width) if self.kinds[at] == "number"
        ]
        message = f"{self.path}, line {line}: {text[:80]!r} may be a comment or a row"
        if content[:1] in (" ", "\t") and content[0] != separator.replace(" ", ""):
            is_prose = separator == " " or f"{separator} " in content
            if has_text_ids and all(numbers) and not is_prose:
                warn(f"{message}. It was read as a comment. If it is a row, quote the id")
        elif content and (
            has_text_ids
            or (is_in_body and numbers and all(numbers) and not is_digits(cells[0][1:]))
        ):
            name = self.dialect.name
            advice = "" if is_in_body else f". If it is the header, pass --header-in {name}"
            raise ValueError(f"{message}. Quote the id, or put a space after its mark{advice}")


def _line(path: Path, lines: np.ndarray, row: int) -> str:
    return f"{path}, line {lines[row]}"


def _begin_with(cells: Any, letters: bytes) -> np.ndarray:
    """Which cells are empty, or begin with one of these bytes."""
    heads = pc.binary_slice(cells.cast(pa.binary()), 0, 1)
    wanted = pa.array([b"", *(bytes([letter]) for letter in letters)])
    return pc.is_in(heads, wanted).to_numpy(zero_copy_only=False)


class _TextBlock(Block):
    """Rows whose cells follow one another in `cells`, from `starts`."""

    is_typed = False

    def __init__(
        self, cells: Any, starts: np.ndarray, where: Any, decimal_comma: bool, lists: set[int]
    ) -> None:
        super().__init__(len(starts), where, {})
        self.cells, self.starts = cells, starts
        self.decimal_comma = decimal_comma
        self.lists = lists  # The columns whose cells are lists of numbers.

    def column(self, column: int) -> Any:
        if column not in self.columns:
            cells = self.cells.take(self.starts + column)
            if column in self.lists:
                cells = pc.utf8_trim(cells, "[] \n")
                cells = pc.if_else(pc.equal(cells, ""), None, cells)
                cells = pc.split_pattern_regex(cells, r"[,\s]+")
            self.columns[column] = cells
        return self.columns[column]

    def _matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        if self.lists or not self.columns.keys().isdisjoint(columns):
            return None
        cells = self.cells.take((self.starts[:, None] + np.asarray(columns)).ravel())
        return self._parsed(cells, columns, self.decimal_comma)
