"""Reads a text file, which may be compressed, in chunks of whole lines."""

from __future__ import annotations

import io
import re
from collections.abc import Generator
from contextlib import closing, nullcontext
from pathlib import Path

import pyarrow as pa

from ..blocks import Reading

MAX_LINE = 1 << 20
LINE_END = re.compile(r"\r\n|\r|\n")
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def chunks(
    path: Path, size: int, reading: Reading | None = None, first: int = 1
) -> Generator[tuple[int, str]]:
    """The number of a line, and the text from there, starting at line `first`."""
    with pa.OSFile(str(path)) as raw:
        stream = pa.input_stream(raw, _COMPRESSIONS.get(path.suffix.lower()))
        file, line = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline=""), first
        with reading.bar(path.name, raw.size(), "B") if reading else nullcontext() as bar:
            try:
                for _ in range(first - 1):
                    file.readline()
                while text := file.read(size) + file.readline(MAX_LINE):
                    yield line, text
                    line += count_lines(text)
                    if bar is not None:
                        bar.update(raw.tell() - bar.n)
            except OSError as error:
                raise ValueError(f"{path} is damaged after line {line - 1}: {error}") from None


def head_of(path: Path) -> str:
    """The first lines, each with a plain line end."""
    with closing(chunks(path, MAX_LINE)) as found:
        head = next(found, (1, ""))[1]
    return head.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n") + "\n"


def whole_lines(path: Path, first: int, text: str) -> str:
    """A chunk with its last line end, if it is UTF-8. Comments may be in any encoding."""
    last = max(text.rfind(end, 0, -2) for end in "\r\n")
    if len(text) - last > MAX_LINE:
        line = first + count_lines(text[: last + 1])
        raise ValueError(f"{path}, line {line}: longer than the limit of 1 MiB")
    if "\0" in text or (not text.isascii() and re.search("[\udc80-\udcff]", text)):
        for line, content in enumerate(LINE_END.split(text), first):
            if re.search("\0|^(?![#%]).*[\udc80-\udcff]", content):
                raise ValueError(f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8")
    return text if text.endswith(("\n", "\r")) else text + "\n"
