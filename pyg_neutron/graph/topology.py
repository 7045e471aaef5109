"""The structure of a graph, as CSR in either direction."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import kernels
from ..kernels import memory
from ..kernels.digest import digest, imbalance
from ..kernels.matrix import Matrix, RowOrder
from ..storage import Budget

T = TypeVar("T")
MAX_NODES = 2**31 - 1
# On a GPU, rows get an order once a graph this large has served this many calls of a layer. The
# order costs about as much as it saves in that many calls, and nothing is gained where the features
# fit the cache.
ORDER_NODES, ORDER_EDGES, ORDER_CALLS = 1 << 16, 1 << 23, 8
SMOOTHING_HOPS = 4
# From this many edges, a GPU tests for symmetry block by block, as a sort takes 32 bytes an edge.
SYMMETRY_BLOCK = 1 << 22


class Split(NamedTuple):
    """Divides a matrix by columns: range `i` has `counts[i]` columns and goes to `parts[i]`."""

    counts: tuple[int, ...]
    parts: tuple[int, ...]

    @property
    def num_parts(self) -> int:
        return max(self.parts) + 1

    def times(self, factor: int) -> Split:
        return Split(tuple(count * factor for count in self.counts), self.parts)


class CSR(NamedTuple):
    """Edges grouped by one end. Under a `Split`, the parts' rows follow one another."""

    rowptr: Tensor
    col: Tensor


class Outside(NamedTuple):
    """The edges into each node that a receptive field leaves out. Degrees still count them."""

    edges: Tensor
    weight: Tensor | None  # The sum of their `edge_weight`.
    of_weights: str | None  # The fingerprint of the `edge_weight` that is left.
    hops: int = 0
    distance: Tensor | None = None  # Each node's hops from the chosen ones, if it has no type.


