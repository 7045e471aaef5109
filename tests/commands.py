"""Runs the command line in this process."""

import csv
import io
import shlex
from contextlib import redirect_stderr, redirect_stdout

import torch.distributed as dist

from pyg_neutron.cli import main

from support import size


def run(words, status=0, terminal=False):
    """What this rank prints. A refusal must be one line."""
    name, *rest = shlex.split(words)
    if size() > 1:
        dist.barrier()  # Another rank may still be reading the last command's files.
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        err.isatty = lambda: terminal
        found = main([name, *["--device=cpu"] * (name != "convert"), *rest])
    assert found == status, err.getvalue()
    assert not status or (err.getvalue().count("\n") == 1 and "Traceback" not in err.getvalue())
    if size() > 1:
        dist.barrier()
    return out.getvalue() + err.getvalue()


def column(path, name, kind=float):
    with open(path) as file:
        return [kind(row[name]) for row in csv.DictReader(file)]
