"""Compares every layer and strategy with PyG on this hardware, and measures its rates."""

from __future__ import annotations

import argparse
import platform
import statistics
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from .. import __version__
from ..data import FeatureSlicedData
from ..data.generators import communities
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..distributed.gpus import current_gpu
from ..distributed.joining import place_in_job
from ..engine import ChunkedPropagator
from ..kernels.cuda import compiler
from .models import number

PACKAGES = ("torch", "torch-geometric", "llvmlite", "triton", "torch-sparse", "torch-scatter")
OVERLAP_NODES = {"cpu": 1 << 16, "cuda": 1 << 20}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add(
        "--ranks", type=number(int, 1, 256), help="default: torchrun's, or one a GPU and at least 2"
    )
    add("--only", metavar="TEXT", help="run the checks whose name has TEXT, or 'rates'")
    add("--nccl", action="store_true", help="exchange through NCCL even if the ranks share a GPU")


def run(args: argparse.Namespace) -> int:
    from ..distributed.launch import run_ranks
    from .comparisons import CHECKS

    kind = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if kind == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU. Pass --device cpu")
    names = [name for name in [*CHECKS, "rates"] if (args.only or "").lower() in name.lower()]
    if not names:
        raise ValueError(
            f"No check has '{args.only}' in its name. Leave out --only to see them all"
        )
    is_started = dist.is_initialized() or place_in_job() is not None
    if args.nccl and (kind != "cuda" or args.ranks == 1 or is_started):
        raise ValueError("--nccl needs a GPU and starts 2 ranks or more itself, without torchrun")
    if is_started:
        if args.ranks not in (None, size := Group.join().size):
            raise ValueError(f"torchrun has started {size} rank(s), not {args.ranks}. Drop --ranks")
    elif (size := args.ranks or max(2, torch.cuda.device_count() * (kind == "cuda"))) > 1:
        apart = args.nccl and size > torch.cuda.device_count()
        return run_ranks(report, (kind, names), size, apart)
    return report(kind, names)


def report(kind: str, names: list[str]) -> int:
    """Runs on every rank, and prints on the first. Returns the exit status."""
    from .comparisons import CHECKS, Trial

    group = Group.join()
    device = current_gpu() if kind == "cuda" else torch.device(kind)

    def say(*lines: str) -> None:
        if group.rank == 0:
            print(*lines, sep="\n", flush=True)

    versions = group.share_object(_versions())
    say(*dict.fromkeys(versions))
    say(*(f"Rank {r}: {text}" for r, text in enumerate(group.share_object(_describe(device)))))
    backends = dist.get_backend_config() if group.size > 1 else "none"
    say(f"Exchanges: {backends}", "")
    verdicts = []
    for name in (name for name in names if name in CHECKS):
        if group.size < (check := CHECKS[name]).ranks:
            verdicts.append("skipped")
            say(f"skipped   {name}: needs {check.ranks} ranks")
            continue
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Some checks take slow paths on purpose.
            torch.manual_seed(0)
            try:
                error = max(group.share_object(check.run(Trial(group, device, Path(folder)))))
            except Exception as cause:  # The ranks may be out of step, so none can go on.
                raise RuntimeError(f"The check '{name}' raised {cause!r}") from cause
        verdicts.append("ok" if error <= check.tolerance else "MISMATCH")
        say(f"{verdicts[-1]:9} {name}: error {error:.0e}, allowed {check.tolerance:.0e}")
    if "rates" in names:
        say("", *_rates(group, device))
    if kind == "cuda" and "nccl" not in backends:
        say("NCCL was not checked: it needs a GPU for each of 2 ranks or more, or else --nccl")
    if kind == "cuda" and not compiler.has_triton():
        say("Triton is not installed, so cuSPARSE and torch's operations ran in its place")
    for rank, failures in enumerate(group.share_object(compiler.failures)):
        for name, reason in failures.items():
            say(f"Rank {rank}: Triton cannot compile '{name}', so its fallback ran. {reason}")
    if verdicts:
        counts = (verdicts.count(verdict) for verdict in ("ok", "MISMATCH", "skipped"))
        say("", "{} passed, {} failed, {} skipped".format(*counts))
    with Agreement(group, "check"):  # torchrun stops all ranks once one has exited with an error.
        return int("MISMATCH" in verdicts)


def _versions() -> str:
    found = [f"pyg-neutron {__version__}", f"Python {platform.python_version()}"]
    for name in PACKAGES:
        found += [f"{name} {package.version}" for package in metadata.distributions(name=name)][:1]
    if torch.cuda.is_available():
        found.append(f"CUDA {torch.version.cuda}")
        if dist.is_nccl_available():
            found.append("NCCL " + ".".join(map(str, torch.cuda.nccl.version())))
    return ", ".join(found)


def _describe(device: torch.device) -> str:
    text = f"{platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        text = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, sm_{gpu.major}{gpu.minor}"
    return f"{platform.node()}, {device}, {text}, {torch.get_num_threads()} thread(s)"


def _rates(group: Group, device: torch.device) -> list[str]:
    from ..planning.hardware import probe

    rates = probe(group, device)
    if group.size == 1:  # Its rate of exchange is a guess.
        return [f"Rates: {str(rates).partition(', exchange')[0]}"]
    whole = communities(OVERLAP_NODES.get(device.type, 256), features=128)
    data = FeatureSlicedData.from_data(whole, device=device)
    times: dict[bool, list[float]] = {True: [], False: []}
    for overlap in [True, False] * 6:
        group.share(0)
        start = time.perf_counter()
        ChunkedPropagator(2, overlap)(data.x, data.edge_index)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times[overlap].append(max(group.share_object(time.perf_counter() - start)))
    together, apart = (1e3 * statistics.median(found[1:]) for found in times.values())
    return [
        f"Rates of the slowest rank: {rates}, latency {1e6 * rates.latency:,.0f} us",
        f"Overlap: a propagation takes {together:.3g} ms with it and {apart:.3g} ms without "
        f"({whole.num_nodes:,} nodes, {whole.num_edges:,} edges, 128 features)",
    ]
