"""Each system at its best settings. `setup` returns the model and its graph argument."""

import os

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import (
    GAE,
    EdgeConv,
    GATv2Conv,
    GCNConv,
    GENConv,
    ResGatedGraphConv,
    SAGEConv,
    TransformerConv,
)
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import to_torch_csr_tensor

from cases import COMPILED, CSR, EDGE_INDEX, METIS, OURS
from workloads import SHAPES, Kernelised, MeshGraphNet, Stack, mlp, partition

HEADS = 4  # They share the hidden width. The last layer has one.
SCORED = 400_000  # The pairs that GAE scores in a step. Half of them are edges.
RATES = {"dense": 1e11, "memory": 1e10, "exchange": 1e9}  # A named strategy needs no probe.
NORMS = {None: None, "batch": torch.nn.BatchNorm1d, "layer": torch.nn.LayerNorm}


def stack(case, layer, widths, call):
    return Stack(layer, widths, case.dropout, call, NORMS[case.norm], case.residual)


def pyg_model(case, widths, **options):
    if case.model == "MeshGraphNet":
        return MeshGraphNet(widths)

    def layer(a, b, last):
        if kind := {"GATv2": GATv2Conv, "Transformer": TransformerConv}.get(case.model):
            return kind(a, b) if last else kind(a, b // HEADS, HEADS)
        if kind := {"ResGated": ResGatedGraphConv, "GEN": GENConv, "own": Kernelised}.get(
            case.model
        ):
            return kind(a, b)
        if case.model == "EdgeConv":
            return EdgeConv(mlp(2 * a, widths[1], b), case.aggr)
        if case.model == "SAGE":
            return SAGEConv(a, b, **{"aggr": case.aggr, **options})
        return GCNConv(a, b, **options)

    is_encoder = case.model == "GAE"
    widths = [*widths[:-1], widths[1]] if is_encoder else widths
    model = stack(case, layer, widths, lambda layer, x, graph: layer(x, graph))
    return GAE(model) if is_encoder else model


class System:
    def __init__(self, case):
        """Imports go here, so that they count for neither time nor memory."""
        self.case, self.chosen = case, None

    def place(self, path):
        return self.take(torch.load(path))

    def take(self, inputs):
        return {key: x.to(self.case.device) for key, x in inputs.items()}

    def step(self, model, graph, inputs):
        """Forward and backward. Returns the loss."""
        mask = inputs["mask"]
        with torch.autocast(self.case.device, torch.bfloat16, self.case.autocast):
            out = model(inputs["x"], graph)
            if self.case.model == "GAE":
                negatives = torch.randint(len(out), (2, SCORED // 2), device=out.device)
                positives = inputs["edge_index"][
                    :, :: inputs["edge_index"].size(1) // (SCORED // 2)
                ]
                loss = model.recon_loss(out, positives[:, : SCORED // 2], negatives)
            else:
                loss = F.cross_entropy(out[mask], inputs["y"][mask])
            del out
        loss.backward()
        return loss


class Ours(System):
    def __init__(self, case):
        super().__init__(case)
        import pyg_neutron

        self.pn = pyg_neutron

    def place(self, path):
        """Edges are divided here, so that counts for neither time nor memory."""
        case, data = self.case, Data(**torch.load(path))
        if case.strategy in ("auto", "task", "hybrid"):
            options = {"pipeline": case.pipeline, "transform_ranks": case.ranks - 1}
            options = (
                {} if case.strategy == "auto" else options | {"hardware": RATES, "num_chunks": 4}
            )
            model = self.model(case.widths(SHAPES))
            plan = self.pn.make_plan(model, data, strategy=case.strategy, **options)
            self.chosen = plan.strategy
            return plan.place(data).to(case.device)
        if case.strategy == "tensor":
            return self.take(data.to_dict())
        owners = partition(path, case.ranks) if case.strategy == METIS else None
        options = {"divide_edges": True, "partition": owners, "device": case.device}
        return self.pn.FeatureSlicedData.from_data(data, **options)

    def take(self, inputs):
        return self.pn.FeatureSlicedData.from_data(Data(**inputs), device=self.case.device)

    def model(self, widths):
        """Only a chain can be decoupled, or have a pipeline."""
        case, model = self.case, pyg_model(self.case, widths)
        is_decoupled = case.model == "decoupled GCN"
        if not is_decoupled and case.strategy not in ("task", "hybrid"):
            return model
        chain = [module for layer in model.layers for module in (layer, torch.nn.ReLU())]
        return self.pn.DecoupledSequential(
            *chain[:-1], reorder=is_decoupled, recompute=case.recompute
        )

    def setup(self, inputs, widths):
        model = self.pn.parallelize(self.model(widths))
        options = {"reuse": self.case.reuse, "backend": self.case.backend}
        for layer in (module for module in model.modules() if hasattr(module, "propagator")):
            layer.propagator = self.pn.ChunkedPropagator(**options)
        return model, inputs["edge_index"]


class EdgeIndex(System):
    def setup(self, inputs, widths):
        options = {"cached": True} if self.case.model in ("GCN", "GAE") else {}
        return pyg_model(self.case, widths, **options), inputs["edge_index"]


class Compiled(EdgeIndex):
    def setup(self, inputs, widths):
        model, graph = super().setup(inputs, widths)
        return torch.compile(model, dynamic=False), graph


class Normalised(System):
    """Normalised once, as a 32-bit torch CSR tensor."""

    def setup(self, inputs, widths):
        nodes = len(inputs["x"])
        index, weight = inputs["edge_index"], None
        if is_gcn := self.case.model in ("GCN", "GAE"):
            index, weight = gcn_norm(index, num_nodes=nodes)
        elif self.case.model == "SAGE":  # A weighted sum is the mean, and torch's faster product.
            weight = 1 / torch.bincount(index[1], minlength=nodes)[index[1]]
        adj_t = to_torch_csr_tensor(index.flip(0), weight, nodes)
        arrays = (adj_t.crow_indices().int(), adj_t.col_indices().int(), adj_t.values())
        adj_t = torch.sparse_csr_tensor(*arrays, adj_t.shape)
        options = {"normalize": False} if is_gcn else {"aggr": "sum"}
        return pyg_model(self.case, widths, **options), adj_t


def import_dgl():
    os.environ["DGLBACKEND"] = "pytorch"
    import dgl
    import dgl.nn

    return dgl


class DGL(System):
    def __init__(self, case):
        super().__init__(case)
        self.dgl = import_dgl()

    def setup(self, inputs, widths):
        source, target = inputs["edge_index"].int()
        graph = self.dgl.graph((source, target), num_nodes=len(inputs["x"]))
        graph = graph if self.case.model == "SAGE" else graph.add_self_loop()

        def layer(a, b, last):
            if self.case.model == "GATv2":
                heads = 1 if last else HEADS
                return self.dgl.nn.GATv2Conv(a, b // heads, heads, allow_zero_in_degree=True)
            if self.case.model == "Transformer":  # It has one linear map where PyG's has four.
                heads = 1 if last else HEADS
                return self.dgl.nn.DotGatConv(a, b // heads, heads, allow_zero_in_degree=True)
            if self.case.model == "SAGE":
                return self.dgl.nn.SAGEConv(a, b, "mean")
            return self.dgl.nn.GraphConv(a, b, allow_zero_in_degree=True)

        return stack(self.case, layer, widths, lambda layer, x, g: layer(g, x).flatten(1)), graph


SYSTEMS = {
    OURS: Ours,
    EDGE_INDEX: EdgeIndex,
    COMPILED: Compiled,
    CSR: Normalised,
    "DGL": DGL,
}
