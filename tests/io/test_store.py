"""The on-disk form."""

import errno
import os
import pickle
import runpy
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GATv2Conv, GCNConv
from torch_geometric.utils import to_undirected

import pyg_neutron as pn
from pyg_neutron.io.store import manifest, save_data

from support import DOUBLE, assert_same, random_data, randomized, rank, size, whole

FIXTURE = Path(__file__).parents[1] / "fixtures" / "graph-v1"
load = pn.FeatureSlicedData.load


def rich():
    data = random_data()
    data.edge_attr = torch.randn(90, 3, **DOUBLE)
    data.half = torch.randn(23, 2, 2).bfloat16()
    data.train_idx, data.scalar = torch.tensor([4, 1, 7]), torch.tensor(2.5)
    data.title, data.notes = "Zoë", {"a": [1, 2.5, None]}
    data.array, data.matrix = np.arange(6.0).reshape(2, 3), torch.eye(4).to_sparse_csr()
    data.words = [f"wörd {at}" * (at % 3) for at in range(300)]
    return data


def assert_same_data(loaded, data):
    for ours, theirs in zip(loaded.stores, data.stores, strict=True):
        assert ours._key == theirs._key and set(ours) - {"num_nodes"} == set(theirs) - {"num_nodes"}
        for name, value in theirs.items():
            if isinstance(value, torch.Tensor):
                assert ours[name].layout == value.layout
                assert_same(ours[name], value, tol=0, what=name)
            elif isinstance(value, np.ndarray):
                assert np.array_equal(ours[name], value)
            else:
                assert (list(ours[name]) if isinstance(value, list) else ours[name]) == value
    assert loaded.num_nodes == data.num_nodes


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("budget", [None, "256KiB"])
def test_what_is_saved_comes_back(tmp_path, budget):
    data = rich()
    pn.FeatureSlicedData.from_data(data, memory_budget=budget).save(tmp_path / "g")
    loaded = load(tmp_path / "g", memory_budget=budget)
    assert isinstance(loaded.edge_index, pn.Graph) and isinstance(loaded.x, pn.NodeTensor)
    assert len(loaded.x.local()) <= -(-23 // size())
    loaded.save(tmp_path / "g")  # Over the files that it reads from.
    assert_same_data(loaded, data)
    assert_same_data(load(tmp_path / "g"), data)
    assert_same_data(pickle.loads(pickle.dumps(loaded)), data)
    assert len(list((tmp_path / "g").iterdir())) == 2


@pytest.mark.ranks(2)
def test_types_and_empty_graphs_come_back(tmp_path):
    typed = HeteroData()
    typed["author"].num_nodes, typed["paper"].x = 4, torch.randn(7, 3)
    typed["author", "writes", "paper"].edge_index = torch.tensor([[3, 0, 3], [6, 2, 1]])
    typed["author", "writes", "paper"].edge_weight = torch.rand(3)
    typed.year = 2020
    none = torch.empty(2, 0, dtype=torch.int64)
    empty = [Data(x=torch.randn(n, 2), edge_index=none) for n in (0, 1)]
    for data in (typed, *empty, Data(edge_index=torch.tensor([[0], [1]]), num_nodes=5)):
        pn.FeatureSlicedData.from_data(data).save(tmp_path / "g")
        for budget in (None, "1MiB"):
            assert_same_data(load(tmp_path / "g", memory_budget=budget), data)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("symmetric", [False, True])
def test_layers_on_a_mapped_graph_match_pyg(tmp_path, symmetric):
    data = random_data()
    if symmetric:
        data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
        data.edge_weight = torch.rand(180, **DOUBLE)
    pn.FeatureSlicedData.from_data(data).save(tmp_path / "g")
    assert manifest.read_manifest(tmp_path / "g")["edges"][0]["symmetric"] == symmetric
    loaded = load(tmp_path / "g")
    for make, weighted in [(GCNConv, False), (GCNConv, True), (GATv2Conv, False)]:
        theirs = randomized(make(5, 4))
        ours = pn.parallelize(pickle.loads(pickle.dumps(theirs)))
        ours.propagator = pn.ChunkedPropagator(2)
        for conv, d in ((theirs, data), (ours, loaded)):
            conv(d.x, d.edge_index, *[d.edge_weight] * weighted).square().sum().backward()
        assert_same([p.grad for p in ours.parameters()], [p.grad for p in theirs.parameters()])
        if make is GCNConv and not weighted:  # The product ran on the files' own pages.
            graph = loaded.edge_index._topology
            assert not [key for key in graph._derived if "csr" in str(key)]


@pytest.mark.ranks(2)
def test_a_rank_reads_only_its_own_rows(tmp_path):
    data = Data(x=torch.randn(4096, 256), edge_index=torch.tensor([[0], [1]]))
    pn.FeatureSlicedData.from_data(data).save(tmp_path / "g")
    with mock.patch.object(os, "preadv", wraps=os.preadv) as reads:
        loaded = load(tmp_path / "g")
    assert sum(len(call.args[1][0]) for call in reads.call_args_list) < 0.55 * data.x.nbytes
    loaded.x.zero_()
    assert_same(load(tmp_path / "g").x, data.x, tol=0)


def signed(path, change):
    content = manifest.read_manifest(path)
    change(content)
    (path / "manifest.json").write_bytes(manifest.encode(content | {"digest": "0" * 16}))


def test_a_cut_or_altered_file_is_refused(tmp_path):
    save_data(rich(), tmp_path)
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        flipped = bytearray(content)
        flipped[len(content) // 2] ^= 1
        for altered in (content[: len(content) // 2], bytes(flipped), content + b"0"):
            file.write_bytes(altered)
            with pytest.raises(ValueError, match="damaged or was altered"):
                load(tmp_path)
        file.write_bytes(content)
    next(tmp_path.rglob("*.bin")).unlink()
    with pytest.raises(ValueError, match="is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "format version 2.*Upgrade"),
        (lambda m: m["nodes"][0].update(count=10**15), "claims 1000000000000000 nodes"),
        (lambda m: m["attributes"][0]["array"].update(shape=[10**15, 5]), "at most 2\\*\\*48"),
        (lambda m: m["attributes"][0]["array"].update(shape=[10**9, 5]), "should have"),
        (lambda m: m["attributes"][0]["array"].update(file="../x"), "no plain file name"),
        (lambda m: m["edges"][0].update(size=[5, 23]), "not from 0 to 4"),
        (lambda m: m["edges"][0].pop("by_target"), "incomplete"),
    ],
)
def test_a_manifest_that_cannot_be_right_is_refused(tmp_path, change, message):
    save_data(random_data(), tmp_path)
    signed(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.ranks(2)
def test_every_rank_hears_of_a_failure(tmp_path):
    first, second = (pn.FeatureSlicedData.from_data(random_data()) for _ in "ab")
    first.save(tmp_path / "g")
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch.object(os, "pwrite", side_effect=full), pytest.raises(Exception, match="space"):
        second.save(tmp_path / "g")
    assert_same(load(tmp_path / "g").x, whole(first.x))
    assert len(list((tmp_path / "g").iterdir())) == 2
    second.save(tmp_path / "h")
    with pytest.raises(ValueError, match="differ in the saved graph"):
        load(tmp_path / "gh"[rank()])
    second.odd = object()
    with pytest.raises(TypeError, match=r"data\.odd"):
        second.save(tmp_path / "new")
    with pytest.raises(Exception, match="is no saved graph, so it is not replaced"):
        first.save(tmp_path)
    with pytest.raises(OSError, match="is no saved graph"):
        load(tmp_path / "new")
    dist.barrier()


@pytest.mark.ranks(1)
def test_a_kill_at_any_step_leaves_one_graph_whole(tmp_path):
    old, new, outcomes = random_data(), random_data(), set()
    for steps in range(1, 100, 2):
        save_data(old, tmp_path)
        if not (child := os.fork()):
            calls = iter(range(steps, -1, -1))
            os.fsync = lambda _, calls=calls: next(calls) or os.kill(os.getpid(), signal.SIGKILL)
            save_data(new, tmp_path)
            os._exit(0)
        killed = os.waitpid(child, 0)[1] != 0
        is_new = torch.equal(whole(load(tmp_path).x), new.x)
        assert_same_data(load(tmp_path), new if is_new else old)
        outcomes.add((killed, is_new))
        if not killed:
            break
    assert {(True, False), (False, True)} <= outcomes
    assert len(list(tmp_path.iterdir())) == 2


def fixture_data():
    edges = to_undirected(torch.tensor([[0, 1, 2], [1, 2, 3]]))
    data = HeteroData(title="a path", scale=np.array([0.5]), eye=torch.eye(2).to_sparse())
    data["a"].update({"x": torch.arange(8.0).view(4, 2), "train_mask": torch.arange(4) < 2})
    data["b"].update({"num_nodes": 257, "node_id": [f"n{at}" for at in range(257)]})
    data["a", "near", "a"].update({"edge_index": edges, "edge_weight": torch.arange(6.0)})
    data["b", "to", "a"].update({"edge_index": torch.tensor([[9, 2], [3, 0]])})
    return data


def test_version_1_still_opens():
    for budget in (None, "1MiB"):
        assert_same_data(load(FIXTURE, memory_budget=budget), fixture_data())


def test_an_example_writes_the_format_without_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "write_graph.py"))
    data = load("triangle")
    assert_same(data.edge_index, torch.tensor([[2, 0, 1], [0, 1, 2]]))
    assert_same(pn.propagate(data.x, data.edge_index), torch.eye(3)[[2, 0, 1]])


def test_a_system_that_cannot_read_a_graph_does_not_call_it_damaged(tmp_path, monkeypatch):
    pn.FeatureSlicedData.from_data(random_data()).save(tmp_path)
    monkeypatch.delattr("os.preadv")
    with pytest.raises(OSError, match="use WSL"):
        pn.FeatureSlicedData.load(tmp_path)
