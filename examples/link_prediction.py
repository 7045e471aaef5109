"""Predicts links on a graph without features. The ranks share the table and the scored edges."""

import torch
import torch.nn.functional as F
from gcn import log
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected

import pyg_neutron as pn

NODES, COMMUNITY = 2000, 50


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = pn.NodeEmbedding(NODES, 32), GCNConv(32, 32)

    def forward(self, edge_index, pairs):
        z = self.conv(self.embedding(), edge_index)
        return pn.edge_dot(z, z, pairs)


torch.manual_seed(0)
source = torch.randint(NODES, (12_000,))
edges = torch.stack([source, source - source % COMMUNITY + torch.randint_like(source, COMMUNITY)])
train_edges, test_edges = edges.split([10_000, 2000], dim=1)
data = pn.FeatureSlicedData.from_data(Data(edge_index=to_undirected(train_edges), num_nodes=NODES))
model = pn.parallelize(Model())
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(60):
    optimizer.zero_grad()
    pairs = torch.cat([train_edges, torch.randint(NODES, train_edges.shape)], dim=1)
    labels = (torch.arange(pairs.size(1)) < train_edges.size(1)).float()
    F.binary_cross_entropy_with_logits(model(data.edge_index, pairs), labels).backward()
    optimizer.step()

real = model(data.edge_index, test_edges)
random = model(data.edge_index, torch.randint(NODES, test_edges.shape))
log(f"Held-out edges that outscore a random pair: {(real > random).float().mean():.2%}")
