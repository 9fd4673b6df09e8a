"""Pieces of HTML. Each function escapes the text that it is given."""

import base64
from collections.abc import Iterable, Sequence
from html import escape


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def heading(text: str) -> str:
    return f"<p><b>{escape(text)}</b></p>"


def code(text: str) -> str:
    return f'<pre style="line-height:1.3;overflow-x:auto">{escape(text.strip())}</pre>'


def details(title: str, text: str) -> str:
    return f"<details><summary>{escape(title)}</summary>{code(text)}</details>"


def image(png: bytes, text: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<p><img alt="{escape(text)}" style="max-width:100%" src="{source}"></p>'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        style = 'style="text-align:left;padding:0 1em 0 0"'
        return "<tr>" + "".join(f"<{tag} {style}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    head = row("th", header) if header else ""
    return f"<table>{head}{''.join(row('td', cells) for cells in rows)}</table>"


def block(html: str) -> str:
    """The classes keep MathJax away from dollar signs in users' code."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
