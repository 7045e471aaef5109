"""The flags that describe tables, which `convert` and `predict` share."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

_TABLES = {
    "nodes": "a table whose rows are the nodes, in order (default: --features)",
    "features": "a table for x; it may also have a label and a split column",
    "labels": "a table for y",
    "splits": "a table that says train, val or test for each node",
}
_AS_THEY_ARE = ("undirected", "header", "text_ids", "missing_labels", "drop", "fill")


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tables", "Most of these may be repeated.").add_argument
    either = argparse.BooleanOptionalAction
    for name, summary in _TABLES.items():
        add(f"--{name}", action="append", metavar="FILE", help=summary)
    add("--num-nodes", action="append", type=_count, metavar="N", help="the ids are 0 to N - 1")
    add("--undirected", action="store_true", help="store each joined pair once in each direction")
    add(
        "--column",
        action="append",
        type=pair,
        metavar="ROLE=COLUMN",
        help="a name or a position from 0, as in source=buyer; 'id=' says that none holds ids",
    )
    add("--drop", action="append", metavar="COLUMN", help="leave it out, as in note or edges.2")
    add("--fill", type=_fill, metavar="VALUE", help="for gaps in the features: mean, or a number")
    add("--header", action=either, help="whether all text tables have a header")
    for flag, what in [("--header-in", "a"), ("--no-header-in", "no")]:
        summary = f"says that a table (edges, labels, ...) has {what} header"
        add(flag, action="append", default=[], metavar="TABLE", help=summary)
    add(
        "--separator",
        action="append",
        type=pair,
        metavar="TABLE=MARK",
        help=r"what separates a table's cells, as in 'edges=,' or 'labels=\t'",
    )
    add(
        "--missing-label",
        action="append",
        dest="missing_labels",
        metavar="TEXT",
        help="a text that means no label (default: NA and the like); may be empty",
    )
    add("--text-ids", action=either, help="whether ids are text (default: the first rows decide)")


def pair(text: str) -> tuple[str, str | None]:
    role, equals, name = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected two parts with = between them (got {text!r})")
    return role, name or None


def _count(text: str) -> str:
    try:
        int(text.rpartition("=")[2])
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}") from None
    return text


def _fill(text: str) -> float | str:
    try:
        return text if text == "mean" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be mean or a number, not {text!r}") from None


def table_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `convert`, of the flags that were given."""
    options = {name: vars(args)[name] for name in _AS_THEY_ARE}
    options |= {name: _by_type(name, vars(args)[name], str) for name in _TABLES}
    options["num_nodes"] = _by_type("num-nodes", args.num_nodes, int)
    options["columns"] = args.column and dict(args.column)
    options["undirected"] = args.undirected or None
    if args.separator:
        options["separator"] = {k: x and x.replace(r"\t", "\t") for k, x in args.separator}
    if told := dict.fromkeys(args.header_in, True) | dict.fromkeys(args.no_header_in, False):
        if args.header is not None:
            raise ValueError("--header and --no-header are for all tables. Name each one instead")
        options["header"] = told
    return {name: value for name, value in options.items() if value is not None}


def has_type(text: str) -> bool:
    """Whether this is `TYPE=FILE`, and not a path with `=` in it."""
    type_, equals, _ = text.partition("=")
    return bool(equals) and "/" not in type_ and not Path(text).exists()


def _by_type(flag: str, given: list[str] | None, kind: type) -> Any:
    if not given:
        return None
    if not any(map(has_type, given)):
        return kind(given[-1])
    found = {text.partition("=")[0]: text.partition("=")[2] for text in given if has_type(text)}
    if len(found) < len(given):
        raise ValueError(f"Give --{flag} once for each node type, as in --{flag} user=...")
    return {type_: kind(value) for type_, value in found.items()}


def converted(source: Any, path: Any, **options: Any) -> tuple[str, list[str]]:
    """The summary of `convert`, and its warnings. They wait, so that an error is the only line."""
    from ..io.importers import convert

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        summary = convert(source, path, **options)
    return summary, list(dict.fromkeys(str(warning.message) for warning in caught))
