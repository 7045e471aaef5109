"""Runs a script on ranks that no launcher looks after."""

import multiprocessing
import socket
import textwrap
import time
from typing import NamedTuple

# Forked from one import, each rank begins and ends as `python script.py` does.
RANK = """
import atexit, ctypes, os, sys, time, warnings
os.dup2(os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
import torch, torch.distributed as dist
import device, pyg_neutron as pn
from pyg_neutron.data.generators import communities
from pyg_neutron.distributed import Group, failures
torch.set_num_threads(1)
failures.POLL, failures.REMINDER = 0.1, 8

def main():
    exec(compile(before, "before.py", "exec"), globals())
    exec(compile(script, "script.py", "exec"), globals())

sys.modules["__main__"].main = main
status = -ctypes.pythonapi.PyRun_SimpleString(b"main()")
atexit._run_exitfuncs()
sys.stderr.flush()
os._exit(status)
"""


class Outcome(NamedTuple):
    statuses: list
    logs: list  # Each rank's error output.

    def assert_passed(self):
        assert not any(self.statuses), "\n".join(self.logs)

    def assert_all_say(self, *texts):
        assert set(self.statuses) == {1}, self
        assert all(text in log for log in self.logs for text in texts), "\n".join(self.logs)


def run(folder, script, before="", size=2):
    """Each rank runs `before` and then `script`, which may use `rank`, `size` and `folder`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pyg_neutron", "pytest"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        names = {"port": str(free.getsockname()[1]), "folder": str(folder), "size": size}
    names |= {"script": textwrap.dedent(script).strip(), "before": textwrap.dedent(before)}
    ranks = [context.Process(target=exec, args=(RANK, {**names, "rank": r})) for r in range(size)]
    try:
        for process in ranks:
            process.start()
        deadline = time.monotonic() + 100
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in ranks]
    finally:
        for process in filter(lambda process: process.is_alive(), ranks):
            process.kill()
    logs = [(folder / f"{rank}.log").read_text() for rank in range(size)]
    assert None not in statuses, f"A rank hangs: {logs}"
    return Outcome(statuses, logs)
