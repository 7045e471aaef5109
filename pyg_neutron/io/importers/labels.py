"""Reads labels: classes that have names, or numbers."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..store import StoreWriter
from .blocks import Block, warn
from .cells import MISSING, SAMPLE_ROWS, filled, floats, is_integer, is_number, is_padded
from .roles import Columns
from .spool import Spool, label_blocks, tensors
from .vocabulary import Vocabulary

MAX_CLASSES = 1 << 16


class Labels:
    """`earlier` has the names of classes that keep their numbers."""

    def __init__(self, columns: Columns, earlier: list[str] | None) -> None:
        self.table, self.source = columns.table, columns.source
        self.columns = columns.roles["label"]
        table, first = self.table, self.columns[0]
        self.y = Spool(table.reading, np.float64, (1,))
        self.other = f"If it is no label, pass {self.source.how_to_choose(table, label=None)}"
        self.as_classes = self.source.how_to("categories", table, first)
        problem = f"is past the limit of {MAX_CLASSES} classes. {self.other}"
        self.classes = Vocabulary(MAX_CLASSES, problem, earlier or ())
        given = self.source.options.missing_labels
        self.gaps = MISSING if given is None else ("", *map(str.lower, given))
        self.guessed: set[str] = set()  # The words that were taken for no label.
        self.spellings: dict[float, str] = {}
        self.counts: Counter[float] | None = Counter()  # `None` if the labels are no classes.
        self.labelled, self.lowest, self.has_warned = 0, np.inf, False
        self.is_numeric: bool | None = None  # It stays open while all labels are missing.
        if self.columns[1:] or table.kinds[first] == "list":
            self.is_numeric, self.counts = True, None
        elif earlier or first in columns.categories:
            self.is_numeric = False
        elif cells := filled(table.sample[first]):
            self.is_numeric = table.kinds[first] == "number" and self._are_numbers(cells)

    def _are_numbers(self, cells: list[str]) -> bool:
        """`01` beside `1` is another class, and so is `1.1` in a column that is declared text."""
        if 2 * sum(map(is_number, cells)) < len(cells):
            return False
        spelled = {cell.removesuffix(".0") for cell in cells if floats([cell])}
        collide = len(spelled) > len(set(floats(list(spelled))))
        if self.columns[0] not in self.table.texts:
            return not (collide and any(map(is_padded, cells)))
        are_measures = len(cells) >= 20 and 2 * len(spelled) > len(cells) and not collide
        return are_measures or all(map(is_integer, cells))

    def read(self, block: Block) -> None:
        at = self.columns[0]
        if self.is_numeric is None:
            cells = block.texts(at)
            cells = cells.filter(pc.invert(pc.is_in(pc.utf8_lower(cells), pa.array(self.gaps))))
            self.is_numeric = (
                self._are_numbers(cells[:SAMPLE_ROWS].tolist()) if len(cells) else None
            )
        y = self._numbers(block) if self.is_numeric else self._classes(block)
        self.y.append(y)
        known = y[~np.isnan(y).reshape(len(y), -1).any(1)]
        if self.counts is not None and (known == known.round()).all():
            values, counts = np.unique(known[known >= 0], return_counts=True)
            self.counts.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))
            self.counts = self.counts if len(self.counts) <= MAX_CLASSES else None
        else:
            self.counts = None
        self.labelled += len(known)
        self.lowest = known.min(initial=self.lowest)

    def _numbers(self, block: Block) -> np.ndarray:
        at, given = self.columns[0], self.source.options.missing_labels
        if self.columns[1:] or not block.is_text(at):
            out = block.numbers(self.columns, np.float64, gaps=None)
        else:
            cells = block.texts(at)
            is_gap = pc.is_in(pc.utf8_lower(cells), pa.array(self.gaps))
            block.columns[at] = pc.if_else(is_gap, "nan", cells)
            try:
                out = block.numbers(self.columns, np.float64, gaps=None)
            except ValueError as error:
                raise ValueError(
                    f"{error}. If it means no label, pass it in missing_labels (--missing-label). "
                    f"If the labels are classes, pass {self.as_classes}"
                ) from None
            if len(self.spellings) < MAX_CLASSES:
                self._check_spellings(block, pc.unique(block.columns[at]).tolist())
        return np.where(np.isin(out, floats(given)), np.nan, out) if given else out

    def _check_spellings(self, block: Block, cells: list[str]) -> None:
        """Refuses two texts for one number if the file declares them as text, and else warns."""
        for cell in (cell for cell in cells[:MAX_CLASSES] if floats([cell])):
            other = self.spellings.setdefault(float(cell), cell)
            if other.removesuffix(".0") != cell.removesuffix(".0") and not self.has_warned:
                message = (
                    f"{self.table.path}: the labels {other!r} and {cell!r} are the same number. If "
                    f"they are two classes, pass {self.as_classes}"
                )
                if block.is_typed:
                    raise ValueError(message)
                warn(message)
                self.has_warned = True

    def _classes(self, block: Block) -> np.ndarray:
        cells = block.texts(self.columns[0])
        if self.gaps is MISSING:
            self.guessed |= {x for x in pc.unique(cells).tolist() if x and x.lower() in MISSING}
        codes = self.classes.encode(block, self.columns[0], cells, self.gaps)
        return np.where(codes < 0, np.nan, codes)[:, None]

    def check(self) -> None:
        """Warns of what looks wrong once all labels have been read."""
        if self.classes.codes and self.guessed:
            self._check_gaps()
        self.classes.warn_of_twins(self.table, self.columns[0])
        count = len(self.counts or ())
        are_many = count == self.labelled > 2 or (count > 50 and 2 * count > self.labelled)
        if are_many and self.classes.codes:
            warn(
                f"{self.table.path}: {self.table.title(self.columns[0])} has {count:,} classes for "
                f"{self.labelled:,} nodes, so it may hold their names. {self.other}"
            )

    def _check_gaps(self) -> None:
        """`NA` is R's missing value, and also North America and Namibia."""
        word = min(self.guessed)
        message = (
            f"{self.table.path}: the label {word!r} may be a class, or mean that there is none. "
            f"Pass missing_labels=[] or missing_labels=[{word!r}] (--missing-label=, "
            f"--missing-label={word})"
        )
        if word == "NA" and any(re.fullmatch("[A-Z]{2}", name) for name in self.classes.codes):
            raise ValueError(message)
        warn(f"{message}. It was read as no label")

    def gap_value(self, nodes: int) -> float | None:
        """What the unlabelled ones among `nodes` get, if there are any and all labels are whole."""
        if self.labelled == nodes:
            return None
        return -1 if self.y.shape == (1,) and self.lowest >= -1 else np.nan

    def write(self, store: StoreWriter, kind: Any, rows: np.ndarray | None) -> None:
        labels = label_blocks(
            self.y, rows, self.gap_value(self.y.rows if rows is None else len(rows))
        )
        if self.classes.codes:
            numbers = self.classes.numbers()
            labels = (numbers[y] for y in labels)
            store.value(kind, "class_names", self.classes.names)
        store.tensor(kind, "y", tensors(y[:, 0] if y.shape[1] == 1 else y for y in labels))

    def summary(self, nodes: int) -> str:
        if self.counts is None:
            return f"{self.y.shape[0]} number(s) as the label, {nodes - self.labelled:,} unlabelled"
        names = list(self.classes.codes)
        sizes = [
            f"{names[int(code)] if names else int(code)}: {count:,}"
            for code, count in self.counts.most_common(5)
        ]
        listed = f" ({', '.join(sizes)}{', ...' * (len(self.counts) > 5)})" * bool(sizes)
        return f"{len(self.counts):,} classes{listed}, {nodes - self.counts.total():,} unlabelled"
