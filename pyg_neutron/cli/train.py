"""Trains a model to predict the nodes' labels."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import torch

from ..distributed import Group
from ..distributed.agreement import Agreement
from ..storage import parse_bytes
from . import folder
from .models import add_model_arguments, build_model, number
from .problem import METRICS, source_of
from .trainer import Trainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("graph", help="a converted graph, a dataset's name with --root, or generated[:NODES]")
    add("--root", metavar="FOLDER", help="where the dataset is, or is downloaded to")
    add("--task", choices=["auto", *METRICS], default="auto", help="default: by the labels")
    add_model_arguments(parser)

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=number(int, 1), default=200, help="in all (default: 200)")
    add("--lr", type=number(float, 0), default=0.01, help="Adam's learning rate (default: 0.01)")
    add("--weight-decay", type=number(float, 0), default=5e-4, help="default: 0.0005")
    add("--seed", type=number(int, 0), default=0, help="default: 0")
    add("--eval-every", type=number(int, 1), default=1, metavar="EPOCHS", help="default: 1")

    add = parser.add_argument_group("ranks").add_argument
    add("--ranks", type=number(int, 1, 256), help="processes to start (default: 1, or torchrun's)")
    strategies = ["tensor", "rows", "grid", "task", "hybrid", "auto"]
    add("--strategy", choices=strategies, default="tensor", help="default: tensor")
    add("--memory-budget", metavar="SIZE", help="for one rank, such as 2GiB")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("--out", type=Path, metavar="FOLDER", help="for the checkpoint and the metrics")
    add("--save-every", type=number(int, 1), default=10, metavar="EPOCHS", help="default: 10")
    add("--predictions", type=Path, metavar="FILE", help=".csv or .parquet")
    add("--embeddings", type=Path, metavar="FILE", help="the last hidden layer, likewise")
    add = output.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="continue from the checkpoint, if there is one")
    add("--overwrite", action="store_true", help="replace what an earlier run wrote")


def run(args: argparse.Namespace) -> None:
    _check(args)
    args.columns = shutil.get_terminal_size().columns if sys.stderr.isatty() else None
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else Group.join().size
    if args.ranks in (None, size):
        return _train(args)
    if size > 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        raise ValueError(f"torchrun has started {size} rank(s), not {args.ranks}. Drop --ranks")
    source_of(args.graph, args.root)  # Before the seconds that the ranks take to start.
    _check_outputs(args)

    from ..distributed.launch import launch

    try:
        launch(_train, args, nprocs=args.ranks)
    except RuntimeError as error:
        if isinstance(error.__context__, ValueError | OSError | ModuleNotFoundError):
            raise error.__context__ from error
        if error.__context__ is None and "Traceback" not in str(error):  # A rank was killed.
            advice = ". Pass --resume to continue" * (args.out is not None)
            raise ChildProcessError(f"{error}{advice}") from None
        raise


def _outputs(args: argparse.Namespace) -> list[Path]:
    return [path for path in (args.predictions, args.embeddings) if path is not None]


def _check(args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after hours."""
    build_model(argparse.Namespace(**{**vars(args), "layers": min(args.layers, 2)}), 1, 1)
    args.memory_budget = None if args.memory_budget is None else parse_bytes(args.memory_budget)
    args.device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("torch finds no GPU. Pass --device cpu")
    if args.resume and args.out is None:
        raise ValueError("--resume needs --out, the folder of the run")
    if args.embeddings and (args.layers == 1 or args.decoupled):
        raise ValueError(
            "--embeddings needs a hidden layer that sees the graph. Use 2 layers or more, "
            "without --decoupled"
        )
    paths = [*_outputs(args), *([args.out / folder.METRICS] if args.out else [])]
    for path in paths:
        if path.suffix.lower() not in (".csv", ".parquet"):
            raise ValueError(f"'{path}' must end in .csv or .parquet")
        if sum(other.resolve() == path.resolve() for other in paths) > 1:
            raise ValueError(f"Two outputs would go to '{path}'. Choose another name for one")


def _check_outputs(args: argparse.Namespace) -> None:
    if not args.overwrite and not (args.resume and (args.out / folder.CHECKPOINT).exists()):
        folder.refuse_earlier(args.out, _outputs(args))
    for path in _outputs(args):
        above = next(parent for parent in path.resolve().parents if parent.exists())
        if path.is_dir() or not above.is_dir() or not os.access(above, os.W_OK):
            raise PermissionError(f"Cannot write '{path}'. Choose another path")


def _train(args: argparse.Namespace) -> None:
    group = Group.join()
    with ExitStack() as stack:
        with Agreement(group, "train"):
            source_of(args.graph, args.root)
            if group.rank == 0:
                if args.out is not None:
                    folder.claim(args.out, stack)
                _check_outputs(args)
        new = [path for path in _outputs(args) if not (args.overwrite or path.exists())]
        trainer = Trainer(args, group)
        trainer.fit()
        with Agreement(group, "train"):  # Another run may have written them meanwhile.
            folder.refuse_earlier(None, new if group.rank == 0 else [])
        trainer.report()
