"""Graph data divided among the ranks."""

from .sliced import FeatureSlicedData

__all__ = ["FeatureSlicedData"]
