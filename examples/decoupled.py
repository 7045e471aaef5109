"""Trains 6 decoupled GCN layers, with the exchanges of one layer and few stored activations."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from gcn import generated, log
from torch_geometric.nn import BatchNorm, GCNConv

import pyg_neutron as pn

data = pn.FeatureSlicedData.from_data(generated())
modules = [torch.nn.Dropout(0.3)]
for before, after in pairwise([data.num_features, *[64] * 5]):
    modules += [GCNConv(before, after), BatchNorm(after), torch.nn.ReLU(), torch.nn.Dropout(0.1)]
model = pn.DecoupledSequential(*modules, GCNConv(64, 5), teleport=0.1, recompute=True)
model = pn.parallelize(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(50):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

correct = model.eval()(data.x, data.edge_index).argmax(1) == data.y
log(f"Test accuracy: {correct[data.test_mask].float().mean():.2%}")
