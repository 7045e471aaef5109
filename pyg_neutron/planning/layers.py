"""Stand-ins for graph layers, which record the T and P tasks that the `TP*` forms would run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module

from ..nn.base import SWAPS, TPLayer, as_pair
from ..nn.constant import SMALL, WIDER
from ..nn.decoupled.transform import Transform
from .recorder import Recorder, Sparse, Stage, tensors_in


class Call:
    """One call of a layer."""

    def __init__(
        self, recorder: Recorder, conv: Any, x: Any, graph: Tensor, then: Stage = None, **facts: Any
    ) -> None:
        self.recorder, self.conv, self.graph, self.then = recorder, conv, graph, then
        facts.update(stage=recorder.stage, then=then)
        self.facts = {**facts, "hops": conv.K} if hasattr(conv, "K") else facts
        self.x, self.x_dst = as_pair(x)
        self.targets = len(self.x if self.x_dst is None else self.x_dst)

    def propagate(self, x: Tensor, *keys: Tensor, heads: int = 0) -> Any:
        width, size = x.size(1), x.itemsize
        graph = self.recorder.graphs.get(id(self.graph), -1)
        sizes = (graph, len(x), self.targets, self.graph.size(1), width * size, size)
        task = Sparse(*sizes, heads=heads, keys=sum(k.size(1) for k in keys) * size, **self.facts)
        return self.recorder.task(
            (self.targets, width),
            lambda back: {"sparse": task._replace(backward=back)},
            *(x, *keys),
            then=self.then,
        )

    def mapped(self, lin: Any, width: int) -> Tensor:
        """A linear map and a propagation, on the narrower side."""
        x, stage = self.x, self.recorder.stage
        if getattr(self.conv, "aggr", None) in ("max", "min"):
            return lin(self.reused())
        if self._goes_first() and x.size(1) <= WIDER * width:
            return lin(self.reused())
        narrow = x.size(1) < width and not (stage and stage[0] == 0)  # P ranks get no features.
        return lin(self.propagate(x)) if narrow else self.propagate(lin(x))

    def _goes_first(self) -> bool:
        reuses = self.recorder.reuses and getattr(self.conv, "propagator", TPLayer.propagator).reuse
        constant = not self.x.requires_grad and self.x.nbytes >= SMALL
        return reuses and constant and not self.recorder.stage

    def reused(self) -> Tensor:
        """The data's own features are propagated once, and from then on only hashed."""
        recorder, x = self.recorder, self.x
        if not self._goes_first() or not any(x is known for known in recorder.constants):
            return self.propagate(x)
        recorder.note(recorder.is_divided(x), moved=x.nbytes)
        self.facts["once"] = True
        recorder.constants.append(out := self.propagate(x))
        return out

    def biased(self, out: Tensor) -> Tensor:
        return out if self.conv.bias is None else out.add_(self.conv.bias)

    def rooted(self, lin: Any, root: Any) -> Tensor:
        out = self.mapped(lin, self.conv.out_channels)
        return out if root is None or self.x_dst is None else out.add_(root(self.x_dst))

    def attention(self) -> Tensor:
        conv, x_dst = self.conv, self.x if self.x_dst is None else self.x_dst
        if isinstance(conv, pyg.GATv2Conv):
            value = conv.lin_l(self.x)
            keys = [] if conv.share_weights else [conv.lin_r(x_dst)]
        else:
            value = (conv.lin or conv.lin_src)(self.x)
            by_heads = value.unflatten(1, (conv.heads, -1))
            keys = [(by_heads * att).sum(-1) for att in (conv.att_src, conv.att_dst)]
        out = self.propagate(value, *keys, heads=conv.heads)
        if not conv.concat and conv.heads > 1:
            out = out.unflatten(1, (conv.heads, -1)).mean(1)
        return self.biased(out if conv.res is None else out + conv.res(x_dst))

    def relational(self) -> Tensor:
        conv, count = self.conv, self.conv.num_relations
        weight = conv.weight.new_empty(count * conv.out_channels, self.x.size(1)).requires_grad_()
        messages = F.linear(self.x, weight).view(-1, conv.out_channels)
        out = self.propagate(messages)
        return self.biased(out if conv.root is None else out.add_(self.x_dst @ conv.root))


