"""A warm step compares little and late, and must still notice all that a first step does."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, GINConv, SAGEConv

import pyg_neutron as pn

from scripts import run
from support import (
    assert_equal_on_all_ranks,
    assert_same,
    assert_same_gradients,
    needs_stand_in,
    random_data,
    randomized,
    rank,
    size,
    traffic,
)

WARM = 4  # Steps, after which the ranks rely on their forecast.
LAYERS = {
    "GCN": lambda width: GCNConv(width, width),
    "SAGE": lambda width: SAGEConv(width, width),
    "GIN": lambda width: GINConv(nn.Linear(width, width), train_eps=True),
    "GAT": lambda width: GATConv(width, width // 2, heads=2, dropout=0.2),
    "GATv2": lambda width: GATv2Conv(width, width // 2, heads=2),
}


class Net(nn.Module):
    def __init__(self, kind="SAGE", depth=3, width=6):
        super().__init__()
        self.convs = nn.ModuleList(LAYERS[kind](width) for _ in range(depth))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(depth))

    def forward(self, x, edge_index, before=lambda at, x, edge_index: (x, edge_index)):
        for at, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            x, edges = before(at, x, edge_index)
            x = x + norm(conv(x, edges)).relu()
        return x


def loss_of(net, data, **options):
    out = net(data.x, data.edge_index, **options)
    return F.cross_entropy(out[data.train_mask], data.y[data.train_mask])


class Pair:
    """A parallel model and PyG's, which take the same steps."""

    def __init__(self, kind="SAGE"):
        self.whole, self.reference = random_data(features=6), randomized(Net(kind))
        self.data = pn.FeatureSlicedData.from_data(self.whole.clone())
        self.net = pn.parallelize(copy.deepcopy(self.reference))
        self.sides = [(self.net, self.data), (self.reference, self.whole)]
        self.warm()

    def warm(self):
        for _ in range(WARM):
            self.step()

    def step(self, loss=loss_of):
        losses = []
        for net, data in self.sides:
            net.zero_grad()
            losses.append(loss(net, data))
            losses[-1].backward()
            torch.optim.SGD(net.parameters(), 0.05).step()
        assert_same(*losses)
        assert_same_gradients(self.net, self.reference)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", LAYERS)
def test_a_warm_step_makes_few_small_collectives_at_any_depth(kind):
    data, counts = pn.FeatureSlicedData.from_data(random_data(200, 900, features=16)), []

    def dropping(at, x, edge_index):
        return F.dropout(x, 0.2), edge_index

    for depth in (2, 6):
        net = pn.parallelize(Net(kind, depth, width=16).double())
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(WARM + 1):
            with traffic() as sent:
                optimizer.zero_grad()
                loss_of(net, data, before=dropping).backward()
                optimizer.step()
        counts.append(sum(nbytes < 1024 for nbytes in sent))
    assert counts[0] == counts[1] <= 6


def at_layer(place, change):
    return lambda at, x, edges: change(x, edges) if at == place else (x, edges)


FAULTS = {
    "another graph": (lambda x, edges: (x, edges[:, 1:]), "differ in the graph"),
    "a bad graph": (lambda x, edges: (x, edges + 99), "names node"),
    "another factor": (lambda x, edges: (x * 2, edges), "Python numbers"),
    "another layer": (lambda x, edges: (pn.propagate(x, edges), edges), "the ranks differ in"),
    "a mean": (lambda x, edges: (x + x.mean(), edges), "the ranks differ in"),
    "no gradient": (lambda x, edges: (x.detach(), edges), "the ranks differ in"),
}


@pytest.mark.ranks(2, 3)
def test_a_rank_that_strays_in_a_warm_step_stops_all_before_any_gradient():
    pair = Pair("GATv2" if size() == 2 else "SAGE")
    for at, (name, (change, message)) in enumerate(FAULTS.items()):
        options = {"before": at_layer(1 + at % 2, change)} if rank() == at % size() else {}
        pair.net.zero_grad()
        with pytest.raises((ValueError, IndexError), match=message):
            loss_of(pair.net, pair.data, **options).backward()
        assert all(p.grad is None for p in pair.net.parameters()), name
        pair.warm()


def stray_and_expect_an_error_from_forward(pair):
    """The user's own collective may come next, and would never end."""
    for layer in (1, 2):
        options = {"before": at_layer(layer, FAULTS["a bad graph"][0])} if rank() == 1 else {}
        with pytest.raises(IndexError, match="names node"):
            pair.net(pair.data.x, pair.data.edge_index, **options)
        for _ in range(WARM):
            loss_of(pair.net, pair.data).backward()


@pytest.mark.ranks(2, 3)
def test_forward_never_returns_what_a_rank_that_failed_has_sent():
    stray_and_expect_an_error_from_forward(Pair())


def stray_on_the_stand_in():
    import device

    pair, place = Pair(), device.install()
    pair.net, pair.data = pair.net.to(place), pair.data.to(place)
    for _ in range(2 * WARM):
        loss_of(pair.net, pair.data).backward()
    stray_and_expect_an_error_from_forward(pair)


