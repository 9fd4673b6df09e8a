"""Puts the joint graph of one frame on its streams, and compiles forward and backward to run on them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from jointscope.analysis.happens_before import races
from jointscope.fx import editing
from jointscope.internals import backends, blas, effects, fx_meta, partitions, streams, transfers
from jointscope.internals.backends import BoxedFn, Codegen
from jointscope.internals.listener import listeners
from jointscope.internals.patches import dynamo
from jointscope.internals.streams import Stream
from jointscope.model.records import Phase, StreamChoice
from jointscope.passes.streams import assign, branches, order, stream_code, sync, weight_gradients
from jointscope.passes.streams.stream_code import StreamError
from jointscope.runtime.compile.executor import Executor
from jointscope.runtime.compile.trial import ONE_STREAM, Fastest


@dataclass
class StreamPasses:
    """`bound` has the real stream for each side stream."""

    device: torch.device
    bound: dict[Stream, torch.Stream]
    is_auto: bool

    def on_joint(self, joint: fx.GraphModule) -> bool:
        if self._may_choose(joint):
            self._assign(branches.lanes(joint.graph, is_joint=True))
        if not assign.side_streams(joint.graph):
            return False
        (assign.assign_backward_of_lanes if self.is_auto else assign.assign_backward)(joint.graph)
        assign.assign_remaining(joint.graph)
        backends.cse_within_groups(joint, assign.stream_key)
        return True

    def lower(
        self, module: fx.GraphModule, kind: Literal["forward", "backward", "inference"], codegen: Codegen
    ) -> BoxedFn:
        phase = "forward" if kind == "inference" else kind
        transfers.warn_of_pinned_memory(module.graph)
        # The original stays as it is, to be compiled for one stream.
        spread = editing.copy_of(module) if self.is_auto or codegen.uses_trees else module
        # Ranks may time differently, and one that ran a collective more often would hang the others.
        is_timed = self.is_auto and not any(map(effects.may_communicate, fx_meta.all_nodes(module)))
        if kind == "inference" and self._may_choose(module):
            self._assign(branches.lanes(spread.graph))
        elif kind == "backward" and is_timed and self._may_choose(module):
            self._move_weight_gradients(spread.graph)
        if not assign.side_streams(spread.graph):
            for listener in listeners if self.bound else ():
                listener.on_stream_schedule(module, phase)
            with transfers.keep_copy_order(module.graph):
                return codegen.whole()
        _synchronise(spread, phase)
        if not is_timed:
            executor = Executor(spread, codegen.piece, self.device, self.bound)
            return codegen.in_trees(executor) if codegen.uses_trees else executor
        ways = self._ways(spread, codegen)
        inputs = module.graph.find_nodes(op="placeholder")
        mutated = {inputs.index(each) for each in partitions.mutated_placeholders(module.graph) & {*inputs}}
        report = functools.partial(_report, dynamo.current_compile_id())
        with transfers.keep_copy_order(module.graph):
            return codegen.whole(
                lambda whole: Fastest({ONE_STREAM: whole} | ways, phase, self.device, mutated, report)
            )

    def _ways(self, spread: fx.GraphModule, codegen: Codegen) -> dict[str, BoxedFn]:
        """One executor, with cuBLAS left as it is, and held to each stream's share of the GPU."""
        count = 1 + len(assign.side_streams(spread.graph))
        is_limited, shares = False, []

        def compile_piece(piece: fx.GraphModule) -> BoxedFn:
            shares.append(share := branches.share_of_device(piece.graph, count))
            free = codegen.piece(piece)
            limited = blas.with_sm_limit(share, self.device, free) if share < 1 else free
            return lambda args: (limited if is_limited else free)(args)

        def run(limits: bool, args: list[Any]) -> Sequence[Any]:
            nonlocal is_limited
            is_limited = limits
            return executor(args)

        executor = Executor(spread, compile_piece, self.device, self.bound)
        ways: dict[str, BoxedFn] = {f"on {count} streams": functools.partial(run, False)}
        if min(shares) < 1:
            ways[f"on {count} streams that share the SMs"] = functools.partial(run, True)
        return ways

    def _may_choose(self, module: fx.GraphModule) -> bool:
        return self.is_auto and not stream_code.why_single_stream(module)

    def _move_weight_gradients(self, backward: fx.Graph) -> None:
        assign.assign_remaining(backward)
        weight_gradients.split_convolutions(backward)
        numbers = {self._named(lane): lane for lane in range(1, branches.MAX_STREAMS)}
        present = {node: numbers.get(streams.stream_of(node), 0) for node in backward.nodes}  # type: ignore[arg-type]
        if moved := weight_gradients.lanes(backward, present):
            self._assign({node: lane for node, lane in present.items() if node.op == "call_function"} | moved)
            order.delay(backward, moved)  # what is recomputed for them can then fuse with the ops that follow

    def _assign(self, lanes: Mapping[fx.Node, int]) -> None:
        names = {lane: self._named(lane) for lane in sorted(set(lanes.values()) - {0})}
        self.bound |= {name: _auto_stream(self.device, lane) for lane, name in names.items()}
        for node, lane in lanes.items() if names else ():
            streams.set_stream(node, names.get(lane))

    def _named(self, lane: int) -> Stream:
        return Stream(streams.key_of(_auto_stream(self.device, lane)), f"auto {lane}")


def _synchronise(module: fx.GraphModule, phase: Phase) -> None:
    if part := stream_code.why_single_stream(module):
        raise StreamError(
            f"js.compile cannot run this graph on several streams, because {part}. Move that out of the "
            "compiled function, or pass streams=None to run on one."
        )
    assign.assign_remaining(module.graph)
    order.keep_fusions(module.graph)
    sync.synchronise(module, phase)
    if races(sync.commands_of(module, phase)):
        raise StreamError(
            "js.compile left a race in the graph, which is a bug in jointscope. Pass streams=None."
        )
    for listener in listeners:
        listener.on_stream_schedule(module, phase)


def _report(compile_id: str, choice: StreamChoice) -> None:
    for listener in listeners:
        listener.on_stream_choice(compile_id, choice)


@functools.cache
def _auto_stream(device: torch.device, lane: int) -> torch.Stream:
    """Shared by all graphs, since each stream has a memory pool and a cuBLAS workspace of its own."""
    return torch.Stream(device)
