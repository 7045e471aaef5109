"""`make_plan`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup
from torch.nn import Module
from torch_geometric.data import Data, HeteroData

from ..data.attributes import attributes
from ..data.budgeting import budget_of
from ..data.dividing import is_receptive_field
from ..distributed import ALONE
from ..distributed.agreement import Agreement
from ..distributed.placement import Placement
from ..engine.divided import DividedGraph
from ..storage import format_bytes, parse_bytes
from ..storage.budget import smallest_budget
from .cost import Epoch, Grid, Load
from .division import Divisions
from .hardware import Hardware, probe
from .plan import Plan, group_for, outline, size_text, title
from .recorder import tensors_in
from .scheduling import schedule
from .streaming import least_room, streamed_loads
from .workload import Workload, from_sizes, read_workload

STRATEGIES = ("auto", "tensor", "task", "hybrid", "rows", "grid")
CHUNK_COUNTS = (4, 2, 8, 16)
MARGIN = 1.05  # Predictions are rough, so the simplest plan within this of the fastest wins.
MAX_RANKS = 1024


def make_plan(
    model: Module,
    data: Data | HeteroData | Mapping[str, int],
    *,
    strategy: str = "auto",
    world_size: int | None = None,
    memory_budget: int | str | None = None,
    transform_ranks: int | None = None,
    hardware: Hardware | Mapping[str, float] | None = None,
    group: ProcessGroup | None = None,
    propagate_ranks: int | None = None,
    stages: int | None = None,
    num_chunks: int | None = None,
    pipeline: bool | None = None,
    scores: str | None = None,
    approximate_subgraphs: int | None = None,
    grid: tuple[int, int] | None = None,
) -> Plan:
    """Chooses who does what, and predicts the time, memory and traffic of an epoch.

    Every rank must call this, and all get the same plan. A plan from sizes, or for another
    `world_size` than the group's, is made by the caller alone. The model, the data and the random
    state stay as they are.

    Args:
        model: Any model. A copy of it runs on tensors without values.
        data: Its data, or a dict of `num_nodes`, `num_edges` (directed) and `num_features`.
        strategy: `"tensor"`, `"rows"`, `"grid"`, `"task"` or `"hybrid"`. `"auto"` takes the fastest
            that fits, and never changes the model's result.
        world_size: The number of ranks. By default, the group's.
        memory_budget: For one rank, as bytes or text like `"2GiB"`. By default, the data's. What
            does not fit in memory streams from files.
        transform_ranks: How many ranks do T tasks. By default, the scheduling model decides.
        hardware: The rates of a rank, as a dict of `dense` (FLOP/s), `memory` and `exchange`
            (bytes/s), or another plan's `hardware`. By default, a probe measures them.
        group: The process group, if not that of `data` or the default one.
        propagate_ranks: How many ranks do P tasks. By default, all the others.
        stages: Into how many groups `"hybrid"` cuts each side.
        num_chunks: In how many pieces the nodes pass between T and P ranks.
        pipeline: With `False`, T and P ranks take turns.
        scores: How P ranks divide attention scores: by `"nodes"` or by `"channels"`.
        approximate_subgraphs: **Changes the result.** Each step shuffles the nodes into this many
            subgraphs, and drops the edges from a later one into an earlier one.
        grid: For `"grid"`, the numbers of row groups and of column blocks, whose product is that of
            the ranks. By default, the fastest.
    """
    options = {
        "transform_ranks": transform_ranks,
        "propagate_ranks": propagate_ranks,
        "stages": stages,
        "num_chunks": num_chunks,
        "pipeline": pipeline,
        "scores": scores,
        "approximate_subgraphs": approximate_subgraphs,
    }
    options = {name: value for name, value in options.items() if value is not None}
    sized = isinstance(data, Mapping)
    ranks = ALONE if sized and world_size is not None else group_for(data, group)
    size = ranks.size if world_size is None else world_size
    ranks = ranks if size == ranks.size and not sized else ALONE

    with Agreement(ranks, "make_plan") as agreement:
        _check(model, data, strategy, size, options)
        row_groups = _row_groups(strategy, size, options, grid)
        strategy = strategy if grid is None else "grid"
        carried = None if sized else budget_of(data)
        budget = None if carried is None else carried.total
        budget = budget if memory_budget is None else parse_bytes(memory_budget)
        rates = None if hardware is None else Hardware.stated(hardware)
        next(_placements(strategy, size, options, 1), None)  # Refuses bad sizes before the probe.
        work = read_workload(model, data := from_sizes(data) if isinstance(data, Mapping) else data)
        agreement.require(
            {"the options": (strategy, budget, rates, options, grid), **outline(model)}
        )
        agreement.require({"the data": f"{work.nodes} nodes and {work.edges} edges"})
    if rates is None:
        held = chain(model.parameters(), tensors_in(data.to_dict()))
        device = next((x.device for x in held if x.is_cuda), torch.device("cpu"))
        rates = probe(ranks, device, work.nodes, work.edges, budget)
        if ranks.size != size:
            work.notes.append("The rates are this process's, and that of exchanges is a guess.")

    is_divided = any(isinstance(x, DividedGraph) for x in attributes(data).values())
    suits_division = work.suits_division and not is_receptive_field(data)
    if strategy == "auto" and not (suits_division or is_divided):
        row_groups = []
    divisions = Divisions(work, data, size, is_together=ranks.size > 1 and bool(row_groups))
    with Agreement(ranks, "make_plan") as agreement:
        choices = [Choice.of(work, rates, size, None, Grid(n, divisions)) for n in row_groups]
        if not choices or (strategy == "auto" and not is_divided):
            placements = _placements(strategy, size, options, schedule(work, rates, size))
            first, *others = (Choice.of(work, rates, size, each) for each in placements)
            choices = [first, *choices, *others]
        if budget is not None and not is_divided:
            choices = _with_streaming(choices, work, rates, budget, carried is not None)
        best, notes = _choose(choices, strategy, budget) if work.steps else (choices[0], [])
        if best.needs > (budget or best.needs) and work.steps:
            raise ValueError(_too_small(best, work, size, budget or 0))
        agreement.require({"the plan": best.title})
    time, loads = (best.seconds, best.loads) if work.steps else (None, ())
    facts = (loads, (*work.notes, *notes), outline(model), best.grid)
    return Plan(size, best.placement, budget, best.streams, rates, time, *facts)


class Choice(NamedTuple):
    """A candidate plan, with its predicted cost."""

    placement: Placement | None
    seconds: float
    loads: tuple[Load, ...]
    needs: int  # The smallest budget that it fits in.
    resident: int  # The same, without streaming.
    streams: bool = False
    grid: tuple[int, int] | None = None

    @classmethod
    def of(
        cls,
        work: Workload,
        rates: Hardware,
        size: int,
        placement: Placement | None,
        grid: Grid | None = None,
    ) -> Choice:
        epoch = Epoch(work, rates, size, placement, grid)
        needs = smallest_budget(max(load.memory for load in epoch.loads))
        shape = None if grid is None else (grid.row_groups, size // grid.row_groups)
        return cls(placement, epoch.seconds, epoch.loads, needs, needs, grid=shape)

    @property
    def title(self) -> str:
        return title(self.placement, self.grid)

    def streamed(self, work: Workload, rates: Hardware, budget: int) -> Choice:
        size, placement = len(self.loads), self.placement
        placement = placement and replace(placement, pipeline=False)
        holders = placement.transform_ranks if placement else size
        loads = (
            streamed_loads(work, rates, size, placement, self.grid, budget) if work.steps else ()
        )
        needs = min(self.needs, smallest_budget(least_room(work, holders)))
        busy = [load.busy for load in loads or self.loads]
        seconds = busy[0] + busy[-1] if placement else max(busy)  # T and P ranks take turns.
        return Choice(
            placement, seconds, loads or self.loads, needs, self.resident, True, self.grid
        )


def _with_streaming(
    choices: list[Choice], work: Workload, rates: Hardware, budget: int, carried: bool
) -> list[Choice]:
    """Turns choices into their streaming forms, where the budget calls for it.

    `tensor` streams if the data has a budget already, or if it does not fit in memory. Other
    strategies stream only if they were asked for, and none of their choices fits.
    """
    first = choices[0]
    if first.placement is None and first.grid is None:
        must = carried or not work.steps or first.needs > budget
        return [first.streamed(work, rates, budget) if must else first, *choices[1:]]
    is_approximate = first.placement is not None and first.placement.approximate_subgraphs
    if is_approximate or not work.steps or any(choice.needs <= budget for choice in choices):
        return choices
    return [choice.streamed(work, rates, budget) for choice in choices]


def _row_groups(strategy: str, size: int, options: dict[str, Any], grid: Any) -> list[int]:
    """The numbers of row groups that the arguments allow, apart from 1, which is `tensor`."""
    fitting = [count for count in range(size, 0, -1) if size % count == 0]
    if grid is None and strategy == "grid":
        return fitting[1:-1] or fitting[:-1]
    if grid is None:
        return {"rows": fitting[:-1][:1], "auto": [] if options else fitting[:-1]}.get(strategy, [])
    if strategy not in ("auto", "grid") or options:
        raise ValueError("'grid' needs strategy='grid', and none of the options of 'task'")
    is_pair = isinstance(grid, tuple | list) and len(grid) == 2
    if not is_pair or not all(type(count) is int and count > 0 for count in grid):
        raise ValueError(
            f"'grid' is two positive integers, row groups and column blocks (got {grid!r})"
        )
    if grid[0] * grid[1] != size:
        nearest = min(
            fitting, key=lambda count: abs(count - grid[0]) + abs(size // count - grid[1])
        )
        raise ValueError(
            f"A grid of {grid[0]} by {grid[1]} takes {grid[0] * grid[1]} ranks, but there are "
            f"{size}. The nearest that works is grid=({nearest}, {size // nearest})"
        )
    return [grid[0]] * (grid[0] > 1)


def _check(model: Any, data: Any, strategy: str, size: Any, options: dict[str, Any]) -> None:
    if not isinstance(model, Module) or not isinstance(data, Data | HeteroData | Mapping):
        raise TypeError(
            "make_plan takes a torch.nn.Module, and a PyG Data or a dict of sizes (got "
            f"{type(model).__name__} and {type(data).__name__})"
        )
    if strategy not in STRATEGIES:
        raise ValueError(f"'strategy' must be one of {', '.join(STRATEGIES)} (got {strategy!r})")
    if type(size) is not int or not 1 <= size <= MAX_RANKS:
        raise ValueError(f"'world_size' must be from 1 to {MAX_RANKS} (got {size!r})")
    if strategy == "auto" and "approximate_subgraphs" in options:
        raise ValueError(
            "strategy='auto' never changes the result, and 'approximate_subgraphs' does. Name "
            "strategy='task' or 'hybrid'"
        )
    if strategy in ("tensor", "rows", "grid") and options:
        raise ValueError(
            f"'{next(iter(options))}' needs strategy='task' or 'hybrid': under '{strategy}', every "
            "rank does both T and P tasks"
        )


def _placements(
    strategy: str, size: int, options: dict[str, Any], scheduled: int
) -> Iterator[Placement | None]:
    """The placements that the arguments allow, those nearest to `scheduled` T ranks first.

    `None` stands for `tensor`.
    """
    if strategy in ("rows", "grid"):  # With one row group, they are `tensor`.
        strategy = "tensor"
    splits = sorted(range(1, max(2, size)), key=lambda count: abs(count - scheduled))
    if "transform_ranks" in options:
        splits = [options["transform_ranks"]]
    elif isinstance(count := options.get("propagate_ranks"), int):
        splits = [max(1, size - count)]
    elif strategy == "tensor" or (strategy == "auto" and "stages" not in options):
        yield None
        if strategy == "tensor" or size == 1:
            return
    if isinstance(stages := options.get("stages"), int) and stages > 0 and size % stages == 0:
        splits = [count for count in splits if count % stages == 0] or splits
    names = [strategy]
    if strategy == "auto":  # On two ranks they are the same.
        names = ["hybrid"] if "stages" in options else ["task", "hybrid"][: 1 + (size > 2)]
    counts = [options["num_chunks"]] if "num_chunks" in options else CHUNK_COUNTS
    for split, name, chunks in product(splits[:16], names, counts):
        settings = {**options, "transform_ranks": split, "num_chunks": chunks}
        yield Placement(size, strategy=name, **settings)


def _choose(choices: list[Choice], strategy: str, budget: int | None) -> tuple[Choice, list[str]]:
    """The fastest that fits or, if none does, the smallest."""
    fitting = [choice for choice in choices if budget is None or choice.needs <= budget]
    if not fitting:
        return min(choices, key=lambda choice: choice.needs), []
    first = None if fitting[0].streams else fitting[0].placement
    if strategy != "auto" and first:  # In a pipeline, the scheduled split stands.
        fitting = [
            x for x in fitting if x.placement and x.placement.transformers == first.transformers
        ]
    fastest = min(choice.seconds for choice in fitting)
    best = next(choice for choice in fitting if choice.seconds <= MARGIN * fastest)
    notes = []
    if best.streams:
        notes.append(
            f"It streams from files within {format_bytes(budget or 0)} for a rank, so the time is "
            f"rough. In memory it would need {format_bytes(best.resident)}."
        )
    elif budget is not None:
        notes.append(f"It fits in memory, in the budget of {format_bytes(budget)} for a rank.")
    if rivals := [choice for choice in choices if _family(choice) != _family(best)]:
        rival = min(rivals, key=lambda choice: choice.seconds)
        memory = size_text(max(load.memory for load in rival.loads))
        notes.append(f"Beside it: {rival.title}, {rival.seconds:.3g} s and {memory}.")
    return best, notes


def _family(choice: Choice) -> tuple[bool, bool]:
    return choice.placement is None, choice.grid is None


def _too_small(least: Choice, work: Workload, size: int, budget: int) -> str:
    counts = [size, *(2**power for power in range(size.bit_length(), MAX_RANKS.bit_length()))]
    count = next((n for n in counts if smallest_budget(least_room(work, n)) <= budget), None)
    return (
        f"No plan for {size} rank(s) fits in {format_bytes(budget)}. The smallest is "
        f"{least.title}, with a memory budget of "
        f"'{format_bytes(least.needs)}'. "
    ) + (f"Streaming under 'tensor' fits on {count} rank(s)" if count else "No more ranks would do")
