import os
import re
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import HeteroData
from torch_geometric.nn import GCNConv

import pyg_neutron as pn
from pyg_neutron.cli import folder, main, trainer
from pyg_neutron.cli.metrics import average_precision, roc_auc
from pyg_neutron.data.generators import communities

from commands import column, run
from support import assert_same, rank, real_data, size


def train(words, status=0, terminal=False):
    return run(f"train {words}", status, terminal)


def saved(path, nodes=200, **changes):
    data = communities(nodes).update(changes)
    pn.FeatureSlicedData.from_data(data).save(path)
    return data


@pytest.mark.ranks(1, 2)
def test_losses_metrics_and_outputs_are_those_of_plain_pyg(tmp_path):
    graph = communities(200).edge_index
    data = saved(tmp_path / "g", edge_weight=torch.rand(graph.size(1)))
    torch.manual_seed(0)
    first, last = convs = torch.nn.ModuleList([GCNConv(32, 8), GCNConv(8, 5)])
    optimizer, epochs = torch.optim.Adam(convs.parameters(), 0.2, weight_decay=5e-4), []

    def forward():
        hidden = first(data.x, graph, data.edge_weight)
        return hidden, last(hidden.relu(), graph, data.edge_weight)

    while not epochs or epochs[-1][1] == max(x[1] for x in epochs):  # The last is not the best.
        assert len(epochs) < 50
        optimizer.zero_grad()
        loss = F.cross_entropy(forward()[1][data.train_mask], data.y[data.train_mask])
        loss.backward()
        optimizer.step()
        hidden, out = forward()
        accuracy = (out.argmax(1) == data.y)[data.val_mask].double().mean().item()
        epochs.append((loss.item(), accuracy, hidden, out))

    words = f"{tmp_path}/g --hidden 8 --dropout 0 --epochs {len(epochs)} --lr 0.2 --out {tmp_path}"
    text = train(f"{words} --predictions {tmp_path}/p.csv --embeddings {tmp_path}/e.csv")
    assert_same(column(tmp_path / "metrics.csv", "loss"), [x[0] for x in epochs], tol=1e-4)
    assert_same(column(tmp_path / "metrics.csv", "val_accuracy"), [x[1] for x in epochs])
    best = max(range(len(epochs)), key=lambda at: epochs[at][1])
    assert text == "" if rank() else f"Best epoch {best + 1}:" in text
    *_, hidden, out = epochs[best]
    assert column(tmp_path / "p.csv", "prediction", int) == out.argmax(1).tolist()
    assert_same(column(tmp_path / "p.csv", "probability"), out.softmax(1).amax(1).tolist(), 1e-4)
    assert_same(column(tmp_path / "e.csv", "embedding_7"), hidden[:, 7].tolist(), tol=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "changes", "ways"),
    [
        ("gcn", {"x": None}, ["", "--strategy task", "--memory-budget 4MiB"]),
        ("sage", {}, ["--strategy auto --memory-budget 1GiB", ""]),
        ("gat --decoupled", {}, ["--strategy hybrid", "--memory-budget 4MiB"]),
        ("gatv2 --layers 3", {}, ["--memory-budget 4MiB", "--strategy task"]),
    ],
)
def test_a_run_resumes_under_any_strategy_or_budget(tmp_path, model, changes, ways):
    saved(tmp_path / "g", **changes)
    words = f"{tmp_path}/g --model {model} --hidden 8 --resume --out {tmp_path}"
    train(f"{words}/a --epochs {len(ways)}")
    for epochs, way in enumerate(ways, 1):
        text = train(f"{words}/b --epochs {epochs} {way} --predictions {tmp_path}/p.csv")
        assert rank() or epochs == 1 or f"Resumed after epoch {epochs - 1}" in text
    assert_same(*(column(tmp_path / name / "metrics.csv", "loss") for name in "ab"), tol=1e-5)


