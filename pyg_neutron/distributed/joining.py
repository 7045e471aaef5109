"""Finds the other ranks of a job through the environment, and starts the default group."""

from __future__ import annotations

import logging
import os
import re
import secrets
import socket
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from ..kernels.cpu.threads import bound_core
from . import failures, gpus
from .waiting import LONG, Gathering, becomes_true, in_background

VARIABLE = "PYG_NEUTRON_JOIN_TIMEOUT"
ARRIVAL = 1800.0  # Seconds in which all ranks must come. One may be reading the data first.
CONNECTION = 60.0  # Seconds in which ranks that have all come must reach each other.

_TASKS = "SLURM_STEP_NUM_TASKS"  # Only srun sets it. A batch script itself has `SLURM_NTASKS` too.
_ADDRESS = ("MASTER_ADDR", "MASTER_PORT")


def place_in_job() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if a launcher such as srun has started it."""
    names = "RANK", "WORLD_SIZE"
    if not all(name in os.environ for name in names):
        is_shell = "SLURM_PTY_PORT" in os.environ  # Of the tasks of `srun --pty`, only one runs.
        if is_shell or "1" in (os.environ.get(_TASKS, "1"), os.environ.get("WORLD_SIZE")):
            return None
        names = "SLURM_PROCID", _TASKS
    rank, size = map(_number, names)
    if rank >= size:
        raise ValueError(f"{names[0]}={rank} must be below {names[1]}={size}")
    return rank, size


def _number(name: str) -> int:
    if not (text := os.environ.get(name, "")).strip().isdecimal():
        raise ValueError(f"{name} must be a whole number, not '{text}'")
    return int(text)


def _seconds(default: float) -> float:
    text = os.environ.get(VARIABLE)
    if text is not None and not (re.fullmatch(r"\d*\.?\d+", text) and float(text) > 0):
        raise ValueError(f"{VARIABLE} must be a number of seconds above 0, not '{text}'")
    return default if text is None else float(text)


def start_group(store: dist.Store | None = None) -> str | None:
    """The ranks meet in `store`, or at `MASTER_ADDR`. Returns why NCCL is not used, if not."""
    place = place_in_job()
    assert place is not None
    rank, size = place
    if store is None:
        store = _meet(_open_store(rank, size), rank, size)
        _try_gloo(store, rank, size)

    def gather(name: str, value: Any) -> list[Any]:
        return Gathering(store, name, value, rank, size, _seconds(ARRIVAL)).values()

    own = socket.gethostname(), gpus.gpu_in_use(), bound_core()
    hosts, in_use, cores = zip(*gather("hosts", own), strict=True)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.setdefault("LOCAL_RANK", str(hosts[:rank].count(hosts[rank])))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(hosts.count(hosts[rank])))
    _advise_on_cores(list(zip(hosts, cores, strict=True)), rank)

    has_gpu = gpus.take_gpu(hosts, in_use, rank)
    obstacle = gpus.obstacle(gather("gpus", gpus.name_of(gpus.current_gpu()) if has_gpu else None))
    # gloo stays for tensors and messages on the CPU.
    backend = "cpu:gloo,cuda:nccl" if obstacle is None and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return obstacle if has_gpu else None


def _open_store(rank: int, size: int) -> dist.Store:
    if missing := [name for name in _ADDRESS if not os.environ.get(name)]:
        raise ValueError(
            f"This process is rank {rank} of {size}, but cannot find the others without "
            f"{' and '.join(missing)}. Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free "
            "port there. For tasks that each train on their own, set WORLD_SIZE=1 and unset RANK"
        )
    host, port = os.environ["MASTER_ADDR"], _number("MASTER_PORT")
    if port >= 1 << 16:
        raise ValueError(f"MASTER_PORT must be below 65536, not {port}")
    serves = rank == 0 and not failures.has_torchrun_store()
    if not serves:  # torch's own attempts outlast their timeout, and print C++ stack traces.
        limit = _seconds(CONNECTION if failures.has_torchrun_store() else ARRIVAL)
        _await_rank_0(partial(_answers, host, port), limit, rank)
    timeout = timedelta(seconds=_seconds(CONNECTION))
    options = {"wait_for_workers": False, "multi_tenant": True}
    # torch waits for ever if another program has the port and says nothing.
    opening = in_background(partial(dist.TCPStore, host, port, size, serves, timeout, **options))
    _await_rank_0(opening.done, 1 + timeout.total_seconds(), rank)
    try:
        store: dist.Store = opening.result()
    except dist.DistError as error:
        raise ConnectionError(
            f"Rank {rank} cannot use MASTER_ADDR={host} and MASTER_PORT={port}. Set them to rank "
            f"0's host and a free port there. torch says: {_first_line(error)}"
        ) from None
    store.set_timeout(dist.default_pg_timeout)
    return store


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1 + _seconds(CONNECTION) / 10).close()
    except OSError:
        return False
    return True


def _await(condition: Callable[[], bool], limit: float, problem: Callable[[], str]) -> None:
    """Says what is missing after a while, and raises after `limit` seconds."""
    reminder = min(limit, failures.REMINDER * failures.POLL)
    if becomes_true(condition, reminder):
        return
    address = " and ".join(f"{name}={os.environ[name]}" for name in _ADDRESS)
    advice = (
        "Check that all hosts have these values and can reach that port, and that each RANK below "
        f"WORLD_SIZE is started once. {VARIABLE} sets the seconds to wait"
    )
    if reminder < limit:
        logging.getLogger("pyg_neutron").warning(
            f"{problem()} at {address} after {reminder:g} s, and goes on waiting. {advice}"
        )
    if not becomes_true(condition, limit - reminder):
        raise TimeoutError(f"{problem()} at {address} after {limit:g} s. {advice}")


def _await_rank_0(condition: Callable[[], bool], limit: float, rank: int) -> None:
    _await(condition, limit, lambda: f"Rank {rank} finds no rank 0")


def _meet(store: dist.Store, rank: int, size: int) -> dist.Store:
    """Waits for all ranks, and returns a part of the store that no earlier ones have used.

    torchrun keeps its store over a restart, where gloo would find the addresses of dead ranks.
    Hosts can differ in their count of restarts, so rank 0 hands out a new prefix. Each rank asks
    for it under a new name, to which no earlier answer can exist.
    """
    store, name = dist.PrefixStore("pyg_neutron", store), secrets.token_hex(8)
    # torchrun has started every rank, so one that is late is at work, as on a download.
    limit = _seconds(LONG.total_seconds() if failures.has_torchrun_store() else ARRIVAL)
    if rank > 0:
        store.set(f"asks/{rank}", name)
        is_answered = partial(store.check, [f"answer/{name}"])
        _await_rank_0(is_answered, limit, rank)
        name = store.get(f"answer/{name}").decode()

    def size_of(other: int) -> int:
        return int(store.get(f"{name}/size/{other}"))

    first = size_of(0) if rank > 0 else size  # Rank 0 takes the store with it if it refuses ours.
    store.set(f"{name}/size/{rank}", str(size))
    _check_size(rank, size, 0, first)
    missing = list(range(size))

    def all_have_come() -> bool:
        for other in [other for other in missing if store.check([f"{name}/size/{other}"])]:
            _check_size(rank, size, other, size_of(other))
            missing.remove(other)
        for other in missing if rank == 0 else ():
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        return not missing

    try:
        _await(all_have_come, limit, lambda: f"Rank {rank} misses ranks {missing}")
    except dist.DistError:
        raise ConnectionError(
            f"Rank {rank} has lost MASTER_ADDR before ranks {missing} came. Check that each RANK "
            f"below WORLD_SIZE is started once. {VARIABLE} sets the seconds to wait"
        ) from None
    return dist.PrefixStore(name, store)


def _check_size(rank: int, size: int, other: int, found: int) -> None:
    if found != size:
        raise ValueError(
            f"Rank {rank} has WORLD_SIZE={size}, but rank {other} has {found}. Give all the same"
        )


def _try_gloo(store: dist.Store, rank: int, size: int) -> None:
    """Connects once with a short timeout. The real group would wait as long as for a collective."""
    seconds = _seconds(CONNECTION)
    try:
        part = dist.PrefixStore("trial", store)
        trial = dist.ProcessGroupGloo(part, rank, size, timedelta(seconds=seconds))
        Gathering(store, "connected", True, rank, size, seconds).values()
        del trial  # No rank may hang up while another is still connecting.
    except (RuntimeError, TimeoutError) as error:
        raise ConnectionError(
            f"Rank {rank} has found the other ranks, but cannot connect to them within "
            f"{seconds:g} s. On each host, set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the "
            "interface that joins the hosts, and let all ports through between them. "
            f"The cause: {_first_line(error)}"
        ) from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _advise_on_cores(cores: Sequence[tuple[str, int | None]], rank: int) -> None:
    """torchrun is bound to one core itself, so its ranks cannot learn which others they may use."""
    host, core = cores[rank]
    if core is not None and cores[:rank].count(cores[rank]) == 1:
        warnings.warn(
            f"OpenMP has bound several ranks to core {core} of {host}, where they take turns. "
            "Unset OMP_PLACES and OMP_PROC_BIND",
            stacklevel=2,
        )
