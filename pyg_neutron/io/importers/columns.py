"""Opens a table, and says what its columns hold."""

from __future__ import annotations

import re
from pathlib import Path

from .binary import ArrayTable, Parquet
from .blocks import MISSING, Reading, Table, mostly, plain, whole
from .text import Text

MASKS = ("train_mask", "val_mask", "test_mask")
# A bit for each of `MASKS`.
SPLITS = {"train": 1, "training": 1, "val": 2, "valid": 2, "validation": 2, "test": 4, "none": 0}
_OTHER_FORMATS = (".npz", ".pt", ".pkl", ".xlsx", ".xls", ".zip", ".json", ".mtx", ".xz")


def is_text_file(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".parquet", ".pq")


def open_table(path: Path, kind: str, reading: Reading) -> Table:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ValueError(f"{path} is not a table that can be read. Save it as CSV, Parquet or .npy")
    if suffix == ".npy":
        return ArrayTable(path, reading, pairs=kind == "edges")
    return Text(path, reading, kind=kind) if is_text_file(path) else Parquet(path, reading)


def _by_name(table: Table, reading: Reading, roles: tuple[str, ...]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    names = table.names or []
    for at, name in enumerate(names):
        role = reading.role(name)
        is_coordinate = plain(name) == "y" and "x" in map(plain, names)
        if role in roles and (role in reading.columns or not is_coordinate):
            if role in found:
                raise ValueError(
                    f"{table.path}: both {names[found[role][0]]!r} and {name!r} may be the {role}. "
                    f"Choose with columns={{{role!r}: {name!r}}} (--column {role}={name})"
                )
            found[role] = [at]
    return found


def _others(table: Table, found: dict[str, list[int]]) -> list[int]:
    taken = {at for columns in found.values() for at in columns}
    return [at for at in range(len(table.sample)) if at not in taken]


def is_index(table: Table, at: int) -> bool:
    """Whether this is the column that pandas or R writes for the names of rows."""
    pattern = r"|Unnamed: 0(\.\d)?|__index_level_0__"
    return bool(table.names and re.fullmatch(pattern, table.names[at]))


def edge_columns(table: Table, reading: Reading) -> dict[str, list[int]]:
    """The columns of the `ends`, and of `edge_weight` and `edge_attr` if there are any."""
    found = _by_name(table, reading, ("source", "target", "weight"))
    rest = [at for at in _others(table, found) if not is_index(table, at)]
    names = table.names or [""] * len(table.sample)
    is_open = not {"source", "target"} <= found.keys()
    if is_open and len(rest) > 2 and reading.role(names[rest[0]]) == "id":
        raise ValueError(
            f"{table.path}: {names[rest[0]]!r} may name the edge or its source. Choose with "
            "columns={'source': ..., 'target': ...} (--column source=NAME)"
        )
    for role in ("source", "target"):
        if role not in found and not rest:
            what = "has no rows" if not table.sample else "has one column"
            raise ValueError(f"{table.path} {what}, but edges need a source and a target")
        found[role] = found.get(role) or [rest.pop(0)]
    rest = [at for at in rest if table.is_numeric(at) and plain(names[at]) not in ("id", "edgeid")]
    if table.names is None and len(table.sample) == 3:
        found["weight"], rest = rest, []
    out = {"edge_weight": found.get("weight"), "edge_attr": rest}
    return {"ends": found["source"] + found["target"]} | {k: x for k, x in out.items() if x}


def node_columns(table: Table, kind: str, reading: Reading) -> dict[str, list[int]]:
    """Those of `id`, `x`, `label`, `split` and `MASKS` that a table of this kind has."""
    found = _by_name(table, reading, ("id", "label", "split", *MASKS))
    rest = _others(table, found)
    if "id" not in found and reading.columns.get("id", "") is not None:
        ids = _id_column(table, rest, kind, guess="id" not in reading.columns)
        found |= {} if ids is None else {"id": [ids]}
    rest = [at for at in _others(table, found) if not is_index(table, at)]
    words = [at for at in rest if not table.is_numeric(at)]
    numbers = [at for at in rest if table.is_numeric(at)]
    for at in words if table.names is None or kind == "splits" else ():
        if mostly(lambda cell: cell.lower() in SPLITS, table.sample[at]):
            found.setdefault("split", [at])
    words = [at for at in words if [at] != found.get("split")]
    if "label" not in found and len(words) == 1 and (table.names is None or kind == "labels"):
        found["label"] = words if kind != "labels" or not numbers else numbers
    if kind == "labels" and numbers:
        found.setdefault("label", numbers)
    elif kind == "splits" and len(numbers) == 3 and table.names is None:
        found |= {name: [at] for name, at in zip(MASKS, numbers, strict=True)}
    elif kind in ("nodes", "features") and numbers:
        found["x"] = numbers
    needed = {"nodes": {"id"}, "features": {"x"}, "labels": {"label"}}.get(kind, {"split", *MASKS})
    if not needed & found.keys():
        raise ValueError(f"{table.path} has no {'column of ' + kind if table.sample else 'rows'}")
    return found


def _id_column(table: Table, rest: list[int], kind: str, guess: bool) -> int | None:
    """Without `guess`, as when the user named the ids of another table, values prove nothing."""
    if len(table.sample) == 1 or isinstance(table, ArrayTable):
        return rest[0] if rest and kind == "nodes" else None
    index = [at for at in rest if is_index(table, at) and any(table.sample[at])]
    rest = [at for at in rest if not is_index(table, at)]
    named = [at for at in rest if table.names and re.search(r"(?i)(^|[\W_])id$", table.names[at])]
    if rest and not index:
        is_pair = table.names is None and len(table.sample) == 2 and kind != "features"
        if kind == "nodes" or rest[0] in named or is_pair or (guess and _like_ids(table, rest[0])):
            return rest[0]
    is_spare = guess and (kind == "nodes" or len(table.sample) - len(index) > 1)
    rivals = [*named, *(at for at in rest[:1] if is_spare and _like_ids(table, at))]
    rivals = [at for at in rivals if len(set(table.sample[at])) == len(table.sample[at])]
    if not rivals or not table.names:
        return index[0] if index else None
    counts = [[str(start + n) for n in range(len(table.sample[0]))] for start in (0, 1)]
    if rivals[:1] == named[:1] == rest[:1] and all(table.sample[at] in counts for at in index):
        return rest[0]  # The index only counts the rows.
    name, other = table.names[rivals[0]], table.names[index[0]] if index else None
    raise ValueError(
        f"{table.path}: the ids may be {name!r} or the {'index' if index else 'row numbers'}. "
        f"Choose with columns={{'id': {name!r}}} or columns={{'id': {other!r}}} "
        f"(--column 'id={name}', --column 'id={other or ''}')"
    )


def _like_ids(table: Table, at: int) -> bool:
    """Ids are text, or integers that mostly differ."""
    cells = table.sample[at]
    is_text = not table.is_numeric(at) or are_texts(cells, padded_only=True)
    return is_text or (mostly(_is_whole, cells) and 4 * len(set(cells)) > 3 * len(cells))


def _is_whole(cell: str) -> bool:
    return whole(cell.removeprefix("'")) is not None


def are_texts(cells: list[str], padded_only: bool = False) -> bool:
    """Whether these ids must be kept as text, as `007` must."""
    padded = any(re.fullmatch(r"'?0\d+", cell) for cell in cells)
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    # A spreadsheet's `1.23457E+11` is a ruined integer, which is reported.
    is_integer = mostly(
        lambda cell: _is_whole(cell) or re.fullmatch(r"\d[.,]\d+E\+\d+", cell), filled
    )
    return padded or not (padded_only or is_integer)
