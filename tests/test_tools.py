"""What surrounds a model: metrics, collectives, NumPy, seeds, loaders and Lightning."""

import copy
import multiprocessing
import os
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.loader import DataListLoader, DataLoader, RandomNodeLoader

import pyg_neutron as pn
from pyg_neutron.tensor import layout_of

from support import (
    ROOT,
    as_large,
    assert_same,
    assert_same_gradients,
    divide,
    random_data,
    randomized,
    rank,
    size,
)

from_data = pn.FeatureSlicedData.from_data


@contextmanager
def caught():
    """Lists the warnings of a block."""
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always", UserWarning)
        yield found


def metrics(**options):
    import torchmetrics as tm

    options |= {"task": "multiclass", "num_classes": 3}
    kinds = (tm.AUROC, tm.AveragePrecision, tm.ConfusionMatrix, tm.Accuracy, tm.StatScores)
    return tm.MetricCollection([kind(**options) for kind in kinds])


@pytest.fixture
def torchmetrics():
    pytest.importorskip("torchmetrics")


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("torchmetrics")
@pytest.mark.parametrize("method", ["update", "forward"])
def test_metrics_of_divided_rows_are_those_of_one_process(method):
    data, ours, reference = random_data(features=3), metrics(), metrics(sync_on_compute=False)
    sliced = from_data(data)
    for _ in range(2):
        for mask in (data.train_mask, torch.arange(23) < 9):  # Rank 1 has none of the second.
            with caught() as found:
                for metric, given in ((ours, sliced), (reference, data)):
                    getattr(metric, method)(given.x[mask], given.y[mask])
                assert_same(ours.compute(), reference.compute())
            assert not found
        ours.reset(), reference.reset()


