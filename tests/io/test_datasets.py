"""`convert` on datasets: folders in OGB's layouts, beside `ogb`'s own loader, and PyG's."""

import builtins
import copy
import gzip
import re
import runpy
import socket
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_geometric import datasets
from torch_geometric.data import Batch, Data, TemporalData
from torch_geometric.data.data import DataEdgeAttr, DataTensorAttr
from torch_geometric.data.storage import GlobalStorage
from torch_geometric.datasets import FakeDataset, FakeHeteroDataset, Planetoid
from torch_geometric.nn import GCN
from torch_geometric.utils import to_undirected

import pyg_neutron as pn
from pyg_neutron.cli import main
from pyg_neutron.io.importers import open_dataset

from support import ROOT, assert_same, assert_same_gradients, rank, real_data

NAMES = ["arxiv", "products", "proteins", "mag", "papers100M"]
NODES, PARTS = 300, ("train", "valid", "test")
PICKLED = [DataEdgeAttr, DataTensorAttr, GlobalStorage]  # What `ogb` caches for PyG.
PICKLED += [np.int64().__reduce__()[0], np.dtype, type(np.dtype("int64"))]


def ogb():
    """Without `outdated`, importing `ogb` does not look for a newer version."""
    sys.modules.setdefault("outdated", None)
    sys.modules.setdefault("ogb.nodeproppred.dataset_dgl", None)  # DGL is slow to import.
    return pytest.importorskip("ogb.nodeproppred")


def put(path, rows, header=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [*([header] if header else []), *np.asarray(rows).reshape(len(rows), -1).tolist()]
    text = "".join(",".join(map(str, row)) + "\n" for row in rows)
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(text.encode(), 1))


def generate(root, name):
    """A folder in OGB's layout. Most edges stay within a class."""
    rng, folder = np.random.default_rng(0), root / f"ogbn_{name}"
    split = (
        folder / "split" / {"products": "sales_ranking", "proteins": "species"}.get(name, "time")
    )
    raw, y = folder / "raw", np.arange(NODES) % 3
    x = (np.eye(3, 8)[y] + rng.normal(size=(NODES, 8))).round(5)
    ends, year = rng.integers(NODES, size=(1200, 2)), rng.integers(1990, 2020, (NODES, 1))
    ends[100:, 1] += y[ends[100:, 0]] - y[ends[100:, 1]]
    index = dict(zip(PARTS, np.split(rng.permutation(NODES), [120, 180, 260]), strict=False))
    for part in PARTS:
        put(split / ("paper" * (name == "mag")) / part, index[part])
    (folder / f"RELEASE_v{1 + (name == 'mag')}.txt").touch()
    (folder / "processed").mkdir()
    if name == "papers100M":
        y = np.where(np.isin(np.arange(NODES), np.concatenate([*index.values()])), y, np.nan)
        raw.mkdir()
        np.savez_compressed(raw / "node-label.npz", node_label=y[:, None].astype(np.float32))
        counts = {"num_nodes_list": [NODES], "num_edges_list": [len(ends)]}
        arrays = {"edge_index": ends.T.copy(), "node_feat": x.astype(np.float32), "node_year": year}
        np.savez_compressed(raw / "data.npz", **arrays, **counts)
    elif name == "mag":
        kinds = [("paper", "cites", "paper"), ("author", "writes", "paper")]
        put(raw / "num-node-dict", [[50, NODES]], ["author", "paper"])
        put(raw / "triplet-type-list", kinds)
        for path in (raw / "nodetype-has-label", split / "nodetype-has-split"):
            put(path, [[False, True]], ["author", "paper"])
        for at, (kind, pairs) in enumerate(zip(kinds, [ends, ends % [50, NODES]], strict=True)):
            files = {"edge": pairs, "num-edge-list": [1200], "edge_reltype": [at] * 1200}
            for file, rows in files.items():
                put(raw / "relations" / "___".join(kind) / file, rows)
        put(raw / "node-feat/paper/node-feat", x)
        put(raw / "node-feat/paper/node_year", year)
        put(raw / "node-label/paper/node-label", y)
    else:
        files = {"edge": ends, "num-node-list": [NODES], "num-edge-list": [len(ends)]}
        files |= {"node-feat": x, "node-label": y} | (
            {"node_year": year} if name == "arxiv" else {}
        )
        if name == "proteins":
            del files["node-feat"]
            files |= {"edge-feat": rng.random((len(ends), 8)).round(3), "species": year}
            files["node-label"] = rng.integers(2, size=(NODES, 112))
        for file, rows in files.items():
            put(raw / file, rows)
    return folder


