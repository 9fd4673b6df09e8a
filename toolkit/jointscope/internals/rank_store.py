"""Lets ranks agree through the process group's key-value store. Unlike a collective, that cannot deadlock."""

import hashlib
import pickle
import re
import time
from typing import Any

from torch import distributed

_PREFIX = "jointscope/"
_POLL_SECONDS = 0.01
_UNANNOUNCED_SECONDS = 0.5
_MOST_SECONDS = 60  # the others may still be compiling


def has_peers() -> bool:
    is_group = distributed.is_available() and distributed.is_initialized()
    return is_group and distributed.get_world_size() > 1 and distributed.get_backend() != "fake"


def rank() -> int | None:
    return distributed.get_rank() if has_peers() else None


def key_of(text: str) -> str:
    """Equal on ranks whose texts differ only in the number of their GPU."""
    return hashlib.sha256(re.sub(r", index=\d+|(?<=cuda):\d+", "", text).encode()).hexdigest()[:32]


def first(key: str, value: Any) -> Any:
    """The value of whichever rank gave one first. It waits for none."""
    if not has_peers():
        return value
    return pickle.loads(_store().compare_set(_PREFIX + key, b"", pickle.dumps(value)))


def announce(key: str) -> None:
    """Says that this rank will take part in that `gather`."""
    if has_peers():
        _store().set(f"{_PREFIX}{key}/{distributed.get_rank()}/announced", "yes")


def gather(key: str, value: Any, expects_all: bool) -> tuple[list[Any], bool]:
    """The values of the ranks that give one in time, and whether that is all. Each rank gets the same."""
    if not has_peers():
        return [value], True
    store = _store()
    keys = [f"{_PREFIX}{key}/{each}" for each in range(distributed.get_world_size())]
    store.set(keys[distributed.get_rank()], pickle.dumps(value))
    start = time.monotonic()
    while not store.check([_PREFIX + key]):
        waited = time.monotonic() - start
        waits_for_all = expects_all or waited < _UNANNOUNCED_SECONDS
        expected = [each for each in keys if waits_for_all or store.check([f"{each}/announced"])]
        if store.check(expected) or waited > _MOST_SECONDS:
            first(key, [pickle.loads(store.get(each)) for each in keys if store.check([each])])
        time.sleep(_POLL_SECONDS)
    values = pickle.loads(store.get(_PREFIX + key))
    return values, len(values) == len(keys)


def _store() -> Any:
    return distributed.distributed_c10d._get_default_store()
