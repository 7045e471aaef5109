"""torch.compile, autocast, inference mode, explanations and DistributedDataParallel."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_geometric import nn as pyg
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import pyg_neutron as pn

from support import (
    DOUBLE,
    assert_same,
    assert_same_gradients,
    cuda_code,
    divide,
    random_data,
    randomized,
    rank,
    size,
    whole,
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = pyg.GCNConv(5, 6), nn.BatchNorm1d(6)
        self.second, self.third = pyg.GATv2Conv(6, 2, heads=2), pyg.SAGEConv(4, 4)
        self.last = nn.Linear(4, 3)

    def forward(self, x, edge_index):
        x = self.norm(self.first(x, edge_index)).relu()
        x = F.elu(self.second(x, edge_index))
        return self.last(x + self.third(x, edge_index).tanh())


def pair(make=Net):
    reference = randomized(make())
    return pn.parallelize(copy.deepcopy(reference)), reference


def loss(model, data):
    return F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])


def assert_same_steps(step, ours, reference, data, given, reference_step=loss):
    for _ in range(2):
        losses = []
        for run, model, inputs in ((step, ours, given), (reference_step, reference, data)):
            model.zero_grad()
            losses.append(run(model, inputs))
            losses[-1].backward()
        if reference_step is loss:
            assert_same(*losses)
        assert_same_gradients(ours, reference)
        for model in (ours, reference):
            torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.ranks(2)
def test_compile():
    """The model on plain tensors, which are compiled between the layers, then a whole step."""
    torch.compiler.reset()
    data, (ours, reference), graphs = random_data(), pair(), []
    aot_eager = torch._dynamo.lookup_backend("aot_eager")  # Inductor, less its C++ compiler.

    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    compiled = torch.compile(ours, backend=backend)
    assert_same_steps(loss, compiled, reference, data, data)
    assert graphs
    sliced = pn.FeatureSlicedData.from_data(data)
    assert_same_steps(torch.compile(loss, backend=backend), ours, reference, data, sliced)


@pytest.mark.ranks(2)
def test_compile_leaves_the_rest_of_the_package_alone():
    torch.compiler.reset()
    data, table = random_data(), pn.NodeEmbedding(23, 5).double()
    chain = pn.DecoupledSequential(pyg.GCNConv(5, 4), nn.ReLU(), pyg.GCNConv(4, 3), recompute=True)
    cheb = pn.parallelize(pyg.ChebConv(3, 2, 2).double())
    chain.double()

    def step(x, edge_index):
        x = F.dropout(pn.propagate(x + table(), edge_index, reduce="max"), 0.3)
        out = cheb(chain(x, edge_index), edge_index)
        return out.full().sin().sum() + out.mean(0).square().sum()

    results = []
    for run in (torch.compile(step, backend="aot_eager"), step):
        torch.manual_seed(1)
        value = run(divide(data.x), pn.Graph(data.edge_index))
        results.append((value, torch.autograd.grad(value, [table.weight, chain[0].lin.weight])))
    assert_same(results[0], (results[1][0], [whole(grad) for grad in results[1][1]]))


def test_a_single_graph_is_refused_and_export_uses_pyg_s_code():
    torch.compiler.reset()
    data, (ours, reference) = random_data(), pair(lambda: pyg.GraphSAGE(5, 4, 2))
    with pytest.raises(Exception, match="pyg_neutron runs its own kernels"):
        torch.compile(ours, backend="eager", fullgraph=True)(data.x, data.edge_index)
    exported = torch.export.export(ours, (data.x, data.edge_index), strict=False).module()
    other = data.edge_index.roll(1, 0)
    assert_same(exported(-data.x, other), reference(-data.x, other))


LAYERS = [
    lambda: pyg.GCNConv(5, 8),
    lambda: pyg.GCNConv(5, 2),
    lambda: pyg.GATConv(5, 2, heads=2),
    lambda: pyg.GATv2Conv(5, 3),
    lambda: pyg.SAGEConv(5, 3),
    lambda: pyg.SAGEConv(5, 3, "max"),
    lambda: pyg.GraphConv(5, 3),
    lambda: pyg.GINConv(nn.Linear(5, 3)),
    lambda: pyg.SGConv(5, 3, K=2),
    lambda: pyg.APPNP(2, 0.1),
    lambda: pyg.LGConv(),
    lambda: pyg.ChebConv(5, 3, 2),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("code", [nullcontext, cuda_code])
def test_autocast_gives_pyg_s_types_and_values(dtype, code):
    data, tol = random_data(), 16 * torch.finfo(dtype).eps
    for make in LAYERS:
        for kind in (torch.float32, dtype):  # The second is what an earlier Linear would give.
            reference, results = make(), []
            ours, x = pn.parallelize(copy.deepcopy(reference)), data.x.to(dtype).to(kind)
            for model, given in ((ours, divide(x)), (reference, x.clone())):
                with code():
                    with torch.autocast("cpu", dtype):
                        out = model(given.requires_grad_(), data.edge_index)
                    results.append((out, *torch.autograd.grad(out.float().mean(1).sum(), given)))
            torch.testing.assert_close(
                *([whole(x) for x in result] for result in results),
                rtol=tol,
                atol=tol,
                msg=lambda text, what=(reference, kind): f"{what}: {text}",
            )


@pytest.mark.ranks(2)
def test_a_gradient_scaler_skips_the_same_steps_on_all_ranks():
    """Only rank 0's rows of the table get an infinite gradient."""
    table, scaler = pn.NodeEmbedding(4, 1), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer, start = torch.optim.SGD(table.parameters(), 1.0), table().detach().full()
    for first in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((table() * torch.tensor([[first], [1], [1], [1]])).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0
    assert_same(table(), start - 1, 1e-6)


@pytest.mark.ranks(1, 2)
def test_training_after_inference_mode():
    data, (ours, reference) = random_data(), pair()
    sliced = pn.FeatureSlicedData.from_data(data)
    for make in [*LAYERS, lambda: pyg.GCNConv(5, 3, cached=True)]:
        conv, stock = pair(make)
        with torch.inference_mode():
            expected = stock(data.x, data.edge_index)
            assert_same(conv(sliced.x, sliced.edge_index), expected)
            assert_same(conv(sliced.x * 1, sliced.edge_index.clone()), expected)
        x = divide(data.x).requires_grad_()
        conv(x, sliced.edge_index).sum().backward()
        assert x.grad is not None
    with torch.inference_mode():
        assert_same(loss(ours.eval(), sliced), loss(reference.eval(), data))
    assert_same_steps(loss, ours.train(), reference.train(), data, sliced)


@pytest.mark.ranks(1, 2)
def test_edge_masks_are_honoured(ranks):
    data = random_data()
    pn.TPGCNConv(1, 1), copy.deepcopy(pair()[0])  # Either makes PyG generate code for our class.
    for make in LAYERS[:-1]:
        results = []
        for model, x in zip(pair(make), (divide(data.x), data.x), strict=True):
            mask = torch.linspace(-2, 2, 90, **DOUBLE).requires_grad_()
            unmasked = whole(model(x, data.edge_index))
            set_masks(model, mask, data.edge_index)
            try:
                out = model(x, data.edge_index)
            except AssertionError:  # PyG cannot match the mask with some graphs' self-loops.
                results.append([])
                continue
            assert not torch.allclose(whole(out), unmasked)
            results.append((out, torch.autograd.grad(out.sin().sum(), mask)))
            clear_masks(model)
            assert_same(model(x, data.edge_index), unmasked)
        assert_same(*results)


def explained(model, algorithm, x, edge_index, **options):
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    torch.manual_seed(1)
    explainer = Explainer(model, algorithm, "model", config, edge_mask_type="object", **options)
    found = explainer(x, edge_index, index=3)
    return [found.edge_mask, *([found.node_mask] if options else [])]


@pytest.mark.ranks(1, 2)
def test_explainers(ranks):
    data, (ours, reference) = random_data(), pair()
    ours, reference, x = ours.float(), reference.float(), data.x.float()
    index = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
    for make, options in [
        (lambda: GNNExplainer(epochs=3), {"node_mask_type": "attributes"}),
        (AttentionExplainer, {}),
    ]:
        expected = explained(reference, make(), x, index, **options)
        assert expected[0].std() > 0
        for given in (x, divide(x)):
            assert_same(explained(ours, make(), given, index, **options), expected, 1e-4)


def test_a_decoupled_model_refuses_edge_masks():
    data, chain = random_data(), [pyg.GCNConv(5, 4), nn.ReLU(), pyg.GCNConv(4, 3)]
    index = data.edge_index[:, data.edge_index[0] != data.edge_index[1]]
    with pytest.raises(ValueError, match="explanation"):
        explained(
            pn.DecoupledSequential(*copy.deepcopy(chain)), GNNExplainer(1), data.x.float(), index
        )
    layered = pn.DecoupledSequential(*copy.deepcopy(chain), reorder=False)
    stock = pyg.Sequential("x, e", [(chain[0], "x, e -> x"), chain[1], (chain[2], "x, e -> x")])
    assert_same(
        *(explained(m, GNNExplainer(2), data.x.float(), index) for m in (layered, stock)), 1e-4
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "option", [None, "find_unused_parameters", "gradient_as_bucket_view", "static_graph"]
)
@pytest.mark.parametrize("inside", [True, False])
def test_distributed_data_parallel(option, inside):
    """Around a parallelized model or inside one, with a different loss on each rank."""
    data, reference = random_data(), randomized(Net())
    ours, options = copy.deepcopy(reference), {option: True} if option else {}
    if inside:
        ours = pn.parallelize(DistributedDataParallel(ours, **options))
    else:
        ours = DistributedDataParallel(pn.parallelize(ours), **options)

    def own(model, data, ranks=None):
        out, ranks = model(data.x, data.edge_index), ranks or [rank()]
        return sum(out[torch.arange(r, 9 + r)].square().mean() for r in ranks) / len(ranks)

    def mean(model, data):
        return own(model, data, range(size()))

    assert_same_steps(own, ours, reference, data, pn.FeatureSlicedData.from_data(data), mean)


@pytest.mark.ranks(2)
def test_distributed_data_parallel_with_a_graph_for_each_rank():
    graphs = [random_data(9 + r) for r in range(size())]
    ours, reference = pair(lambda: pyg.GCN(5, 4, 2, 3))
    ours = DistributedDataParallel(ours, gradient_as_bucket_view=True)

    def mean(model, graphs):
        return sum(loss(model, data) for data in graphs) / len(graphs)

    assert_same_steps(loss, ours, reference, graphs, graphs[rank()], mean)


@pytest.mark.ranks(2)
def test_distributed_data_parallel_refuses_a_divided_table():
    with pytest.raises(TypeError, match=r"DistributedDataParallel.*parallelize"):
        DistributedDataParallel(
            pn.parallelize(nn.ModuleList([nn.Linear(1, 1), pn.NodeEmbedding(5, 2)]))
        )
