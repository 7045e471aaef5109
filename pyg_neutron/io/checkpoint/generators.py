"""The state of the global random number generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...distributed import Group


def states(group: Group) -> dict[str, list[Any]]:
    """For each generator, its state on each rank."""
    kind, words, *rest = np.random.get_state()
    mine = {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "python": random.getstate(),
        "numpy": (kind, np.asarray(words).tolist(), *rest),
    }
    ranks = group.share_object(mine)
    return {name: [found[name] for found in ranks] for name in mine}


def restore(saved: dict[str, list[Any]], rank: int) -> None:
    setters: dict[str, Any] = {
        "torch": torch.set_rng_state,
        "cuda": torch.cuda.set_rng_state if torch.cuda.is_available() else lambda state: None,
        "python": random.setstate,
        "numpy": np.random.set_state,
    }
    for name, ranks in saved.items():
        values = [x.tolist() if isinstance(x, Tensor) else x for x in ranks]
        # Where the ranks had streams of their own, a new rank keeps the one that it has.
        known = rank < len(ranks) or all(x == values[0] for x in values)
        if known and (state := ranks[rank % len(ranks)]) is not None:
            setters[name](state)
