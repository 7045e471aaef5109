"""Users' own message functions, under every tier."""

import copy
import pickle
import random
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import degree, scatter, softmax, sort_edge_index

import pyg_neutron as pn

from support import (
    DOUBLE,
    FORMS,
    Arithmetic,
    assert_same,
    assert_same_gradients,
    compare_with_pyg,
    counting_products,
    divide,
    effort,
    in_blocks,
    in_form,
    on_all_ranks,
    partitioned,
    random_data,
    rank,
    size,
    whole,
)

WIDTH = 4


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def written(m, edit):
    m = m * 1
    edit(m)
    return m


def without_gradient(m):
    with torch.no_grad():
        scale = m.abs().sum(1, keepdim=True) + 1
    return m / scale


# Each takes the layer, the message so far as `[E, WIDTH]`, and the arguments of `message`.
ALONE = {
    "target": lambda s, m, a: m * a.x_i.tanh(),
    "difference": lambda s, m, a: a.x_i - m,
    "attributes": lambda s, m, a: m + s.lin(a.edge_attr),
    "weight": lambda s, m, a: a.edge_weight.view(-1, 1) * m,
    "mlp": lambda s, m, a: s.mlp(torch.cat([m, a.x_i], -1)),
    "layer norm": lambda s, m, a: F.layer_norm(m, (WIDTH,), eps=0.1),
    "heads": lambda s, m, a: m.reshape(-1, 2, 2).softmax(-1).transpose(1, 2).reshape(m.size(0), -1),
    "turned": lambda s, m, a: (s.lin.weight @ m.t()).T,
    "einsum": lambda s, m, a: torch.einsum("ef,efg->eg", m, s.table[a.edge_type]),
    "halves": lambda s, m, a: torch.cat(m.chunk(2, 1)[::-1], 1),
    "stacked": lambda s, m, a: torch.stack([m, a.x_j]).mean(0),
    "largest": lambda s, m, a: m - m.max(1, keepdim=True).values,
    "columns": lambda s, m, a: m[:, [1, 0, 3, 3]] + m[..., :1],
    "softmax": lambda s, m, a: softmax(m, a.index, a.ptr, a.size_i) * a.x_j,
    "degree": lambda s, m, a: m / degree(a.index, a.size_i, m.dtype)[a.index, None],
    "centred": lambda s, m, a: m - scatter(m, a.index, 0, a.size_i, "mean")[a.index],
    "count": lambda s, m, a: m * (50 / m.size(0)),
    "ids": lambda s, m, a: m * (a.edge_index_j < a.index)[:, None] + m.sin(),
    "both ends": lambda s, m, a: m + s.nodes[a.edge_index[0]] * s.nodes[a.edge_index[1]],
    "in place": lambda s, m, a: written(m, lambda y: y.mul_(2).add_(a.x_i)),
    "detached": lambda s, m, a: m * m.detach().cos(),
    "dropout": lambda s, m, a: F.dropout(m, s.rate),
    "kept": lambda s, m, a: (setattr(s, "kept", m * 2), s.kept.sin())[1],
    "by position": lambda s, m, a: m * torch.linspace(1, 2, len(m), **DOUBLE)[:, None],
}
MIXING = {
    "batch norm": lambda s, m, a: s.norm(m),
    "mean of edges": lambda s, m, a: m - m.mean(0),
    "largest of all": lambda s, m, a: m / (1 + m.abs().max()),
    "by source": lambda s, m, a: softmax(m, a.edge_index_j, None, a.size_j) + m,
    "running sum": lambda s, m, a: m.cumsum(0).sin(),
    "neighbours": lambda s, m, a: m + m.roll(1, 0),
    "gram": lambda s, m, a: m @ (m.t() @ m).tanh(),
    "masked": lambda s, m, a: written(m, lambda y: y.__setitem__(a.edge_type == 1, 0.5)),
    "through a view": lambda s, m, a: written(m, lambda y: y[:, :2].mul_(3)),
    "branch": lambda s, m, a: m * 2 if m[0].sum() > 0 else m - 1,
    "noise": lambda s, m, a: m + torch.randn_like(m),
    "function": lambda s, m, a: Reversed.apply(m),
    "no_grad": lambda s, m, a: without_gradient(m),
    "checkpoint": lambda s, m, a: checkpoint(s.lin, m, use_reentrant=False),
    "moving average": lambda s, m, a: (s.lin(m), s.lin.bias.data.mul_(0.9))[0],
    "statistics": lambda s, m, a: m * s.norm.running_var + s.norm(m),
    "filled view": lambda s, m, a: m * (z := m.new_ones(m.shape), z[:2].zero_())[0],
    "copied view": lambda s, m, a: (y := (m * 1).t(), y.contiguous().add_(1))[0].t(),
    "flat": lambda s, m, a: m.reshape(-1, 2).softmax(1).view(-1, WIDTH),
}
STEPS = ALONE | MIXING
AGGREGATIONS = ["sum", "mean", "max", "min", "mul", "var", "std", "softmax", "powermean"]


