"""`Operator`: a weighted graph as a linear map on node features."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .. import kernels
from ..kernels.matrix import Matrix, Product
from .topology import Split, Topology

Rows = tuple[int, int]


@dataclass(frozen=True)
class Operator:
    """`diag(row_scale) @ A @ diag(col_scale) + diag(diagonal)`, where `A` holds `values`.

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

    def scaled(self, factor: Tensor) -> Operator:
        """With row `i` multiplied by the constant `factor[i]`."""
        return self.changed(
            row_scale=factor if self.row_scale is None else self.row_scale * factor,
            diagonal=None if self.diagonal is None else self.diagonal * factor,
        )

    def _parts(self, dtype: torch.dtype, split: Split | None) -> list[Matrix]:
        key = (self.end, dtype, split)
        if key not in self._cache:
            values, row_scale, col_scale, diagonal = (
                None if x is None else x.detach().to(dtype).contiguous()
                for x in (self.values, self.row_scale, self.col_scale, self.diagonal)
            )
            if values is not None:
                values = self.topology.sort(values, self.end, split)
            rowptr, col = self.topology.csr(self.end, split)
            count, num_rows = split.num_parts if split else 1, self.shape[0]
            parts = [
                Matrix(rowptr[part * num_rows :][: num_rows + 1], col, values, row_scale, col_scale)
                for part in range(count)
            ]
            self._cache[key] = [*parts[:-1], parts[-1]._replace(diagonal=diagonal)]
        return self._cache[key]

    def product(
        self,
        dtype: torch.dtype,
        split: Split | None = None,
        part: int = 0,
        rows: Rows | None = None,
    ) -> Product:
        """The SpMM with some `rows` of one `part` of `split`. The last part has the diagonal."""
        key = (self.end, dtype, split, part, rows)
        if key not in self._cache:
            matrix = self._parts(dtype, split)[part]
            self._cache[key] = kernels.product(matrix.rows(*rows) if rows else matrix)
        return self._cache[key]

    def edge_list(self) -> tuple[Tensor, Tensor]:
        """The same map as an `edge_index` and its weights, with any added loops last."""
        ends = self.topology.ends()
        index = torch.stack(ends).long()
        weight = (
            index.new_ones(index.size(1), dtype=self.dtype) if self.values is None else self.values
        )
        for scale, ids in ((self.row_scale, ends[self.end]), (self.col_scale, ends[1 - self.end])):
            weight = weight if scale is None else weight * scale[ids]
        if self.diagonal is not None:
            loop, weight = index[0] == index[1], weight.to(self.diagonal.dtype)
            diagonal = self.diagonal.index_add(0, index[0, loop], weight[loop])
            nodes = torch.arange(self.shape[0], device=index.device).expand(2, -1)
            index, weight = (
                torch.cat([index[:, ~loop], nodes], 1),
                torch.cat([weight[~loop], diagonal]),
            )
        return index, weight.to(self.dtype)
