"""Reports this process's rank, also if its process group is gone again before the run ends."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import distributed

from jointscope.internals.listener import Listener
from jointscope.internals.patches import table


def observe(stack: ExitStack, listener: Listener) -> None:
    if not distributed.is_available():
        return
    if distributed.is_initialized():
        listener.on_rank(distributed.get_rank())

    # A patch of init_process_group itself would miss callers that imported it by name before the run.
    def set_default_group(original: Callable[..., None], pg: Any) -> None:
        original(pg)
        if pg is not None:
            listener.on_rank(pg.rank())

    table.RANKS.observe(stack, "_update_default_pg", set_default_group)
