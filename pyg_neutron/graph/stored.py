"""`StoredTopology`: a graph in files, which is mapped or, under a budget, streamed in chunks."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from .. import kernels
from ..kernels import memory
from ..kernels.cpu.zeros import used_rows
from ..kernels.matrix import Matrix
from ..storage import Budget, FileArray, Streamed, scratch
from ..storage.arrays import ranges, stream
from ..storage.external import (
    ENTRY_BYTES,
    count_rows,
    permute,
    position_dtype,
    row_ranges,
    sort_rows,
    unpermute,
)
from .files import GraphFiles, Side
from .graph import Graph
from .topology import CSR, Topology

CPU = torch.device("cpu")
NODE_BYTES = 12  # Scales and loops. They stay in memory.
COLUMN_BYTES = 12  # The narrowest tile of a P task or, before that, what normalising takes.
RESIDENT_BYTES = 32  # For each edge, about what a layer that cannot stream holds at its peak.


class Chunk(NamedTuple):
    """Some entries of a CSR. Its first and last rows may go on in other chunks."""

    top: int
    start: int
    rowptr: Tensor  # From 0.
    col: Tensor
    extra: list[Tensor]

    def rows(self) -> Tensor:
        return kernels.expand(self.rowptr, len(self.col)).add_(self.top)


class StoredTopology(Topology):
    is_shared = True

    def __init__(
        self, files: GraphFiles, budget: Budget | None = None, device: torch.device = CPU
    ) -> None:
        self.files, self.budget, self.device = files, budget, device
        self.size, self.num_edges, self._end = files.size, len(files.by_target.col), 1
        self._derived, self.operators, self.total_edges = {}, {}, self.num_edges
        self.fingerprint = f"{self.num_edges} edges, fingerprint {files.fingerprint}"

    def __reduce__(self) -> tuple[Any, ...]:
        rowptr, col, order = (None if a is None else a.mapped() for a in self.files.by_target)
        return Topology, (self.size, 1, CSR(rowptr, col), order), {"outside": self.outside}  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Topology:
        device = torch.empty(0, device=device).device
        moved = type(self)(self.files, self.budget, device)
        moved.outside = self.outside
        return moved

    def _mapped(self, side: Side) -> CSR:
        with memory.preparing():
            return CSR(side.rowptr.mapped().to(self.device), side.col.mapped().to(self.device))

    @cached_property
    def _csr(self) -> CSR:  # type: ignore[override]
        if self.budget:
            self.budget.require(
                RESIDENT_BYTES * self.num_edges,
                f"a step that needs all {self.num_edges} edges in memory",
                "Layers stream their edges, unless they change or return them",
            )
            self.budget.fixed += RESIDENT_BYTES * self.num_edges // 2
        return self._mapped(self.files.by_target)

    @cached_property
    def _order(self) -> Tensor | None:  # type: ignore[override]
        order = self.files.by_target.order
        with memory.preparing():
            return None if order is None else order.mapped().to(self.device)

    def pattern(self, end: int) -> CSR:
        own, other = self._csr, self.side(end)
        is_own = other is self.files.by_target
        return own if is_own else self.derive("source", lambda: self._mapped(other))

    def side(self, end: int) -> Side:
        return self.files.by_target if end else self.files.by_source or self.files.by_target

    def degree(self, end: int) -> Tensor:
        rowptr, dtype = self.side(end).rowptr, position_dtype(self.num_edges)
        out = torch.empty(len(rowptr) - 1, dtype=dtype if self.budget else torch.int64)
        for top, bottom in ranges(len(out), self.step(32)):
            out[top:bottom] = rowptr.read(top, bottom + 1).diff()
        return out.to(self.device)

    def step(self, entry_bytes: int) -> int:
        """How many entries a chunk has, if each takes `entry_bytes` while it is worked on."""
        budget = self.budget or Budget(1 << 30)
        return budget.rows(4, -(-entry_bytes // 4), self.device)

    def chunks(
        self,
        side: Side,
        step: int,
        *extra: FileArray,
        device: Any = None,
        cut_rows: bool = True,
        within: slice | None = None,
    ) -> Iterator[Chunk]:
        """The CSR in turn, or the rows `within` it, with `extra` arrays that are in its order."""
        device, rows = device or self.device, within or slice(0, len(side.rowptr) - 1)
        key = (side.rowptr, step, rows.start, rows.stop)
        spans = [
            (top, bottom, start, min(start + step, stop) if cut_rows else stop)
            for top, bottom, first, stop in self.derive(key, lambda: _spans(side, rows, step))
            for start in (range(first, stop, step) if cut_rows else [first])
            if bottom > top or within is not None
        ]
        blocks = stream([side.col, *extra], [span[2:] for span in spans], device)
        for (top, bottom, start, stop), (col, *rest) in zip(spans, blocks, strict=True):
            pointers = side.rowptr.read(top, bottom + 1).clamp_(start, stop).sub_(start)
            yield Chunk(top, start, pointers.to(device), col, rest)

    def loops(self) -> tuple[Tensor, Tensor]:
        def compute() -> tuple[Tensor, Tensor]:
            found = [torch.empty((2, 0), dtype=torch.int64)]
            for source, target, ids in edges_by_target(self):
                at = (source == target).nonzero().view(-1)
                found.append(torch.stack([ids(at), source[at].long()]))
            positions, nodes = torch.cat(found, 1).to(self.device)
            positions, moved = positions.sort()
            return positions, nodes[moved]

        return self.derive("loops", compute)

    def sorted_values(self, values: Tensor, end: int) -> tuple[Side, FileArray]:
        """A CSR, and a value for each edge in its order. Both are in files."""
        assert self.budget is not None
        side, working = self.files.by_target, self.budget.working
        by_target = permute(values, side.order, working)
        if end == 1:
            return side, by_target
        side = self.derive("transposed", self._transposed)
        return side, permute(Streamed.of(by_target, self.budget, CPU), side.order, working)

    def _transposed(self) -> Side:
        """Sorts the edges by source, into files. The `order` refers to the CSR by target."""
        step, count = self.step(ENTRY_BYTES), self.num_edges

        def pairs() -> Iterator[tuple[Tensor, Tensor]]:
            return ((source, target) for source, target, _ in edges_by_target(self))

        pointers = count_rows(pairs, self.size[0])[0]
        rowptr, col = scratch(pointers.shape, torch.int64), scratch((count,), torch.int32)
        order = scratch((count,), position_dtype(count))
        rowptr.write(0, pointers)
        sort_rows(pairs, pointers, col, order, step, None)
        return Side(rowptr, col, order)


def _spans(side: Side, rows: slice, step: int) -> list[tuple[int, int, int, int]]:
    """Ranges of rows as in `row_ranges`, each with its entries. There is at least one."""
    found = []
    for low, high in ranges(rows.stop - rows.start, step):
        first = rows.start + low
        rowptr = side.rowptr.read(first, rows.start + high + 1)
        for top, bottom in row_ranges(rowptr, step) or [(0, 0)]:
            found.append((first + top, first + bottom, int(rowptr[top]), int(rowptr[bottom])))
    return found


class StreamedMatrix:
    """A `Matrix` whose CSR and values stay in files. The values are in the edges' own order."""

    def __init__(
        self, topology: StoredTopology, end: int, weights: Sequence[Tensor | None], cusparse: bool
    ) -> None:
        values, self.row_scale, self.col_scale, self.diagonal = weights
        self.topology, self.cusparse = weakref.proxy(topology), cusparse
        self.side, self.extra = topology.side(end), list[FileArray]()
        if values is not None:
            self.side, *self.extra = topology.sorted_values(values, end)
        entry_bytes = 3 * (4 + sum(array.row_bytes for array in self.extra))
        self.step = topology.step(entry_bytes + (4 if topology.device.type == "cpu" else 92))

    def times(
        self, x: Tensor, is_scaled: bool = False, skips_zeros: bool = False
    ) -> Callable[[slice, Tensor], None]:
        """The function that writes some rows of the product. `x` may have its `col_scale`."""
        scale = None if is_scaled else self.col_scale
        used = used_rows(x) if skips_zeros and x.numel() else None

        def write(rows: slice, out: Tensor) -> None:
            if self.diagonal is None:
                out.zero_()
            else:
                factors = [a[rows] for a in (self.diagonal, self.row_scale, scale) if a is not None]
                kernels.copy_rows(x[rows], out, reduce(torch.mul, factors))
            for chunk in self.topology.chunks(self.side, self.step, *self.extra, within=rows):
                values = chunk.extra[0] if self.extra else None
                part = Matrix(
                    chunk.rowptr, chunk.col, values, self.row_scale, scale, None, chunk.top
                )
                part = part._replace(low_memory=True, used=used, cusparse=self.cusparse)
                kernels.product(part)(x, out[chunk.top - rows.start :][: part.num_rows], True)

        return write

    def multiply(self, x: Tensor, out: Tensor, adds: bool) -> None:
        assert not adds
        if out.numel():
            self.times(x)(slice(0, len(out)), out)


