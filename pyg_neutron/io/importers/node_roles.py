"""Says what the columns of a table of nodes hold."""

from __future__ import annotations

from typing import NoReturn

from .blocks import Table, warn
from .cells import counts_rows, filled, is_padded, is_whole, mostly
from .names import MASKS, names_id, plain, stem
from .options import Source
from .roles import Columns, is_index

# A bit for each of `MASKS`.
SPLITS = {"train": 1, "training": 1, "val": 2, "valid": 2, "validation": 2, "test": 4, "none": 0}


class NodeColumns(Columns):
    """Any of `id`, `features`, `label`, `split`, `time` and `MASKS`."""

    def __init__(self, table: Table, source: Source) -> None:
        super().__init__(table, source, ("id", "label", "split", *MASKS))
        self.kind = kind = source.kind
        if "id" not in self.roles and "id" not in self.settled:
            # If the user named the ids of another table, values prove nothing.
            at = self._find_id(guess="id" not in source.chosen())
            self.roles["id"] = [] if at is None else [at]
        self._find_split()
        if kind in ("nodes", "features") and not table.is_array:
            self.find_time()
        if "label" not in self.roles and "label" not in self.settled:
            self._find_label()
        if kind in ("nodes", "features"):
            self.roles["features"] = self.features()
            self._warn_of_a_lone_number()
        self.roles = {role: columns for role, columns in self.roles.items() if columns}
        needed = {"nodes": {"id"}, "features": {"features"}, "labels": {"label"}}
        if not needed.get(kind, {"split", *MASKS}) & self.roles.keys():
            self._refuse_as_useless()

    def _of_kind(self, *kinds: str) -> list[int]:
        table = self.table
        rest = (at for at in self.free if not is_index(table, at) and at not in table.index)
        return [at for at in rest if table.kinds[at] in kinds]

    def _refuse_as_useless(self) -> None:
        table = self.table
        if not table.sample:
            raise ValueError(f"{table.path} has no rows")
        what = "ids" if self.kind == "nodes" else self.kind
        message = f"{table.path} has no column of {what}"
        if self.kind == "features" and (texts := self._of_kind("text")):
            message += (
                f": {table.title(texts[0])} holds text, or lists that differ in length. If it is a "
                f"category, pass {self.source.how_to('categories', table, texts[0])}"
            )
        raise ValueError(message)

    def _find_split(self) -> None:
        table = self.table
        if "split" not in self.settled and (table.names is None or self.kind == "splits"):
            for at in self._of_kind("text"):
                if mostly(lambda cell: cell.lower() in SPLITS, table.sample[at]):
                    self.roles.setdefault("split", [at])
        numbers = self._of_kind("number")
        if self.kind == "splits" and len(numbers) == 3 and table.names is None:
            self.roles |= {name: [at] for name, at in zip(MASKS, numbers, strict=True)}

    def _find_label(self) -> None:
        table, texts = self.table, self._of_kind("text", "date")
        if self.kind != "labels":
            texts = [at for at in texts if at not in self.asked and table.kinds[at] == "text"]
            self.roles["label"] = texts if len(texts) == 1 and table.names is None else []
            return
        numbers = self._of_kind("number", "list") or ([] if texts else self._of_kind("empty"))
        if self.kept:
            texts, numbers = ([at for at in x if at in self.kept] for x in (texts, numbers))
        if len(numbers) == 1:  # Beside it, text that mostly differs only describes the node.
            texts = [
                at
                for at in texts
                if len(set(table.sample[at])) < max(8, len(table.sample[at]) // 2)
            ]
        if len(texts) > 1 or (texts and numbers):
            first, second = sorted(texts + numbers)[:2]
            raise ValueError(
                f"{table.path}: both {table.title(first)} and {table.title(second)} may be the "
                f"label. Choose, as in {self.source.how_to_choose(table, label=second)}"
            )
        self.roles["label"] = texts or numbers
        cells = {cell for at in numbers for cell in filled(table.sample[at])}
        is_binary = {cell.lower().removesuffix(".0") for cell in cells} <= {
            "0",
            "1",
            "true",
            "false",
        }
        if len(numbers) > 1 and not (is_binary or self.kept or table.is_array):
            warn(
                f"{table.path}: all its {len(numbers)} columns of numbers were read as labels. To "
                f"take one, pass {self.source.how_to_choose(table, label=numbers[-1])}"
            )

    def _warn_of_a_lone_number(self) -> None:
        """Without a header, a label is told from the features only by its values."""
        table, columns = self.table, self.roles["features"]
        is_open = not (self.roles.get("label") or "label" in self.settled or self.asked)
        if table.names is not None or table.is_array or len(columns) < 2 or not is_open:
            return
        if any(x.kind == "labels" for x in self.source.options.sources):
            return
        *others, last = columns
        before = {cell for at in others[-8:] for cell in table.sample[at]}
        are_integers = all(cell.isdigit() for cell in table.sample[last])
        is_unlike = not any(map(str.isdigit, before)) or before <= {"0", "1"} < {
            *table.sample[last]
        }
        if are_integers and is_unlike:
            warn(
                f"{table.path}: the last column was read as a feature. If it is the label, pass "
                f"{self.source.how_to_choose(table, label=last)}"
            )

    def _find_id(self, guess: bool) -> int | None:
        table, kind, rest = self.table, self.kind, [x for x in self.free if x not in self.asked]
        if len(table.sample) == 1 or table.is_array:
            return rest[0] if rest and kind == "nodes" else None
        declared = [at for at in rest if at in table.index and not is_index(table, at)]
        if len(table.index) > 1 and declared:
            self._refuse_ids(declared[0], declared[-1] if declared[1:] else table.index[0])
        if declared:
            return declared[0]
        index = [at for at in rest if is_index(table, at) and any(table.sample[at])]
        rest = [at for at in rest if not is_index(table, at)]
        named = [at for at in rest if names_id(self.name(at))]
        keys = [at for at in named if self._differ(at)]
        if len(own := [at for at in keys if self._names_these_nodes(at)]) == 1:
            return own[0]
        if rest and not index:
            is_number = table.kinds[rest[0]] == "number"
            if keys and rest[0] not in named and is_number and self._like_ids(rest[0]):
                self._refuse_ids(keys[0], rest[0])
            is_pair = table.names is None and len(table.sample) == 2 and kind != "features"
            if (
                kind == "nodes"
                or rest[0] in named
                or is_pair
                or (guess and self._like_ids(rest[0]))
            ):
                return rest[0]
        is_spare = guess and (kind == "nodes" or len(table.sample) - len(index) > 1)
        rivals = [
            *keys,
            *(x for x in rest[:1] if is_spare and self._like_ids(x) and self._differ(x)),
        ]
        if not rivals or not table.names:
            return index[0] if index else None
        if rivals[:1] == named[:1] == rest[:1] and all(counts_rows(table.sample[x]) for x in index):
            return rest[0]
        self._refuse_ids(rivals[0], index[0] if index else None)

    def _names_these_nodes(self, at: int) -> bool:
        """Whether an end of the edges has this name, or the name is that of the node type."""
        name, type_ = self.name(at), self.source.type
        return (type_, plain(name)) in self.source.options.end_names or stem(name) == plain(
            type_ or "?"
        )

    def _refuse_ids(self, one: int, other: int | None) -> NoReturn:
        table = self.table
        title = "the row numbers" if other is None else table.title(other)
        title = "the index" if other is not None and is_index(table, other) else title
        choices = (self.source.how_to_choose(table, id=at) for at in (one, other))
        raise ValueError(
            f"{table.path}: the ids may be {table.title(one)} or {title}. Choose with "
            f"{' or '.join(choices)}"
        )

    def _differ(self, at: int) -> bool:
        return len(set(self.table.sample[at])) == len(self.table.sample[at])

    def _like_ids(self, at: int) -> bool:
        """Ids are text, or integers that mostly differ."""
        cells = self.table.sample[at]
        if self.table.kinds[at] in ("text", "date") or any(map(is_padded, cells)):
            return True
        is_varied = 4 * len(set(cells)) > 3 * len(cells)
        return self.table.kinds[at] == "number" and mostly(is_whole, cells) and is_varied
