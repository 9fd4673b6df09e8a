"""Lays out DOT in a process of its own, which unlike a call into Graphviz can be stopped."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

TIME_LIMIT = 30.0
# In inches. A bitmap of a whole model at full size would not fit in memory.
_PNG_OPTIONS = ("-Gdpi=96", "-Gsize=60,60")


class LayoutError(RuntimeError):
    """A picture could not be made. The run and its DOT text are unaffected."""


def to_svg(dot: str, timeout: float) -> str:
    svg = _render(dot, timeout, "-Tsvg").decode()
    # Without the XML prologue, it also goes straight into a page.
    return svg[svg.index("<svg") :]


def to_png(dot: str, timeout: float) -> bytes:
    return _render(dot, timeout, "-Tpng", *_PNG_OPTIONS)


def _render(dot: str, timeout: float, *options: str) -> bytes:
    try:
        done = subprocess.run(
            [*_program(), *options], input=dot.encode(), capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise LayoutError(
            f"The layout took more than {timeout:g} s and was stopped. Draw one module with "
            "graph.within(module), or pass a larger timeout."
        ) from None
    if done.returncode:
        raise LayoutError(
            f"Graphviz failed ({_last_line(done.stderr)}). Try one module, with graph.within(module)."
        )
    return done.stdout


@functools.cache
def _program() -> list[str]:
    probe = subprocess.run([sys.executable, "-P", "-c", "import pygraphviz"], capture_output=True)
    if probe.returncode == 0:
        return [sys.executable, "-P", str(Path(__file__).with_name("layout_worker.py"))]
    if program := shutil.which("dot"):
        return [program]
    raise LayoutError(
        f"Drawing needs Graphviz, but pygraphviz does not load ({_last_line(probe.stderr)}) and there is "
        "no dot program. Run `pip install pygraphviz`, which on a slim Linux also needs libglib2.0-0 and "
        "libxrender1, or install Graphviz. to_dot() works without it."
    )


def _last_line(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip().rpartition("\n")[2]
