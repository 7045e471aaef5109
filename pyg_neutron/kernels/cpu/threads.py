"""Runs a compiled kernel on several threads, each of which takes the next range that is left.

They are torch's own OpenMP threads where those can be reached. These spin for a while after each
of torch's operations, so any other thread would have to compete with them for the cores.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from llvmlite import ir

from .language import F64, I64, POINTER

ENTRY = "run_job"
# With one of these set, importing torch binds the main thread to the first of OpenMP's places.
BINDING = ("OMP_PLACES", "OMP_PROC_BIND", "GOMP_CPU_AFFINITY")
_FORMATS = {POINTER: "Q", I64: "q", F64: "d"}
_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # A call through it releases the GIL.


def add_entry(kernel: ir.Function) -> None:
    """Adds the function that every thread calls with the address of a *job*.

    A job is an array of 64-bit words: the next range, the number of ranges, the kernel's arguments
    after `start` and `stop`, and the ranges' bounds.
    """
    entry = ir.Function(kernel.module, ir.FunctionType(ir.VoidType(), [POINTER]), ENTRY)
    start, head, body, end = (entry.append_basic_block() for _ in range(4))
    (job,), builder = entry.args, ir.IRBuilder(start)

    def word(at: ir.Value, kind: ir.Type = I64) -> ir.Value:
        return builder.load(builder.gep(job, [at], source_etype=I64), typ=kind)

    count = word(I64(1))
    arguments = [word(I64(at), slot.type) for at, slot in enumerate(kernel.args) if at >= 2]
    builder.branch(head)
    builder.position_at_end(head)
    taken = builder.atomic_rmw("add", job, I64(1), "monotonic")
    builder.cbranch(builder.icmp_signed("<", taken, count), body, end)
    builder.position_at_end(body)
    bounds = [word(builder.add(taken, I64(len(kernel.args) + step))) for step in (0, 1)]
    builder.call(kernel, [*bounds, *arguments])
    builder.branch(head)
    builder.position_at_end(end)
    builder.ret_void()
    kernel.attributes.add("noinline")


class Team:
    """A compiled kernel, whose arguments have these `types`."""

    def __init__(self, engine: Any, types: Sequence[ir.Type]) -> None:
        self.engine = engine  # It owns the machine code.
        self.entry = _PROTOTYPE(engine.get_function_address(ENTRY))
        self.format = "qq" + "".join(_FORMATS[kind] for kind in types)

    def run(self, arguments: Sequence[int | float], bounds: Sequence[int]) -> None:
        ranges, threads = len(bounds) - 1, torch.get_num_threads()
        words = struct.pack(f"{self.format}{len(bounds)}q", 0, ranges, *arguments, *bounds)
        job = (ctypes.c_int64 * (len(words) // 8)).from_buffer_copy(words)
        if ranges <= 1 or threads == 1:
            self.entry(job)
        elif (parallel := _openmp()) is not None:
            parallel(self.entry, job, threads, 0)
        else:
            helpers = [_pool(threads - 1).submit(self.entry, job) for _ in range(threads - 1)]
            try:
                self.entry(job)
            finally:  # Even after an interrupt, no thread may outlive the tensors.
                wait(helpers)


@cache
def _openmp() -> Callable[..., None] | None:
    """The function behind `#pragma omp parallel`, which torch has loaded on Linux."""
    return getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None


def _cores_of_places() -> set[int]:
    """The cores over which OpenMP spreads its threads, if it binds them."""
    if _openmp() is None or not any(name in os.environ for name in BINDING):
        return set()
    library, cores = ctypes.CDLL(None), set()
    for place in range(library.omp_get_num_places()):
        ids = (ctypes.c_int * library.omp_get_place_num_procs(place))()
        library.omp_get_place_proc_ids(place, ids)
        cores |= set(ids)
    return cores


def bound_core() -> int | None:
    """The first core of this thread, if OpenMP has bound it."""
    return min(os.sched_getaffinity(0)) if _cores_of_places() else None


@contextmanager
def unbound() -> Iterator[None]:
    """A process that starts here may use all of OpenMP's cores, not only those of this thread."""
    if not (cores := _cores_of_places()):
        yield
        return
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


@cache
def _pool(workers: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="pyg_neutron")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
