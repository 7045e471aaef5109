"""Predicts links on a graph without features. Each rank scores its own share of the edges."""

import os

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected

import pyg_neutron as pn

from gcn import log

NODES, COMMUNITY = 2000, 50
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.conv = pn.NodeEmbedding(NODES, 32), GCNConv(32, 32)
        self.decoder = torch.nn.Linear(32, 1)

    def forward(self, edge_index, pairs):
        z = self.conv(self.embedding(), edge_index)
        source, target = z[pairs]  # Moves only the rows that this rank names.
        return self.decoder(source * target).view(-1)


torch.manual_seed(0)
source = torch.randint(NODES, (12_000,))
edges = torch.stack([source, source - source % COMMUNITY + torch.randint_like(source, COMMUNITY)])
train_edges, test_edges = edges.split([10_000, 2000], dim=1)
data = pn.FeatureSlicedData.from_data(Data(edge_index=to_undirected(train_edges), num_nodes=NODES))
model = pn.parallelize(Model())
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

# A generator of its own leaves torch's, which dropout draws from, in step on all ranks.
own, generator = train_edges[:, rank::ranks], torch.Generator().manual_seed(rank)
for _ in range(60):
    optimizer.zero_grad()
    pairs = torch.cat([own, torch.randint(NODES, own.shape, generator=generator)], dim=1)
    labels = (torch.arange(pairs.size(1)) < own.size(1)).float()
    # The gradients are those of the mean of the ranks' losses.
    F.binary_cross_entropy_with_logits(model(data.edge_index, pairs), labels).backward()
    optimizer.step()

real = model(data.edge_index, test_edges)
random = model(data.edge_index, torch.randint(NODES, test_edges.shape))
log(f"Held-out edges that outscore a random pair: {(real > random).float().mean():.2%}")
