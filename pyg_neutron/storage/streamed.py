"""`Streamed`: a tensor that stays in a file, or is computed from such whenever it is read.

A matrix product, a conversion or a choice of rows passes it through memory in blocks. Any other
operation reads all of it, if the budget has room. After an edit or a view it stays in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import Tensor

from .. import _compat
from ..kernels import memory
from ..kernels.digest import digest
from .arrays import FileArray, Tiled, ranges, raw, scratch, stream
from .budget import ADVICE, Budget

aten = torch.ops.aten
# Filled by `operations`. A result of `None` leaves the operation to the whole tensor.
BY_BLOCKS: dict[Any, Callable[..., Tensor | None]] = {}
BlockMap = Callable[[Tensor, int], Tensor]  # Takes a block and its first row.


class Reader:
    """Gives the rows of some blocks, of which there is at least one, in other portions."""

    def __init__(self, blocks: Iterator[Tensor]) -> None:
        self._blocks, self._rest = blocks, next(blocks)

    def take(self, count: int) -> Tensor:
        """Use them before the next."""
        while count and not len(self._rest):
            self._rest = next(self._blocks)
        if count <= len(self._rest):
            out, self._rest = self._rest[:count], self._rest[count:]
            return out
        out, at = self._rest.new_empty(count, *self._rest.shape[1:]), 0
        while at < count:
            part = self.take(min(count - at, len(self._rest) or 1))
            out[at : (at := at + len(part))] = part
        return out


@dataclass(eq=False)
class Computed:
    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Callable[[int], Iterator[Tensor]]  # At least one, each of at most so many rows.
    depth: int


@dataclass(eq=False)
class Source:
    """What a `Streamed` shares with its aliases."""

    array: FileArray | Tiled | Computed
    budget: Budget
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    maps: tuple[BlockMap, ...] = ()
    resident: Tensor | None = None

    def blocks(self, step: int | None = None) -> Iterator[tuple[int, Tensor]]:
        itemsize = max(self.dtype.itemsize, self.array.dtype.itemsize)
        usual = self.budget.rows(math.prod(self.shape[1:]) * itemsize, 5, self.device)
        step, count = step or usual, self.shape[0]
        parts = ranges(count, step)
        if isinstance(self.array, Computed):
            reader = Reader(self.array.blocks(step))
            found = (reader.take(stop - start).to(self.device) for start, stop in parts)
        else:  # Small reads would cost more in Python than in the file.
            reads = stream(
                [self.array], ranges(count, max(1, usual // 2 // step) * step), self.device
            )
            found = (block for (read,) in reads for block in read.split(step))
        for (start, _), block in zip(parts, found, strict=True):
            for convert in self.maps:
                block = convert(block, start)
            yield start, block

    def allocate(self, shape: Sequence[int], what: str) -> Tensor:
        self.budget.require(math.prod(shape) * self.dtype.itemsize, what, ADVICE)
        return memory.empty(shape, torch.empty(0, dtype=self.dtype, device=self.device))

    def whole(self, name: str, keep: bool) -> Tensor:
        if self.resident is not None:
            return self.resident
        with torch.inference_mode(False), torch.no_grad():
            out = self.allocate(self.shape, f"'{name}' on a whole {list(self.shape)} tensor")
            for start, block in self.blocks():
                put(out, start, block)
        if keep:
            self.budget.hold(out)
            self.resident = out
        return out

    @cached_property
    def fingerprint(self) -> str:
        state = xxhash.xxh3_64()
        for _, block in self.blocks():
            state.update(raw(block.cpu().contiguous()))
        return state.hexdigest()


class Streamed(Tensor):
    source: Source
    flipped: bool

    __torch_function__ = _compat.no_torch_function

    def __new__(cls, source: Source, flipped: bool = False) -> Streamed:
        like = torch.empty(source.shape, dtype=source.dtype, device="meta")
        like = like.t() if flipped else like
        self = _compat.make_wrapper(
            cls, like.shape, like.stride(), dtype=source.dtype, device=source.device
        )
        self.source, self.flipped = source, flipped
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def of(
        cls, array: FileArray | Tiled | Computed, budget: Budget, device: torch.device
    ) -> Streamed:
        return cls(Source(array, budget, array.shape, array.dtype, device))

    def mapped(self, convert: BlockMap, **changes: Any) -> Streamed:
        """Applies `convert` to each block whenever it is read."""
        return Streamed(replace(self.source, maps=(*self.source.maps, convert), **changes))

    def whole(self, name: str, keep: bool = False) -> Tensor:
        out = self.source.whole(name, keep)
        return out.t() if self.flipped else out

    def fingerprint(self) -> str:
        return self.source.fingerprint if streams(self) else digest(self.whole("fingerprint"))

    # These bypass the dispatcher.
    def data_ptr(self) -> int:
        return self.whole("data_ptr", keep=True).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.whole("numpy", keep=True).numpy(force=force)

    def tolist(self) -> Any:
        return self.whole("tolist").tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.whole("pickle").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"streamed(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.detach.default, aten.alias.default, aten.t.default):
            flips = func is aten.t.default and args[0].dim() == 2
            with torch.inference_mode(args[0].is_inference()):
                return Streamed(args[0].source, args[0].flipped != flips)
        if func in BY_BLOCKS and (result := BY_BLOCKS[func](*args, **kwargs)) is not None:
            return result
        # Under inference mode, operations such as `linear` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        name, formals = func.overloadpacket.__name__, _compat.schema_of(func).arguments
        given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
        for formal in formals:  # What is viewed or written to stays in memory.
            if formal.alias_info is not None:
                _compat.tree_map_only(
                    cls, lambda x: x.whole(name, keep=True), given.get(formal.name)
                )
        plain, options = _compat.tree_map_only(cls, lambda x: x.whole(name), (args, kwargs))
        result = func(*plain, **options)
        return args[0] if _compat.schema_of(func).is_mutable and result is plain[0] else result


def streams(x: Any) -> bool:
    """Whether `x` is in a file, row after row."""
    return isinstance(x, Streamed) and x.source.resident is None and not x.flipped


def in_memory(x: Tensor, name: str) -> Tensor:
    """Differentiable. `name` is the operation that a refusal names."""
    if not isinstance(x, Streamed):
        return x
    return torch.cat([x]) if x.requires_grad else x.whole(name)


def snapshot(x: Tensor) -> Tensor:
    """A copy for what is computed later, which no edit reaches. Axes that merely repeat stay so."""
    x = x.detach()
    if 0 not in x.stride() or isinstance(x, Streamed):
        return x.clone()
    return x[tuple(slice(None if step else 1) for step in x.stride())].clone().expand(x.shape)


def depth_of(*tensors: Any) -> int:
    """How many computations, one inside another, it takes to read them."""
    arrays = [x.source.array for x in tensors if streams(x)]
    return max((array.depth for array in arrays if isinstance(array, Computed)), default=0)


def blocks_of(x: Any, step: int) -> Iterator[tuple[int, Tensor]]:
    """Blocks of `step` rows of any tensor, each with its first row. Use each before the next."""
    if streams(x):
        return x.source.blocks(step)
    x = x.whole("split") if isinstance(x, Streamed) else x.detach()
    return ((start, x[start:stop]) for start, stop in ranges(len(x), step))


def put(out: Any, start: int, block: Tensor, first: int = 0) -> None:
    """Writes a block, from column `first` on, to a tensor in memory or to a `spill`."""
    if isinstance(out, Streamed):
        out.source.array.write(start, block, first)  # type: ignore[call-arg, union-attr]
    else:
        place = out[start : start + len(block)]
        (place if out.dim() == 1 else place[:, first : first + block.size(1)]).copy_(block)


def _is_tiled(x: Any) -> bool:
    return streams(x) and isinstance(x.source.array, Tiled) and not x.source.maps


def column_blocks(x: Any, span: slice, step: int) -> Iterator[Tensor]:
    """As `blocks_of`, for some columns."""
    if not _is_tiled(x):
        whole_rows = x.source.blocks() if streams(x) else blocks_of(x, step)
        reader = Reader(block[:, span] for _, block in whole_rows)
        return (reader.take(stop - start) for start, stop in ranges(len(x), step))
    found = stream([x.source.array.columns(span)], ranges(len(x), step), x.device)
    return (block for (block,) in found)


def by_columns(x: Any) -> Tensor:
    """`x` in a form whose columns can be read without the others."""
    if not streams(x) or _is_tiled(x):
        return x
    out = spill(x.shape, x.dtype, x.device, x.source.budget)
    for start, block in x.source.blocks():
        put(out, start, block)
    return out


def spill(shape: Sequence[int], dtype: torch.dtype, device: torch.device, budget: Budget) -> Tensor:
    """A scratch matrix, for `put` to fill."""
    return Streamed.of(Tiled(shape, dtype, device), budget, device)


def stowed(x: Tensor, budget: Budget) -> Streamed:
    """The values of `x`, in a file of rows."""
    if isinstance(x, Streamed) and streams(x) and isinstance(x.source.array, FileArray):
        return Streamed(replace(x.source, budget=budget))
    array = scratch(x.shape, x.dtype)
    for start, block in blocks_of(x, budget.rows(array.row_bytes, 2, x.device)):
        array.write(start, block)
    return Streamed.of(array, budget, x.device)
