"""Opens a store, and checks all that this rank will read before anything else reads it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from ...graph.files import GraphFiles, Side
from ...storage.arrays import FileArray, OpenFile, ranges
from ...storage.external import position_dtype
from . import manifest
from .manifest import SUM_BLOCK, damaged
from .texts import Texts

STEP = 1 << 18  # Entries that are checked at a time.


class StoreReader:
    def __init__(self, path: Any) -> None:
        self.path = Path(path)
        self.content = manifest.read_manifest(self.path)
        self.folder = self.path / manifest.check_name(self.path, self.content["folder"])

    def declared(self, entry: dict[str, Any]) -> tuple[int, ...]:
        """An array's shape, if that is within the limits."""
        manifest.check_shape(self.path, entry["shape"], manifest.DTYPES[entry["dtype"]])
        return tuple(entry["shape"])

    def array(self, entry: dict[str, Any], rows: slice | None = None) -> FileArray:
        """An array, or some of its rows. Only their blocks are read for the checksums."""
        path = self.folder / manifest.check_name(self.path, entry["file"])
        dtype = manifest.DTYPES[entry["dtype"]]
        self.declared(entry)
        sums_path = path.with_name(f"{path.name}.sum")
        for needed in (path, sums_path):
            if not needed.is_file():
                raise damaged(self.path, f"{needed} is missing")
        whole = FileArray(OpenFile(open(path, "rb", buffering=0)), entry["shape"], dtype)  # noqa: SIM115
        if (size := os.fstat(whole.file.descriptor).st_size) != whole.nbytes:
            raise damaged(path, f"it has {size} bytes, and should have {whole.nbytes}")
        with open(sums_path, "rb") as file:
            sums = file.read(8 * (size // SUM_BLOCK + 2))
        part = whole if rows is None else whole.rows(rows.start, rows.stop)
        first, last = part.offset // SUM_BLOCK, -(-(part.offset + part.nbytes) // SUM_BLOCK)
        if (
            xxhash.xxh3_64_hexdigest(sums) != entry["checksum"]
            or manifest.checksums(whole, first, last) != sums[8 * first : 8 * last]
        ):
            raise damaged(path, "it does not match its checksum")
        return part

    def graph(self, entry: dict[str, Any]) -> GraphFiles:
        size, count = tuple(entry["size"]), entry["count"]
        by_target, by_source = self._side(entry["by_target"], size[::-1], count), None
        if not entry["symmetric"] or size[0] != size[1]:
            by_source = self._side(entry["by_source"], size, count)
        return GraphFiles(size, by_target, by_source, self.fingerprint(entry))

    def fingerprint(self, entry: dict[str, Any]) -> str:
        sums = [array["checksum"] for array in entry["by_target"].values()]
        return xxhash.xxh3_64_hexdigest(repr(sums).encode())

    def pointers(self, entry: dict[str, Any]) -> Tensor:
        """Where the edges into each target begin."""
        array = self.array(entry["by_target"]["rowptr"])
        self._check_pointers(array, entry["size"][1], entry["count"])
        return array.read(0, len(array))

    def edges(self, entry: dict[str, Any], start: int, stop: int) -> tuple[Tensor, Tensor]:
        """A range of the edges by target: their sources, and their places in the user's order."""
        side, count, dtype = entry["by_target"], stop - start, position_dtype(entry["count"])
        if any(self.declared(side[name]) != (entry["count"],) for name in side.keys() - {"rowptr"}):
            raise damaged(self.path, f"its arrays must hold {entry['count']} edges")
        col = self.array(side["col"], slice(start, stop))
        self._check_ids(col, torch.int32, count, entry["size"][0])
        if "order" not in side:
            return col.read(0, count), torch.arange(start, stop, dtype=dtype)
        order = self.array(side["order"], slice(start, stop))
        self._check_ids(order, dtype, count, entry["count"])
        return col.read(0, count), order.read(0, count)

    def _side(self, entry: dict[str, Any], shape: tuple[int, ...], count: int) -> Side:
        """Another program may have written it, so the checksums do not vouch for the ids."""
        side = Side(**{name: self.array(array) for name, array in entry.items()})
        self._check_pointers(side.rowptr, shape[0], count)
        self._check_ids(side.col, torch.int32, count, shape[1])
        if side.order is not None:
            total = self._check_ids(side.order, position_dtype(count), count, count)
            if total != count * (count - 1) // 2:
                raise damaged(side.order.file.name, "it does not name each edge once")
        return side

    def _check_ids(self, array: FileArray, dtype: torch.dtype, count: int, limit: int) -> int:
        """Returns their sum."""
        if (array.shape, array.dtype) != ((count,), dtype):
            raise damaged(array.file.name, f"it must hold {count} values of {dtype}")
        total = 0
        for rows in ranges(count, STEP) if count else ():
            ids = array.read(*rows).numpy()
            if not 0 <= ids.min() <= ids.max() < limit:
                bad = ids.min() if ids.min() < 0 else ids.max()
                raise damaged(
                    array.file.name, f"it holds {bad}, which is not from 0 to {limit - 1}"
                )
            total += int(ids.sum(dtype="int64"))
        return total

    def _check_pointers(self, array: FileArray, rows: int, count: int) -> None:
        self._check_ids(array, torch.int64, rows + 1, count + 1)
        rises = all((array.read(a, b + 1).diff() >= 0).all() for a, b in ranges(rows, STEP))
        if not rises or int(array.read(0, 1)) != 0 or int(array.read(rows, rows + 1)) != count:
            raise damaged(array.file.name, f"its pointers must rise from 0 to {count}")

    def other(self, entry: dict[str, Any]) -> Any:
        """An attribute that is no dense tensor."""
        if entry["form"] == "value":
            return entry["value"]
        if entry["form"] == "numpy":
            return self.array(entry["array"]).mapped().numpy()
        if entry["form"] == "texts":
            offsets, content = self.array(entry["offsets"]), self.array(entry["utf8"])
            self._check_pointers(offsets, len(offsets) - 1, len(content))
            return Texts(offsets, content)
        layout = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc")}
        indices, values = (self.array(entry[name]).mapped() for name in ("indices", "values"))
        x = torch.sparse_coo_tensor(indices.t(), values, entry["shape"], check_invariants=True)
        return x.coalesce().to_sparse(layout=layout[entry["layout"]])
