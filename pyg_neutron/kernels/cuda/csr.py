"""Converts between lists of edges and CSR, with torch's operations."""

from __future__ import annotations

import torch
from torch import Tensor


def compress(
    row: Tensor, col: Tensor, num_rows: int, shift: Tensor | None, order_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    keys, order = (row if shift is None else row + shift.index_select(0, col)).sort(stable=True)
    rowptr = torch.searchsorted(
        keys, torch.arange(num_rows + 1, device=row.device, dtype=keys.dtype)
    )
    return rowptr, col[order].int(), None if order_dtype is None else order.to(order_dtype)


def expand(rowptr: Tensor, count: int) -> Tensor:
    degree = rowptr.diff()
    # The result has the type of the degrees, and int64 would triple the peak.
    degree = degree.int() if count < 2**31 else degree
    return torch.repeat_interleave(degree, output_size=count).int()
