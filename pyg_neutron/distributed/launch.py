"""`launch`: ranks on this host, for notebooks and tests.

The caller cannot be forked, because it may have run torch's thread pool or CUDA. So it starts one
clean *supervisor*, which imports this package once and forks the ranks, or spawns them on a host
with a GPU. They all form a process group of their own, which ends when the caller closes the
supervisor's input, or dies.
"""

from __future__ import annotations

import codecs
import linecache
import marshal
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from multiprocessing.connection import wait
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from ..kernels.cpu.threads import BINDING, unbound
from . import failures, group

T = TypeVar("T")

_GRACE = 1.0  # Seconds in which the other ranks may still report, once one has failed.
# torchrun's variables are of another job, and OpenMP's would bind all ranks to the same core.
_WITHHELD = ("TORCHELASTIC_", "MASTER_", *BINDING)
_APART = {"LOCAL_WORLD_SIZE": "1", **{f"NCCL_{way}_DISABLE": "1" for way in ("P2P", "SHM", "IB")}}
_SUPERVISOR = f"""
import sys, warnings
sys.path[:] = sys.argv[3:]
# The caller has made the same imports, and has shown their warnings.
show, warnings.showwarning = warnings.showwarning, lambda *_: None
from {__name__} import _supervise
warnings.showwarning = show
_supervise(sys.argv[1], int(sys.argv[2]))
"""


def launch(fn: Callable[..., T], *args: Any, nprocs: int = 2) -> T:
    """Runs `fn(*args)` on `nprocs` ranks of this host, and returns rank 0's result.

    `fn`, its arguments and what they refer to are copied with cloudpickle, so they may come from a
    notebook cell. The ranks have joined a process group on the loopback interface when `fn` starts,
    and share the caller's threads among them unless `OMP_NUM_THREADS` is set. What they print
    appears in the caller's output. A `NodeTensor` in the result comes back whole.

    Raises:
        RuntimeError: A rank raised or was killed. The message has the first cause's traceback.
    """
    return run_ranks(fn, args, nprocs)


def run_ranks(fn: Callable[..., T], args: tuple[Any, ...], nprocs: int, apart: bool = False) -> T:
    """`launch`. With `apart`, each rank poses as a host, so that NCCL lets them share a GPU."""
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ValueError(f"'nprocs' must be a whole number of at least 1, not {nprocs!r}")
    if not callable(fn):
        raise TypeError(f"launch takes a function and then its arguments, not {type(fn).__name__}")
    if os.name != "posix":
        raise NotImplementedError("launch needs Linux, macOS or WSL. Use torchrun here")
    with tempfile.TemporaryDirectory(prefix="pyg-neutron-") as name:
        folder = Path(name)
        _write_job(folder / "job", fn, args)
        with unbound():
            supervisor = subprocess.Popen(
                [sys.executable, "-c", _SUPERVISOR, name, str(nprocs), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={**_environment(nprocs), **(_APART if apart else {})},
                start_new_session=True,
            )
        with supervisor:
            try:
                _relay(supervisor)
            finally:
                _end(supervisor)
        if reports := [pickle.loads(path.read_bytes()) for path in folder.glob("*.failure")]:
            _, message, pickled = min(reports)
            error = RuntimeError(message)
            with suppress(Exception):  # Not every exception survives pickling.
                error.__context__, error.__suppress_context__ = pickle.loads(pickled), True
            raise error
        if supervisor.returncode != 0:
            raise RuntimeError(f"The process that starts the ranks {_fate(supervisor.returncode)}")
        with open(folder / "result", "rb") as file:
            return pickle.load(file)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file name.
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle refuses modules of their own class. It adds `torch.classes` by itself to any
        # function that names both `torch` and `classes`.
        if isinstance(value, ModuleType) and type(value) is not ModuleType:
            return import_module, (value.__name__,)
        return super().reducer_override(value)


def _write_job(path: Path, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
    # Notebook cells have no file. Their lines are in this cache, and tracebacks need them.
    cells = {name: x for name, x in linecache.cache.copy().items() if x[1:2] == (None,)}
    # pytest loads modules that the ranks could not import by name.
    module = sys.modules.get(getattr(fn, "__module__", None) or "")
    top = module.__name__.partition(".")[0] if module and hasattr(module, "__file__") else None
    by_value = top not in (None, "__main__", "pyg_neutron") and not PathFinder.find_spec(str(top))
    if by_value:
        cloudpickle.register_pickle_by_value(module)
    try:
        with open(path, "wb") as file:
            _Pickler(file).dump((cells, fn, args))
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"launch cannot copy the function, its arguments or a global that it uses: {error}. "
            "Create that object inside the function"
        ) from error
    finally:
        if by_value:
            cloudpickle.unregister_pickle_by_value(module)


def _environment(nprocs: int) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // nprocs)),
        **{key: value for key, value in os.environ.items() if not key.startswith(_WITHHELD)},
        "WORLD_SIZE": str(nprocs),
        "LOCAL_WORLD_SIZE": str(nprocs),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }


