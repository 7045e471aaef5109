"""Partitions of the nodes: the user's, checked, or those of METIS."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..distributed import Group
from ..distributed.agreement import Agreement
from ..engine.shards import BLOCK
from ..graph.forms import INTEGERS
from ..graph.stored import edge_blocks
from ..kernels.digest import digest
from .attributes import usable_graphs

Partition = str | Tensor | Mapping[str, Tensor]


def owners_of(data: Any, partition: Partition, group: Group) -> dict[str | None, Tensor]:
    """The rank of each node, for the node types that the partition covers."""
    counts = _node_counts(data)
    with Agreement(group, "partition") as agreement:
        if isinstance(partition, str):
            _check_name(partition)
            owners = {kind: torch.zeros(count, dtype=torch.int64) for kind, count in counts.items()}
            agreement.require({"the partition": partition})
            if group.rank == 0 and group.size > 1:
                owners = by_metis(data, group.size)
        else:
            owners = _checked(partition, counts, group.size)
            agreement.require({"the partition": [(kind, digest(x)) for kind, x in owners.items()]})
    if isinstance(partition, str):
        return {kind: group.broadcast(x, 0) for kind, x in owners.items()}
    return owners


def _node_counts(data: Any) -> dict[str | None, int]:
    return {_compat.type_of(store): store.num_nodes or 0 for store in data.node_stores}


def _check_name(name: str) -> None:
    if name != "metis":
        raise ValueError(f"'partition' is 'metis', or a tensor of each node's rank (got {name!r})")
    if find_spec("pymetis") is None:
        raise ValueError(
            "partition='metis' needs pymetis: pip install pymetis. Or pass a tensor of each "
            "node's rank, or no partition for ranges of nodes with equal numbers of edges"
        )


def _checked(partition: Any, counts: dict[Any, int], size: int) -> dict[str | None, Tensor]:
    given = dict(partition) if isinstance(partition, Mapping) else {None: partition}
    if not given or not given.keys() <= counts.keys():
        form = "one tensor" if None in counts else f"a dict with keys among {list(counts)}"
        raise ValueError(f"'partition' must be {form} for this graph (got keys {list(given)})")
    owners = {}
    for kind in (kind for kind in counts if kind in given):
        name, x = "'partition'" if kind is None else f"partition[{kind!r}]", given[kind]
        try:
            x = torch.as_tensor(x.full() if hasattr(x, "full") else x).cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} must have an integer rank for each of the {counts[kind]} nodes, and not "
                f"a list of parts or of names (got a {type(x).__name__})"
            ) from error
        if x.dtype not in INTEGERS or x.shape != (counts[kind],):
            raise ValueError(
                f"{name} must have an integer rank for each of the {counts[kind]} nodes (got "
                f"{x.dtype} of shape {list(x.shape)})"
            )
        owners[kind] = x = x.long()
        if len(bad := ((x < 0) | (x >= size)).nonzero()):
            parts = int(x.max()) + 1
            advice = f"Start {parts} ranks, or join the parts: partition * {size} // {parts}"
            raise ValueError(
                f"{name} puts node {int(bad[0])} on rank {int(x[bad[0]])}, but the ranks are 0 to "
                f"{size - 1}" + (f". {advice}" if int(x.min()) >= 0 else "")
            )
    return owners


def by_metis(data: Any, size: int) -> dict[str | None, Tensor]:
    """Each node's rank, by node type, from one METIS partition of all types together.

    The parts have about equal numbers of incoming edges.
    """
    import pymetis

    counts = _node_counts(data)
    first = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
    total = sum(counts.values())
    if total <= size:
        return dict(zip(counts, torch.arange(total).split(list(counts.values())), strict=True))
    costs, keys = torch.ones(total, dtype=torch.int64), [torch.empty(0, dtype=torch.int64)]
    for store, (sources, targets) in usable_graphs(data):
        for block in edge_blocks(store.edge_index, BLOCK):
            source = block[0].cpu().long() + first[sources]
            target = block[1].cpu().long() + first[targets]
            costs += torch.bincount(target, minlength=total)
            # METIS takes each edge in both directions, once, and no loops.
            keys += [(a * total + b)[a != b] for a, b in ((source, target), (target, source))]
    pairs = torch.cat(keys).unique()
    starts = torch.searchsorted(pairs, torch.arange(total + 1) * total)
    adjacency = pymetis.CSRAdjacency(starts.numpy(), (pairs % total).numpy())
    owners = pymetis.part_graph(size, adjacency, vweights=costs.numpy()).vertex_part
    return dict(zip(counts, torch.tensor(list(owners)).split(list(counts.values())), strict=True))
