"""Work and bytes, which are counted and not timed."""

from itertools import pairwise, product
from statistics import mean
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GATv2Conv, GCNConv

import pyg_neutron as pn
from pyg_neutron.distributed import Layout
from pyg_neutron.engine.transport import padded

from harness import MIB, Job, Suite, table
from workloads import SHAPES, generate, partition, store

COUNTED, RANKS = ("reddit-like", "products-like", "communities", "mesh"), (4, 16)
LAYERS = {"GCN": GCNConv, "GATv2": lambda a, b: GATv2Conv(a, b // 4, heads=4)}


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


def balance(folder):
    """One P task at the hidden width, by columns and by METIS's parts."""
    rows = []
    for shape, size in product(COUNTED, RANKS):
        path, width = store(shape, folder), SHAPES[shape].widths[1]
        inputs = torch.load(path, mmap=True)
        ours = sliced(len(inputs["x"]), inputs["edge_index"].size(1), width, size)
        metis = partitioned(inputs["edge_index"], partition(path, size), size)
        work = [f"{max(x['work']) / mean(x['work']):.2f}" for x in (ours, metis)]
        sent = [f"{n / MIB:.1f}" for n in (max(ours["sent"]), width * max(metis["sent"]))]
        rows.append([shape, size, *work, *sent])
    head = "Shape | Ranks | Work, `tensor` | Work, METIS | Sent, `tensor`, MiB | Sent, METIS, MiB"
    return {"table": table(head, rows)}


def sent_in(step):
    """The bytes that leave this rank in each of the step's calls of `torch.distributed`."""
    sent, exchange, broadcast = [], dist.all_to_all_single, dist.broadcast

    def counted_exchange(out, x, receive, send, group, **options):
        sent.append(sum(send) - send[dist.get_rank(group)])
        return exchange(out, x, receive, send, group, **options)

    def counted_broadcast(x, group, group_src, **options):
        others = dist.get_world_size(group) - 1
        sent.append(x.nbytes * others * (group_src == dist.get_rank(group)))
        return broadcast(x, group=group, group_src=group_src, **options)

    with mock.patch.multiple(dist, all_to_all_single=counted_exchange, broadcast=counted_broadcast):
        step()
    return sent


def exchanges():
    """The large exchanges of a training step, and what one of two ranks sends."""
    data = pn.FeatureSlicedData.from_data(Data(**generate(SHAPES["arxiv-like"])))
    (features, hidden, classes), rows = SHAPES["arxiv-like"].widths, []
    for (name, layer), reorder in product(LAYERS.items(), (False, True)):
        rows.append([name, "decoupled" if reorder else "layered"])
        for depth in (2, 4, 8):
            modules = []
            for pair in pairwise([features, *[hidden] * (depth - 1), classes]):
                modules += [layer(*pair), torch.nn.ReLU()]
                # One call for each exchange, and a first layer like the others.
                modules[-2].propagator = pn.ChunkedPropagator(1, reuse=False)
            model = pn.parallelize(pn.DecoupledSequential(*modules[:-1], reorder=reorder))

            def step(model=model):
                out = model(data.x, data.edge_index)
                F.cross_entropy(out[data.mask], data.y[data.mask]).backward()

            sent = sent_in(step)
            rows[-1].append(f"{sum(size > 2**16 for size in sent)}, {sum(sent) / MIB:.0f} MiB")
    return {"table": table("Model | Order | 2 layers | 4 layers | 8 layers", rows)}


SUITES = {
    "balance": Suite("", lambda options: [Job(("balance",), balance, (options.folder,))]),
    "exchanges": Suite("", lambda options: [Job(("exchanges",), exchanges, ranks=2)]),
}
