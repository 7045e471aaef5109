"""Two ranks in two network namespaces, joined by a rate-limited link. Needs root and iproute2.

The rate is set so that a P task's exchange takes as long as the task does without a limit.
"""

import os
import statistics
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
import torch.distributed as dist

import pyg_neutron as pn

from cases import Case
from counts import sliced
from harness import Job, Suite, table
from systems import Ours
from workloads import SHAPES, store

DEVICE, ADDRESSES = "link0", ("10.0.0.1", "10.0.0.2")  # They exist only inside the namespaces.
REPEATS = 7


def shell(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@contextmanager
def namespaces():
    """Gives the prefix that runs a command in each, and the ranks' environment."""
    names = [f"pyg-neutron-{os.getpid()}-{rank}" for rank in range(2)]
    with ExitStack() as stack:
        for name in names:
            shell(f"ip netns add {name}")
            stack.callback(shell, f"ip netns delete {name}")
        shell(f"ip -n {names[0]} link add {DEVICE} type veth peer name {DEVICE} netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            shell(f"ip -n {name} address add {address}/24 dev {DEVICE}")
            shell(f"ip -n {name} link set {DEVICE} up")
            shell(f"ip -n {name} link set lo up")
        env = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": DEVICE}
        env |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}  # Each stands for a host.
        yield [["ip", "netns", "exec", name] for name in names], env


def limit(rate):
    """Of what this rank sends, in bytes per second."""
    shaping = "pfifo" if rate is None else f"tbf rate {rate:.0f}bps burst 1mb limit 64mb"
    shell(f"tc qdisc replace dev {DEVICE} root {shaping}")


def in_turns(runs, repeats):
    """Each run is a rate and a function. Gives their seconds, after one turn to warm up."""
    seconds = {name: [] for name in runs}
    for _ in range(1 + repeats):
        for name, (rate, run) in runs.items():
            limit(rate)
            dist.barrier()
            start = time.perf_counter()
            run()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: found[1:] for name, found in seconds.items()}


def measure(folder, shape):
    data, width = Ours(Case("GCN", shape)).place(store(shape, folder)), SHAPES[shape].widths[1]
    x = torch.randn_like(data.x[:, :1].expand(-1, width))

    def task(**settings):
        return partial(pn.ChunkedPropagator(**settings), x, data.edge_index)

    free = statistics.median(in_turns({"": (None, task(overlap=False))}, 5)[""])
    rate = torch.tensor(sliced(len(x), 0, width, 2)["sent"][0] / free)
    dist.broadcast(rate, 0)
    rate = float(rate)
    tasks = {
        "A P task, `overlap=False`, with no limit": (None, task(overlap=False)),
        "A P task, `overlap=False`": (rate, task(overlap=False)),
        "A P task": (rate, task()),
        "A P task, `exchange_dtype=torch.bfloat16`": (rate, task(exchange_dtype=torch.bfloat16)),
    }
    found, steps = in_turns(tasks, REPEATS), {}
    for name in ("GCN", "decoupled GCN"):
        system = Ours(Case(name, shape, depth=4))
        model, graph = system.setup(data, system.case.widths(SHAPES))
        steps[f"A step of a 4-layer {name}"] = (rate, partial(system.step, model, graph, data))
    rows = [
        [name, f"{statistics.median(times):.3g}", f"{min(times):.3g} to {max(times):.3g}"]
        for name, times in (found | in_turns(steps, 3)).items()
    ]
    return {"table": table(f"At {rate * 8e-9:.1f} Gbit/s | Seconds | Range", rows)}


def jobs(options):
    shape = options.shape or "products-like"
    prepare = partial(store, shape, options.folder)
    yield Job(("link",), measure, (options.folder, shape), prepare, 2, hosts=namespaces)


SUITES = {"link": Suite("", jobs, is_default=os.geteuid() == 0)}
