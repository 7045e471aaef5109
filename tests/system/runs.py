"""A short run of `pyg-neutron train`, and how to follow it and compare it with another."""

import sys
import time
from contextlib import suppress

import psutil
import torch

from pyg_neutron.cli import main

EPOCHS, PATIENCE = 16, 120
TRAIN = ["train", "generated:300", "--hidden=1024", "--device=cpu", "--resume"]
TRAIN += [f"--epochs={EPOCHS}", "--save-every=2", "--eval-every=2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def wait_for(condition, what, pause=0.01):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"No sign of {what} in {PATIENCE} s"
        time.sleep(pause)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def epochs_saved(folder):
    path = folder / "metrics.csv"
    return path.read_text().count("\n") - 1 if path.exists() else 0


def finish(folders, strategy="tensor"):
    """Trains to the last epoch in each folder. Every rank must call this."""
    for folder in folders:
        assert main([*TRAIN, f"--out={folder}", f"--strategy={strategy}"]) == 0


def assert_same_run(folder, reference):
    """The weights, the optimiser's state and every loss are equal, bit for bit."""
    ours, theirs = (torch.load(x / "checkpoint.pt", weights_only=True) for x in (folder, reference))
    for state in (ours, theirs):
        state["kept"] = [state["model"], state["optimizer"]["state"], state["extra"]["best_model"]]
        state["kept"].append([row["loss"] for row in state["extra"]["history"]])
    torch.testing.assert_close(ours["kept"], theirs["kept"], rtol=0, atol=0)
    assert sorted(x.name for x in folder.iterdir()) == ["checkpoint.pt", "metrics.csv"]
