"""A table that prints as aligned text in a terminal and as HTML in a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass

from jointscope.view import markup


class Quantity(str):
    """A table cell such as "3.0 MiB", with the number that the explorer sorts it by."""

    number: float

    def __new__(cls, text: str, number: float = 0) -> "Quantity":
        cell = super().__new__(cls, text)
        cell.number = number
        return cell


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    nodes: Sequence[str] = ()  # the name of each row's FX node

    def __repr__(self) -> str:
        return "\n".join([self.title, *aligned([self.header, *self.rows])])

    def _repr_html_(self) -> str:
        return markup.block(markup.paragraph(self.title) + markup.table(self.header, self.rows))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