@needs_stand_in
def test_nor_does_it_on_a_device_whose_data_the_host_cannot_read(tmp_path):
    run(
        tmp_path, f"import workers; workers.load({__file__!r}).stray_on_the_stand_in()"
    ).assert_passed()


@pytest.mark.ranks(2)
def test_a_bad_label_an_evaluation_and_a_backward_on_one_rank():
    pair = Pair()
    labels = pair.data.y.clone()
    labels[-2:] = 99
    with pytest.raises(IndexError, match="99"):
        out = pair.net(pair.data.x, pair.data.edge_index)
        F.cross_entropy(out[pair.data.train_mask], labels[pair.data.train_mask])

    pair.warm()
    with pytest.raises(ValueError, match="the ranks differ in"), torch.set_grad_enabled(rank() > 0):
        loss_of(pair.net, pair.data)

    pair.warm()
    losses = [loss_of(pair.net, pair.data) for _ in range(2)]
    with pytest.raises(ValueError, match="which result of forward they differentiate"):
        losses[rank()].backward()
    pair.warm()


@pytest.mark.ranks(2, 3)
def test_a_program_that_branches_on_all_ranks_alike():
    pair, choose = Pair("GCN"), random.Random(size()).choice
    changes = [change for name, (change, _) in FAULTS.items() if name != "a bad graph"]
    for _ in range(12):
        before = at_layer(choose(range(4)), choose(changes))
        for _ in range(choose([1, 1, WARM])):
            pair.step(lambda net, data, before=before: loss_of(net, data, before=before))
        if choose([True, False]):
            with torch.no_grad():
                assert_same(*(loss_of(*side) for side in pair.sides))


@pytest.mark.ranks(2)
def test_parameters_that_come_to_differ_between_steps_take_the_values_of_rank_0():
    pair = Pair()
    for layer in (2, 0):
        pair.reference.convs[layer].lin_l.weight.data.mul_(0.5)
        pair.net.convs[layer].lin_l.weight.data.mul_(0.5 + rank())
        pair.warm()
        assert_equal_on_all_ranks(pair.net.parameters())


@pytest.mark.ranks(2)
def test_a_parameter_that_one_rank_changes_within_a_step_is_refused():
    pair = Pair()

    def edit(x, edges):
        pair.net.norms[2].bias.data.add_(rank())
        return x, edges

    with pytest.raises(ValueError, match="when this step began"):
        loss_of(pair.net, pair.data, before=at_layer(1, edit)).backward()
    pair.warm()


@pytest.mark.ranks(2, 3)
def test_masks_that_come_to_differ():
    pair = Pair()
    masks = [torch.arange(23) % (2 + r) == 0 for r in range(size())]
    pair.data.train_mask = masks[rank()]
    pair.net.zero_grad(), pair.reference.zero_grad()
    loss_of(pair.net, pair.data).backward()
    for pair.whole.train_mask in masks:
        (loss_of(pair.reference, pair.whole) / size()).backward()
    assert_same_gradients(pair.net, pair.reference)


@pytest.mark.ranks(2)
def test_hooks_and_autograd_grad_get_whole_gradients():
    pair = Pair()
    grads = [torch.autograd.grad(loss_of(*side), [*side[0].parameters()]) for side in pair.sides]
    assert_same(*grads)

    seen = []
    hook = pair.net.convs[1].lin_r.weight.register_hook(seen.append) if rank() else None
    pair.step()
    assert_same(seen, [pair.reference.convs[1].lin_r.weight.grad] * rank())
    if hook:
        hook.remove()
    for net, _ in pair.sides:
        net.convs[0].lin_l.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    pair.warm()


@pytest.mark.ranks(2)
def test_a_module_s_backward_hook_reads_the_whole_gradient_of_a_later_layer():
    pair, seen = Pair(), []
    for net, _ in pair.sides:
        weight = net.convs[2].lin_l.weight
        net.norms[0].register_full_backward_hook(lambda *_, w=weight: seen.append(w.grad.clone()))
    pair.step()
    assert_same(*seen)


@pytest.mark.ranks(2)
def test_a_parameter_that_has_left_the_model_and_a_complex_one():
    pair, grads = Pair(), []
    for net, data in pair.sides:
        lin = net.convs[1].lin_r
        original, trial = lin.weight, nn.Parameter(lin.weight.detach() * 2)
        lin.weight = trial
        loss = loss_of(net, data)
        lin.weight = original
        loss.backward()
        net.phase = nn.Parameter(torch.full((6,), 1 + 2j, dtype=torch.complex128))
        (data.x * net.phase).abs().sum().backward()
        grads.append([trial.grad, net.phase.grad])
    assert_same(*grads)


@pytest.mark.ranks(2, 3)
def test_gradients_accumulate_over_warm_steps():
    pair = Pair()
    for net, data in pair.sides:
        for _ in range(3):
            loss = loss_of(net, data) + net.norms[0].weight.square().sum()
            loss.backward(retain_graph=True)
            loss.backward(inputs=[net.norms[1].bias])
    assert_same_gradients(pair.net, pair.reference)
