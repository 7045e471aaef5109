"""Rules for the elementwise operations on lists of tensors that optimisers use."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..node_tensor import NodeTensor
from .call import Call, rule
from .local import wrap

_FOREACH = """
    add sub mul div pow neg abs sign sqrt rsqrt reciprocal lerp addcmul addcdiv maximum minimum
    clamp_min clamp_max copy zero
"""


@rule(" ".join(f"_foreach_{name}" for name in _FOREACH.split()))
@rule("_fused_adam_ _fused_adamw_ _fused_adagrad_ _fused_sgd_")
def _on_lists(call: Call) -> Any:
    """Runs on the stored rows, if each parameter's gradient and state are divided as it is."""
    lists = [x for x in call.args if isinstance(x, list | tuple) and x and isinstance(x[0], Tensor)]
    for operands in zip(*lists, strict=True):
        kinds = {
            (x._rows, x.dim()) if isinstance(x, NodeTensor) else None for x in operands if x.dim()
        }
        if len(kinds) > 1 or (
            None not in kinds and kinds and not isinstance(operands[0], NodeTensor)
        ):
            return NotImplemented
    results = call.mapped(lambda x: x._local if isinstance(x, NodeTensor) else x).run()
    if not call.in_place:
        pairs = zip(lists[0], results, strict=True)
        return [
            wrap(y, x, x._rows, x._history) if isinstance(x, NodeTensor) else y for x, y in pairs
        ]
    for x in lists[0]:
        if isinstance(x, NodeTensor):
            x._written(x._history)
    return call.input
