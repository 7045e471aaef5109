"""Keeps parameters equal on all ranks: repairs those of a parallelized model, refuses others."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat
from ..distributed.agreement import Agreement, hash_of
from ..distributed.backward import passes_of, same_backward, when_backward_ends
from ..distributed.collectives import replicate, sum_ranks, together
from ..distributed.group import Group
from ..kernels.digest import digests
from .node_tensor import NodeTensor

LARGE_TABLE = 1 << 20  # Bytes.
_MEMBER = "_neutron_member"
_owners = WeakIdKeyDictionary()  # From a parameter to a weak reference to its `Replicas`.
_hooked = WeakIdKeyDictionary()


class Replicas:
    """The parameters of one parallelized model, whose gradients are averaged after backward."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.has_advised = False
        self.tables: list[dict[str, Any]] = []
        self.statistics: list[dict[str, Any]] = []
        self.module_hooks: list[dict[int, Any]] = []  # The modules' tables of backward hooks.
        self.unsummed: set[int] = set()  # The parameters whose gradients `_Shared` has left so.
        self._members: tuple[int | None, set[int]] = (None, set())
        passes_of(group).models.add(self)
        if group.handle is not None:
            watch_registrations()

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self.group,)  # The copies of its modules enrol again.

    def manage(self, model: Module) -> None:
        for module in model.modules():
            if _replicas_of(module) is not self:
                statistics = module._buffers if "running_mean" in module._buffers else {}
                hooks = _compat.backward_hooks(module)
                vars(module)[_MEMBER] = _Member(self, module._parameters, statistics, hooks)

    def own(self, parameter: Any) -> None:
        if not _is_whole(parameter):
            return
        if self.group.size > 1 and parameter not in _hooked and parameter.is_floating_point():
            _hooked[parameter] = True
            # Frozen and lazy parameters refuse a hook, but will need one later.
            with _compat.DisableTorchFunctionSubclass():
                learns = parameter.requires_grad
                parameter.requires_grad_().register_post_accumulate_grad_hook(_on_gradient)
                parameter.requires_grad_(learns)
        _owners[parameter] = weakref.ref(self)

    def parameters(self) -> list[Tensor]:
        found = {id(p): p for table in self.tables for p in table.values() if _is_whole(p)}
        return [p for p in found.values() if not is_lazy(p)]

    def _state(self) -> list[Tensor]:
        """The parameters, and the running statistics of norms that saw each rank's own rows."""
        buffers = [x for table in self.statistics for x in table.values() if type(x) is Tensor]
        return [*self.parameters(), *buffers]

    def synchronize(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Gives every rank the values of rank 0."""
        tensors = self.parameters() if tensors is None else list(tensors)
        with Agreement(self.group, "parallelize") as agreement:
            agreement.require({"the model's parameters": _shapes(tensors)})
        for tensor in tensors:
            self.group.broadcast(tensor.data, 0)

    def has_gradient_hooks(self) -> bool:
        """Whether code other than ours may read a parameter's gradient during backward."""
        if any(self.module_hooks) or _compat.has_global_backward_hooks():
            return True
        return any(_compat.count_gradient_hooks(p) > 1 for p in self.parameters())

    def will_average(self, ids: set[int]) -> bool:
        """Whether these parameters are in the model during the current backward pass."""
        task = _compat.backward_id()
        if self._members[0] != task:
            self._members = (task, set(map(id, self.parameters())))
        return ids <= self._members[1]

    def schedule(self) -> None:
        if self.group.size > 1:
            when_backward_ends(self.group, self._average)

    @torch.no_grad()
    def _average(self) -> None:
        """Sends the gradients that are known to be unsummed, and the others if they differ."""
        everything, unsummed, self.unsummed = self.parameters(), self.unsummed, set()
        parameters = [p for p in everything if id(p) in unsummed and p.grad is not None]
        sent = set(map(id, parameters))
        others = [p for p in everything if id(p) not in sent]
        state = [x for x in self._state() if id(x) not in sent]  # Forward has compared the rest.
        with Agreement(self.group, "backward", defer=True) as agreement:
            agreement.require({"the model's parameters": _shapes(everything)})
            agreement.require({"which parameters have met a NodeTensor": _places(everything, sent)})
            found = digests([*state, *(p.grad for p in others)])
        reports = self.group.share(hash_of(found[: len(state)]), hash_of(found[len(state) :]))
        if len({value_digest for value_digest, _ in reports}) > 1:
            self.synchronize(state)
        kinds = [_kind(p.grad) for p in parameters]
        if len({grad_digest for _, grad_digest in reports}) > 1:  # The ranks' losses differ.
            parameters += others
            kinds += map(max, zip(*self.group.share(*(_kind(p.grad) for p in others)), strict=True))
        batches: dict[Any, list[Tensor]] = {}
        for parameter, kind in zip(parameters, kinds, strict=True):
            if kind == 1:
                self._average_sparse(parameter)
            elif kind == 2:
                parameter.grad = _dense_gradient(parameter)
                batches.setdefault((parameter.dtype, parameter.device), []).append(parameter.grad)
        for grads in batches.values():
            flat = sum_ranks(
                torch.cat([g.reshape(-1) for g in grads]) / self.group.size, self.group
            )
            for grad, mean in zip(grads, flat.split([g.numel() for g in grads]), strict=True):
                grad.copy_(mean.view(grad.shape))

    def _average_sparse(self, parameter: Tensor) -> None:
        touched = parameter.new_zeros(len(parameter), dtype=torch.int32)
        if parameter.grad is not None:
            touched[parameter.grad._indices()[0]] = 1
        rows = self.group.all_reduce(touched).nonzero().view(-1)
        mean = sum_ranks(_dense_gradient(parameter)[rows] / self.group.size, self.group)
        parameter.grad = torch.sparse_coo_tensor(
            rows[None], mean, parameter.shape, check_invariants=False
        )


class _Shared(torch.autograd.Function):
    """`replicate`, for parameters of one model. Where it can, backward leaves the sum to its end.

    A gradient whose mean over the ranks is the true one will do until then, and a step then makes
    one all-reduce at any depth. It will not do for `autograd.grad`, for a graph of the gradient,
    for a hook, or for a parameter that has left the model.
    """

    @staticmethod
    def forward(ctx: Any, replicas: Replicas, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas, ctx.ids = replicas, set(map(id, parameters))
        ctx.check = same_backward(replicas.group)
        return tuple(p.detach() for p in parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        ctx.check()
        group = ctx.replicas.group
        accumulates = _compat.fills_every_grad() and not torch.is_grad_enabled()
        if group.ledger.any_has_hooks or not (accumulates and ctx.replicas.will_average(ctx.ids)):
            return None, *together(lambda grad: sum_ranks(grad, group), grads)
        ctx.replicas.unsummed |= ctx.ids
        return None, *(grad * group.size for grad in grads)


def replicate_all(tensors: Sequence[Tensor], group: Group) -> list[Tensor]:
    """Lets whole tensors enter work on divided ones, with as few all-reduces as can be."""
    if group.size == 1 or not torch.is_grad_enabled():
        return list(tensors)
    by_owner: dict[Replicas | None, list[Tensor]] = {}
    for x in tensors:
        if x.requires_grad:
            can_wait = x.dtype in (torch.float32, torch.float64)  # A half type could overflow.
            owner = _owner(x) if can_wait and _is_whole(x) else None
            by_owner.setdefault(owner if owner and owner.group is group else None, []).append(x)
    found: dict[int, Tensor] = {}
    for owner, learned in by_owner.items():
        if owner is None:
            shared = together(lambda x: replicate(x, group), learned)
        else:
            shared = _Shared.apply(owner, *learned)
        found.update(zip(map(id, learned), shared, strict=True))
    return [found.get(id(x), x) for x in tensors]


class _Member:
    """Enrols a module's parameters with its `Replicas`.

    The module holds it as an attribute, so a copied or unpickled module enrols again.
    """

    def __init__(
        self,
        replicas: Replicas,
        table: dict[str, Any],
        statistics: dict[str, Any],
        hooks: Sequence[dict[int, Any]] = (),
    ) -> None:
        self.replicas, self.table, self.statistics, self.hooks = replicas, table, statistics, hooks
        replicas.module_hooks += hooks
        replicas.tables.append(table)
        replicas.statistics.append(statistics)
        for parameter in table.values():
            replicas.own(parameter)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Member, (self.replicas, self.table, self.statistics, self.hooks)


def _replicas_of(module: Module) -> Replicas | None:
    return vars(module)[_MEMBER].replicas if _MEMBER in vars(module) else None


@cache
def watch_registrations() -> None:
    """Looks after parameters and modules that join a parallelized model later.

    A `reset_parameters` or a lazy layer may make new ones. torch has only global hooks for that.
    """

    def on_parameter(module: Module, name: str, parameter: Any) -> None:
        if replicas := _replicas_of(module):
            replicas.own(parameter)

    def on_module(module: Module, name: str, child: Any) -> None:
        if isinstance(module, DistributedDataParallel) and child is not None:
            _refuse_divided(child, module.parameters_to_ignore)
        if (replicas := _replicas_of(module)) and child is not None:
            replicas.manage(child)

    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)
    torch.nn.modules.module.register_module_module_registration_hook(on_module)


def _refuse_divided(model: Module, ignored: set[str]) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, NodeTensor) and name not in ignored:
            raise TypeError(
                f"DistributedDataParallel cannot hold '{name}', whose rows are divided among the "
                "ranks. Use pyg_neutron.parallelize alone: it averages the other gradients"
            )


def _is_whole(parameter: Tensor | None) -> bool:
    """Whether this is a plain `Parameter`, and not a `NodeTensor`, whose rows are divided."""
    return issubclass(type(parameter), Parameter)


def _kind(grad: Tensor | None) -> int:
    """0 for no gradient, 1 for a sparse one and 2 for a dense one. The ranks take the maximum."""
    return 0 if grad is None else 1 if grad.is_sparse else 2


def _places(tensors: Sequence[Tensor], ids: set[int]) -> list[int]:
    return [at for at, x in enumerate(tensors) if id(x) in ids]


def _dense_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()


def _shapes(tensors: Sequence[Tensor]) -> list[str]:
    return [f"{x.dtype}{list(x.shape)}" for x in tensors]


def _owner(parameter: Tensor) -> Replicas | None:
    owner = _owners.get(parameter)
    return owner and owner()


def _on_gradient(parameter: Tensor) -> None:
    if replicas := _owner(parameter):
        replicas.schedule()


def _behind(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The learned tensors among `tensors`, and the parameters that the others came from."""
    found = {id(x): x for x in tensors if _is_whole(x) or (x.is_leaf and x.requires_grad)}
    pending: list[Any] = [x.grad_fn for x in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
            if _is_whole(leaf := getattr(node, "variable", None)):
                found[id(leaf)] = node.variable
    return list(found.values())


def advise_on_tables(layer: Module, features: Sequence[Tensor]) -> None:
    """Warns if a layer's plain features come from a large table, which `NodeEmbedding` divides."""
    replicas = _replicas_of(layer)
    if replicas is None or replicas.group.size == 1 or "_saw_plain" in vars(layer):
        return
    if replicas.has_advised or not any(x.requires_grad for x in features):
        return
    vars(layer)["_saw_plain"] = True
    counts = {len(x) for x in features}
    for table in _behind(features):
        if table.dim() == 2 and len(table) in counts and table.nbytes >= LARGE_TABLE:
            replicas.has_advised = True
            warnings.warn(
                f"{type(layer).__name__} is fed by a plain table of shape {list(table.shape)}, so "
                "every rank repeats all the work. A pyg_neutron.NodeEmbedding in its place would "
                "divide the table and the layers",
                stacklevel=2,
            )
            return


def reconcile(name: str, tensors: Sequence[Tensor], group: Group) -> bool:
    """Looks into `tensors` that differ between ranks, and says whether they are equal now.

    Unequal parameters are the usual cause. Those of a parallelized model take rank 0's values,
    as is needed after `reset_parameters` or a lazy start under different seeds.
    """
    parameters = _behind(tensors)
    reports = group.share_object((_shapes(parameters), digests(parameters)))
    if any(shapes != reports[0][0] for shapes, _ in reports):
        return False
    owners = {}
    for at, parameter in enumerate(parameters):
        if ranks := [r for r, (_, found) in enumerate(reports) if found[at] != reports[0][1][at]]:
            if (owner := _owner(parameter)) is None:
                raise ValueError(
                    f"{name}: a parameter of shape {list(parameter.shape)} differs between rank 0 "
                    f"and rank {ranks[0]}. Call pyg_neutron.parallelize on the module that holds "
                    "it, or seed the ranks alike (torch.manual_seed) before you create it"
                )
            owners[id(owner)] = owner
    for owner in owners.values():
        owner.synchronize()
    with Agreement(group, name) as agreement:
        agreement.compare(*tensors)
    return agreement.alike
