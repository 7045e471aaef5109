import copy
import os
import random
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch_geometric.nn import GCNConv

import pyg_neutron as pn

from support import assert_same, random_data, rank

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1.pt"


class Net(torch.nn.Module):
    def __init__(self, nodes=23, width=4, group=None, dropout=0.3):
        super().__init__()
        self.table = pn.NodeEmbedding(nodes, 5, group=group)
        self.first, self.second = GCNConv(5, width), GCNConv(width, 3)
        self.norm, self.dropout = torch.nn.BatchNorm1d(width), dropout

    def forward(self, x, edge_index):
        x = self.norm(self.first(x + self.table(), edge_index)).relu()
        return self.second(F.dropout(x, self.dropout, self.training), edge_index)


def run(seed=0, group=None, optimizer=torch.optim.Adam, nodes=23, placed=None, **options):
    """A model, its optimiser, and a function that trains it and returns the losses."""
    torch.manual_seed(0)
    data = pn.FeatureSlicedData.from_data(random_data(nodes), group=group)
    torch.manual_seed(seed)
    model, plan = Net(nodes, group=group, **options).double(), None
    if placed:
        rates = {"dense": 1e10, "memory": 1e10, "exchange": 1e9}
        plan = pn.make_plan(
            model, data, strategy=placed[0], transform_ranks=placed[1], hardware=rates
        )
        data = plan.place(data)
    pn.parallelize(model, plan, group=group)
    optimizer = optimizer(model.parameters(), lr=0.05)

    def step():
        optimizer.zero_grad()
        out = model(data.x, data.edge_index)
        loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, lambda steps: [step() for _ in range(steps)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("nodes", [23, 2])
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
def test_saved_on_three_ranks_resumes_on_two_and_one(tmp_path, optimizer, nodes):
    path = tmp_path / f"host{rank()}" / "run.pt"  # The ranks share no folder.
    model, stepper, train = run(optimizer=optimizer, nodes=nodes)
    train(3)
    pn.save_checkpoint(path, model, stepper, step=3)
    assert path.parent.exists() == (rank() == 0)
    expected = train(4)

    for members in ([0, 1], [0], [0, 1, 2]):
        group = dist.new_group(members)
        if rank() not in members:
            continue
        model, stepper, train = run(1, group, optimizer, nodes)
        assert pn.load_checkpoint(path, model, stepper) == {"step": 3}
        table = model.table.weight
        moments = [x for x in stepper.state[table].values() if x.dim() > 0]
        assert moments
        for x in (table, *moments):
            assert isinstance(x, pn.NodeTensor)
            assert x.local().untyped_storage().nbytes() == table._rows.count * 5 * 8
        assert_same(train(4), expected, tol=0 if len(members) == 3 else 1e-8)


@pytest.mark.ranks(3)
def test_it_resumes_under_another_placement(tmp_path):
    expected, losses = run()[2](8), []
    for at, strategy in enumerate([None, ("task", 1), ("hybrid", 2), None]):
        model, optimizer, train = run(at, placed=strategy)
        if at:
            pn.load_checkpoint(tmp_path / "a", model, optimizer)
        losses += train(2)
        pn.save_checkpoint(tmp_path / "a", model, optimizer)
    assert_same(losses, expected, tol=1e-8)


@pytest.mark.ranks(1, 2)
def test_extras_and_every_generator_come_back(tmp_path):
    model, optimizer, train = run()
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    train(1), schedule.step()
    random.seed(rank()), np.random.seed(rank())
    extra = {"best": np.float32(0.5), "log": [(1, "a"), None], "schedule": schedule.state_dict()}
    pn.save_checkpoint(tmp_path / "a", model, optimizer, rows=model.table() * 2, **extra)

    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    expected = draw()
    other, fresh, _ = run(1)
    found = pn.load_checkpoint(tmp_path / "a", other, fresh)
    assert draw() == expected
    assert fresh.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.05
    assert type(found["rows"]) is torch.Tensor
    assert_same(found.pop("rows"), model.table().full() * 2, tol=0)
    assert found == extra


def flipped(raw, at):
    return raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]


