"""`Plan`."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch.distributed import ProcessGroup
from torch.nn import Module, ModuleList
from torch.nn.parameter import is_lazy

from ..data import FeatureSlicedData
from ..data.budgeting import budget_of, laid_out_in_files, with_budget
from ..data.placing import place
from ..data.sliced import FeatureSlicedHeteroData
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..nn.base import SWAPS
from ..nn.decoupled import DecoupledSequential
from ..tensor import NodeTensor, layout_of
from .cost import Load
from .hardware import Hardware


@dataclass(frozen=True, repr=False)
class Plan:
    """Who does what, and what it is predicted to cost. `make_plan` makes one; print it.

    Attributes:
        strategy: `"tensor"`, `"rows"`, `"grid"`, `"task"` or `"hybrid"`.
        grid: Under `"rows"` and `"grid"`, the numbers of row groups and of column blocks.
        world_size: The number of ranks.
        memory_budget: In bytes, for one rank.
        streams: Whether the graph and the features stream from files, to keep to the budget.
        hardware: The rates behind the predictions. `make_plan` takes them as `hardware`.
        time: Seconds for an epoch, or `None` if the model could not be estimated.
        memory: The peak bytes of each rank, its share of the data included.
        traffic: The bytes that each rank sends in an epoch.
    """

    world_size: int
    placement: Placement | None
    memory_budget: int | None
    streams: bool
    hardware: Hardware
    time: float | None
    _loads: tuple[Load, ...]
    _notes: tuple[str, ...]
    _model: dict[str, str | None] = field(compare=False)
    grid: tuple[int, int] | None = None

    @property
    def strategy(self) -> str:
        return title(self.placement, self.grid).split()[0]

    @property
    def memory(self) -> tuple[int, ...]:
        return tuple(load.memory for load in self._loads)

    @property
    def traffic(self) -> tuple[int, ...]:
        return tuple(load.sent for load in self._loads)

    def place(self, data: Any, *, group: ProcessGroup | None = None) -> Any:
        """The data laid out for this plan. Every rank must call it.

        The plan's budget replaces the data's. In memory, `"rows"` and `"grid"` divide the edges.

        Args:
            data: A PyG `Data` or `HeteroData`, or a `FeatureSlicedData`.
            group: The process group, if not that of `data` or the default one.
        """
        self._check_ranks(group_for(data, group))
        divided = isinstance(data, FeatureSlicedData | FeatureSlicedHeteroData)
        carried = divided and budget_of(data) is not None
        row_groups, is_tensor = self.grid[0] if self.grid else 1, self.strategy == "tensor"
        if not (self.memory_budget and (self.streams or (carried and is_tensor))):
            return place(data, self.placement, row_groups=row_groups, group=group)
        if divided:
            data = with_budget(data if carried else place(data, None), self.memory_budget)
        else:
            data = FeatureSlicedData.from_data(data, group=group, memory_budget=self.memory_budget)
        return laid_out_in_files(data, self.placement, row_groups)

    def _check(self, model: Module, group: Group) -> None:
        """Refuses another model or number of ranks. `parallelize` calls this on every rank."""
        self._check_ranks(group)
        with Agreement(group, "parallelize") as agreement:
            agreement.require({"the plan": (self.placement, self.grid, self.memory_budget)})
            options = [model, *model] if isinstance(model, ModuleList) else [model]
            if all(differences := [self._difference(outline(part)) for part in options]):
                raise ValueError(
                    f"This plan was made for another model: {differences[0]}. Call make_plan with "
                    "this one"
                )

    def _check_ranks(self, group: Group) -> None:
        if group.size != self.world_size:
            raise ValueError(
                f"This plan is for {self.world_size} rank(s), and the group has {group.size}. Call "
                f"make_plan with world_size={group.size}, or start {self.world_size} rank(s)"
            )

    def _difference(self, given: dict[str, str | None]) -> str | None:
        for name in {**self._model, **given}:
            pair = self._model.get(name, "missing"), given.get(name, "missing")
            if pair[0] != pair[1] and (None not in pair or "missing" in pair):
                planned, found = (text or "lazy" for text in pair)
                return f"{name} is {found} here, and {planned} in the plan"
        return None

    def _role(self, rank: int) -> str:
        if self.grid is not None:
            return "T and P by rows" if self.grid[1] == 1 else "T by rows, P by rows and columns"
        if not (placement := self.placement):
            return "T by rows, P by columns" if self.world_size > 1 else "T and P"
        if rank in placement.propagators:
            return "P" if self.streams else "P, holds the graph"
        return "T, holds the data" if rank in placement.holders and not self.streams else "T"

    def __repr__(self) -> str:
        time = "" if self.time is None else f": about {self.time:.3g} s an epoch"
        lines = [f"Plan for {self.world_size} rank(s), {title(self.placement, self.grid)}{time}"]
        rows = [["Ranks", "Tasks", "Busy", "Memory", "Sends"]]
        cells = [
            [self._role(rank), f"{load.busy:.3g} s", size_text(load.memory), size_text(load.sent)]
            for rank, load in enumerate(self._loads)
        ] or [[self._role(rank), "?", "?", "?"] for rank in range(self.world_size)]
        for row, run in groupby(range(self.world_size), cells.__getitem__):
            first, *rest = run
            rows.append([f"{first}-{rest[-1]}" if rest else str(first), *row])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._notes, f"Rates of a rank: {self.hardware}"])


def title(placement: Placement | None, grid: tuple[int, int] | None) -> str:
    if grid is not None:
        return "rows" if grid[1] == 1 else f"grid ({grid[0]} row groups, {grid[1]} column blocks)"
    if not (p := placement):
        return "tensor"
    parts = [f"{p.transform_ranks} T + {p.propagate_ranks} P"]
    parts += [f"{p.stages} stages"] * (p.stages > 1)
    parts += [f"{p.num_chunks} chunks" if p.pipeline else "no pipeline"]
    parts += [f"APPROXIMATE in {n} subgraphs" for n in [p.approximate_subgraphs] if n]
    return f"{p.strategy} ({', '.join(parts)})"


def size_text(size: float) -> str:
    power = max((n for n in range(5) if size >= 1024**n), default=0)
    return f"{size / 1024**power:,.{int(power > 0)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def group_for(data: Any, group: ProcessGroup | None) -> Group:
    """The given group, or else that of the data's `NodeTensor`s, or else the default one."""
    values = (x for store in getattr(data, "stores", ()) for x in store.values())
    found = next((layout_of(x).group for x in values if isinstance(x, NodeTensor)), None)
    return found if found and group is None else Group.join(group)


def outline(model: Module) -> dict[str, str | None]:
    """What tells models apart, before and after `parallelize`. A lazy shape is `None`."""
    originals = {ours: theirs for theirs, ours in SWAPS.items()}
    found: dict[str, str | None] = {}
    for name, module in model.named_modules():
        kind = originals.get(type(module), type(module)).__name__.removeprefix("Lazy")
        if isinstance(module, DecoupledSequential):
            kind += f"(reorder={module.reorder}, hops={module.hops}, recompute={module.recompute})"
        found[f"'{name}'" if name else "the model"] = f"a {kind}"
    for name, x in model.named_parameters():
        found[f"'{name}'"] = None if is_lazy(x) else f"of shape {list(x.shape)}"
    return found
