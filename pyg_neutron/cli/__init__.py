"""The `pyg-neutron` command.

A subcommand is a module with `add_arguments(parser)` and `run(args)`, which returns an exit status
or `None`. For bad input it raises `ValueError` or `OSError`, which becomes one line.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from .. import __version__
from ..distributed import failures
from ..kernels.memory import is_out_of_memory
from .running import is_expected

COMMANDS = ("train", "predict", "convert", "plan", "check")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See '{self.prog} --help'\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pyg-neutron", description="Exact full-graph training across processes.")
    parser.add_argument("--version", action="version", version=f"pyg-neutron {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        # An abbreviation would stop working when a flag with the same start is added.
        module.add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        args = _parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    try:
        return import_module(f"{__name__}.{args.command}").run(args) or 0
    except KeyboardInterrupt:
        print(f"pyg-neutron {args.command}: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if not is_expected(error) or os.environ.get("PYG_NEUTRON_TRACEBACK"):
            raise
        if not failures.is_consequence(error) or os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"pyg-neutron {args.command}: {_one_line(error)}", file=sys.stderr, flush=True)
        if "TORCHELASTIC_RUN_ID" in os.environ:
            failures.leave(error)
        return 1


def _one_line(error: Exception) -> str:
    if is_out_of_memory(error):
        return "out of memory. Pass a --memory-budget that this machine or its GPU has free"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return " ".join(str(error).split())
