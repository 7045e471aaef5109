"""Walks `torch_geometric.nn.conv`: each layer has PyG's result, and the ranks share its work."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
import torch_geometric.nn.conv as conv
from torch import nn

import pyg_neutron as pn

from support import (
    DOUBLE,
    Arithmetic,
    assert_same,
    assert_same_gradients,
    counting_products,
    divide,
    float64_by_default,
    in_blocks,
    on_all_ranks,
    random_data,
    spread,
)

F, OUT = 16, 16
TYPES = (["a", "b"], [("a", "to", "b"), ("b", "to", "a"), ("a", "in", "a")])


def mlp(inputs, outputs=OUT):
    return nn.Sequential(nn.Linear(inputs, 8), nn.ReLU(inplace=True), nn.Linear(8, outputs))


# How to build each layer, and the arguments of its `forward`.
LAYERS = {
    "AGNNConv": ((), "x index"),
    "APPNP": ((2, 0.1), "x index weight"),
    "ARMAConv": ((F, OUT, 2, 2), "x index weight"),
    "AntiSymmetricConv": ((F, None, 2), "x index"),
    "CGConv": ((F, 3, "add", True), "x index attr"),
    "ChebConv": ((F, OUT, 3), "x index"),
    "ClusterGCNConv": ((F, OUT, 0.5), "x index"),
    "DNAConv": ((F, 2), "stacked index"),
    "DirGNNConv": (lambda: (conv.EdgeConv(mlp(2 * F)), 0.3, False), "x index"),
    "EGConv": ((F, OUT, ["symnorm", "max", "std"], 2, 2), "x index"),
    "EdgeConv": (lambda: (mlp(2 * F),), "x index"),
    "FAConv": ((F,), "x x index"),
    "FastRGCNConv": ((F, OUT, 3, 2), "x index kind"),
    "FeaStConv": ((F, OUT, 2), "x index"),
    "FiLMConv": ((F, OUT, 3), "x index kind"),
    "GATConv": ((F, OUT, 4), "x index"),
    "GATv2Conv": ((F, OUT, 4), "x index"),
    "GCN2Conv": ((F, 0.1), "x x index"),
    "GCNConv": ((F, OUT), "x index"),
    "GENConv": (
        lambda: {"in_channels": F, "out_channels": 12, "edge_dim": 3, "learn_t": True},
        "x index attr",
    ),
    "GINConv": (lambda: (mlp(F),), "x index"),
    "GINEConv": (lambda: (mlp(F), 0.1, True, 3), "x index attr"),
    "GMMConv": ((F, OUT, 3, 2), "x index attr"),
    "GPSConv": (lambda: (F, conv.GINConv(mlp(F, F)), 2), "x index"),
    "GatedGraphConv": ((F, 2), "x index weight"),
    "GeneralConv": (
        lambda: {
            "in_channels": F,
            "out_channels": OUT,
            "in_edge_channels": 3,
            "heads": 2,
            "attention": True,
        },
        "x index attr",
    ),
    "GraphConv": ((F, OUT), "x index weight"),
    "HANConv": ((F, OUT, TYPES, 2), "xs indices"),
    "HEATConv": ((F, OUT, 2, 3, 4, 3, 4, 2), "x index node_kind kind attr"),
    "HGTConv": ((F, OUT, TYPES, 2), "xs indices"),
    "HeteroConv": (
        lambda: ({kind: conv.TransformerConv(F, OUT) for kind in TYPES[1]},),
        "xs indices",
    ),
    "HypergraphConv": ((F, OUT), "x index"),
    "LEConv": ((F, OUT), "x index weight"),
    "LGConv": ((), "x index"),
    "MFConv": ((F, OUT, 12), "x index"),
    "MeshCNNConv": ((F, OUT), "x mesh"),
    "MixHopConv": ((F, OUT), "x index"),
    "NNConv": (lambda: (F, 4, mlp(3, 4 * F), "mean"), "x index attr"),
    "PDNConv": ((F, OUT, 3, 2), "x index attr"),
    "PNAConv": (
        lambda: (
            F,
            OUT,
            ["mean", "min", "std"],
            ["identity", "amplification"],
            torch.tensor([1, 4, 9, 3]),
            3,
            2,
        ),
        "x index attr",
    ),
    "PPFConv": (lambda: (mlp(F + 4), mlp(OUT)), "x pos normal index"),
    "PointGNNConv": (lambda: (mlp(F, 3), mlp(F + 3), mlp(OUT, F)), "x pos index"),
    "PointNetConv": (lambda: (mlp(F + 3), mlp(OUT)), "x pos index"),
    "PointTransformerConv": ((F, OUT), "x pos index"),
    "RGATConv": ((F, OUT, 3), "x index kind"),
    "RGCNConv": ((F, OUT, 3), "x index kind"),
    "ResGatedGraphConv": ((F, OUT, nn.Sigmoid(), 3), "x index attr"),
    "SAGEConv": ((F, OUT, ["mean", "var", "softmax"]), "x index"),
    "SGConv": ((F, OUT, 2), "x index"),
    "SSGConv": ((F, OUT, 0.1, 2), "x index"),
    "SignedConv": ((F // 2, OUT, False), "x index flipped"),
    "SimpleConv": (("max", "cat"), "x index weight"),
    "SuperGATConv": (
        lambda: {"in_channels": F, "out_channels": OUT, "heads": 2},
        "x index flipped",
    ),
    "TAGConv": ((F, OUT), "x index weight"),
    "TransformerConv": ((F, OUT, 2, True, True, 0.0, 3), "x index attr"),
    "WLConv": ((), "node_kind index"),
    "WLConvContinuous": ((), "x index"),
}
# These need packages that must be compiled, or a GPU.
CANNOT_RUN = {"DynamicEdgeConv", "GravNetConv", "PANConv", "SplineConv", "XConv", "FusedGATConv"}
# The manual gives the reasons.
UNDIVIDED = {"GPSConv", "MeshCNNConv", "WLConv"}
# Their kernels are no operations of torch. `test_attention.py` counts them.
COUNTED_ELSEWHERE = {"GATConv", "GATv2Conv"}


def build(name):
    options = LAYERS[name][0]
    options, kind = options() if callable(options) else options, getattr(conv, name)
    return (kind(**options) if isinstance(options, dict) else kind(*options)).double()


def arguments(name, nodes, edges, convert):
    """Also the tensors that get a gradient."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        data, leaves = random_data(nodes, edges, F), []

        def leaf(x, on_nodes=True):
            leaves.append((convert(x) if on_nodes else x).requires_grad_())
            return leaves[-1]

        counts = {"a": nodes, "b": nodes - 5}
        makers = SimpleNamespace(
            x=lambda: leaf(torch.randn(nodes, F, **DOUBLE)),
            stacked=lambda: leaf(torch.randn(nodes, 2, F, **DOUBLE)),
            pos=lambda: leaf(torch.randn(nodes, 3, **DOUBLE)),
            normal=lambda: convert(torch.randn(nodes, 3, **DOUBLE)),
            index=lambda: data.edge_index,
            flipped=lambda: data.edge_index.flip(0),
            mesh=lambda: torch.stack(
                [torch.randint(nodes, (4 * nodes,)), torch.arange(4 * nodes) // 4]
            ),
            weight=lambda: leaf(data.edge_weight, False),
            attr=lambda: leaf(torch.randn(edges, 3, **DOUBLE), False),
            kind=lambda: torch.randint(3, (edges,)),
            node_kind=lambda: convert(torch.randint(2, (nodes,))),
            xs=lambda: {kind: leaf(torch.randn(n, F, **DOUBLE)) for kind, n in counts.items()},
            indices=lambda: {
                kind: torch.stack([torch.randint(counts[end], (edges,)) for end in kind[::2]])
                for kind in TYPES[1]
            },
        )
        return [getattr(makers, key)() for key in LAYERS[name][1].split()], leaves


def step(layer, given):
    torch.manual_seed(2)
    out = layer(*given)
    outs = list(out.values()) if isinstance(out, dict) else [out]
    if outs[0].is_floating_point():
        sum((x * x.detach().sin()).sum() for x in outs).backward()
    return outs


def test_no_layer_is_left_out():
    names = {name for name in conv.classes if inspect.isclass(getattr(conv, name))}
    names = {getattr(conv, name).__name__ for name in names if not name.startswith("CuGraph")}
    assert names - {"MessagePassing"} <= set(LAYERS) | CANNOT_RUN


@float64_by_default()
def compare(name):
    reference = build(name)
    layer = pn.parallelize(copy.deepcopy(reference))
    (given, theirs), (divided, ours) = (arguments(name, 23, 90, f) for f in (torch.clone, divide))
    expected = step(reference, given)
    with in_blocks(20_000):
        actual = step(layer, divided)
    assert_same(actual, expected, 1e-9, name)
    assert_same([x.grad for x in ours], [x.grad for x in theirs], 1e-9, f"{name}'s inputs")
    assert_same_gradients(layer, reference, 1e-9)
    assert_same(list(layer.buffers()), list(reference.buffers()), 1e-9, f"{name}'s buffers")


def available():
    return [name for name in LAYERS if hasattr(conv, name)]


@pytest.mark.ranks(1, 2, 3, 4)
def test_results_and_gradients():
    for name in spread(available()):
        compare(name)


@float64_by_default()
def share_of_work(name):
    """The busiest rank's arithmetic, over that of the same code on plain tensors."""
    layer, counts = pn.parallelize(build(name)), []
    layer.train(name != "SuperGATConv")  # In training, its `forward` also scores edges by indexing.
    for convert in (torch.clone, divide):
        given, _ = arguments(name, 100, 2000, convert)
        with in_blocks(1 << 22), counting_products() as widths, Arithmetic() as work:
            step(layer, given)
        counts.append(work.elements + 2 * 2000 * sum(widths))  # A product and a sum for each edge.
    return max(on_all_ranks(counts[1])) / counts[0]


@pytest.mark.ranks(2)
def test_each_rank_does_a_share_of_the_work():
    names = [name for name in available() if name not in UNDIVIDED | COUNTED_ELSEWHERE]
    shares = {name: round(share_of_work(name), 2) for name in names}
    undivided = {name: share for name, share in shares.items() if share >= 0.7}
    assert not undivided, undivided
