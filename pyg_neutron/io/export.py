"""`write_table`: per-node results, under the user's ids."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from .. import _compat
from ..data.attributes import ranks_of
from ..distributed import collectives
from ..distributed.agreement import Agreement
from ..storage.atomic import replacing
from ..storage.streamed import Reader, blocks_of, streams
from ..tensor import NodeTensor, facts_of, layout_of, local_of
from ..tensor.access import in_ranges

BLOCK_CELLS = 1 << 19
BLOCK_ROWS = 1 << 15  # An id takes far more memory than a number.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet takes for a formula, a number, a date or a truth value.
_REREAD = (
    r"(?is)^([\s=+\-@'].*|[\d.,:/%$() e+\-]*\d[\d.,:/%$() e+\-]*([ap]m)?|true|false"
    rf"|{_MONTH}[ ./\-]?\d[\d ,./\-]*|\d+[ ./\-]?{_MONTH}[\d ./\-]*)$"
)
_UNCHANGED = r"^(0|-?[1-9]\d{0,14}|[eE]\d+)$"  # A spreadsheet keeps 15 digits.


def guarded(ids: Any) -> Any:
    """Puts an apostrophe before the ids that a spreadsheet would run or change."""
    import pyarrow.compute as pc

    matches = [pc.match_substring_regex(ids, pattern) for pattern in (_REREAD, _UNCHANGED)]
    return pc.if_else(pc.and_not(*matches), pc.binary_join_element_wise("'", ids, ""), ids)


def unguarded(ids: Any) -> Any:
    """Undoes `guarded`."""
    import pyarrow.compute as pc

    if not pc.any(pc.starts_with(ids, "'")).as_py():
        return ids
    rest = pc.utf8_slice_codeunits(ids, 1)
    return pc.if_else(pc.equal(guarded(rest), ids), rest, ids)


def write_table(
    data: Any, path: str | os.PathLike[str], node_type: str | None = None, /, **columns: Any
) -> None:
    """Writes a row for each node: its id, then the given columns.

    Every rank must call this, and rank 0 writes. The file appears whole or not at all.

    Args:
        data: The graph. The ids are its `node_id`, or its `n_id`, or else the row numbers.
        path: A `.csv` or `.parquet` file.
        node_type: Which nodes of a heterogeneous graph.
        columns: Tensors, `NodeTensor`s, arrays or lists of texts. `score` of shape `[N, C]` gives
            `score_0`, `score_1` and so on.
    """
    path, groups = (
        Path(path),
        (layout_of(x).group for x in columns.values() if isinstance(x, NodeTensor)),
    )
    group = next(groups, None) or ranks_of(data)
    with ExitStack() as stack, torch.no_grad():
        with Agreement(group, "write_table") as agreement:
            columns = {name: _as_column(x) for name, x in columns.items()}
            nodes = _nodes(data, node_type)
            ids = nodes.get("node_id", nodes.get("n_id"))
            count, width = _check(nodes, ids, path, columns)
            agreement.require({"the columns": (count, width, *columns), "the node type": node_type})
            for name, x in columns.items():
                agreement.require(facts_of(x, repr(name)) if isinstance(x, NodeTensor) else {})
            if group.rank == 0:
                file = stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
        columns = {name: in_ranges(x) for name, x in columns.items()}
        step, writer = max(1, min(BLOCK_ROWS, BLOCK_CELLS // width)), None
        readers = {name: _reader(x, step) for name, x in columns.items()}
        for start in range(0, max(1, count), step):
            rows = slice(start, min(start + step, count))
            names = torch.arange(rows.start, rows.stop) if ids is None else _on_first(ids, rows)
            values = {name: _on_first(x, rows, readers[name]) for name, x in columns.items()}
            with Agreement(group, "write_table"):
                if group.rank == 0:
                    table = _table(names, values, path.suffix.lower() == ".csv")
                    writer = writer or stack.enter_context(_writer(file, path, table.schema))
                    writer.write_table(table)
        with Agreement(group, "write_table"):
            stack.close()


def _as_column(x: Any) -> Any:
    """A tensor, or a list of texts."""
    x = x.tolist() if isinstance(x, np.ndarray) and x.dtype.kind in "OU" else x
    is_texts = isinstance(x, Sequence) and len(x) > 0 and isinstance(x[0], str)
    return torch.from_numpy(np.array(x)) if isinstance(x, np.ndarray | list) and not is_texts else x


def _nodes(data: Any, node_type: str | None) -> Any:
    if not isinstance(data, HeteroData):
        return _compat.store_of(data)
    if node_type not in data.node_types:
        raise ValueError(
            f"write_table takes one of the node types {data.node_types} after the path, as in "
            f"data.write_table(path, {data.node_types[0]!r}, score=...) (got {node_type!r})"
        )
    return data[node_type]


def _check(data: Any, ids: Any, path: Path, columns: dict[str, Any]) -> tuple[int, int]:
    """The numbers of rows and of columns."""
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise ValueError(f"write_table writes .csv or .parquet (got '{path}')")
    if ids is not None and len(ids) != data.num_nodes:
        raise ValueError(
            f"{'node_id' if 'node_id' in data else 'n_id'} has {len(ids)} ids for {data.num_nodes} "
            "nodes. Whatever selects nodes must select their ids too"
        )
    if "id" in columns:
        raise ValueError("The column 'id' holds the nodes' ids. Choose another name")
    width = 1
    for name, x in columns.items():
        shape = (
            list(x.shape) if isinstance(x, Tensor) else [len(x)] if isinstance(x, Sequence) else []
        )
        if len(shape) not in (1, 2) or shape[0] != data.num_nodes:
            raise ValueError(
                f"{name!r} must have one or two axes, and a row for each of the {data.num_nodes} "
                f"nodes (got {shape or type(x).__name__})"
            )
        width += shape[-1] if len(shape) == 2 else 1
    return data.num_nodes, width


def _reader(x: Any, step: int) -> Reader | None:
    own = local_of(x).detach() if isinstance(x, NodeTensor) else None
    return Reader(block for _, block in blocks_of(own, step)) if streams(own) else None


def _on_first(x: Any, rows: slice, reader: Reader | None = None) -> Any:
    """These rows of `x`, on rank 0. A `reader` has given all before them."""
    if not isinstance(x, NodeTensor):
        return x[rows]
    layout, group = layout_of(x), layout_of(x).group
    bounds = np.clip(layout.bounds, rows.start, rows.stop)
    counts, nobody = np.diff(bounds).tolist(), [0] * group.size
    if reader is None:
        own = local_of(x).detach()[max(0, rows.start - layout.own.start) :][: counts[group.rank]]
    else:
        own = reader.take(counts[group.rank])
    if group.size == 1:
        return own
    receive = counts if group.rank == 0 else nobody
    return collectives.send_rows(own, group, receive, [len(own), *nobody[1:]])


def _table(ids: Any, values: dict[str, Any], for_csv: bool) -> Any:
    import pyarrow as pa

    ids = pa.array(ids.cpu().numpy()) if isinstance(ids, Tensor) else pa.array(list(ids))
    ids = ids.cast(pa.string()) if for_csv or pa.types.is_null(ids.type) else ids
    names, cells = ["id"], [guarded(ids) if for_csv else ids]
    for name, x in values.items():
        if not isinstance(x, Tensor):
            texts = pa.array(x, pa.string())
            names, cells = [*names, name], [*cells, guarded(texts) if for_csv else texts]
            continue
        x = x.detach().float() if x.is_floating_point() and x.itemsize < 4 else x.detach()
        width = x.shape[1:].numel()
        names += [name] if width == 1 else [f"{name}_{at}" for at in range(width)]
        cells += list(x.cpu().reshape(len(x), width).t().contiguous().numpy())
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Two columns would be called {twice[0]!r}. Choose another name for one")
    return pa.table(cells, names=guarded(pa.array(names)).tolist() if for_csv else names)


def _writer(file: Any, path: Path, schema: Any) -> Any:
    import pyarrow.csv
    import pyarrow.parquet

    is_csv = path.suffix.lower() == ".csv"
    return (pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter)(file, schema)
