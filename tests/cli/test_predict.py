"""From tables to predictions for a later graph.

Commit 08f2726 trained the runs in `fixtures/release-1/runs`, and wrote their predictions. Never
write them again.
"""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.nn import GCNConv
from torch_geometric.utils import to_undirected

from commands import column, run
from support import assert_same, rank

RELEASED = Path(__file__).parents[1] / "fixtures" / "release-1" / "runs"
ENCODE = "--category plan --fill mean --scale --undirected"


def accounts(folder, name, count):
    """3% of them are frauds, which spend more. Returns the table and the pairs."""
    rng = np.random.default_rng(count)
    is_fraud, ids = np.arange(count) % 33 == 0, np.array([f"acct-{at}" for at in range(count)])
    spent = np.where(rng.random(count) < 0.1, np.nan, rng.normal(5e4 + 6e4 * is_fraud, 1e4))
    table = pd.DataFrame({"id": ids, "plan": rng.choice(["free", "pro"], count), "spent": spent})
    pairs = rng.integers(count, size=(2, count // 2))
    if rank() == 0:
        table.to_csv(folder / f"{name}-nodes.csv", index=False)
        pd.DataFrame({"from": ids[pairs[0]], "to": ids[pairs[1]]}).to_csv(folder / f"{name}.csv")
        labels = pd.DataFrame({"id": ids, "label": np.where(is_fraud, "fraud", "ok")})
        labels.to_csv(folder / f"{name}-labels.csv", index=False)
    return table, torch.from_numpy(pairs)


def convert(folder, name, flags):
    return run(
        f"convert {folder}/{name}.csv {folder}/{name} --features {folder}/{name}-nodes.csv {flags}"
    )


@pytest.mark.ranks(1, 2)
def test_three_commands_score_a_later_graph_as_plain_pyg_does(tmp_path):
    (first, _), (later, pairs) = accounts(tmp_path, "first", 700), accounts(tmp_path, "later", 900)
    convert(tmp_path, "first", f"--labels {tmp_path}/first-labels.csv {ENCODE}")
    run(f"train {tmp_path}/first --class-weights balanced --epochs 12 --out {tmp_path}/run")
    words = f"predict {tmp_path}/run --probabilities --predictions {tmp_path}/p.csv --overwrite"
    run(f"{words} {tmp_path}/later.csv --features {tmp_path}/later-nodes.csv")

    weights = torch.load(tmp_path / "run" / "checkpoint.pt")["extra"]["best_model"]
    convs = torch.nn.ModuleList([GCNConv(3, 64), GCNConv(64, 2)])
    convs.load_state_dict(dict(zip(convs.state_dict(), weights.values(), strict=True)))
    spent = ((later.spent - first.spent.mean()) / first.spent.std(ddof=0)).fillna(0)
    x = torch.tensor(np.stack([spent, later.plan == "free", later.plan == "pro"], 1)).float()
    index = to_undirected(pairs)
    expected = convs[1](convs[0](x, index).relu(), index).softmax(1)[:, 0]
    assert column(tmp_path / "p.csv", "id", str) == list(later.id)
    assert_same(column(tmp_path / "p.csv", "probability_fraud"), expected.tolist(), tol=1e-5)
    assert column(tmp_path / "p.csv", "prediction", str)[::33].count("fraud") > 20

    convert(tmp_path, "later", f"--like {tmp_path}/run")
    run(f"{words} {tmp_path}/later --memory-budget 1MiB --embeddings {tmp_path}/e.csv")
    assert_same(column(tmp_path / "p.csv", "probability_fraud"), expected.tolist(), tol=1e-5)
    assert_same(column(tmp_path / "e.csv", "embedding_3"), convs[0](x, index)[:, 3].tolist(), 1e-5)


def test_a_graph_that_does_not_fit_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    accounts(tmp_path, "first", 100), accounts(tmp_path, "later", 120)
    convert(tmp_path, "first", f"--labels first-labels.csv {ENCODE}")
    run("train first --epochs 1 --out run")
    for flags, message in [(ENCODE, "another scaling"), ("--fill 0", "1 features.*trained on 3")]:
        convert(tmp_path, "later", flags)
        assert re.search(f"{message}.*--like", run("predict run later", 1))
    for words, message in [
        ("run later.csv --features later-labels.csv", "no column of features"),
        ("run later.csv", "needs a table with the same columns"),
        ("run first --undirected", "is no table"),
        ("run nowhere", "no folder"),
        ("first first", "is no run"),
        ("run first --memory-budget 1KiB", "smallest that would do"),
        ("run first --predictions later.csv", "--overwrite"),
    ]:
        assert message in run(f"predict {words}", 1)
    assert not Path("predictions.csv").exists()
    convert(tmp_path, "first", f"--labels first-labels.csv {ENCODE.replace('--scale', '')}")
    assert "another scaling" in run("train first --epochs 2 --out run --resume", 1)


@pytest.mark.parametrize("values", ["100", "-100", "100,1000"])
def test_a_missing_quantity_is_not_learned_as_a_value(values, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = np.array(values.split(","), int)
    Path("e.csv").write_text("".join(f"{at},{at + 1}\n" for at in range(39)))
    pd.DataFrame(numbers + np.arange(20)[:, None] % 3, range(0, 40, 2)).add_prefix("y").to_csv(
        "y.csv"
    )
    run("convert e.csv g --labels y.csv")
    run("train g --task regression --epochs 1 --out run")
    mean = torch.load("run/checkpoint.pt")["extra"]["inputs"]["mean"]
    assert mean == pytest.approx(numbers + 1, abs=1)


def test_learned_vectors_score_only_their_own_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    accounts(tmp_path, "g", 100)
    run("convert g.csv g --labels g-labels.csv")
    run("train g --epochs 2 --out run --predictions trained.csv")
    run("predict run g")
    assert Path("predictions.csv").read_text() == Path("trained.csv").read_text()
    assert "other nodes" in run("predict run g.csv --nodes g-labels.csv --overwrite", 1)


@pytest.mark.parametrize(
    ("name", "label", "flags"),
    [
        ("classes", "kind", "--hidden 4 --epochs 6 --lr 0.1"),
        ("regression", "price", "--model gat --heads 2 --hidden 4 --epochs 3"),
    ],
)
def test_released_runs_predict_and_resume(name, label, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "runs"))
    losses = column(f"{name}/metrics.csv", "loss")

    def assert_as_released():
        kind = str if name == "classes" else float
        found, expected = (
            column(x, "prediction", kind) for x in ("predictions.csv", f"{name}.csv")
        )
        assert found == (expected if kind is str else pytest.approx(expected, rel=1e-5))

    run(f"convert edges.csv g --features nodes.csv --column label={label}")
    run(f"predict {name} g")
    assert_as_released()
    bare = f"predict {name} edges.csv --features nodes.csv --drop {label} --overwrite"
    assert "--resume once" in run(bare, int(name == "regression"))
    run(f"train g {flags} --out {name} --resume")
    run(bare)
    assert_as_released()
    run(f"train g {flags} --out {name} --resume --epochs 8")
    assert column(f"{name}/metrics.csv", "loss")[: len(losses)] == losses
