"""`DecoupledSequential`, which hands the steps of all its modules to one executor."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module, Sequential
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj

from ..._compat import has_hooks
from ...distributed import notes
from ...engine.executor import Executor
from ...engine.modules import treats_rows_alone
from ...engine.pending import Outline
from ...engine.pruning import Pruning, field_of
from ...engine.rewrites import with_hops
from ...engine.steps import CallModule, Step
from ...kernels.eager import eager
from ..attention import TPAttention
from ..base import SWAPS, TPLayer, swap_layers
from .chain import REORDERED, check_reorderable, read_chain


class DecoupledSequential(Module):
    """Runs all T tasks of a chain, then all P tasks (NeutronTP, Ai et al., 2025).

    A training step then changes layout as often as one layer does, at any depth. Every
    convolution but the last contributes its linear map, head merge, residual and bias. The last
    one maps the result to `Z0`, and `Z = (1 - teleport) * P(Z) + teleport * Z0` is repeated `hops`
    times with its operator. With several convolutions this is **a different model** from the
    layered one.

    Args:
        *modules: Modules and functions in order, or the two arguments of
            `torch_geometric.nn.Sequential` if they describe a chain. PyG's layers among them
            become their `TP*` forms, in place.
        reorder: With `False`, keeps the layered order and result, for any layers. With `True`, the
            convolutions must be GCN, GAT or GATv2 layers.
        hops: The number of propagations. By default, the number of convolutions.
        teleport: The share of `Z0` in each hop, from 0 to 1.
        recompute: Keeps only the T tasks' input, and computes their activations again in backward,
            by blocks of rows (NeutronTask, 2025).
    """

    _executor: Callable[..., Executor] = Executor  # The planner gives its copy another.

    def __init__(
        self,
        *modules: Any,
        reorder: bool = True,
        hops: int | None = None,
        teleport: float = 0.0,
        recompute: bool = False,
    ) -> None:
        super().__init__()
        chain = read_chain(modules)
        if hops is not None and (not isinstance(hops, int) or hops < 0):
            raise ValueError(f"'hops' must be a whole number, at least 0 (got {hops!r})")
        if not 0 <= teleport <= 1:
            raise ValueError(f"'teleport' must be between 0 and 1 (got {teleport})")
        if not reorder and (hops is not None or teleport):
            raise ValueError("'hops' and 'teleport' need reorder=True: a layered model has neither")
        if reorder:
            for link, module in chain:
                check_reorderable(link, module)
            if not any(type(module) in REORDERED for _, module in chain):
                raise ValueError("DecoupledSequential needs a GCN, GAT or GATv2 layer to reorder")
        self.reorder, self.teleport, self.recompute = reorder, teleport, recompute
        self.hops = sum(link.arity > 1 for link, _ in chain) if hops is None else hops
        self._links = [link for link, _ in chain]
        for link, module in chain:
            self.add_module(link.name, module)
        swap_layers(self)

    def __len__(self) -> int:
        return len(self._links)

    def __getitem__(self, index: int) -> Any:
        return self._modules[self._links[index].name]

    def reset_parameters(self) -> None:
        pending = list(self.children())
        while pending:
            module: Any = pending.pop(0)
            if hasattr(module, "reset_parameters"):
                module.reset_parameters()
            else:
                pending[:0] = module.children()

    @eager
    def forward(self, x: Tensor, edge_index: Adj, edge_weight: Tensor | None = None) -> Tensor:
        last = max((at for at, link in enumerate(self._links) if link.arity > 1), default=None)
        takers = range(len(self)) if last is None or not self.reorder else [last]
        if edge_weight is not None and all(self._links[at].arity < 3 for at in takers):
            warnings.warn(
                "DecoupledSequential has no propagation that uses 'edge_weight'", stacklevel=2
            )
        layers = sum(link.arity > 1 for link in self._links)
        levels = self._levels(x, edge_index, edge_weight, last)
        pruning = Pruning.of(x, edge_index, levels[len(self) - 1]) if levels else None
        facts = (layers, self.reorder, self.recompute, self.training, _last_width(self))
        executor = self._executor({"x": x}, Outline(*facts, pruning))
        for at, link in enumerate(self._links):
            module, graph = self[at], (edge_index, edge_weight)[: link.arity - 1]
            level = levels.get(at) if pruning else None
            joins = executor.sees_ahead or level is not None
            if graph and self.reorder:
                steps = self._decoupled(module, executor.peek(), graph, is_last=at == last)
            elif graph and joins and _lowers(module, executor.peek(), graph):
                steps = module._lower(executor.peek(), *graph)
            else:
                steps = [CallModule(module, arguments=graph)]
            if graph and not any(getattr(step, "module", None) is module for step in steps):
                notes.note(notes.FUSED, "its graph layers run as one chain")
            executor.add(steps, bool(graph), level)
        return executor.result()

    def _levels(
        self, x: Tensor, graph: Adj, weight: Tensor | None, last: int | None
    ) -> dict[int, int]:
        """On a receptive field, the level of each of the last modules that can be pruned.

        A module's *level* is the number of hops that may follow it. Only nodes within so many hops
        of the chosen ones need its result.
        """
        if (field := field_of(graph)) is None:
            return {}
        levels: dict[int, int] = {}
        depth, prunes = 0, weight is None or not weight.requires_grad
        for at in reversed(range(len(self))):
            module, arguments = self[at], (graph, weight)[: self._links[at].arity - 1]
            hops = _hops(module) if arguments else 0
            if arguments and self.reorder:
                hops = self.hops if at == last else 0
                is_one = hops <= 1 and not self.teleport
                prunes = prunes and (is_one or not isinstance(module, TPAttention))
            prunes = prunes and _prunes(module, x, arguments)
            levels.update({at: depth} if prunes else {})
            depth += hops
        assert field.outside is not None
        if depth > field.outside.hops:
            raise ValueError(
                f"This model propagates {depth} times, but the receptive field was taken for "
                f"{field.outside.hops}. Call receptive_field with num_hops={depth}"
            )
        # Whatever hops the chain leaves over may be for layers after it.
        return {at: after + field.outside.hops - depth for at, after in levels.items()}

    def _decoupled(self, conv: Any, x: Tensor, graph: tuple[Any, ...], is_last: bool) -> list[Step]:
        """The last layer takes all hops. The others keep only their T tasks."""
        if has_hooks(conv):
            raise _refusal(conv, "hooks on it")
        if not is_last:
            return with_hops(conv._lower(x, graph[0]), 0, 0.0)
        if reason := conv._obstacle(x, *graph):
            raise _refusal(conv, reason)
        return with_hops(conv._lower(x, *graph), self.hops, self.teleport)


def _lowers(module: Module, x: object, graph: tuple[Any, ...]) -> bool:
    """Whether the module's steps do all that a call of it would."""
    if type(module) not in SWAPS.values() or not isinstance(module, TPLayer) or has_hooks(module):
        return False
    return module._joins_chains and isinstance(x, Tensor) and not module._obstacle(x, *graph)


def _hops(module: Module) -> int:
    """How often a module that takes the graph propagates. For other layers than ours, a guess."""
    return module._hops if isinstance(module, TPLayer) else int(isinstance(module, MessagePassing))


def _prunes(module: Module, x: Tensor, graph: tuple[Any, ...]) -> bool:
    if not graph:
        return treats_rows_alone(module)
    if type(module) not in SWAPS.values() or not isinstance(module, TPLayer):
        return False
    return not any(map(has_hooks, module.modules())) and module._prunes(x, *graph)


def _last_width(container: Module) -> int:
    """The width of the result, as far as the modules state it."""
    for module in reversed(list(container.children())):
        if isinstance(module, Sequential) and (inner := _last_width(module)):
            return inner
        width = getattr(module, "out_channels", None) or getattr(module, "out_features", None)
        if isinstance(width, int):
            return width * (getattr(module, "heads", 1) if getattr(module, "concat", 0) else 1)
    return 0


def _refusal(conv: Module, reason: str) -> ValueError:
    return ValueError(
        f"DecoupledSequential cannot reorder {type(conv).__name__} because of {reason}. "
        "Pass reorder=False to keep the layered order"
    )
