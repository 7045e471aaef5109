"""What one training step of a model does on some data, found without computing it."""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter, UninitializedBuffer, UninitializedParameter
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv, MessagePassing
from torch_geometric.typing import SparseTensor

from ..data.attributes import attributes, divided_places
from ..graph import Graph
from ..graph.forms import is_matrix
from ..nn.decoupled import DecoupledSequential
from ..tensor import NodeTensor
from ..tensor.parameters import _MEMBER
from . import layers
from .recorder import Recorder, Shortcuts, Step, tensors_in

SIZES = ("num_nodes", "num_edges", "num_features")


@dataclass
class Workload:
    """`steps` is empty if the model could not be followed, and `notes` then says why."""

    nodes: int = 0
    edges: int = 0
    steps: list[Step] = field(default_factory=list)
    placed: list[Step] = field(default_factory=list)  # The steps under a `Placement`.
    streamed: list[Step] = field(default_factory=list)  # And under a budget.
    forward: int = 0  # How many of those come before backward.
    result: int = 0  # Bytes, if that is all that a budget cannot stream.
    labels: int = 0  # Bytes of `features` that a budget does not stream.
    features: int = 0  # Bytes of the data that are divided by rows. The steps count them.
    graph: int = 0  # Bytes of the graph in the form it was given. The steps do not.
    parameters: int = 0  # Bytes.
    symmetric: set[int] = field(default_factory=set)  # Graphs that are their own transpose.
    notes: list[str] = field(default_factory=list)


def from_sizes(sizes: Mapping[str, int]) -> Data:
    """Stands for a stored, undirected graph with float32 features and a label for each node."""
    if set(sizes) != set(SIZES) or not all(isinstance(n, int) and n > 0 for n in sizes.values()):
        raise ValueError(f"Sizes are positive integers named {', '.join(SIZES)} (got {sizes})")
    nodes, edges, features = (sizes[name] for name in SIZES)
    if nodes >= 2**31 or max(edges, nodes * features) >= 2**48:
        raise ValueError(f"A graph has under 2^31 nodes, and 2^48 edges or features (got {sizes})")
    ids = partial(torch.empty, dtype=torch.int64, device="meta")
    x = torch.empty(nodes, features, device="meta")
    return Data(x=x, y=ids(nodes), edge_index=ids(2, edges))


def read_workload(model: Module, data: Data | HeteroData) -> Workload:
    """Follows the model's `forward` or, failing that, its graph layers in turn."""
    states, notes = (random.getstate(), np.random.get_state()), list[str]()
    for call in (_forward, _layers_in_turn):
        work = Workload(notes=list(notes))
        try:
            with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
                work.streamed = _record(work, model, data, call, Recorder(False, False))
                again = partial(_record, Workload(), model, data, call)
                work.placed = work.steps = again(Recorder(False, True))
                if any(isinstance(module, DecoupledSequential) for module in model.modules()):
                    work.placed = again(Recorder(True, True))
            return work
        except Exception as error:  # It is the user's code, on tensors without values.
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"
            first = not notes
            notes = notes or [f"forward could not be followed without values ({cause})."]
            notes[1:] = ["The estimate chains the graph layers." if first else "No estimate."]
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
    return Workload(work.nodes, work.edges, notes=notes)


def _record(work: Workload, model: Any, data: Any, call: Any, recorder: Recorder) -> list[Step]:
    hollow = _hollow_data(work, data, recorder)
    original, model = model, _hollow_model(model, recorder)
    masks = [store.train_mask for store in data.node_stores if "train_mask" in store]
    known = len(masks) == 1 and masks[0].dtype == torch.bool and not masks[0].is_meta
    share = int(masks[0].count_nonzero()) / max(1, masks[0].numel()) if known else 0.5
    saving = torch.autograd.graph.saved_tensors_hooks(recorder.save, lambda x: x)
    with torch.enable_grad(), torch.device("meta"), saving, recorder:
        with Shortcuts(recorder), _untouched(original):
            outs = [x for x in tensors_in(call(model, hollow)) if x.requires_grad]
        loss, work.forward = _loss(outs[0], share, recorder), len(recorder.steps)
        loss.backward()
    convs = {layers.recipe(m) for m in model.modules() if isinstance(m, MessagePassing)}
    if isinstance(model, DecoupledSequential) and convs == {layers.RECIPES[GCNConv]}:
        work.result = outs[0].nbytes
    held = [p for p in model.parameters() if not is_lazy(p)]
    work.parameters = sum(p.nbytes for p in held if p.requires_grad and not recorder.is_divided(p))
    # Adam keeps two numbers for each learned one.
    rows = 2 * sum(p.nbytes for p in held if p.requires_grad and recorder.is_divided(p))
    steps = []
    for step in recorder.steps:
        step.rows[None] = step.rows.get(None, 0) + rows
        if step.sparse and step.sparse.backward:  # Only the loss's nodes have a gradient at first.
            step, share = step._replace(sparse=step.sparse._replace(nonzero=share)), 1.0
        steps.append(step._replace(whole=step.whole + 2 * work.parameters))
    if slow := {
        type(m).__name__
        for m in model.modules()
        if isinstance(m, MessagePassing) and layers.recipe(m) is None
    }:
        work.notes.append(f"Every rank does all the work of {', '.join(sorted(slow))}.")
    return steps