@pytest.mark.ranks(3)
@pytest.mark.usefixtures("torchmetrics")
def test_a_metric_on_a_subgroup_counts_each_row_once():
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2])][rank() // 2]
    data = [random_data(nodes, features=3) for nodes in (23, 17)][rank() // 2]
    sliced, ours = from_data(data, group=group), metrics(process_group=group)
    reference = metrics(sync_on_compute=False)
    with caught() as found:
        ours.update(sliced.x, sliced.y)
        reference.update(data.x, data.y)
        assert_same(ours.compute(), reference.compute())
    assert not found


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("torchmetrics")
def test_a_metric_that_only_stores_divided_rows():
    from torchmetrics import SpearmanCorrCoef
    from torchmetrics.functional import spearman_corrcoef

    metric, pair = SpearmanCorrCoef(), torch.randn(2, 23, dtype=torch.float64)
    scores, targets = map(divide, pair)
    F.mse_loss(scores, targets)  # Metrics are watched from the first plain result on.
    metric.update(scores, targets)
    with caught() as found:
        assert_same(metric.compute(), spearman_corrcoef(*pair))
    assert not found


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("torchmetrics")
def test_a_metric_of_plain_rows_warns_if_the_ranks_repeat_them():
    data = random_data(features=3)
    sliced, index = from_data(data), torch.arange(20)

    def matrix(data, index, **options):
        metric = metrics(**options)["MulticlassConfusionMatrix"]
        metric.update(data.x[index], data.y[index])
        return metric.compute()

    expected = matrix(data, index, sync_on_compute=False)
    with pytest.warns(UserWarning, match="sync_on_compute=False"):
        matrix(sliced, index)
    with caught() as found:
        assert_same(matrix(sliced, index, sync_on_compute=False), expected)
        assert_same(matrix(sliced, index[rank() :: size()]), expected)
    assert not found


@pytest.mark.ranks(1, 2)
def test_a_collective_acts_on_the_whole_tensor():
    whole = torch.arange(14.0).view(7, 2)
    for reduce in (
        dist.all_reduce,
        lambda x: dist.all_reduce(x, async_op=True).wait(),
        lambda x: dist.group.WORLD.allreduce([x]).wait(),
        lambda x: dist.all_reduce(x.unsqueeze(0)),
    ):
        reduce(x := divide(whole))
        assert_same(x, whole * size())

    x = divide(whole).requires_grad_()
    square = x * x
    for blank in (x, whole):
        parts = [torch.zeros_like(blank) for _ in range(size())]
        dist.all_gather(parts, x.detach())
        assert_same(parts, [whole] * size())
    square.sum().backward()  # To be read is no edit.
    assert_same(x.grad, 2 * whole)


@pytest.mark.ranks(2)
def test_a_collective_without_a_meaning_is_refused():
    x = divide(torch.ones(4, 2))
    with pytest.raises(ValueError, match="different values"):
        dist.reduce(x, 0)
    with pytest.raises(TypeError, match="between two ranks"):
        dist.recv(x, 0) if rank() else dist.send(x, 1)
    assert_same(x, torch.ones(4, 2))


@pytest.mark.ranks(1, 2)
def test_an_array_is_a_copy_that_can_be_written():
    whole = torch.rand(7, 2)
    x = divide(whole).requires_grad_()
    for pick in (lambda x: x, lambda x: x[3], torch.t, torch.flatten):
        for convert in (lambda x: x.detach().cpu().numpy(), lambda x: np.asarray(x.detach())):
            scores = convert(pick(x))
            scores[scores < 0.5] = 0
            assert_same(torch.from_numpy(scores), pick(whole * (whole >= 0.5)))
    assert_same(x, whole)


RANDOM = {
    "dropout": lambda data: F.dropout(data.x),
    "noise": lambda data: torch.randn_like(data.x),
    "attention": lambda data: layer_on(data, pyg.GATConv(5, 2, dropout=0.5)),
    "edges": lambda data: layer_on(data, pyg.APPNP(1, 0.1, dropout=0.5)),
    "a message": lambda data: layer_on(data, pyg.TransformerConv(5, 2, dropout=0.5)),
    "a chain": lambda data: layer_on(
        data, pn.DecoupledSequential(nn.Dropout(), pyg.GCNConv(5, 2), recompute=True)
    ),
}


def layer_on(data, layer):
    with as_large(), torch.no_grad():
        group = layout_of(data.x).group.handle
        return pn.parallelize(layer.double(), group=group)(data.x, data.edge_index)


@pytest.mark.ranks(2)
def test_unlike_generators_warn_once():
    for name, differ in [*((name, True) for name in RANDOM), ("dropout", False)]:
        torch.manual_seed(0)
        data = from_data(random_data(), group=dist.new_group())
        torch.manual_seed(rank() * differ)
        with caught() as found:
            RANDOM[name](data), RANDOM[name](data)
        assert sum("generators differ" in str(each.message) for each in found) == differ, name


def assert_same_step(model, reference, ours, data, pick=lambda out, data: out):
    losses = []
    for net, given in ((model, ours), (reference, data)):
        net.zero_grad()
        losses.append(F.cross_entropy(pick(net(given.x, given.edge_index), given), given.y))
        losses[-1].backward()
    assert_same(*losses)
    assert_same_gradients(model, reference)


def pair():
    reference = randomized(pyg.GraphSAGE(5, 4, 2, 3))
    return pn.parallelize(copy.deepcopy(reference)), reference


@pytest.mark.ranks(2)
def test_a_loader_of_one_graph_leaves_it_divided():
    data, (model, reference) = random_data(), pair()
    plan = pn.make_plan(model, data, strategy="task")
    for sliced in (
        from_data(data),
        from_data(data, divide_edges=True, partition=torch.arange(23) % 2),
        from_data(data, memory_budget="64MiB"),
        plan.place(data),
    ):
        with caught() as found:
            (batch,) = DataLoader([sliced])
            assert_same_step(model, reference, batch, data)
        assert not found
        assert all(type(batch[key]) is type(sliced[key]) for key in ("x", "y", "edge_index"))
        assert vars(layout_of(batch.x)) == vars(layout_of(sliced.x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"divide_edges": True}, {"src": 0}], ids=str)
def test_each_batch_of_a_loader_can_be_divided(options):
    model, reference = pair()
    graphs = [random_data(5 + at, 20 + at) for at in range(6)]
    for graph in graphs:
        graph.y = graph.y[:1]

    def pooled(out, data):
        return pyg.global_mean_pool(out, data.batch, data.num_graphs)

    for batch in DataLoader(graphs * 3, batch_size=3, shuffle=True):
        assert_same_step(model, reference, from_data(batch, **options), batch, pooled)
    for batch in RandomNodeLoader(random_data(40, 400), 2, shuffle=True):
        assert_same_step(model, reference, from_data(batch, **options), batch)


@pytest.mark.ranks(2)
def test_a_loader_s_workers_refuse_divided_data():
    data, (model, reference) = random_data(), pair()
    sliced = from_data(data, divide_edges=True)
    graph = Data(edge_index=sliced.edge_index, num_nodes=23)
    forked = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 20}
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=False):
        for loader in (
            DataLoader([sliced], **forked),
            DataLoader([graph], **forked),
            DataListLoader([sliced], **forked),
            DataListLoader([graph], **forked),
            torch.utils.data.DataLoader([data], None, collate_fn=from_data, **forked),
        ):
            batches = iter(loader)
            with pytest.raises(RuntimeError, match="num_workers=0"):
                next(batches)
            batches._shutdown_workers()  # Left to the garbage collector, this takes seconds.
        with pytest.raises(RuntimeError, match="num_workers=0"):
            iter(DataLoader([sliced], num_workers=1, multiprocessing_context="spawn"))
        (batch,) = DataLoader([data], **forked)
    assert_same_step(model, reference, from_data(batch), data)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("way", ["from_data", "src", "load"])
