"""`FeatureSlicedData`: a PyG `Data` whose per-node tensors are divided among the ranks."""

from __future__ import annotations

import math
import os
import pickle
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch_geometric.data import Data, HeteroData

from .. import _compat
from ..distributed import Group, collectives
from ..distributed.agreement import Agreement
from ..distributed.routes import by_columns
from ..engine.divided import DividedGraph
from ..engine.transport import spread
from ..storage import Budget, parse_bytes
from ..tensor import NodeTensor, facts_of, group_of, layout_of, local_of
from ..tensor.access import in_ranges
from ..tensor.node_view import NodeView, on_axis
from ..tensor.workers import refuse_in_worker
from .attributes import (
    Place,
    attributes,
    batched_places,
    describe,
    filled,
    name_of,
    ranks_of,
)
from .budgeting import budget_of, with_budget
from .classes import also_of, emptied, pickled
from .dividing import check_division, with_divided_edges
from .partitions import Partition
from .reading import own_rows, read_values, to_device
from .receptive import receptive_field
from .transfer import receive_from


class _Stored:
    """The methods that `FeatureSlicedData` and `FeatureSlicedHeteroData` share."""

    def save(self: Any, path: str | os.PathLike[str]) -> None:
        """Writes the folder `path`, which `FeatureSlicedData.load` opens on any number of ranks.

        Every rank must call this, and rank 0 writes. A graph that was saved there earlier stays
        whole until the new one is complete.
        """
        from ..io.store import save_data

        budget = budget_of(self)
        save_data(self, path, budget and budget.total, group=ranks_of(self))

    def write_table(self, path: str | os.PathLike[str], **columns: Tensor) -> None:
        """Writes per-node tensors to a `.csv` or `.parquet` file, under the nodes' own ids.

        Every rank must call this, and rank 0 writes. The file appears whole or not at all.

        Args:
            path: The file. A graph with node types takes one of those after it.
            **columns: Tensors, arrays or lists of texts. A `[N, C]` tensor `score` gives
                `score_0`, `score_1` and so on.
        """
        from ..io.export import write_table

        write_table(self, path, **columns)