@contextmanager
def _untouched(model: Module) -> Iterator[None]:
    """A copy shares the model's functions, and a closure among them may hold the model itself."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError("a function in the model refers to the model itself")

    modules = list(model.modules())
    for module in modules:
        vars(module)["_call_impl"] = refuse
    try:
        yield
    finally:
        for module in modules:
            del vars(module)["_call_impl"]


def _loss(out: Tensor, share: float, recorder: Recorder) -> Tensor:
    """Cross-entropy on a share of the nodes."""
    if out.dim() != 2:
        return out.sum()
    labels = recorder.new(max(1, int(share * len(out))), torch.int64, recorder.is_divided(out))
    return F.cross_entropy(out.index_select(0, labels), labels)


def _hollow_data(work: Workload, data: Any, recorder: Recorder) -> Any:
    hollow, divided = HeteroData() if isinstance(data, HeteroData) else Data(), divided_places(data)
    work.nodes = data.num_nodes or 0
    for (kind, key), value in attributes(data).items():
        if key in ("edge_index", "adj_t") and isinstance(value, Tensor | SparseTensor):
            value = _hollow_graph(work, value, recorder)
        elif isinstance(value, Tensor):
            rows = isinstance(value, NodeTensor) or (kind, key) in divided
            value = recorder.new(value.shape, value.dtype, rows).requires_grad_(value.requires_grad)
            work.features += value.nbytes * rows
            work.labels += value.nbytes * (rows and (key == "y" or value.dim() != 2))
            recorder.constants.append(value)
        (hollow if kind is None else hollow[kind])[key] = value
    return hollow


def _hollow_graph(work: Workload, graph: Any, recorder: Recorder) -> Tensor:
    plain = type(graph) is Tensor and not is_matrix(graph) and not graph.is_meta
    if is_matrix(graph):
        edges = graph._nnz() if isinstance(graph, Tensor) else graph.nnz()
    else:
        edges = graph.size(-1)
    hollow, files = torch.empty(2, edges, dtype=torch.int64, device="meta"), None
    work.edges += edges
    work.graph += graph.nbytes if plain else 12 * edges * is_matrix(graph)
    if isinstance(graph, Graph):
        files = getattr(graph._topology, "files", None)
    if plain:  # Equal sums of sources and of targets nearly always mean edges both ways.
        symmetric = graph[0].sum() == graph[-1].sum() and (graph[0, :4096].diff() >= 0).all()
    else:
        symmetric = files is None or files.by_source is None
    recorder.graphs[id(hollow)] = len(recorder.graphs)
    work.symmetric.update([recorder.graphs[id(hollow)]] if symmetric else [])
    return recorder.hold(hollow, divided=False, counted=False)


def _hollow_model(model: Module, recorder: Recorder) -> Module:
    """A copy on meta tensors, without the user's hooks, and with stand-ins for graph layers."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name == _MEMBER or name.startswith("_cached"):
                memo[id(value)] = None
            elif name.endswith("_hooks") and isinstance(value, dict):
                own = [hook for hook in value.values() if _initializes(hook)]
                memo.update({id(hook): _nothing for hook in value.values() if hook not in own})
        for x in tensors_in(vars(module)):
            memo.setdefault(id(x), _hollow_tensor(x, recorder))
    model = copy.deepcopy(model, memo).train()
    for module in model.modules():
        vars(module).pop(_MEMBER, None)
        if isinstance(module, MessagePassing):
            vars(module)["forward"] = partial(layers.stand_in, recorder, module)
        elif isinstance(module, DecoupledSequential):
            vars(module)["forward"] = partial(layers.chain, recorder, module)
    return model


def _initializes(hook: Any) -> bool:
    """Lazy modules and parametrisations need theirs."""
    return getattr(hook, "__module__", "").startswith(("torch.nn.", "torch_geometric.nn."))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _hollow_tensor(x: Any, recorder: Recorder) -> Any:
    if is_lazy(x):
        kind: Any = UninitializedParameter if isinstance(x, Parameter) else UninitializedBuffer
        return kind(x.requires_grad, device="meta", dtype=x.dtype)
    hollow = recorder.new(x.shape, x.dtype, isinstance(x, NodeTensor))
    return Parameter(hollow, x.requires_grad) if isinstance(x, Parameter) else hollow


def _forward(model: Module, data: Any) -> Any:
    """Arguments come from the data by name, and otherwise are the features and the graph."""
    suffix, arguments = "_dict" * isinstance(data, HeteroData), {}
    graph = "edge_index" if any("edge_index" in store for store in data.stores) else "adj_t"
    forward = type(model).forward.__get__(model)
    parameters = list(inspect.signature(forward).parameters.values())
    usual = ["x", graph] if "x" in data else [graph]
    for at, parameter in enumerate(parameters):
        name = parameter.name.removesuffix("_dict")
        if parameter.kind == parameter.VAR_POSITIONAL:
            return model(*(getattr(data, key + suffix) for key in usual))
        if name in data:
            arguments[parameter.name] = getattr(data, name + suffix)
        elif parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD:
            whole = name in ("data", "batch")
            arguments[parameter.name] = data if whole else getattr(data, usual[at] + suffix)
    bound = inspect.signature(forward).bind(**arguments)
    return model(*bound.args, **bound.kwargs)


def _layers_in_turn(model: Module, data: Any) -> Tensor:
    x, graph = data.x, data.edge_index if "edge_index" in data else data.adj_t
    for at, conv in enumerate(m for m in model.modules() if isinstance(m, MessagePassing)):
        width = getattr(conv, "in_channels", -1)
        if isinstance(width, int) and 0 < width != x.size(1):
            x = F.linear(x, x.new_empty(width, x.size(1)).requires_grad_())
        x = conv(x.relu() if at else x, graph)
    return x
