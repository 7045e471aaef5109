"""Exact full-graph training of PyTorch Geometric models across processes and devices."""

from typing import TYPE_CHECKING, Any

from . import _moved  # noqa: F401
from .data import FeatureSlicedData
from .distributed.launch import launch
from .engine import ChunkedPropagator, propagate
from .engine.scores import edge_dot
from .graph import Graph
from .io.checkpoint import load_checkpoint, save_checkpoint
from .nn import links  # noqa: F401  (adds to what parallelize swaps)
from .nn.attention import TPGATConv, TPGATv2Conv
from .nn.decoupled import DecoupledSequential
from .nn.diffusion import TPAPPNP, TPGCN2Conv, TPLGConv, TPSGConv
from .nn.embedding import NodeEmbedding
from .nn.gcn import TPGCNConv
from .nn.hetero import TPRGCNConv
from .nn.neighbours import TPGINConv, TPGraphConv, TPSAGEConv
from .nn.parallelize import parallelize
from .planning import Plan, make_plan
from .profiling import timeline
from .reporting import report
from .tensor import NodeTensor

if TYPE_CHECKING:
    from .io.importers import convert

__version__ = "0.1.0"

__all__ = [
    "TPAPPNP",
    "ChunkedPropagator",
    "DecoupledSequential",
    "FeatureSlicedData",
    "Graph",
    "NodeEmbedding",
    "NodeTensor",
    "Plan",
    "TPGATConv",
    "TPGATv2Conv",
    "TPGCN2Conv",
    "TPGCNConv",
    "TPGINConv",
    "TPGraphConv",
    "TPLGConv",
    "TPRGCNConv",
    "TPSAGEConv",
    "TPSGConv",
    "convert",
    "edge_dot",
    "launch",
    "load_checkpoint",
    "make_plan",
    "parallelize",
    "propagate",
    "report",
    "save_checkpoint",
    "timeline",
]


def __getattr__(name: str) -> Any:
    """`convert` brings in pyarrow, whose time and memory a training rank can do without."""
    if name != "convert":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .io.importers import convert

    return convert
