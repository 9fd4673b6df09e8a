"""Describes the public surface. For a release: python tests/api/surface.py > tests/samples/surface.json

A class that is not exported may be renamed, so it goes by a route that leads to it, such as "Run.regions".
"""

import dataclasses
import dis
import functools
import importlib
import inspect
import json
import pkgutil
import sys
import typing

import torch

import jointscope as js
from jointscope.__main__ import _parser

PUBLIC_DUNDERS = ("__call__", "__bool__", "__iter__", "__len__", "__getitem__")


@functools.cache
def classes_by_name():
    """For the annotations that are strings."""
    names = [each.name for each in pkgutil.walk_packages(js.__path__, "jointscope.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("_worker")]
    found = {name: each for module in [*modules, js] for name, each in vars(module).items()}
    classes = {name: each for name, each in found.items() if inspect.isclass(each)}
    return classes | {"torch": torch, "GraphModule": torch.fx.GraphModule}


def is_ours(value):
    return inspect.isclass(value) and value.__module__.startswith("jointscope")


def members(owner):
    if inspect.ismodule(owner):
        return {name: getattr(owner, name) for name in owner.__all__}
    found = {}
    for base in filter(is_ours, reversed(owner.__mro__)):
        if inspect.isfunction(init := vars(base).get("__init__")):
            found |= {op.argval: None for op in dis.get_instructions(init) if op.opname == "STORE_ATTR"}
        found |= vars(base) | dict.fromkeys(inspect.get_annotations(base))
    return {name: each for name, each in found.items() if name[0] != "_" or name in PUBLIC_DUNDERS}


def parameters(value):
    """Each parameter's name, kind and default. None for what is not called."""
    value = getattr(value, "__func__", value)
    if not (inspect.isfunction(value) or dataclasses.is_dataclass(value)):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def leads_to(owner, name):
    """The module that a member is, or else the classes of ours that it is, holds or returns."""
    value = members(owner)[name]
    if inspect.ismodule(value) or is_ours(value):
        return [value]
    function = getattr(value, "fget", None) or getattr(value, "func", value)
    annotated, key = (function, "return") if inspect.isfunction(function) else (owner, name)
    hints = [typing.get_type_hints(annotated, localns=classes_by_name()).get(key)]
    if inspect.isfunction(owner.__init__):
        hints.append(typing.get_type_hints(owner.__init__, localns=classes_by_name()).get(name))
    found = []
    for hint in hints:
        hints += [*typing.get_args(hint), *getattr(hint, "__orig_bases__", ())]
        found += filter(is_ours, [typing.get_origin(hint) or hint])
    return found


def follow(route):
    owners = [js]
    for name in route.split(".")[1:]:
        owners = [each for owner in owners if name in members(owner) for each in leads_to(owner, name)]
    return owners


def flags():
    (commands,) = _parser()._subparsers._group_actions
    return {
        command: [flag for action in parser._actions for flag in action.option_strings]
        for command, parser in commands.choices.items()
    }


def describe():
    routes, seen, described = [("js", js)], {js}, {}
    for route, owner in routes:
        for name, value in members(owner).items():
            described[f"{route}.{name}"] = parameters(value)
            for reached in leads_to(owner, name):
                if reached not in seen:
                    seen.add(reached)
                    routes.append((f"{route}.{name}", reached))
    return described | {f"jointscope {command}": its for command, its in flags().items()}


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in sorted(describe().items()))
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
