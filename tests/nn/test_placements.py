"""Task and hybrid placements against single-process PyG."""

import copy
import gc
import pickle
import random
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import dropout_edge

import pyg_neutron as pn
from pyg_neutron.data.placing import place
from pyg_neutron.distributed.placement import Placement
from pyg_neutron.engine import pending
from pyg_neutron.engine.schedule import Schedule
from pyg_neutron.tensor import layout_of

from support import (
    DOUBLE,
    assert_equal_on_all_ranks,
    assert_same,
    assert_same_gradients,
    counting_products,
    cuda_code,
    needs_interpreter,
    random_data,
    randomized,
    rank,
    size,
    traffic,
)


def placements(**options):
    """The paper's three: several tasks a rank, one task a rank, and groups."""
    shapes = {
        2: [(1, "task")],
        3: [(1, "hybrid"), (2, "hybrid"), (2, "task")],
        4: [(2, "hybrid"), (2, "task")],
    }
    return [Placement(size(), first, strategy=name, **options) for first, name in shapes[size()]]


class Layered(nn.Module):
    """A chain in plain PyG, which is also a model that the pipeline cannot see into."""

    def __init__(self, *modules):
        super().__init__()
        self.chain = nn.ModuleList(modules)

    def forward(self, x, *graph):
        for module in self.chain:
            x = module(x, *graph) if isinstance(module, pyg.MessagePassing) else module(x)
        return x


def step(model, data, *keys, learned=()):
    """One forward and backward. Gives the output and the gradients of the `learned` attributes."""
    inputs = {key: data[key] for key in ("x", "edge_index", *keys)}
    inputs.update({key: data[key].detach().requires_grad_() for key in learned})
    model.zero_grad()
    out = model(*inputs.values())
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    loss.backward()
    return out, loss, [inputs[key].grad for key in learned]


def compare(reference, model, data, placement, *keys, learned=("x",)):
    placed = place(data, placement)
    model = pn.parallelize(copy.deepcopy(model))
    actual = step(model, placed, *keys, learned=learned)
    assert_same(actual, step(reference, data, *keys, learned=learned), what=str(placement))
    assert_same_gradients(model, reference)
    assert actual[0].local().size(0) == 0 or rank() in placement.holders
    return placed


def counting_chains():
    return mock.patch.object(pending, "Chain", wraps=pending.Chain)


CHAINS = {
    "gcn": lambda: [
        pyg.GCNConv(5, 4, bias=False),
        pyg.GCNConv(4, 7),
        nn.LayerNorm(7),
        nn.ReLU(inplace=True),
        pyg.GCNConv(7, 3, flow="target_to_source", cached=True),
    ],
    "attention": lambda: [
        pyg.GATv2Conv(5, 3, heads=2),
        nn.ELU(),
        pyg.GATConv(6, 2, heads=4, add_self_loops=False),
        pyg.GATv2Conv(8, 3, heads=2, concat=False, share_weights=True),
    ],
}


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("kind", CHAINS)
def test_a_layered_chain_is_one_pipeline_that_matches_pyg(kind):
    data, reference = random_data(), randomized(Layered(*CHAINS[kind]()))
    for at, placement in enumerate(placements(num_chunks=3)):
        chain = copy.deepcopy(reference).chain
        model = pn.DecoupledSequential(*chain, reorder=False, recompute=(at + size()) % 2 == 1)
        with counting_chains() as chains:
            placed = compare(reference, model, data, placement)
        assert chains.call_count == 1 and placed.edge_index._index is None


