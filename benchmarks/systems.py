"""Each system at its best settings. `setup` returns the model and its graph argument."""

import os

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GATv2Conv, GCNConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from workloads import Stack

HEADS = 4  # They share the hidden width. The last layer has one.


def pyg_model(case, widths, **options):
    def layer(a, b, last):
        if case.model == "GATv2":
            return GATv2Conv(a, b) if last else GATv2Conv(a, b // HEADS, HEADS)
        return (SAGEConv if case.model == "SAGE" else GCNConv)(a, b, **options)

    return Stack(layer, widths, case.dropout, lambda layer, x, graph: layer(x, graph))


class System:
    def __init__(self, case):
        """Imports go here, so that they count for neither time nor memory."""
        self.case = case

    def place(self, inputs):
        return {key: x.to(self.case.device) for key, x in inputs.items()}


class Ours(System):
    def __init__(self, case):
        super().__init__(case)
        import pyg_neutron

        self.pn = pyg_neutron

    def place(self, inputs):
        return self.pn.FeatureSlicedData.from_data(Data(**inputs), device=self.case.device)

    def setup(self, inputs, widths):
        model = self.pn.parallelize(pyg_model(self.case, widths))
        for layer in model.layers:
            layer.propagator = self.pn.ChunkedPropagator(self.case.chunks, self.case.overlap)
        if self.case.model == "decoupled GCN":
            chain = [module for layer in model.layers for module in (layer, torch.nn.ReLU())]
            model = self.pn.DecoupledSequential(*chain[:-1], recompute=self.case.recompute)
        return model, inputs["edge_index"]

    def graph_bytes(self, inputs):
        """The size of the arrays that were prepared from the graph."""
        from pyg_neutron.graph import read_edges
        from pyg_neutron.graph.attention import AttentionGraph

        topology = read_edges(inputs["edge_index"], None, (len(inputs["x"]),) * 2).topology
        holders = [topology, *(operator for _, operator in topology.operators.values())]
        holders += [x for x in topology._derived.values() if isinstance(x, AttentionGraph)]
        arrays = torch.utils._pytree.tree_leaves([vars(holder) for holder in holders])
        return sum({x.data_ptr(): x.nbytes for x in arrays if torch.is_tensor(x)}.values())


class EdgeIndex(System):
    def setup(self, inputs, widths):
        return pyg_model(self.case, widths, cached=True), inputs["edge_index"]


class CSR(System):
    """Normalised once, as a 32-bit torch CSR tensor."""

    def setup(self, inputs, widths):
        nodes = len(inputs["x"])
        index, weight = inputs["edge_index"], None
        if self.case.model == "GCN":
            index, weight = gcn_norm(index, num_nodes=nodes)
        elif self.case.model == "SAGE":  # A weighted sum is the mean, and torch's faster product.
            weight = 1 / torch.bincount(index[1], minlength=nodes)[index[1]]
        adj_t = to_torch_csr_tensor(index.flip(0), weight, nodes)
        arrays = (adj_t.crow_indices().int(), adj_t.col_indices().int(), adj_t.values())
        adj_t = torch.sparse_csr_tensor(*arrays, adj_t.shape)
        options = {"normalize": False} if self.case.model == "GCN" else {"aggr": "sum"}
        return pyg_model(self.case, widths, **options), adj_t


class DGL(System):
    def __init__(self, case):
        super().__init__(case)
        os.environ["DGLBACKEND"] = "pytorch"
        import dgl
        import dgl.nn

        self.dgl = dgl

    def setup(self, inputs, widths):
        source, target = inputs["edge_index"].int()
        graph = self.dgl.graph((source, target), num_nodes=len(inputs["x"]))
        graph = graph if self.case.model == "SAGE" else graph.add_self_loop()

        def layer(a, b, last):
            if self.case.model == "GATv2":
                heads = 1 if last else HEADS
                return self.dgl.nn.GATv2Conv(a, b // heads, heads, allow_zero_in_degree=True)
            if self.case.model == "SAGE":
                return self.dgl.nn.SAGEConv(a, b, "mean")
            return self.dgl.nn.GraphConv(a, b, allow_zero_in_degree=True)

        return Stack(
            layer, widths, self.case.dropout, lambda layer, x, g: layer(g, x).flatten(1)
        ), graph


class Dense(System):
    def setup(self, inputs, widths):
        def layer(a, b, last):
            return torch.nn.Linear(a, b)

        return Stack(layer, widths, self.case.dropout, lambda layer, x, graph: layer(x)), None


SYSTEMS = {
    "pyg_neutron": Ours,
    "PyG, edge_index": EdgeIndex,
    "PyG, CSR": CSR,
    "DGL": DGL,
    "dense floor": Dense,
}
