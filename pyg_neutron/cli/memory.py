"""What `train` and `predict` need of a memory budget, so that they can refuse one at once."""

from __future__ import annotations

import argparse
from bisect import bisect_left
from typing import Any

from ..data.attributes import ranks_of
from ..data.budgeting import budget_of, with_budget
from ..engine.attention import HUB_BYTES, INPUT_COPIES
from ..engine.attention_rounds import TILES
from ..engine.streamed_attention import NODE_COPIES
from ..storage.budget import MIB, RUNTIME, OverBudget, format_bytes, smallest_budget
from .problem import MAX_CLASSES

UNLIMITED = 1 << 61
WRITER = 48 * MIB  # The code and the buffers of Arrow.
# A smaller graph takes less than the code does, so its budget counts only tensors.
TOY_NODES = 10_000
LOOP_BYTES, LABEL_COPIES = 48, 6  # For each node: masks, the loss's rows and the predictions.


def within_budget(data: Any, args: argparse.Namespace, outputs: int | None = None) -> Any:
    """`data`, which was opened with an `UNLIMITED` budget, under what the run leaves it.

    By default, the labels tell the number of the model's `outputs`.
    """
    given, unlimited = args.memory_budget, budget_of(data)
    if unlimited is None:
        return data
    code = RUNTIME + WRITER * bool(args.predictions or args.embeddings)

    def with_code(budget: int) -> int:
        return budget if data.num_nodes < TOY_NODES else budget - min(RUNTIME, budget // 4) + code

    least = with_code(smallest_budget(unlimited.fixed + _beside_data(data, args, outputs)))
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


def _beside_data(data: Any, args: argparse.Namespace, outputs: int | None) -> int:
    count, y = data.num_nodes, data.y
    needed = LOOP_BYTES * count + LABEL_COPIES * 8 * (y.numel() if outputs is None else count)
    if outputs is None:
        outputs = y.size(1) if y.dim() > 1 and y.size(1) > 1 else int(y.nan_to_num(0).max()) + 1
    if args.probabilities:
        needed += 4 * count * min(outputs, MAX_CLASSES)
    if args.model.startswith("gat"):
        hub = data.edge_index._topology.largest_degree
        needed += 4 * TILES * count + HUB_BYTES * args.heads * hub
    if _holds_nodes(args):
        copies = NODE_COPIES + 2 * INPUT_COPIES + args.layers
        needed += 4 * copies * count * -(-max(1, outputs) // ranks_of(data).size)
    return 2 * needed  # Results that are small enough stay in memory, in up to half of the room.
