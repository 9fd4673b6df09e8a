"""A laid-out picture, for a notebook to show."""

import base64
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jointscope.view import layout
from jointscope.view.shown import Shown


class Picture(Shown):
    """Holds `svg` and `png`. Notebooks get both, since an untrusted one shows no SVG."""

    def __init__(self, dot: str, caption: str, timeout: float) -> None:
        with ThreadPoolExecutor() as pool:
            png = pool.submit(layout.to_png, dot, timeout)
            self.svg = layout.to_svg(dot, timeout)
        self.png = png.result()
        self._caption = caption

    def __repr__(self) -> str:
        return f"<picture of the {self._caption}>"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {
            "image/svg+xml": self.svg,
            "image/png": base64.b64encode(self.png).decode(),
            "text/plain": repr(self),
        }
