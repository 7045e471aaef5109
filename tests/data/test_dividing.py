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
        ([torch.arange(11), torch.arange(11, 23)], "'partition' must .* not a list of parts"),
        ({}, "must be one tensor"),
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
        divided(data, memory_budget="1GiB", partition="metis")
    with pytest.raises(ValueError, match="leave out 'src'"):
        divided(pn.FeatureSlicedData.from_data(data), src=0)
    data.x.requires_grad_()
    with pytest.raises(ValueError, match="would miss its updates"):
        divided(data, partition=torch.arange(23) % 2)


@pytest.mark.ranks(2)
def test_a_negative_degree_is_an_error_on_every_rank():
    data = random_data()
    data.edge_weight[20] = -99
    placed, layer = divided(data), pn.parallelize(randomized(pyg.GCNConv(5, 3)))
    with pytest.raises(ValueError, match="Negative edge weights give node"):
        layer(placed.x, placed.edge_index, placed.edge_weight)


@pytest.mark.ranks(2)
def test_a_rank_without_edges_follows_new_weights():
    data, layer = random_data(), randomized(pyg.GCNConv(5, 3))
    data.edge_index[1] = 0
    placed, ours = divided(data), pn.parallelize(copy.deepcopy(layer))
    assert 0 in on_all_ranks(len(placed.edge_weight.local()))
    for _ in range(3):
        out = ours(placed.x, placed.edge_index, placed.edge_weight)
        assert_same(out, layer(data.x, data.edge_index, data.edge_weight))
        for each in (data, placed):
            each.edge_weight = each.edge_weight * 2


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("ignore:Code reads")
@pytest.mark.parametrize("kind", [pyg.GATConv, pyg.GATv2Conv])
def test_loops_are_filled_as_in_pyg_against_the_flow(kind):
    data = random_data()
    data.edge_attr = torch.randn(90, 3, **DOUBLE)
    layer = randomized(kind(5, 2, edge_dim=3, flow="target_to_source"))
    placed, ours = (
        divided(data, partition=torch.arange(23) % 3),
        pn.parallelize(copy.deepcopy(layer)),
    )
    out = ours(placed.x, placed.edge_index, placed.edge_attr)
    expected = layer(data.x, data.edge_index, data.edge_attr)
    assert_same(out.local(), expected[rank() :: 3])
    for result in (out, expected):
        result.square().sum().backward()
    for found, wanted in zip(ours.parameters(), layer.parameters(), strict=True):
        assert_same(found.grad, wanted.grad)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_seed_drops_the_same_edges_whether_or_not_they_are_divided():
    data, layer = random_data(), pn.parallelize(randomized(pyg.GATConv(5, 2, dropout=0.5)))

    def draws(placed):
        torch.manual_seed(1)
        x, graph = placed.x, placed.edge_index
        out, (_, weights) = layer(x, graph, return_attention_weights=True)
        bipartite = layer((torch.cat([x, x]), x), graph)
        on_edges = torch.dropout(placed.edge_weight, 0.5, True), torch.rand_like(placed.edge_weight)
        return out.full(), weights, bipartite.full(), *on_edges

    wanted = draws(pn.FeatureSlicedData.from_data(data))
    for found, expected in zip(draws(divided(data)), wanted, strict=True):
        assert_same(found, expected)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_plan_for_rows_takes_a_receptive_field_and_features_that_learn():
    data, layer = random_data(), randomized(pyg.GCNConv(5, 3))
    plan = pn.make_plan(layer, data, strategy="rows", hardware=RATES)
    ours, expected = pn.parallelize(copy.deepcopy(layer)), layer(data.x, data.edge_index)
    field, positions = plan.place(data).receptive_field(torch.arange(3), 1)
    field = plan.place(field)
    assert_same(ours(field.x, field.edge_index)[positions], expected[:3])

    data.edge_index[1] //= 2  # Ranges by edges now differ from even ones.
    data.x.requires_grad_()
    placed = plan.place(pn.FeatureSlicedData.from_data(data))
    (wanted,) = torch.autograd.grad(layer(data.x, data.edge_index).square().sum(), data.x)
    ours(placed.x, placed.edge_index).square().sum().backward()
    assert_same(data.x.grad, wanted)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sparse_matrix_is_made_of_divided_edges():
    data = random_data()
    matrices = [
        torch.sparse_coo_tensor(each.edge_index, each.edge_weight, (23, 23)).to_dense()
        for each in (divided(data), data)
    ]
    assert_same(*matrices)


def test_a_grid_must_multiply_to_the_ranks():
    options = {"strategy": "grid", "world_size": 8, "hardware": RATES}
    with pytest.raises(ValueError, match=r"9.*8.*grid=\(\d, \d\)"):
        pn.make_plan(pyg.GCNConv(5, 3).double(), random_data(), grid=(3, 3), **options)
