"""Trains a model to predict the nodes' labels."""

from __future__ import annotations

import argparse
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from ..distributed import Group
from ..distributed.agreement import Agreement
from . import folder, outputs, running
from .models import add_model_arguments, build_model, number
from .outputs import outputs_of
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
    weights = ["none", "balanced"]
    add("--class-weights", choices=weights, default="none", help="balanced makes rare ones count")

    add = running.add_rank_arguments(parser).add_argument
    strategies = ["tensor", "rows", "grid", "task", "hybrid", "auto"]
    add("--strategy", choices=strategies, default="tensor", help="default: tensor")

    output = parser.add_argument_group("output")
    add = output.add_argument
    add("--out", type=Path, metavar="FOLDER", help="for the checkpoint and the metrics")
    add("--save-every", type=number(int, 1), default=10, metavar="EPOCHS", help="default: 10")
    outputs.add_output_arguments(output)
    add = output.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="continue from the checkpoint, if there is one")
    add("--overwrite", action="store_true", help="replace what an earlier run wrote")


def run(args: argparse.Namespace) -> None:
    _check(args)
    args.columns = shutil.get_terminal_size().columns if sys.stderr.isatty() else None

    def before_launch() -> None:
        source_of(args.graph, args.root)
        _check_outputs(args)

    running.on_ranks(_train, args, before_launch, ". Pass --resume to continue" * bool(args.out))


def _check(args: argparse.Namespace) -> None:
    """Refuses now what would otherwise fail after hours."""
    build_model(argparse.Namespace(**{**vars(args), "layers": min(args.layers, 2)}), 1, 1)
    running.check_rank_arguments(args)
    if args.resume and args.out is None:
        raise ValueError("--resume needs --out, the folder of the run")
    if args.probabilities and args.predictions is None:
        raise ValueError("--probabilities needs --predictions, the file that they go to")
    outputs.check_embeddings(args)
    outputs.check_names([*outputs_of(args), *([args.out / folder.METRICS] if args.out else [])])


def _check_outputs(args: argparse.Namespace) -> None:
    if not args.overwrite and not (args.resume and (args.out / folder.CHECKPOINT).exists()):
        folder.refuse_earlier(args.out, outputs_of(args))
    outputs.check_writable(outputs_of(args))


def _train(args: argparse.Namespace) -> None:
    group = Group.join()
    replaces = args.overwrite and args.out is not None and group.rank == 0
    with ExitStack() as stack:
        with Agreement(group, "train"):
            source_of(args.graph, args.root)
            if group.rank == 0:
                if args.out is not None:
                    folder.claim(args.out, stack)
                _check_outputs(args)
            if replaces:
                folder.set_aside(args.out)
        new = [path for path in outputs_of(args) if not (args.overwrite or path.exists())]
        try:
            trainer = Trainer(args, group)
            trainer.fit()
        except Exception as error:
            if replaces and running.is_expected(error):  # A refusal loses nothing.
                folder.put_back(args.out)
            raise
        with Agreement(group, "train"):  # Another run may have written them meanwhile.
            folder.refuse_earlier(None, new if group.rank == 0 else [])
        trainer.report()