@pytest.mark.ranks(2)
def test_each_kind_of_label_is_learned(tmp_path):
    y = communities(500).y
    partly = y.float().where(torch.arange(500) % 7 > 0, torch.nan)[:, None]
    bare = dict.fromkeys(["train_mask", "val_mask", "test_mask"])
    indices = {"train_idx": torch.arange(300), "valid_idx": torch.arange(300, 500)}
    for at, (changes, metric, is_good) in enumerate(
        [
            ({"y": partly, "class_names": list("abcde"), **indices}, "accuracy", lambda x: x > 0.7),
            ({"y": F.one_hot(y)}, "roc_auc", lambda x: x > 0.9),
            ({"y": 1e6 + 1000.5 * y}, "rmse", lambda x: x < 1100),  # The mean scores 1415.
        ]
    ):
        saved(path := tmp_path / str(at), 500, **bare, **changes)
        train(
            f"{path} --epochs 12 --eval-every 12 --lr 0.02 --out {path}r --predictions {path}.csv"
        )
        assert is_good(float(column(f"{path}r/metrics.csv", f"val_{metric}", str)[-1])), metric
    assert set(column(tmp_path / "0.csv", "prediction", str)) == set("abcde")
    assert 0 <= min(column(tmp_path / "1.csv", "probability_4")) < 0.5
    assert min(column(tmp_path / "2.csv", "prediction")) > 0.99e6


def test_roc_auc_counts_pairs():
    scores, labels = torch.randint(5, (40, 3)).float(), torch.randint(2, (40, 3))
    labels[:, 2] = 0
    pairs = [scores[labels[:, at] == 1, at, None] - scores[labels[:, at] == 0, at] for at in (0, 1)]
    expected = sum((x.sign() + 1).mean().item() / 4 for x in pairs)
    assert roc_auc(scores, labels) == pytest.approx(expected)


def test_a_dataset_by_name_with_a_progress_bar(tmp_path):
    text = train(f"Cora --root {real_data('Cora', tmp_path)} --epochs 20", terminal=True)
    best = next(line for line in text.splitlines() if line.startswith("Best epoch"))
    assert "20/20 [" in text and float(best.split()[-1]) > 0.78


def test_ranks_are_started_and_their_refusal_is_one_line(tmp_path):
    words = f"generated:100 --ranks 2 --lr 1e9 --weight-decay 1e9 --layers 9 --out {tmp_path}"
    text = train(f"{words} --save-every 1", 1)
    assert "Ranks: 2" in text and "Lower --lr" in text
    assert column(tmp_path / "metrics.csv", "epoch", int)[0] == 1


