"""What one training step of a model does on some data, found without computing it."""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter, UninitializedBuffer, UninitializedParameter
from torch.nn.parameter import is_lazy
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import SparseTensor

from ..data.attributes import attributes, divided_places
from ..distributed.placement import Placement
from ..graph import Graph
from ..graph.forms import is_matrix
from ..nn.base import TPLayer, swap_layers
from ..nn.decoupled import DecoupledSequential
from ..nn.passing import Passing
from ..tensor import NodeTensor
from ..tensor.parameters import _MEMBER
from .pricing import Pricing, own_message
from .recorder import Record, Recorder, Shortcuts, Sparse, tensors_in

SIZES = ("num_nodes", "num_edges", "num_features")


@dataclass
class Workload:
    """`steps` is empty if the model could not be followed, and `notes` then says why."""

    nodes: int = 0
    edges: int = 0
    steps: list[Record] = field(default_factory=list)
    placed: Callable[[Placement], list[Record]] | None = None  # The steps as a pipeline.
    streamed: list[Record] = field(default_factory=list)  # The steps under a budget.
    forward: int = 0  # How many of those come before backward.
    result: int = 0  # The result's bytes, if a budget can stream all activations.
    labels: int = 0  # Bytes of `features` that a budget does not stream.
    features: int = 0  # Bytes of the data that are divided by rows. The steps count them.
    graph: int = 0  # Bytes of the graph in the form it was given. The steps do not.
    parameters: int = 0  # Bytes.
    symmetric: set[int] = field(default_factory=set)  # Graphs that are their own transpose.
    # For each graph, the tensor and the types of its two ends.
    graphs: list[tuple[Any, Any, Any]] = field(default_factory=list)
    on_cpu: bool | None = None  # Whether the data is, if there is any.
    suits_division: bool = True  # Whether the model runs on divided edges without gathering them.
    notes: list[str] = field(default_factory=list)


def from_sizes(sizes: Mapping[str, int]) -> Data:
    """Meta tensors that stand for a saved, undirected graph with float32 features and labels."""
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
    notes = list[str]()
    for call in (_forward, _layers_in_turn):
        work = Workload(notes=list(notes))
        try:
            work.streamed = _record(work, model, data, call, Recorder(None, reuses=False))
            again = partial(_record_again, model, data, call)
            work.steps = again(None)
            if any(isinstance(module, DecoupledSequential) for module in model.modules()):
                work.placed = _for_any_chunks(cache(again))
            return work
        except Exception as error:  # It is the user's code, on tensors without values.
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"
            first = not notes
            notes = notes or [f"forward could not be followed without values ({cause})."]
            notes[1:] = ["The estimate chains the graph layers." if first else "No estimate."]
    return Workload(work.nodes, work.edges, notes=notes)


def _record_again(model: Module, data: Any, call: Any, placement: Placement | None) -> list[Record]:
    return _record(Workload(), model, data, call, Recorder(placement, reuses=True))


def _for_any_chunks(
    record: Callable[[Placement], list[Record]],
) -> Callable[[Placement], list[Record]]:
    return lambda placement: record(replace(placement, num_chunks=1))


@contextmanager
def _same_random_state() -> Iterator[None]:
    states = (random.getstate(), np.random.get_state())
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


@_same_random_state()
def _record(work: Workload, model: Any, data: Any, call: Any, recorder: Recorder) -> list[Record]:
    inputs = _meta_data(work, data, recorder)
    original, model = model, _meta_model(model, recorder)
    masks = [store.train_mask for store in data.node_stores if "train_mask" in store]
    known = len(masks) == 1 and masks[0].dtype == torch.bool and not masks[0].is_meta
    share = int(masks[0].count_nonzero()) / max(1, masks[0].numel()) if known else 0.5
    if any(map(is_lazy, model.parameters())):  # The first call differs from all later ones.
        with torch.no_grad(), torch.device("meta"), recorder, Shortcuts(recorder, original):
            call(model, inputs)
        recorder.steps.clear()
    saving = torch.autograd.graph.saved_tensors_hooks(recorder.save, lambda x: x)
    with torch.enable_grad(), torch.device("meta"), saving, recorder:
        with Shortcuts(recorder, original):
            outs = [x for x in tensors_in(call(model, inputs)) if x.requires_grad]
        loss, work.forward = _loss(outs[0], share, recorder), len(recorder.steps)
        loss.backward()
    tasks = [step.sparse for step in recorder.steps if step.sparse]
    streams = all(map(_streams, tasks)) and not recorder.own_code
    if isinstance(model, DecoupledSequential) and tasks and streams:
        work.result = outs[0].nbytes
    held = [p for p in model.parameters() if not is_lazy(p)]
    work.parameters = sum(p.nbytes for p in held if p.requires_grad and not recorder.is_divided(p))
    # Adam keeps two numbers for each learned one.
    rows = 2 * sum(p.nbytes for p in held if p.requires_grad and recorder.is_divided(p))
    steps = []
    for step in recorder.steps:
        step.rows[None] = step.rows.get(None, 0) + rows
        if step.sparse and step.sparse.is_backward:
            # Only the loss's nodes have a gradient at first.
            step, share = step._replace(sparse=step.sparse._replace(nonzero=share)), 1.0
        steps.append(step._replace(whole=step.whole + 2 * work.parameters))
    if recorder.own_code:
        layers = ", ".join(sorted(recorder.own_code))
        work.notes.append(f"The messages of {layers} are priced only roughly.")
    work.suits_division = not (recorder.own_code or rows) and all(map(_suits_division, tasks))
    return steps


