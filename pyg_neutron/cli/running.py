"""Starts the ranks of a command."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch

from ..distributed import Group
from ..kernels.memory import is_out_of_memory
from ..storage import parse_bytes
from .models import number


def add_rank_arguments(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("ranks")
    add = group.add_argument
    add("--ranks", type=number(int, 1, 256), help="processes to start (default: 1, or torchrun's)")
    add("--memory-budget", metavar="SIZE", help="for one rank, such as 2GiB")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    return group


def check_rank_arguments(args: argparse.Namespace) -> None:
    args.memory_budget = None if args.memory_budget is None else parse_bytes(args.memory_budget)
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU. Pass --device cpu")


def is_expected(error: BaseException) -> bool:
    """Whether the error comes from the input or the machine, so that a traceback would not help."""
    return isinstance(error, ValueError | OSError | ModuleNotFoundError) or is_out_of_memory(error)


def on_ranks(
    work: Callable[[argparse.Namespace], None],
    args: argparse.Namespace,
    before_launch: Callable[[], None],
    after_a_kill: str = "",
) -> None:
    """Runs `work` here, or on ranks that it starts. Those take seconds, so checks come first."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else Group.join().size
    if args.ranks in (None, size):
        return work(args)
    if size > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError(f"torchrun has started {size} rank(s), not {args.ranks}. Drop --ranks")
    before_launch()

    from ..distributed.launch import launch

    try:
        launch(work, args, nprocs=args.ranks)
    except RuntimeError as error:
        if error.__context__ is not None and is_expected(error.__context__):
            raise error.__context__ from error
        if error.__context__ is None and "Traceback" not in str(error):  # A rank was killed.
            raise ChildProcessError(f"{error}{after_a_kill}") from None
        raise


def say(text: object) -> None:
    if Group.join().rank == 0:
        print(text, flush=True)