@pytest.mark.ranks(1, 2)
def test_an_earlier_run_is_replaced_only_when_asked(tmp_path):
    words = f"generated:100 --epochs 1 --out {tmp_path}/run"
    train(f"{words} --predictions {tmp_path}/p.csv")
    before = (tmp_path / "run" / "checkpoint.pt").read_bytes()
    assert "Pass --resume" in train(words, 1)
    assert "p.csv exists" in train(f"{words}2 --predictions {tmp_path}/p.csv", 1)
    assert "with --hidden 64, not 8" in train(f"{words} --resume --hidden 8", 1)
    assert "with the graph 100 nodes" in train(f"{words.replace('100', '101', 1)} --resume", 1)
    with ExitStack() as stack:
        if rank() == 0:
            folder.claim(tmp_path / "run", stack)
        assert "Another run is writing" in train(f"{words} --overwrite", 1)
    if size() > 1:
        assert "--node-rank 0" in train(f"{words}{'' if rank() else 'x'} --resume", 1)
        assert "differ in --seed" in train(f"{words} --overwrite --seed {rank()}", 1)
        assert "Drop --ranks" in train(f"{words} --ranks 3", 1)
    assert (tmp_path / "run" / "checkpoint.pt").read_bytes() == before
    train(f"{words} --overwrite --hidden 8")
    assert (tmp_path / "run" / "checkpoint.pt").read_bytes() != before


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("generated --epoch 3", 2, "unrecognized arguments"),
        ("generated --model gnc", 2, "gatv2"),
        ("generated --lr nan", 2, "must be a number from 0"),
        ("generated --ranks 0", 2, "must be a whole number from 1"),
        ("generated --out a --resume --overwrite", 2, "not allowed with"),
        ("generated --resume", 1, "needs --out"),
        ("generated --model gat --hidden 9", 1, "multiple of --heads"),
        ("generated --model sage --decoupled", 1, "needs --model gcn"),
        ("generated --memory-budget lots", 1, "2GiB"),
        ("generated --memory-budget 1KiB", 1, "smallest that would do"),
        ("generated --strategy task", 1, "needs 2 ranks"),
        ("generated --task multilabel", 1, "does not fit"),
        ("generated --predictions p.txt", 1, "must end in"),
        ("generated --predictions p.csv --embeddings ./p.csv", 1, "Two outputs"),
        ("generated --predictions file/p.csv", 1, "Cannot write"),
        ("generated --embeddings e.csv --layers 1", 1, "needs a hidden layer"),
        ("generated --out file", 1, "is a file"),
        ("generated:10000000000", 1, "100 to 9999999"),
        ("Cora --ranks 2", 1, "--root"),
        ("Corra --root .", 1, "Cora"),
        (".", 1, "manifest"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, words, status, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    assert message in train(words, status)
    assert os.listdir() == ["file"]


def test_a_graph_that_cannot_be_learned_gets_one_line(tmp_path):
    for changes, message in [
        ({"y": None}, "no label"),
        ({"y": torch.arange(200) % 2 * 2 - 1}, "Classes count from 0"),
        ({"train_mask": torch.zeros(200, dtype=torch.bool)}, "No training node"),
        ({"x": torch.full((200, 2), torch.nan)}, "have NaN"),
        ({"x": torch.eye(200).to_sparse()}, "dense matrix"),
        ({"edge_index": None}, "its edges"),
    ]:
        saved(tmp_path / "g", **changes)
        assert message in train(f"{tmp_path}/g", 1)
    pn.FeatureSlicedData.from_data(HeteroData(a={"x": torch.ones(2, 2)})).save(tmp_path / "g")
    assert "node types" in train(f"{tmp_path}/g", 1)


def test_predictions_that_appear_during_a_run_are_kept(tmp_path, capsys):
    path = tmp_path / "p.csv"
    with mock.patch("pyg_neutron.cli.trainer.Trainer.fit", lambda _: path.write_text("theirs")):
        assert main(["train", "generated:200", "--predictions", str(path)]) == 1
    assert path.read_text() == "theirs" and "--overwrite" in capsys.readouterr().err


@pytest.mark.ranks(1, 2)
def test_few_labels_are_pruned_with_the_same_metrics(tmp_path):
    part = torch.arange(400) // 10
    saved(tmp_path / "g", 400, train_mask=part == 0, val_mask=part == 1, test_mask=part == 2)
    words = f"{tmp_path}/g --epochs 3 --hidden 8 --out {tmp_path}"
    assert "rows that reach them" not in train(f"{words}/whole")
    for name, way in (("memory", ""), ("files", "--memory-budget 4MiB")):
        with mock.patch.object(trainer, "TOY_NODES", 0):
            text = train(f"{words}/{name} {way}")
        assert rank() or "Only 2.5% of the nodes are trained on" in text
        for key in ("loss", "train_accuracy", "val_accuracy", "test_accuracy"):
            found = (column(tmp_path / out / "metrics.csv", key) for out in (name, "whole"))
            assert_same(*found, tol=1e-5)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "gatv2 --decoupled"])
def test_a_small_budget_is_refused_at_once_with_a_figure_that_works(tmp_path, model):
    index = communities(600).edge_index
    index[1, :500] = 3
    saved(tmp_path / "g", 600, edge_index=index)
    outputs = f"--predictions {tmp_path}/p.csv" + f" --embeddings {tmp_path}/e.csv" * (
        " " not in model
    )
    words = f"{tmp_path}/g --model {model} --epochs 1 {outputs} --memory-budget"
    refusal = train(f"{words} 70KiB", status=1)
    assert "Epoch" not in refusal and "DecoupledSequential" not in refusal
    train(f"{words} {re.search(r'would do is ([0-9]+[KMG]iB)', refusal)[1]}")
    assert len(column(tmp_path / "p.csv", "prediction")) == 600


