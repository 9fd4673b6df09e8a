"""Rows of text, for a terminal and for a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass

from jointscope.view import markup


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    nodes: Sequence[str] = ()  # the one that each row is about

    def __repr__(self) -> str:
        return "\n".join([self.title, *aligned([self.header, *self.rows])])

    def _repr_html_(self) -> str:
        return markup.block(markup.paragraph(self.title) + markup.table(self.header, self.rows))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
