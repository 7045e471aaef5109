"""Writes a `Data` to a store. If its rows are divided, rank 0 collects them block by block."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from ... import _compat
from ...data.attributes import Place, attributes, check_graphs, name_of, sizes_of
from ...distributed import ALONE, Group, Layout, collectives
from ...distributed.agreement import Agreement
from ...engine.placed import unplaced
from ...graph import Graph
from ...graph.forms import is_matrix
from ...graph.stored import edge_blocks
from ...storage import blocks_of
from ...storage.arrays import ranges
from ...tensor import NodeTensor, facts_of, layout_of, local_of
from ...tensor.access import in_ranges
from .texts import BLOCK, Texts
from .writer import StoreWriter

MANY_TEXTS = 256  # Longer lists of texts stay out of the manifest.


def save_data(
    data: Data | HeteroData,
    path: Any,
    memory_budget: Any = None,
    progress: bool = False,
    group: Group = ALONE,
) -> None:
    values = {at: in_ranges(unplaced(x)) for at, x in attributes(data).items()}
    failure = None
    with Agreement(group, "save") as agreement:
        check_graphs(data)
        store = StoreWriter(path, memory_budget, progress)
        divided = {at: x for at, x in values.items() if isinstance(x, NodeTensor)}
        for at, x in divided.items():
            agreement.require(facts_of(x, name_of(at)))
        blocks = {at: _collected(x, store.block_bytes) for at, x in divided.items()}
        steps = [
            partial(store.tensor, *at, blocks[at]) if at in blocks else _step(store, data, at, x)
            for at, x in values.items()
        ]
    if group.rank == 0:
        try:
            with store:
                for nodes in data.node_stores:
                    store.nodes(_compat.type_of(nodes), nodes.num_nodes or 0)
                for step in steps:
                    step()
        except Exception as error:
            failure = error
    for remaining in blocks.values() if group.size > 1 else ():
        for _ in remaining:  # Also after a failure, so that every rank gets to hear of it.
            pass
    with Agreement(group, "save"):
        if failure is not None:
            raise failure


def _step_rows(x: Tensor, nbytes: int) -> int:
    return max(1, nbytes // max(1, x.shape[1:].numel() * x.itemsize))


def _collected(x: NodeTensor, nbytes: int) -> Iterator[Tensor]:
    """Blocks of all rows on rank 0, and empty ones elsewhere."""
    group, step = layout_of(x).group, _step_rows(x, nbytes)
    own = blocks_of(local_of(x), step)
    nothing = torch.empty((0, *x.shape[1:]), dtype=x.dtype, device=x.device)

    def only(rank: int, count: int) -> Layout:
        return Layout(group, tuple(count * (other == rank) for other in range(group.size)))

    for rank, count in enumerate(layout_of(x).counts):
        for start, stop in ranges(count, step):
            block = next(own)[1] if rank == group.rank else nothing
            if rank > 0:
                block = collectives.move_rows(
                    block, only(rank, stop - start), only(0, stop - start)
                )
            yield block


def _step(store: StoreWriter, data: Any, place: Place, x: Any) -> Callable[[], None]:
    """How to write one attribute. One that cannot be written is refused before anything is."""
    kind, name = place
    if name == "edge_index" and isinstance(x, Tensor) and not is_matrix(x):
        size = sizes_of(data, _compat.store_of(data) if kind is None else data[kind])
        if isinstance(x, Graph) and x._topology.outside is not None:
            raise ValueError("A receptive field cannot be saved: its degrees are the whole graph's")
        if None not in size:
            return partial(store.edges, kind, size, edge_blocks(x, store.block_bytes // 16 + 1))
    if isinstance(x, Tensor) and x.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        return partial(store.sparse, kind, name, x)
    if isinstance(x, np.ndarray) and x.dtype.kind in "biufc":
        return partial(store.tensor, kind, name, [torch.from_numpy(x.copy())], "numpy")
    if isinstance(x, Tensor) and x.layout == torch.strided:
        rows = _step_rows(x, store.block_bytes)
        parts = (block for _, block in blocks_of(x, rows)) if x.dim() else [x.detach()]
        return partial(store.tensor, kind, name, parts)
    if isinstance(x, Texts):
        return partial(store.texts, kind, name, (x.block(*at) for at in ranges(len(x), BLOCK)))
    x = x.tolist() if isinstance(x, np.generic | np.ndarray) else x
    if isinstance(x, list) and len(x) > MANY_TEXTS and all(isinstance(item, str) for item in x):
        return partial(
            store.texts, kind, name, (_encoded(x[a:b]) for a, b in ranges(len(x), BLOCK))
        )
    if not _is_json(x):
        raise TypeError(
            f"{name_of(place)} is a {type(x).__name__} that cannot be saved. A store holds "
            "tensors, arrays, and numbers, texts, lists and dicts as JSON does"
        )
    return partial(store.value, kind, name, x)


def _is_json(x: Any) -> bool:
    if isinstance(x, dict):
        return all(isinstance(key, str) and _is_json(item) for key, item in x.items())
    if isinstance(x, list | tuple):
        return all(map(_is_json, x))
    return isinstance(x, str | int | float | None)


def _encoded(texts: list[str]) -> tuple[Tensor, Tensor]:
    parts = [text.encode() for text in texts]
    content = torch.from_numpy(np.frombuffer(b"".join(parts), np.uint8).copy())
    return torch.tensor([0, *map(len, parts)]).cumsum(0), content
