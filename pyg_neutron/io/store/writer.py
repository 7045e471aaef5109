"""`StoreWriter`: takes a graph in blocks, and replaces a store with it atomically.

The arrays go to a new folder inside the store. Renaming the manifest, which names that folder,
is the one step that switches from the earlier graph to the new one.
"""

from __future__ import annotations

import json
import secrets
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from tqdm.auto import tqdm

from ...graph.files import Side, sort_graph
from ...graph.forms import Size
from ...graph.topology import MAX_NODES
from ...storage import Budget, FileArray, parse_bytes
from ...storage.arrays import OpenFile
from ...storage.atomic import lock, replacing, sync
from ...storage.external import ENTRY_BYTES
from . import manifest

DEFAULT_WORKING = 256 << 20
NODE_BYTES = 24  # What sorting the edges holds for each node.


class StoreWriter:
    """A context manager. A `kind` is a node type, an edge type, or `None`."""

    def __init__(self, path: Any, memory_budget: Any = None, progress: bool = False) -> None:
        self.path, self.progress = Path(path), progress
        self.budget = None if memory_budget is None else Budget(parse_bytes(memory_budget))
        self.working = min(self.budget.working, DEFAULT_WORKING) if self.budget else DEFAULT_WORKING
        self.block_bytes = self.working // 8
        self.folder = self.path / f"arrays-{secrets.token_hex(4)}"
        self.scratch = self.folder / "scratch"
        self._lists: dict[str, dict[Any, Any]] = {"nodes": {}, "edges": {}, "attributes": {}}
        self._files, self._undo = 0, ExitStack()
        self.encoding: dict[str, Any] | None = None  # How tables were read, if there were any.

    def __enter__(self) -> StoreWriter:
        if self.budget:
            self.budget.require(0, "writing a graph")
        if self.path.exists() and not manifest.is_store(self.path) and not self._is_all_ours():
            raise FileExistsError(
                f"{self.path} exists and is no saved graph, so it is not replaced. Choose a new "
                "or empty folder"
            )
        with ExitStack() as undo:
            if not self.path.exists():
                self.path.mkdir(parents=True, exist_ok=True)
                undo.callback(self._remove_if_empty)
            if not lock(self.path, undo):
                raise BlockingIOError(f"Another process is writing to {self.path}")
            self._sweep()
            undo.callback(self._sweep)
            self.scratch.mkdir(parents=True)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        with self._undo:
            if kind is None:
                shutil.rmtree(self.scratch)
                sync(self.folder)
                sync(self.path)
                lists = {name: list(entries.values()) for name, entries in self._lists.items()}
                content: dict[str, Any] = {"folder": self.folder.name} | lists
                content |= {} if self.encoding is None else {"encoding": self.encoding}
                with replacing(self.path / manifest.NAME) as temporary:
                    temporary.write_bytes(manifest.encode(content))

    def _is_all_ours(self) -> bool:
        """A manifest that cannot be recognised is ours if our arrays lie beside it."""
        entries = list(self.path.iterdir()) if self.path.is_dir() else [self.path]
        has_arrays = any(manifest.FOLDER.fullmatch(entry.name) for entry in entries)
        return all(_is_ours(x) or (has_arrays and x.name == manifest.NAME) for x in entries)

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def _sweep(self) -> None:
        """Removes what the manifest does not name: an earlier graph, or a save that failed."""
        try:
            current = manifest.read_manifest(self.path)["folder"]
            unused = [x for x in self.path.iterdir() if _is_ours(x) and x.name != current]
        except FileNotFoundError:
            unused = list(filter(_is_ours, self.path.iterdir()))
        except ValueError:  # Beside a damaged manifest, all stays until it has been replaced.
            unused = [self.folder] * self.folder.exists()
        for entry in unused:
            shutil.rmtree(entry, ignore_errors=True) if entry.is_dir() else entry.unlink()

    def nodes(self, kind: Any, count: int) -> None:
        if not 0 <= count <= MAX_NODES:
            raise ValueError(f"A graph can have at most {MAX_NODES} nodes (got {count})")
        self._lists["nodes"][kind] = {"type": kind, "count": int(count)}

    def edges(self, kind: Any, size: Size, blocks: Iterable[Tensor]) -> None:
        size = (int(size[0]), int(size[1]))
        if self.budget and max(size) <= MAX_NODES:
            self.budget.require(NODE_BYTES * max(size), f"sorting the edges of {max(size)} nodes")
        with tqdm(desc="Sorting", unit=" edges", unit_scale=True, disable=not self.progress) as bar:
            step = max(1, self.working // ENTRY_BYTES)
            files = sort_graph(blocks, size, step, self._allocate, self.scratch, bar.update)
        self._lists["edges"][kind] = {
            "type": kind,
            "size": size,
            "count": len(files.by_target.col),
            "symmetric": files.by_source is None,
            "by_target": self._side(files.by_target),
            "by_source": files.by_source and self._side(files.by_source),
        }

    def _side(self, side: Side) -> dict[str, Any]:
        return {name: self._seal(a) for name, a in side._asdict().items() if a is not None}

    def tensor(self, kind: Any, name: str, blocks: Iterable[Tensor], form: str = "tensor") -> None:
        self._add(kind, name, form, {"array": self._written(name, blocks)})

    def sparse(self, kind: Any, name: str, x: Tensor) -> None:
        layout, x = str(x.layout).removeprefix("torch.sparse_"), x.detach().to_sparse_coo()
        parts = {"indices": x._indices().t(), "values": x._values()}
        arrays = {key: self._written(name, [part]) for key, part in parts.items()}
        self._add(kind, name, "sparse", {"layout": layout, "shape": list(x.shape)} | arrays)

    def texts(self, kind: Any, name: str, blocks: Iterable[tuple[Tensor, Tensor]]) -> None:
        offsets, content = self._allocate((0,), torch.int64), self._allocate((0,), torch.uint8)
        offsets.append(torch.zeros(1, dtype=torch.int64))
        for bounds, block in blocks:
            offsets.append(bounds[1:] - bounds[0] + len(content))
            content.append(block[int(bounds[0]) : int(bounds[-1])])
        self._add(
            kind, name, "texts", {"offsets": self._seal(offsets), "utf8": self._seal(content)}
        )

    def value(self, kind: Any, name: str, value: Any) -> None:
        self._add(kind, name, "value", {"value": json.loads(json.dumps(value))})

    def _add(self, kind: Any, name: str, form: str, entry: dict[str, Any]) -> None:
        self._lists["attributes"][kind, name] = {"type": kind, "name": name, "form": form} | entry

    def _written(self, name: str, blocks: Iterable[Tensor]) -> dict[str, Any]:
        array = None
        for block in blocks:
            if array is None:
                if block.dtype not in manifest.DTYPES.values():
                    raise TypeError(f"'{name}' has the type {block.dtype}, which cannot be saved")
                array = self._allocate((0, *block.shape[1:]) if block.dim() else (), block.dtype)
            if (block.shape[1:], block.dtype) != (array.shape[1:], array.dtype):
                raise ValueError(f"The rows of '{name}' differ in width or in type")
            array.append(block) if block.dim() else array.write(0, block)
        assert array is not None, "an attribute needs at least one block"
        return self._seal(array)

    def _allocate(self, shape: Sequence[int], dtype: torch.dtype) -> FileArray:
        self._files += 1
        file = open(self.folder / f"{self._files}.bin", "x+b", buffering=0)  # noqa: SIM115
        return FileArray(OpenFile(file), shape, dtype)

    def _seal(self, array: FileArray) -> dict[str, Any]:
        """Writes an array's checksums, and returns its entry in the manifest."""
        path, sums = Path(array.file.name), manifest.checksums(array)
        path.with_suffix(".bin.sum").write_bytes(sums)
        sync(path)
        sync(path.with_suffix(".bin.sum"))
        return {
            "file": path.name,
            "dtype": str(array.dtype).removeprefix("torch."),
            "shape": list(array.shape),
            "checksum": xxhash.xxh3_64_hexdigest(sums),
        }


def _is_ours(entry: Path) -> bool:
    return bool(manifest.FOLDER.fullmatch(entry.name)) or entry.match(f".{manifest.NAME}.*.partial")
