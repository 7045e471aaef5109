"""Data parallelism with METIS partitions and halo exchange, for GCN on an undirected graph.

It is exact, and it has pyg_neutron's kernels and shortcuts, so that only the strategy differs: each
rank holds whole rows of its own nodes, and fetches those of their neighbours on other ranks.
"""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from pyg_neutron import kernels
from pyg_neutron.kernels import dense, memory
from pyg_neutron.kernels.counter import draw_key
from pyg_neutron.kernels.digest import digest
from pyg_neutron.kernels.matrix import Matrix
from pyg_neutron.nn.constant import WIDER
from pyg_neutron.tensor.rules.random import dropout_from


def needs(edge_index, owner, parts):
    """`[parts, N]`: whether a rank needs a node that another rank owns."""
    needed = torch.zeros(parts, len(owner), dtype=torch.bool)
    needed[owner[edge_index[1]], edge_index[0]] = True
    needed[owner, torch.arange(len(owner))] = False
    return needed


class Part:
    """This rank's rows of the normalised adjacency. Its columns are own nodes, then the halo."""

    def __init__(self, edge_index, owner):
        rank, size = dist.get_rank(), dist.get_world_size()
        needed, mine = needs(edge_index, owner, size), owner == rank
        halo = [(needed[rank] & (owner == other)).nonzero().view(-1) for other in range(size)]
        leaving = [row[mine].nonzero().view(-1) for row in needed]
        self.receive, self.send = [len(x) for x in halo], [len(x) for x in leaving]
        self.leaving, self.count = torch.cat(leaving), int(mine.sum())

        nodes = torch.cat([mine.nonzero().view(-1), *halo])
        local = torch.empty(len(owner), dtype=torch.int32)
        local[nodes] = torch.arange(len(nodes), dtype=torch.int32)
        kept = mine[edge_index[1]]
        source, target = (local[ids[kept]] for ids in edge_index)
        self.scale = (torch.bincount(edge_index[1], minlength=len(owner))[mine] + 1.0).rsqrt()
        rowptr, col, _ = kernels.compress(target, source, self.count)
        matrix = Matrix(rowptr, col, row_scale=self.scale, diagonal=torch.ones_like(self.scale))
        self.products = [kernels.product(matrix) for _ in ("forward", "backward")]

    def _multiply(self, product, x):
        width = x.size(1)
        stride = -(-width // 8) * 8 if -width % 8 * 16 <= width else width  # As in our exchanges.
        rows = memory.empty((self.count + sum(self.receive), stride), x)
        kernels.copy_rows(x, rows[: self.count, :width], self.scale)
        leaving = dense.take_rows(rows, self.leaving)
        dist.all_to_all_single(rows[self.count :], leaving, self.receive, self.send)
        del leaving
        product(rows[:, :width], out := memory.empty(x.shape, x), False)
        return out

    def __call__(self, x):
        """The matrix is symmetric, so backward is the same exchange."""
        return dense.linear_map(x, *(partial(self._multiply, run) for run in self.products))


class PartitionedGCN(torch.nn.Module):
    def __init__(self, layers, dropout):
        super().__init__()
        self.layers, self.dropout, self.kept = layers, dropout, (None, None)

    def forward(self, x, part):
        for at, layer in enumerate(self.layers):
            weight, x = layer.lin.weight, dense.relu(x) if at else x
            if self.dropout:
                x = dropout_from(x, self.dropout, draw_key(), dist.get_rank() << 40)
            if not (at or self.dropout) and x.size(1) <= WIDER * len(weight):
                if (state := digest(x)) != self.kept[0]:
                    self.kept = (state, part(x))
                x = dense.linear(self.kept[1], weight, layer.bias)
            elif x.size(1) < (1 if at else 2) * len(weight):
                x = dense.linear(part(x), weight, layer.bias)
            else:
                x = part(dense.linear(x, weight)).add_(layer.bias)
        return x

    def step(self, x, part, y, mask):
        """Forward and backward. One all-reduce sums the loss, its divisor and the gradients."""
        out = dense.take_rows(self(x, part), mask.nonzero().view(-1))
        loss, count = F.cross_entropy(out, y[mask], reduction="sum"), len(out)
        del out
        loss.backward()
        sums = [loss.detach(), *(p.grad for p in self.parameters())]
        flat = torch.cat([*(x.reshape(-1) for x in sums), torch.tensor([count])])
        dist.all_reduce(flat)
        for x, mean in zip(
            sums, (flat[:-1] / flat[-1]).split([x.numel() for x in sums]), strict=True
        ):
            x.copy_(mean.view_as(x))
        return sums[0]
