"""Task and hybrid placements: the pipeline's speed, memory on each rank, approximate accuracy."""

import argparse
import gc
import statistics
import sys
import tempfile
from dataclasses import replace
from itertools import pairwise, product

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import GATv2Conv, GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import pyg_neutron as pn
from pyg_neutron.data.placing import place
from pyg_neutron.distributed.placement import Placement
from pyg_neutron.engine.schedule import Schedule
from pyg_neutron.tensor import layout_of

import accuracy
from trial import Meter
from workloads import SHAPES, store


def chain(kind, widths, **options):
    """GATv2 has 4 heads that share each hidden width, then 1."""
    torch.manual_seed(0)
    modules = []
    for at, (before, after) in enumerate(pairwise(widths)):
        heads = 1 if at == len(widths) - 2 else 4
        if kind == "GCN":
            modules += [GCNConv(before, after), torch.nn.ReLU()]
        else:
            modules += [GATv2Conv(before, after // heads, heads), torch.nn.ReLU()]
    return pn.parallelize(pn.DecoupledSequential(*modules[:-1], **options))


def trainer(model, data):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    def epoch():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(data.x, data.edge_index)[data.mask], data.y[data.mask])
        loss.backward()
        optimizer.step()
        return loss.item()

    return epoch


def time_pipeline(args, path):
    """The variants take turns, so that a slow spell of the machine falls on all of them."""
    torch.set_num_threads(1)
    data = Data(**torch.load(path))
    widths = [data.num_features, *args.hidden, SHAPES[args.shape].widths[-1]]
    variants = {f"`task`, pipeline, {n} chunks": Placement(2, 1, num_chunks=n) for n in args.chunks}
    variants["`task`, no pipeline, 4 chunks"] = Placement(2, 1, pipeline=False)
    variants["`task`, no pipeline, 1 chunk"] = Placement(2, 1, num_chunks=1, pipeline=False)
    variants["`tensor`"] = None
    epochs = {
        name: trainer(chain(args.model, widths, reorder=args.decoupled), place(data, placement))
        for name, placement in variants.items()
    }
    times, losses, meter = {name: [] for name in epochs}, {}, Meter("cpu")
    for _ in range(1 + args.epochs):
        for name, epoch in epochs.items():
            start, losses[name] = meter.now(), epoch()
            times[name].append(meter.now() - start)
    with pn.timeline(args.picture or f"{path}.png") as spans:
        next(iter(epochs.values()))()
    lines = ["| Placement | Epoch, s | Range | Loss |", "| --- " * 4 + "|"]
    for name, (_, *taken) in times.items():
        spread = f"{min(taken):.2f} to {max(taken):.2f}"
        lines.append(f"| {name} | {statistics.median(taken):.2f} | {spread} | {losses[name]:.5f} |")
    for kind in "TP":
        lines.append(f"{kind} tasks: {sum(s.end - s.start for s in spans if s.kind == kind):.2f} s")
    return "\n".join(lines)


def pipeline(args):
    with tempfile.TemporaryDirectory() as folder:
        print(pn.launch(time_pipeline, args, store(args.shape, args.inputs or folder), nprocs=2))


def added_memory(shape, path, kind, placement, options):
    """Each rank's peak above its placed rows and, where it has them, its unprepared edges."""
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first one imports much of torch.
    data = Data(**torch.load(path))
    edge_index = data.pop("edge_index")
    data = place(data, placement)
    gc.collect()
    meter = Meter("cpu")
    data.edge_index = edge_index
    features, hidden, classes = SHAPES[shape].widths
    model = chain(kind, [features, *[hidden] * 3, classes], **options)
    model[0].propagator = pn.ChunkedPropagator(reuse=False)  # The setting that takes least.
    trainer(model, place(data, placement))()
    added = [None] * dist.get_world_size()
    dist.all_gather_object(added, (meter.peak() - meter.before) / 2**20)
    return added


PLACEMENTS = {
    "tensor": None,
    "task-2-2": Placement(4, 2, strategy="task"),
    "hybrid-2-2": Placement(4, 2),
    "hybrid-3-1": Placement(4, 3),
}
ORDERS = {"layered": {"reorder": False}, "decoupled": {"recompute": True}}


def memory(args):
    """A share is of the total in the model's first line."""
    print("| Model | Order | Strategy | Rank 0 | Rank 1 | Rank 2 | Rank 3 | Total | Share |")
    print("| --- " * 9 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path, first = store(args.shape, args.inputs or folder), {}
        for kind, order, name in product(args.models, args.orders, args.strategies):
            case = args.shape, path, kind, PLACEMENTS[name], ORDERS[order]
            added = pn.launch(added_memory, *case, nprocs=4)
            cells = [kind, order, name, *(f"{x:,.0f}" for x in [*added, sum(added)])]
            share = sum(added) / first.setdefault(kind, sum(added))
            print(f"| {' | '.join(cells)} | {share:.0%} |", flush=True)


def thinned(data, placement):
    """The weights of a step in which `placement` would drop edges, from the same random draws."""
    if not placement.approximate_subgraphs:
        return data.edge_weight
    schedule = Schedule.of(replace(layout_of(data.x), placement=placement), training=True)
    source, target = schedule.chunk_of_nodes()[data.edge_index]
    return data.edge_weight * (source <= target)


def train(name, whole, subgraphs, seed):
    """`accuracy.train`'s layered GCN, whose test score is taken at the best validation score."""
    torch.manual_seed(seed)
    masks, alone = accuracy.split(name, whole, seed), not dist.is_initialized()
    placement = Placement(2, 1, num_chunks=1, approximate_subgraphs=subgraphs)
    data = place(whole, None if alone else placement)
    widths = whole.num_features, 64, int(whole.y.max()) + 1
    layers = [GCNConv(*pair, normalize=False) for pair in pairwise(widths)]
    between = torch.nn.ReLU(), torch.nn.Dropout(0.5)
    model = pn.parallelize(pn.DecoupledSequential(layers[0], *between, layers[1], reorder=False))
    layers[0].propagator = pn.ChunkedPropagator(reuse=False)
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4), []
    for epoch in range(1, accuracy.EPOCHS + 1):
        optimizer.zero_grad()
        weight = thinned(data, placement) if alone else data.edge_weight
        out = model.train()(data.x, data.edge_index, weight)
        F.cross_entropy(out[masks[0]], data.y[masks[0]]).backward()
        optimizer.step()
        if epoch % 5 == 0:
            with torch.no_grad():
                out = model.eval()(data.x, data.edge_index, data.edge_weight).full()
            history.append([accuracy.score(out[mask], whole.y[mask]) for mask in masks[1:]])
    return 100 * max(history, key=lambda scores: scores[0])[1]


def score_subgraphs(args, name, data):
    torch.set_num_threads(1)
    runs = []
    for seed in range(args.seeds):
        runs.append([train(name, data, count or None, seed) for count in args.subgraphs])
        if not dist.is_initialized() or dist.get_rank() == 0:
            print(name, f"seed {seed}:", *(f"{x:.2f}" for x in runs[-1]), file=sys.stderr)
    columns = zip(*runs, strict=True)
    cells = [f"{statistics.mean(x):.1f} ± {statistics.pstdev(x):.1f}" for x in columns]
    return f"| {name} | {' | '.join(cells)} |"


def approximate(args):
    titles = [f"{count} subgraphs" if count else "Exact" for count in args.subgraphs]
    print(f"| Graph | {' | '.join(titles)} |")
    print("| --- " * (1 + len(titles)) + "|")
    for name in args.datasets:
        data = accuracy.LOADERS[name](args.root, name)[0]
        if name == "Cora":
            data.x = F.normalize(data.x, p=1)
        data.edge_index, data.edge_weight = gcn_norm(data.edge_index, None, data.num_nodes)
        case = args, name, data
        print(score_subgraphs(*case) if args.alone else pn.launch(score_subgraphs, *case))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    timed, sized, scored = (commands.add_parser(n) for n in ("pipeline", "memory", "accuracy"))
    for command, run in ((timed, pipeline), (sized, memory), (scored, approximate)):
        command.set_defaults(run=run)
    for command, shape in ((timed, "reddit-like"), (sized, "products-like")):
        command.add_argument("--shape", choices=SHAPES, default=shape)
        command.add_argument("--inputs", help="a folder that keeps the generated graph")
    timed.add_argument("--model", choices=["GCN", "GATv2"], default="GCN")
    timed.add_argument("--hidden", type=int, nargs="+", default=[128])
    timed.add_argument("--decoupled", action="store_true")
    timed.add_argument("--chunks", type=int, nargs="+", default=[4])
    timed.add_argument("--epochs", type=int, default=3)
    timed.add_argument("--picture", help="where to draw the pipeline's timeline")
    for name, choices in (
        ("--models", ["GCN", "GATv2"]),
        ("--orders", list(ORDERS)),
        ("--strategies", list(PLACEMENTS)),
    ):
        sized.add_argument(name, nargs="+", choices=choices, default=choices)
    scored.add_argument("root", help="the folder of PyG's datasets")
    scored.add_argument(
        "--datasets", nargs="+", choices=["Cora", "Photo"], default=["Cora", "Photo"]
    )
    scored.add_argument("--subgraphs", type=int, nargs="+", default=[0, 2, 4, 6], help="0 is exact")
    scored.add_argument("--alone", action="store_true", help="one process drops the same edges")
    scored.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
