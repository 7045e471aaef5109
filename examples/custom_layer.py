"""A layer of your own: row-wise torch operations, and `propagate` for the graph."""

import torch
import torch.nn.functional as F
from gcn import generated, log

import pyg_neutron as pn


class MeanMaxConv(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.lin = torch.nn.Linear(3 * in_channels, out_channels)

    def forward(self, x, edge_index):
        mean, peak = (pn.propagate(x, edge_index, reduce=how) for how in ("mean", "max"))
        return self.lin(torch.cat([x, mean, peak], dim=1))


data = pn.FeatureSlicedData.from_data(generated())
model = pn.parallelize(MeanMaxConv(data.num_features, 5))
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

for _ in range(60):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

log(f"Test accuracy: {(out.argmax(1) == data.y)[data.test_mask].float().mean():.2%}")
