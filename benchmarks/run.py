"""Runs suites of benchmarks, and prints their tables.

The jobs of a suite take turns, so that a slow spell of the machine falls on all of them. Results
are saved after each trial.
"""

import argparse
import json
import platform
import re
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

import accuracy
import budgets
import counts
import epochs
import gpu
import importing
import link
import papers
import planning
import report
from harness import CORES, trial
from workloads import SHAPES

HERE = Path(__file__).parent
MODULES = (epochs, link, counts, budgets, papers, importing, planning, accuracy, gpu)
SUITES = {name: suite for module in MODULES for name, suite in module.SUITES.items()}


def machine():
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = [f"{CORES} cores of {names[0] if names else platform.machine()}"]
    found += [torch.cuda.get_device_name(at) for at in range(torch.cuda.device_count())]
    for package in ("torch", "torch-geometric", "dgl", "pyarrow", "triton"):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return ", ".join(found)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add, usual = parser.add_argument, [name for name, x in SUITES.items() if x.is_default]
    add("--suites", nargs="*", choices=SUITES, default=usual, help=f"default: {' '.join(usual)}")
    add("--only", default="", help="a regular expression for the cells of a row")
    add("--shape", choices=SHAPES, help="train on this shape instead")
    add("--scale", type=float, default=1.0, help="of the graphs that lie in files")
    add("--device", choices=["cpu", "cuda"], help="default: cpu, and cuda for the suite 'gpu'")
    add("--rounds", type=int, default=3, help="trials of each job")
    add("--seconds", type=float, default=2, help="least time that a trial's timed epochs take")
    add("--root", type=Path, help="the folder of PyG's datasets, for the suites on accuracy")
    add("--profile", action="store_true", help="in the suite 'gpu', list the slowest kernels")
    add("--output", type=Path, default=HERE / "results", help="also keeps the generated inputs")
    add("--resume", action="store_true", help="keep the results in OUTPUT, and add what they lack")
    add("--page", action="store_true", help="rewrite these suites' tables in docs/benchmarks.md")
    options = parser.parse_args()
    if options.rounds < (3 if options.page else 1):
        parser.error("--rounds must be at least 1, and for --page at least 3")
    if options.page and (options.only or options.shape or options.scale != 1):
        parser.error("--page needs whole suites, without --only, --shape or --scale")
    if options.root is None and accuracy.SUITES.keys() & set(options.suites):
        parser.error("the suites on accuracy need --root")
    options.folder = options.output / "inputs"
    return options


def main():
    options, start = arguments(), time.monotonic()
    options.folder.mkdir(parents=True, exist_ok=True)
    path = options.output / "results.json"
    found = json.loads(path.read_text()) if options.resume and path.exists() else {}
    print(machine())
    has_failed = False
    for name in options.suites:
        suite = SUITES[name]
        jobs = [x for x in suite.jobs(options) if re.search(options.only, " ".join(x.cells))]
        trials = [found.setdefault(name, {}).setdefault(" | ".join(x.cells), []) for x in jobs]
        for turn in range(options.rounds if suite.head else 1):
            for job, own in zip(jobs, trials, strict=True):
                if len(own) <= turn:
                    own.append(trial(job))
                    print(f"{time.monotonic() - start:5.0f} s: {name}", *job.cells, file=sys.stderr)
                    path.with_suffix(".new").write_text(json.dumps(found, indent=1))
                    path.with_suffix(".new").replace(path)
        text = report.section(suite, jobs, trials)
        print(f"\n## {name}\n\n{text}", flush=True)
        failed = any(isinstance(ranks, str) for own in trials for ranks in own)
        if options.page and not failed:
            report.write_page(HERE.parent / "docs" / "benchmarks.md", {name: text})
        has_failed |= failed
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