class Composed(pyg.MessagePassing):
    def __init__(self, steps, aggr="sum", nodes=23, rate=0.0, **options):
        super().__init__(aggr, **options)
        self.steps, self.rate, self.kept = steps, rate, None
        self.lin, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, eps=0.1)
        self.mlp = nn.Sequential(nn.Linear(2 * WIDTH, 5), nn.ELU(True), nn.Linear(5, WIDTH))
        self.table = nn.Parameter(torch.randn(3, WIDTH, WIDTH))
        self.nodes = nn.Parameter(torch.randn(nodes, WIDTH))
        self.double()

    def forward(self, x, edge_index, edge_attr, edge_weight, edge_type):
        return self.propagate(
            edge_index, x=x, edge_attr=edge_attr, edge_weight=edge_weight, edge_type=edge_type
        )

    def message(
        self, x_i, x_j, edge_attr, edge_weight, edge_type, edge_index, edge_index_j, index, ptr,
        size_i, size_j,
    ):  # fmt: skip
        given, m = Given(locals()), x_j
        for name in self.steps:
            m = STEPS[name](self, m, given)
        return m


class Given:
    def __init__(self, values):
        vars(self).update(values)


def inputs(nodes=23, edges=90):
    data = random_data(nodes, edges, WIDTH)
    attributes = torch.randn(edges, WIDTH, **DOUBLE)
    return data.x, data.edge_index, attributes, data.edge_weight, torch.randint(3, (edges,))


def run(layer, given, convert):
    x, index, attributes, weight, kinds = given
    leaves = [convert(x.clone()), attributes.clone(), weight.clone()]
    leaves = [x.requires_grad_() for x in leaves]
    torch.manual_seed(3)
    out = layer(leaves[0], index, *leaves[1:], kinds)
    (out * torch.linspace(1, 2, out.numel(), **DOUBLE).view(out.shape)).sum().backward()
    return out, [x.grad for x in leaves], layer.kept, list(layer.buffers())


def check(reference, given, convert=divide, what=""):
    layer = pn.parallelize(copy.deepcopy(reference))
    actual = run(layer, given, convert)
    assert_same(actual, run(reference, given, torch.clone), 1e-8, what)
    assert_same_gradients(layer, reference, 1e-8)
    assert actual[2] is None or type(actual[2]) is torch.Tensor or convert is partitioned
    return layer


@pytest.mark.ranks(1, 2, 3, 4)
def test_random_messages(ranks):
    for seed in range(1000 * ranks, 1000 * ranks + effort(60)):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        steps = draw.choices(list(ALONE) * 2 + list(MIXING), k=draw.randint(1, 4))
        # Equal sizes tempt a guess at what an axis stands for.
        nodes, edges = draw.choice([(23, 90), (9, 9), (WIDTH, WIDTH), (3, 3), (2, 40), (30, 2)])
        aggr, flow = (
            draw.choice(AGGREGATIONS),
            draw.choice(["source_to_target", "target_to_source"]),
        )
        is_large = draw.random() < 0.7
        layer = Composed(steps, aggr, nodes, 0.0 if is_large else 0.4, flow=flow)
        convert = draw.choice([divide, divide, partitioned, torch.clone])
        with in_blocks(draw.choice([1, 4000])) if is_large else nullcontext():
            check(layer, inputs(nodes, edges), convert, f"seed {seed}: {steps}, {aggr}")


