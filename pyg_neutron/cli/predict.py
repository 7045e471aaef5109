"""Scores the same or a new graph with a run of train."""

from __future__ import annotations

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..distributed import Group
from ..distributed.agreement import Agreement
from ..io.checkpoint import load_checkpoint
from ..io.store.manifest import NAME
from ..nn.parallelize import parallelize
from . import folder, outputs, running
from .inputs import check_fit, decoding_of, inputs_of
from .memory import UNLIMITED, within_budget
from .models import MODEL, Network, flag
from .problem import encoding_of_graph, open_graph, source_of
from .running import say
from .tables import add_table_arguments, converted, table_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, help="the folder that train's --out named")
    add("graph", help="what train takes, or a table of edges, which is read as the run's was")
    add("--root", metavar="FOLDER", help="where the dataset is, or is downloaded to")
    output = parser.add_argument_group("output")
    outputs.add_output_arguments(output, ".csv or .parquet (default: predictions.csv)")
    output.add_argument("--overwrite", action="store_true", help="replace files that exist")
    running.add_rank_arguments(parser)
    add_table_arguments(parser)


def run(args: argparse.Namespace) -> None:
    running.check_rank_arguments(args)
    if not outputs.outputs_of(args):
        args.predictions = Path("predictions.csv")
    outputs.check_names(outputs.outputs_of(args))
    running.on_ranks(_predict, args, lambda: _check_paths(args))


def _check_paths(args: argparse.Namespace) -> None:
    if not (args.run / folder.CHECKPOINT).is_file():
        raise FileNotFoundError(
            f"{args.run} is no run: it has no {folder.CHECKPOINT}. train writes one with --out"
        )
    if not args.overwrite:
        folder.refuse_earlier(None, outputs.outputs_of(args))
    outputs.check_writable(outputs.outputs_of(args))


def _predict(args: argparse.Namespace) -> None:
    group = Group.join()
    with Agreement(group, "predict"):
        if group.rank == 0:
            _check_paths(args)
    run = folder.read_run(args.run, group)
    assert run is not None
    vars(args).update({name: run["settings"][flag(name)] for name in MODEL})
    outputs.check_embeddings(args)
    inputs = inputs_of(run)

    with ExitStack() as stack:
        graph = _graph(args, inputs, group, stack)
        budget = None if args.memory_budget is None else UNLIMITED
        data = open_graph(graph, args.root, memory_budget=budget, device=args.device)
        for warning in check_fit(args.graph, data, encoding_of_graph(graph, args.root), run):
            say(f"Warning: {warning}")
        data = within_budget(data, args, inputs["outputs"])
        decoding = decoding_of(run, data, args.run)
        network = Network(args, data, inputs["outputs"])
        parallelize(network.module)
        extra = load_checkpoint(args.run / folder.CHECKPOINT, network.module)
        if "best_model" in extra:
            network.module.load_state_dict(extra["best_model"])
        epoch = extra["best"]["epoch"] if "best_model" in extra else extra["epoch"]
        say(f"{args.graph}: {network.describe(data)}. Weights of epoch {epoch} of {extra['epoch']}")
        outputs.write_outputs(args, network, data, decoding)


def _graph(args: argparse.Namespace, inputs: dict[str, Any], group: Group, stack: ExitStack) -> str:
    """The graph's name. Tables are converted into a folder that lasts until `stack` closes."""
    path, options = Path(args.graph), table_options(args)
    if args.root or (path / NAME).exists() or not path.exists():
        source_of(args.graph, args.root)
        if options:
            raise ValueError(f"{args.graph} is no table, so leave out the flags for tables")
        return args.graph
    made = stack.enter_context(tempfile.TemporaryDirectory()) if group.rank == 0 else None
    graph = group.share_object(made)[0]
    like = args.run if inputs.get("encoding") else None
    summary, doubts = converted(path, graph, like=like, memory_budget=args.memory_budget, **options)
    say(summary.rpartition("\n")[0])  # Without the line on the folder.
    for doubt in doubts:
        say(f"Warning: {doubt}")
    return graph
