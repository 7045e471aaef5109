"""JSON Lines: an object on each line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json

from ..blocks import Block, Reading, Table, warn
from ..cells import SAMPLE_ROWS
from .columnar import described
from .lines import chunks, whole_lines


class JsonLines(Table):
    """The keys in the first lines, or those of the `first` part, are the columns."""

    def __init__(self, path: Path, reading: Reading, head: str, first: Table | None) -> None:
        self.path, self.reading = path, reading
        self.declared = pa.schema([])
        fields = self._parsed(1, head).schema
        # Arrow would take an id such as "2024-01-02" for a time.
        texts = [x.name for x in fields if x.type == pa.string() or pa.types.is_timestamp(x.type)]
        self.declared = pa.schema([(name, pa.string()) for name in texts])
        self.names: list[str] = first.names if first and first.names else fields.names
        start = self._parsed(1, head).slice(0, SAMPLE_ROWS)
        found = [described(self._column(start, name)) for name in self.names]
        self.sample, self.kinds = [cells for cells, _ in found], [kind for _, kind in found]
        self.texts = [at for at, name in enumerate(self.names) if name in texts]

    def _parsed(self, first: int, text: str) -> Any:
        data = whole_lines(self.path, first, text).encode()
        try:
            return pyarrow.json.read_json(
                pa.BufferReader(data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(explicit_schema=self.declared),
            )
        except pa.ArrowInvalid as error:
            raise ValueError(
                f"{self.path}, from line {first}: {error}. JSON needs an object on each line, as "
                "pandas' to_json(orient='records', lines=True) writes"
            ) from None

    def _column(self, table: Any, name: str) -> Any:
        if name not in table.schema.names:
            return pa.nulls(len(table))
        return table.column(name).combine_chunks()

    def blocks(self, columns: Sequence[int] = (), numbers: Sequence[int] = ()) -> Iterator[Block]:
        known = set(self.names)
        for first, text in chunks(self.path, self.reading.rows(4), self.reading):
            if text.strip():
                table = self._parsed(first, text)
                for name in sorted(set(table.schema.names) - known):
                    warn(f"{self.path}: left out {name!r}, which the first lines do not have")
                    known.add(name)
                found = {at: self._column(table, self.names[at]) for at in {*columns, *numbers}}
                yield Block(len(table), partial(self._where, first, text), found)

    def _where(self, first: int, text: str, row: int) -> str:
        lines = (line for line, x in enumerate(text.split("\n"), first) if x.strip())
        return f"{self.path}, line {next(islice(lines, row, None), first)}"