RECIPES: dict[type, Callable[[Call], Tensor]] = {
    pyg.GCNConv: lambda c: c.biased(c.mapped(c.conv.lin, c.conv.out_channels)),
    pyg.SGConv: lambda c: c.mapped(c.conv.lin, c.conv.out_channels),
    pyg.SAGEConv: lambda c: c.rooted(c.conv.lin_l, getattr(c.conv, "lin_r", None)),
    pyg.GraphConv: lambda c: c.rooted(c.conv.lin_rel, c.conv.lin_root),
    pyg.GINConv: lambda c: c.conv.nn(c.reused() + c.x_dst),
    pyg.APPNP: lambda c: c.propagate(c.x),
    pyg.LGConv: lambda c: c.propagate(c.x),
    pyg.GCN2Conv: lambda c: (c.propagate(c.x) + c.x) @ c.conv.weight1,
    pyg.GATConv: Call.attention,
    pyg.GATv2Conv: Call.attention,
    pyg.RGCNConv: Call.relational,
}
PIPELINED = (RECIPES[pyg.GCNConv], Call.attention)


def recipe(conv: Module) -> Callable[[Call], Tensor] | None:
    """`None` for a layer that `parallelize` leaves as it is."""
    kind = type(conv)
    return next((run for base, run in RECIPES.items() if kind in (base, SWAPS[base])), None)


def stand_in(recorder: Recorder, conv: Any, *args: Any, **kwargs: Any) -> Any:
    if (run := recipe(conv)) is None:  # PyG's own code, on whole tensors.
        with recorder.setting("gathered"):
            out = type(conv).forward(conv, *args, **kwargs)
        rows = [x for x in tensors_in(args, kwargs) if recorder.is_divided(x)]
        if not rows or not isinstance(out, Tensor):
            return out
        work = {"gathered": out.nbytes + sum(x.nbytes for x in rows)}
        return recorder.task(out.shape, lambda _: work, out, *rows)
    given = inspect.signature(type(conv).forward).bind(conv, *args, **kwargs).arguments
    out = run(Call(recorder, conv, given["x"], given["edge_index"]))
    if given.get("return_attention_weights"):
        graph = given["edge_index"]
        return out, (graph, out.new_empty(graph.size(1), conv.heads))
    return out


def chain(
    recorder: Recorder, model: Any, x: Tensor, edge_index: Tensor, edge_weight: Any = None
) -> Tensor:
    """Stands in for `DecoupledSequential.forward`."""

    def transformed(modules: list[Any], x: Tensor) -> Tensor:
        run = partial(reduce, lambda x, module: module(x), modules)
        return recorder.recomputed(run, x) if model.recompute and modules else run(x)

    def stage(layer: int) -> Stage:
        pipelined = layer < len(layers) and recipe(model[layers[layer]]) in PIPELINED
        return (layer, len(layers)) if recorder.placed and pipelined else None

    def handed(then: Stage, x: Tensor) -> Tensor:
        return recorder.task(x.shape, lambda back: {"handed": x.nbytes * back}, x, then=then)

    layers = [at for at, link in enumerate(model._links) if link.arity > 1]
    pending: list[Any] = []
    recorder.stage = stage(0)
    for at, link in enumerate(model._links):
        module = model[at]
        if link.arity == 1:
            pending.append(module)
            continue
        then = stage(layers.index(at) + 1)
        if model.reorder and at != layers[-1]:
            pending += [Transform(module), *[partial(handed, then)] * recorder.placed]
            continue
        facts = {"hops": model.hops if model.reorder else 1, "reordered": model.reorder}
        facts.update(graph=edge_index, then=then, lean=model.recompute)
        call: Any = partial(Call, recorder, module, **facts)
        if model.recompute and pending and recipe(module) is RECIPES[pyg.GCNConv]:
            step = call(transformed([*pending, module.lin], x))
            x = step.biased(step.propagate(step.x))
        elif run := recipe(module):
            x = transformed(pending, x)
            x = run(call(x))
        else:
            x = module(transformed(pending, x), *(edge_index, edge_weight)[: link.arity - 1])
        pending, step, recorder.stage = [], None, then
    return transformed(pending, x)
