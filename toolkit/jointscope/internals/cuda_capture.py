"""Captures a step as a CUDA graph, and leaves CUDA usable if that fails."""

import gc
import inspect
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jointscope.internals.effects import written_arguments
from jointscope.internals.fx_meta import storage_of, tensors_in
from jointscope.internals.patches import table
from jointscope.internals.patches.dynamo import is_compiling

_RECORD_STREAM = torch.ops.aten.record_stream.default  # its schema declares a write, but it makes none
# Torch 2.16 registers a graph's generators by itself, but must be told how many there can be.
_COUNTS_GENERATORS = "num_rng_states" in inspect.signature(torch.cuda.CUDAGraph.__new__).parameters
_SPARE_GENERATORS = 8  # torch's default, for the device's own and those that were not found
# After a failed capture the allocators still point to the graph, so it must never be freed.
_broken_graphs: list[torch.cuda.CUDAGraph] = []


class Uncapturable(Exception):
    """Raised at the op that a CUDA graph cannot hold. Its arguments are what the op does, and the fix."""


def writes_to_input(name: str) -> Uncapturable:
    return Uncapturable(f"writes to {name}, which is copied in", "Name it in static=, or write to a clone.")


class NeedsCompiling(BaseException):
    """Dynamo began to compile in a capture. It would take an Exception for a failure of its own."""


class CaptureChecker(TorchDispatchMode):
    """Raises at each op that a replay would get wrong. It does not see compiled and Triton kernels."""

    supports_higher_order_operators = True

    def __init__(self, read_only: dict[object, str], forbidden: dict[object, str]) -> None:
        """Storages that the step may not write, and may not use at all, each with the user's name."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._read_only = read_only
        self._forbidden = forbidden
        self.touched: dict[int, weakref.ref[Tensor]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tensors_in((args, kwargs)) if not each.is_meta]
        if isinstance(op, torch._ops.OpOverload) and not op.is_view and op is not _RECORD_STREAM:
            self._inspect(op, tensors, tensors_in([*written_arguments(op, args, kwargs)]))
        self.touched |= {id(tensor): weakref.ref(tensor) for tensor in tensors}
        results = op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()) and all(
            each.is_cpu for each in tensors_in(results)
        ):
            raise Uncapturable("draws random numbers on the CPU", "Draw them on the GPU.")
        return results

    def _inspect(self, op: Any, tensors: list[Tensor], written: list[Tensor]) -> None:
        for tensor in tensors:
            # A CPU scalar becomes a kernel argument, and js.graphed records again if it changes.
            if (
                tensor.is_cpu
                and (tensor.numel() > 1 or any(tensor is each for each in written))
                and not tensor.is_pinned()
            ):
                raise Uncapturable("uses a CPU tensor", "Move that tensor to the GPU before the step.")
            if name := self._forbidden.get(storage_of(tensor)):
                raise Uncapturable(f"reaches {name} by a way that was not found", "Pass it in static=.")
        for tensor in written:
            if name := self._read_only.get(storage_of(tensor)):
                raise writes_to_input(name)


@contextmanager
def own_workspaces() -> Iterator[None]:
    """A lasting graph needs its own cuBLAS workspaces: torch frees shared ones (pytorch/pytorch#193402)."""
    torch.cuda.synchronize()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


def new_graph(generators: int) -> torch.cuda.CUDAGraph:
    options: Any = {"num_rng_states": generators + _SPARE_GENERATORS} if _COUNTS_GENERATORS else {}
    return torch.cuda.CUDAGraph(**options)


@contextmanager
def capturing(
    graph: torch.cuda.CUDAGraph, pool: Any, generators: Iterable[torch.Generator]
) -> Iterator[None]:
    """Captures the block's work on the current stream into `graph`."""

    def refuse_to_compile(*args: Any, **kwargs: Any) -> None:
        raise NeedsCompiling

    def refuse_to_sync(*args: Any, **kwargs: Any) -> None:
        raise Uncapturable("waits for the GPU", "Move that out of the step.")

    torch.cuda.synchronize()
    with ExitStack() as stack:
        if gc.isenabled():  # freeing another CUDA graph would break this capture (pytorch/pytorch#161037)
            gc.disable()
            stack.callback(gc.enable)
        # These raise before a sync or a compile invalidates the capture, so it can still end cleanly.
        stack.callback(_set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        _set_sync_debug_mode(2)
        table.CAPTURE_GUARDS.wrap(stack, "_cuda_synchronize", refuse_to_sync)
        table.CAPTURE_GUARDS.wrap(stack, "_accelerator_synchronizeDevice", refuse_to_sync)
        table.CAPTURE_GUARDS.wrap(stack, "_compile", refuse_to_compile)
        for generator in () if _COUNTS_GENERATORS else generators:
            graph.register_generator_state(generator)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):
                _end_capture(graph, pool)
            raise
        _end_capture(graph, pool)


def scaler_stages(scalers: Iterable[torch.GradScaler]) -> list[object]:
    """Which optimizers each has unscaled or stepped since its last update. It notes that in Python."""
    states = (each._per_optimizer_states for each in scalers if each.is_enabled())
    return [(key, state["stage"]) for each in states for key, state in each.items()]


@contextmanager
def restoring_on_error(scalers: Iterable[torch.GradScaler]) -> Iterator[None]:
    """If a scaler kept the stages of a failed capture, it would not unscale those gradients next."""
    states = [each._per_optimizer_states for each in scalers if each.is_enabled()]
    before = [{key: dict(value) for key, value in each.items()} for each in states]
    try:
        yield
    except BaseException:
        for state, old in zip(states, before, strict=True):
            state.clear()
            state.update(old)
        raise


@contextmanager
def hidden_generators(found: set[torch.Generator]) -> Iterator[None]:
    """Adds those with which compiled checkpoints draw the same numbers again. No object leads to them."""

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(generator := kwargs.get("rng_state"), torch.Generator) and not is_compiling():
            found.add(generator)
        return original(*args, **kwargs)

    with ExitStack() as stack:
        table.HIDDEN_GENERATORS.wrap(stack, "__call__", call)
        yield


def is_broken(graph: torch.cuda.CUDAGraph) -> bool:
    return graph in _broken_graphs


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns if the graph is empty
        try:
            graph.capture_end()
        except RuntimeError:
            _broken_graphs.append(graph)
            with suppress(RuntimeError):  # a failed capture_end may skip this (pytorch/pytorch#180395)
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)
            # The default generator stays in capture mode until some capture ends (pytorch/pytorch#171265).
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise


def _set_sync_debug_mode(mode: int) -> None:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
        torch.cuda.set_sync_debug_mode(mode)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def clone_floats(tensors: list[Tensor]) -> list[Tensor]:
    """Clones floating-point tensors in one foreach kernel."""
    return list(torch._foreach_mul(tensors, 1)) if tensors else []


def unowned_alias(tensor: Tensor) -> Tensor:
    """A tensor at the address that `tensor` has now. It neither owns that memory nor follows a move."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def is_sole_owner(tensor: Tensor) -> bool:
    """Whether nothing else shares its storage. The tensor is one user, and the Python storage another."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def move_out_of_pool(tensor: Tensor) -> None:
    """Gives its storage new memory with the same values. Its views follow."""
    storage = tensor.untyped_storage()
    storage.resize_(storage.nbytes())
