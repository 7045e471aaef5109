"""Tells from the first rows of a text where its cells end, and where its data begins."""

from __future__ import annotations

import re
from collections import Counter
from itertools import islice
from pathlib import Path

from ..cells import MISSING, SAMPLE_ROWS, is_digits, mostly
from ..names import INDEX, are_ends, is_about_nodes, plain, side_of
from ..options import SEPARATORS, Source
from .rows import QUOTED, Row, is_comment, rows_of

_DECIMAL_COMMA = re.compile(r"[-+]?\d[\d.]*,\d+([eE].\d+)?")


def _usual_width(rows: list[Row]) -> tuple[int, int]:
    """The most common number of cells, the later one in a tie, and the rows that have it."""
    return max(Counter(len(x) for _, x in rows[::-1]).items(), key=lambda x: x[1], default=(0, 0))


class Dialect:
    """The separator, the usual number of cells, and the first `rows`."""

    def __init__(self, path: Path, head: str, source: Source) -> None:
        self.path, self.head, self.source = path, head, source
        self.kind, self.name = source.kind, source.names[0]
        self.header: list[str] | None = None  # As it is written, once it has been found.
        self.rows: list[Row] = []
        self.separator = source.said(source.options.separator) or self._find_separator()
        self.rows = list(islice(rows_of(head, self.separator), SAMPLE_ROWS))
        self.width = _usual_width(self.rows)[0]
        self.body = [cells for _, cells in self.rows if len(cells) == self.width]
        columns = enumerate(zip(*self.body[min(3, len(self.body) // 2) :], strict=True))
        self.numeric = [at for at, cells in columns if any(cells) and mostly(is_digits, cells)]

    def _find_separator(self) -> str:
        text = re.sub(rf"(?<![^\t;|, \n]){QUOTED}", "quoted", self.head)
        cuts = {mark: list(islice(rows_of(text, mark), SAMPLE_ROWS)) for mark in SEPARATORS}
        usual = {mark: _usual_width(rows) for mark, rows in cuts.items()}
        share = {mark: n / len(cuts[mark]) for mark, (width, n) in usual.items() if width > 1}
        if not share:
            return ","
        line, top = next(iter(cuts[" "]), (1, [""]))
        if self.kind == "edges" and top[-1].endswith("}") and re.search(r"\{['}]", " ".join(top)):
            raise ValueError(
                f"{self.path}, line {line}: the attributes are a dict, as NetworkX writes them. "
                "Give write_edgelist data=['weight'] or data=False, or convert from_networkx(graph)"
            )
        best = max(share, key=lambda mark: share[mark] / (1 + (mark == " ")))  # Cells have spaces.
        if best == " " and len(top) == 1 and self.is_named(top) and '"' not in self.head:
            ends = ([cells[at] for _, cells in cuts[" "][1:]] for at in (0, -1))
            if not any(mostly(is_digits, x) for x in ends) and not self.is_named(cuts[" "][1][1]):
                return ","  # One named column of several words.
        rivals = [mark for mark in share if share[mark] >= share[best]]
        if best in "\t " or len(rivals) == 1:
            return best

        def is_clean(mark: str) -> bool:
            """Whether it leaves no cell that looks like several."""
            others = set(rivals) - {mark, " "}
            return not any(
                (" " in cell and all(map(is_digits, cell.split())))
                if others.isdisjoint(cell)
                else not _DECIMAL_COMMA.fullmatch(cell) or (mark, at) == (" ", 0)
                for _, cells in cuts[mark][len(cuts[mark]) // 2 :]
                for at, cell in enumerate(cells)
            )

        if len(clean := list(filter(is_clean, rivals))) != 1:
            raise ValueError(
                f"{self.path}: the separator may be {' or '.join(map(repr, rivals))}. Choose, as "
                f"in {self._separator_option(rivals[-1])}"
            )
        return clean[0]

    def _separator_option(self, mark: str) -> str:
        return f"separator={{{self.name!r}: {mark!r}}} (--separator '{self.name}={mark}')"

    @property
    def about_spaces(self) -> str:
        """The end of a message about a row's number of cells."""
        advice = f". If spaces do not separate cells, pass {self._separator_option(',')}"
        return advice if self.separator == " " else ""

    def is_named(self, cells: list[str]) -> bool:
        """Whether the row has names that only a header has."""
        earlier = self.source.earlier.get("header")
        if earlier and set(map(plain, earlier)) <= set(map(plain, cells)):
            return True
        roles = {self.source.role_of(cell) for cell in cells if cell.lower() != "y"}
        telling = {"id", "label", "split"}
        if self.kind == "edges":
            if {side_of(cell) for cell in cells if is_about_nodes(cell)} >= {"source", "target"}:
                return True
            # `node` may also be the id of one. Numbers beside it, or another mention, say so.
            others = {cell for _, row in self.rows if row != cells for cell in row}
            is_row = any(map(is_digits, cells)) or not others.isdisjoint(filter(None, cells))
            telling = set() if is_row else {"id"}
        telling |= {role for role, (_, column) in self.source.chosen().items() if column}
        indexed = len(cells) > 1 and not cells[0] and _is_numbered(cells[1:])
        return roles >= {"source", "target"} or bool(roles & telling) or indexed

    def is_header(self, cells: list[str]) -> bool:
        return len(cells) == self.width and self.is_named(cells)

    def looks_like_header(self, cells: list[str]) -> bool:
        """Whether the first row of a later part is one, although it is not the first part's."""
        is_reordered = sorted(cells) == sorted(self.header or ())
        return is_reordered or self.is_header(cells) or self._is_words(cells)

    def _is_short(self, cells: list[str]) -> bool:
        return len(cells) != self.width or (self.width > 1 and not any(cells[1:]))

    def _is_words(self, cells: list[str]) -> bool:
        """Whether there are words above the columns of numbers."""
        above = [] if self._is_short(cells) else [cells[at] for at in self.numeric]
        above = [cell for cell in above if cell.lower() not in MISSING]
        return bool(above) and not any(map(is_digits, above))

    def find_header(self) -> tuple[list[str] | None, int]:
        """The header and its line, or else `None` and the first line of data."""
        header = self.source.said(self.source.options.header)
        rows, at = [cells for _, cells in self.rows], 0
        if header is False or not rows:
            return None, self.rows[0][0] if rows else 1
        while at < len(rows) - 1 and not (is_digits(rows[at][0]) or self.is_header(rows[at])):
            if not (self._is_short(rows[at]) or self._is_words(rows[at])):
                break
            at += 1
        is_row = self.numeric and not self._is_words(rows[at]) and not _is_numbered(rows[at][1:])
        if is_row or not self.is_header(rows[at]):
            at = max((n for n in range(at + 1) if self._is_words(rows[n])), default=at)
        line, cells = self.rows[at]
        named, words = self.is_header(cells), self._is_words(cells)
        is_below_short = at > 0 and len(rows[at - 1]) == self.width - 1
        if is_below_short and not (named or words) and self._has_row_names(at, header):
            return [INDEX, *rows[at - 1]], self.rows[at - 1][0]
        if header or (named and words) or self._settle(line, cells, named or self._judge(at)):
            return [cells[0] or INDEX, *cells[1:]], line
        # With no header below it, a line is a title only if it cannot be a damaged row.
        counts = self.separator != " " and any(is_digits(x) for row in rows[:at] for x in row)
        return None, line if 0 in self.numeric and not counts else self.rows[0][0]

    def header_in_comment(
        self, above: list[str], header: list[str] | None
    ) -> tuple[list[str], int] | None:
        """The names and their line, if they are in a comment, as SNAP and NumPy write them.

        `header` is the row that was taken for one. If only the user's word made it so, they may
        have meant the comment.
        """
        told = self.source.said(self.source.options.header)
        if header is not None and not (
            told and not self.is_header(header) and not self._is_words(header)
        ):
            return None
        for line, text in reversed(list(enumerate(above, 1))):
            cells = next(rows_of(text.lstrip("#% "), self.separator), (0, []))[1]
            if self.is_header(cells):
                return cells, line
            is_last = line == len(above) and is_comment(text) and len(cells) == self.width
            if is_last and not any(map(is_digits, cells)) and told is not False:
                is_tight = not text.lstrip("#%").startswith(" ")
                is_telling = self.kind == "edges" and (is_tight or self.separator == "\t")
                if (told and is_tight) or (self._is_words(cells) and (told or is_telling)):
                    return cells, line
        return None

    def _has_row_names(self, at: int, header: bool | None) -> bool:
        """R's `write.table` leaves the column of row names out of the header."""
        (line, above), lines = self.rows[at - 1], self.head.split("\n", self.rows[at][0])
        differ, named = len({row[0] for row in self.body}) == len(self.body), self.is_named(above)
        differ &= self.body[0][0] != "0"  # R counts from 1.
        quoted = all(lines[n - 1].startswith('"') for n in (line, self.rows[at][0]))
        told = header and (self.numeric or quoted or self.width > 2)
        if differ and (told or (quoted and (named or 0 in self.numeric))):
            return True
        if told or named or quoted or (differ and self.width > 2):
            raise ValueError(
                f"{self.path}, line {line}: expected {self.width} cells, found {len(above)}. "
                "Complete it, or put # before a title. If rows begin with row names, as R's do, "
                f"pass header={{{self.name!r}: True}} (--header-in {self.name}){self.about_spaces}"
            )
        return False

    def _judge(self, at: int) -> bool | None:
        """Whether a row without the usual names is a header. `None` if it may be either."""
        cells = self.rows[at][1]
        body = [row for _, row in self.rows[at:] if len(row) == self.width and row != cells]
        if self._is_words(cells):
            columns = set(range(self.width)).difference(self.numeric)
            texts = {row[n] for row in body for n in columns} - {""}
            return None if any(cells[n] in texts for n in columns) else True
        if not body or len(cells) != self.width:
            return False
        if _is_numbered(cells):  # pandas' default header.
            whole = [any(x.lstrip("-").isdigit() for x in xs) for xs in zip(*body, strict=True)]
            if not any(whole) and (self.width > 1 or not self.numeric):
                return True
            usual = {"edges": 3, "features": 0}.get(self.kind, 2)  # Real rows often begin `0,1`.
            return False if all(whole) and self.width <= usual else None
        shapes = {re.sub(r"\d+", "0", cell) for row in body for cell in row}
        if self.numeric or any(re.sub(r"\d+", "0", cell) in shapes for cell in cells):
            return False
        if all(re.search(r"\d", row[0]) for row in body):
            if not re.search(r"\d", cells[0]):
                return True
            # Hashes have one length and one alphabet, although no two have the same shape.
            letters = _alphabet("".join(row[0] for row in body))
            is_pair = any(are_ends(cells[0], cell) for cell in cells[1:3])  # As `gene1,gene2` is.
            is_like = len(cells[0]) in {len(row[0]) for row in body} and not is_pair
            if is_like and _alphabet(cells[0]) <= letters:
                return False
        return None

    def _settle(self, line: int, cells: list[str], found: bool | None) -> bool:
        """One answer for all tables may have been meant for another, so it only settles doubt."""
        told = self.source.options.header
        answers = {found, told if isinstance(told, bool) else None} - {None}
        if not answers and self.source.earlier.get("header", ()) is None:
            return False
        if len(answers) == 1:
            return bool(answers.pop())
        problem = "may be a header or a row"
        if answers:
            problem = f"looks like a {'header' if found else 'row'}, but header={not found} is for "
            problem += "all tables"
        raise ValueError(
            f"{self.path}, line {line}: {', '.join(cells[:4])[:80]!r} {problem}. Pass "
            f"header={{{self.name!r}: True}} or header={{{self.name!r}: False}} "
            f"(--header-in {self.name}, --no-header-in {self.name})"
        )


def _alphabet(text: str) -> set[str]:
    classes = ("[a-f]", "[g-z]", "[A-F]", "[G-Z]")
    return {letters for letters in classes if re.search(letters, text)}


def _is_numbered(cells: list[str]) -> bool:
    return cells == [str(n) for n in range(len(cells))]