@pytest.mark.ranks(1, 2)
def test_a_bad_file_is_refused_on_every_rank_and_changes_nothing(tmp_path):
    path = tmp_path / "a"
    model, optimizer, train = run()
    train(1)
    pn.save_checkpoint(path, model, optimizer)
    raw = path.read_bytes()
    train(1)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"][1]])
    places = random.Random(0).sample(range(len(raw) - 50), 10)
    cases = [(flipped(raw, at), "damaged") for at in places]
    cases += [(raw[:length], "cut short") for length in (0, 10, len(raw) // 2, len(raw) - 1)]
    cases += [(raw.replace(b"checkpoint 1 ", b"checkpoint 12 "), "format 12.*Upgrade")]
    for at, (content, message) in enumerate(cases):
        if rank() == 0:
            (tmp_path / str(at)).write_bytes(content)
        with pytest.raises(ValueError, match=message):
            pn.load_checkpoint(tmp_path / str(at), model, optimizer)
    with pytest.raises(FileNotFoundError, match="absent"):
        pn.load_checkpoint(tmp_path / "absent", model, optimizer)
    for now, then in zip(
        [model.state_dict(), optimizer.state_dict()["state"][1]], before, strict=True
    ):
        assert_same(
            list(now.values()),
            [x.full() if isinstance(x, pn.NodeTensor) else x for x in then.values()],
            tol=0,
        )


@pytest.mark.ranks(2)
def test_another_model_or_optimizer_is_refused_before_anything_is_loaded(tmp_path):
    model, optimizer, train = run()
    train(1)
    pn.save_checkpoint(tmp_path / "a", model, optimizer)
    pn.save_checkpoint(tmp_path / "bare", model)
    longer = run(1)[0]
    longer.more = torch.nn.Linear(1, 1)
    fresh = run(1)[0]
    for name, model, optimizer, message in [
        ("a", run(1, width=6)[0], None, r"'first.bias' has the shape \[4\] in the file"),
        ("a", longer, None, "only the model has 'more.weight'"),
        ("a", fresh, torch.optim.SGD(fresh.parameters()), "Adam, not SGD"),
        ("a", fresh, torch.optim.Adam(list(fresh.parameters())[::-1]), "the parameters"),
        ("bare", fresh, torch.optim.Adam(fresh.parameters()), "without an optimizer"),
    ]:
        before = model.table().full()
        with pytest.raises(ValueError, match=message):
            pn.load_checkpoint(tmp_path / name, model, optimizer)
        assert_same(model.table(), before, tol=0)


@pytest.mark.ranks(2)
def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "a"
    model, _, _ = run()
    if rank() == 0:
        (tmp_path / ".a.0123abcd.partial").touch()  # As a killed save leaves it.
    pn.save_checkpoint(path, model, step=1)
    with pytest.raises(TypeError, match="cannot hold 'where'"):
        pn.save_checkpoint(path, model, step=2, where=[tmp_path])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 22, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            pn.save_checkpoint(path, model, step=3, big=torch.zeros(1 << 21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert pn.load_checkpoint(path, model) == {"step": 1}
    assert os.listdir(tmp_path) == ["a"]


@pytest.mark.ranks(2)
def test_saving_on_one_rank_is_explained(tmp_path):
    model, _, _ = run()
    with pytest.raises(ValueError, match="save_checkpoint"):
        pn.save_checkpoint(tmp_path / "a", model) if rank() == 0 else model.table().full()


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loading_runs_no_code(tmp_path):
    from pyg_neutron.io.checkpoint import file

    file.write(tmp_path / "a", {"extra": Touch(tmp_path / "ran")})
    with pytest.raises(ValueError, match="Python objects"):
        pn.load_checkpoint(tmp_path / "a", torch.nn.Linear(1, 1))
    assert not (tmp_path / "ran").exists()


def test_lazy_layers_and_plain_torch_read_it(tmp_path):
    data = random_data()
    model, other = (torch.nn.ModuleList([GCNConv(-1, 2), GCNConv(-1, 2)]).double() for _ in "ab")
    expected = pn.parallelize(model)[0](data.x, data.edge_index)  # The second stays lazy.
    pn.save_checkpoint(tmp_path / "a", model)
    pn.load_checkpoint(tmp_path / "a", other)
    assert_same(other[0](data.x, data.edge_index), expected)
    weights = torch.load(tmp_path / "a", weights_only=True)["model"]
    assert_same(weights["0.lin.weight"], model[0].lin.weight, tol=0)


def test_parameters_outside_the_model_draw_a_warning(tmp_path):
    model, outside = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam([*model.parameters(), *outside.parameters()])
    with pytest.warns(UserWarning, match="outside the model"):
        pn.save_checkpoint(tmp_path / "a", model, optimizer)


@pytest.mark.ranks(1, 2)
def test_format_version_1_still_resumes():
    """The file was saved on 3 ranks after 3 steps, with the losses of the next two."""
    model, optimizer, train = run(1, dropout=0.0)
    extra = pn.load_checkpoint(FIXTURE, model, optimizer)
    assert extra["step"] == 3
    assert_same(train(2), extra["next_losses"], tol=1e-8)