class Topology:
    """Edges between `size[0]` sources and `size[1]` destinations, in a fixed order.

    It owns one CSR and derives any other on first use. `end` names the end that the rows stand
    for: 0 for sources, 1 for destinations, as in an `edge_index`. The owned CSR is the one that
    the edges are already sorted for, if there is one, and then no permutation is stored.
    """

    budget: Budget | None = None  # With one, products stream the graph from its files.
    is_shared = False  # Whether the ranks of a host share its memory, which a copy would undo.
    outside: Outside | None = None
    _calls = 0

    def __init__(self, size: tuple[int, int], end: int, csr: CSR, order: Tensor | None) -> None:
        self.size, self.num_edges, self.device = size, csr.col.numel(), csr.col.device
        self.total_edges = self.num_edges  # With those that only other ranks hold.
        self._end, self._csr, self._order = end, csr, order
        self._derived: dict[Hashable, Any] = {}
        self.operators: dict[Hashable, Any] = {}

    @classmethod
    def build(cls, source: Tensor, destination: Tensor, size: tuple[int, int]) -> Topology:
        """Takes ids that are known to lie within `size`."""
        ends = (source, destination)
        end = next((end for end in (1, 0) if bool((ends[end][:-1] <= ends[end][1:]).all())), None)
        if end is None:
            rowptr, col, order = kernels.compress(destination, source, size[1], order=True)
            return cls(size, 1, CSR(rowptr, col), order)
        rows = ends[end].contiguous()
        nodes = torch.arange(size[end] + 1, dtype=rows.dtype, device=rows.device)
        col = memory.empty(rows.shape, rows, torch.int32).copy_(ends[1 - end])
        return cls(size, end, CSR(torch.searchsorted(rows, nodes), col), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Topology, (self.size, self._end, self._csr, self._order), {"outside": self.outside}

    def to(self, device: torch.device) -> Topology:
        order = None if self._order is None else self._order.to(device)
        moved = Topology(self.size, self._end, CSR(*(x.to(device) for x in self._csr)), order)
        moved.outside = self.outside
        return moved

    def derive(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Computes something once for this graph."""
        if key not in self._derived:
            with memory.preparing():
                self._derived[key] = compute()
        return self._derived[key]

    @cached_property
    def fingerprint(self) -> str:
        found = digest(*self._csr, self._order, portable=True)
        return f"{self.num_edges} edges, fingerprint {found}"

    def _ends(self) -> tuple[Tensor, Tensor]:
        """Sources and destinations, in the order of the owned CSR."""
        rows = kernels.expand(self._csr.rowptr, self.num_edges)
        return (self._csr.col, rows) if self._end else (rows, self._csr.col)

    def ends(self) -> tuple[Tensor, Tensor]:
        """Sources and destinations as int32, in the edges' own order."""
        source, destination = (self._unsort(ids, self._order) for ids in self._ends())
        return source, destination

    @staticmethod
    def _unsort(values: Tensor, order: Tensor | None) -> Tensor:
        return values if order is None else torch.empty_like(values).index_put_((order,), values)

    def _sort(self, end: int, split: Split | None, order: bool) -> tuple[CSR, Tensor | None]:
        ends, num_rows, shift = self._ends(), self.size[end], None
        if split is not None:
            shift = (torch.tensor(split.parts) * num_rows).repeat_interleave(
                torch.tensor(split.counts)
            )
            num_rows *= split.num_parts
            shift = shift.to(self.device, torch.int32 if num_rows < 2**31 else torch.int64)
        rowptr, col, moved = kernels.compress(ends[end], ends[1 - end], num_rows, shift, order)
        return CSR(rowptr, col), moved

    def csr(self, end: int, split: Split | None = None) -> CSR:
        if end == self._end and split is None:
            return self._csr

        def compute() -> CSR:
            if end != self._end and split is not None and self.csr(end) is self._csr:
                return self.csr(self._end, split)
            if split is None and self._hashes_as_symmetric():
                return self._csr
            csr = self._sort(end, split, order=False)[0]
            # A sorted undirected graph is its own transpose, and is kept once.
            return self._csr if all(map(torch.equal, csr, self._csr)) else csr

        return self.derive(("csr", end, split), compute)

    def _hashes_as_symmetric(self) -> bool:
        """Whether a large graph on a GPU is its own transpose, entry for entry."""
        rowptr, col = self._csr
        large = kernels.backend(col) is kernels.cuda and len(col) >= SYMMETRY_BLOCK
        if not large or self.size[0] != self.size[1]:
            return False
        rows = kernels.expand(rowptr, len(col))
        ascends = (col[1:] >= col[:-1]).logical_or_(rows[1:] > rows[:-1])
        blocks = zip(rows.split(SYMMETRY_BLOCK), col.split(SYMMETRY_BLOCK), strict=True)
        return bool(ascends.all()) and int(torch.stack([imbalance(*b) for b in blocks]).sum()) == 0

    def matrix(self, end: int) -> Matrix:
        """The `pattern`, for a kernel."""
        return Matrix(*self.pattern(end), order=self.row_order(end))

    def row_order(self, end: int) -> RowOrder:
        """The order in which a GPU visits this end's rows. A square graph has one for both ends."""
        return self.derive(("row order", 1 if self.size[0] == self.size[1] else end), RowOrder)

    def count_call(self) -> None:
        """Counts a layer's call. A large graph's rows get an order after `ORDER_CALLS` of them."""
        self._calls += 1
        large = max(self.size) >= ORDER_NODES and self.num_edges >= ORDER_EDGES
        if self._calls == ORDER_CALLS + 1 and large and self.budget is None:
            self.order_rows()

    def order_rows(self) -> None:
        """Makes a GPU's kernels visit rows that share neighbours one after another."""
        if kernels.backend(self._csr.col) is not kernels.cuda:
            return  # A CPU gained at most a quarter, and nothing on two real graphs.
        if not kernels.cuda.uses_triton("spmm"):
            return
        if self.size[0] == self.size[1]:
            walks = {1: [self._end] * SMOOTHING_HOPS}
        else:  # From one side to the other, and back.
            walks = {end: [1 - end, end] * (SMOOTHING_HOPS // 2) for end in (0, 1)}
        with suppress(torch.OutOfMemoryError), torch.inference_mode(False):  # It is only for speed.
            for end, walk in walks.items():
                hops = [self.matrix(side) for side in walk]
                self.row_order(end).groups = kernels.cuda.row_groups(hops, self.size[1 - walk[0]])

    def pattern(self, end: int) -> CSR:
        """`csr(end)` with each row in any order, which is enough for edges without values."""
        return self.csr(end)

    def order(self, end: int, split: Split | None = None) -> Tensor | None:
        """The edge that each entry of `csr(end, split)` stands for. `None` is the identity."""
        if end == self._end and split is None:
            return self._order

        def compute() -> Tensor | None:
            moved = self._sort(end, split, order=True)[1]
            assert moved is not None
            return moved if self._order is None else self._order.index_select(0, moved)

        return self.derive(("order", end, split), compute)

    def sort(self, values: Tensor, end: int, split: Split | None = None) -> Tensor:
        """Brings a value for each edge into the order of `csr(end, split)`."""
        order = self.order(end, split)
        return values.contiguous() if order is None else values.index_select(0, order)

    def unsort(self, values: Tensor, end: int) -> Tensor:
        """The inverse of `sort`."""
        return self._unsort(values, self.order(end))

    def degree(self, end: int) -> Tensor:
        return self.csr(end).rowptr.diff()

    @cached_property
    def largest_degree(self) -> int:
        """The most edges into one node."""
        return int(self.degree(1).max()) if self.num_edges else 0

    # A rank that holds only some of the edges overrides these, down to `dropout_positions`.

    def of_edges(self, name: str, values: Tensor) -> Tensor:
        """Selects this rank's edges from the argument `name`, which has a row for each edge."""
        return values

    def given_order(self) -> Tensor | None:
        """Each edge's place among those that the user gave, unless that is its own."""
        return None

    def target_ids(self) -> Tensor:
        """Each target's id in the whole graph."""
        return torch.arange(self.size[1], device=self.device)

    def checking(self) -> AbstractContextManager[object]:
        """An error in this block is raised on all ranks that divide the edges."""
        return nullcontext()

    def to_sources(self, values: Tensor) -> Tensor:
        """From a number for each node as a target, that of each node as a source."""
        return values

    def dropout_positions(self) -> tuple[int | Tensor, int | Tensor]:
        """The positions in dropout's random stream of the edges, and of the added self-loops."""
        return 0, self.num_edges

    def loops(self) -> tuple[Tensor, Tensor]:
        """The positions of the self-loops among the edges, and their nodes."""

        def compute() -> tuple[Tensor, Tensor]:
            source, destination = self._ends()
            found = (source == destination).nonzero().view(-1)
            nodes = source[found].long()
            if self._order is None:
                return found, nodes
            positions, moved = self._order[found].long().sort()
            return positions, nodes[moved]

        return self.derive("loops", compute)
