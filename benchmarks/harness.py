"""What every suite shares: jobs, the processes that run them, and the meter. Linux only.

Modules list their suites in `SUITES`. Each trial of a job is a fresh process for each rank.
"""

import ctypes
import gc
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

CORES, MIB = len(os.sched_getaffinity(0)), 1 << 20


class Job(NamedTuple):
    """One row of a table. `function(*arguments)` returns a dict, which `report.py` describes."""

    cells: tuple[str, ...]
    function: Callable
    arguments: tuple = ()
    prepare: Callable = lambda: None  # It writes the inputs, outside the trial's process.
    ranks: int = 1
    threads: int | None = None  # By default, the ranks share the cores.
    same: str = ""  # Jobs that have this in common must reach the same loss.
    hosts: Callable | None = None  # A context that gives each rank's prefix, and an environment.


class Suite(NamedTuple):
    """`jobs(options)` yields them. A job that returns a whole table takes its own turns."""

    head: str
    jobs: Callable
    is_default: bool = True


class Meter:
    """Peak memory above what is in use now: resident on the CPU, allocated on a GPU.

    A host may evict the libraries' pages meanwhile, so anonymous memory is also sampled alone.
    """

    def __init__(self, device="cpu"):
        torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first imports much of torch.
        gc.collect()
        self.cuda, self.done = device == "cuda", threading.Event()
        if self.cuda:
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()
            return
        ctypes.CDLL(None).malloc_trim(0)  # A heap that is left over would hide what is added.
        Path("/proc/self/clear_refs").write_text("5")
        self.before, self.samples = resident("VmRSS"), [resident("RssAnon")]
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while not self.done.wait(0.1):
            self.samples.append(resident("RssAnon"))

    def added(self):
        """Ends the measurement."""
        self.done.set()
        if self.cuda:
            return torch.cuda.max_memory_allocated() - self.before
        return max(resident("VmHWM") - self.before, max(self.samples) - self.samples[0])

    def now(self):
        if self.cuda:
            torch.cuda.synchronize()
        if dist.is_initialized():
            dist.barrier()
        return time.perf_counter()


def resident(kind):
    return 1024 * int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def table(head, rows):
    rows = [head.split(" | "), ["---"] * (head.count("|") + 1), *rows]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def trial(job):
    """Each rank's result, or the last line of an error."""
    job.prepare()
    threads = job.threads or max(1, CORES // job.ranks)
    env = {"PYTHONWARNINGS": "ignore", "OMP_NUM_THREADS": str(threads), "THP_MEM_ALLOC_ENABLE": "1"}
    if job.ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    call = json.dumps([job.function.__module__, job.function.__name__, job.arguments], default=str)
    with job.hosts() if job.hosts else nullcontext(([()] * job.ranks, {})) as (prefixes, more):
        return _run([[*prefix, sys.executable, __file__, call] for prefix in prefixes], env | more)


def _run(commands, env):
    size = len(commands)
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(size)], []
        try:
            for rank, (command, log) in enumerate(zip(commands, logs, strict=True)):
                place = {
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": size,
                    "LOCAL_WORLD_SIZE": size,
                }
                own = os.environ | {key: str(n) for key, n in place.items() if size > 1} | env
                with log.open("w") as out:
                    processes.append(subprocess.Popen(command, env=own, stdout=out, stderr=out))
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        texts = [log.read_text().strip() for log in logs]
    for code, text in zip(codes, texts, strict=True):
        if code:
            return text.rpartition("\n")[2] or f"exit status {code}"
    return [json.loads(re.search(r'^{"result".*', text, re.M)[0])["result"] for text in texts]


if __name__ == "__main__":
    module, name, arguments = json.loads(sys.argv[1])
    print(json.dumps({"result": getattr(import_module(module), name)(*arguments)}))
