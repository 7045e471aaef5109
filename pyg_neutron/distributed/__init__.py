"""Ranks, the layouts of tensors over them, and the exchanges between them."""

from .group import ALONE, Group
from .layout import Layout

__all__ = ["ALONE", "Group", "Layout"]
