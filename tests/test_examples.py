"""The examples and the benchmark, started as a user would start them."""

import json
import re
import subprocess
import sys

import pytest

from support import ROOT, real_data


def run(script, *options, ranks=1):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, ROOT / script, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def last_percentage(output):
    return float(re.findall(r"([\d.]+)%", output)[-1])


def test_gcn_gives_one_result_under_python_and_torchrun():
    alone, divided = (
        run("examples/gcn.py", "--epochs=50", "--device=cpu", ranks=n) for n in (1, 2)
    )
    numbers = [[float(x) for x in re.findall(r"\d+\.\d+", text)] for text in (alone, divided)]
    assert numbers[1] == pytest.approx(numbers[0], rel=1e-3)
    assert last_percentage(divided) > 85


@pytest.mark.parametrize(
    ("name", "least"),
    [("gat", 80), ("decoupled", 80), ("link_prediction", 90), ("rgcn", 75), ("custom_layer", 65)],
)
def test_the_other_examples_learn(name, least):
    assert last_percentage(run(f"examples/{name}.py", ranks=2)) > least


def test_gcn_on_cora(tmp_path):
    output = run("examples/gcn.py", "--root", real_data("Cora", tmp_path), "--runs=5", ranks=2)
    assert last_percentage(output) >= 81


def test_the_benchmark_writes_its_results(tmp_path):
    options = ["--shape=tiny", "--rounds=1", "--only=GCN prod.*no overlap", f"--output={tmp_path}"]
    assert "no overlap" in run("benchmarks/run.py", *options)
    (result,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert result["ranks"] == 2 and result["epoch"] > 0 and result["added"] > result["graph"] > 0
