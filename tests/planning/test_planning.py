import copy
import pickle
import random
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import dropout_edge

import pyg_neutron as pn
from pyg_neutron.cli import main
from pyg_neutron.data.budgeting import budget_of
from pyg_neutron.planning.hardware import Hardware
from pyg_neutron.planning.scheduling import schedule
from pyg_neutron.planning.workload import from_sizes, read_workload
from pyg_neutron.storage import parse_bytes

from support import assert_same, assert_same_gradients, bytes_to_others, random_data, rank, size

RATES = {"dense": 1e13, "memory": 1e12, "exchange": 1e11}
SIZES = {"num_nodes": 1_000_000, "num_edges": 20_000_000, "num_features": 100}


class Two(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


def gcn(*widths):
    return Two(pyg.GCNConv(*widths[:2]), pyg.GCNConv(*widths[1:]))


def chain(*widths, **options):
    layers = [pyg.GCNConv(*widths[at : at + 2]) for at in range(len(widths) - 1)]
    modules = [module for layer in layers for module in (torch.nn.ReLU(), layer)]
    return pn.DecoupledSequential(*modules[1:], **options)


def plan_for(model, data=SIZES, world_size=4, **options):
    return pn.make_plan(model, data, world_size=world_size, **{"hardware": RATES, **options})


def widths(model, data):
    """Of the forward P tasks."""
    work = read_workload(model, data)
    tasks = [step.sparse for step in work.steps if step.sparse and not step.sparse.is_backward]
    return [task.width for task in tasks], " ".join(work.notes)


def test_free_form_and_lazy_models_are_followed():
    class Free(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.once = pyg.SAGEConv(-1, 3), pyg.GATv2Conv(-1, 2, heads=4)
            self.table, self.unused = pn.NodeEmbedding(23, 2), pyg.GCNConv(50, 50)

        def forward(self, data):
            edges = dropout_edge(data.edge_index, training=self.training)[0]
            x = self.once(torch.cat([data.x.float(), self.table()], 1), edges)
            return torch.cat([self.twice(x, edges), self.twice(x.tanh(), edges)], 1)

    assert widths(Free(), random_data()) == ([8, 3, 3], "")
    assert widths(chain(5, 7, 7, 3).double(), random_data()) == ([3], "")
    found, notes = widths(Two(pyg.ChebConv(5, 4, 2), pyg.GCNConv(4, 9)).double(), random_data())
    assert found == [4] and "messages of ChebConv" in notes


def test_heterogeneous_models_are_followed():
    data = HeteroData()
    data["a"].x, data["b"].x = torch.randn(9, 4), torch.randn(5, 6)
    data["a", "to", "b"].edge_index = data["b", "to", "a"].edge_index = torch.randint(5, (2, 11))
    model = pyg.to_hetero(Two(pyg.SAGEConv(-1, 8), pyg.SAGEConv(-1, 2)), data.metadata())
    assert widths(model, data) == ([4, 6, 2, 2], "")


def test_a_forward_that_needs_values_is_estimated_or_said_not_to_be():
    class Branching(Two):
        def forward(self, x, edge_index):
            return super().forward(x, edge_index) if x.sum() > 0 else x

    plan = plan_for(Branching(pyg.GCNConv(100, 64), pyg.GCNConv(64, 8)))
    assert plan.time == pytest.approx(plan_for(gcn(100, 64, 8)).time)
    assert "could not be followed" in str(plan)
    plan = plan_for(Branching(torch.nn.Identity(), torch.nn.Identity()))
    assert (plan.strategy, plan.time, plan.memory) == ("tensor", None, ())
    assert "No estimate" in str(plan)


def test_planning_changes_nothing():
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.calls = pyg.GCNConv(-1, 4), torch.nn.BatchNorm1d(4), []

        def forward(self, x, edge_index):
            self.calls.append(random.random() + torch.rand(1, device="cpu"))
            return F.dropout(self.norm(self.conv(x, edge_index)), 0.5, self.training)

    model, data, seen = Noisy().double().eval(), random_data(), []
    model.conv.register_forward_hook(lambda *args: seen.append(args))
    norm, states = (
        copy.deepcopy(model.norm.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    plan = pn.make_plan(model, data)
    assert plan.time > 0 and "followed" not in str(plan)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert type(model.conv) is pyg.GCNConv and not model.training and not seen and not model.calls
    assert torch.nn.parameter.is_lazy(model.conv.lin.weight) and model.conv.bias.grad is None
    assert_same(list(model.norm.state_dict().values()), list(norm.values()), tol=0)


@pytest.mark.parametrize(("features", "degree", "expected"), [(2000, 2, 7), (16, 200, 1)])
def test_the_scheduling_model_follows_the_work(features, degree, expected):
    sizes = {"num_nodes": 10**6, "num_edges": degree * 10**6, "num_features": features}
    rates = {**RATES, "dense": 1e14}
    plan = plan_for(chain(features, 512, 16), sizes, 8, strategy="hybrid", hardware=rates)
    assert plan.placement.transform_ranks == expected


def test_the_scheduling_model_is_the_papers():
    nodes, edges, first, second = 10**6, 2 * 10**7, 100, 64
    work = read_workload(chain(first, second), from_sizes(SIZES))
    transform = 2 * nodes * first * second / 1e12
    propagate = (
        0.5 * 2 * edges * second / 1e12 + 0.5 * 4 * (edges * (1 + 2 * second) + nodes) / 1e12
    )
    share = round(100 * propagate / (propagate + transform))
    assert schedule(work, Hardware.stated({**RATES, "dense": 1e12}), 100) == 100 - share


def test_papers100m_is_planned_from_its_sizes():
    sizes = {"num_nodes": 111_059_956, "num_edges": 3_231_371_744, "num_features": 128}
    model = chain(128, 128, 172, recompute=True)
    plan = plan_for(model, sizes, 8, strategy="tensor", memory_budget=200 << 30)
    floor = 4 * sizes["num_edges"] + 4 * sizes["num_nodes"] * (128 + 172) / 8
    assert floor < plan.memory[0] < 4 * floor
    sent = 4 * (4 * sizes["num_nodes"] * 128 / 8) * 7 / 8  # On the last map's narrower side.
    assert plan.traffic[0] == pytest.approx(sent, rel=1e-3)
    assert plan.time > sent / RATES["exchange"] / 2
    assert re.search(r"0-7 +T by rows, P by columns +[\d.]+ s +[\d.]+ GiB", str(plan))
    assert pickle.loads(pickle.dumps(plan)) == plan


def test_predictions_order_as_they_must():
    def memory(model, **options):
        return sum(plan_for(model, **{"strategy": "tensor", **options}).memory)

    deep = (100, 256, 256, 256, 16)
    assert memory(chain(*deep, recompute=True)) < 0.6 * memory(chain(*deep))
    times = [
        plan_for(chain(*deep, reorder=False), strategy="task", world_size=2, pipeline=on).time
        for on in (True, False)
    ]
    assert times[0] < times[1] < 2.5 * times[0]


def test_a_first_layer_that_reuses_its_propagation_sends_nothing():
    def sent(*before):
        layers = [*before, pyg.GCNConv(100, 64), torch.nn.ReLU(), pyg.GCNConv(64, 8)]
        model = pn.DecoupledSequential(*layers, reorder=False)
        return plan_for(model, strategy="tensor").traffic[0] / (SIZES["num_nodes"] * 3 / 4)

    assert sent() == pytest.approx(4 * 8, rel=0.01)
    assert sent(torch.nn.Dropout()) == pytest.approx(2 * 100 + 4 * 8, rel=0.01)


def test_auto_divides_the_edges_or_the_tasks_where_that_pays():
    """`tensor` sends less, but with few columns its ranks repeat each other's work."""
    dense = {"num_nodes": 10**6, "num_edges": 10**8, "num_features": 4096}
    model, rates = chain(4096, 512, 16), {**RATES, "dense": 1e14}
    assert plan_for(model, dense, 8, hardware={**rates, "exchange": 1e8}).strategy == "tensor"
    assert plan_for(model, dense, 8, hardware=rates).strategy == "rows"
    assert plan_for(model, dense, 8, hardware=rates, num_chunks=4).strategy == "hybrid"


def test_a_budget_is_met_in_memory_or_else_by_streaming():
    ample, tight = (plan_for(chain(100, 64, 8), memory_budget=x) for x in ("80GiB", "220MiB"))
    assert (ample.streams, tight.streams, tight.strategy) == (False, True, "tensor")
    assert tight.memory_budget == 220 << 20 == max(tight.memory) < max(ample.memory)
    assert tight.time > ample.time and "streams from files" in str(tight)


@pytest.mark.parametrize("strategy", ["auto", "task"])
def test_a_budget_that_no_plan_meets_names_the_smallest(strategy):
    with pytest.raises(ValueError, match=r"No plan for 4 rank.* fits in 1MiB") as caught:
        plan_for(gcn(100, 64, 47), strategy=strategy, memory_budget=1 << 20)
    least = parse_bytes(re.search(r"budget of '(\w+)'", str(caught.value))[1])
    assert max(plan_for(gcn(100, 64, 47), strategy=strategy, memory_budget=least).memory) <= least
    with pytest.raises(ValueError, match="No plan"):
        plan_for(gcn(100, 64, 47), strategy=strategy, memory_budget=least - (1 << 20))


def trains_as_one_process(model, plan, data, whole):
    reference, placed = copy.deepcopy(model), plan.place(data)
    losses = []
    for run, given in ((pn.parallelize(model, plan), placed), (reference, whole)):
        out = run(given.x, given.edge_index)
        losses.append(F.cross_entropy(out[given.train_mask], given.y[given.train_mask]))
        losses[-1].backward()
    assert_same(*losses)
    assert_same_gradients(model, reference)
    return placed


@pytest.mark.ranks(2)
def test_the_smallest_budget_is_one_that_trains():
    data = random_data(1000, 4000, 100, 3)
    for model in (
        chain(100, 4, 3, reorder=False),
        gcn(100, 4, 3),
        Two(pyg.SAGEConv(100, 4), pyg.GATv2Conv(4, 3)),
    ):
        with pytest.raises(ValueError, match="No plan") as caught:
            pn.make_plan(model.double(), data, memory_budget=1000, hardware=RATES)
        least = re.search(r"budget of '(\w+)'", str(caught.value))[1]
        plan = pn.make_plan(model, data, memory_budget=least, hardware=RATES)
        placed = trains_as_one_process(model, plan, data, data)
        assert plan.streams and budget_of(placed).total == parse_bytes(least)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("strategy", "budget", "left"),
    [("tensor", None, 1 << 20), ("tensor", "2MiB", 2 << 20), ("task", None, None)],
)
def test_a_plans_budget_replaces_the_datas(strategy, budget, left):
    whole, model = random_data(), chain(5, 4, 3, reorder=False).double()
    data = pn.FeatureSlicedData.from_data(whole, memory_budget="1MiB")
    plan = pn.make_plan(model, data, strategy=strategy, memory_budget=budget, hardware=RATES)
    placed = trains_as_one_process(model, plan, data, whole)
    assert getattr(budget_of(placed), "total", None) == left and budget_of(data).total == 1 << 20


@pytest.mark.ranks(3)
def test_every_plan_trains_as_one_process_does():
    data = random_data()
    for strategy in ("auto", "task", "hybrid"):
        for model in (gcn(5, 4, 3).double(), chain(5, 4, 4, 3, recompute=True).double()):
            plan = pn.make_plan(model, data, strategy=strategy, hardware=RATES)
            placed = trains_as_one_process(model, plan, data, data)
            assert placed.x._rows.placement == plan.placement


def test_a_plan_refuses_other_ranks_and_other_models():
    data, plan = random_data(), plan_for(gcn(100, 8, 4))
    for use in (lambda: plan.place(data), lambda: pn.parallelize(gcn(100, 8, 4), plan)):
        with pytest.raises(
            ValueError, match=r"for 4 rank.*has 1. Call make_plan with world_size=1"
        ):
            use()
    plan = plan_for(gcn(100, 8, 4), world_size=1)
    with pytest.raises(ValueError, match=r"another model: 'first.bias' is of shape \[9\].*\[8\]"):
        pn.parallelize(gcn(100, 9, 4), plan)
    pn.parallelize(torch.nn.ModuleList([gcn(-1, 8, 4), torch.nn.Linear(4, 1)]), plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "task", "world_size": 1}, "2 ranks or more.* there is 1.*'tensor'"),
        ({"transform_ranks": 3, "propagate_ranks": 2}, "make 5, but there are 4.* 3 for T and 1"),
        ({"strategy": "hybrid", "transform_ranks": 4}, "leaves no rank of 4.* 3 for T and 1"),
        ({"strategy": "task", "propagate_ranks": 4}, "make 5, but there are 4"),
        ({"strategy": "hybrid", "stages": 3}, "3 stages. The nearest"),
        ({"strategy": "tensor", "num_chunks": 2}, "'num_chunks' needs strategy='task'"),
        ({"approximate_subgraphs": 2}, "never changes the result"),
        ({"strategy": "data"}, "one of auto, tensor, task, hybrid"),
        ({"world_size": 0}, "'world_size' must be"),
        ({"hardware": {"dense": 1e12}}, "dict with dense, memory, exchange"),
        ({"hardware": {**RATES, "exchange": 0}}, "must be a positive number"),
        ({"memory_budget": "much"}, "such as '2GiB'"),
        ({"data": {"num_nodes": 5}}, "num_nodes, num_edges, num_features"),
        ({"data": {**SIZES, "num_nodes": 10**15}}, r"under 2\^31 nodes"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        plan_for(gcn(100, 8, 4), **options)


@pytest.mark.ranks(2)
def test_ranks_agree_on_a_probed_plan():
    data = random_data()
    plan, found = pn.make_plan(gcn(5, 4, 3).double(), data), [None] * size()
    dist.all_gather_object(found, plan)
    assert found == [plan] * size() and plan.world_size == size() and plan.hardware.exchange > 0
    with pytest.raises(ValueError, match=r"ranks differ in 'first.bias'"):
        pn.make_plan(gcn(5, 4 + rank(), 3).double(), data, hardware=RATES)
    with pytest.raises(ValueError, match="ranks differ in the options"):
        pn.make_plan(gcn(5, 4, 3).double(), data, strategy=("tensor", "task")[rank()])
    if rank() == 0:  # A plan for other hardware needs no other rank.
        assert plan_for(gcn(100, 4, 3), world_size=2).world_size == 2


@pytest.mark.ranks(3)
@pytest.mark.parametrize("strategy", ["tensor", "task", "hybrid"])
def test_predicted_traffic_is_what_ranks_send(strategy):
    data = Data(x=torch.randn(3000, 12), edge_index=torch.randint(3000, (2, 9000)))
    split = {} if strategy == "tensor" else {"transform_ranks": 2}
    for model in (
        gcn(12, 24, 6),
        chain(12, 24, 6, reorder=False),
        chain(12, 24, 6),
        Two(pyg.GATv2Conv(12, 4, heads=6), pyg.GATv2Conv(24, 2, heads=3)),
    ):
        plan = pn.make_plan(model, data, strategy=strategy, hardware=RATES, **split)
        placed, model = plan.place(data), pn.parallelize(model)
        with bytes_to_others() as sent:
            model(placed.x, placed.edge_index).sum().backward()
        assert sum(sent) == pytest.approx(plan.traffic[rank()], rel=0.1, abs=1e4)


SIZED = "plan --nodes 111e6 --edges 3.2e9 --features 128 --classes 172 --ranks 8"
STATED = "--dense-rate 19.5 --memory-rate 2039 --exchange-rate 300"


def test_the_command_plans_from_sizes(capsys):
    assert main(f"{SIZED} {STATED} --hidden 128 --decoupled --recompute --dropout 0".split()) == 0
    sizes = {"num_nodes": 111 * 10**6, "num_edges": 32 * 10**8, "num_features": 128}
    rates = {"dense": 19.5e12, "memory": 2039e9, "exchange": 300e9}
    plan = plan_for(chain(128, 128, 172, recompute=True), sizes, 8, hardware=rates)
    assert capsys.readouterr().out == f"{plan}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan", "either a graph"),
        ("plan --nodes 5 --edges 7", "Add --features and --classes"),
        (f"{SIZED} --dense-rate 3", "Add --memory-rate and --exchange-rate"),
        (f"{SIZED} --nodes nan", "must be a number"),
        (f"{SIZED} --nodes 1e12", "under 2^31 nodes"),
        (f"{SIZED} --classes 1e12", "1 to 2^20"),
        (f"{SIZED} --strategy task --ranks 1", "needs 2 ranks"),
        (f"{SIZED} --memory-budget 1GiB", "No plan for 8 rank(s) fits in 1GiB"),
    ],
)
def test_the_command_refuses_in_one_line(line, message, capsys):
    assert main(line.split()) in (1, 2)
    out, error = capsys.readouterr()
    assert message in error and error.count("\n") == 1 and not out


def test_planning_leaves_a_model_that_refers_to_itself_alone():
    class Closed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = pn.TPGCNConv(5, 4), torch.nn.BatchNorm1d(4)
            self.after = lambda x: self.norm(x)

        def forward(self, x, edge_index):
            return self.after(self.conv(x, edge_index))

    model, data = Closed().double(), random_data()
    assert "refers to the model itself" in str(pn.make_plan(model, data, hardware=RATES))
    model(data.x, data.edge_index)
    assert model.norm.num_batches_tracked == 1
