"""Each system at its best settings. `setup` returns the model and its graph argument."""

import os

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from workloads import Stack


def pyg_model(case, widths, **gcn_options):
    def layer(a, b, last):
        return GCNConv(a, b, **gcn_options)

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
        return model, inputs["edge_index"]

    def graph_bytes(self, inputs):
        """The size of the arrays that were prepared from the graph."""
        from pyg_neutron.graph import read_edges

        topology = read_edges(inputs["edge_index"], None, (len(inputs["x"]),) * 2).topology
        holders = [topology, *(operator for _, operator in topology.operators.values())]
        arrays = torch.utils._pytree.tree_leaves([vars(holder) for holder in holders])
        return sum({x.data_ptr(): x.nbytes for x in arrays if torch.is_tensor(x)}.values())


class EdgeIndex(System):
    def setup(self, inputs, widths):
        return pyg_model(self.case, widths, cached=True), inputs["edge_index"]


class CSR(System):
    """Normalised once, as a 32-bit torch CSR tensor."""

    def setup(self, inputs, widths):
        nodes = len(inputs["x"])
        index, weight = gcn_norm(inputs["edge_index"], num_nodes=nodes)
        adj_t = to_torch_csr_tensor(index.flip(0), weight, nodes)
        arrays = (adj_t.crow_indices().int(), adj_t.col_indices().int(), adj_t.values())
        adj_t = torch.sparse_csr_tensor(*arrays, adj_t.shape)
        return pyg_model(self.case, widths, normalize=False), adj_t


class DGL(System):
    def __init__(self, case):
        super().__init__(case)
        os.environ["DGLBACKEND"] = "pytorch"
        import dgl
        import dgl.nn

        self.dgl = dgl

    def setup(self, inputs, widths):
        source, target = inputs["edge_index"].int()
        graph = self.dgl.graph((source, target), num_nodes=len(inputs["x"])).add_self_loop()

        def layer(a, b, last):
            return self.dgl.nn.GraphConv(a, b, allow_zero_in_degree=True)

        return Stack(layer, widths, self.case.dropout, lambda layer, x, g: layer(g, x)), graph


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
