"""What `pyg-neutron check` compares. The reference is PyG in one CPU process, in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

from .. import DecoupledSequential, FeatureSlicedData, NodeEmbedding, NodeTensor, parallelize
from ..distributed import Group, Layout
from ..engine import ChunkedPropagator
from ..engine.messages import evaluation
from ..graph import read_edges
from ..io.checkpoint import load_checkpoint, save_checkpoint
from ..io.store import save_data
from ..nn import passing
from ..ops import blocks
from ..planning import make_plan
from ..profiling import timeline

NODES, DEGREE, WIDTH = {"cuda": 8191}, 16, 12  # A GPU needs work in flight to show a race.
RATES = {"dense": 1e12, "memory": 1e11, "exchange": 1e10}  # For plans that need no probe.
Make = Callable[[], nn.Module]


class Trial:
    """A directed graph with repeated edges, loops, a hub and an isolated node, and a device."""

    def __init__(self, group: Group, device: torch.device, folder: Path) -> None:
        self.group, self.device, self.folder = group, device, folder
        count = self.count = NODES.get(device.type, 127)
        index = torch.randint(count - 1, (2, count * DEGREE))
        index[1, :count], index[:, -3:] = 5, 7
        values = torch.rand(count * DEGREE, 3, dtype=torch.float64)
        values[index[0] == index[1]] = 0.5  # PyG keeps any one of a node's loops.
        self.data = Data(
            x=torch.randn(count, WIDTH, dtype=torch.float64),
            y=torch.randint(3, (count,)),
            train_mask=torch.arange(count) % 3 > 0,
            edge_index=index,
            edge_weight=values[:, 0].clone(),
            edge_attr=values[:, 1:].clone(),
            edge_type=torch.randint(3, (count * DEGREE,)),
        )

    def sliced(self, **options: Any) -> Any:
        return FeatureSlicedData.from_data(self.data.clone(), device=self.device, **options)

    def models(self, make: Make, **options: Any) -> tuple[Any, Any]:
        """A parallelized model on the device, and PyG's with the same weights on the CPU."""
        reference = make().double()
        return parallelize(deepcopy(reference).to(self.device), **options), reference


def step(model: Any, data: Any, names: Iterable[str] = (), learn: bool = False) -> list[Any]:
    """The output, and the gradients of the parameters and, with `learn`, of the inputs."""
    inputs = [data[name] for name in ("x", *names)] if names else [data.x, data.edge_index]
    inputs = [x.detach().requires_grad_() if learn and _is_dense(x) else x for x in inputs]
    torch.manual_seed(1)
    out = model(*inputs)
    out.sin().sum().backward()
    return [out, *(x.grad for x in [*inputs, *model.parameters()] if x.requires_grad)]


def _is_dense(x: Tensor) -> bool:
    return x.is_floating_point() and x.layout == torch.strided


def error(actual: list[Any], expected: list[Any]) -> float:
    """The largest difference, as a share of the largest value of its tensor if that is above 1."""
    errors = [0.0]
    for pair in zip(actual, expected, strict=True):
        a, b = (x.full() if isinstance(x, NodeTensor) else x for x in pair)
        if a is None or b is None or a.shape != b.shape:
            errors.append(0.0 if a is b else math.inf)
        else:
            a, b = (x.detach().cpu().double() for x in (a, b))
            errors.append(float((a - b).abs().max() / b.abs().max().clamp(min=1)))
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def layer(make: Make, names: str, t: Trial, dtype: Any = torch.float64, **settings: Any) -> float:
    """Compares one step of a layer. `names` are the attributes that it takes after `x`."""
    (ours, reference), keys = t.models(make), names.split()
    if "adj_t" in keys:
        t.data.adj_t = to_torch_csr_tensor(t.data.edge_index.flip(0), t.data.edge_weight, t.count)
    data, half = t.sliced(), dtype.itemsize == 2
    data.x = data.x.to(torch.float32 if half else dtype)
    if settings:
        ours.propagator = ChunkedPropagator(**settings)
    ours.to(data.x.dtype).forward = torch.autocast(t.device.type, dtype, half)(ours.forward)
    return error(step(ours, data, keys, True), step(reference, t.data, keys, True))


