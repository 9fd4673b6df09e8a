"""A laid-out picture, for a notebook to show."""

import base64
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jointscope.view import layout


class Picture:
    """Holds `svg` and `png`. Notebooks get both, since an untrusted one shows no SVG."""

    def __init__(self, dot: str, caption: str, timeout: float) -> None:
        with ThreadPoolExecutor() as pool:
            png = pool.submit(layout.to_png, dot, timeout)
            self.svg = layout.to_svg(dot, timeout)
        self.png = png.result()
        self._caption = caption
        self._shown_in_cell: int | None = None

    def __repr__(self) -> str:
        return f"<picture of the {self._caption}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {
            "image/svg+xml": self.svg,
            "image/png": base64.b64encode(self.png).decode(),
            "text/plain": repr(self),
        }

    def _ipython_display_(self) -> None:
        """Shows the picture once in a cell, whether or not `show()` is that cell's last line."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell and self._shown_in_cell != shell.execution_count:
            from IPython.display import display

            self._shown_in_cell = shell.execution_count
            display(self._repr_mimebundle_(), raw=True)


def show(dot: str, caption: str, timeout: float) -> Picture:
    picture = Picture(dot, caption, timeout)
    picture._ipython_display_()
    return picture
