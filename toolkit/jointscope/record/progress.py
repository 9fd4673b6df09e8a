"""Shows a progress line with the compiler's current stage during a long capture."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

DELAY = 3.0  # seconds before it shows
_TICK = 0.5


@contextmanager
def shown(describe: Callable[[], str]) -> Iterator[None]:
    """In a notebook or a terminal. A thread keeps it going, since one stage can take minutes."""
    done = threading.Event()
    started = time.monotonic()

    def lines() -> Iterator[str]:
        while not done.is_set():
            yield f"jointscope: {describe()} [{tqdm.format_interval(time.monotonic() - started)}]"
            done.wait(_TICK)

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    write = _to_notebook if hasattr(shell, "kernel") else _to_terminal
    (ticker := threading.Timer(DELAY, write, [lines()])).start()
    try:
        yield
    finally:
        ticker.cancel()
        done.set()
        ticker.join()


def _to_notebook(lines: Iterator[str]) -> None:
    """Not tqdm's widget: once closed, that is an error message in the saved notebook."""
    from IPython.display import display

    output = display({"text/plain": ""}, raw=True, display_id=True)
    for line in lines:
        output.update({"text/plain": line}, raw=True)
    output.update({}, raw=True)


def _to_terminal(lines: Iterator[str]) -> None:
    with tqdm(bar_format="{desc}", leave=False, disable=None) as bar:
        for line in lines:
            bar.set_description_str(line)
