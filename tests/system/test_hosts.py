"""Trains on two hosts that share no folder.

In the long form they are network namespaces, joined by a cable and nothing else. That needs Linux,
`ip` and `unshare`. All is made inside a new user namespace, so nothing changes on the machine.
"""

import os
import shlex
import subprocess

import psutil
import pytest

import pyg_neutron as pn

from scripts import run
from system.runs import TORCHRUN, TRAIN, assert_same_run, epochs_saved, finish, is_alive, wait_for

ISOLATED = ["unshare", "--user", "--map-root-user", "--net", "--mount", "sh", "-ec"]
NETWORK = """
mount -t tmpfs tmpfs /run
ip netns add host0
ip netns add host1
ip link add cable netns host0 type veth peer name cable netns host1
for host in 0 1; do
    ip -n host$host address add 192.0.2.1$host/24 dev cable
    ip -n host$host link set cable up
    ip -n host$host link set lo up
done
"""
# Each host has an empty folder where the other's is.
HOST = """
ip netns exec host{own} sh -ec 'mount -t tmpfs tmpfs host{other}; cd host{own}
    TMPDIR=$PWD exec "$@"' - {torchrun} --node-rank={own} -m pyg_neutron {train} &
host{own}=$!
"""


def is_possible():
    try:
        return subprocess.run([*ISOLATED, NETWORK], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def train(folder, kill):
    """Returns the run's folder on the first host. With `kill`, the second loses its rank once."""
    torchrun = [*TORCHRUN, "--nnodes=2", "--master-addr=192.0.2.10", f"--max-restarts={kill:d}"]
    words = {"torchrun": shlex.join(torchrun), "train": shlex.join([*TRAIN, "--out=run"])}
    script = NETWORK + "".join(HOST.format(own=at, other=1 - at, **words) for at in (0, 1))
    for at in (0, 1):
        (folder / f"host{at}").mkdir()
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
    shell = psutil.Popen(
        [*ISOLATED, script + "wait $host0\nwait $host1"], cwd=folder, env=environment
    )
    out, family = folder / "host0" / "run", [shell]
    try:
        wait_for(lambda: epochs_saved(out) > 0 or shell.poll() is not None, "a checkpoint")
        family += shell.children(recursive=True)
        if kill:
            agent = next(x for x in shell.children() if "--node-rank=1" in x.cmdline())
            agent.children()[0].kill()
        assert shell.wait(120) == 0
    finally:
        for process in filter(is_alive, family):
            for member in [*process.children(recursive=True), process]:
                member.kill()
    assert not (folder / "host1" / "run").exists()
    return out


@pytest.mark.long
@pytest.mark.parametrize("kill", [False, True])
def test_torchrun_on_two_network_namespaces(tmp_path, kill):
    if not is_possible():
        pytest.skip("needs network namespaces")
    out = train(tmp_path, kill)
    pn.launch(finish, [tmp_path / "whole"])
    assert_same_run(out, tmp_path / "whole")


def test_slurm_s_tasks_in_folders_of_their_own(tmp_path):
    script = """
        import socket
        from system.runs import finish

        os.environ["SLURM_PROCID"] = os.environ.pop("RANK")
        os.environ["SLURM_STEP_NUM_TASKS"] = os.environ.pop("WORLD_SIZE")
        socket.gethostname = lambda: f"host{rank}"
        os.mkdir(f"{folder}/host{rank}")
        os.chdir(f"{folder}/host{rank}")
        finish(["run"])
        assert Group.join().spans_hosts
        Group.join().spans_hosts = False
        finish([f"{folder}/whole"])
    """
    run(tmp_path, script).assert_passed()
    assert_same_run(tmp_path / "host0" / "run", tmp_path / "whole")
    assert not any((tmp_path / "host1").iterdir())