@contextmanager
def silent():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* gathers|.*cannot divide")
        yield


@pytest.mark.ranks(1, 2)
def test_steps_that_treat_each_edge_alone_store_nothing_for_an_edge():
    given = inputs(23, 2000)
    for name in (name for name in ALONE if name != "kept"):
        layer = pn.parallelize(Composed([name], "mean", rate=0.5))
        x = divide(given[0]).requires_grad_()
        with in_blocks(20_000), silent(), pn.report() as report, Arithmetic() as work:
            layer(x, *given[1:]).sum().backward()
        assert "edges stored" not in str(report), name
        assert work.largest < 2000 * WIDTH or name == "attributes", name


@pytest.mark.ranks(1, 2, 3)
def test_each_step_that_mixes_edges():
    for name in MIXING:
        with in_blocks():
            check(Composed(["mlp", "batch norm", name, "target"]), inputs(), what=name)


@pytest.mark.ranks(1, 2, 3)
def test_dropout_ignores_ranks_and_blocks():
    layer, given = pn.parallelize(Composed(["mlp", "dropout", "softmax"], rate=0.5)), inputs()
    with in_blocks(1 << 30):
        expected = run(layer, given, torch.clone)
    for convert, nbytes in ((divide, 1), (divide, 4000), (partitioned, 4000)):
        with in_blocks(nbytes):
            assert_same(run(layer, given, convert)[:2], expected[:2])
    layer.rate = 0.0
    assert not torch.allclose(run(layer, given, torch.clone)[0], expected[0])


@pytest.mark.ranks(1, 3)
def test_every_form_of_graph_and_pairs():
    data = random_data(features=WIDTH)
    targets, index = torch.randn(7, WIDTH, **DOUBLE), data.edge_index % torch.tensor([[23], [7]])
    with in_blocks(), silent():
        for form in FORMS:
            graph, weight = in_form(form, index, data.edge_weight, (23, 7))
            compare_with_pyg(pyg.LEConv(WIDTH, 3).double(), (data.x, targets), graph, weight)
            compare_with_pyg(pyg.TransformerConv(WIDTH, 3).double(), (data.x, targets), graph)
        layer = pyg.GINEConv(nn.Linear(WIDTH, 3), edge_dim=1).double()
        compare_with_pyg(layer, (data.x, None), index, data.edge_weight[:, None], size=(23, 7))


def test_the_gradient_of_a_kept_tensor():
    class Keeping(pyg.EdgeConv):
        def message(self, x_j, index):
            self.logit = self.nn(x_j)
            self.alpha = softmax(self.logit, index)
            return x_j * self.alpha * self.logit * (self.logit.mean() if self.mixes else 1)

    data = random_data(features=WIDTH)
    for mixes in (False, True):
        reference, found = Keeping(nn.Linear(WIDTH, 1), "sum").double(), []
        reference.mixes = mixes
        for layer in (pn.parallelize(copy.deepcopy(reference)), reference):
            with in_blocks():
                loss = layer(data.x, data.edge_index).square().sum()
            found.append(torch.autograd.grad(loss, [layer.logit, layer.alpha]))
        assert_same(*found)