class Decoupled(nn.Module):
    """The decoupled model, written out with PyG's layers."""

    def __init__(self, first, norm, last):
        super().__init__()
        self.first, self.norm, self.last = first, norm, last

    def forward(self, x, edge_index):
        h = self.norm(self.first.lin(x) + self.first.bias).relu()
        if isinstance(self.last, pyg.GCNConv):
            return pyg.APPNP(3, 0.2)(self.last.lin(h), edge_index) + self.last.bias
        _, ((source, target), alpha) = self.last(h, edge_index, return_attention_weights=True)
        z = start = self.last.lin_l(h).view(len(h), self.last.heads, -1)
        for _ in range(3):
            z = torch.zeros_like(z).index_add(0, target, alpha[..., None] * z[source])
            z = 0.8 * z + 0.2 * start
        return z.flatten(1) + self.last.bias


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("attends", [False, True])
def test_a_decoupled_chain_matches_its_definition(attends):
    data = random_data()
    for at, placement in enumerate(placements(pipeline=size() != 3)):
        last = pyg.GATv2Conv(6, 2, heads=2) if attends else pyg.GCNConv(6, 3)
        norm = nn.BatchNorm1d(6) if at == size() % 2 else nn.Tanh()
        reference = randomized(Decoupled(pyg.GCNConv(5, 6), norm, last))
        first, norm, last = copy.deepcopy(reference).children()
        model = pn.DecoupledSequential(
            first, norm, torch.relu, last, hops=3, teleport=0.2, recompute=size() != 3
        )
        compare(reference, model, data, placement, learned=())


class Mixed(nn.Module):
    """Every kind of P task, with a residual and batch norm, outside any container."""

    def __init__(self):
        super().__init__()
        self.gcn, self.sage = pyg.GCNConv(5, 4), pyg.SAGEConv(4, 4, aggr="max")
        self.norm, self.appnp = pyg.BatchNorm(4), pyg.APPNP(2, 0.1)
        self.gat = pyg.GATv2Conv(4, 2, heads=2, edge_dim=1)
        self.rgcn, self.out = pyg.RGCNConv(4, 4, 2), pyg.GATConv(4, 3)

    def forward(self, x, edge_index, edge_weight, edge_type):
        x = self.norm(self.gcn(x, edge_index, edge_weight))
        x = self.appnp(x + self.sage(x, edge_index), edge_index)
        x = self.rgcn(self.gat(x, edge_index, edge_weight), edge_index, edge_type)
        return self.out(x, edge_index)


@pytest.mark.ranks(2, 3, 4)
def test_any_model_is_right_and_the_edges_stay_on_the_p_ranks():
    data, reference = random_data(), randomized(Mixed())
    data.edge_type = torch.randint(2, (data.num_edges,))
    keys = ("edge_weight", "edge_type")
    placed = compare(reference, reference, data, placements()[0], *keys, learned=("x", keys[0]))
    assert placed.edge_index._index is None


@pytest.mark.ranks(3)
@pytest.mark.parametrize("scores", ["nodes", "channels"])
def test_a_p_group_divides_scores_as_asked_and_sends_the_t_rank_none(scores):
    data = random_data(edges=2000)
    reference = randomized(Layered(pyg.GATv2Conv(5, 3, heads=2, edge_dim=1)))
    model = pn.DecoupledSequential(*copy.deepcopy(reference).chain)
    placement = Placement(3, 1, scores=scores)
    placed = compare(reference, model, data, placement, "edge_weight", learned=["edge_weight"])
    with traffic() as sent, torch.no_grad():
        model(placed.x, placed.edge_index, placed.edge_weight)
    per_edge = sum(nbytes > 1800 * 2 * 8 for nbytes in sent)  # Scores, and then weights.
    assert per_edge <= (0 if rank() == 0 else 1 if scores == "nodes" else 2)
    assert rank() == 0 or scores == "nodes" or per_edge >= 1


class Foreign(nn.Module):
    """Reads the edges in three ways."""

    def __init__(self):
        super().__init__()
        self.cheb, self.gcn, self.gat = pyg.ChebConv(5, 4, 2), pyg.GCNConv(4, 4), pyg.GATConv(4, 3)

    def forward(self, x, edge_index):
        torch.manual_seed(1)
        x = self.gcn(self.cheb(x, edge_index), dropout_edge(edge_index, 0.3)[0])
        x, (index, alpha) = self.gat(x, edge_index, return_attention_weights=True)
        return x * (alpha[:, 0] * index[0]).mean()


