"""Kills a process of `pyg-neutron train` at random moments, resumes, and compares the weights."""

import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import pytest
import torch.distributed as dist

import pyg_neutron as pn

from support import rank
from system.runs import (
    EPOCHS,
    TORCHRUN,
    TRAIN,
    assert_same_run,
    epochs_saved,
    finish,
    is_alive,
    wait_for,
)

CASES = [  # What starts the ranks, what is killed, and when.
    ("--ranks", "rank 0", "save"),
    ("--ranks", "rank 1", "training"),
    ("--ranks", "launcher", "save"),
    ("torchrun", "rank 0", "save"),
    ("--ranks", "supervisor", "training"),
    ("--ranks", "rank 1", "save"),
    ("--ranks", "launcher", "start"),
    ("torchrun", "rank 1", "training"),
    ("--ranks", "rank 0", "start"),
    ("torchrun", "launcher", "training"),
]


def trial(folder, starter, victim, moment, draw, strategy="tensor"):
    """Returns the seconds until the last process has gone, and the output."""
    words = [sys.executable, "-m", "pyg_neutron", *TRAIN, f"--out={folder}", "--ranks=2"]
    words.append(f"--strategy={strategy}")
    if starter == "torchrun":
        options = ["--standalone", "--local-addr=127.0.0.1", "--max-restarts=1"]
        words[:1] = [*TORCHRUN, *options, "--nproc-per-node=2"]
    with tempfile.TemporaryFile("w+") as log:
        launcher = psutil.Popen(words, stdout=log, stderr=subprocess.STDOUT)
        family = {launcher.pid: launcher}

        def members():
            with suppress(psutil.NoSuchProcess):
                family.update((x.pid, x) for x in launcher.children(recursive=True))
            return sorted(family.values(), key=lambda x: (x.create_time(), x.pid))

        names = ["launcher", *["supervisor"] * (starter == "--ranks"), "rank 0", "rank 1"]
        try:
            if moment == "start":  # Of the victim, or for the launcher, of the supervisor.
                wait_for(lambda: len(members()) > max(1, names.index(victim)), "a process")
            else:
                epoch = draw.randrange(1, EPOCHS // 2)
                wait_for(lambda: epochs_saved(folder) >= epoch, f"epoch {epoch}")
            first = members()
            if moment == "save":
                wait_for(lambda: any(folder.glob(".checkpoint*.partial")), "a save", 0.0002)
            time.sleep(draw.uniform(0, 0.002 if moment == "save" else 0.1))
            first[names.index(victim)].kill()
            start = time.monotonic()
            restarts = starter == "torchrun" and victim != "launcher"
            wait_for(lambda: members() and not any(map(is_alive, first[restarts:])), "the end")
            seconds = time.monotonic() - start
            wait_for(lambda: not any(map(is_alive, members())), "the end of a restart", 0.1)
            assert (launcher.wait() == 0) == restarts, "The exit status is wrong"
        except AssertionError as error:
            log.seek(0)
            raise AssertionError(f"{error}:\n{log.read()}") from None
        finally:
            for process in filter(is_alive, members()):
                process.kill()
        log.seek(0)
        return seconds, log.read()


@pytest.mark.ranks(2)
def test_torchrun_resumes_after_a_kill_during_a_save(tmp_path):
    finish([tmp_path / "whole"])
    if rank() == 0:
        _, output = trial(tmp_path / "run", "torchrun", "rank 0", "save", random.Random(1))
        assert "Resumed after epoch" in output
        assert_same_run(tmp_path / "run", tmp_path / "whole")
    dist.barrier()


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["tensor", "rows", "task"])
def test_twenty_kills(tmp_path, strategy):
    folders = [tmp_path / str(at) for at in range(20)]
    for at, folder in enumerate(folders):
        starter, victim, moment = CASES[at % len(CASES)]
        seconds, _ = trial(folder, starter, victim, moment, random.Random(at), strategy)
        print(f"{victim} under {starter}, at {moment}: all gone in {seconds:.1f} s")
    pn.launch(finish, [tmp_path / "whole", *folders], strategy)
    for folder in folders:
        assert_same_run(folder, tmp_path / "whole")


@pytest.mark.long
def test_torchrun_blames_the_rank_that_raised(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, torch, pyg_neutron as pn\n"
        "model = pn.parallelize(torch.nn.Linear(1, 1))\n"
        "assert os.environ['RANK'] == '0', 'on purpose'\n"
        "model(torch.ones(1)).backward()\n"
    )
    words = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script]
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    cause = done.stderr.partition("Root Cause")[2]
    assert done.returncode == 1 and "AssertionError: on purpose" in cause, done.stderr
