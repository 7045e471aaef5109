"""Tells whether a call treats each row alone, wherever the axis of the rows lies.

The analyses read shapes only. They serve tensors whose nodes the ranks divide, and the tensors
with a row for each edge that a `message` function works on.
"""

from . import products, shapes  # noqa: F401  (fill the table)
from .elements import CONVERSIONS, POINTWISE
from .indexing import as_masked_fill
from .table import RowWise, analyse, named_axes

__all__ = ["CONVERSIONS", "POINTWISE", "RowWise", "analyse", "as_masked_fill", "named_axes"]
