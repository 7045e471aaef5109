"""Trains an R-GCN with bases. An edge's type says how the classes of its two ends differ."""

import torch
import torch.nn.functional as F
from gcn import generated, log
from torch_geometric.nn import RGCNConv

import pyg_neutron as pn


class RGCN(torch.nn.Module):
    def __init__(self, in_channels, classes, relations):
        super().__init__()
        self.conv1 = RGCNConv(in_channels, 16, relations, num_bases=3)
        self.conv2 = RGCNConv(16, classes, relations, num_bases=3)

    def forward(self, x, edge_index, edge_type):
        x = F.dropout(self.conv1(x, edge_index, edge_type).relu(), 0.5, self.training)
        return self.conv2(x, edge_index, edge_type)


data = generated()
data.edge_type = (data.y[data.edge_index[0]] - data.y[data.edge_index[1]]) % 5
data = pn.FeatureSlicedData.from_data(data)
model = pn.parallelize(RGCN(data.num_features, classes=5, relations=5))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3)

for _ in range(60):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index, data.edge_type)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

correct = model.eval()(data.x, data.edge_index, data.edge_type).argmax(1) == data.y
log(f"Test accuracy: {correct[data.test_mask].float().mean():.2%}")