@pytest.mark.ranks(3)
def test_code_that_reads_the_edges_gets_them():
    data, reference = random_data(), randomized(Foreign())
    with pytest.warns(UserWarning, match="every rank now holds its 90 edges"):
        placed = compare(reference, reference, data, Placement(3, 1))
    layer = pn.parallelize(copy.deepcopy(reference.gcn))
    x = place(Data(x=data.x[:, :4]), Placement(3, 1)).x
    placed.edge_index[0, :9] = data.edge_index[0, :9] = 0
    assert_same(layer(x, placed.edge_index), reference.gcn(data.x[:, :4], data.edge_index))


@pytest.mark.ranks(2)
def test_no_copy_of_the_stand_in_loses_the_edges():
    data = random_data()
    for convert in (pn.Graph, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            graph = convert(place(data, Placement(2, 1)).edge_index)
            assert torch.equal(graph, data.edge_index)
    placed = place(data, Placement(2, 1))
    back = place(placed, None)
    assert back.x.local().size(0) in (11, 12) and torch.equal(back.edge_index, data.edge_index)
    layer = pn.TPGCNConv(5, 3, cached=True).double()
    out = layer(placed.x, placed.edge_index).full()
    with pytest.raises(ValueError, match="only the P ranks hold"):
        layer(placed.x.full()[None], data.edge_index)
    assert_same(copy.deepcopy(layer)(data.x, data.edge_index), out)
    assert_same(layer(back.x, back.edge_index), out)
    layer.reset_parameters()
    layer(placed.x, placed.edge_index, placed.edge_weight)
    with pytest.raises(ValueError, match="cached=True keeps a graph that was placed"):
        layer(back.x, back.edge_index, back.edge_weight)


def held_bytes(run):
    """The sizes of the tensors' memory that `run` adds, while its result lives."""

    def storages():
        gc.collect()
        found = [x for x in gc.get_objects() if type(x) is torch.Tensor]
        dense = [x.untyped_storage() for x in found if x.layout == torch.strided]
        return {x.data_ptr(): x for x in dense}

    before, result = storages(), run()
    sizes = [x.nbytes() for at, x in storages().items() if at not in before]
    del result
    return sizes


@pytest.mark.ranks(4)
def test_t_ranks_hold_no_edges_and_p_ranks_no_features_or_activations():
    nodes, edges, width = 200, 20_000, 48
    data = random_data(nodes, edges, features=width)
    del data.edge_weight
    layers = [pyg.GCNConv(width, width), nn.ReLU(), pyg.GCNConv(width, width)]
    model = pn.parallelize(pn.DecoupledSequential(*layers, reorder=False).double())

    def run():
        placed = place(data, Placement(4, 2))
        assert placed.x.local().size(0) == placed.y.local().size(0) == (100 if rank() < 2 else 0)
        return placed, model(placed.x, placed.edge_index)

    sizes = held_bytes(run)
    rows_or_columns = nodes * width // 2 * 8
    if rank() < 2:
        assert max(sizes) == rows_or_columns < edges * 4
    else:
        assert {nbytes for nbytes in sizes if nbytes >= rows_or_columns / 2} == {edges * 4}


@pytest.mark.ranks(2)
def test_with_recomputation_no_rank_keeps_an_activation_or_a_cut_copy_of_the_edges():
    nodes, edges, width = 200, 20_000, 48
    data = place(random_data(nodes, edges, features=width), Placement(2, 1, num_chunks=2))

    def large(recompute):
        layers = [pyg.GCNConv(width, width), nn.ReLU(), pyg.GCNConv(width, width)]
        model = pn.parallelize(pn.DecoupledSequential(*layers, recompute=recompute).double())
        sizes = held_bytes(lambda: model(data.x, data.edge_index))
        return [nbytes for nbytes in sizes if nbytes >= nodes * width // 2 * 8]

    result, transpose = nodes * width * 8, edges * 4
    assert large(True) == [transpose if rank() else result]
    assert len(large(False)) > 1 - rank()


@pytest.mark.ranks(4)
def test_with_a_rank_for_each_task_each_runs_one():
    data = place(random_data(), Placement(4, 2, strategy="task"))
    model = pn.DecoupledSequential(pyg.GCNConv(5, 4), pyg.GCNConv(4, 3), reorder=False).double()
    with counting_products() as widths:
        model(data.x, data.edge_index)
    assert set(widths) == [set(), set(), {4}, {3}][rank()]


@pytest.mark.ranks(3)
def test_training_with_dropout_equals_that_of_the_tensor_strategy():
    data, results = random_data(), []
    modules = [nn.Dropout(0.3), pyg.GATv2Conv(-1, 2, heads=2, dropout=0.4), nn.BatchNorm1d(4)]
    modules += [nn.Dropout(0.3), pyg.SAGEConv(4, 4), pyg.GATConv(4, 3, dropout=0.2)]
    for placement in (None, Placement(3, 1), Placement(3, 2, strategy="task")):
        torch.manual_seed(1)
        model = pn.DecoupledSequential(*copy.deepcopy(modules), reorder=False).double()
        model, placed = pn.parallelize(model), place(data, placement)
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(2):
            losses.append(step(model, placed)[1])
            optimizer.step()
        results.append([*losses, *model.state_dict().values(), torch.rand(1)])
        assert_equal_on_all_ranks(results[-1])
        assert_same(results[-1], results[0])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("attends", [False, True])
def test_the_approximate_pipeline_drops_just_the_edges_from_later_subgraphs(attends):
    data, orders = random_data(nodes=40, edges=200), []
    keys = [] if attends else ["edge_weight"]
    layer = randomized(pyg.GATv2Conv(5, 2, heads=2) if attends else pyg.GCNConv(5, 3))
    model = pn.parallelize(pn.DecoupledSequential(copy.deepcopy(layer)))
    for first in (1, 2):
        placed = place(data, Placement(3, first, approximate_subgraphs=3))
        with counting_chains() as chains:
            actual = step(model, placed, *keys)
        orders.append(chains.call_args[0][-1].chunk_of_nodes())
        index, weight = pyg.conv.gcn_conv.gcn_norm(data.edge_index, data.edge_weight, 40)
        kept = orders[-1][index[0]] <= orders[-1][index[1]]
        assert 0.5 < kept.float().mean() < 0.9
        thin = Data(**{**data.to_dict(), "edge_index": index[:, kept], "edge_weight": weight[kept]})
        with mock.patch.object(layer, "normalize", False, create=True):
            assert_same(actual, step(layer, thin, *keys))
        assert_same_gradients(model, layer)
    rows = layout_of(placed.x)
    assert Schedule.of(rows, True).chunks != Schedule.of(rows, True).chunks
    assert_same(model.eval()(placed.x, placed.edge_index), layer(data.x, data.edge_index))


@pytest.mark.ranks(3, 4)
def test_random_chains_on_tiny_graphs():
    for seed in range(4):
        choice = random.Random(seed + 10 * size())
        widths = [choice.randint(1, 4) for _ in range(3)]
        data = random_data(choice.randint(1, 7), choice.randint(0, 12), widths[0], widths[2])
        kinds = [choice.choice([pyg.GCNConv, pyg.GATConv, pyg.GATv2Conv]) for _ in range(2)]
        reference = randomized(Layered(kinds[0](*widths[:2]), nn.Tanh(), kinds[1](*widths[1:])))
        reference.chain[0].requires_grad_(seed != 1)
        model = pn.DecoupledSequential(*copy.deepcopy(reference).chain, reorder=False)
        options = {"num_chunks": choice.randint(1, 9), "pipeline": seed != 2}
        compare(reference, model, data, choice.choice(placements(**options)), learned=())


@needs_interpreter
@pytest.mark.ranks(2)
def test_the_pipeline_runs_attention_in_one_pass():
    data = random_data(6, 14)
    reference = randomized(Layered(pyg.GATv2Conv(5, 2), nn.ELU(), pyg.GATConv(2, 3)))
    model = pn.DecoupledSequential(*copy.deepcopy(reference).chain, reorder=False)
    with cuda_code(triton=True), mock.patch("pyg_neutron.ops.attention.InPhases", None):
        compare(reference, model, data, Placement(2, 1, num_chunks=2))


@pytest.mark.ranks(2)
def test_backward_twice_checkpointing_half_types_and_the_cuda_products():
    data, reference = random_data(), randomized(Layered(*CHAINS["gcn"]()))
    model = pn.DecoupledSequential(*copy.deepcopy(reference).chain, reorder=False)
    with cuda_code():
        placed = compare(reference, model, data, Placement(2, 1), "edge_weight")
    model[-1].cached = reference.chain[-1].cached = False
    model[-1]._cached_edge_index = reference.chain[-1]._cached_edge_index = None

    reference.zero_grad()
    expected = reference(data.x, data.edge_index)
    (3 * expected.sum()).backward()
    loss = pn.parallelize(model)(placed.x, placed.edge_index).sum()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(loss, model[0].lin.weight, create_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()
    checkpoint(model, placed.x, placed.edge_index, use_reentrant=False).sum().backward()
    assert_same_gradients(model, reference)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()

    with torch.autocast("cpu", torch.bfloat16):
        out = model.float()(placed.x.float(), placed.edge_index)
    out.sum().backward()
    assert_same(out.double(), expected, tol=0.1)


@pytest.mark.ranks(2)
def test_an_embedding_and_a_bipartite_graph_follow_the_plan():
    data = HeteroData()
    data["a"].x, data["b"].num_nodes = torch.randn(7, 3, **DOUBLE), 5
    data["a", "b"].edge_index = torch.stack([torch.randint(7, (20,)), torch.randint(5, (20,))])
    model = nn.ModuleList([pn.NodeEmbedding(5, 3), pyg.SAGEConv(3, 2)]).double()
    table, reference = model[0].weight.full().detach().requires_grad_(), copy.deepcopy(model[1])
    plan, weight = SimpleNamespace(placement=Placement(2, 1), _check=mock.Mock()), model[0].weight
    pn.parallelize(model, plan)
    plan._check.assert_called_once()
    assert model[0].weight is weight and len(weight.local()) == (0 if rank() else 5)

    placed = place(data, plan.placement)
    out = model[1]((placed["a"].x, model[0]()), placed["a", "b"].edge_index)
    expected = reference((data["a"].x, table), data["a", "b"].edge_index)
    out.square().sum().backward(), expected.square().sum().backward()
    assert_same([out, weight.grad], [expected, table.grad])
    assert placed["a", "b"].edge_index._index is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 1, None, "task"), "needs 2 ranks or more.*there is 1. Use strategy='tensor'"),
        ((4, 2, 3), "2 ranks for T tasks and 3 for P tasks make 5, but there are 4.*2 for P"),
        ((4, 4), "leaves no rank of 4 for P tasks.*3 for T and 1 for P"),
        ((4, 0), "leaves no rank of 4 for T tasks.*1 for T and 3 for P"),
        ((6, 2, 4, "hybrid", 3), "do not divide into 3 stages.*stages=2"),
        ((2, 1, 1, "hybrid", 1, 0), "'num_chunks' must be a positive integer"),
        ((2, 1, 1, "pipeline"), "'strategy' must be one of task, hybrid"),
    ],
)
def test_an_impossible_placement_names_the_nearest_that_works(arguments, message):
    with pytest.raises(ValueError, match=message):
        Placement(*arguments)


@pytest.mark.ranks(2)
def test_bad_input_fails_on_every_rank():
    data = random_data()
    with pytest.raises(ValueError, match="is for 4 ranks, but there are 2"):
        place(data, Placement(4, 2))
    with pytest.raises(ValueError, match="the ranks differ in the placement"):
        place(data, Placement(2, 1, num_chunks=2 + rank()))
    placed = place(data, Placement(2, 1))
    model = pn.DecoupledSequential(pyg.GCNConv(5, 4), pyg.GCNConv(4, 3)).double()
    with pytest.raises(ValueError, match="each of the 90 edges"):
        model(placed.x, placed.edge_index, placed.edge_weight[1:])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(placed.x[:, :4], placed.edge_index)
    assert model(placed.x, placed.edge_index).shape == (23, 3)
