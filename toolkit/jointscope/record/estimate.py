"""Estimates a step's memory on meta tensors, which have shapes and no data."""

import re
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from jointscope.fx.objects import reachable, tensors_in
from jointscope.fx.sources import user_source
from jointscope.internals import dispatch, errors
from jointscope.internals.patches import meta_device
from jointscope.model.profile import Allocation, GraphRef, Profile
from jointscope.model.records import Phase, Run
from jointscope.record.meta_memory import Storage, Storages
from jointscope.record.names import Name
from jointscope.record.session import Observed, Session
from jointscope.record.step import Step

_PHASES: tuple[Phase, ...] = ("forward", "backward")
_LIMITS = (
    "The tensors are on the meta device, so nothing ran and Inductor generated no code. Memory is an "
    "estimate, without the workspaces of cuBLAS and cuDNN, fragmentation and the CUDA context."
)
_READS_VALUES = re.compile(r"cannot be called on meta tensors|copy out of meta tensor|data-independent impl")


def is_on_meta(step: Step) -> bool:
    given = list(tensors_in((step.args, step.kwargs)))
    if accelerated := [each for each in given if not each.is_cpu]:
        return any(each.is_meta for each in accelerated)
    parameters = [each for each in reachable([step.fn]) if issubclass(type(each), nn.Parameter)]
    return bool(parameters) and all(each.is_meta for each in parameters)


def estimate_step(step: Step, session: Session, steps: int, is_profiled: bool) -> Observed:
    """The profile is that of one more step, since the first creates the optimizer's state."""
    if step.weighted:
        raise ValueError("js.check compares values, and meta tensors have none. Use a small real model.")
    objects = list(reachable([step.fn, step.loss, step.args, step.kwargs]))
    session.recorder.note(_LIMITS)
    try:
        storages = _run(step, objects, steps + is_profiled)
    except Exception as error:
        if _READS_VALUES.search(str(error)):
            source = user_source(traceback.extract_tb(error.__traceback__))
            raise RuntimeError(
                f"The step reads a tensor's values at {source} ({source and source.text}), and meta tensors "
                "have none. For the estimate, leave out .item(), .tolist(), copies to the CPU, branches on "
                "a tensor and indexing by a mask."
            ) from error
        if not errors.involves_compiler(error):
            raise
        session.blame_compiler(error)
        storages = []
    observed = session.observed()
    for each in objects:
        session.recorder.names.add(each)
    allocations = tuple(_allocations(storages, observed.run, session.recorder.names.by_id()))
    profile = Profile(allocations=allocations, is_estimate=True) if is_profiled and allocations else None
    return replace(observed, run=replace(observed.run, device="meta", profile=profile))


def _run(step: Step, objects: list[Any], steps: int) -> list[Storage]:
    """The storages of the last step."""
    tensors = [each for each in objects if issubclass(type(each), Tensor)]
    optimizers = [each for each in objects if issubclass(type(each), torch.optim.Optimizer)]
    storages = Storages([each for each in tensors if each.is_leaf and each.requires_grad])
    with ExitStack() as stack:
        state = step.keep_state(stack)
        meta_device.act_as_a_gpu(stack)
        meta_device.replace_inductor(stack, storages.run_graph)
        storages.add(tensors)
        stack.enter_context(dispatch.ResultObserver(storages.add_eager))
        for _ in range(steps):
            if not optimizers:  # else the step decides when its gradients are freed
                state.reset_gradients()
            storages.restart()
            storages.label(step.run(state, resets_gradients=False).output, "output")
            for tensor in tensors:
                if isinstance(tensor, nn.Parameter):
                    storages.label(tensor, "parameter", tensor)
                storages.label([each.state.get(tensor) for each in optimizers], "optimizer", tensor)
        return [replace(each) for each in storages.all]  # as they are now, before the state is restored


def _allocations(storages: list[Storage], run: Run, names: dict[int, Name]) -> Iterator[Allocation]:
    nodes = {
        (region.compile_id, stage, node.name): (GraphRef(index, stage), node)
        for index, region in enumerate(run.regions)
        for stage in _PHASES
        for node in getattr(getattr(region, stage), "nodes", ())
    }
    outputs = {
        (region.compile_id, "forward", output.node)
        for region in run.regions
        for output in (region.forward.outputs if region.forward else ())
    }
    for storage in storages:
        role = "output" if storage.role == "saved" and storage.node in outputs else storage.role
        made = Allocation(storage.nbytes, role, storage.start, storage.end, source=storage.source)
        if storage.node in nodes:
            graph, node = nodes[storage.node]
            made = replace(
                made, graph=graph, node=node.name, module=node.module, source=node.source or made.source
            )
        if name := names.get(storage.owner or 0):
            made = replace(
                made, module=name.text if name.kind == "module" else name.text.rpartition(".")[0] or None
            )
        yield made
