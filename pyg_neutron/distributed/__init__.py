"""Ranks, the layouts of tensors over them, and `NodeTensor`."""

from . import rules  # noqa: F401  (fills the table that NodeTensor dispatches through)
from .group import Group
from .layout import Layout
from .node_tensor import NodeTensor

__all__ = ["Group", "Layout", "NodeTensor"]
