"""Writes a graph to disk from tables, an OGB folder or a PyG dataset."""

from __future__ import annotations

import argparse
import sys
from typing import Any

from ..distributed import Group
from .tables import add_table_arguments, converted, has_type, table_options

_AS_THEY_ARE = ("memory_budget", "progress", "dry_run", "keep", "categories", "scale", "like")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, either = parser.add_argument, argparse.BooleanOptionalAction
    add("source", help="a table of edges, an unpacked OGB folder, or with --root a dataset's name")
    add("path", help="the folder to write; a graph that was saved there is replaced")
    add("--root", metavar="FOLDER", help="where datasets such as Cora or ogbn-arxiv are kept")
    add("--dry-run", action="store_true", help="show what the first rows give, and write nothing")
    add("--memory-budget", metavar="SIZE", help="what the conversion may use, such as 2GiB")
    add("--progress", action=either, help="show progress bars (default: on a terminal)")
    add_table_arguments(parser)

    add = parser.add_argument_group("features", "By default, all columns of numbers.").add_argument
    add("--keep", action="append", metavar="COLUMN", help="use only these of their table")
    add(
        "--category", action="append", dest="categories", metavar="COLUMN", help="one-hot encode it"
    )
    add("--scale", action="store_true", help="give each number the mean 0 and the deviation 1")
    add("--like", metavar="FOLDER", help="read and encode as for this converted graph or run")

    about = "With these, give each table of nodes as TYPE=FILE, as in --features user=users.csv."
    add = parser.add_argument_group("node types", about).add_argument
    add("--node-types", metavar="TYPES", help="of the table of edges: user,item or user,rates,item")
    add("--edges", action="append", default=[], metavar="TYPES=FILE", help="another such table")


def run(args: argparse.Namespace) -> None:
    options = table_options(args) | {name: vars(args)[name] for name in _AS_THEY_ARE}
    summary, doubts = converted(_source(args), args.path, **options)
    for doubt in doubts:
        print(f"pyg-neutron convert: warning: {doubt}", file=sys.stderr)
    if Group.join().rank == 0:
        print(summary)


def _source(args: argparse.Namespace) -> Any:
    from ..io.importers.datasets import locate

    first = args.source if args.node_types is None else f"{args.node_types}={args.source}"
    if not (args.edges or args.node_types or ("," in first.partition("=")[0] and has_type(first))):
        return args.source if args.root is None else locate(args.source, args.root)
    tables = {}
    for text in [first, *args.edges]:
        types, equals, file = text.partition("=")
        if not equals:
            raise ValueError(
                "With several tables of edges, each needs its types: --node-types user,rates,item "
                f"for the first, and --edges user,follows,user=FILE for the others (got {text!r})"
            )
        if (type_ := tuple(types.split(","))) in tables:
            raise ValueError(f"Two tables of edges have the types {types}. Name their relations")
        tables[type_] = file
    return tables
