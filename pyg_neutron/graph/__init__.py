"""Graphs, prepared for the kernels. Nothing here communicates with other ranks."""

from .forms import Edges, read_edges
from .graph import Graph
from .operator import Operator
from .topology import Split, Topology

__all__ = ["Edges", "Graph", "Operator", "Split", "Topology", "read_edges"]