def compiled(make: Make, names: str, t: Trial, check: Callable[..., float] = layer) -> float:
    """Compares a layer whose own message function is traced, as it is on a large graph."""
    with patch.object(passing, "SMALL", 0):
        return check(make, names, t)


def by_blocks(make: Make, names: str, t: Trial, check: Callable[..., float] = layer) -> float:
    """Compares a traced message that runs on several blocks of targets, and is not compiled."""
    size = t.count * DEGREE * WIDTH * 8
    in_several = patch.multiple(blocks, CPU_BYTES=size, GPU_BYTES=size)
    with in_several, patch.object(evaluation, "compiled", return_value="this check is of blocks"):
        return compiled(make, names, t, check)


def edge_conv() -> nn.Module:
    return pyg.EdgeConv(nn.Sequential(nn.Linear(2 * WIDTH, 8), nn.BatchNorm1d(8), nn.Tanh()))


class Scores(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lin, self.decoder = nn.Linear(WIDTH, WIDTH), pyg.InnerProductDecoder()

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.decoder(self.lin(x), edge_index)


class Typed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.relations = [("a", "near", "a"), ("a", "in", "b")]
        layers = [pyg.GCNConv(WIDTH, 5), pyg.SAGEConv((WIDTH, WIDTH), 5)]
        self.conv = pyg.HeteroConv(dict(zip(self.relations, layers, strict=True)))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        out = self.conv({"a": x, "b": -x}, dict.fromkeys(self.relations, edge_index))
        return out["a"] + out["b"]


def constant(t: Trial) -> float:
    """Compares two steps on an input so large that the layer keeps its propagation."""
    t.data = Data(torch.randn(8200, 64).double(), torch.randint(8200, (2, 9000)))
    (ours, reference), data = t.models(partial(pyg.GCNConv, 64, 32)), t.sliced()
    return max(error(step(ours, data), step(reference, t.data)) for _ in range(2))


def ordered(t: Trial) -> float:
    """On a GPU, the rows of a large graph are visited in an order that is found by clustering."""
    (ours, reference), data = t.models(lambda: Layered([GCN(), pyg.GATv2Conv(5, 4)])), t.sliced()
    read_edges(data.edge_index, None, (t.count, t.count)).topology.order_rows()
    return error(step(ours, data), step(reference, t.data))


class Layered(nn.ModuleList):
    """PyG's `Sequential`, built inside a package, may run the code of one that was built before."""

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for module in self:
            x = module(x, edge_index) if isinstance(module, pyg.MessagePassing) else module(x)
        return x


def chain(kind: str, hidden: int = 8, dropout: float = 0.0) -> nn.Module:
    make: Any = {"GCN": pyg.GCNConv, "GATv2": lambda a, b: pyg.GATv2Conv(a, b // 2, heads=2)}[kind]
    return Layered([make(WIDTH, hidden), nn.ELU(), nn.Dropout(dropout), make(hidden, 4)])


def contained(reference: Any) -> nn.Module:
    return DecoupledSequential(*deepcopy(reference).children(), reorder=False)


def planned(kind: str, t: Trial, contain: bool = True, **options: Any) -> float:
    """Compares two steps under a plan. The data goes to the device after it is placed."""
    reference = chain(kind).double()
    ours = (contained(reference) if contain else deepcopy(reference)).to(t.device)
    if t.group.size % options.get("stages", 1):  # Three T ranks, each of which is a stage.
        options = {"strategy": "task", "transform_ranks": 3}
    plan = make_plan(ours, t.sliced(), hardware=RATES, **options)
    ours, data = parallelize(ours, plan), plan.place(t.data).to(t.device)
    return max(error(step(ours, data), step(reference, t.data)) for _ in range(2))


def divided(make: Make, names: str, t: Trial, is_partitioned: bool = False) -> float:
    (ours, reference), keys = t.models(make), names.split()
    owners = torch.randint(t.group.size, (t.count,)) if is_partitioned else None
    data = t.sliced(divide_edges=True, partition=owners)
    ours.propagator = ChunkedPropagator(num_chunks=2)
    return error(step(ours, data, keys, learn=True), step(reference, t.data, keys, learn=True))


def decoupled(t: Trial, recompute: bool) -> float:
    parts: list[Any] = [pyg.GCNConv(WIDTH, 8, bias=False), nn.BatchNorm1d(8), nn.ELU()]
    parts.append(pyg.GCNConv(8, 3, bias=False))
    reference = Layered([parts[0].lin, *parts[1:3], parts[3].lin, pyg.APPNP(3, 0.1)]).double()
    ours = DecoupledSequential(*deepcopy(parts), hops=3, teleport=0.1, recompute=recompute)
    return error(step(parallelize(ours.to(t.device)), t.sliced()), step(reference, t.data))


def streamed(make: Make, names: str, t: Trial, contain: bool = False, **options: Any) -> float:
    """Compares a step under a budget. Each rank saves the graph, so hosts share no folder."""
    ours, reference = t.models(make)
    ours = parallelize(contained(ours)) if contain else ours
    save_data(t.data, t.folder / "graph")
    budget = t.count * (800 + 2400 // t.group.size)
    data = FeatureSlicedData.load(
        t.folder / "graph", memory_budget=budget, device=t.device, **options
    )
    return error(step(ours, data, names.split()), step(reference, t.data, names.split()))


def dropout(make: Make, t: Trial, is_partitioned: bool = False) -> float:
    """PyG draws other values, so the reference is this package in one process on the CPU."""
    owners = torch.arange(t.count) % t.group.size if is_partitioned else None
    ours, reference = t.models(make)
    data = t.sliced(divide_edges=is_partitioned, partition=owners)
    t.data.x = NodeTensor(t.data.x, Layout(Group(None), (t.count,)))
    reference = contained(reference) if isinstance(reference, Layered) else deepcopy(ours)
    return error(step(ours, data), step(reference.cpu(), t.data))


def field(t: Trial) -> float:
    (ours, reference), index = t.models(partial(chain, "GCN")), torch.tensor([9, 3])
    part, positions = t.sliced().receptive_field(index, 2)
    with torch.inference_mode():
        out = ours(part.x, part.edge_index)[positions]
    expected = [reference(t.data.x, t.data.edge_index)[index]]
    return max(error([x], expected) for x in (out, ours(part.x, part.edge_index)[positions]))


def pruned(t: Trial, has_budget: bool) -> float:
    (ours, reference), index = t.models(partial(chain, "GCN")), torch.tensor([9, 3])
    data = t.sliced(memory_budget=t.count * 3200 if has_budget else None)
    part, positions = data.receptive_field(index, 2)
    found = []
    for model, batch, rows in ((contained(ours), part, positions), (reference, t.data, index)):
        out = model.eval()(batch.x, batch.edge_index)[rows]
        out.sin().sum().backward()
        found.append([out, *(x.grad for x in model.parameters())])
    return error(*found)


def training(t: Trial, own_group: bool = False) -> float:
    """Adam on a learned table, with another loss on each rank, over a checkpoint."""
    group = dist.new_group(backend=_gpu_backend(t)) if own_group else None
    ours, reference = t.models(partial(pyg.GraphSAGE, WIDTH, 8, 2, 3, norm="layer"), group=group)
    data, table = t.sliced(group=group, src=0), NodeEmbedding(t.count, WIDTH, group=group)
    ours = nn.ModuleList([ours, table.double().to(t.device)])
    weight: Any = table.weight
    reference = nn.ModuleList(
        [reference, nn.Embedding(t.count, WIDTH, _weight=weight.full().cpu())]
    )

    def train(model: Any, data: Any, optimizer: Any, ranks: Iterable[int]) -> None:
        out = model[0](data.x + model[1].weight, data.edge_index)
        own = [out[torch.arange(r, r + 9, device=out.device)].square().mean() for r in ranks]
        loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        optimizer.zero_grad()
        (loss + sum(own) / len(own)).backward()
        optimizer.step()

    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in (ours, reference)]
    for _ in range(2):
        train(reference, t.data, optimizers[1], range(t.group.size))
        save_checkpoint(t.folder / "saved", ours, optimizers[0])
        train(ours, data, optimizers[0], [0])  # Loading must undo this step.
        load_checkpoint(t.folder / "saved", ours, optimizers[0])
        train(ours, data, optimizers[0], [t.group.rank])
    return error(list(ours.parameters()), list(reference.parameters()))


def _gpu_backend(t: Trial) -> str:
    """In a group of NCCL alone, small messages and checkpoints travel through the GPU too."""
    return "nccl" if t.device.type == "cuda" and "nccl" in dist.get_backend_config() else "gloo"


def profiled(t: Trial) -> float:
    with timeline(t.folder / "timeline.svg") as spans:
        found = planned("GCN", t, strategy="task")
    return found if {"T", "P"} <= {span.kind for span in spans} else math.inf


class Check(NamedTuple):
    run: Callable[[Trial], float]
    tolerance: float = 1e-9
    ranks: int = 1


WEIGHTED, WITH_FEATURES = "edge_index edge_weight", "edge_index edge_attr"
GCN, GATV2 = partial(pyg.GCNConv, WIDTH, 5), partial(pyg.GATv2Conv, WIDTH, 3, heads=4)
LAYERS: dict[str, tuple[Make, str]] = {
    "GCNConv": (GCN, ""),
    "GCNConv, weighted": (GCN, WEIGHTED),
    "GCNConv, one column": (partial(pyg.GCNConv, WIDTH, 1), ""),
    "GCNConv, CSR matrix": (partial(GCN, add_self_loops=False), "adj_t"),
    "GATConv": (partial(pyg.GATConv, WIDTH, 3, heads=4), ""),
    "GATConv, one head": (partial(pyg.GATConv, WIDTH, 5), ""),
    "GATv2Conv": (GATV2, ""),
    "GATv2Conv, one wide head": (partial(pyg.GATv2Conv, WIDTH, 40), ""),
    "GATv2Conv, edge features": (partial(GATV2, edge_dim=2), WITH_FEATURES),
    "SAGEConv": (partial(pyg.SAGEConv, WIDTH, 5), ""),
    "SAGEConv, max": (partial(pyg.SAGEConv, WIDTH, 5, "max"), ""),
    "GraphConv": (partial(pyg.GraphConv, WIDTH, 16), WEIGHTED),
    "GINConv": (lambda: pyg.GINConv(nn.Linear(WIDTH, 5), train_eps=True), ""),
    "SGConv": (partial(pyg.SGConv, WIDTH, 5, K=2), ""),
    "APPNP": (partial(pyg.APPNP, 3, 0.1), WEIGHTED),
    "GCN2Conv": (partial(pyg.GCN2Conv, WIDTH, 0.1), "x edge_index"),
    "LGConv": (pyg.LGConv, ""),
    "RGCNConv": (partial(pyg.RGCNConv, WIDTH, 5, 3), "edge_index edge_type"),
    "HeteroConv": (Typed, ""),
    "ChebConv": (partial(pyg.ChebConv, WIDTH, 5, 2), ""),
}
CHECKS = {name: Check(partial(layer, *case)) for name, case in LAYERS.items()}
for _name, _make in (("GCNConv", GCN), ("GATv2Conv", GATV2)):
    CHECKS |= {
        f"{_name}, float32": Check(partial(layer, _make, "", dtype=torch.float32), 1e-3),
        f"{_name}, autocast": Check(partial(layer, _make, "", dtype=torch.float16), 5e-2),
    }
CHECKS |= {
    "GCNConv, constant input": Check(constant),
    "tensor, overlapped": Check(partial(layer, GCN, WEIGHTED, num_chunks=3), ranks=2),
    "tensor, not overlapped": Check(partial(layer, GCN, "", num_chunks=2, overlap=False), ranks=2),
    "cuSPARSE": Check(partial(layer, GCN, "", backend="cusparse")),
    "cuSPARSE, weighted and overlapped": Check(
        partial(layer, GCN, WEIGHTED, num_chunks=3, backend="cusparse")
    ),
    "row order": Check(ordered),
    "decoupled": Check(partial(decoupled, recompute=False)),
    "decoupled, recomputed": Check(partial(decoupled, recompute=True)),
}
for _kind in ("GCN", "GATv2"):
    _plan = partial(planned, _kind, strategy="task")
    CHECKS |= {
        f"rows, {_kind}": Check(partial(_plan, strategy="rows", contain=False), ranks=2),
        f"grid, {_kind}": Check(partial(_plan, strategy="grid", contain=False), ranks=4),
        f"task, {_kind}": Check(_plan, ranks=2),
        f"task, {_kind}, no pipeline": Check(partial(_plan, pipeline=False), ranks=2),
        f"task, {_kind}, layer by layer": Check(partial(_plan, contain=False), ranks=2),
        f"hybrid, {_kind}": Check(partial(_plan, strategy="hybrid", transform_ranks=1), ranks=2),
        f"hybrid, {_kind}, in stages": Check(
            partial(_plan, strategy="hybrid", transform_ranks=2, stages=2), ranks=4
        ),
    }
for _name in ("GCNConv, weighted", "SAGEConv, max", "GATv2Conv, edge features", "RGCNConv"):
    CHECKS[f"rows, {_name}"] = Check(partial(divided, *LAYERS[_name]), ranks=2)
_TRANSFORMER = partial(pyg.TransformerConv, WIDTH, 3, heads=4, edge_dim=2)
CHECKS |= {
    "messages, product": Check(partial(by_blocks, partial(pyg.TAGConv, WIDTH, 5), WEIGHTED)),
    "messages, compiled attention": Check(partial(compiled, _TRANSFORMER, WITH_FEATURES)),
    "messages, compiled max and softmax": Check(
        partial(compiled, partial(pyg.GENConv, WIDTH, WIDTH, ["max", "softmax"], norm=None), "")
    ),
    "messages, compiled, budget": Check(
        partial(compiled, partial(pyg.TransformerConv, WIDTH, 2, heads=2), "", check=streamed)
    ),
    "messages, blocks": Check(partial(by_blocks, _TRANSFORMER, WITH_FEATURES)),
    "messages, edges stored": Check(partial(by_blocks, edge_conv, "")),
    "messages, divided edges": Check(
        partial(by_blocks, _TRANSFORMER, WITH_FEATURES, check=divided), ranks=2
    ),
    "messages, edge_dot": Check(partial(layer, Scores, "")),
    "rows, partitioned": Check(partial(divided, GCN, "", is_partitioned=True), ranks=2),
    "rows, partitioned, dropout": Check(
        partial(dropout, partial(chain, "GATv2", dropout=0.4), is_partitioned=True), ranks=2
    ),
    "rows, partitioned, attention dropout": Check(
        partial(dropout, partial(GATV2, dropout=0.4), is_partitioned=True), ranks=2
    ),
    "budget, GCNConv": Check(partial(streamed, GCN, WEIGHTED)),
    "budget, GATv2Conv": Check(
        partial(streamed, partial(pyg.GATv2Conv, WIDTH, 4, edge_dim=2), WITH_FEATURES)
    ),
    "budget, activations": Check(partial(streamed, partial(chain, "GCN", 128), "", contain=True)),
    "budget, attention in rounds": Check(
        partial(streamed, partial(chain, "GATv2", 64), "", contain=True)
    ),
    "budget, rows": Check(partial(streamed, GCN, WEIGHTED, divide_edges=True), ranks=2),
    "dropout": Check(partial(dropout, partial(chain, "GCN", dropout=0.4))),
    "dropout, attention": Check(partial(dropout, partial(GATV2, dropout=0.4))),
    "receptive field": Check(field),
    "receptive field, pruned": Check(partial(pruned, has_budget=False)),
    "receptive field, pruned, budget": Check(partial(pruned, has_budget=True)),
    "training and checkpoints": Check(training),
    "training and checkpoints, own group": Check(partial(training, own_group=True), ranks=2),
}
if find_spec("matplotlib"):
    CHECKS["timeline"] = Check(profiled, ranks=2)