@pytest.mark.ranks(1, 2)
def test_aggregations():
    data, kinds = random_data(features=WIDTH), pyg.aggr
    index = sort_edge_index(data.edge_index, sort_by_row=False)
    divided = [
        kinds.LSTMAggregation(WIDTH, WIDTH),
        kinds.GRUAggregation(WIDTH, WIDTH),
        kinds.MedianAggregation(),
        kinds.SortAggregation(2),
        kinds.QuantileAggregation([0.25, 0.5]),
        kinds.DeepSetsAggregation(nn.Linear(WIDTH, 3), nn.Linear(3, 2)),
        kinds.AttentionalAggregation(nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 3)),
        kinds.VariancePreservingAggregation(),
        kinds.MultiAggregation(["sum", "max"], mode="max"),
    ]
    others = [kinds.Set2Set(WIDTH, 2), kinds.MLPAggregation(WIDTH, 2, 20, num_layers=1)]
    for aggregation in [*divided, *others]:
        with in_blocks(), nullcontext() if aggregation in others else silent():
            compare_with_pyg(pyg.SimpleConv(aggregation).double(), data.x, index)


class Interaction(pyg.MessagePassing):
    """It has a state on its edges, and its own `update`."""

    def __init__(self):
        super().__init__("sum")
        self.on_edges, self.on_nodes = nn.Linear(3 * WIDTH, WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, edge_index, state):
        state = self.edge_updater(edge_index, x=x, state=state)
        return self.propagate(edge_index, x=x, state=state), state

    def edge_update(self, x_i, x_j, state):
        return state + self.on_edges(torch.cat([x_i, x_j, state], 1)).tanh()

    def message(self, state):
        return state

    def update(self, inputs, x):
        return x + self.on_nodes(torch.cat([x, inputs], 1))


class ByHand(Interaction):
    def forward(self, x, edge_index, state):
        source, target = edge_index
        state = self.edge_update(x[target], x.index_select(0, source), state)
        inputs = scatter(state, target, 0, len(x), "mean") + scatter(
            state, source, 0, len(x), "max"
        )
        return self.update(inputs, x), state


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_state_on_divided_edges(by_hand):
    kind = ByHand if by_hand else Interaction
    x, index, state, *_ = inputs()
    index[1, -1] = 22  # Without `x_j` or a size, PyG counts the nodes by the largest id.
    data = Data(x=x, edge_index=index, edge_attr=state)
    reference = nn.ModuleList([kind(), kind()]).double()

    def step(model, data):
        model.zero_grad()
        torch.manual_seed(1)
        x, state = data.x, data.edge_attr
        for layer in model:
            x, state = layer(x, data.edge_index, state)
            state = F.dropout(state, 0.2)
        (x.square().sum() + state.sum()).backward()
        return x, state

    expected, model = step(reference, data), pn.parallelize(copy.deepcopy(reference))
    owners = torch.arange(23) % size()
    for options in ({}, {"divide_edges": True}, {"divide_edges": True, "partition": owners}):
        with in_blocks(), silent() if options else nullcontext():
            actual = step(model, pn.FeatureSlicedData.from_data(data, **options))
        assert_same(actual, expected)
        assert_same_gradients(model, reference)
        assert isinstance(actual[1], pn.NodeTensor) == bool(options)


