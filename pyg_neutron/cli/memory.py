"""What `train` needs of a memory budget, so that it can refuse one before the first epoch."""

from __future__ import annotations

import argparse
from bisect import bisect_left
from typing import Any

from ..data.budgeting import budget_of, with_budget
from ..engine.attention import HUB_BYTES, INPUT_COPIES
from ..engine.attention_rounds import TILES
from ..engine.streamed_attention import NODE_COPIES
from ..storage.budget import MIB, RUNTIME, OverBudget, format_bytes, smallest_budget
from ..tensor import NodeTensor, layout_of

UNLIMITED = 1 << 61
WRITER = 48 * MIB  # The code and the buffers of Arrow.
# A smaller graph takes less than the code does, so its budget counts only tensors.
TOY_NODES = 10_000
LOOP_BYTES, LABEL_COPIES = 48, 6  # For each node: masks, the loss's rows and the predictions.


def within_budget(data: Any, args: argparse.Namespace) -> Any:
    """`data`, which was opened with an `UNLIMITED` budget, under what the run leaves it."""
    given, unlimited = args.memory_budget, budget_of(data)
    if unlimited is None or "edge_index" not in data or not isinstance(data.y, NodeTensor):
        return data  # `Problem` says what is wrong with it.
    code = RUNTIME + WRITER * bool(args.predictions or args.embeddings)

    def with_code(budget: int) -> int:
        return budget if data.num_nodes < TOY_NODES else budget - min(RUNTIME, budget // 4) + code

    least = with_code(smallest_budget(unlimited.fixed + _beside_data(data, args)))
    if given < least:
        advice = ". Without --decoupled, attention needs far less" * _holds_nodes(args)
        raise OverBudget(
            f"--memory-budget {format_bytes(given)} is too small for this graph and model. The "
            f"smallest that would do is {format_bytes(least)}{advice}"
        )
    return with_budget(data, bisect_left(range(given + 1), given + 1, key=with_code) - 1)


def _holds_nodes(args: argparse.Namespace) -> bool:
    """Attention over several hops does not stream its features."""
    return args.model.startswith("gat") and args.decoupled and args.layers > 1


def _beside_data(data: Any, args: argparse.Namespace) -> int:
    count, y = data.num_nodes, data.y
    needed = LOOP_BYTES * count + LABEL_COPIES * y.numel() * 8
    if args.model.startswith("gat"):
        hub = data.edge_index._topology.largest_degree
        needed += 4 * TILES * count + HUB_BYTES * args.heads * hub
    if _holds_nodes(args):
        outputs = y.size(1) if y.dim() > 1 and y.size(1) > 1 else int(y.nan_to_num(0).max()) + 1
        copies = NODE_COPIES + 2 * INPUT_COPIES + args.layers
        needed += 4 * copies * count * -(-max(1, outputs) // layout_of(y).group.size)
    return 2 * needed  # Results that are small enough stay in memory, in up to half of the room.
