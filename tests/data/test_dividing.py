"""`divide_edges=True`, from memory and from a saved graph, with and without a partition."""

import copy
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import grid

import pyg_neutron as pn
from pyg_neutron.data import partitions

from support import (
    DOUBLE,
    assert_same,
    bytes_to_others,
    on_all_ranks,
    random_data,
    randomized,
    rank,
    size,
)

RATES = {"dense": 1e13, "memory": 1e12, "exchange": 1e11}
needs_metis = pytest.mark.skipif(find_spec("pymetis") is None, reason="needs pymetis")


def divided(data, **options):
    return pn.FeatureSlicedData.from_data(data, divide_edges=True, **options)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("is_partitioned", [False, True])
def test_a_saved_graph_loads_divided_and_saves_as_it_was(tmp_path, is_partitioned):
    data, layer = random_data(), randomized(pyg.GCNConv(5, 3))
    owners = torch.randint(size(), (23,)) if is_partitioned else None
    divided(data, partition=owners).save(tmp_path / "graph")
    whole = pn.FeatureSlicedData.load(tmp_path / "graph")
    for key, x in data.items():
        assert_same(whole[key], x, tol=0)

    loaded = pn.FeatureSlicedData.load(tmp_path / "graph", divide_edges=True, partition=owners)
    out = pn.parallelize(copy.deepcopy(layer))(loaded.x, loaded.edge_index, loaded.edge_weight)
    assert_same(out, layer(data.x, data.edge_index, data.edge_weight))
    if is_partitioned and size() > 1:
        assert_same(loaded.x.local(), data.x[owners == rank()], tol=0)
        assert_same(
            loaded.edge_weight.local(), data.edge_weight[owners[data.edge_index[1]] == rank()]
        )


@pytest.mark.ranks(3)
def test_ranges_are_balanced_by_edges():
    data = random_data(nodes=300, edges=6000)
    data.edge_index[1] = (torch.rand(6000) ** 2 * 300).long()
    counts = on_all_ranks(len(divided(data).edge_weight.local()))
    assert sum(counts) == 6000 and max(counts) < 2200


@pytest.mark.ranks(2)
def test_code_that_reads_the_edges_gets_them_in_the_user_s_order():
    data = random_data()
    placed = divided(data, partition=torch.arange(23) % 2)
    with pytest.warns(UserWarning, match="every rank now holds its 90 edges"):
        assert torch.equal(placed.edge_index.flip(0), data.edge_index.flip(0))


@pytest.mark.ranks(2)
def test_predictions_are_written_in_the_user_s_order(tmp_path):
    data = random_data()
    placed = divided(data, partition=torch.arange(23) % 2)
    placed.write_table(tmp_path / "divided.csv", label=placed.y)
    pn.FeatureSlicedData.from_data(data).write_table(tmp_path / "ranges.csv", label=data.y)
    assert (tmp_path / "divided.csv").read_text() == (tmp_path / "ranges.csv").read_text()


@needs_metis
@pytest.mark.ranks(4)
def test_on_a_partitioned_mesh_only_the_borders_travel():
    edge_index = torch.randperm(10_000)[grid(100, 100)[0]]
    data = Data(torch.randn(10_000, 32, **DOUBLE), edge_index)
    model, results, counts = pn.TPGCNConv(32, 32).double(), [], []
    for placed in (pn.FeatureSlicedData.from_data(data), divided(data, partition="metis")):
        x = placed.x.requires_grad_()
        model(x, placed.edge_index)
        with bytes_to_others() as sent:
            results.append(model(x, placed.edge_index))
        counts.append(sum(on_all_ranks(sum(sent))))
    assert_same(results[1], results[0].full())
    assert counts[1] < counts[0] / 10


@pytest.mark.ranks(2)
def test_bad_input_names_the_numbers_and_what_works():
    data = random_data()
    for partition, message in [
        (torch.zeros(22, dtype=torch.long), r"each of the 23 nodes.*\[22\]"),
        (torch.zeros(23), "integer rank.*float32"),
        (torch.arange(23) % 4, r"node 2 on rank 2.*0 to 1.*Start 4 ranks.*partition \* 2 // 4"),
        (torch.full((23,), rank()), "the ranks differ in the partition"),
        ("scotch", "'metis', or a tensor"),
    ]:
        with pytest.raises(ValueError, match=message):
            divided(data, partition=partition)
    with (
        mock.patch.object(partitions, "find_spec", lambda name: None),
        pytest.raises(ValueError, match=r"pip install pymetis.*or no partition"),
    ):
        divided(data, partition="metis")
    with pytest.raises(ValueError, match="divide_edges=True"):
        pn.FeatureSlicedData.from_data(data, partition=torch.zeros(23, dtype=torch.long))
    with pytest.raises(ValueError, match="memory_budget"):
        divided(data, memory_budget="1GiB")


def test_a_grid_must_multiply_to_the_ranks():
    options = {"strategy": "grid", "world_size": 8, "hardware": RATES}
    with pytest.raises(ValueError, match=r"9.*8.*grid=\(\d, \d\)"):
        pn.make_plan(pyg.GCNConv(5, 3).double(), random_data(), grid=(3, 3), **options)
