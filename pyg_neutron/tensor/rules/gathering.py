"""Runs a call on whole tensors. A write to a gathered copy is carried back to the stored rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _compat
from ...distributed import collectives, notes
from ...distributed.agreement import Agreement, close_on_all_ranks
from ...kernels.digest import digest
from ...kernels.eager import eager
from ...kernels.memory import are_aliases
from ...storage.streamed import in_memory
from ..node_tensor import NodeTensor
from ..node_view import NodeView
from .call import Call, leaves, map_tensors


def note_gather(name: str, x: NodeTensor) -> None:
    if x._rows.group.size > 1:
        notes.note_gather(name, x.numel() * x.itemsize, is_vector=x.numel() == len(x))


def without_view(x: Any, name: str) -> Any:
    """For code that takes a `NodeTensor` or a plain tensor, and nothing else."""
    return whole_of(x, name) if isinstance(x, NodeView) else x


def whole_of(x: Any, name: str) -> Any:
    """A `NodeTensor` as a plain tensor, to be read only. Anything else as it is."""
    if isinstance(x, NodeView):
        return whole_of(x.rows, name).movedim(0, x.axis)
    if not isinstance(x, NodeTensor):
        return x
    note_gather(name, x)
    return x._gather(name)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


class _Copy:
    """A gathered copy that stays in step with its `NodeTensor`."""

    def __init__(
        self, source: NodeTensor, name: str, detach: bool, like: Tensor | None = None
    ) -> None:
        """With `like`, the copy takes that tensor's strides, so it is made even on one rank."""
        self.is_separate = source._rows.group.size > 1 or like is not None
        self.source, self.name, self.rows = source, name, source._rows
        self.tracked = torch.is_grad_enabled() and not detach
        # Inference tensors do not count their edits.
        with torch.inference_mode(False), torch.set_grad_enabled(self.tracked):
            self.whole = whole_of(source, name)
            if like is not None:
                self.whole = torch.empty_like(like, device=source.device).copy_(self.whole)
        if detach:
            self.whole = self.whole.detach()
        self.shape = self.whole.shape
        self._note_versions()

    def _note_versions(self) -> None:
        self.versions = (_version(self.whole), self._source_version())

    def _source_version(self) -> tuple[int, int]:
        return _version(self.source._stored), self.source._edits[0]

    def refresh(self) -> None:
        if self.is_separate and self._source_version() != self.versions[1]:
            with torch.set_grad_enabled(self.tracked):
                self.whole.copy_(self.source._gather(self.name))
            self._note_versions()

    def write_back(self, force: bool) -> None:
        counted = _version(self.whole) != self.versions[0]
        if not counted and not force:
            return
        if self.whole.shape != self.shape:
            raise RuntimeError(
                f"'{self.name}' cannot change the shape of a NodeTensor in place: use the form "
                "that returns a new tensor"
            )
        if self.is_separate:
            group = self.rows.group
            with Agreement(group, self.name) as agreement:
                agreement.compare(self.whole)
            if not agreement.alike and not close_on_all_ranks(self.whole, group):
                raise ValueError(
                    f"'{self.name}' would write different values to a NodeTensor on different "
                    "ranks. Seed the ranks alike, or work on a copy from .full()"
                )
            with torch.set_grad_enabled(counted and torch.is_grad_enabled()):
                self.source._local.copy_(collectives.shard(self.whole, self.rows))
        self.source._written(0)
        self._note_versions()


class GatheredView(Tensor):
    """A view, such as `x[3]`, that had to be taken of a gathered copy.

    It acts as a plain tensor, and keeps the promise of a view: each side sees the other's edits.
    """

    _copy: _Copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone().detach().requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_unwrapped(self))

    def __format__(self, spec: str) -> str:
        return format(_unwrapped(self), spec)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, NodeTensor | NodeView) for kind in types):
            return NotImplemented
        call = Call(func, args, kwargs or {})
        if func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            # These run other code, in which `__torch_function__` must stay on.
            outputs = map_tensors(_unwrapped, args[0])
            if not any(isinstance(x, GatheredView) for x in leaves((args[1:], kwargs))):
                return func(outputs, *args[1:], **call.kwargs)
        return gathered(call)


