"""Writes a graph to disk from tables, an OGB folder or a PyG dataset."""

from __future__ import annotations

import argparse
import sys
import warnings
from pathlib import Path

from ..io.store.manifest import read_manifest

_TABLES = {
    "nodes": "a table whose rows are the nodes, in order (default: --features)",
    "features": "a table for x; it may also have a label and a split column",
    "labels": "a table for y",
    "splits": "a table that says train, val or test for each node",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("source", help="a table of edges, an unpacked OGB folder, or with --root a dataset's name")
    add("path", help="the folder to write; a graph that was saved there is replaced")
    add("--root", metavar="FOLDER", help="where datasets such as Cora or ogbn-arxiv are kept")
    add("--undirected", action="store_true", help="store each joined pair once in each direction")
    add("--memory-budget", metavar="SIZE", help="what the conversion may use, such as 2GiB")
    add("--progress", action=either, help="show progress bars (default: on a terminal)")
    add = parser.add_argument_group("tables (text, .parquet or .npy)").add_argument
    for name, summary in _TABLES.items():
        add(f"--{name}", metavar="FILE", help=summary)
    add("--num-nodes", type=int, metavar="N", help="the ids are the numbers from 0 to N - 1")
    add("--header", action=either, help="whether all text tables have a header")
    for flag, what in [("--header-in", "a"), ("--no-header-in", "no")]:
        summary = f"says that a table (edges, labels, ...) has {what} header; may be repeated"
        add(flag, action="append", default=[], metavar="TABLE", help=summary)
    add(
        "--separator",
        action="append",
        type=_pair,
        metavar="TABLE=MARK",
        help=r"what separates a table's cells, as in 'edges=,' or 'labels=\t'; may be repeated",
    )
    add(
        "--missing-label",
        action="append",
        dest="missing_labels",
        metavar="TEXT",
        help="a text that means no label (default: NA and the like); may be empty or repeated",
    )
    add("--text-ids", action=either, help="whether ids are text (default: the first rows decide)")
    add(
        "--column",
        action="append",
        type=_pair,
        metavar="ROLE=NAME",
        help="names a column, as in source=buyer; 'id=' says that none holds ids; may be repeated",
    )


def _pair(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected two parts with = between them (got {text!r})")
    return role, name or None


def run(args: argparse.Namespace) -> None:
    from ..io.importers import convert
    from ..io.importers.datasets import locate

    names = (*_TABLES, "num_nodes", "undirected", "header", "text_ids", "memory_budget", "progress")
    options = {name: getattr(args, name) for name in names}
    options["missing_labels"] = args.missing_labels
    if args.separator:
        options["separator"] = {k: x and x.replace(r"\t", "\t") for k, x in args.separator}
    if told := dict.fromkeys(args.header_in, True) | dict.fromkeys(args.no_header_in, False):
        if args.header is not None:
            raise ValueError("--header and --no-header are for all tables. Name each one instead")
        options["header"] = told
    source = args.source if args.root is None else locate(args.source, args.root)
    with warnings.catch_warnings(record=True) as caught:
        convert(source, args.path, columns=args.column and dict(args.column), **options)
    for warning in caught:
        print(f"pyg-neutron convert: {warning.message}", file=sys.stderr)
    print(f"Wrote {args.path}: {_summary(args.path)}")


def _summary(path: str) -> str:
    content = read_manifest(Path(path))
    nodes, edges = (sum(entry["count"] for entry in content[key]) for key in ("nodes", "edges"))
    parts = [f"{nodes:,} nodes", f"{edges:,} edges"]
    for entry in content["attributes"]:
        parts.append(entry["name"] + (str(entry["array"]["shape"]) if "array" in entry else ""))
    return ", ".join(dict.fromkeys(parts))