@pytest.mark.ranks(1, 2)
def test_two_classes_get_the_metrics_of_scikit_learn_and_may_be_balanced(tmp_path):
    metrics = pytest.importorskip("sklearn.metrics")
    y = (communities(400).y > 0).long()
    data = saved(tmp_path / "g", 400, y=y, class_names=["rare", "usual"])
    words = (
        f"{tmp_path}/g --hidden 8 --dropout 0 --epochs 1 --class-weights balanced --probabilities"
    )
    text = train(f"{words} --out {tmp_path} --predictions {tmp_path}/p.csv")
    assert rank() or "Average precision is for the class 'rare'" in text

    torch.manual_seed(0)
    first, last = GCNConv(32, 8), GCNConv(8, 2)
    out = last(first(data.x, data.edge_index).relu(), data.edge_index)[data.train_mask]
    loss = F.cross_entropy(out, y[data.train_mask], 1 / y[data.train_mask].bincount())
    score = torch.tensor(column(tmp_path / "p.csv", "probability_rare"))[data.val_mask]
    is_rare = y[data.val_mask] == 0
    for name, expected in {
        "loss": loss.item(),
        "val_roc_auc": metrics.roc_auc_score(is_rare, score),
        "val_average_precision": metrics.average_precision_score(is_rare, score),
        "val_balanced_accuracy": metrics.balanced_accuracy_score(is_rare, score > 0.5),
    }.items():
        assert column(tmp_path / "metrics.csv", name) == pytest.approx([expected], abs=1e-5), name
    ties = torch.randint(4, (50,)).float(), torch.rand(50) < 0.3
    assert average_precision(*ties) == pytest.approx(metrics.average_precision_score(*ties[::-1]))


@pytest.mark.ranks(1, 2)
def test_a_worthless_model_is_called_so(tmp_path):
    y = (torch.arange(400) % 40 == 0).long()
    times = 1.7e9 + torch.arange(400.0)
    saved(tmp_path / "g", 400, y=y, x=torch.stack([torch.randn(400), times, y.float()], 1))
    text = train(f"{tmp_path}/g --epochs 3")
    for warning in (
        "feature 1 has values of about 1.7e+09",
        "feature 2 equals the label",
        "no better than the commonest",
    ):
        assert rank() or warning in text
    assert "Warning" not in train("generated:300 --epochs 10")


def test_a_killed_run_keeps_its_metrics_and_never_resumes_as_the_one_it_replaced(tmp_path):
    words = f"generated:100 --hidden 4 --save-every 2 --out {tmp_path}"
    step, saves = trainer.Trainer._epoch, []

    def killed_at(last):
        def epoch(self, epoch):
            if epoch == last:
                raise KeyboardInterrupt
            return step(self, epoch)

        return mock.patch.object(trainer.Trainer, "_epoch", epoch)

    def save(*args, history, **extra):
        saves.append(len(history))
        pn.save_checkpoint(*args, history=history, **extra)

    with mock.patch.object(trainer, "save_checkpoint", save):
        train(f"{words} --epochs 8")
    assert saves == [2, 2, 2, 8]  # Their sum is linear in the epochs.
    losses = column(tmp_path / "metrics.csv", "loss")
    assert "multilabel" in train(f"{words} --overwrite --task multilabel", 1)
    assert column(tmp_path / "metrics.csv", "loss") == losses

    with killed_at(1):
        train(f"{words} --overwrite", 130)
    with killed_at(6):
        assert "no checkpoint yet" in train(f"{words} --resume --epochs 8", 130)
    (tmp_path / "metrics.csv").write_text((tmp_path / "metrics.csv").read_text()[:-20])
    train(f"{words} --resume --epochs 8")
    assert column(tmp_path / "metrics.csv", "loss") == losses
    assert sorted(os.listdir(tmp_path)) == ["checkpoint.pt", "metrics.csv"]


@pytest.mark.parametrize(
    "allocate", [lambda *_: torch.empty(1 << 46), lambda *_: bytearray(1 << 48)]
)
def test_running_out_of_memory_gets_one_line_and_leaves_nothing(allocate, tmp_path):
    with mock.patch.object(trainer.Trainer, "_step", allocate):
        assert "out of memory" in train(f"generated:100 --out {tmp_path}/run", 1)
    (tmp_path / "edges.csv").write_text("1,2\n")
    with mock.patch("pyg_neutron.io.store.StoreWriter.edges", allocate):
        assert "--memory-budget" in run(f"convert {tmp_path}/edges.csv {tmp_path}/graph", 1)
    assert os.listdir(tmp_path) == ["edges.csv"]
