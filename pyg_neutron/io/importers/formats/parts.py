"""A folder of parts, as Spark, Dask and DuckDB write one table."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from ..blocks import Block, Reading, Table
from ..cells import SAMPLE_ROWS, kind_of

_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class Parts(Table):
    """The parts follow one another by name. A folder such as `split=train` adds a column."""

    def __init__(
        self, path: Path, reading: Reading, open_file: Callable[[Path, Table | None], Table]
    ) -> None:
        self.path, self.reading, self.open_file, self.files = path, reading, open_file, _files(path)
        self.first: Table | None = None
        parts = self._parts()
        first = next(parts, (None, None))[0]
        if first is None:
            raise ValueError(f"{path} has no rows")
        self.keys, self.width = list(self._keys(first.path)), len(first.sample)
        if first.size is not None or (self.keys and first.names is None):
            raise ValueError(f"{path}: these parts cannot be joined. Save them as one table")
        self.keys = [key for key in self.keys if key not in (first.names or ())]
        self.names = first.names and [*first.names, *self.keys]
        self.is_typed, self.is_array = first.is_typed, first.is_array
        self.index, self.texts = first.index, first.texts
        self.sample = [list(cells) for cells in first.sample]
        while len(self.sample[0]) < SAMPLE_ROWS and (part := next(parts, (None, None))[0]):
            for cells, more in zip(self.sample, part.sample, strict=True):
                cells += more
        self.sample += [[self._keys(x).get(key, "") for x in self.files] for key in self.keys]
        declared = first.kinds if first.is_typed else []
        self.kinds = [
            declared[at] if at < len(declared) and declared[at] != "empty" else kind_of(cells)
            for at, cells in enumerate(self.sample)
        ]

    def _keys(self, file: Path) -> dict[str, str]:
        pairs = (name.partition("=") for name in file.relative_to(self.path).parts[:-1])
        return {unquote(key): unquote(value).replace(_NO_VALUE, "") for key, _, value in pairs}

    def _parts(self) -> Iterator[tuple[Table, dict[str, str]]]:
        """Those that have rows, and the values that their folders add."""
        for file in self.files:
            if not file.stat().st_size or self._is_header_alone(file):
                continue
            part = self.open_file(file, self.first)
            if not part.sample:
                continue
            self.first = first = self.first or part
            if (part.names, len(part.sample)) != (first.names, len(first.sample)):
                raise ValueError(f"{file} has other columns than {first.path}")
            yield part, self._keys(file)

    def _is_header_alone(self, file: Path) -> bool:
        """Spark's first part may have no rows, and would then tell nothing about the others."""
        if self.first is not None or len(self.files) == 1 or file.suffix != ".csv":
            return False
        with file.open("rb") as own, self.files[-1].open("rb") as last:
            content, header = own.read(1 << 20), last.readline(1 << 20)
        return file != self.files[-1] and content == header and not re.search(rb"\b\d", header)

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        own = [[at for at in wanted if at < self.width] for wanted in (columns, numbers)]
        for part, values in self._parts():
            if not part.is_typed:
                part.kinds = self.kinds[: self.width]
            for block in part.blocks(*own):
                for at, key in enumerate(self.keys, self.width):
                    block.columns[at] = pa.repeat(values.get(key, ""), len(block))
                yield block
            self.empty_row = self.empty_row or part.empty_row


def _files(folder: Path) -> list[Path]:
    """Without `_SUCCESS` and checksums. Files with unlike names are not parts of one table."""
    inner = [x.relative_to(folder) for x in folder.rglob("*") if x.is_file()]
    inner = [x for x in inner if not any(name.startswith(("_", ".")) for name in x.parts)]
    shapes = {re.sub(r"[0-9a-f-]{32,}|\d+", "0", x.name) for x in inner}
    if len(shapes) != 1 or not all("=" in name for x in inner for name in x.parts[:-1]):
        found = ", ".join(sorted(map(str, inner))[:4]) or "no files"
        raise ValueError(
            f"{folder} is no OGB folder, and does not hold the numbered parts of one table (found: "
            f"{found}). Name the file"
        )
    order = {x: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(x)) for x in inner}
    return [folder / x for x in sorted(inner, key=order.__getitem__)]
