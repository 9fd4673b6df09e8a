"""The explorer in a notebook."""

import zlib

import anywidget
import traitlets
from IPython.display import display

from jointscope.model.records import Run
from jointscope.view import summary
from jointscope.view.explorer import page, still
from jointscope.view.explorer.run_data import first_part, rest


class Explorer(anywidget.AnyWidget):
    _esm = page.module()
    first = traitlets.Unicode().tag(sync=True)
    rest = traitlets.Unicode().tag(sync=True)
    hides = traitlets.Unicode().tag(sync=True)

    def __repr__(self) -> str:
        return "<the explorer, which needs a running kernel>"


def show(run: Run) -> None:
    """The picture is an output of its own, because a widget without its kernel hides any fallback."""
    data = first_part(run)
    name = f"jointscope-still-{zlib.crc32(data.encode()):x}"
    display(explorer := Explorer(first=data, hides=name))
    explorer.rest = rest(run)
    html = f'<div class="{name}">{summary.as_html(run)}{still.as_html(run)}</div>'
    display({"text/html": html, "text/plain": summary.as_text(run)}, raw=True)
