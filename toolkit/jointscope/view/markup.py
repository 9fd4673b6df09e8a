"""Pieces of HTML. Each function escapes the text that it is given."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest

# JupyterLab would take them to move between cells.
KEEPS_ARROW_KEYS = """onkeydown="event.key.startsWith('Arrow') &amp;&amp; event.stopPropagation()" """
_TOGGLE_FIT = "style.width = 'max-content'; style.maxWidth = style.maxWidth ? '' : '100%'"


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def heading(text: str) -> str:
    return f"<p><b>{escape(text)}</b></p>"


def code(text: str) -> str:
    return f'<pre style="line-height:1.3;overflow-x:auto">{escape(text.strip())}</pre>'


def details(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{code(text)}</details>"


def image(picture: bytes | str, text: str, overlay: str = "") -> str:
    """A PNG's bytes or an SVG's text, fitted to the cell until it is clicked. `overlay` lies on top."""
    kind, data = ("png", picture) if isinstance(picture, bytes) else ("svg+xml", picture.encode())
    source = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
    return (
        '<div style="overflow-x:auto">'
        f'<div style="position:relative;display:inline-block;max-width:100%" onclick="{_TOGGLE_FIT}">'
        f'<img alt="{escape(text)}" style="display:block;max-width:100%;margin:0" src="{source}">'
        f"{overlay}</div></div>"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]], attributes: Iterable[str] = ()) -> str:
    """`attributes` is HTML for each row's tag."""

    def row(tag: str, cells: Sequence[str], extra: str = "") -> str:
        style = 'style="text-align:left;padding:0 1em 0 0"'
        inside = "".join(f"<{tag} {style}>{escape(cell)}</{tag}>" for cell in cells)
        return f"<tr{extra and ' '}{extra}>{inside}</tr>"

    head = row("th", header) if header else ""
    body = (row("td", cells, extra) for cells, extra in zip_longest(rows, attributes, fillvalue=""))
    return f"<table>{head}{''.join(body)}</table>"


def block(html: str) -> str:
    """The classes keep MathJax away from dollar signs in users' code."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
