"""Checkpoints that are atomic, and the same for any number of ranks.

Only rank 0 touches the file, so the ranks need no shared folder. `docs/formats.md` has the format.
"""

from __future__ import annotations

import os
import warnings
from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ...distributed import Group, Layout, collectives
from ...distributed.agreement import Agreement, hash_of
from ...tensor import NodeTensor, facts_of, layout_of, local_of
from ...tensor.parameters import _replicas_of
from . import file, generators

Keys = tuple[Any, ...]
_OUTSIDE = "(outside the model)"


def save_checkpoint(
    path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None, **extra: Any
) -> None:
    """Saves the model, the optimiser, `extra` and the random state in one file.

    Every rank must call this. A kill or a full disk leaves the earlier file whole.

    Args:
        path: The file, on rank 0's host. Missing folders are made.
        model: Any module. Pass several as a `torch.nn.ModuleList`.
        optimizer: Its optimiser, if training is to resume.
        **extra: Tensors, numbers, text, `None`, and lists, tuples and dicts of those, such as
            `step=10` or `scheduler=scheduler.state_dict()`. Rank 0's are saved.
    """
    group, divided = _group_of(model), {}

    def plain(x: Any, keys: Keys) -> Any:
        if isinstance(x, NodeTensor):
            divided[keys] = x
        elif isinstance(x, Tensor):
            return None if is_lazy(x) else x.detach()
        return x.item() if isinstance(x, np.generic) else x

    with Agreement(group, "save_checkpoint") as agreement:
        weights = model.state_dict()
        state = {
            "model": dict(weights),
            "metadata": dict(getattr(weights, "_metadata", {})),
            "optimizer": None if optimizer is None else optimizer.state_dict(),
            "optimized": None if optimizer is None else _outline(optimizer, model),
            "extra": extra,
        }
        state = _mapped(state, plain)
        for keys, x in divided.items():
            agreement.require(facts_of(x, ".".join(map(str, keys))))
        bare = _mapped(state, lambda x, _: None if type(x) in (Tensor, NodeTensor) else x)
        for name, value in [*bare.pop("extra").items(), *bare.items()]:
            file.check_storable(name, value)
    if optimizer and any(_OUTSIDE in names for names in state["optimized"]["parameters"]):
        warnings.warn(
            "The optimizer has parameters outside the model, whose values are not saved. Pass "
            "every module, in a torch.nn.ModuleList",
            stacklevel=2,
        )
    whole = {keys: _collected(x) for keys, x in divided.items()}
    state = _mapped(state, lambda x, keys: whole.get(keys, x))
    state["random"] = generators.states(group)
    with Agreement(group, "save_checkpoint"):
        if group.rank == 0:
            file.write(Path(path), state)


def load_checkpoint(
    path: str | os.PathLike[str], model: Module, optimizer: Optimizer | None = None
) -> dict[str, Any]:
    """Restores the model, the optimiser and the random state, and returns the saved `extra`.

    Every rank must call this, on any number of ranks. Tensors in `extra` come back whole, on the
    CPU. Without `optimizer`, the saved one is ignored.

    Raises:
        FileNotFoundError: Rank 0 has no such file.
        ValueError: The file is damaged, has a newer format, or is of another model or optimiser.
            Nothing has been changed.
    """
    group, state = _group_of(model), {}
    with Agreement(group, "load_checkpoint") as agreement:
        layouts = _layouts(model, optimizer)
        agreement.require({"what is divided": {k: rows.counts for k, (rows, _) in layouts.items()}})
        agreement.require({"whether there is an optimizer": optimizer is not None})
        if group.rank == 0:
            state = file.read(Path(path))
            state["optimizer"] = None if optimizer is None else state["optimizer"]
    outline = group.share_object(_mapped(state, _announced))[0]
    with Agreement(group, "load_checkpoint"):
        _check_fit(path, outline, model, optimizer)

    def receive(x: Any, keys: Keys) -> Any:
        if not isinstance(x, _StoredRows):
            return x
        held = _at(state, keys) if group.rank == 0 else None
        rows, shape = layouts.get(keys[:3], (None, None))
        if rows is not None and x.shape == shape:
            held = torch.empty((0, *x.shape[1:]), dtype=x.dtype) if held is None else held
            own = _moved(held, _all_on_first(rows), rows)
            return NodeTensor(own, rows, hash_of(keys))
        if held is None:
            return group.broadcast(torch.empty(x.shape, dtype=x.dtype), 0)
        return group.broadcast(held.clone(memory_format=torch.contiguous_format), 0)

    loaded = _mapped(outline, receive)
    with Agreement(group, "load_checkpoint"):
        weights: Any = OrderedDict((k, x) for k, x in loaded["model"].items() if x is not None)
        weights._metadata = loaded["metadata"]
        model.load_state_dict(weights, strict=False)  # Only unused lazy layers are missing.
        if optimizer is not None:
            optimizer.load_state_dict(loaded["optimizer"])
        generators.restore(loaded["random"], group.rank)
    return loaded["extra"]


