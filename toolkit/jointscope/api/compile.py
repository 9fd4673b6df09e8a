"""`compile`, `ordered_partition` and `graphed`. They import torch only when called."""

import math
import numbers
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from jointscope.runtime.limit.setting import Setting


def compile(
    fn: Callable[..., Any],
    *,
    backend: Literal["inductor", "aot_eager"] = "inductor",
    partition: Literal["min-cut", "ordered"] | Callable[..., Any] = "min-cut",
    saved: Any = None,
    streams: Literal["annotated", "auto"] | None = None,
    peak: int | str | None = None,
    memory: int | str | None = None,
    pinned: int | str | None = None,
    **torch_compile_options: Any,
) -> Callable[..., Any]:
    """`torch.compile`, with control over the partitioner, saved tensor hooks, streams and memory.

    >>> import torch, jointscope as js
    >>> x = torch.ones(4, requires_grad=True)
    >>> js.compile(lambda x: (x * x).sum(), backend="aot_eager", partition="ordered")(x).backward()
    >>> x.grad
    tensor([2., 2., 2., 2.])

    Args:
        fn: a function or an `nn.Module`.
        backend: what generates the kernels.
        partition: what splits the joint graph into forward and backward: torch's "min-cut" partitioner,
            "ordered" (`ordered_partition`), or a function with the same signature.
        saved: saved tensor hooks to trace into the graphs: `(pack, unpack)`, a list of such pairs, or a
            function from a `Saved` record to either or to None. By default, the hooks active at the call.
        streams: "annotated" runs forward and backward on the streams that the code names, with the waits
            that they need. In code that names none, "auto" gives streams to independent branches and to
            weights' gradients, wherever a trial finds that faster. None uses only the caller's stream.
        memory: a limit on all that the training step has allocated on the device, in bytes, as "70GiB" or as
            "90%". All that is compiled with it shares it. To fit, activations are recomputed, offloaded or
            packed by `saved`, and a head with its loss runs in chunks. If that is not enough, the first
            backward raises `PeakError`.
        pinned: with `memory`, the most pinned host memory that offloading may use. 0 turns it off.
        peak: like `memory`, but only for what one call of one compiled region allocates.
        torch_compile_options: `fullgraph`, `dynamic`, `mode`, `options` and so on, passed on.
    """
    import torch

    from jointscope.fx.callables import describe_callable
    from jointscope.internals import backends, support
    from jointscope.internals.patches import calls, inlined_compiles
    from jointscope.runtime.compile.backend import Backend
    from jointscope.runtime.compile.fingerprint import ByFingerprint
    from jointscope.runtime.compile.hooks import as_pairs
    from jointscope.runtime.limit import sharing

    support.warn_if_untested("js.compile")
    if isinstance(fn, type) or not callable(fn):
        raise TypeError(f"fn must be a function or an nn.Module, not {fn!r:.60}. Pass model, not model(x).")
    if calls.is_compiled(fn):
        raise ValueError("fn is compiled already, and would keep its own settings. Pass the original.")
    if backend not in backends.NAMES:
        raise ValueError(f'backend must be "inductor" or "aot_eager", not {backend!r}.')
    if not callable(partition) and partition not in ("min-cut", "ordered"):
        raise ValueError(f'partition must be "min-cut", "ordered" or a function, not {partition!r:.60}.')
    if not callable(saved):
        saved = list(as_pairs(saved, "saved must be a policy function,")) if saved is not None else None
    if streams not in ("annotated", "auto", None):
        raise ValueError(f'streams must be "annotated", "auto" or None, not {streams!r}.')
    check_dynamic(torch_compile_options.get("dynamic"))
    mode = torch_compile_options.pop("mode", None)
    options = torch_compile_options.pop("options", None)
    settings = backends.inductor_settings(mode, options, torch_compile_options.get("dynamic"))
    if settings and backend != "inductor":
        raise ValueError(f"mode and options are Inductor's. Leave them out with backend={backend!r}.")
    uses_cuda_graphs = backend == "inductor" and backends.uses_cuda_graphs(settings)
    partition_fn = partition if callable(partition) else ordered_partition if partition == "ordered" else None
    from_options = settings.pop("custom_partitioner_fn", None)  # left in, it would replace our passes
    partition_fn = partition_fn or from_options
    limit = None if peak is None else parse_bytes(peak)
    setting = _memory_setting(memory, pinned)
    conflicts = {
        "peak=, since it works out each region's share itself": setting and limit,
        "partition=, since it chooses the partition itself": partition_fn,
        "a policy as saved=, since it chooses for each tensor itself; give a pair": callable(saved),
        "streams=, since each stream has a memory pool of its own": streams,
        "cudagraph trees, which keep a memory pool of their own": uses_cuda_graphs,
    }
    if (limit or setting) and (conflict := next((text for text, given in conflicts.items() if given), None)):
        argument = "memory" if setting else "peak"
        raise ValueError(f"{argument}= cannot be combined with {conflict}. Leave one of them out.")
    compiled: Callable[..., Any] = torch.compile(
        fn,
        backend=Backend(backend, streams, settings, partition_fn, ByFingerprint(saved), limit, setting),
        **torch_compile_options,
    )
    if compiled is not fn:  # disable=True returns fn itself
        inlined_compiles.register(compiled, describe_callable(fn)[0])
    if setting:
        sharing.claim(setting, fn, compiled)
    return compiled


