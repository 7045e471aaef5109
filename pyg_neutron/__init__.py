"""Exact full-graph training of PyTorch Geometric models across processes and devices."""

from .data import FeatureSlicedData
from .distributed import NodeTensor
from .graph import Graph
from .nn.gcn import TPGCNConv
from .nn.parallelize import parallelize
from .propagation import ChunkedPropagator, propagate

__version__ = "0.1.0"

__all__ = [
    "ChunkedPropagator",
    "FeatureSlicedData",
    "Graph",
    "NodeTensor",
    "TPGCNConv",
    "parallelize",
    "propagate",
]
