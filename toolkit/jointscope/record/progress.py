"""Shows a progress line with the compiler's current stage during a long capture."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

DELAY = 3.0  # seconds before it shows
_TICK = 0.5


@contextmanager
def shown(describe: Callable[[], str]) -> Iterator[None]:
    """In a notebook or a terminal. A thread keeps it going, since one stage can take minutes."""
    done = threading.Event()
    with tqdm(
        bar_format="jointscope: {desc} [{elapsed}]", delay=DELAY, leave=False, disable=None, miniters=0
    ) as bar:

        def tick() -> None:
            while not done.wait(_TICK):
                bar.set_description_str(describe(), refresh=False)
                bar.update(0)

        (ticker := threading.Thread(target=tick, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