def test_ranks_that_a_sampler_hands_different_snapshots_are_stopped(tmp_path, way):
    graph, model, snapshots = random_data(), pn.parallelize(randomized(pyg.GCN(5, 4, 2, 3))), []
    for at in range(size()):
        graph.x, graph.y = torch.randn_like(graph.x), graph.y.roll(1)
        data = pn.FeatureSlicedData.from_data(graph, src=0 if way == "src" else None)
        if way == "load":
            data.save(tmp_path / str(at))
            data = pn.FeatureSlicedData.load(tmp_path / str(at))
        snapshots.append(data)

    def step(features, labels):
        F.cross_entropy(model(features.x, features.edge_index), labels.y).backward()

    for data in snapshots * 3:
        step(data, data)
    own, first = snapshots[rank()], snapshots[0]
    for chosen in [(own, first), (first, own)]:
        with pytest.raises(ValueError, match=r"ranks differ.*use_distributed_sampler=False"):
            step(*chosen)


def recipe(heading):
    """The first example under a heading of the manual."""
    section = (ROOT / "docs" / "ecosystem.md").read_text().split(f"## {heading}\n")[1]
    return section.split("```python\n")[1].split("```")[0]


@pytest.fixture
def lightning():
    pytest.importorskip("lightning")


@pytest.mark.ranks(2)
@pytest.mark.usefixtures("lightning")
def test_the_manual_s_lightning_recipe_trains_as_one_process(tmp_path):
    names = {"torch": torch, "pn": pn}
    exec(recipe("Lightning"), names)
    data, reference = random_data(), randomized(pyg.GCN(5, 4, 2, 3))
    data.val_mask = ~data.train_mask
    module, outputs = names["WholeGraph"](copy.deepcopy(reference), data, classes=3), []
    module.model.register_forward_hook(lambda _, inputs, out: outputs.append(type(out)))
    with mock.patch.dict(os.environ, LOCAL_RANK=str(rank())), caught() as found:
        trainer = names["L"].Trainer(
            accelerator="cpu",
            devices=size(),
            strategy="ddp",
            use_distributed_sampler=False,
            max_epochs=6,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(module)
    assert set(outputs) == {pn.NodeTensor}
    assert not [warning for warning in found if "pyg_neutron" in warning.filename]

    optimizer = torch.optim.Adam(reference.parameters(), 0.01)
    for _ in range(6):
        optimizer.zero_grad()
        out = reference(data.x, data.edge_index)
        F.cross_entropy(out[data.train_mask], data.y[data.train_mask]).backward()
        optimizer.step()
    hits = reference.eval()(data.x, data.edge_index).argmax(1) == data.y
    assert_same(trainer.callback_metrics["accuracy"], hits[data.val_mask].float().mean())
    saved = torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]
    assert_same(saved, {f"model.{key}": x for key, x in reference.state_dict().items()})
