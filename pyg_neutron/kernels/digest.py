"""Fingerprints of tensors. They catch accidents, not adversaries."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from .counter import scramble
from .cuda.compiler import prefers_triton

BLOCK = 1 << 22
COPIED = 1 << 18  # Up to this many bytes, one copy to the host stands for the kernels of `fold`.


def digest(*tensors: Tensor | None, portable: bool = False) -> str:
    """A fingerprint of the types, shapes and values of dense or sparse tensors.

    That of a large tensor changes when it moves to a GPU. A `portable` one does not, but passes
    through the host.
    """
    state = xxhash.xxh3_64()
    for x in tensors:
        state.update(_header(x))
        if (raw := _content(x, portable)) is not None:
            state.update(raw.cpu().numpy().data)
    return state.hexdigest()


def digests(tensors: Sequence[Tensor | None]) -> list[str]:
    """The `digest` of each tensor, with one wait for each device."""
    contents = [_content(x, portable=False) for x in tensors]
    remote: dict[torch.device, dict[int, Tensor]] = {}
    for at, raw in enumerate(contents):
        if raw is not None and not raw.is_cpu:
            remote.setdefault(raw.device, {})[at] = raw
    for parts in remote.values():
        joined = torch.cat(list(parts.values())) if len(parts) > 1 else next(iter(parts.values()))
        copies = joined.cpu().split([raw.numel() for raw in parts.values()])
        for at, copy in zip(parts, copies, strict=True):
            contents[at] = copy
    states = [xxhash.xxh3_64(_header(x)) for x in tensors]
    for state, raw in zip(states, contents, strict=True):
        if raw is not None:
            state.update(raw.numpy().data)
    return [state.hexdigest() for state in states]


def _header(x: Tensor | None) -> bytes:
    return b"none" if x is None else f"{x.dtype}{tuple(x.shape)}".encode()


def _content(x: Tensor | None, portable: bool) -> Tensor | None:
    """The bytes that stand for the values of `x`, on its device or on the host."""
    if x is None:
        return None
    x = x.detach()
    if hasattr(x, "fingerprint"):  # It is in a file, and knows its own.
        return _text(x.fingerprint())
    if x.layout != torch.strided:
        x = x.to_sparse_coo().coalesce()
        return _text(digest(x.indices(), x.values(), portable=portable))
    if x.numel() == 0:
        return None
    if 0 in x.stride():  # Undoes `expand`.
        x = x[tuple(slice(None if step else 1) for step in x.stride())]
    if type(x) is not Tensor:
        x = x.as_subclass(Tensor)
    flat = x.resolve_conj().resolve_neg().contiguous()
    raw = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
    if raw.is_cpu or portable or raw.numel() <= COPIED:
        return raw
    if raw.numel() % 4 == 0:
        raw = (raw.clone() if raw.storage_offset() % 4 else raw).view(torch.int32)
    return fold(raw, BLOCK).view(torch.uint8)


def _text(text: str) -> Tensor:
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


@prefers_triton("triton_digest")
def fold(words: Tensor, block: int) -> Tensor:
    """Reduces integers on their device, to a sum with random odd weights for each block."""
    weights = scramble(torch.arange(min(block, words.numel()), device=words.device), 1, 2) | 1
    return torch.stack([(part * weights[: part.numel()]).sum() for part in words.split(block)])


def imbalance(source: Tensor, target: Tensor) -> Tensor:
    """The sum of a hash of each edge, less that of its reverse, in the 64 bits of an int64.

    Over a symmetric graph it is 0, and over another one with a chance of about 2**-64.
    """
    ends = torch.stack([source, target]).long()
    keys = (ends << 32).bitwise_or_(ends.flip(0))
    for factor in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        keys *= factor - (1 << 64)
        keys ^= (keys >> 31).bitwise_and_((1 << 33) - 1)
    return keys.sum(1).diff()[0]
