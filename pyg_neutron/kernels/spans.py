"""Names the parts of a step for `torch.profiler`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch

from .. import _compat

PREFIX = "pyg_neutron::"


def span(kind: Literal["T", "P", "exchange"]) -> AbstractContextManager[Any]:
    if not _compat.is_profiling():
        return nullcontext()
    return torch.profiler.record_function(PREFIX + kind)
