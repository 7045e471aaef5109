"""PyG's own message passing on gathered tensors, for what cannot be divided among the ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..distributed import Layout, collectives, notes
from ..distributed.agreement import Agreement, close_on_all_ranks
from ..engine.inputs import whole_parameters
from ..graph import Graph
from ..graph.forms import is_matrix
from ..kernels.digest import digest
from ..kernels.eager import eager
from ..tensor import NodeTensor, group_of, layout_like
from ..tensor.access import gathered
from ..tensor.equality import equal_on_all_ranks
from ..tensor.node_view import NodeView, divided_rows
from ..tensor.rules.call import leaves, map_tensors

ADVICE = "See 'What is not divided' on the manual's page 'Any layer'"


def gather_for(layer: Module, reason: str, arguments: Any) -> Any:
    """The arguments made whole, once the ranks agree on the graph and the layer's parameters."""
    name, group = type(layer).__name__, group_of(*_rows_in(arguments))
    notes.note(notes.REPEATED if group.size > 1 else notes.WHOLE, f"because of {reason}", ADVICE)
    if group.size > 1:
        notes.warn_once(
            layer,
            f"{name} cannot divide its work among the ranks because of {reason}. Every rank "
            "runs PyG's code on the whole graph",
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


def own_rows(x: Tensor, rows: Layout) -> NodeTensor:
    """This rank's rows of a whole tensor that is equal on all ranks."""
    return NodeTensor(collectives.shard(x, rows).clone() if rows.group.size > 1 else x, rows)


def _rows_in(arguments: Any) -> list[NodeTensor]:
    found = (divided_rows(x) for x in leaves(arguments))
    return [x for x in found if isinstance(x, NodeTensor)]


def _is_graph(x: Any) -> bool:
    return is_matrix(x) or (
        isinstance(x, Tensor) and not x.is_floating_point() and x.shape[:-1] == (2,)
    )


def _fingerprint(graph: Any) -> str:
    graph = graph._materialize() if isinstance(graph, Graph) else graph
    return digest(graph) if isinstance(graph, Tensor) else digest(*graph.csr()[:2])


def finish(layer: Module, arguments: Any, run: Callable[[], Any], result: Any) -> Any:
    """Divides a layer's whole `result`. `run` repeats the call, if the first one's differs."""
    name, group = type(layer).__name__, group_of(*_rows_in(arguments))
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
    if isinstance(out, NodeView) and any(len(x) == len(out) for x in divided):
        out = gathered(out, "propagate")  # The caller has divided the batch, and not the nodes.
    if not divided or type(out) is not Tensor or out.dim() == 0 or out.layout != torch.strided:
        return result
    group = group_of(*divided)
    if equal_on_all_ranks(type(layer).__name__, [out], group) or close_on_all_ranks(out, group):
        out = own_rows(out, layout_like(group, len(out), *reversed(divided)))
    return (out, *extra) if type(result) is tuple else out


# Models that release 1 pickled have these two as hooks.


@eager
def _before_propagate(layer: Module, arguments: Any) -> Any:
    return gather_for(layer, "having been pickled by an earlier release", arguments)


@eager
def _after_forward(layer: Module, args: Any, kwargs: Any, result: Any) -> Any:
    return finish(layer, (args, kwargs), lambda: layer.forward(*args, **kwargs), result)
