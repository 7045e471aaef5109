"""Trains a 2-layer GATv2 with attention dropout. Any number of heads fits any number of ranks."""

import torch
import torch.nn.functional as F
from gcn import generated, log
from torch_geometric.nn.models import GAT

import pyg_neutron as pn

data = pn.FeatureSlicedData.from_data(generated())
model = pn.parallelize(GAT(data.num_features, 32, 2, 5, v2=True, heads=4, dropout=0.3))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)

for _ in range(60):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

correct = model.eval()(data.x, data.edge_index).argmax(1) == data.y
log(f"Test accuracy: {correct[data.test_mask].float().mean():.2%}")
