"""Cuts expressions into the work on edges, and what torch can do on the nodes before and after."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..blocks import lifted
from ..expressions import Expression, Space, in_order, rebuilt
from .rewrites import Ends, rewritten

# Anything else that one end decides is cheaper to repeat for each edge than to store.
_WORTH_MOVING = ("map", "linear", "matmul", "lookup")


@dataclass
class Stage:
    """Some `results`, and for each the input among `stand_ins` by which later stages read it."""

    results: list[Expression]
    stand_ins: list[Expression]


@dataclass
class Stages:
    before: dict[Space, Stage]  # On the weights, the sources and the targets.
    on_edges: Stage  # Its results are reductions, or have a row for each edge.
    after: list[Expression]  # The outputs.


def staged(outputs: Sequence[Expression], device: torch.device) -> Stages:
    outputs = rewritten(outputs, device)

    def needs_edges(x: Expression) -> bool:
        return x.space == "edges" or x.takes_block

    results = [x for x in in_order(outputs, needs_edges) if needs_edges(x)]
    stand_ins = [x.as_input(x.space) for x in results]
    after = rebuilt(outputs, known=dict(zip(results, stand_ins, strict=True)))

    before: dict[Space, Stage] = {}
    known: dict[Expression, Expression] = {}
    ends = Ends()
    for x in _movable(results, ends):
        end = "whole" if x.space == "whole" else ends[x]
        stage = before.setdefault(end, Stage([], []))
        stage.results.append(x)
        stage.stand_ins.append(stand_in := x.as_input(end))
        known[x] = lifted(stand_in, x.shape[x.axis]) if end == "targets" else stand_in
    for stage in before.values():
        stage.results = rebuilt(stage.results, lambda x: x.operands[0] if x.kind == "lift" else x)
    return Stages(before, Stage(rebuilt(results, known=known), stand_ins), after)


def _movable(results: Sequence[Expression], ends: Ends) -> list[Expression]:
    """The largest parts that depend on one end alone, without any broadcast at their end."""
    is_costly: dict[Expression, bool] = {}
    for x in in_order(results):
        inherits = any(is_costly[y] for y in x.operands if y.space != "whole")
        is_costly[x] = inherits or x.kind in _WORTH_MOVING

    def moves(x: Expression) -> bool:
        if x.space == "whole":
            return x.kind != "input"
        widest = max((y.row_size for y in x.operands), default=0)
        widens = x.row_size > widest and x.kind not in _WORTH_MOVING
        is_on_one_end = x.space == "edges" and ends[x] in ("sources", "targets")
        return is_on_one_end and is_costly[x] and x.kind not in ("lift", "results") and not widens

    return [x for x in in_order(results, moves) if moves(x)]
