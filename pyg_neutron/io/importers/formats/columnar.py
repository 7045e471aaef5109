"""Parquet and Feather. Only the columns that are asked for are read."""

from __future__ import annotations

import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..blocks import MAX_COLUMNS, Block, Reading, Table, named, row_of
from ..cells import SAMPLE_ROWS, Kind, kind_of

SAMPLE_CELLS = 1 << 16
OPEN_COLUMN = 2 << 20  # Arrow holds a page and a dictionary, 1 MiB each, for every open column.
LONG_TEXT = 256  # Bytes. Such a column holds no numbers, so it needs no sample.
UNNAMED_INDEX = "__index_level_0__"


def simple(cells: Any) -> Any:
    """A column in the types that `Block` knows. A UUID, or other bytes, becomes text."""
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if cells.type == pa.binary(16):
        return pa.array([x and str(uuid.UUID(bytes=x)) for x in cells.tolist()], pa.string())
    if is_text(cells.type):
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid:
            return pa.array([x and x.hex() for x in cells.tolist()], pa.string())
    return cells


def is_text(type_: Any) -> bool:
    return not pa.types.is_nested(type_) and any(x in str(type_) for x in ("string", "binary"))


def is_numeric(type_: Any) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(type_) for test in tests)


def described(cells: Any) -> tuple[list[str], Kind]:
    """The first cells of a column as text, and its kind."""
    if pa.types.is_nested(cells.type):
        is_list = is_numeric(getattr(cells.type, "value_type", cells.type))
        return ["[...]"] * len(cells), "list" if is_list else "text"
    if pa.types.is_temporal(cells.type):
        is_date = pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)
        cells = cells.cast(pa.timestamp(cells.type.unit)) if hasattr(cells.type, "tz") else cells
        return cells.cast(pa.string()).fill_null("").tolist(), "date" if is_date else "text"
    texts = ["" if cell is None else str(cell).strip() for cell in cells.tolist()]
    is_filled = is_numeric(cells.type) and any(text not in ("", "nan") for text in texts)
    return texts, "number" if is_filled else kind_of(texts)