class FeatureSlicedData(_Stored, Data):
    """A `Data` whose per-node features and labels are `NodeTensor`s.

    Masks and index tensors are whole on every rank. So are the graph and its attributes, unless the
    edges are divided.
    """

    @classmethod
    def from_data(
        cls,
        data: Data | HeteroData | None,
        *,
        group: ProcessGroup | None = None,
        src: int | None = None,
        device: torch.device | str | int | None = None,
        memory_budget: int | str | None = None,
        divide_edges: bool = False,
        partition: Partition | None = None,
    ) -> FeatureSlicedData:
        """Keeps this rank's rows of `data`, which is left as it is.

        Every rank must call this; under torchrun it joins the process group. Ranks whose data
        differ get an error that names the attribute.

        Args:
            data: Any PyG `Data`. A `HeteroData` gives a `HeteroData`, with each node type divided.
                The result of a subclass or of a `Batch` is an instance of that class too.
            group: The process group, if not the default one.
            src: The rank, within the group, whose data counts. The others may pass `None`.
            device: Where to put the result. By default, tensors stay on the CPU or the GPU.
            memory_budget: See `load`. The graph and the features are copied to scratch files, so
                `data` can be dropped.
            divide_edges: Whether each rank keeps only the edges into its own nodes, and their
                attributes. Layers then run by the `rows` strategy.
            partition: With `divide_edges`, which nodes a rank gets: `"metis"`, a tensor of each
                node's rank, or a dict of those by node type. By default, it gets a range of nodes.
                Every rank must pass it, also with `src`.
        """
        ranks = Group.join(group)
        refuse_in_worker(ranks)
        with Agreement(ranks, "from_data") as agreement:
            budget = None if memory_budget is None else parse_bytes(memory_budget)
            agreement.require({"'src'": src, "'memory_budget'": budget})
            check_division(agreement, divide_edges, partition, budget)
            if src is not None and src not in range(ranks.size):
                raise ValueError(f"'src' must be a rank from 0 to {ranks.size - 1} (got {src})")
            held = attributes(data).values() if isinstance(data, Data | HeteroData) else ()
            if src is not None and group_of(*held).size > 1:
                raise ValueError("This data is on all ranks already, so leave out 'src'")
            values, divided = read_values(data, ranks) if src in (None, ranks.rank) else ({}, set())
            empty = emptied(data) if src in (None, ranks.rank) else None
            sent = pickled(empty) if src == ranks.rank and ranks.size > 1 else None
            batched = batched_places(data) if values and budget is None else {}
            values |= {at: values[at].movedim(axis, 0) for at, axis in batched.items()}
            divided |= set(batched)
            if src is None and ranks.size > 1:
                places = sorted(values, key=name_of)
                agreement.require({name_of(place): describe(values[place]) for place in places})
        originals = values if src is None else None
        if src is not None and ranks.size > 1:
            values = receive_from(src, values, divided, ranks)
            batched, sent = ranks.share_object((batched, sent))[src]
            empty = pickle.loads(sent) if empty is None else empty
        else:
            values = {
                at: own_rows(x, at, ranks) if at in divided else x for at, x in values.items()
            }

        for place, value in values.items():
            if place[1] == "x" and ranks.size > 1 and not isinstance(value, NodeTensor | NodeView):
                warnings.warn(
                    f"{name_of(place)} is not a dense tensor with a row for each node, so it stays "
                    "whole and every rank does all the work",
                    stacklevel=2,
                )
        # The budget and the division come first, since the whole data may not fit the device.
        if budget is not None:
            values = attributes(with_budget(cls._of(values), budget))
        if divide_edges:
            values = attributes(with_divided_edges(cls._of(values), ranks, partition, originals))
        values = to_device(values, device, ranks)
        values |= {at: on_axis(values[at], axis) for at, axis in batched.items()}
        sliced = FeatureSlicedHeteroData if isinstance(empty, HeteroData) else cls
        return filled(also_of(empty, sliced), values)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        memory_budget: int | str | None = None,
        group: ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        divide_edges: bool = False,
        partition: Partition | None = None,
    ) -> FeatureSlicedData:
        """Opens what `save` or `convert` wrote. Each rank checks and maps only its own rows.

        Every rank must call this; under torchrun it joins the process group.

        Args:
            path: The folder.
            memory_budget: What one rank may use on the device that computes, as bytes or as text
                like `"2GiB"`. The graph and the features then stream from their files.
            group: The process group, if not the default one.
            device: Where to compute. By default, on the CPU.
            divide_edges: As in `from_data`. A rank then reads only its own edges.
            partition: As in `from_data`. All edges then pass through each rank, block by block.
        """
        from ..io.store.loading import load_values

        ranks = Group.join(group)
        with Agreement(ranks, "load") as agreement:
            budget = None if memory_budget is None else Budget(parse_bytes(memory_budget))
            check_division(agreement, divide_edges, partition, budget)
        by_ranges = divide_edges and partition is None and ranks.size > 1 and budget is None
        values, counts = load_values(path, ranks, budget, by_ranges)
        out = cls._of(values, counts)
        for kind, count in counts.items():
            store = _compat.store_of(out) if kind is None else out[kind]
            if "x" not in store or len(store.x) != count:
                store.num_nodes = count
        out = with_divided_edges(out, ranks, partition, None) if divide_edges else out
        return cls._of(to_device(attributes(out), device, ranks), counts)

    @classmethod
    def _of(cls, values: dict[Place, Any], kinds: Iterable[Any] = ()) -> FeatureSlicedData:
        typed = any(kind is not None for kind in [*kinds, *(kind for kind, _ in values)])
        out = FeatureSlicedHeteroData() if typed else cls()
        for kind in kinds if typed else ():
            out.get_node_store(kind)  # Their order is that of the saved graph.
        return filled(out, values)

    def receptive_field(self, index: Any, num_hops: int) -> tuple[FeatureSlicedData, Tensor]:
        """The nodes and edges that can reach `index`, and the positions of `index` among them.

        A model of at most `num_hops` propagations gives the same rows there as on the whole graph,
        dropout on nodes included. A `DecoupledSequential` computes no others. `n_id` has the nodes'
        ids in the whole graph. Masks and splits keep only nodes of `index`. Every rank must call
        this.

        Args:
            index: Node ids, or a mask.
            num_hops: The number of propagations of the model.
        """
        values, positions = receptive_field(_undivided(self), index, num_hops, None)
        return self._of(values), positions

    def feature_slice(self) -> Tensor:
        """This rank's columns of `x`, for all nodes. Every rank must call it."""
        x = in_ranges(self.x)
        if not isinstance(x, NodeTensor):
            raise ValueError(f"data.x must be a NodeTensor (got {type(x).__name__})")
        group, width = layout_of(x).group, math.prod(x.shape[1:])
        with Agreement(group, "feature_slice") as agreement:
            agreement.require(facts_of(x, "data.x"))
        rows, local = layout_of(x), local_of(x).reshape(layout_of(x).count, width)
        columns = spread(local, by_columns(group.rank, rows.counts, range(group.size), 1), group)
        return collectives.release(columns, group)


class FeatureSlicedHeteroData(_Stored, HeteroData):
    """What `FeatureSlicedData.from_data` makes of a `HeteroData`."""

    def write_table(  # type: ignore[override]
        self, path: str | os.PathLike[str], node_type: str | None = None, **columns: Tensor
    ) -> None:
        """Like `FeatureSlicedData.write_table`, for the nodes of one type."""
        from ..io.export import write_table

        write_table(self, path, node_type, **columns)

    def receptive_field(self, index: Any, num_hops: int, node_type: str) -> tuple[Any, Tensor]:
        """Like `FeatureSlicedData.receptive_field`, for nodes of one type."""
        values, positions = receptive_field(_undivided(self), index, num_hops, node_type)
        return FeatureSlicedData._of(values, self.node_types), positions


def _undivided(data: Any) -> Any:
    """The data with the whole graph on every rank, if its edges were divided."""
    from .placing import place

    is_divided = any(isinstance(x, DividedGraph) for x in attributes(data).values())
    return place(data, None) if is_divided else data
