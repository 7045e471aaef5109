"""NumPy and Parquet files, read block by block. Nothing is mapped: mapped pages are memory too."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .blocks import MAX_COLUMNS, SAMPLE_ROWS, Block, Reading, Table

MAX_ROW_BYTES = 4 << 20
COLUMNS_AT_ONCE = 8  # Arrow holds a page and a dictionary, 1 MiB each, for every open column.


@contextmanager
def named(path: Path) -> Iterator[None]:
    """Adds the file's name to what libraries say about a damaged one."""
    try:
        yield
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _row(path: Path, start: int, row: int) -> str:
    return f"{path}, row {start + row} (from 0)"


def members(path: Path) -> list[str]:
    """The arrays of a `.npz` file."""
    with named(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


class ArrayTable(Table):
    """A `.npy` file, or a member of a `.npz`. With `pairs`, `[2, E]` is read as `[E, 2]`."""

    def __init__(self, path: Path, reading: Reading, member: str = "", pairs: bool = False) -> None:
        self.file, self.member, self.path, self.reading = path, member, path / member, reading
        with named(self.path), ExitStack() as stack:
            file, size = self._open(stack)
            old = np.lib.format.read_magic(file) == (1, 0)
            read = (
                np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            )
            self.shape, self.by_column, self.dtype = read(file)
            self.offset = file.tell()
            if self.dtype.kind not in "biufU" or not self.shape or min(self.shape) < 0:
                raise ValueError(f"it holds {self.dtype}{list(self.shape)}, not numbers or text")
            if size < self.offset + math.prod(self.shape) * self.dtype.itemsize:
                raise ValueError(f"{size} bytes are too few for its shape, {list(self.shape)}")
            if pairs and len(self.shape) == 2 and self.shape[0] == 2:
                self.shape, self.by_column = self.shape[::-1], not self.by_column
            self.width = math.prod(self.shape[1:])
            if not 0 < self.width * max(8, self.dtype.itemsize) <= MAX_ROW_BYTES:
                raise ValueError(f"a row of {self.width} values is empty or past the limit")
        self.rows = self.shape[0]
        kind = "0" if self.dtype.kind != "U" else "text"
        self.sample = [[kind]] * (self.shape[1] if len(self.shape) > 1 else 1)

    def _open(self, stack: ExitStack) -> tuple[IO[bytes], int]:
        if not self.member:
            return stack.enter_context(self.file.open("rb")), self.file.stat().st_size
        archive = stack.enter_context(zipfile.ZipFile(self.file))
        if (name := f"{self.member}.npy") not in archive.namelist():
            raise ValueError("there is no such array")
        return stack.enter_context(archive.open(name)), archive.getinfo(name).file_size

    def blocks(self) -> Iterator[Block]:
        rows, size = self.shape[0], self.dtype.itemsize
        step = max(1, min(self.reading.block_bytes // 2, 8 << 20) // (self.width * max(8, size)))
        runs = self.width if self.by_column else 1
        with named(self.path), ExitStack() as stack:
            bar = stack.enter_context(self.reading.bar(self.path.name, rows, " rows"))
            # A compressed member only seeks forwards cheaply, so each column has its own stream.
            files = [self._open(stack)[0] for _ in range(runs if self.member else 1)]
            for start in range(0, rows, step):
                count = min(step, rows - start)
                out = np.empty((runs, count * self.width // runs), self.dtype)
                for run, into in enumerate(out):
                    file: Any = files[run % len(files)]
                    file.seek(self.offset + (run * rows + start * self.width // runs) * size)
                    if file.readinto(into.view(np.uint8)) != into.nbytes:
                        raise EOFError("it ends early")
                shape = (count, *(self.shape[1:] or [1]))
                cells = out.reshape(shape[::-1]).T if self.by_column else out.reshape(shape)
                native = cells.astype(self.dtype.newbyteorder("="), copy=False)
                yield Block(native, partial(_row, self.path, start))
                bar.update(count)


class Parquet(Table):
    """Columns of numbers, of text, or of lists of numbers."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        with named(path), self._open() as file:
            self.fields, meta = file.schema_arrow, file.metadata
            if len(self.fields) > MAX_COLUMNS:
                raise ValueError(f"it has {len(self.fields)} columns. The limit is {MAX_COLUMNS}")
            self.names, self.sample, row_bytes = self.fields.names, [], 0
            for name in self.fields.names:
                first = next(file.iter_batches(SAMPLE_ROWS, columns=[name]), None)
                cells = [] if first is None else first.column(0).to_pylist()
                self.sample.append([_shown(cell) for cell in cells])
                row_bytes += 16 + sum(map(_size, cells)) // max(1, len(cells))
        self.rows = meta.num_rows
        self.step = max(1, min(reading.block_bytes // 2, 8 << 20) // max(1, row_bytes))

    def _open(self) -> Any:
        return pq.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False)

    def blocks(self) -> Iterator[Block]:
        start = 0
        bar = self.reading.bar(self.path.name, self.rows or 0, " rows")
        with bar, named(self.path), self._open() as file:
            for group in range(file.num_row_groups):
                for cells in self._batches(file, group):
                    yield Block(cells, partial(_row, self.path, start))
                    start += len(cells)
                    bar.update(len(cells))

    def _batches(self, file: Any, group: int) -> Iterator[Any]:
        """A large group of many columns passes through a temporary file, a few at a time."""
        read = partial(file.iter_batches, self.step, [group], use_threads=False)
        names, size = self.fields.names, file.metadata.row_group(group).total_byte_size
        if len(names) <= COLUMNS_AT_ONCE or size <= self.reading.block_bytes:
            yield from (pa.Table.from_batches([batch]) for batch in read())
            return
        parts, path = [], str(self.reading.scratch / "columns")
        with pa.OSFile(path, "wb") as out:
            for at in range(0, len(names), COLUMNS_AT_ONCE):
                parts.append([out.tell()])
                for batch in read(columns=names[at : at + COLUMNS_AT_ONCE]):
                    with pa.ipc.new_stream(out, batch.schema) as stream:
                        stream.write_batch(batch)
                    parts[-1].append(out.tell())
        with pa.OSFile(path) as spilled:
            for offsets in zip(*(part[:-1] for part in parts), strict=True):
                columns = []
                for offset in offsets:
                    spilled.seek(offset)
                    columns += pa.ipc.open_stream(spilled).read_all().columns
                yield pa.table(columns, names=names)


def _shown(cell: Any) -> str:
    return "" if cell is None else "0.5" if isinstance(cell, list) else str(cell).strip()


def _size(cell: Any) -> int:
    return len(cell) * (16 if isinstance(cell, list) else 2) if isinstance(cell, list | str) else 0