def _streams(task: Sparse) -> bool:
    """Whether its input and its result can stay in files."""
    if task.heads:
        return task.hops == 1 and not (task.is_reversed or task.returns_weights)
    return task.is_sum and task.relations == 1


def _suits_division(task: Sparse) -> bool:
    adds_loops = task.has_loops and task.sources != task.targets
    return not (task.graph < 0 or task.is_reversed or task.returns_weights or adds_loops)


def _loss(out: Tensor, share: float, recorder: Recorder) -> Tensor:
    """Cross-entropy on a share of the nodes."""
    if out.dim() != 2:
        return out.sum()
    labels = recorder.new(max(1, int(share * len(out))), torch.int64, recorder.is_divided(out))
    return F.cross_entropy(out.index_select(0, labels), labels)


def _meta_data(work: Workload, data: Any, recorder: Recorder) -> Any:
    meta, divided = HeteroData() if isinstance(data, HeteroData) else Data(), divided_places(data)
    work.nodes = data.num_nodes or 0
    for (kind, key), value in attributes(data).items():
        if key in ("edge_index", "adj_t") and isinstance(value, Tensor | SparseTensor):
            sources, _, targets = kind or (None, None, None)
            work.graphs.append((value, sources, targets))
            value = _meta_graph(work, value, recorder)
        elif isinstance(value, Tensor):
            rows = (isinstance(value, NodeTensor) and "edge" not in key) or (kind, key) in divided
            work.on_cpu = work.on_cpu if value.is_meta else value.is_cpu
            value = recorder.new(value.shape, value.dtype, rows).requires_grad_(value.requires_grad)
            work.features += value.nbytes * rows
            work.labels += value.nbytes * (rows and (key == "y" or value.dim() != 2))
            recorder.constants.append(value)
        (meta if kind is None else meta[kind])[key] = value
    return meta


def _meta_graph(work: Workload, graph: Any, recorder: Recorder) -> Tensor:
    plain = type(graph) is Tensor and not is_matrix(graph) and not graph.is_meta
    if is_matrix(graph):
        edges = graph._nnz() if isinstance(graph, Tensor) else graph.nnz()
    else:
        edges = graph.size(-1)
    meta, files = torch.empty(2, edges, dtype=torch.int64, device="meta"), None
    work.edges += edges
    work.graph += graph.nbytes if plain else 12 * edges * is_matrix(graph)
    if isinstance(graph, Graph):
        files = getattr(graph._topology, "files", None)
    if plain:  # Equal sums of sources and of targets nearly always mean edges both ways.
        symmetric = graph[0].sum() == graph[-1].sum() and (graph[0, :4096].diff() >= 0).all()
    else:
        symmetric = files is None or files.by_source is None
    recorder.graphs[id(meta)] = len(recorder.graphs)
    work.symmetric.update([recorder.graphs[id(meta)]] if symmetric else [])
    return recorder.hold(meta, divided=False, counted=False)


def _meta_model(model: Module, recorder: Recorder) -> Module:
    """A copy on meta tensors and without the user's hooks, whose executor only prices steps."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if name == _MEMBER or name.startswith("_cached"):
                memo[id(value)] = None
            elif name.endswith("_hooks") and isinstance(value, dict):
                own = [hook for hook in value.values() if _initializes(hook)]
                memo.update({id(hook): _nothing for hook in value.values() if hook not in own})
        for x in tensors_in(vars(module)):
            memo.setdefault(id(x), _meta_tensor(x, recorder))
    model = copy.deepcopy(model, memo).train()
    swap_layers(model, watches=False)
    for module in model.modules():
        vars(module).pop(_MEMBER, None)
        for name, hooks in vars(module).items():  # With them, a layer would not lower itself.
            if name.endswith("_hooks") and isinstance(hooks, dict):
                for key in [key for key, hook in hooks.items() if hook is _nothing]:
                    del hooks[key]
        own_attributes = vars(module)
        if isinstance(module, TPLayer | DecoupledSequential):
            own_attributes["_executor"] = partial(Pricing, recorder)
        if isinstance(module, TPLayer):
            own_attributes["_with_pyg"] = partial(_with_pyg, module)
        for name in ("propagate", "edge_updater") if isinstance(module, MessagePassing) else ():
            own_attributes[name] = _Priced(module, name, recorder)
    return model


class _Priced(Passing):
    def __init__(self, layer: MessagePassing, name: str, recorder: Recorder) -> None:
        super().__init__(layer, name, inner=None)
        self.recorder = recorder

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return own_message(self.recorder, self.layer, self.name, *args, **kwargs)


def _with_pyg(layer: TPLayer, reason: str, *arguments: Any) -> Any:
    return layer._pyg.forward(layer, *arguments)


def _initializes(hook: Any) -> bool:
    """Whether a hook is torch's or PyG's, as those of lazy modules and parametrisations are."""
    return getattr(hook, "__module__", "").startswith(("torch.nn.", "torch_geometric.nn."))


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _meta_tensor(x: Any, recorder: Recorder) -> Any:
    if is_lazy(x):
        kind: Any = UninitializedParameter if isinstance(x, Parameter) else UninitializedBuffer
        return kind(x.requires_grad, device="meta", dtype=x.dtype)
    meta = recorder.new(x.shape, x.dtype, isinstance(x, NodeTensor))
    return Parameter(meta, x.requires_grad) if isinstance(x, Parameter) else meta


def _forward(model: Module, data: Any) -> Any:
    """Calls the model with attributes of the data by name, or else with features and graph."""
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
