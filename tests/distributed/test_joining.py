"""How ranks find each other, how long they wait, and set-ups that cannot work."""

import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch

from pyg_neutron.distributed import Group

from scripts import run

SRUN = {"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
LOOPBACK = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}


def join(variables):
    with mock.patch.dict(os.environ, variables):
        return Group.join()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (SRUN, "rank 0 of 2, but cannot find the others without MASTER_ADDR and MASTER_PORT"),
        (LOOPBACK | {"RANK": "2"}, "RANK=2 must be below WORLD_SIZE=2"),
        (LOOPBACK | {"WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number, not 'two'"),
        (LOOPBACK | {"MASTER_PORT": "70000"}, "MASTER_PORT must be below 65536"),
        (LOOPBACK | {"PYG_NEUTRON_JOIN_TIMEOUT": "1m"}, "TIMEOUT must be a number of seconds"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(ValueError, match=message):
        join(variables)


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "2"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        SRUN | {"SLURM_PTY_PORT": "1"},
        SRUN | {"WORLD_SIZE": "1"},
    ],
    ids=["a batch script", "one task", "a shell", "tasks on their own"],
)
def test_a_process_that_slurm_starts_alone_joins_nothing(variables):
    assert join(variables).handle is None


@pytest.mark.parametrize(
    ("rank", "message"), [(0, r"Rank 0 misses ranks \[1\]"), (1, "Rank 1 finds no rank 0")]
)
def test_a_rank_whose_peer_never_comes_stops_at_the_timeout(rank, message):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    variables = {"RANK": str(rank), "MASTER_PORT": port, "PYG_NEUTRON_JOIN_TIMEOUT": "0.2"}
    with pytest.raises(TimeoutError, match=f"{message} at MASTER_ADDR=.*{port} after 0.2 s"):
        join(LOOPBACK | variables)


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with pytest.raises(ConnectionError, match=f"cannot use .* MASTER_PORT={port}"):
            join(LOOPBACK | {"MASTER_PORT": port})


def test_a_program_that_has_the_port_and_says_nothing_is_not_waited_for(tmp_path):
    script = """
        import socket
        silent = socket.create_server(("127.0.0.1", int(port)))
        os.environ.update(RANK="1", WORLD_SIZE="2", PYG_NEUTRON_JOIN_TIMEOUT="0.2")
        Group.join()
    """
    run(tmp_path, script, size=1).assert_all_say("Rank 1 finds no rank 0 at MASTER_ADDR")


def test_ranks_that_differ_in_the_world_size_say_so(tmp_path):
    outcome = run(tmp_path, "os.environ['WORLD_SIZE'] = str(2 + rank); Group.join()")
    outcome.assert_all_say("has WORLD_SIZE=", "Give all the same")


def test_a_node_tensor_that_outlives_its_group_says_so(tmp_path):
    script = """
        x = pn.FeatureSlicedData.from_data(communities(30)).x
        dist.destroy_process_group()
        x.numpy()
    """
    run(tmp_path, script).assert_all_say("process group has been destroyed", "x.full()")


def test_ranks_that_cannot_connect_name_the_interface(tmp_path):
    script = """
        from pyg_neutron.distributed import joining
        joining.CONNECTION = 1
        if rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
        Group.join()
    """
    run(tmp_path, script).assert_all_say(
        "cannot connect to them within 1 s", "set GLOO_SOCKET_IFNAME"
    )


SLOW = """
from datetime import timedelta
from pyg_neutron import _compat
from pyg_neutron.io import importers
from pyg_neutron.io.store import StoreWriter

def slowly(function):
    return lambda *args, **kwargs: (time.sleep(1), function(*args, **kwargs))[1]

dist.init_process_group("gloo")
dist.barrier()
_compat.set_timeout(timedelta(seconds=0.8), dist.group.WORLD)
"""


@pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo's timeout is fixed there")
def test_the_others_wait_for_rank_0_beyond_the_timeout_but_not_in_a_step(tmp_path):
    script = """
        import pytest
        from pyg_neutron.cli.problem import open_graph

        StoreWriter.__enter__ = slowly(StoreWriter.__enter__)
        pn.convert(communities(30), f"{folder}/graph")
        importers.open_dataset = slowly(lambda name, root: communities(30))
        assert open_graph("Cora", folder).num_nodes == 30
        data = pn.FeatureSlicedData.from_data(None if rank else slowly(communities)(30), src=0)
        with pytest.raises(RuntimeError, match="Timed out" if rank else "gone"):
            (data.x if rank else slowly(lambda: data.x)()).sum().item()
    """
    run(tmp_path, script, SLOW).assert_passed()


def test_a_rank_that_is_killed_meanwhile_is_not_waited_for(tmp_path):
    script = "pn.FeatureSlicedData.from_data(None if rank else os.kill(os.getpid(), 9), src=0)"
    statuses, logs = run(tmp_path, script, SLOW)
    assert statuses == [-9, 1] and "gone without a word" in logs[1], logs


def test_ranks_that_openmp_has_bound_to_one_core_are_warned_about(tmp_path):
    script = """
        from pyg_neutron.distributed import joining
        joining.bound_core = lambda: [4, 6, 4][rank]
        Group.join()
    """
    statuses, logs = run(tmp_path, script, size=3)
    assert statuses == [0, 0, 0] and logs[:2] == ["", ""]
    assert "several ranks to core 4" in logs[2] and "Unset OMP_PLACES" in logs[2]


BOUND = """
import os
allowed = os.sched_getaffinity(0)
import torch
import pyg_neutron as pn
from pyg_neutron.kernels.cpu import threads

own = os.sched_getaffinity(0)
assert own < allowed and threads.bound_core() == min(own)
used, team = set(), threads.Team.__new__(threads.Team)
team.entry, team.format = threads._PROTOTYPE(lambda job: used.update(os.sched_getaffinity(0))), "qq"
torch.set_num_threads(len(allowed))
team.run([], range(len(allowed) + 1))
assert used == allowed

def cores():
    found = [None, None]
    torch.distributed.all_gather_object(found, os.sched_getaffinity(0))
    return found

assert pn.launch(cores) == [allowed, allowed] and os.sched_getaffinity(0) == own
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.get_num_threads() < 2, reason="needs cores")
def test_kernels_and_launched_ranks_use_all_cores_when_openmp_binds_threads():
    environment = os.environ | {"OMP_PLACES": "threads", "OMP_PROC_BIND": "true"}
    done = subprocess.run([sys.executable, "-c", BOUND], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