@pytest.mark.ranks(1, 2)
def test_a_weight_times_the_source_is_a_sparse_product():
    data = random_data(features=WIDTH)
    layers = [pyg.TAGConv(WIDTH, 3), pyg.ChebConv(WIDTH, 3, 3), pyg.SSGConv(WIDTH, 3, 0.1, 2)]
    layers += [pyg.MixHopConv(WIDTH, 3), pyg.ARMAConv(WIDTH, WIDTH, 2, 2)]
    for layer in layers:
        with in_blocks(), silent(), counting_products() as widths, pn.report() as report:
            compare_with_pyg(layer.double(), data.x, data.edge_index)
        assert widths and max(widths) <= 2 * WIDTH // size() and "blocks" not in str(report)
    labels = pn.parallelize(pyg.LabelPropagation(2, 0.9))
    with in_blocks(), silent(), counting_products() as widths:
        out = labels(divide(data.x), data.edge_index)
    assert_same(out, pyg.LabelPropagation(2, 0.9)(data.x, data.edge_index))
    assert widths == [WIDTH // size()] * 2


@pytest.mark.ranks(1, 3)
def test_a_hub_is_cut():
    index = torch.stack(
        [torch.randint(23, (3000,)), torch.randint(23, (3000,)) * (torch.rand(3000) < 0.1)]
    )
    x, layer = (
        torch.randn(23, WIDTH, **DOUBLE),
        pyg.EdgeConv(nn.Linear(2 * WIDTH, WIDTH), "mean").double(),
    )
    with in_blocks(20_000):
        ours = compare_with_pyg(layer, x, index)
        with Arithmetic() as work:
            ours(divide(x), index).sum().backward()
    assert work.largest < 2000


@pytest.mark.ranks(1, 2)
def test_forces_from_an_energy():
    given = inputs()
    reference = Composed(["mlp", "softmax", "attributes"], "max")
    layer = pn.parallelize(copy.deepcopy(reference))
    for model, x in ((reference, given[0].clone()), (layer, divide(given[0]))):
        with in_blocks():
            energy = model(x.requires_grad_(), *given[1:]).square().sum()
            torch.autograd.grad(energy, x, create_graph=True)[0].square().sum().backward()
    assert_same_gradients(layer, reference, 1e-8)


@pytest.mark.ranks(1, 2)
def test_a_checkpoint_around_a_layer_and_a_layer_inside_a_message():
    class Checkpointed(pyg.TransformerConv):
        def forward(self, x, edge_index):
            return checkpoint(super().forward, x, edge_index, use_reentrant=False)

    class Nested(pyg.EdgeConv):
        def message(self, x_j):
            ring = torch.arange(len(x_j))
            return self.nn(x_j, torch.stack([ring, ring.roll(1)]))

    data = random_data(features=WIDTH)
    layers = [Checkpointed(WIDTH, 3, root_weight=False)]
    layers += [Nested(kind(WIDTH, 3)) for kind in (pyg.GCNConv, pyg.LEConv)]
    for layer, nbytes in product(layers, (4000, 1 << 20)):
        with in_blocks(nbytes):
            compare_with_pyg(copy.deepcopy(layer).double(), data.x, data.edge_index)


@pytest.mark.ranks(1, 2)
def test_inputs_may_be_written_to_before_backward():
    class Residual(pyg.EdgeConv):
        def forward(self, x, edge_index):
            x = x * 1
            x += super().forward(x, edge_index)
            return x

    data = random_data(features=WIDTH)
    with in_blocks():
        compare_with_pyg(Residual(nn.Linear(2 * WIDTH, WIDTH)).double(), data.x, data.edge_index)


@pytest.mark.ranks(1, 2)
def test_hooks_explanations_copies_and_attention_weights():
    data, reference = (
        random_data(features=WIDTH),
        pyg.TransformerConv(WIDTH, 3, 2, edge_dim=1).double(),
    )
    layer, graph = (
        pn.parallelize(copy.deepcopy(reference)),
        (data.edge_index, data.edge_weight[:, None]),
    )

    def observe(model, x):
        seen, mask = [], torch.linspace(-1, 1, 90, **DOUBLE).requires_grad_()
        with model.lin_edge.register_forward_hook(lambda *call: seen.append(call[2].detach())):
            seen.append(model(x, *graph, return_attention_weights=True)[1][1])
        with model.register_message_forward_hook(lambda *call: seen.append(call[2])):
            model(x, *graph)
        set_masks(model, mask, data.edge_index)
        model(x, *graph).sum().backward()
        clear_masks(model)
        return [*seen, mask.grad]

    with in_blocks():
        found = observe(layer, divide(data.x))
        assert_same(found, observe(reference, data.x))
        assert type(found[1]) is torch.Tensor
        for other in (
            layer,
            copy.copy(layer),
            copy.deepcopy(layer),
            pickle.loads(pickle.dumps(layer)),
        ):
            with pn.report() as report:
                assert_same(other(divide(data.x), *graph), reference(data.x, *graph))
            assert "by blocks" in str(report)


def test_torch_func_compile_autocast_and_inference():
    data, reference = random_data(features=WIDTH), pyg.ResGatedGraphConv(WIDTH, 3).double()
    layer, expected = pn.parallelize(copy.deepcopy(reference)), reference(data.x, data.edge_index)
    with in_blocks():
        found = [
            torch.func.grad(lambda x, m=m: m(x, data.edge_index).sum())(data.x)
            for m in (layer, reference)
        ]
        assert_same(*found)
        compiled = torch.compile(layer, backend="eager")
        for x in (data.x, divide(data.x)):
            assert_same(compiled(x, data.edge_index), expected)
        with torch.inference_mode():
            assert_same(layer(data.x.clone(), data.edge_index), expected)
        reference = pyg.EdgeConv(nn.Linear(2 * WIDTH, 3), "sum")
        with torch.autocast("cpu"):
            outs = [
                m(data.x.float(), data.edge_index)
                for m in (pn.parallelize(copy.deepcopy(reference)), reference)
            ]
        outs[0].sum().backward()
        assert_same(*outs, tol=0.05)


@pytest.mark.ranks(1, 3)
def test_an_error_in_a_message_has_the_user_s_traceback_on_every_rank():
    x, index, attributes, weight, kinds = inputs()
    bad = kinds.index_fill(0, torch.tensor([4]), 7)
    layer = pn.parallelize(Composed(["attributes", "einsum"]))
    for given, kind in (
        ((attributes, weight, bad), IndexError),
        ((attributes[:, :3], weight, kinds), RuntimeError),
    ):
        with in_blocks(), pytest.raises(kind) as caught:
            layer(divide(x), index, *given)
        assert "message" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    with in_blocks(), pn.report() as report:
        layer(divide(x), index, attributes, weight, kinds).sum().backward()
    assert "by blocks" in str(report)


@pytest.mark.ranks(2)
def test_what_every_rank_repeats_is_named_once():
    for step, cause in (("running sum", "'cumsum'"), ("function", "autograd.Function")):
        layer = pn.parallelize(nn.ModuleDict({"conv": Composed(["target", step])}))["conv"]
        with warnings.catch_warnings(record=True) as caught, pn.report() as report:
            warnings.simplefilter("always")
            for _ in range(2):
                run(layer, inputs(), divide)
        (message,) = [str(w.message) for w in caught]
        assert message.startswith("Composed cannot divide") and cause in message
        assert cause in str(report) and "Composed" in str(report)


@pytest.mark.ranks(2)
def test_arguments_that_differ_between_ranks_keep_their_meaning():
    given, reference = list(inputs()), Composed(["attributes", "weight"])
    given[3] = given[3] + rank()
    out = pn.parallelize(copy.deepcopy(reference))(divide(given[0]), *given[1:])
    assert_same(out, reference(*given))


@pytest.mark.ranks(1, 2, 3)
def test_a_batch_axis():
    data = random_data()
    x, y = torch.randn(2, 23, WIDTH, **DOUBLE), torch.randn(2, 23, 3, **DOUBLE)
    with pytest.raises(IndexError, match="set num_nodes=23"):
        pn.FeatureSlicedData.from_data(Data(x=x, edge_index=data.edge_index))
    given = Data(x=x, y=y, edge_index=data.edge_index, num_nodes=23)
    reference = nn.ModuleList(
        [pyg.GCNConv(WIDTH, 5), pyg.ResGatedGraphConv(5, 5), pyg.SAGEConv(5, 3, "max")]
    ).double()
    model, outs = pn.parallelize(copy.deepcopy(reference)), []
    for layers, batch in (
        (reference, given),
        (model, pn.FeatureSlicedData.from_data(given, src=0)),
    ):
        with in_blocks(), silent():
            out = batch.x
            for layer in layers:
                out = layer(out, batch.edge_index).tanh()
            F.mse_loss(out[:, data.train_mask], batch.y[:, data.train_mask]).backward()
        outs.append(out)
    assert_same(outs[1], outs[0])
    assert_same_gradients(model, reference)
    assert sum(on_all_ranks(len(outs[1].rows.local()))) == 23 and whole(outs[1]).shape == y.shape
