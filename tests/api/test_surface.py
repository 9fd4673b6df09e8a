"""A program written against the released names, signatures, record fields and flags still works."""

import json
from pathlib import Path

import pytest

import jointscope as js
import surface

RELEASED = json.loads((Path(__file__).parents[1] / "samples/surface.json").read_bytes())


def accepts(now, released):
    """Whether each call that fits the `released` parameters means the same to those of `now`."""
    by_name = {name: (at, kind, default) for at, (name, kind, default) in enumerate(now)}
    for at, (name, kind, default) in enumerate(released):
        now_at, now_kind, now_default = by_name.pop(name, (None, None, None))
        is_moved = kind.startswith("POSITIONAL") and now_at != at
        if is_moved or now_kind not in (kind, "POSITIONAL_OR_KEYWORD") or default not in (None, now_default):
            return False
    return all(default is not None or kind.startswith("VAR") for _, kind, default in by_name.values())


def is_kept(key, released):
    if key.startswith("jointscope "):
        return set(released) <= set(surface.flags()[key.split()[1]])
    route, _, name = key.rpartition(".")
    found = [each[name] for each in map(surface.members, surface.follow(route)) if name in each]
    return any(released is None or accepts(surface.parameters(each) or [], released) for each in found)


def test_nothing_that_was_released_is_gone_or_changed():
    assert [key for key, released in RELEASED.items() if not is_kept(key, released)] == []


@pytest.mark.parametrize(
    ("load", "kept"),
    [
        (lambda path, *, max_bytes=js.load.__kwdefaults__["max_bytes"], new=0: None, True),
        (lambda path, *, max_bytes=js.load.__kwdefaults__["max_bytes"], new: None, False),
        (lambda file, *, max_bytes=js.load.__kwdefaults__["max_bytes"]: None, False),
        (lambda path, *, max_bytes=1: None, False),
        (lambda path: None, False),
    ],
    ids=["new option", "new required argument", "renamed", "other default", "removed"],
)
def test_the_comparison_notices_a_break(load, kept, monkeypatch):
    monkeypatch.setattr(js, "load", load)
    assert is_kept("js.load", RELEASED["js.load"]) == kept
