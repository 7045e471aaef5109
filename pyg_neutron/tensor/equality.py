"""Whether plain tensors, such as parameters, are equal on all ranks.

A *pass* begins when a parameter is used again. One handshake then compares all tensors that the
last two passes used. For the rest of the pass, those that are unchanged need no further one.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from ..distributed.agreement import Agreement, hash_of
from ..distributed.group import Group
from ..distributed.ledger import OPERATION, Changing
from ..kernels import readings
from .parameters import reconcile

PASSES = 2  # So that training and evaluation may take turns.


@dataclass
class _Seen:
    tensor: weakref.ref[Tensor]
    fingerprint: str | None = None  # At the beginning of this pass, if it was equal then.
    idle: int = 0  # How many passes have begun since it was last looked at.
    is_used: bool = False  # In this pass.


class _Known:
    """The tensors that were equal on all ranks when they were last looked at."""

    def __init__(self, errors: int) -> None:
        self.errors = errors
        self.seen: dict[int, _Seen] = {}
        self.last_mask: tuple[str, int] | None = None  # With the handshake that compared it.

    def __contains__(self, x: Tensor) -> bool:
        return id(x) in self.seen and self.seen[id(x)].tensor() is x

    def of(self, x: Tensor) -> _Seen:
        return self.seen[id(x)] if x in self else _Seen(weakref.ref(x))

    def recent(self) -> list[Tensor]:
        found = (seen.tensor() for seen in self.seen.values() if seen.idle < PASSES)
        return [x for x in found if x is not None]

    def begin_pass(self, tensors: Sequence[Tensor], fingerprints: Sequence[str]) -> None:
        self.seen = {
            id(x): _Seen(weakref.ref(x), fingerprint, self.of(x).idle + 1)
            for x, fingerprint in zip(tensors, fingerprints, strict=True)
        }

    def add(self, tensors: Sequence[Tensor], uses: bool) -> None:
        for x in tensors:
            seen = self.of(x)
            self.seen.pop(id(x), None)  # The order must be that of use, which all ranks share.
            seen.idle, seen.is_used = 0, seen.is_used or uses
            self.seen[id(x)] = seen


_known: weakref.WeakKeyDictionary[Group, _Known] = weakref.WeakKeyDictionary()


def _known_in(group: Group) -> _Known:
    known = _known.get(group)
    if known is None or known.errors != group.ledger.errors:  # The ranks have been out of step.
        known = _known[group] = _Known(group.ledger.errors)
    return known


def equal_on_all_ranks(
    name: str, tensors: Sequence[Tensor], group: Group, uses: bool = True
) -> bool:
    """Whether plain tensors are equal on all ranks, as they must be to meet divided rows.

    Pass `uses=False` to check parameters ahead of their use, so that the use begins no new pass.
    """
    if group.size == 1 or not tensors:
        return True
    known = _known_in(group)
    begins = any(isinstance(x, Parameter) and known.of(x).is_used for x in tensors)
    with Agreement(group, name, defer=True) as agreement:
        learns = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
        agreement.require({"which operands need a gradient": learns})
        recent = known.recent() if begins else []
        found = readings.fingerprints([*tensors, *recent], afresh=begins)
        own, others = found[: len(tensors)], found[len(tensors) :]
        unchanged = not begins and own == [known.of(x).fingerprint for x in tensors]
        if unchanged:
            agreement.require({_OPERANDS: Changing(f"fingerprint {hash_of(own):x}")})
    if not unchanged:
        is_new = any(isinstance(x, Parameter) and x not in known for x in tensors)
        model = hash_of([x.shape for x in recent if isinstance(x, Parameter)])
        reports = group.share(hash_of(own), hash_of((others, is_new, model)))
        if any(report != reports[0] for report in reports):
            known.seen.clear()
            group.ledger.set_model(None)
        elif begins:
            known.begin_pass([*recent, *tensors], [*others, *own])
            group.ledger.set_model(model)
        elif is_new:
            group.ledger.set_model(None)
        if len({own_digest for own_digest, _ in reports}) > 1 and not reconcile(
            name, tensors, group
        ):
            return False
    known.add(tensors, uses)
    return True


def same_mask(mask: Tensor, group: Group) -> bool:
    """Whether a mask is equal on all ranks. One that is used twice in a row is compared once."""
    if group.size == 1:
        return True
    known, (fingerprint,) = _known_in(group), readings.fingerprints([mask])
    if known.last_mask == (fingerprint, group.ledger.handshakes):
        group.ledger.note({OPERATION: "indexing", "the mask": Changing(fingerprint)})
        return True
    alike = len(set(map(tuple, group.share(hash_of(fingerprint))))) == 1
    known.last_mask = (fingerprint, group.ledger.handshakes) if alike else None
    return alike


_OPERANDS = (
    "a parameter or another tensor that was equal on all ranks when this step began (change it on "
    "all ranks, or between steps)"
)
