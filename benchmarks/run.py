"""Times a training epoch and its peak memory, for pyg_neutron and its peers, and writes the report.

Every trial is a fresh process, and the cases take turns, so that drift hits them all alike. Results
are saved after each trial.
"""

import argparse
import json
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

import torch

import counts
import link
import report
from cases import METIS, SUITES
from workloads import SHAPES, partition, store

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))


def spawn(script, arguments, env, prefixes=((),)):
    """Runs a rank behind each prefix. Gives their results, or the last line of the error."""
    env, size = {"PYTHONWARNINGS": "ignore", **env}, len(prefixes)
    if size > 1 and "MASTER_PORT" not in env:
        with socket.create_server(("127.0.0.1", 0)) as free:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(size)], []
        try:
            for rank, log in enumerate(logs):
                place = {
                    "RANK": rank,
                    "LOCAL_RANK": rank,
                    "WORLD_SIZE": size,
                    "LOCAL_WORLD_SIZE": size,
                }
                own = os.environ | {key: str(n) for key, n in place.items() if size > 1} | env
                command = [*prefixes[rank], sys.executable, HERE / script, json.dumps(arguments)]
                with log.open("w") as out:
                    processes.append(subprocess.Popen(command, env=own, stdout=out, stderr=out))
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.2)
        finally:
            for process in processes:
                process.kill()
                process.wait()
        texts = [log.read_text().strip() for log in logs]
    for code, text in zip(codes, texts, strict=True):
        if code:
            return text.rpartition("\n")[2] or f"exit status {code}"
    return [json.loads(re.search(r'^{"result".*', text, re.M)[0])["result"] for text in texts]


def environment(threads, huge_pages=True):
    return {"OMP_NUM_THREADS": str(threads), "THP_MEM_ALLOC_ENABLE": str(int(huge_pages))}


def trial(case, args):
    path = store(case.shape, args.graphs)
    if case.strategy == METIS:
        partition(path, case.ranks)
    env, start = environment(case.threads, case.huge_pages), time.monotonic()
    ranks = spawn("trial.py", [case, path, args.epochs, args.seconds], env, [()] * case.ranks)
    return {"ranks": ranks, "took": time.monotonic() - start}


def counted(args):
    if util.find_spec("pymetis") is None:
        return "pymetis is not installed"
    return list(counts.measure(args.graphs, [args.shape] if args.shape else counts.COUNTED))


def bandwidth(args):
    shapes = [args.shape] if args.shape else ["reddit-like", "products-like"]
    found = spawn("bandwidth.py", [str(args.graphs), shapes], environment(CORES))
    return found if isinstance(found, str) else found[0]


def linked(args):
    if os.geteuid() != 0 or not shutil.which("tc"):
        return "it needs root and iproute2"
    store(shape := args.shape or "products-like", args.graphs)
    try:
        with link.namespaces() as (prefixes, env):
            found = spawn("link.py", [str(args.graphs), shape], env | environment(1), prefixes)
    except subprocess.CalledProcessError as error:
        return error.stderr.decode().strip()
    return found if isinstance(found, str) else found[0]


OTHERS = {"counts": counted, "bandwidth": bandwidth, "link": linked}  # These are for the CPU.


def machine(device):
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {"cpu": names[0] if names else platform.machine(), "cores": CORES}
    found["vectors"] = torch.backends.cpu.get_cpu_capability()
    if device == "cuda":
        found["gpus"] = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    for package in ("torch", "torch-geometric", "dgl", "pymetis", "llvmlite", "triton"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def arguments():
    parser, suites = argparse.ArgumentParser(description=__doc__), [*SUITES, *OTHERS]
    add = parser.add_argument
    add("--suites", nargs="*", choices=suites, default=suites)
    add("--only", default="", help="a regular expression for 'model shape system' or 'link' etc.")
    add("--shape", choices=SHAPES, help="run every case on this shape instead")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--rounds", type=int, default=3, help="fresh processes for each case")
    add("--minutes", type=float, default=24, help="after this long, no case is repeated")
    add("--slow", type=float, default=30, help="a trial of more seconds is not repeated")
    add("--epochs", type=int, default=2, help="least timed epochs in each process")
    add("--seconds", type=float, default=3, help="least time that those take")
    add("--output", type=Path, default=HERE / "results")
    add("--graphs", type=Path, help="keeps graphs and partitions (default: OUTPUT/graphs)")
    add("--resume", action="store_true", help="keep the results in OUTPUT, and add what they lack")
    add("--page", action="store_true", help="rewrite the tables and plots of docs/benchmarks.md")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if min(args.rounds, args.epochs) < 1:
        parser.error("--rounds and --epochs must be at least 1")
    if args.page and util.find_spec("matplotlib") is None:
        parser.error("--page needs matplotlib")
    args.graphs = args.graphs or args.output / "graphs"
    return args


def chosen(args):
    cases = [
        case._replace(device=args.device, shape=args.shape or case.shape)
        for suite in args.suites
        if suite in SUITES
        for case in SUITES[suite](CORES)
        if re.search(args.only, f"{case.model} {case.shape} {case.label}")
    ]
    for name, package in (("DGL", "dgl"), (METIS, "pymetis")):
        if util.find_spec(package) is None:
            print(f"{name} is left out, because {package} is not installed", file=sys.stderr)
            cases = [case for case in cases if name not in (case.system, case.strategy)]
    return list(dict.fromkeys(cases))


def main():
    args, start = arguments(), time.monotonic()
    for folder in (args.output, args.graphs):
        folder.mkdir(parents=True, exist_ok=True)
    path, cases = args.output / "results.json", chosen(args)
    found = {"machine": machine(args.device), "trials": []}
    found = json.loads(path.read_text()) if args.resume and path.exists() else found

    def save(name):
        print(f"{time.monotonic() - start:5.0f} s: {name}", file=sys.stderr, flush=True)
        path.with_suffix(".new").write_text(json.dumps(found, indent=1))
        path.with_suffix(".new").replace(path)

    for name, measure in OTHERS.items():
        wanted = name in args.suites and re.search(args.only, name) and args.device == "cpu"
        if wanted and name not in found:
            found[name] = measure(args)
            save(name)
    for turn in range(args.rounds):
        for case in cases:
            took = [t["took"] for t in found["trials"] if t["case"] == case._asdict()]
            left = 60 * args.minutes - (time.monotonic() - start)
            if len(took) <= turn and (not took or max(took) < min(args.slow, left)):
                found["trials"].append({"case": case._asdict(), **trial(case, args)})
                save(f"{case.model}, {case.shape}, {case.label}, {case.ranks} x {case.threads}")

    text = report.write(found, args.output, HERE.parent / "docs" if args.page else None)
    print(text)
    return any(isinstance(t["ranks"], str) for t in found["trials"])


if __name__ == "__main__":
    sys.exit(main())
