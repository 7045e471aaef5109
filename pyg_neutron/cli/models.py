"""The models that the command line builds."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor
from torch.nn import Dropout, Module, ModuleList, ReLU
from torch_geometric.data import HeteroData
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, SAGEConv

from ..nn.decoupled import DecoupledSequential
from ..nn.embedding import NodeEmbedding
from ..tensor import NodeTensor

MODEL = ("model", "layers", "hidden", "heads", "dropout", "decoupled")
LAYERS = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv, "gatv2": GATv2Conv}


def number(kind: type, least: float, most: float = 2**31) -> Callable[[str], Any]:
    """An argument type for a number within bounds."""

    def parse(text: str) -> Any:
        try:
            if least <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {noun} from {least} to {most}, not '{text}'")

    return parse


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", type=str.lower, choices=list(LAYERS), default="gcn", help="default: gcn")
    add("--layers", type=number(int, 1, 1000), default=2, help="default: 2")
    add("--hidden", type=number(int, 1, 65536), default=64, help="width (default: 64)")
    add("--heads", type=number(int, 1, 1024), default=4, help="that share --hidden (default: 4)")
    add("--dropout", type=number(float, 0, 1), default=0.5, help="between layers (default: 0.5)")
    add("--decoupled", action="store_true", help="transform, then propagate: another model")


def build_model(args: argparse.Namespace, features: int, outputs: int) -> DecoupledSequential:
    """A chain, since only a chain can stream its activations and be pipelined."""
    attends = args.model.startswith("gat")
    if attends and args.layers > 1 and args.hidden % args.heads:
        raise ValueError(f"--hidden {args.hidden} must be a multiple of --heads {args.heads}")
    if args.decoupled and args.model == "sage":
        raise ValueError("--decoupled needs --model gcn, gat or gatv2")
    layer, widths = LAYERS[args.model], [features, *[args.hidden] * (args.layers - 1)]
    modules: list[Module] = []
    for before, after in pairwise(widths):
        conv = layer(before, after // args.heads, args.heads) if attends else layer(before, after)
        modules += [conv, ReLU(), Dropout(args.dropout)]
    return DecoupledSequential(*modules, layer(widths[-1], outputs), reorder=args.decoupled)


def check_graph(data: Any) -> None:
    if isinstance(data, HeteroData):
        raise ValueError("This graph has node types, which need a script: see examples/rgcn.py")
    if "edge_index" not in data:
        raise ValueError("The graph has no 'edge_index'. Convert it with its edges")
    if "x" in data and (not isinstance(data.x, NodeTensor) or data.x.dim() != 2):
        raise ValueError("The features 'x' must be a dense matrix with a row for each node")


class Network:
    """The chain, and a learned vector for each node if there are no features.

    It gives `data` the features and the weights that the chain takes.
    """

    def __init__(self, args: argparse.Namespace, data: Any, outputs: int) -> None:
        width = data.x.size(1) if "x" in data else args.hidden
        self.chain = build_model(args, width, outputs)
        self.table = None if "x" in data else NodeEmbedding(data.num_nodes, width)
        self.module: Module = ModuleList([self.chain, self.table]) if self.table else self.chain
        self.module.to(args.device)
        data.x = self.table().detach() if self.table else data.x.float()
        if args.model == "gcn" and "edge_weight" in data:
            data.edge_weight = data.edge_weight.float()
        elif "edge_weight" in data:
            del data.edge_weight

    def describe(self, data: Any) -> str:
        features = f"{data.x.size(1)} {'learned ' if self.table else ''}features"
        return f"{data.num_nodes:,} nodes, {data.edge_index.size(1):,} edges, {features}"

    def __call__(self, data: Any) -> Tensor:
        return self._run(self.chain, data)

    def hidden(self, data: Any) -> Tensor:
        """The output without the last activation, dropout and layer."""
        chain = DecoupledSequential(*list(self.chain.children())[:-3], reorder=False)
        return self._run(chain.eval(), data)

    def _run(self, chain: Module, data: Any) -> Tensor:
        return chain(self.table() if self.table else data.x, data.edge_index, data.edge_weight)
