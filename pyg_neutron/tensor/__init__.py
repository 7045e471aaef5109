"""`NodeTensor`, its rules, and the parameters that meet it."""

from . import rules  # noqa: F401  (fills the table that NodeTensor dispatches through)
from .access import (
    facts_of,
    group_of,
    history_of,
    layout_like,
    layout_of,
    local_of,
    origin_of,
    placement_of,
    rows_of,
)
from .node_tensor import NodeTensor

__all__ = [
    "NodeTensor",
    "facts_of",
    "group_of",
    "history_of",
    "layout_like",
    "layout_of",
    "local_of",
    "origin_of",
    "placement_of",
    "rows_of",
]
