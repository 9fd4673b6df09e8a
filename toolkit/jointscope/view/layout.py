"""Runs Graphviz in a subprocess, which unlike an in-process call can be stopped on a timeout.

Run as a script, this file replaces the `dot` program with the Graphviz in pygraphviz's wheel.
"""

import functools
import shutil
import subprocess
import sys

TIME_LIMIT = 30.0
# In inches. A bitmap of a whole model at full size would not fit in memory.
_PNG_OPTIONS = ("-Gdpi=96", "-Gsize=60,60")


class LayoutError(RuntimeError):
    """A picture could not be made. The run and its DOT text are unaffected."""


def to_svg(dot: str, timeout: float) -> str:
    svg = _render(dot, timeout, "-Tsvg").decode()
    # Without the XML prologue, it can be embedded in HTML.
    return svg[svg.index("<svg") :]


def to_png(dot: str, timeout: float) -> bytes:
    return _render(dot, timeout, "-Tpng", *_PNG_OPTIONS)


def _render(dot: str, timeout: float, *options: str) -> bytes:
    command = [*_program(), *options]
    try:
        done = subprocess.run(command, input=dot.encode(), capture_output=True, timeout=timeout)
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
        return [sys.executable, "-P", __file__]
    if program := shutil.which("dot"):
        return [program]
    raise LayoutError(
        f"Drawing needs Graphviz, but pygraphviz does not load ({_last_line(probe.stderr)}) and there is "
        "no dot program. Run `pip install pygraphviz`, which on a slim Linux also needs libglib2.0-0 and "
        "libxrender1, or install Graphviz. to_dot() works without it."
    )


def _last_line(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip().rpartition("\n")[2]


if __name__ == "__main__":
    import pygraphviz

    graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode())
    picture = graph.draw(format=sys.argv[1].removeprefix("-T"), prog="dot", args=" ".join(sys.argv[2:]))
    sys.stdout.buffer.write(picture)
