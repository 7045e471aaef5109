"""Matrix Market and SciPy's sparse `.npz`. SciPy reads them whole."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ....storage.budget import OverBudget, format_bytes
from ..blocks import Block, Reading, Table, named, row_of
from ..cells import SAMPLE_ROWS
from .arrays import ArrayBlock, members

ENTRY_BYTES = 48  # Of the budget, for reading an entry and changing its layout.


def sparse_table(path: Path, reading: Reading, is_edges: bool) -> Table:
    import scipy.io
    import scipy.sparse

    is_market = path.suffix.lower() != ".npz"
    if not is_market and "format" not in members(path):
        raise ValueError(
            f"{path} is no sparse matrix of SciPy. Save each of its arrays "
            f"({', '.join(members(path)[:8])}) as a .npy file"
        )
    with named(path):
        if is_market:
            _, _, entries, _, field, symmetry = scipy.io.mminfo(path)
            entries *= 1 if symmetry == "general" else 2
        else:
            with zipfile.ZipFile(path) as archive:
                entries, field = sum(x.file_size for x in archive.infolist()) // 8, ""
    if reading.budget and ENTRY_BYTES * entries > reading.budget:
        raise OverBudget(
            f"{path} is read whole, which takes a memory_budget of "
            f"{format_bytes(ENTRY_BYTES * entries)!r}. A table of its entries takes less"
        )
    with named(path):
        matrix = scipy.io.mmread(path) if is_market else scipy.sparse.load_npz(path)
        if matrix.dtype.kind == "c" or matrix.ndim != 2:
            raise ValueError("it is no matrix of real numbers")
        if not is_edges:
            return _Rows(path, reading, scipy.sparse.csr_matrix(matrix))
        has_weights = field != "pattern" and matrix.dtype != bool
        return _Entries(path, reading, scipy.sparse.coo_matrix(matrix), has_weights, int(is_market))


class _Entries(Table):
    """An edge from each entry's row to its column, under the file's own numbers."""

    def __init__(
        self, path: Path, reading: Reading, matrix: Any, has_weights: bool, first_id: int
    ) -> None:
        self.path, self.reading, self.first_id = path, reading, first_id
        self.arrays = [matrix.row, matrix.col, matrix.data][: 2 + has_weights]
        self.names = ["source", "target", "weight"][: len(self.arrays)]
        self.size, self.rows = matrix.shape, len(matrix.row)
        first = self._columns(0, SAMPLE_ROWS).values()
        self.sample = [list(map(str, cells.tolist())) for cells in first] if self.rows else []

    def _columns(self, start: int, count: int) -> dict[int, Any]:
        found = [x[start : start + count] for x in self.arrays]
        return {at: pa.array(x + self.first_id if at < 2 else x) for at, x in enumerate(found)}

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        step = self.reading.rows(32)
        for start in range(0, len(self.arrays[0]), step):
            found = self._columns(start, step)
            yield Block(len(found[0]), partial(row_of, self.path, start), found)
        self.arrays = []  # Sorting needs their memory.


class _Rows(Table):
    """A row for each node, made dense block by block."""

    is_array = True

    def __init__(self, path: Path, reading: Reading, matrix: Any) -> None:
        self.path, self.reading, self.matrix = path, reading, matrix
        self.rows, width = matrix.shape
        self.sample, self.kinds = [["0"]] * width, ["number"] * width

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        step = self.reading.rows(8 * len(self.sample))
        for start in range(0, self.matrix.shape[0], step):
            cells = np.asarray(self.matrix[start : start + step].todense())
            yield ArrayBlock(cells, partial(row_of, self.path, start))