def edges_by_target(topology: Topology) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """Blocks of sources and targets, each with a map from places in it to the edges' positions."""

    def locate(start: int, order: Tensor | None) -> Any:
        return lambda at: at + start if order is None else order[at].long()

    if not isinstance(topology, StoredTopology):
        (rowptr, col), order = topology.csr(1), topology.order(1)
        order = None if order is None else order.cpu()
        yield col.cpu(), kernels.expand(rowptr, len(col)).cpu(), locate(0, order)
        return
    side = topology.files.by_target
    extra = [] if side.order is None else [side.order]
    for chunk in topology.chunks(side, topology.step(2 * ENTRY_BYTES), *extra, device=CPU):
        yield chunk.col, chunk.rows(), locate(chunk.start, chunk.extra[0] if extra else None)


def edge_blocks(graph: Any, step: int) -> Iterator[Tensor]:
    """An `edge_index` or a `Graph`, in blocks of `step` edges in their own order."""
    topology = graph.prepared(graph._topology.size) if isinstance(graph, Graph) else None
    if not isinstance(topology, StoredTopology):
        graph = graph.as_tensor() if isinstance(graph, EdgeIndex) else graph
        yield from (graph if topology is None else torch.stack(topology.ends())).split(step, 1)
        return
    count, order = topology.num_edges, topology.files.by_target.order
    ends, at = scratch((count, 2), torch.int32), 0
    for source, target, _ in edges_by_target(topology):
        ends.write(at, torch.stack([source, target], 1))
        at += len(source)
    if order is not None:
        budget = topology.budget or Budget(1 << 30)
        ends = unpermute(ends, order, budget.working)
    yield from (ends.read(*rows).t() for rows in ranges(count, step))
