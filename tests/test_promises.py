"""What a release fixes: its names and flags, the objects it pickled, and the bytes it sends.

Commit 08f2726 wrote the files in `fixtures/release-1` through `write_fixtures`. Never write them
again. The two file formats have their fixtures beside their own tests.
"""

import contextlib
import inspect
import io
import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data

import pyg_neutron as pn
from pyg_neutron.cli import main

from support import assert_same, bytes_to_others, random_data, rank

FOLDER = Path(__file__).parent / "fixtures" / "release-1"
RATES = {"dense": 1e13, "memory": 1e12, "exchange": 1e11}


def parameters_of(function):
    """Each as its name, its kind and its default."""
    found = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, repr(p.default)] for p in found]


def interface():
    found = {}
    for name in pn.__all__:
        export = getattr(pn, name)
        found[name] = parameters_of(export) if name != "NodeTensor" else []
        for member in dir(export) if inspect.isclass(export) else ():
            value = inspect.getattr_static(export, member, None)
            value = getattr(value, "__func__", getattr(value, "fget", value))
            is_ours = str(getattr(value, "__module__", "")).startswith("pyg_neutron")
            if is_ours and inspect.isfunction(value) and not member.startswith("_"):
                found[f"{name}.{member}"] = parameters_of(value)
    return found


def flags():
    found = {}
    for command in ("convert", "train", "plan", "check"):
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        found[command] = sorted(set(re.findall(r"^  (--[\w-]+)", text.getvalue(), re.M)))
    return found


def test_every_released_name_argument_and_flag_remains():
    released, now = json.loads((FOLDER / "interface.json").read_text()), interface()
    for name, parameters in released["names"].items():
        kept = [p for p in now[name] if p in parameters]
        assert kept == parameters, name
        positional = [p for p in parameters if p[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        added = [p for p in now[name] if p not in parameters]
        assert all("_empty" not in default for *_, default in added), name
    for command, now in flags().items():
        assert set(released["flags"][command]) <= set(now)


def objects():
    whole = random_data()
    data = pn.FeatureSlicedData.from_data(whole)
    layers = [pyg.GCNConv(5, 4, cached=True), torch.relu, pyg.SAGEConv(4, 4), nn.BatchNorm1d(4)]
    layers += [pyg.ChebConv(4, 4, 2), pyg.GATv2Conv(4, 2, heads=2), pyg.SGConv(4, 4)]
    layers += [pyg.APPNP(2, 0.1), pyg.GINConv(nn.Linear(4, 3)), pyg.GATConv(3, 3), pyg.LGConv()]
    model = pn.parallelize(pn.DecoupledSequential(*layers, reorder=False).double())
    model[2].propagator = pn.ChunkedPropagator(num_chunks=3)
    graph = pn.Graph(whole.edge_index, 23)
    return {
        "model": model,
        "others": pn.parallelize(nn.ModuleList([pyg.RGCNConv(2, 2, 2), pyg.HeteroConv({})])),
        "embedding": pn.NodeEmbedding(4, 2),
        "graph": graph,
        "data": data,
        "plan": pn.make_plan(model, whole, strategy="task", world_size=2, hardware=RATES),
        "out": model(data.x, graph).detach(),
    }


@pytest.mark.ranks(1, 2)
def test_released_pickles_load_and_run():
    found = torch.load(FOLDER / "objects.pt", weights_only=False)
    data = pn.FeatureSlicedData.from_data(found["data"])
    out = found["model"](data.x, found["graph"])
    assert_same(out, found["out"])
    out.sum().backward()
    assert found["model"][2].propagator == pn.ChunkedPropagator(num_chunks=3)
    assert found["embedding"]().shape == (4, 2) and type(found["others"][0]) is pn.TPRGCNConv
    assert found["plan"].strategy == "task" and "1 T + 1 P" in str(found["plan"])


def chain(kind, **options):
    return pn.DecoupledSequential(kind(12, 24), nn.ReLU(), kind(24, 6), **options)


MODELS = {
    "GCN": partial(pyg.GCN, 12, 24, 2, 6),
    "SAGE": partial(pyg.GraphSAGE, 12, 24, 2, 6),
    "SAGE, max": partial(pyg.GraphSAGE, 12, 24, 2, 6, aggr="max"),
    "GIN": partial(pyg.GIN, 12, 24, 2, 6),
    "GAT": partial(pyg.GAT, 12, 24, 2, 6, heads=6),
    "GATv2, one head": partial(pyg.GAT, 12, 24, 2, 6, v2=True),
    "SGConv": partial(pyg.SGConv, 12, 6, K=3),
    "layered GCN": partial(chain, pyg.GCNConv, reorder=False),
    "decoupled GCN": partial(chain, pyg.GCNConv, teleport=0.1, recompute=True),
    "decoupled GATv2": partial(chain, pyg.GATv2Conv),
}
STRATEGIES = {
    "tensor": {"strategy": "tensor"},
    "task": {"strategy": "task", "transform_ranks": 2, "num_chunks": 2},
    "hybrid": {"strategy": "hybrid", "transform_ranks": 1, "num_chunks": 2},
}


def bytes_of_a_step():
    """What this rank sends, less the small messages."""
    source, found = torch.Generator().manual_seed(0), {}
    index = torch.randint(3000, (2, 9000), generator=source)
    whole = Data(x=torch.randn(3000, 12), y=torch.arange(3000) % 6, edge_index=index)
    for strategy, options in STRATEGIES.items():
        for name, make in MODELS.items():
            plan = pn.make_plan(model := make(), whole, hardware=RATES, **options)
            data, model = plan.place(whole), pn.parallelize(model, plan)
            with bytes_to_others() as sent:
                F.cross_entropy(model(data.x, data.edge_index), data.y).backward()
            found[f"{name}, {strategy}"] = sum(size for size in sent if size > 1000)
    return found


@pytest.mark.ranks(3)
def test_each_strategy_sends_the_released_bytes():
    released = json.loads((FOLDER / "bytes.json").read_text())
    assert bytes_of_a_step() == {case: sent[rank()] for case, sent in released.items()}


def write_fixtures():
    def of_all_ranks():
        found = [None] * 3
        torch.distributed.all_gather_object(found, bytes_of_a_step())
        return {case: [own[case] for own in found] for case in found[0]}

    def write(name, table):
        (FOLDER / name).write_text(json.dumps(table).replace('], "', '],\n"') + "\n")

    write("interface.json", {"names": interface(), "flags": flags()})
    write("bytes.json", pn.launch(of_all_ranks, nprocs=3))
    torch.save(objects(), FOLDER / "objects.pt")
