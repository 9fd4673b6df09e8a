"""Objects that `show()` returns, which display themselves in a notebook."""

import base64
import io
import sys
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

from jointscope.view import layout, markup
from jointscope.view.node_boxes import tooltips

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Displayable(ABC):
    _shown_in_cell: int | None = None

    @abstractmethod
    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]: ...

    def show(self) -> Self:
        """Displays it once per cell, so that `show()` on a cell's last line does not show it twice."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell and self._shown_in_cell != shell.execution_count:
            from IPython.display import display

            self._shown_in_cell = shell.execution_count
            display(self._repr_mimebundle_(), raw=True)
        return self

    def _ipython_display_(self) -> None:
        self.show()


class Picture(Displayable):
    """Holds `svg` and `png`. A notebook shows it as HTML, which fits it to the cell and has its tooltips."""

    def __init__(self, svg: str, png: bytes, caption: str) -> None:
        self.svg = svg
        self.png = png
        self._caption = caption

    @classmethod
    def of_dot(cls, dot: str, caption: str, timeout: float) -> Self:
        with ThreadPoolExecutor() as pool:
            png = pool.submit(layout.to_png, dot, timeout)
            svg = layout.to_svg(dot, timeout)
        return cls(svg, png.result(), caption)

    @classmethod
    def of_figure(cls, figure: "Figure", caption: str) -> Self:
        svg = io.StringIO()
        png = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        figure.savefig(png, format="png", metadata={"Software": None})
        return cls(svg.getvalue(), png.getvalue(), caption)

    def __repr__(self) -> str:
        return f"<picture of the {self._caption}>"

    def _html(self) -> str:
        return markup.block(markup.image(self.svg, self._caption, tooltips(self.svg)))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {
            "text/html": self._html(),
            "image/svg+xml": self.svg,
            "image/png": base64.b64encode(self.png).decode(),
            "text/plain": repr(self),
        }