@contextmanager
def offline():
    refuse = mock.Mock(side_effect=AssertionError("a prompt, or the network"))
    with (
        mock.patch.object(builtins, "input", refuse),
        mock.patch.object(socket.socket, "connect", refuse),
        torch.serialization.safe_globals(PICKLED),
    ):
        yield
    assert not refuse.called


def tensors_of(data):
    found = {(x._key, key): value for x in data.stores for key, value in x.items()}
    return {at: x for at, x in found.items() if torch.is_tensor(x)}


def assert_holds(data, expected):
    assert tensors_of(data).keys() == expected.keys()
    for at, x in tensors_of(data).items():
        assert_same(x, expected[at], 0, str(at))


@pytest.mark.parametrize("name", NAMES)
def test_ogb_folders_and_datasets_give_what_ogb_does(name, tmp_path):
    folder, graph = generate(tmp_path, name), tmp_path / "graph"
    with offline():
        pn.convert(folder, graph, memory_budget="256KiB")
        loaded = [pn.FeatureSlicedData.load(graph), open_dataset(f"ogbn-{name}", tmp_path)]
        for loader in (ogb().NodePropPredDataset, ogb().PygNodePropPredDataset):
            pn.convert(dataset := loader(f"ogbn-{name}", str(tmp_path)), graph)
            loaded.append(pn.FeatureSlicedData.load(graph))
    expected = {}
    splits = {f"{part}_idx": x for part, x in dataset.get_idx_split().items()}
    for key, value in (dataset[0].to_dict() | splits).items():
        for kind, x in value.items() if isinstance(value, dict) else [(None, value)]:
            if torch.is_tensor(x):
                expected[kind, key.removesuffix("_dict")] = x
    for data in loaded:
        assert_holds(data, expected)
        assert data.num_nodes == NODES + 50 * (name == "mag")

    nodes = loaded[0]["paper"] if name == "mag" else loaded[0]
    y = nodes.y[nodes.test_idx]
    assert [*ogb().Evaluator(f"ogbn-{name}").eval({"y_true": y, "y_pred": y}).values()] == [1]


@pytest.mark.ranks(1, 3)
def test_a_read_only_ogb_folder_with_missing_labels_trains(tmp_path):
    """Without its release file, `ogb` itself would offer to delete this folder."""
    folder = tmp_path / "ogbn_papers100M"
    if rank() == 0:
        (generate(tmp_path, "papers100M") / "RELEASE_v1.txt").unlink()
        before = {x: x.is_file() and x.read_bytes() for x in [folder, *folder.rglob("*")]}
        for path in before:
            path.chmod(0o555)
    with offline():
        pn.convert(folder, tmp_path / "graph", undirected=True)
    if rank() == 0:
        assert before == {x: x.is_file() and x.read_bytes() for x in [folder, *folder.rglob("*")]}
        for path in before:
            path.chmod(0o755)
    data, plain = (
        pn.FeatureSlicedData.load(tmp_path / "graph"),
        open_dataset("ogbn-papers100M", tmp_path),
    )
    assert data.y.shape == (NODES, 1) and int(data.y.isnan().sum()) == 40
    plain.edge_index = to_undirected(plain.edge_index.clone())
    reference = GCN(8, 6, 2, 3).double()
    model, losses = pn.parallelize(copy.deepcopy(reference)), []
    for net, graph in ((model, data), (reference, plain)):
        out = net(graph.x.double(), graph.edge_index)[graph.train_idx]
        losses.append(F.cross_entropy(out, graph.y.squeeze(1)[graph.train_idx].long()))
        losses[-1].backward()
    assert_same(*losses)
    assert_same_gradients(model, reference)


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("raw/edge", [[0, 1]] * 7 + [[2, NODES]], r"edge.csv.gz, line 8: '300' in column 2"),
        ("raw/edge", [[0, 1]], r"edge.csv.gz has 1 rows, but there are 1200 edges"),
        ("raw/node-label", [1, 2], r"has 2 rows, but there are 300 nodes"),
        ("raw/num-node-list", [10**15], r"at most \d+ nodes"),
        ("raw/num-node-list", [100, 200], r"must describe one graph"),
        ("split/time/test", [4, -1], r"test.csv.gz, line 2: '-1'"),
    ],
)
def test_bad_ogb_folders(file, rows, message, tmp_path):
    put(generate(tmp_path, "arxiv") / file, rows)
    with pytest.raises(ValueError, match=message):
        pn.convert(tmp_path / "ogbn_arxiv", tmp_path / "graph")
    assert not (tmp_path / "graph").exists()


