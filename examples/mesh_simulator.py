"""A simulator after MeshGraphNets (Pfaff et al., 2021), which learns how heat spreads on a mesh.

It indexes and scatters by hand, and keeps a state on its edges. With `divide_edges=True`, each rank
has only its share of those.
"""

import torch
import torch.nn.functional as F
from gcn import log
from torch_geometric.data import Data
from torch_geometric.utils import grid, remove_self_loops, scatter

import pyg_neutron as pn

SIDE, WIDTH = 24, 16


def mlp(inputs, outputs=WIDTH):
    return torch.nn.Sequential(
        torch.nn.Linear(inputs, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, outputs)
    )


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.on_edges, self.on_nodes = mlp(3 * WIDTH), mlp(2 * WIDTH)

    def forward(self, x, edge_index, state):
        source, target = edge_index
        state = state + self.on_edges(torch.cat([x[source], x[target], state], dim=1))
        arriving = scatter(state, target, dim_size=len(x), reduce="mean")
        return x + self.on_nodes(torch.cat([x, arriving], dim=1)), state


class Simulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.node_encoder, self.edge_encoder, self.decoder = mlp(1), mlp(3), mlp(WIDTH, 1)
        self.blocks = torch.nn.ModuleList(Block() for _ in range(2))

    def forward(self, x, edge_index, edge_attr):
        x, state = self.node_encoder(x), self.edge_encoder(edge_attr)
        for block in self.blocks:
            x, state = block(x, edge_index, state)
        return self.decoder(x)


def heated_mesh():
    """Each node has a temperature, and its label is the rate at which that changes."""
    edge_index, pos = grid(SIDE, SIDE)
    source, target = edge_index = remove_self_loops(edge_index)[0]
    pos, heat = pos + 0.3 * torch.rand_like(pos), torch.randn(SIDE * SIDE, 1)
    offset = pos[source] - pos[target]
    length = offset.norm(dim=1, keepdim=True)
    change = scatter((heat[source] - heat[target]) / length, target, reduce="mean")
    return Data(x=heat, y=change, edge_index=edge_index, edge_attr=torch.cat([offset, length], 1))


torch.manual_seed(0)
train, test = (pn.FeatureSlicedData.from_data(heated_mesh(), divide_edges=True) for _ in range(2))
model = pn.parallelize(Simulator())
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for _ in range(60):
    optimizer.zero_grad()
    F.mse_loss(model(train.x, train.edge_index, train.edge_attr), train.y).backward()
    optimizer.step()

error = F.mse_loss(model(test.x, test.edge_index, test.edge_attr), test.y)
log(f"Variance explained on a new mesh: {1 - error / test.y.var():.2%}")
