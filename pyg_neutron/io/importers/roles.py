"""The roles that columns have in tables of edges and of nodes alike."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from .blocks import Block, Table, warn
from .cells import filled, floats
from .names import names_time, plain
from .options import Source, find

Roles = dict[str, list[int]]  # The columns of each role.
EXACT_FEATURES = 2**24  # Beyond it, a float32 no longer tells neighbouring integers apart.
UNIX_TIMES = (7e8, 2.2e9)  # From 1992 to 2039, in seconds.


def is_index(table: Table, at: int) -> bool:
    """Whether this is the column that pandas or R writes for the names of rows."""
    pattern = r"|Unnamed: 0(\.\d)?|__index_level_\d__"
    return bool(table.names and re.fullmatch(pattern, table.names[at]))


class Columns:
    """Gives the columns of a table their roles. `free` are those that have none yet."""

    def __init__(self, table: Table, source: Source, usual: tuple[str, ...]) -> None:
        self.table, self.source = table, source
        self.settled = source.roles(table)
        self.roles: Roles = {role: [at] for role, at in self.settled.items() if at is not None}
        self.dropped = set(source.select("drop", table))
        self.kept = source.select("keep", table)
        self.categories = source.select("categories", table)
        self.asked = {*self.kept, *self.categories, *self._earlier_features()}
        self._find_by_name(usual)

    @property
    def free(self) -> list[int]:
        taken = self.dropped.union(*self.roles.values())
        return [at for at in range(len(self.table.sample)) if at not in taken]

    def name(self, at: int) -> str:
        return self.table.names[at] if self.table.names else ""

    def blocks(self, numbers: list[int]) -> Iterator[Block]:
        """The rows of the columns that have a role. The `numbers` are wanted only as a matrix."""
        used = {at for role, some in self.roles.items() if role != "other times" for at in some}
        blocks = self.table.blocks(sorted(used.difference(numbers)), numbers)
        return islice(blocks, 1 if self.table.reading.dry_run else None)

    def _earlier_features(self) -> list[int]:
        table, names = self.table, self.source.earlier.get("features", ())
        places = {name: at for at, name in enumerate(table.names or ())}
        if table.names is None:
            return [at for at in names if isinstance(at, int) and at < len(table.sample)]
        found = (places[x] if x in places else find(table, str(x), False) for x in names)
        return [at for at in found if at is not None]

    def _find_by_name(self, usual: tuple[str, ...]) -> None:
        has_x = "x" in map(plain, self.table.names or ())
        for at in self.free if self.table.names else ():
            role = self.source.role_of(self.name(at))
            if role not in usual or role in self.settled or (has_x and plain(self.name(at)) == "y"):
                continue
            if at in self.asked and (role != "label" or at not in self.categories):
                continue
            if role in self.roles:
                raise ValueError(
                    f"{self.table.path}: both {self.name(self.roles[role][0])!r} and "
                    f"{self.name(at)!r} may be the {role}. Choose, as in "
                    f"{self.source.how_to_choose(self.table, **{role: at})}"
                )
            self.roles[role] = [at]

    def is_time(self, at: int) -> bool:
        """Whether the column holds times that a feature would round. Small ones are features."""
        kind, is_named = self.table.kinds[at], names_time(self.name(at))
        if kind != "number" or at in self.asked:
            return kind == "date" and is_named and at not in self.asked
        values = floats(filled(self.table.sample[at]))
        if not values or is_named:
            return max(map(abs, values), default=0) >= EXACT_FEATURES
        low, high = UNIX_TIMES
        return any(low <= min(values) / x <= max(values) / x < high for x in (1, 1e3, 1e6, 1e9))

    def find_time(self) -> None:
        """The first column of times is `time`, and any others are left out."""
        if self.settled.get("time", 0) is None:
            return
        times = [at for at in self.free if self.is_time(at) and at not in self.table.index]
        if times and "time" not in self.roles:
            at = min(times, key=lambda at: not names_time(self.name(at)))
            self.roles["time"] = [at]
            if not names_time(self.name(at)):
                warn(
                    f"{self.table.path}: {self.table.title(at)} looks like Unix times, so it is "
                    "'time' and no feature. If it is none, pass "
                    f"{self.source.how_to_choose(self.table, time=None)}"
                )
        self.roles["other times"] = [at for at in times if [at] != self.roles["time"]]

    def features(self) -> list[int]:
        """The free columns of numbers, or those that were asked for."""
        table = self.table
        is_repeated = self.source.earlier.get("features") and not table.is_array
        if self.asked and (self.kept or is_repeated):
            return [at for at in self.free if at in self.asked]
        return [
            at
            for at in self.free
            if at in self.categories
            or (table.kinds[at] in ("number", "list") and not is_index(table, at))
            if at not in table.index
        ]

    def left_out(self) -> list[int]:
        """What has no role, and was not dropped by the user."""
        table, unused = self.table, self.free + self.roles.get("other times", [])
        return sorted(at for at in unused if not is_index(table, at) and not self._is_padding(at))

    def _is_padding(self, at: int) -> bool:
        return self.table.names is None and not any(self.table.sample[at])

    def warn_of_unused(self) -> None:
        known = set(self.source.earlier.get("left out", ()))
        unused = [at for at in self.left_out() if self.table.name(at) not in known]
        if not unused or self.kept:
            return
        table, advice = self.table, ""
        titles = [
            table.title(at) + " (empty in the first rows)" * (table.kinds[at] == "empty")
            for at in unused[:8]
        ]
        more = f" and {len(unused) - 8} more" if len(unused) > 8 else ""
        texts = [at for at in unused if table.kinds[at] == "text"]
        few = [at for at in texts if 2 * len(set(table.sample[at])) <= len(table.sample[at])]
        if few and self.source.kind not in ("labels", "splits") and not self.source.options.like:
            advice = f". To use a category, pass {self.source.how_to('categories', table, few[0])}"
        warn(f"{table.path}: left out {', '.join(titles)}{more}{advice}")

    def record(self) -> dict[str, object]:
        """What a later conversion needs, to read its own table in the same way."""
        table = self.table
        roles: dict[str, object] = {role: None for role, at in self.settled.items() if at is None}
        for role, columns in self.roles.items():
            if len(columns) == 1 and role not in ("features", "other times"):
                roles[role] = table.name(columns[0])
        features = [] if table.is_array else self.roles.get("features", [])
        return {
            "header": table.names and table.names[:2],
            "width": len(table.sample),
            "ends": [*self.roles["source"], *self.roles["target"]] if "source" in roles else None,
            "roles": roles,
            "features": [table.name(at) for at in features],
            "left out": [table.name(at) for at in (*self.left_out(), *sorted(self.dropped))][:256],
        }
