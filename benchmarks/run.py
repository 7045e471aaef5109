"""Times a training epoch and its peak memory, for pyg_neutron and its peers.

Every trial is a fresh process, and the cases take turns, so that drift hits them all alike.
"""

import argparse
import json
import os
import platform
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata, util
from pathlib import Path

import torch

from cases import SUITES
from workloads import SHAPES, store

HERE = Path(__file__).parent
CORES = len(os.sched_getaffinity(0))


def trial(case, path, args):
    """Each rank's measurements, or the last line of the error."""
    env = {**os.environ, "OMP_NUM_THREADS": str(case.threads), "PYTHONWARNINGS": "ignore"}
    if args.huge_pages:
        env["THP_MEM_ALLOC_ENABLE"] = "1"
    if case.ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as free:
            env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        env |= {"WORLD_SIZE": str(case.ranks), "LOCAL_WORLD_SIZE": str(case.ranks)}
    command = [sys.executable, HERE / "trial.py", json.dumps([case, path, args.epochs])]
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(case.ranks)], []
        for rank, log in enumerate(logs):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if case.ranks > 1 else {}
            with log.open("w") as out:
                processes.append(subprocess.Popen(command, env=env | own, stdout=out, stderr=out))
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.5)
        for process in processes:
            process.kill()
            process.wait()
        texts = [log.read_text().strip() for log in logs]
    for code, text in zip(codes, texts, strict=True):
        if code:
            return text.rpartition("\n")[2] or f"exit status {code}"
    return [json.loads(re.search(r'^{"first".*', text, re.M)[0]) for text in texts]


def summary(case, trials, devices):
    result = case._asdict() | {"label": case.label, "trials": trials}
    if failures := [found for found in trials if isinstance(found, str)]:
        return result | {"error": failures[0]}
    epochs = [seconds for ranks in trials for seconds in ranks[0]["epochs"]]
    return result | {
        "timed": case.ranks * case.threads <= devices or case.ranks == 1,
        "epoch": statistics.median(epochs),
        "spread": [min(epochs), max(epochs)],
        "first": statistics.median(ranks[0]["first"] for ranks in trials),
        "added": statistics.median(max(rank["added"] for rank in ranks) for ranks in trials),
        "graph": trials[0][0]["graph"],
    }


def table(results):
    head = "Model|Shape|Dropout|System|Ranks x threads|Epoch, s|Spread|Setup and first epoch, s"
    rows = [[*head.split("|"), "Memory added, MiB", "Of which the graph"], ["---"] * 10]
    for r in results:
        row = [
            r["model"],
            r["shape"],
            f"{r['dropout']:g}",
            r["label"],
            f"{r['ranks']} x {r['threads']}",
        ]
        if "error" in r:
            rows.append([*row, f"failed: {r['error']}", "", "", "", ""])
            continue
        times = [f"{r['epoch']:.3g}", "{:.3g} to {:.3g}".format(*r["spread"]), f"{r['first']:.3g}"]
        sizes = [f"{r[key] / 2**20:,.0f}" if r[key] else "" for key in ("added", "graph")]
        rows.append([*row, *(times if r["timed"] else ["more ranks than cores", "", ""]), *sizes])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def machine(device):
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {"cpu": names[0] if names else platform.machine(), "cores": CORES}
    if device == "cuda":
        found["gpus"] = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    for package in ("pyg-neutron", "torch", "torch-geometric", "dgl", "llvmlite"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--only", default="", help="a regular expression for 'model shape system'")
    parser.add_argument("--shape", choices=SHAPES, help="run every case on this shape instead")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=3, help="fresh processes for each case")
    parser.add_argument("--epochs", type=int, default=3, help="timed epochs in each process")
    parser.add_argument("--huge-pages", action="store_true", help="for all of torch's allocations")
    parser.add_argument("--output", type=Path, default=HERE / "results")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of torch")
    if min(args.rounds, args.epochs) < 1:
        parser.error("--rounds and --epochs must be at least 1")

    cases = [
        case._replace(device=args.device, shape=args.shape or case.shape)
        for suite in args.suites
        for case in SUITES[suite](CORES)
        if re.search(args.only, f"{case.model} {case.shape} {case.label}")
    ]
    if util.find_spec("dgl") is None:
        print("DGL is left out. To add it: pip install --no-deps dgl==1.1.3", file=sys.stderr)
        cases = [case for case in cases if case.system != "DGL"]
    trials = {case: [] for case in cases}
    with tempfile.TemporaryDirectory() as folder:
        for turn in range(args.rounds):
            for case, found in trials.items():
                print(f"Round {turn + 1}: {case}", file=sys.stderr, flush=True)
                found.append(trial(case, store(case.shape, folder), args))

    devices = CORES if args.device == "cpu" else torch.cuda.device_count()
    results = [summary(case, found, devices) for case, found in trials.items()]
    report = {"machine": machine(args.device), "options": vars(args), "results": results}
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / "results.json").write_text(json.dumps(report, indent=1, default=str))
    (args.output / "results.md").write_text(table(results))
    print(table(results))
    return any("error" in result for result in results if result["system"] == "pyg_neutron")


if __name__ == "__main__":
    sys.exit(main())
