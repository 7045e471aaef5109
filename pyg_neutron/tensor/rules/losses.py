"""Rules for losses: sum over the stored rows, then over the ranks."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...distributed import collectives
from ...distributed.agreement import Agreement
from ...kernels.matrix import sum_dtype
from ..node_tensor import NodeTensor
from .call import RULES, Call
from .local import localize, stored_rows
from .rowwise import spanning_rows
from .streaming import by_blocks, must_stream

MANY_ROWS = 1 << 16
_OVER_CLASSES = (F.cross_entropy, F.nll_loss)
ELEMENTWISE = (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.kl_div,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
)


def _loss(call: Call) -> Any:
    (x, target), options = call.args, call.kwargs
    over_classes, reduction = call.func in _OVER_CLASSES, options["reduction"]
    if options.get("size_average") is not None or options.get("reduce") is not None:
        return NotImplemented
    if reduction not in ("none", "sum", "mean", "batchmean" if call.func is F.kl_div else "sum"):
        return NotImplemented
    if over_classes:
        fits, by_rows = x.dim() > 1 and x.shape[:1] == target.shape[:1], [x, target]
    else:
        # The weights of `mse_loss` and its kin also change the divisor.
        weighted = options.get("weight") is not None and "binary" not in call.name
        fits, by_rows = x.shape == target.shape and not weighted, spanning_rows(call.tensors())
    if not fits or (found := localize(call, by_rows)) is None:
        return NotImplemented

    local, rows = found
    x, target = local.args
    # A bad label stops every rank. On a CPU, the sum of the losses is the handshake that tells.
    with Agreement(rows.group, call.name, defer=x.is_cpu and reduction != "none") as agreement:
        for at, operand in enumerate(call.args):
            if isinstance(operand, NodeTensor):
                agreement.require(operand._facts(("the input", "the target")[at]))
        agreement.require({"the options": f"fingerprint {call.history():x}"})
        on_rows = stored_rows(call, local, by_rows) if rows.budget is not None else []
        each = None
        if must_stream(on_rows, rows):
            each = by_blocks(partial(_of_each_row, reduction != "none"), local, on_rows, rows)
        if reduction == "none":
            return NodeTensor(local.run() if each is None else each, rows, call.history())
        # On a GPU, torch's own sum over classes runs in a single block of threads.
        is_slow = over_classes and not x.is_cpu and rows.count >= MANY_ROWS
        if rows.group.size == 1 and not is_slow and each is None:
            return local.run()
        given = torch.promote_types(x.dtype, target.dtype)
        wide = sum_dtype(given)
        if each is not None:
            total, dtype = each.sum(), wide if torch.is_autocast_enabled(x.device.type) else given
        elif wide == given and not is_slow:
            total = call.func(*local.args, **{**local.kwargs, "reduction": "sum"})
            dtype = total.dtype
        else:  # The sum of many losses would also overflow float16.
            each = call.func(*local.args, **{**local.kwargs, "reduction": "none"})
            total, dtype = each.sum(dtype=wide), each.dtype
        count = _divisor(local, over_classes, reduction)
        count = count.to(total) if isinstance(count, Tensor) else total.new_full((), count)
    if rows.group.size > 1:
        total, count = collectives.sum_ranks(torch.stack([total, count]), rows.group)
    return (total.clone() if reduction == "sum" else total / count).to(dtype)


def _of_each_row(sums: bool, call: Call, count: int) -> Tensor:
    each = call.func(*call.args, **{**call.kwargs, "reduction": "none"})
    if not sums:
        return each
    return each.reshape(count, each.shape[1:].numel()).sum(1, dtype=sum_dtype(each.dtype))


def _divisor(local: Call, over_classes: bool, reduction: str) -> Tensor | int:
    """This rank's share of what a mean divides by."""
    x, target = local.args
    if reduction == "batchmean":
        return len(x)
    if not over_classes:
        return x.numel()
    if target.is_floating_point():
        return x.numel() // max(1, x.size(1))
    counted, weight = target != local.kwargs["ignore_index"], local.kwargs["weight"]
    if weight is None:
        return counted.sum()
    return weight.detach()[target.long() * counted].where(counted, 0).sum()


RULES.update(dict.fromkeys(_OVER_CLASSES + ELEMENTWISE, _loss))