def gathered_view(x: NodeView, name: str) -> Tensor:
    """Gathers a `NodeView` with the whole tensor's strides, so that `view` acts as on that."""
    copy = _Copy(x.rows, name, detach=False, like=x.outline.movedim(x.axis, 0))
    view = copy.whole.movedim(0, x.axis).as_subclass(GatheredView)
    view._copy = copy
    return view


def _unwrapped(x: Tensor) -> Tensor:
    with _compat.DisableTorchFunctionSubclass():
        return x.as_subclass(Tensor) if isinstance(x, GatheredView) else x


@eager
def gathered(call: Call, below_autograd: bool = False) -> Any:
    """Runs `call` on whole tensors."""
    communicates = _compat.is_collective(call.func)
    if communicates and ("send" in call.name or "recv" in call.name):
        raise TypeError(
            f"'{call.name}' is between two ranks, but a NodeTensor has rows on all. Pass .local(), "
            "or call .full() on every rank first"
        )
    copies: dict[int, _Copy] = {}
    wholes: dict[int, Tensor] = {}
    originals: dict[int, Tensor] = {}
    for x in call.tensors():
        if isinstance(x, GatheredView):
            copy, originals[id(x)] = x._copy, x
            copy.refresh()
        elif isinstance(x, NodeTensor):
            copy = _Copy(x, call.name, detach=below_autograd)
            wholes[id(x)], originals[id(copy.whole)] = copy.whole, x
        else:
            continue
        copies[id(copy)] = copy
    if call.name in ("numpy", "tolist", "__array__"):  # These bypass the dispatcher.
        wholes = {at: in_memory(x, call.name) for at, x in wholes.items()}
    on_wholes = call.mapped(lambda x: wholes.get(id(x), x))
    result = _communicate(on_wholes, [*copies.values()]) if communicates else _run(on_wholes)
    # torch does not count the writes of these, nor those through `.data`.
    writes_all = call.name.startswith(("_fused", "_amp")) or call.name in (
        "batch_norm",
        "instance_norm",
    )
    written = (
        wholes.get(id(call.input), call.input)
        if call.in_place or call.name == "__setitem__"
        else None
    )
    for copy in copies.values():
        hidden = writes_all and (call.name[0] == "_" or copy.source is not call.input)
        copy.write_back(
            force=hidden or (isinstance(written, Tensor) and are_aliases(written, copy.whole))
        )

    def convert(x: Tensor) -> Tensor:
        if id(x) in originals:
            return originals[id(x)]
        if isinstance(x, GatheredView) or x.layout != torch.strided:
            return x
        copy = next((copy for copy in copies.values() if are_aliases(x, copy.whole)), None)
        if copy is None or below_autograd:
            return x
        view = x.as_subclass(GatheredView)
        view._copy = copy
        return view

    if isinstance(result, np.ndarray):
        # A write to an array could not be carried back, so it is a copy on any number of ranks.
        is_copy = isinstance(call.input, NodeTensor) and call.input._rows.group.size > 1
        return result if is_copy else result.copy()
    return map_tensors(convert, result)


def _run(call: Call) -> Any:
    with _compat.DisableTorchFunctionSubclass():
        return call.run()


def _communicate(call: Call, copies: list[_Copy]) -> Any:
    """Runs a collective to its end. torch does not count its writes, so they are looked for."""
    before = [digest(copy.whole) for copy in copies]
    result = _run(call)
    for work in leaves(result):
        if hasattr(work, "wait"):
            work.wait()
    for copy, earlier in zip(copies, before, strict=True):
        if any(changed for (changed,) in copy.rows.group.share(digest(copy.whole) != earlier)):
            copy.write_back(force=True)
    return result
