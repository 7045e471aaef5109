"""Finds features that would make a run's metrics worthless."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..storage import blocks_of
from ..tensor import NodeTensor, layout_of, local_of

LARGE = 100  # A root mean square. Weights start, and Adam steps, as if it were about 1.
BLOCK_CELLS = 1 << 18


def feature_warnings(x: NodeTensor, y: NodeTensor, encoding: dict[str, Any] | None) -> list[str]:
    """Reads the features once. Every rank must call it."""
    labels = local_of(y).flatten() if y.shape[1:].numel() == 1 else None
    squares = torch.zeros(x.size(1), dtype=torch.float64)
    differs = torch.full((x.size(1),), labels is None)
    start = 0
    for _, block in blocks_of(local_of(x), max(1, BLOCK_CELLS // max(1, x.size(1)))):
        squares += block.square().sum(0).cpu()
        if labels is not None and not differs.all():
            own = labels[start : start + len(block)]
            differs |= (block != own[:, None])[own >= 0].any(0).cpu()
        start += len(block)
    parts = layout_of(x).group.share_object((squares.tolist(), differs.tolist()))
    sizes = (torch.tensor([part[0] for part in parts]).sum(0) / len(x)).sqrt()
    copies = ~torch.tensor([part[1] for part in parts]).any(0) & (sizes > 0)

    found = []
    if (large := sizes >= LARGE).any():
        found.append(
            f"Warning: {_names(large, encoding)} has values of about {sizes[large].max():.3g}, "
            "which drown the rest and can leave the model with one answer for all nodes. Convert "
            "with --scale, or leave it out with --drop"
        )
    if copies.any():
        found.append(
            f"Warning: {_names(copies, encoding)} equals the label, so the metrics mean nothing. "
            "Convert with --drop"
        )
    return found


def _names(marked: Tensor, encoding: dict[str, Any] | None) -> str:
    at, *others = marked.nonzero()[:, 0].tolist()
    record = (encoding or {}).get("nodes", {}).get("", {}).get("x") or {}
    names = record.get("numbers") or []
    is_named = at < len(names) == len(record.get("mean", ())) and isinstance(names[at], str)
    first = f"the feature {names[at]!r}" if is_named else f"feature {at}"
    return f"{first} (like {len(others)} more)" if others else first
