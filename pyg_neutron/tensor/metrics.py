"""Keeps torchmetrics from counting each row once for every rank.

A metric takes it that each rank saw other rows, and adds up the ranks' states. But a `NodeTensor`
means all rows, so a metric that has read one holds the whole state already.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .access import gathered
from .node_view import divided_axis
from .rules.call import leaves

_READ_ALL = "_neutron_read_all"


def note_reader() -> None:
    """To be called when rows become a plain tensor, on several ranks."""
    if (metric_class := getattr(sys.modules.get("torchmetrics"), "Metric", None)) is not None:
        _watch(metric_class)
        for metric in _compat.updating_metrics():
            vars(metric)[_READ_ALL] = True


@cache
def _watch(metric_class: type) -> None:
    _compat.wrap_metric_sync(metric_class, _sync)


def _sync(metric: Any, gather: Callable[..., list[Tensor]], join: Callable[[Any], None]) -> None:
    """Replaces a metric's sync, and keeps one rank's state if all ranks have read all rows.

    `join` is torchmetrics' own sync. It takes the function that collects a state, such as `gather`.
    """
    own, alike = metric.metric_state, list[bool]()
    join(partial(_compared, gather, alike))
    is_repeated = bool(alike) and all(alike)
    is_whole = _READ_ALL in vars(metric) or any(divided_axis(x) is not None for x in leaves(own))
    if is_repeated and is_whole:
        vars(metric).update(own)
        join(lambda state, group: [gathered(state, "torchmetrics")])
    elif is_repeated or (is_whole and alike):
        warnings.warn(
            f"{type(metric).__name__} adds up the states of all ranks, but several seem to have "
            "seen the same rows, which then count more than once. If so, build it with "
            "sync_on_compute=False",
            stacklevel=2,
        )


def _compared(
    gather: Callable[..., list[Tensor]], alike: list[bool], state: Tensor, group: Any
) -> list[Tensor]:
    first, *others = states = gather(gathered(state, "torchmetrics"), group=group)
    alike += (x.shape == first.shape and torch.allclose(x, first, 0, 0, True) for x in others)
    return states
