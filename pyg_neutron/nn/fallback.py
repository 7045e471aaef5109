"""PyG's own message passing on gathered tensors, for what cannot be divided among the ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from .. import _compat
from ..distributed import collectives
from ..distributed.agreement import Agreement, close_on_all_ranks
from ..engine.inputs import whole_parameters
from ..graph.forms import is_matrix
from ..kernels.digest import digest
from ..kernels.eager import eager
from ..tensor import NodeTensor, group_of, layout_like
from ..tensor.access import gathered
from ..tensor.equality import equal_on_all_ranks
from ..tensor.rules.call import leaves, map_tensors


def gather_for(layer: Module, reason: str, arguments: Any) -> Any:
    """The arguments made whole, once the ranks agree on the graph and the layer's parameters."""
    name, group = type(layer).__name__, group_of(*leaves(arguments))
    if group.size > 1:
        if not vars(layer).get("_warned"):
            vars(layer)["_warned"] = True
            warnings.warn(
                f"{name} cannot divide its work among the ranks because of {reason}. Every rank "
                "runs PyG's code on the whole graph",
                stacklevel=2,
            )
        with Agreement(group, name) as agreement:
            agreement.require(
                {"the graph": [_fingerprint(x) for x in leaves(arguments) if _is_graph(x)]}
            )
        equal_on_all_ranks(name, whole_parameters(layer), group)

    def convert(x: Tensor) -> Tensor:
        x = gathered(x, name)
        # With int32 ids, PyG's gradients are wrong on torch 2.13, whose `gather` misreads them.
        return x.long() if _is_graph(x) and x.dtype == torch.int32 and not is_matrix(x) else x

    return map_tensors(convert, arguments)


def _is_graph(x: Any) -> bool:
    return is_matrix(x) or (
        isinstance(x, Tensor) and not x.is_floating_point() and x.shape[:-1] == (2,)
    )


def _fingerprint(graph: Any) -> str:
    return digest(graph) if isinstance(graph, Tensor) else digest(*graph.csr()[:2])


def finish(layer: Module, arguments: Any, run: Callable[[], Any], result: Any) -> Any:
    """Finishes a call whose `result` came from `run`."""
    name, group = type(layer).__name__, group_of(*leaves(arguments))
    if group.size > 1 and not vars(layer).get("_called"):
        # Lazy parameters have only now drawn their values, perhaps under different seeds.
        vars(layer)["_called"] = True
        equal_on_all_ranks(name, whole_parameters(layer), group)
        with Agreement(group, name) as agreement:
            agreement.compare(*(x for x in leaves(result) if type(x) is Tensor))
        if not agreement.alike:
            result = run()
    return _divided(layer, arguments, result)


def _divided(layer: Module, arguments: Any, result: Any) -> Any:
    """Makes a `NodeTensor` of a layer's whole result, so that later layers are divided."""
    divided = [x for x in leaves(arguments) if isinstance(x, NodeTensor)]
    out, *extra = result if type(result) is tuple else (result,)
    if not divided or type(out) is not Tensor or out.dim() == 0 or out.layout != torch.strided:
        return result
    group = group_of(*divided)
    if equal_on_all_ranks(type(layer).__name__, [out], group) or close_on_all_ranks(out, group):
        rows = layout_like(group, len(out), *reversed(divided))
        out = NodeTensor(collectives.shard(out, rows).clone(), rows)
    return (out, *extra) if type(result) is tuple else out


def watch(layer: MessagePassing) -> None:
    """For a layer without a `TP*` form."""
    if _before_propagate not in _compat.propagate_pre_hooks(layer):
        layer.register_propagate_forward_pre_hook(_before_propagate)
        layer.register_forward_hook(_after_forward, with_kwargs=True)


@eager
def _before_propagate(layer: Module, arguments: Any) -> Any:
    return gather_for(layer, "having no TP form", arguments)


@eager
def _after_forward(layer: Module, args: Any, kwargs: Any, result: Any) -> Any:
    return finish(layer, (args, kwargs), lambda: layer.forward(*args, **kwargs), result)