class _StoredRows(NamedTuple):
    """A tensor that follows in a collective of its own."""

    shape: torch.Size
    dtype: torch.dtype


def _announced(x: Any, keys: Keys) -> Any:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and not x.is_quantized
    return _StoredRows(x.shape, x.dtype) if is_dense else x


def _mapped(value: Any, change: Callable[[Any, Keys], Any], keys: Keys = ()) -> Any:
    """A copy of nested containers, with `change` applied to what they hold."""
    if isinstance(value, dict):
        out = copy(value)
        for key, item in value.items():
            out[key] = _mapped(item, change, (*keys, key))
        return out
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change, (*keys, at)) for at, item in enumerate(value))
    return change(value, keys)


def _at(value: Any, keys: Keys) -> Any:
    return _at(value[keys[0]], keys[1:]) if keys else value


def _group_of(model: Module) -> Group:
    if not isinstance(model, Module):
        raise TypeError(f"A checkpoint takes the model itself, not a {type(model).__name__}")
    groups = [replicas.group for replicas in map(_replicas_of, model.modules()) if replicas]
    groups += [layout_of(x).group for x in model.parameters() if isinstance(x, NodeTensor)]
    return groups[0] if groups else Group.join()


def _parameters(optimizer: Optimizer | None) -> list[Tensor]:
    return [x for part in optimizer.param_groups for x in part["params"]] if optimizer else []


def _layouts(model: Module, optimizer: Optimizer | None) -> dict[Keys, tuple[Layout, torch.Size]]:
    """The divided tensors of the model, and the divided parameters that have optimiser state."""
    found: dict[Keys, Any] = {("model", key): x for key, x in model.state_dict().items()}
    found.update({("optimizer", "state", at): x for at, x in enumerate(_parameters(optimizer))})
    return {keys: (layout_of(x), x.shape) for keys, x in found.items() if isinstance(x, NodeTensor)}


def _all_on_first(rows: Layout) -> Layout:
    return Layout(rows.group, (rows.total, *[0] * (rows.group.size - 1)))


def _moved(x: Tensor, old: Layout, new: Layout) -> Tensor:
    """A copy on the CPU, so that no GPU has to hold a whole table."""
    if old.group.size == 1:
        return x.to("cpu", copy=True)
    return collectives.move_rows(x.to(old.group.message_device), old, new).cpu()


def _collected(x: NodeTensor) -> Tensor:
    own = local_of(x).detach()
    return (
        own
        if layout_of(x).group.size == 1
        else _moved(own, layout_of(x), _all_on_first(layout_of(x)))
    )


def _outline(optimizer: Optimizer, model: Module) -> dict[str, Any]:
    """An optimiser's own `state_dict` knows its parameters only by position."""
    names = {id(x): name for name, x in model.named_parameters()}
    groups = [
        [names.get(id(x), _OUTSIDE) for x in part["params"]] for part in optimizer.param_groups
    ]
    return {"class": type(optimizer).__name__, "parameters": groups}


def _check_fit(path: Any, saved: Any, model: Module, optimizer: Optimizer | None) -> None:
    ours, theirs = model.state_dict(), saved["model"]
    for key in {**ours, **theirs}:
        if key not in ours or key not in theirs:
            owner = "the model" if key in ours else "the file"
            raise ValueError(f"{path} is of another model: only {owner} has '{key}'")
        x, shape = ours[key], getattr(theirs[key], "shape", None)
        if isinstance(x, Tensor) and not is_lazy(x) and shape not in (None, x.shape):
            raise ValueError(
                f"{path} is of another model: '{key}' has the shape {list(shape or ())} in the "
                f"file, and {list(x.shape)} in the model"
            )
    if optimizer is None:
        return
    if saved["optimized"] is None:
        raise ValueError(f"{path} was saved without an optimizer. Load it without one")
    for subject, value in _outline(optimizer, model).items():
        if saved["optimized"][subject] != value:
            raise ValueError(
                f"{path} is of another optimizer: it has the {subject} "
                f"{saved['optimized'][subject]}, not {value}. Leave it out to load only the model"
            )