def _relay(supervisor: subprocess.Popen[bytes]) -> None:
    """Copies output to `sys.stdout` and `sys.stderr`, which in a notebook are not the files."""
    decoder = codecs.getincrementaldecoder("utf-8")
    pipes: dict[Any, Any] = {
        supervisor.stdout: (sys.stdout, decoder("replace")),
        supervisor.stderr: (sys.stderr, decoder("replace")),
    }
    while pipes:
        if ended := supervisor.poll() is not None:
            _end(supervisor)  # A process that a rank left behind would keep the pipes open.
        ready: list[Any] = wait(list(pipes), 0.2)
        if ended and not ready:
            break
        for pipe in ready:
            stream, text = pipes[pipe]
            if chunk := os.read(pipe.fileno(), 1 << 16):
                print(text.decode(chunk), end="", file=stream, flush=True)
            else:
                del pipes[pipe]
    supervisor.wait()


def _end(supervisor: subprocess.Popen[bytes]) -> None:
    try:
        supervisor.terminate()
        with suppress(subprocess.TimeoutExpired):
            supervisor.wait(5)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ". The system does that when memory runs out" if status == -signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"


def _report(folder: str, rank: int, text: str, error: Any = None) -> None:
    """The caller shows the earliest report that is not the consequence of another."""
    order = failures.is_consequence(error), time.monotonic()
    try:
        pickled = cloudpickle.dumps(error)
    except Exception:
        pickled = b""
    Path(folder, str(rank)).write_bytes(pickle.dumps((order, f"Rank {rank} {text}", pickled)))
    os.replace(Path(folder, str(rank)), Path(folder, f"{rank}.failure"))


def _start_method() -> str:
    """A forked process cannot use CUDA once its parent has started the driver.

    Imports alone can do that, while `torch.cuda.is_initialized()` is still false.
    """
    return "fork" if sys.platform == "linux" and torch.cuda.device_count() == 0 else "spawn"


def _supervise(folder: str, nprocs: int) -> None:
    """The supervisor's main function, which the command `_SUPERVISOR` calls."""
    context: Any = multiprocessing.get_context(_start_method())
    ranks = [context.Process(target=_run, args=(folder, rank, nprocs)) for rank in range(nprocs)]
    for process in ranks:
        process.start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    deadline, abandoned = float("inf"), False
    try:
        while running and not abandoned and time.monotonic() < deadline:
            abandoned = 0 in wait([0, *running], 0.1)
            for sentinel, rank in list(running.items()):
                if (status := ranks[rank].exitcode) is None:
                    continue
                del running[sentinel]
                if status != 0 or (rank == 0 and not Path(folder, "result").exists()):
                    deadline = min(deadline, time.monotonic() + _GRACE)
                    if not Path(folder, f"{rank}.failure").exists():
                        _report(folder, rank, _fate(status))
    finally:
        for process in ranks:
            process.kill()
        for process in ranks:
            process.join()
    if abandoned:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)
    os._exit(0)  # Unloading torch would take most of a second.


def _follow_supervisor() -> None:
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os.killpg(0, signal.SIGKILL)


def _run(folder: str, rank: int, nprocs: int) -> None:
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    if int(os.environ["LOCAL_WORLD_SIZE"]) < nprocs:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    stream: Any
    for stream in (sys.stdout, sys.stderr):  # Whole lines, so that the ranks' output does not mix.
        stream.reconfigure(line_buffering=True, write_through=False)
    try:
        group.start(dist.FileStore(f"{folder}/store", nprocs))
        with open(f"{folder}/job", "rb") as file:
            cells, fn, args = pickle.load(file)
        linecache.cache.update(cells)
        result = fn(*args)
        if rank == 0:
            with open(f"{folder}/result", "wb") as file:
                _Pickler(file).dump(result)
        else:  # Pickling a NodeTensor gathers it, so every rank takes part.
            with suppress(Exception), open(os.devnull, "wb") as file:
                _Pickler(file).dump(result)
        group.flush()  # An error that a GPU has yet to report is this rank's failure.
        failures.leave()
        group.stop()
    except BaseException as caught:
        error, trace = failures.explained(caught), caught.__traceback__
        trace = trace and trace.tb_next
        lines = traceback.format_exception(type(error), error, trace)
        _report(folder, rank, f"of {nprocs} failed:\n\n{''.join(lines).rstrip()}", error)
        failures.leave(error)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)  # A tidy exit could wait for a collective that will never end.
