"""NumPy files, read block by block. Nothing is mapped: mapped pages are memory too."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ..blocks import Block, Reading, Table, named, row_of
from ..cells import SAMPLE_ROWS

MAX_ROW_BYTES = 4 << 20


def members(path: Path) -> list[str]:
    """The arrays of a `.npz` file."""
    with named(path), zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


class ArrayTable(Table):
    """A `.npy` file, or a member of a `.npz`. With `pairs`, `[2, E]` is read as `[E, 2]`."""

    is_array = True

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
        width, is_text = (self.shape[1:] or [1])[0], self.dtype.kind == "U"
        self.sample = [["text" if is_text else "0"]] * width
        self.kinds = ["text" if is_text else "number" for _ in range(width)]
        if pairs and self.rows and len(self.shape) == 2 and not member:
            with closing(self._blocks(max(1, min(SAMPLE_ROWS, (1 << 16) // width)))) as blocks:
                self.sample = next(blocks).cells.T.astype(str).tolist()

    def _open(self, stack: ExitStack) -> tuple[IO[bytes], int]:
        if not self.member:
            return stack.enter_context(self.file.open("rb")), self.file.stat().st_size
        archive = stack.enter_context(zipfile.ZipFile(self.file))
        if (name := f"{self.member}.npy") not in archive.namelist():
            raise ValueError("there is no such array")
        return stack.enter_context(archive.open(name)), archive.getinfo(name).file_size

    def blocks(
        self, columns: Sequence[int] = (), numbers: Sequence[int] = ()
    ) -> Iterator[ArrayBlock]:
        with self.reading.bar(self.path.name, self.rows, " rows") as bar:
            for block in self._blocks(self.reading.rows(self.width * max(8, self.dtype.itemsize))):
                yield block
                bar.update(len(block))

    def _blocks(self, step: int) -> Generator[ArrayBlock]:
        rows, size = self.shape[0], self.dtype.itemsize
        runs = self.width if self.by_column else 1
        with named(self.path), ExitStack() as stack:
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
                yield ArrayBlock(native, partial(row_of, self.path, start))


class ArrayBlock(Block):
    """`cells` has two axes or more."""

    def __init__(self, cells: np.ndarray, where: Callable[[int], str]) -> None:
        super().__init__(len(cells), where, {})
        self.cells = cells

    def column(self, column: int) -> Any:
        return self.columns[column] if column in self.columns else pa.array(self.cells[:, column])

    def _matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        if self.cells.dtype.kind not in "biuf":
            return None
        is_all = list(columns) == list(range(self.cells.shape[1]))
        return self.cells if is_all else self.cells[:, columns]
