"""Reads a chain of modules, and refuses what `DecoupledSequential` cannot run."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.nn import Module
from torch_geometric.nn import GATConv, GATv2Conv, GCNConv, MessagePassing

from ...engine.modules import Function
from ..attention import TPGATConv, TPGATv2Conv
from ..gcn import TPGCNConv

REORDERED = (GCNConv, GATConv, GATv2Conv, TPGCNConv, TPGATConv, TPGATv2Conv)


class Link(NamedTuple):
    name: str
    arity: int  # Takes `x`, then the graph, then the edges' values.


def read_chain(arguments: Sequence[Any]) -> list[tuple[Link, Module]]:
    if arguments and isinstance(arguments[0], str):
        if len(arguments) != 2 or not isinstance(arguments[1], list | tuple | dict):
            raise TypeError(
                "After a string of input names, DecoupledSequential takes one list of modules"
            )
        entries = _described(*arguments)
    else:
        entries = [(str(at), item, None) for at, item in enumerate(arguments)]
    if not entries:
        raise ValueError("DecoupledSequential needs at least one module")
    chain = []
    for name, item, arity in entries:
        if not callable(item):
            raise TypeError(
                f"Entry '{name}' must be a module or a function (got {type(item).__name__})"
            )
        module = item if isinstance(item, Module) else Function(item)
        chain.append((Link(name, arity or _arity(name, module)), module))
    return chain


def _names(text: str) -> list[str]:
    return [part.split(":")[0].strip() for part in text.split(",")]


def _described(header: str, modules: Any) -> list[tuple[str, Any, int | None]]:
    """The name, module and arity of each entry, from the arguments of PyG's `Sequential`."""
    current, *graph = _names(header.split("->")[0])
    if len(graph) not in (1, 2):
        raise ValueError(
            f"The inputs must be features, a graph and at most edge weights (got '{header}')"
        )
    if not isinstance(modules, dict):
        modules = {f"module_{at}": item for at, item in enumerate(modules)}
    entries: list[tuple[str, Any, int | None]] = []
    for name, entry in modules.items():
        item, *description = entry if isinstance(entry, list | tuple) else (entry,)
        takes = gives = [current]
        if description:
            takes, gives = map(_names, description[0].partition("->")[::2])
        if takes != [current, *graph][: len(takes)] or len(gives) != 1 or gives[0] in ["", *graph]:
            raise ValueError(
                f"'{description[0]}' does not continue a chain: '{name}' must take '{current}', "
                f"then at most '{', '.join(graph)}', and give one result"
            )
        entries.append((name, item, len(takes)))
        current = gives[0]
    return entries


def _arity(name: str, module: Module) -> int:
    """How many of `x`, the graph and the edge weights the module takes."""
    try:
        signature = inspect.signature(
            module.function if isinstance(module, Function) else module.forward
        )
    except ValueError:  # A built-in function.
        return 1
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    rest = [p for p in signature.parameters.values() if p.kind in kinds][1:]
    names = [p.name for p in rest]
    arity = 1
    if names[:1] in (["edge_index"], ["adj_t"]):
        unused = names[1:2] == ["edge_attr"] and getattr(module, "edge_dim", 1) is None
        arity = (
            3 if names[1:2] in (["edge_weight"], ["edge_type"], ["edge_attr"]) and not unused else 2
        )
    if needed := [p.name for p in rest[arity - 1 :] if p.default is p.empty]:
        raise ValueError(
            f"DecoupledSequential cannot call '{name}' ({type(module).__name__}): it needs "
            f"'{needed[0]}', and a chain passes only features, the graph and edge weights"
        )
    return arity


def check_reorderable(link: Link, module: Module) -> None:
    reason = None
    if type(module) in REORDERED:
        if link.arity == 1:
            reason = "it is not given the graph"
        elif module.aggr not in ("add", "sum"):
            reason = f"aggr={module.aggr!r} is no sum"
    elif isinstance(module, REORDERED):
        reason = "it is a subclass, whose changes would be ignored"
    elif link.arity > 1 or any(isinstance(part, MessagePassing) for part in module.modules()):
        reason = "it uses the graph, and is no GCNConv, GATConv or GATv2Conv"
    if reason:
        raise ValueError(
            f"DecoupledSequential cannot reorder '{link.name}' ({type(module).__name__}): "
            f"{reason}. Pass reorder=False to keep the layered order"
        )
