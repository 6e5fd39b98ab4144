"""A table for a terminal or a notebook. Its text may come from a file, and stays text in both."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from xbuf._core.errors import printable

MOST_ROWS = 400


class Table(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The first is the heading."""
    notes: Sequence[str]

    def text(self) -> str:
        rows = [[printable(cell) for cell in row] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *map(printable, self.notes)])

    def html(self) -> str:
        def element(tag: str, text: str) -> str:
            return f"<{tag}>{html.escape(printable(text))}</{tag}>"

        rows = (
            "".join(element("td" if at else "th", cell) for cell in row) for at, row in enumerate(self.rows)
        )
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        return f"<table>{table}</table>" + "".join(element("p", note) for note in self.notes)
