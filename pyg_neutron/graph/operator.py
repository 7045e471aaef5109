"""`Operator`: a weighted graph as a linear map on node features."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..kernels.matrix import Matrix, Product, sum_dtype
from ..kernels.memory import naming_the_budget, preparing
from .stored import StoredTopology, StreamedMatrix
from .topology import Split, Topology

Rows = tuple[int, int]


@dataclass(frozen=True)
class Operator:
    """`diag(row_scale) @ (A + diag(diagonal)) @ diag(col_scale)`, where `A` holds `values`.

    The rows are the edges' `end`, and `values` follow the edges' own order. Added self-loops are
    the `diagonal`, so every layer shares one `Topology`. Gradients reach `values` and `diagonal`;
    the scales are constants. `dtype` is the type of the weights as PyG would hold them, which
    decides the type of a product.
    """

    topology: Topology
    end: int
    dtype: torch.dtype | None = None
    values: Tensor | None = None
    row_scale: Tensor | None = None
    col_scale: Tensor | None = None
    diagonal: Tensor | None = None
    _cache: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)
    cusparse: bool = False  # Whether a GPU takes cuSPARSE in place of the Triton kernels.

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}}

    @property
    def shape(self) -> tuple[int, int]:
        return self.topology.size[self.end], self.topology.size[1 - self.end]

    @property
    def requires_grad(self) -> bool:
        return any(x is not None and x.requires_grad for x in (self.values, self.diagonal))

    def t(self) -> Operator:
        return replace(self, end=1 - self.end, row_scale=self.col_scale, col_scale=self.row_scale)

    def changed(self, **changes: Any) -> Operator:
        return replace(self, **changes, _cache={})

    def using(self, cusparse: bool) -> Operator:
        return self if cusparse == self.cusparse else replace(self, cusparse=cusparse)

    def scaled(self, factor: Tensor) -> Operator:
        """With row `i` multiplied by the constant `factor[i]`."""
        return self.changed(row_scale=factor if self.row_scale is None else self.row_scale * factor)

    def derive(self, key: Hashable, compute: Callable[[], Operator]) -> Operator:
        """Makes another operator on the same graph once, for all copies of this one."""
        if key not in self._cache:
            with preparing():  # Holding the topology would keep it from being freed.
                self._cache[key] = replace(compute(), topology=None)  # type: ignore[arg-type]
        return replace(self._cache[key], topology=self.topology)

    def restricted(self, key: Hashable, compute: Callable[[], Operator]) -> Operator:
        """As `derive`, for an operator with a topology of its own, such as a part of the graph."""
        if key not in self._cache:
            with preparing():
                self._cache[key] = compute()
        return self._cache[key].using(self.cusparse)

    @property
    def identity(self) -> object:
        """An object that all copies of this operator share, and that dies with the last."""
        return self._cache.setdefault(("identity", self.end), set())

    def _weights(self, dtype: torch.dtype) -> list[Tensor | None]:
        weights = (self.values, self.row_scale, self.col_scale, self.diagonal)
        return [None if x is None else x.detach().to(dtype).contiguous() for x in weights]

    def _parts(self, dtype: torch.dtype, split: Split | None) -> list[Matrix]:
        key = (self.end, dtype, split)
        if key not in self._cache:
            values, row_scale, col_scale, diagonal = self._weights(dtype)
            topology = self.topology
            if values is not None:
                with naming_the_budget():
                    values = topology.sort(values, self.end, split)
            any_order = values is None and split is None
            rowptr, col = topology.pattern(self.end) if any_order else topology.csr(self.end, split)
            whole = Matrix(
                rowptr, col, values, row_scale, col_scale, order=topology.row_order(self.end)
            )
            count, num_rows = split.num_parts if split else 1, self.shape[0]
            parts = [
                whole._replace(rowptr=rowptr[part * num_rows :][: num_rows + 1])
                for part in range(count)
            ]
            self._cache[key] = [*parts[:-1], parts[-1]._replace(diagonal=diagonal)]
        return self._cache[key]

    def product(
        self, dtype: torch.dtype, split: Split | None, part: int, rows: Rows, prescaled: bool
    ) -> Product:
        """The SpMM with some `rows` of one `part` of `split`. The last part has the diagonal.

        With `prescaled`, the caller has applied `col_scale`.
        """
        key = (self.end, dtype, split, part, rows, prescaled, self.cusparse)
        loops = self.shape[0] if self.diagonal is None else len(self.diagonal)
        if rows[0] < loops < rows[1]:  # A shard has loops only at its own nodes, which come first.
            halves = ((rows[0], loops), (loops, rows[1]))
            products = [self.product(dtype, split, part, half, prescaled) for half in halves]
            return partial(_in_halves, products, loops - rows[0])
        if self.topology.budget is not None and not self.requires_grad:
            assert split is None and rows == (0, self.shape[0]) and not prescaled
            return self.streamed(dtype).multiply
        if key not in self._cache:
            matrix = self._parts(dtype, split)[part].rows(*rows)
            matrix = matrix._replace(col_scale=None) if prescaled else matrix
            matrix = matrix._replace(diagonal=None) if rows[0] >= loops else matrix
            low_memory = self.topology.budget is not None
            self._cache[key] = kernels.product(
                matrix._replace(low_memory=low_memory, cusparse=self.cusparse)
            )
        return self._cache[key]

    def streamed(self, dtype: torch.dtype) -> StreamedMatrix:
        """The matrix in its files, for a graph under a budget."""
        assert isinstance(self.topology, StoredTopology)
        if (key := (self.end, dtype, self.cusparse, "streamed")) not in self._cache:
            weights = self._weights(dtype)
            self._cache[key] = StreamedMatrix(self.topology, self.end, weights, self.cusparse)
        return self._cache[key]

    def explicit(self) -> Operator:
        """The same map without scales. If it has a diagonal, that takes over any self-loops."""
        ends, values, diagonal = self.topology.ends(), self.values, self.diagonal
        if values is None:
            values = torch.ones_like(ends[0], dtype=sum_dtype(self.dtype or torch.float32))
        if diagonal is not None:
            positions, nodes = self.topology.loops()
            diagonal = diagonal.index_add(0, nodes, values[positions])
            values = values.index_fill(0, positions, 0.0)
        for scale, ids in ((self.row_scale, ends[self.end]), (self.col_scale, ends[1 - self.end])):
            if scale is not None:
                values = values * scale[ids]
                diagonal = None if diagonal is None else diagonal * scale[: len(diagonal)]
        unscaled = Operator(self.topology, self.end, self.dtype, values, diagonal=diagonal)
        return unscaled.using(self.cusparse)

    def edge_list(self) -> tuple[Tensor, Tensor]:
        """The same map as PyG lists it: an `edge_index` with any added loops last, and weights."""
        index, plain = torch.stack(self.topology.ends()).long(), self.explicit()
        weight = plain.values
        assert weight is not None
        if plain.diagonal is not None:
            kept, nodes = index[0] != index[1], torch.arange(self.shape[0], device=index.device)
            index = torch.cat([index[:, kept], nodes.expand(2, -1)], 1)
            weight = torch.cat([weight[kept], plain.diagonal])
        return index, weight.to(self.dtype)


def _in_halves(products: list[Product], at: int, x: Tensor, out: Tensor, accumulate: bool) -> None:
    for multiply, rows in zip(products, (out[:at], out[at:]), strict=True):
        multiply(x, rows, accumulate)