def _memory_setting(memory: int | str | None, pinned: int | str | None) -> "Setting | None":
    from jointscope.runtime.limit.setting import Setting

    if memory is None:
        if pinned is not None:
            raise ValueError("pinned= bounds what memory= offloads. Pass memory= too, or leave it out.")
        return None
    bound = None if pinned is None else parse_bytes(pinned, "pinned", least=0)
    if not (isinstance(memory, str) and "%" in memory):
        return Setting(parse_bytes(memory, "memory"), 0.0, bound)
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", memory)
    if not (match and 0 < float(match[1]) <= 100):
        raise ValueError(
            f'memory must be a percentage above 0 and up to 100, such as "90%", not {memory!r:.60}.'
        )
    return Setting(0, float(match[1]) / 100, bound)


def check_dynamic(dynamic: Any) -> None:
    if dynamic not in (True, False, None):
        raise TypeError(f"dynamic must be True, False or None, as for torch.compile, not {dynamic!r:.60}.")


def parse_bytes(size: int | str, argument: str = "peak", least: int = 1024) -> int:
    match = re.fullmatch(r"\s*(\d*\.?\d+)\s*([kKMGT]i?)?B\s*", size) if isinstance(size, str) else None
    nbytes: Any = size
    if match:
        prefix = match[2] or " "
        nbytes = float(match[1]) * (1024 if "i" in prefix else 1000) ** " KMGT".index(prefix[0].upper())
    if not isinstance(nbytes, numbers.Real) or not least <= float(nbytes) < math.inf:
        raise ValueError(
            f'{argument} must be a number of bytes from {least} up, or a size such as "1.2GiB", '
            f"not {size!r:.60}."
        )
    return math.ceil(float(nbytes))


def ordered_partition(
    joint: "GraphModule", inputs: Any, *, num_fwd_outputs: int, **rest: Any
) -> "tuple[GraphModule, GraphModule]":
    """A `partition_fn` for AOTAutograd that keeps each op in forward or backward, where eager runs it.

    >>> import torch, jointscope as js
    >>> from functorch.compile import aot_function, nop
    >>> x = torch.zeros(1, requires_grad=True)
    >>> torch.autograd.grad(aot_function(torch.sin, nop, partition_fn=js.ordered_partition)(x), x)
    (tensor([1.]),)
    """
    from jointscope.passes.partition import ordered

    return ordered.partition(joint, num_fwd_outputs)


def graphed(
    train_step: Callable[..., Any], *, static: Iterable[Any] = (), max_graphs: int = 16
) -> Callable[..., Any]:
    """Replays all of `train_step`, backward and a capturable optimizer included, as one CUDA graph.

    Each call has the effect of one eager step: the first warms up, the second records, later ones replay.
    New shapes, hyperparameters or parameter addresses get a new recording. Replays run no Python.

    >>> import torch, jointscope as js
    >>> w = torch.ones(1, device="cuda", requires_grad=True)
    >>> step = js.graphed(lambda x: (w * x).sum().backward())
    >>> [step(torch.ones(1, device="cuda")) or w.grad.item() for _ in range(5)]
    [1.0, 2.0, 3.0, 4.0, 5.0]

    Args:
        train_step: a function that runs the step. It may call compiled code.
        static: tensors, modules or optimizers to use in place, besides those reachable from the step.
        max_graphs: how many recordings to keep. The least recently used is evicted.
    """
    import torch

    from jointscope.internals import support
    from jointscope.runtime.graphed.step import Graphed

    support.warn_if_untested("js.graphed")
    if isinstance(train_step, type) or not callable(train_step):
        raise TypeError(f"train_step must be a function, not {train_step!r:.60}. Pass step, not step(x).")
    if type(max_graphs) is not int or max_graphs < 1:
        raise ValueError(f"max_graphs must be a whole number from 1 up, not {max_graphs!r}.")
    static_types = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    roots = [static] if isinstance(static, static_types) else list(static)
    for each in roots:
        if not isinstance(each, static_types):
            raise TypeError(
                f"static takes tensors, modules and optimizers, not {each!r:.60}. Pass the object itself."
            )
    if not torch.cuda.is_available():
        raise RuntimeError(
            "js.graphed replays CUDA graphs, and CUDA is not available here. Call the step itself."
        )
    return Graphed(train_step, roots, max_graphs)
