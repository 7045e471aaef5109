"""Each rank's work and bytes in one P task, counted from the layouts: by columns, and by parts."""

from types import SimpleNamespace

import torch

from pyg_neutron.distributed import Layout
from pyg_neutron.engine.transport import padded

from workloads import SHAPES, partition, store

COUNTED, RANKS = ("reddit-like", "products-like", "communities", "mesh"), (2, 4, 8, 16)


def sliced(nodes, edges, width, size):
    """Each rank's multiplications, and the bytes that it sends."""
    group = SimpleNamespace(size=size)
    rows, columns = Layout.even(group, nodes).counts, Layout.even(group, width).counts
    sent = [
        sum(
            rows[rank] * padded(columns[to], 4) + rows[to] * columns[rank]
            for to in range(size)
            if to != rank
        )
        for rank in range(size)
    ]
    return {"work": [edges * count for count in columns], "sent": [4 * count for count in sent]}


def partitioned(edge_index, owner, size):
    """The same for one column."""
    needs = torch.zeros(size, len(owner), dtype=torch.bool)
    needs[owner[edge_index[1]], edge_index[0]] = True
    needs[owner, torch.arange(len(owner))] = False
    copies = needs.sum(0)
    return {
        "work": torch.bincount(owner[edge_index[1]], minlength=size).tolist(),
        "sent": (4 * copies.new_zeros(size).index_add_(0, owner, copies)).tolist(),
    }


def measure(folder, shapes=COUNTED):
    for shape in shapes:
        path = store(shape, folder)
        inputs, (_, hidden, classes) = torch.load(path, mmap=True), SHAPES[shape].widths
        sizes = (len(inputs["x"]), inputs["edge_index"].size(1))
        for size in RANKS:
            owner, seconds = partition(path, size)
            metis = partitioned(inputs["edge_index"], owner, size)
            yield {
                "shape": shape,
                "ranks": size,
                "partitioning": seconds,
                "hidden": sliced(*sizes, hidden, size),
                "classes": sliced(*sizes, classes, size),
                "metis": {key: [hidden * n for n in counts] for key, counts in metis.items()},
            }
