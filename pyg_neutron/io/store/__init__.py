"""The on-disk form of a graph. docs/formats.md describes it."""

from .saving import save_data
from .texts import Texts
from .writer import StoreWriter

__all__ = ["StoreWriter", "Texts", "save_data"]
