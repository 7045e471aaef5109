"""Says what the columns of a table of edges hold."""

from __future__ import annotations

from itertools import combinations
from typing import NoReturn

from . import names
from .blocks import Table, warn
from .cells import SAMPLE_ROWS, counts_rows, is_whole, mostly
from .options import Source
from .roles import Columns, is_index

LOOKED_AT = 16  # The first columns, among which other ends are sought.


class EdgeColumns(Columns):
    """`source` and `target`, and any of `weight`, `relation`, `time` and `features`."""

    def __init__(self, table: Table, source: Source) -> None:
        super().__init__(table, source, ("source", "target", "weight"))
        if not {"source", "target"} <= self.roles.keys():
            self._find_ends()
        self.ends = self.roles["source"] + self.roles["target"]
        self._find_relation()
        self.find_time()
        is_triple = (table.names is None or not table.has_own_header) and len(table.sample) == 3
        if is_triple and "weight" not in self.settled and not self.asked:
            self.roles["weight"] = [at for at in self.free if table.kinds[at] == "number"]
        self.roles["features"] = [
            at
            for at in self.features()
            if names.plain(self.name(at)) not in ("id", "edgeid") or at in self.asked
        ]
        self.roles = {role: columns for role, columns in self.roles.items() if columns}
        for type_, at in zip((source.type or [None] * 3)[::2], self.ends, strict=True):
            source.options.end_names.add((type_, names.plain(self.name(at))))
        if source.type is None and not source.earlier:
            self._warn_of_two_types()

    def _find_ends(self) -> None:
        """The first columns are the ends, unless their names or values speak against it."""
        table, known = self.table, [role for role in ("source", "target") if role in self.roles]
        free = [at for at in self.free if not is_index(table, at)]
        needed = 2 - len(known)
        if len(free) < needed:
            what = "has one column" if table.sample else "has no rows"
            advice = ". Commas, tabs, semicolons, bars or spaces separate cells" * bool(
                table.sample
            )
            raise ValueError(f"{table.path} {what}, but edges need a source and a target{advice}")
        likely = [at for at in free[:LOOKED_AT] if self._may_be_end(at)]
        if len(free) == needed or len(likely) < needed or (not known and self._are_ends(*free[:2])):
            likely = free
        if known:
            (given,), other = self.roles[known[0]], "target" if known == ["source"] else "source"
            ends = [given, likely[0]] if other == "target" else [likely[0], given]
            if known[0] not in self.settled and len(likely) > 1 and given > likely[1]:
                self._refuse(f"only the {known[0]} has a name that says so", likely[:2])
        elif named := self._named_ends(free):
            ends = named
        else:
            ends = self._ordered(likely[:2])
            if len(free) > 2:
                self._check_labelled_matrix(ends)
                self._check_names(free, likely)
                self._check_values(free, likely)
        self.roles |= {"source": ends[:1], "target": ends[1:]}

    def _named_ends(self, free: list[int]) -> list[int]:
        """`src_node` and `dst_node` say so wherever they stand, unlike `from_city`."""
        sided = [
            at
            for at in free
            if names.side_of(self.name(at)) and names.is_about_nodes(self.name(at))
        ]
        is_pair = len(sided) == 2 and self._are_ends(*sided)
        is_rivalled = free[:2] != sided and self._are_ends(*free[:2])
        return self._ordered(sided) if is_pair and not is_rivalled else []

    def _may_be_end(self, at: int) -> bool:
        name = self.name(at)
        return not (name and (names.names_no_node(name) or names.names_relation(name)))

    def _ordered(self, ends: list[int]) -> list[int]:
        first, second = (names.side_of(self.name(at)) for at in ends)
        if first == second is not None:
            others = [at for at in self.free if names.side_of(self.name(at)) not in (first, None)]
            pair = [ends[0], *others, ends[1]][:2]
            problem = f"{self.name(ends[0])!r} and {self.name(ends[1])!r} name one end"
            self._refuse(problem, pair if first == "source" else pair[::-1])
        if first is second is None and (type_ := self.source.type) and type_[0] != type_[2]:
            sides = {names.plain(type_[0]): "source", names.plain(type_[2]): "target"}
            first, second = (sides.get(names.stem(self.name(at))) for at in ends)
        return ends[::-1] if first == "target" or second == "source" else ends

    def _are_ends(self, first: int, second: int) -> bool:
        return bool(self.table.names) and names.are_ends(self.name(first), self.name(second))

    def _check_names(self, free: list[int], likely: list[int]) -> None:
        first, second = likely[:2]
        if self._are_ends(first, second) or self.table.names is None:
            return
        for at in free[: free.index(second) + 1]:
            name = self.name(at)
            if not (self._may_be_end(at) or names.names_relation(name) or self.is_time(at)):
                pair = next((x for x in combinations(likely, 2) if self._are_ends(*x)), likely[:2])
                self._refuse(f"{name!r} may name the edge or its source", [*pair])
        for pair in combinations(likely[:LOOKED_AT], 2):
            about_nodes = all(names.may_name_nodes(self.name(at)) for at in pair)
            if self._are_ends(*pair) and (about_nodes or {*pair} & {first, second}):
                self._refuse("the first two columns may not be the ends", self._ordered([*pair]))
        ids = [at for at in likely if names.names_id(self.name(at))]
        is_key = len(set(self.table.sample[first])) == len(self.table.sample[first])
        if len(ids) > 1 and (ids[:2] != [first, second] or (len(ids) > 2 and is_key)):
            self._refuse("several columns hold ids", ids[1:3] if len(ids) > 2 else ids)

    def _check_values(self, free: list[int], likely: list[int]) -> None:
        table, (first, second) = self.table, likely[:2]
        if self._are_ends(first, second):
            return
        if table.names is None:
            self._check_shape()
        if len(likely) < 3:
            return
        one, two, three = (table.sample[at] for at in likely[:3])
        are_whole = [mostly(is_whole, cells) for cells in (one, two, three)]
        kinds = [table.kinds[at] for at in likely[:3]]
        for at in (0, 1):
            is_measure = kinds[at] == "date" or (kinds[at] == "number" and not are_whole[at])
            if is_measure and are_whole[1 - at] and are_whole[2] and not self.is_time(likely[2]):
                self._refuse(f"{table.title(likely[at])} holds no ids", [likely[1 - at], likely[2]])
        if self.is_time(first) and not self.is_time(second) and are_whole[1] == are_whole[2]:
            self._refuse(f"{table.title(first)} may hold times", likely[1:3])
        is_varied = len(set(three)) > len(set(two)) and are_whole[0] == are_whole[2]
        is_triple = {*one} & {*three} or (is_varied and kinds[0] == kinds[2])
        if kinds[1] == "text" and {*one}.isdisjoint(two) and is_triple:
            problem = f"{table.title(second)} may hold the relations of triples"
            self._refuse(problem, [first, likely[2]], relation=second)
        is_like = are_whole[1] == are_whole[2] and {*two} & {*three}
        if len(one) > 1 and counts_rows(one) and is_like:
            problem = f"{table.title(first)} may only count the rows"
            if table.names is not None:
                self._refuse(problem, likely[1:3])
            choice = self.source.how_to_choose(table, source=second, target=likely[2])
            warn(f"{table.path}: {problem}. It was read as the source. If it is not, pass {choice}")

    def _check_labelled_matrix(self, ends: list[int]) -> None:
        """Its columns are named as its rows are, or hold only zeros and ones."""
        table = self.table
        if table.names is None:
            return
        cells = {cell.removesuffix(".0") for at in ends for cell in table.sample[at]}
        is_square = is_index(table, 0) and table.sample[0][:2] == table.names[1:3]
        is_binary = cells <= {"0", "1"} and len(table.sample[0]) > 4 and len(table.sample) > 3
        if is_square or is_binary:
            self._refuse(
                "it may be an adjacency matrix, which SciPy can save as a sparse one", ends
            )

    def _check_shape(self) -> None:
        """An `edge_index` or an adjacency matrix is not a row for each edge."""
        table = self.table
        rows, width = table.rows or len(table.sample[0]), len(table.sample)
        is_matrix = {*table.sample[0], *table.sample[1]} <= {"0", "1", "0.0", "1.0"}
        is_whole_too = all(mostly(is_whole, cells) for cells in table.sample[:3])
        is_flat = rows <= width and (rows < SAMPLE_ROWS or is_matrix) and is_whole_too
        if not is_flat or (width == 3 and rows != 2) or (table.is_array and width == 3):
            return
        message = (
            f"{table.path} has {width} columns and few rows, so it may be an edge_index or an "
            "adjacency matrix. Save edge_index.T or a sparse matrix. If each row is an edge, pass "
            f"{self.source.how_to_choose(table, source=0, target=1)}"
        )
        if width > 3:
            raise ValueError(message)
        warn(message)

    def _refuse(self, problem: str, ends: list[int], **others: int) -> NoReturn:
        ends = [*ends, *(at for at in self.free if at not in ends)]
        choice = self.source.how_to_choose(self.table, source=ends[0], target=ends[1], **others)
        raise ValueError(f"{self.table.path}: {problem}. Choose the ends, as in {choice}")

    def _find_relation(self) -> None:
        """Numbers beside the ends are features, whatever their name."""
        for at in self.free if "relation" not in self.settled else ():
            is_between = min(self.ends) < at < max(self.ends)
            is_text, name = self.table.kinds[at] == "text", self.name(at)
            is_triple = is_between and is_text and len(self.table.sample) == 3
            is_triple &= len(name) < 2 or names.plain(name) in ("type", "label")
            is_named = names.names_relation(name) and (is_text or is_between)
            if (is_named or is_triple) and at not in self.asked:
                self.roles["relation"] = [at]
                return

    def _warn_of_two_types(self) -> None:
        """User 1 and item 1 would be one node."""
        first, second = (self.name(at) for at in self.ends)
        stems = [names.stem(first), names.stem(second)]
        is_named = all("id" in names.words(x) for x in (first, second)) or names.names_item(second)
        is_marked = any("bip" in line.split() for line in self.table.comments)  # As KONECT does.
        are_numbers = all(self.table.kinds[at] == "number" for at in self.ends)
        if are_numbers and ((is_named and all(stems) and stems[0] != stems[1]) or is_marked):
            source, target = stems if all(stems) and stems[0] != stems[1] else ("user", "item")
            warn(
                f"{self.table.path}: equal ids in the two ends were read as one node. If they are "
                f"of two types, pass node_types={(source, target)} (--node-types {source},{target})"
            )
