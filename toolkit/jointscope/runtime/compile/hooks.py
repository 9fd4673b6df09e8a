"""Chooses the saved-tensor hooks to inline into one Dynamo frame, and recompiles it when they change.

To inline a `Pair`, (pack, unpack), is to trace pack into the forward graph and unpack into the backward one.
A fingerprint maps each path of keys and attributes that starts at the hooks to the value found there.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from jointscope.internals import saved_hooks
from jointscope.internals.saved_hooks import Pair
from jointscope.model.records import Saved
from jointscope.passes.hooks import inlining, offload
from jointscope.passes.hooks.round_trip import HookError
from jointscope.passes.partition.graphs import PartitionedGraphs
from jointscope.passes.streams import assign
from jointscope.record.describer import Describer
from jointscope.runtime.compile.fingerprint import attributes_named, fingerprint


def as_pairs(given: Any, what: str) -> list[Pair]:
    pairs = given if isinstance(given, list) else [] if given is None else [given]
    for pair in pairs:
        if not (isinstance(pair, tuple) and len(pair) == 2 and all(map(callable, pair))):
            raise TypeError(
                f"{what} a tuple (pack, unpack) of two functions, a list of such tuples, or None, "
                f"not {given!r:.80}. js.hooks has some."
            )
    return pairs


class Hooks:
    """`given` is js.compile's `saved=`. It overrides any `saved_tensors_hooks` context around the call."""

    def __init__(self, given: Any, backend: str, module: fx.GraphModule, inputs: list[Any]) -> None:
        self._given = given
        self._backend = backend
        self.are_inlined = self._current() is not None
        self._names = attributes_named(self._current())
        self._before = fingerprint(self._current(), (), self._names)
        self._cannot_be_traced = False
        self.pairs = [] if callable(given) else as_pairs(self._current(), "saved must be")
        self._describer = Describer(module, inputs) if callable(given) else None

    def partition_fn(
        self, partition: Callable[..., Any], joint: fx.GraphModule, inputs: Any, **options: Any
    ) -> Any:
        if self._describer:
            self._describer.learn_joint(joint)
        forward, backward = partition(joint, inputs, **options)
        if not self.are_inlined:
            return forward, backward
        graphs = PartitionedGraphs(forward, backward, options["num_fwd_outputs"])
        try:
            changes_tensors = inlining.inline(graphs, self._choose(graphs), self._backend)
            # Hooks that only observe, as a profiler's do, stay in Python so that they run at every step.
            self.are_inlined = changes_tensors or self._given is not None
        except HookError as error:
            if self._given is not None:
                raise
            # Such a program runs under torch.compile, and so it must here.
            warnings.warn(f"{error} Until then they run around the graphs.", stacklevel=1)
            self.are_inlined = False
            self._cannot_be_traced = True
        if not assign.side_streams(forward.graph):  # the sync pass cannot see the copies' own stream
            offload.overlap_moves(graphs)
        return graphs.finish()

    def guard(self, compiled: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        """Installs a Dynamo guard on the hooks, and returns the function to call instead of `compiled`."""
        given = self._given
        names = self._names
        current = self._current()
        after = fingerprint(current, (), names)
        # State that changed during tracing, such as a call counter, would fail the guard at every step.
        ignored = {path for path in self._before | after if self._before.get(path) != after.get(path)}
        if self._cannot_be_traced:  # they run as Python, and so may read what they like
            ignored |= {path for path in after if len(path) == 2}  # (pack or unpack, a name that it reads)
        expected = None if current is None else fingerprint(current, ignored, names)

        def is_unchanged() -> bool:
            hooks = given if given is not None else saved_hooks.active_hooks()
            return expected == (None if hooks is None else fingerprint(hooks, ignored, names))

        def call(*args: Any) -> Sequence[Any]:
            with saved_hooks.hooks_disabled():
                return compiled(*args)

        saved_hooks.recompile_unless(is_unchanged, "the saved-tensor hooks are the same")
        return call if self.are_inlined else compiled

    def _current(self) -> Any:
        return self._given if self._given is not None else saved_hooks.active_hooks()

    def _choose(self, graphs: PartitionedGraphs) -> dict[fx.Node, list[Pair]]:
        if self._describer is None:
            return dict.fromkeys(inlining.activations(graphs), self.pairs)
        nodes = {node.name: node for node in graphs.saved_to_placeholder}
        records = self._describer.saved(graphs.forward, graphs.backward, len(graphs.outputs))
        return {nodes[each.node]: self._ask_policy(each) for each in records}

    def _ask_policy(self, record: Saved) -> list[Pair]:
        try:
            answer = self._given(record)
        except (AttributeError, TypeError) as error:
            raise HookError(
                f"saved= is one function, and so is taken as a policy. On the record of {record.name} "
                f"it failed with {type(error).__name__}: {error}. If it is a hook, pass (pack, unpack)."
            ) from error
        return as_pairs(answer, f"For {record.name}, the policy must return")
