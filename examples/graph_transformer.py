"""A graph transformer with edge features, from PyG's own layers. `report` shows how it ran."""

import torch
import torch.nn.functional as F
from gcn import generated, log
from torch_geometric.nn import TransformerConv

import pyg_neutron as pn

WIDTH, HEADS = 32, 4


class Block(torch.nn.Module):
    def __init__(self, edge_dim):
        super().__init__()
        self.attention = TransformerConv(
            WIDTH, WIDTH // HEADS, HEADS, dropout=0.1, edge_dim=edge_dim
        )
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, 2 * WIDTH), torch.nn.GELU(), torch.nn.Linear(2 * WIDTH, WIDTH)
        )
        self.norms = torch.nn.ModuleList(torch.nn.LayerNorm(WIDTH) for _ in range(2))

    def forward(self, x, edge_index, edge_attr):
        x = F.dropout(x, 0.5, self.training) + self.attention(
            self.norms[0](x), edge_index, edge_attr
        )
        return x + self.mlp(self.norms[1](x))


class GraphTransformer(torch.nn.Module):
    def __init__(self, features, edge_dim, classes):
        super().__init__()
        self.encoder, self.decoder = (
            torch.nn.Linear(features, WIDTH),
            torch.nn.Linear(WIDTH, classes),
        )
        self.blocks = torch.nn.ModuleList(Block(edge_dim) for _ in range(2))

    def forward(self, x, edge_index, edge_attr):
        x = self.encoder(F.dropout(x, 0.5, self.training))
        for block in self.blocks:
            x = block(x, edge_index, edge_attr)
        return self.decoder(x)


whole = generated()
source, target = whole.x[whole.edge_index]
whole.edge_attr = torch.stack(
    [F.cosine_similarity(source, target), (source - target).norm(dim=1)], 1
)

data = pn.FeatureSlicedData.from_data(whole)
model = pn.parallelize(GraphTransformer(data.num_features, 2, 5))
optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

for _ in range(30):
    optimizer.zero_grad()
    out = model(data.x, data.edge_index, data.edge_attr)
    F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
    optimizer.step()

with pn.report(), torch.no_grad():
    out = model.eval()(data.x, data.edge_index, data.edge_attr)
log(f"Test accuracy: {(out.argmax(1) == data.y)[data.test_mask].float().mean():.2%}")
