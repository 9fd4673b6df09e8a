"""The explorer in a notebook."""

import zlib

import anywidget
import traitlets
from IPython.display import display

from jointscope.model.records import Run
from jointscope.view import summary
from jointscope.view.explorer import fallback, page
from jointscope.view.explorer.run_data import first_part, packed, rest


class Explorer(anywidget.AnyWidget):
    _esm = page.script("widget")
    first = traitlets.Unicode().tag(sync=True)
    rest = traitlets.Unicode().tag(sync=True)
    fallback_class = traitlets.Unicode().tag(sync=True)  # the live widget hides elements of this CSS class

    def __repr__(self) -> str:
        return "<the explorer, which needs a running kernel>"


def show(run: Run) -> None:
    """The static fallback is a separate output, since a widget without a kernel shows no other MIME type."""
    data = packed(first_part, run)
    name = f"jointscope-still-{zlib.crc32(data.encode()):x}"
    display(explorer := Explorer(first=data, fallback_class=name))
    explorer.rest = packed(rest, run)
    html = f'<div class="{name}">{summary.as_html(run)}{fallback.as_html(run)}</div>'
    display({"text/html": html, "text/plain": summary.as_text(run)}, raw=True)
