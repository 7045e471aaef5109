"""Delimited text: reads it in chunks, which Arrow parses."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from .blocks import MAX_COLUMNS, Block, Reading, Table, is_number
from .dialect import JUNK, Dialect, rows_of, tidy

MAX_LINE = 1 << 20
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


class Text(Table):
    """CSV, TSV or columns between spaces. `header` overrides the conversion's option."""

    def __init__(
        self, path: Path, reading: Reading, header: bool | None = None, kind: str = ""
    ) -> None:
        self.path, self.reading = path, reading
        path.open("rb").close()  # The system words it best if there is no such file.
        with closing(self._chunks(MAX_LINE, False)) as chunks:  # type: ignore[type-var]
            head = next(chunks, (1, ""))[1]
        if "\0" in head:
            raise ValueError(f"{path}, line 1: not UTF-8 text. Save the file as UTF-8")
        if head.startswith("%%MatrixMarket"):
            raise ValueError(f"{path} is a Matrix Market file. Save its edges as a table")
        self.dialect = dialect = Dialect(path, head, kind, reading)
        self.separator, self.width, self.junk = dialect.separator, dialect.width, JUNK
        if self.width > MAX_COLUMNS:
            raise ValueError(f"{path} has {self.width} columns, and the limit is {MAX_COLUMNS}")
        self._find_start(head, reading.headers.get(kind, header))
        body = [x for line, x in dialect.rows if line >= self.start and len(x) == self.width]
        self.sample = [[cells[at] for cells in body] for at in range(self.width)]
        # `1,234` alone does not tell a decimal comma from a comma between thousands.
        comma = re.compile(r"-?(0,\d+|\d+,(\d\d?|\d{4,}))([eE].\d+)?")
        self.decimal_comma = any(comma.fullmatch(cell) for cells in body for cell in cells)

    def _chunks(self, size: int, show: bool = True) -> Iterator[tuple[int, str]]:
        """Whole lines, and the number of the first."""
        line, compression = 1, COMPRESSIONS.get(self.path.suffix.lower())
        with pa.OSFile(str(self.path)) as raw:
            stream = pa.input_stream(raw, compression)
            file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")
            bar = self.reading.bar(self.path.name, raw.size(), "B") if show else None
            try:
                while text := file.read(size):
                    text += file.readline(MAX_LINE)
                    if text.count('"') % 2:  # A quoted cell goes on in the next lines.
                        text += "".join(_until_quote(file))
                    if len(text) - text.rfind("\n", 0, -1) > MAX_LINE:
                        at = line + text.count("\n", 0, -1)
                        raise ValueError(f"{self.path}, line {at}: longer than the limit of 1 MiB")
                    yield line, text if text.endswith("\n") else text + "\n"
                    line += text.count("\n")
                    if bar is not None:
                        bar.update(raw.tell() - bar.n)
            except OSError as error:
                raise ValueError(f"{self.path} is damaged after line {line - 1}: {error}") from None
            finally:
                if bar is not None:
                    bar.close()

    def _find_start(self, head: str, header: bool | None) -> None:
        """Sets `names`, and `start`, the first line of data."""
        self.names, line = self.dialect.find_header(header)
        self.start, lines = line + (self.names is not None), head.split("\n", line)
        if self.names is None:
            for comment in lines[: line - 1]:  # SNAP and NumPy put the header here.
                for _, names in rows_of(comment.lstrip("#% "), self.separator):
                    self.names = names if self.dialect.is_header(names) else self.names
        elif not all(map(is_number, self.names)):
            repeated = re.escape(lines[line - 1])  # As `cat` leaves it.
            self.junk = re.compile(rf"\n(?:[#%].*|[ \t,;|]*|\ufeff?{repeated})(?=\n)")

    def blocks(self) -> Iterator[Block]:
        names = [str(at) for at in range(self.width)]
        parse = pyarrow.csv.ParseOptions(delimiter=self.separator, newlines_in_values=True)
        convert = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        for first, text in self._chunks(min(self.reading.block_bytes // 4, 2 << 20)):
            if first < self.start:
                self._check_comments(first, text)
                *above, text = text.split("\n", self.start - first)
                first += len(above)
            self._check_comments(first, text)
            try:
                data = tidy(self.junk.sub("", "\n" + text), self.separator).encode()
                if data.isspace():
                    continue
                read = pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=names
                )
                cells = pyarrow.csv.read_csv(pa.BufferReader(data), read, parse, convert)
            except (UnicodeError, pa.ArrowInvalid) as error:
                raise ValueError(self._explain(first, text, error)) from None
            block = Block(cells, partial(self._where, first, text), self.decimal_comma)
            if '"' in text and "\n" in (last := cells[-1][-1].as_py())[-1:]:
                raise ValueError(f"{block.where(len(block) - 1)}: unclosed quote in {last[:40]!r}")
            yield block

    def _check_comments(self, first: int, text: str) -> None:
        """Where ids are text, `#tag,other` may be a row."""
        if self.sample and not self.is_numeric(0) and ("#" in text or "%" in text):
            gap = " " if self.separator == "\t" else r" \t"
            for found in re.finditer(rf"\n[#%]+([^{gap}#%\n].*)", "\n" + text):
                for _, cells in rows_of(found[1], self.separator):
                    if len(cells) == self.width and not self.dialect.is_header(cells):
                        line = first + text.count("\n", 0, found.start())
                        raise ValueError(
                            f"{self.path}, line {line}: {found[0][1:80]!r} may be a comment or a "
                            "row. Quote the id, or put a space after the comment's mark"
                        )

    def _where(self, first: int, text: str, row: int) -> str:
        rows = rows_of(text, self.separator, first, self.junk)
        line, _ = next(islice(rows, row, None), (first, None))
        return f"{self.path}, line {line}"

    def _explain(self, first: int, text: str, error: Exception) -> str:
        for line, cells in rows_of(text, self.separator, first, self.junk):
            if re.search("[\udc80-\udcff]", "".join(cells)):
                return f"{self.path}, line {line}: not UTF-8 text. Save the file as UTF-8"
            if len(cells) != self.width:
                is_first = line == self.start and self.names is None
                return (
                    f"{self.path}, line {line}: expected {self.width} cells, found {len(cells)}"
                    f"{'. If it is a title, put # before it' * is_first}{self.dialect.about_spaces}"
                )
        return f"{self.path}, after line {first}: {error}"


def _until_quote(file: io.TextIOWrapper) -> Iterator[str]:
    left = MAX_LINE
    while left > 0 and (line := file.readline(MAX_LINE)):
        yield line
        left = 0 if line.count('"') % 2 else left - len(line)
