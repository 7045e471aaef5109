"""The examples and the benchmark. One starts under torchrun, the others in running processes."""

import io
import json
import os
import re
import runpy
import subprocess
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch

from support import ROOT, rank, real_data, size


def run(script, *options):
    """What a script prints, as `python` or torchrun would start it."""
    path, environment = ROOT / script, {"RANK": str(rank()), "WORLD_SIZE": str(size())}
    with (
        mock.patch.object(sys, "argv", [str(path), *options]),
        mock.patch.object(sys, "path", [str(path.parent), *sys.path]),
        mock.patch.dict(os.environ, environment if size() > 1 else {}),
        redirect_stdout(io.StringIO()) as output,
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, output.getvalue()
    return output.getvalue()


def last_percentage(output):
    return float(re.findall(r"([\d.]+)%", output)[-1])


def test_gcn_gives_one_result_under_python_and_torchrun():
    script, options = "examples/gcn.py", ["--epochs=50", "--device=cpu"]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", *torchrun, "--nproc-per-node=2", ROOT / script, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)
    assert done.returncode == 0, done.stderr
    alone, divided = (
        [float(x) for x in re.findall(r"\d+\.\d+", text)]
        for text in (run(script, *options), done.stdout)
    )
    assert divided == pytest.approx(alone, rel=1e-3)
    assert last_percentage(done.stdout) > 85


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "least"),
    [
        *[("gat", 80), ("decoupled", 80), ("link_prediction", 90), ("rgcn", 75)],
        *[("custom_layer", 65), ("graph_transformer", 65), ("mesh_simulator", 85)],
    ],
)
def test_the_other_examples_learn(name, least):
    output = run(f"examples/{name}.py")
    assert output == "" if rank() else last_percentage(output) > least


def test_gcn_on_cora(tmp_path):
    output = run("examples/gcn.py", "--root", real_data("Cora", tmp_path), "--runs=2")
    assert last_percentage(output) >= 81


def test_the_gpu_benchmark_gives_pyg_s_loss(tmp_path):
    options = [
        "--suites=gpu",
        "--only=GATv2 Cora",
        "--rounds=1",
        "--seconds=0",
        f"--output={tmp_path}",
    ]
    output = run("benchmarks/run.py", *options, *["--device=cpu"] * (not torch.cuda.is_available()))
    ours, theirs = map(float, re.findall(r"([\d.]+) \|$", output, re.M))
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_the_benchmark_writes_its_results(tmp_path):
    options = ["--suites=ranks", "--only=no pipeline", "--shape=tiny", "--rounds=1", "--seconds=0"]
    assert "no pipeline" in run("benchmarks/run.py", *options, f"--output={tmp_path}")
    ((ranks,),) = json.loads((tmp_path / "results.json").read_text())["ranks"].values()
    assert len(ranks) == 2 and all(rank["seconds"] > 0 and rank["added"] > 0 for rank in ranks)
