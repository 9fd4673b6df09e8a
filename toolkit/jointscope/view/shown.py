"""What `show()` returns."""

import sys
from abc import ABC, abstractmethod
from typing import Any, Self


class Shown(ABC):
    _shown_in_cell: int | None = None

    @abstractmethod
    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]: ...

    def show(self) -> Self:
        """Displays it once in a notebook's cell, whether or not this is that cell's last line."""
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if shell and self._shown_in_cell != shell.execution_count:
            from IPython.display import display

            self._shown_in_cell = shell.execution_count
            display(self._repr_mimebundle_(), raw=True)
        return self

    def _ipython_display_(self) -> None:
        self.show()