class Columnar(Table):
    """`groups` has the number of rows in each row group. pandas' index comes first."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading = path, reading
        with named(path):
            self.schema, self.groups = self._open()
            stored = self.schema.names
            if len(stored) > MAX_COLUMNS:
                raise ValueError(f"it has {len(stored)} columns. The limit is {MAX_COLUMNS}")
            if len(set(stored)) < len(stored):
                raise ValueError("two of its columns have the same name")
            self.rows = sum(self.groups)
            self._find_index(stored)
            self._take_sample()

    def _open(self) -> tuple[Any, list[int]]:
        raise NotImplementedError

    def _batches(self, group: int, fields: list[int], step: int) -> Iterator[list[Any]]:
        raise NotImplementedError

    def _row_bytes(self, field: int) -> int:
        """What the file says that a cell takes, if it says so."""
        return 0

    def _find_index(self, stored: list[str]) -> None:
        """Sets `fields`: each column's place in the file, or its values if it is not stored."""
        index: dict[str, int | range] = {}
        for entry in (self.schema.pandas_metadata or {}).get("index_columns", ()):
            if isinstance(entry, dict):
                values = range(entry["start"], entry["stop"], entry["step"])
                is_default = entry["name"] is None and values == range(len(values))
                if len(values) == self.rows and not is_default and entry["name"] not in stored:
                    index[UNNAMED_INDEX if entry["name"] is None else str(entry["name"])] = values
            elif entry in stored:
                index[entry] = stored.index(entry)
        fields = index | {name: at for at, name in enumerate(stored)}
        self.names, self.fields, self.index = list(fields), list(fields.values()), range(len(index))

    def _take_sample(self) -> None:
        count = max(4, min(SAMPLE_ROWS, SAMPLE_CELLS // max(1, len(self.fields))))
        found: dict[Any, tuple[list[str], Kind]] = {}
        self.types: dict[Any, Any] = {}
        self.sizes: dict[Any, int] = {}
        fields = [x for x in self.fields if isinstance(x, int)]
        numeric = [x for x in fields if is_numeric(self.schema.field(x).type)]
        for field in sorted(set(fields).difference(numeric)):
            if is_text(self.schema.field(field).type) and self._row_bytes(field) > LONG_TEXT:
                found[field], self.types[field] = (["..."] * count, "text"), pa.string()
        others = [[x] for x in sorted(set(fields).difference(numeric, found))]
        for some in [*self._subsets(numeric, self.groups[0] if self.groups else 0), *others]:
            for field, cells in zip(some, self._first(some, count), strict=True):
                found[field], self.types[field] = described(cells), cells.type
                self.sizes[field] = 2 * cells.nbytes // max(1, len(cells))
        for values in set(self.fields).difference(fields):
            found[values] = described(pa.array(values[:count], pa.int64()))  # type: ignore[index]
        self.sample = [found[field][0] for field in self.fields] if self.rows else []
        self.kinds = [found[field][1] for field in self.fields]
        self.texts = [at for at, x in enumerate(self.fields) if self.types.get(x) == pa.string()]

    def _first(self, fields: list[int], count: int) -> list[Any]:
        """The first `count` cells of these columns."""
        parts = [[simple(pa.nulls(0, self.schema.field(field).type))] for field in fields]
        for group in (group for group, rows in enumerate(self.groups) if rows):
            with closing(self._batches(group, fields, count)) as batches:  # type: ignore[type-var]
                for part, cells in zip(parts, next(batches), strict=True):
                    part.append(cells)
            if (count := count - len(cells)) <= 0:
                break
        return [pa.concat_arrays(part) for part in parts]

    def _subsets(self, fields: list[int], rows: int) -> list[list[int]]:
        """As many columns of numbers at a time as a block has room for."""
        count = max(8, self.reading.block_bytes // min(OPEN_COLUMN, (1 << 16) + 16 * rows))
        return [fields[at : at + count] for at in range(0, len(fields), count)]

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        fields: list[Any] = self.fields
        needed = sorted({*columns, *numbers})
        sizes = (max(self.sizes.get(fields[at], 0), self._row_bytes(fields[at])) for at in needed)
        step = self.reading.rows(16 * len(needed) + sum(size for size in sizes if size > 16))
        many = [at for at in numbers if is_numeric(self.types.get(fields[at], pa.null()))]
        first = 0
        with self.reading.bar(self.path.name, self.rows, " rows") as bar, named(self.path):
            for group, rows in enumerate(self.groups):
                turned = many if len(many) > 8 else []
                direct = sorted({*columns, *set(numbers).difference(turned)})
                for block in self._blocks(group, first, direct, turned, step) if rows else ():
                    yield block
                    bar.update(len(block))
                first += rows

    def _blocks(
        self, group: int, first: int, direct: list[int], turned: list[int], step: int
    ) -> Iterator[Block]:
        """The `turned` columns pass through a temporary file, which gives them back by rows."""
        fields: list[Any] = self.fields
        stored, rows = [at for at in direct if isinstance(fields[at], int)], self.groups[group]
        places = {at: place for place, at in enumerate(turned)}
        subsets = self._subsets([fields[at] for at in turned], rows)
        with ExitStack() as stack:
            file = stack.enter_context(tempfile.TemporaryFile(dir=self.reading.scratch))
            for some in subsets:
                for batch in self._batches(group, some, self.reading.rows(16 * len(some))):
                    cells = (x.cast(pa.float64(), safe=False) for x in batch)
                    file.write(np.stack([x.to_numpy(zero_copy_only=False) for x in cells], 1).data)
            batches = self._batches(group, [fields[at] for at in stored], step) if stored else None
            start = 0
            for batch in batches or repeat([], -(-rows // step)):
                count = len(batch[0]) if batch else min(step, rows - start)
                found = dict(zip(stored, batch, strict=True))
                for at in set(direct).difference(stored):
                    values = fields[at][first + start : first + start + count]
                    found[at] = pa.array(np.arange(values.start, values.stop, values.step))
                block = _MatrixBlock(count, partial(row_of, self.path, first + start), found)
                block.places, block.matrix = places, _rows_of(file, subsets, rows, start, count)
                yield block
                start += count


def _rows_of(file: IO[bytes], subsets: list[Any], rows: int, start: int, count: int) -> np.ndarray:
    """Each subset of columns lies in the file row by row."""
    out, column = np.empty((count, sum(map(len, subsets)))), 0
    for width in map(len, subsets):
        file.seek(8 * (column * rows + start * width))
        cells = np.frombuffer(file.read(8 * count * width))
        out[:, column : column + width] = cells.reshape(count, width)
        column += width
    return out


class _MatrixBlock(Block):
    """Some columns are in `matrix`, at their `places`."""

    places: dict[int, int]
    matrix: np.ndarray

    def column(self, column: int) -> Any:
        if column in self.columns:
            return self.columns[column]
        return pa.array(self.matrix[:, self.places[column]])

    def _matrix(self, columns: Sequence[int]) -> np.ndarray | None:
        if list(columns) == list(self.places):
            return self.matrix
        parts = [self.places.get(at) for at in columns]
        return None if None in parts else self.matrix[:, np.array(parts)]


class Parquet(Columnar):
    def _open(self) -> tuple[Any, list[int]]:
        self.file = pq.ParquetFile(self.path, buffer_size=1 << 16, pre_buffer=False)
        meta = self.file.metadata
        self.groups_meta = [meta.row_group(group) for group in range(meta.num_row_groups)]
        self.leaves = {meta.schema.column(at).path: at for at in range(meta.num_columns)}
        return self.file.schema_arrow, [group.num_rows for group in self.groups_meta]

    def _batches(self, group: int, fields: list[int], step: int) -> Iterator[list[Any]]:
        names = [self.schema.field(field).name for field in fields]
        for batch in self.file.iter_batches(step, [group], names, use_threads=False):
            yield [simple(batch.column(name)) for name in names]

    def _row_bytes(self, field: int) -> int:
        if not isinstance(field, int) or not is_text(self.schema.field(field).type):
            return 0
        leaf = self.leaves[self.schema.field(field).name]
        groups = [group for group in self.groups_meta if group.num_rows]
        return max(
            (x.column(leaf).total_uncompressed_size // x.num_rows for x in groups), default=0
        )


class Feather(Columnar):
    def _open(self) -> tuple[Any, list[int]]:
        self.file = pa.OSFile(str(self.path))
        reader = self._reader([0])
        groups = [len(reader.get_batch(group)) for group in range(reader.num_record_batches)]
        return self._reader(None).schema, groups

    def _reader(self, fields: list[int] | None) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return pa.ipc.open_file(self.file, options=options)

    def _batches(self, group: int, fields: list[int], step: int) -> Iterator[list[Any]]:
        batch = self._reader(sorted(fields)).get_batch(group)
        columns = [batch.column(self.schema.field(field).name) for field in fields]
        for start in range(0, len(batch), step):
            yield [simple(cells.slice(start, step)) for cells in columns]
