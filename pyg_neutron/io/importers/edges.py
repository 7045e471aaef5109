"""The edges of one type, from their table."""

from __future__ import annotations

from typing import Any

import numpy as np

from .blocks import Block, warn
from .cells import is_whole, mostly
from .edge_roles import EdgeColumns
from .edge_spool import EdgeSpool
from .features import Features
from .ids import Ids, Positions
from .spool import Spool
from .times import Times
from .vocabulary import Vocabulary

MAX_RELATIONS = 1 << 16
SHOWN = 3  # The first edges, for the summary.


class EdgeTable:
    def __init__(self, columns: EdgeColumns, time_name: str) -> None:
        self.columns, self.table, self.roles = columns, columns.table, columns.roles
        source, table, roles = columns.source, self.table, self.roles
        self.type, self.spool, self.time_name = source.type, EdgeSpool(table.reading), time_name
        self.end_types = (None, None) if self.type is None else (self.type[0], self.type[2])
        self.earlier = (source.options.like or {}).get("edges", {}).get(source.names[0], {})
        if table.size and table.size[0] != table.size[1] and len(set(self.end_types)) == 1:
            raise ValueError(
                f"{table.path} is a matrix of {table.size[0]} by {table.size[1]}, so its rows and "
                "columns are two types of nodes. Pass node_types=('user', 'item') (--node-types "
                "user,item)"
            )
        self.features = self.times = self.relations = None
        if "weight" in roles:
            self._attribute("edge_weight", np.float32)
        if "features" in roles:
            self.features = Features(columns, self.earlier.get("edge_attr"))
            self._attribute("edge_attr", self.features.dtype, self.features.encode)
        if "time" in roles:
            self.times = Times(columns)
            self._attribute(time_name, self.times.dtype, self.times.finish)
        if "relation" in roles:
            (at,), names = roles["relation"], self.earlier.get("relation_names")
            if names or at in table.texts or not mostly(is_whole, table.sample[at]):
                problem = f"is past the limit of {MAX_RELATIONS} relations. {self._no_relation}"
                self.relations = Vocabulary(MAX_RELATIONS, problem, names or ())
            self._attribute("edge_type", np.int64, self._numbered)
        self.first: list[str] = []

    def _attribute(self, name: str, dtype: Any, finisher: Any = iter) -> None:
        self.spool.attributes[name] = Spool(self.table.reading, dtype)
        self.spool.finishers[name] = finisher

    @property
    def _no_relation(self) -> str:
        choice = self.columns.source.how_to_choose(self.table, relation=None)
        return f"If the column holds none, pass {choice}"

    def _numbered(self, blocks: Any) -> Any:
        return map(self.relations.numbers().take, blocks) if self.relations else blocks

    def read(self, sources: Ids | Positions, targets: Ids | Positions) -> None:
        ends, spools = self.columns.ends, self.spool.attributes
        numbers = self.features.numbers if self.features else []
        for block in self.columns.blocks(numbers):
            if sources is targets:
                self.spool.pairs.append(sources.find(block, ends))
            else:
                self.spool.pairs.append(
                    np.hstack([sources.find(block, ends[:1]), targets.find(block, ends[1:])])
                )
            if "weight" in self.roles:
                advice = ". Remove the row, or leave the weights out (--column weight=)"
                weights = block.numbers(self.roles["weight"], np.float32, advice)
                spools["edge_weight"].append(weights.reshape(len(block)))
            if self.features:
                spools["edge_attr"].append(self.features.read(block))
            if self.times:
                spools[self.time_name].append(self.times.read(block))
            if "relation" in self.roles:
                spools["edge_type"].append(self._relations(block, *self.roles["relation"]))
            self.first = self.first or self._shown(block)
        self.count = self.spool.pairs.rows
        if not self.count:
            raise ValueError(f"{self.table.path} has no rows")
        if self.features:
            self.features.check()

    def _relations(self, block: Block, at: int) -> np.ndarray:
        if self.relations:
            out = self.relations.encode(block, at, block.texts(at))
        else:
            out = block.integers(at, f". {self._no_relation}")
        block.check(out < 0, at, f"is no relation. {self._no_relation}")
        return out

    def _shown(self, block: Block) -> list[str]:
        sources, targets = (block.texts(at)[:SHOWN].tolist() for at in self.columns.ends)
        arrows = ["->"] * len(sources)
        for at in self.roles.get("relation", ()):
            arrows = [f"-{name}->" for name in block.texts(at)[:SHOWN].tolist()]
        return [" ".join(edge) for edge in zip(sources, arrows, targets, strict=True)]

    def warn_of_counts(self, nodes: int) -> None:
        """Many files begin with the numbers of nodes and of edges."""
        first = [self.table.sample[at][0] for at in self.columns.ends]
        is_counts = first[1] == str(self.count - 1) and first[0] in map(
            str, range(nodes - 2, nodes + 1)
        )
        if is_counts and self.table.names is None and not self.table.is_typed and self.count > 4:
            warn(
                f"{self.table.path}: the first row was read as an edge. If it counts the nodes and "
                "the edges, put # before it"
            )

    def record(self) -> dict[str, Any]:
        return {
            "edge_attr": self.features and self.features.record(),
            "relation_names": self.relations and self.relations.names,
        }
