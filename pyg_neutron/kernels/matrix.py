"""The sparse matrices that kernels take."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# `multiply(x, out, accumulate)` writes the product of a matrix and `x` to `out`, or adds it.
Product = Callable[[Tensor, Tensor, bool], None]


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that sums are kept in: never narrower than float32."""
    return torch.float64 if dtype == torch.float64 else torch.float32


@dataclass(eq=False)
class RowOrder:
    """A GPU visits rows of one group together. That keeps their neighbours in its cache.

    The owner of a graph fills this in when it sees fit, for all the matrices that it has made.
    """

    groups: Tensor | None = None  # A number for each row.


class Matrix(NamedTuple):
    """`diag(row_scale) @ (CSR + diag(diagonal)) @ diag(col_scale)`, as dense arrays.

    Missing values and scales are ones, so an unweighted graph stores no number for each edge.
    Row `i` holds the entries `rowptr[i]` to `rowptr[i + 1]` of `col` and `values`, in any order
    and with repeats. The matrix may be a range of the rows of a larger one, which begins at
    `first_row`; the scales and the diagonal are indexed as in the larger one.
    """

    rowptr: Tensor  # int64
    col: Tensor  # int32
    values: Tensor | None = None
    row_scale: Tensor | None = None
    col_scale: Tensor | None = None
    diagonal: Tensor | None = None
    first_row: int = 0
    low_memory: bool = False  # Products take no memory for speed beyond a cache line of columns.
    used: Tensor | None = None  # If it is known, which rows of `x` are not all zeros.
    order: RowOrder | None = None
    cusparse: bool = False  # Whether a GPU takes cuSPARSE in place of the Triton kernels.

    @property
    def num_rows(self) -> int:
        return self.rowptr.numel() - 1

    def rows(self, start: int, stop: int) -> Matrix:
        if (start, stop) == (0, self.num_rows):
            return self
        return self._replace(rowptr=self.rowptr[start : stop + 1], first_row=self.first_row + start)

    def of_rows(self, per_row: Tensor | None) -> Tensor | None:
        first, count = self.first_row, self.num_rows
        if per_row is None or (first, count) == (0, per_row.size(0)):
            return per_row
        return per_row[first : first + count]


def balanced_bounds(rowptr: Tensor, parts: int) -> list[int]:
    """Cuts the rows into `parts` ranges with about as many entries each."""
    if parts == 1:
        return [0, rowptr.numel() - 1]
    steps = torch.arange(1, parts, device=rowptr.device)
    targets = rowptr[0] + (rowptr[-1] - rowptr[0]) * steps // parts
    return [0, *torch.searchsorted(rowptr, targets).tolist(), rowptr.numel() - 1]
