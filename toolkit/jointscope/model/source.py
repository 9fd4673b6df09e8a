"""A location in the user's code."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath


@dataclass(frozen=True)
class Source:
    """A line of the user's code."""

    file: str
    line: int
    function: str = ""
    text: str = ""

    def __str__(self) -> str:
        # PureWindowsPath splits at both / and \, so this works for a run from any OS.
        return f"{PureWindowsPath(self.file).name}:{self.line}"


def package_of(file: str) -> str | None:
    """The installed package that a file belongs to, by its import name."""
    found = re.search(r".*[/\\](?:site|dist)-packages[/\\](\w+)", file)
    return found[1] if found else None