def test_sources_that_are_refused(tmp_path, capsys):
    for source, message in [("Nora", "no dataset 'Nora'"), ("ogbn-mag", "Download ogbn-mag")]:
        assert main(["convert", source, str(tmp_path / "graph"), f"--root={tmp_path}"]) == 1
        assert message in capsys.readouterr().err
    with pytest.raises(ValueError, match="is no OGB folder"):
        pn.convert(tmp_path, tmp_path / "graph")
    with pytest.raises(ValueError, match="'labels' is for tables"):
        pn.convert(FakeDataset(), tmp_path / "graph", labels="labels.csv")
    with pytest.raises(TypeError, match="got dict"):
        pn.convert({}, tmp_path / "graph")


def test_pyg_datasets(tmp_path):
    one, typed = FakeDataset(1, 30, edge_dim=2), FakeHeteroDataset(1, avg_num_nodes=30)
    several = FakeDataset(3, 20, task="graph")
    events = TemporalData(
        src=torch.tensor([0, 2]), dst=torch.tensor([1, 1]), t=torch.tensor([5, 6])
    )
    for source, expected in [
        (one, tensors_of(one[0])),
        (typed, tensors_of(typed[0])),
        (several, tensors_of(Batch.from_data_list(list(several)))),
        (events, tensors_of(events) | {(None, "edge_index"): events.edge_index}),
    ]:
        pn.convert(source, tmp_path / "graph")
        assert_holds(pn.FeatureSlicedData.load(tmp_path / "graph"), expected)


def test_cora_by_its_name(tmp_path):
    root = real_data("Cora", tmp_path)
    with offline():
        assert main(["convert", "cora", str(tmp_path / "graph"), "--root", root]) == 0
    data = pn.FeatureSlicedData.load(tmp_path / "graph")
    assert_holds(data, tensors_of(Planetoid(root, "Cora")[0]))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "model"), [("arxiv", "gcn"), ("products", "sage")])
def test_the_example_learns(name, model, tmp_path):
    ogb()
    if rank() == 0:
        generate(tmp_path, name)
    options = [f"ogbn-{name}", f"--root={tmp_path}", f"--model={model}", "--epochs=15"]
    with mock.patch.object(builtins, "print") as printed, offline():
        example = runpy.run_path(str(ROOT / "examples/ogb_node.py"))
        example["main"]([*options, "--hidden=16", "--device=cpu"])
    if rank() == 0:
        assert float(re.findall(r"([\d.]+)%", printed.call_args[0][0])[-1]) > 80


def test_datasets_in_one_root_do_not_take_each_others_files(tmp_path):
    def process(dataset):
        dataset.save([Data(num_nodes=len(type(dataset).__name__))], dataset.processed_paths[0])

    with ExitStack() as stack:
        for family in (datasets.Reddit, datasets.Yelp):
            stack.enter_context(
                mock.patch.multiple(family, download=lambda _: None, process=process)
            )
        assert [open_dataset(name, tmp_path).num_nodes for name in ("Reddit", "Yelp")] == [6, 4]
        open_dataset("Reddit", tmp_path / "Reddit")
    assert sorted(x.name for x in (tmp_path / "Reddit").iterdir()) == ["processed", "raw"]
