"""Lists what exists when a traced step begins: the modules with their names, and the blocks of memory.

It keeps ids and addresses, and no object alive.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from jointscope.fx.objects import tensors_in
from jointscope.internals import autograd, trace
from jointscope.internals.patches.calls import uncompiled
from jointscope.model.profile import MemoryRole
from jointscope.record.names import Name, without_orig_mod

Address = tuple[torch.device, int]


class Freed(NamedTuple):
    """The payload of a mark. The profiler misses the frees of host memory that is older than itself."""

    pointer: int


class Owner(NamedTuple):
    """`holder` is the id of the module or the optimizer that makes a block part of a step."""

    role: MemoryRole
    module: int | None
    holder: int


class Census:
    def __init__(self, known: Iterable[object]) -> None:
        """`known` are modules and optimizers, which the garbage collector does not list after `gc.freeze`."""
        everything = gc.get_objects()
        for each in known:
            everything += each.modules() if isinstance(each, nn.Module) else [each]
        # isinstance would run the __class__ property of every lazy proxy in the process.
        kinds = set(map(type, everything))
        wanted = {kind for kind in kinds if issubclass(kind, _KINDS)}
        found = list({id(each): each for each in everything if type(each) in wanted}.values())
        self.has_other_profiler = any(map(trace.is_prepared, found))
        self.owners: dict[Address, Owner] = {}
        self.blocks: dict[Address, int] = {}
        self.pool_bytes: Counter[int] = Counter()
        self._paths: dict[int, tuple[int, str]] = {}  # each module's outermost one, and its path in that
        self._children: dict[tuple[int, str], int] = {}
        self._classes: dict[int, str] = {}
        self._host_storages: list[weakref.ref[torch.UntypedStorage]] = []
        self._add_modules(
            [each for each in found if isinstance(each, nn.Module) and "_modules" in vars(each)]
        )
        for optimizer in (each for each in found if isinstance(each, torch.optim.Optimizer)):
            self._add_optimizer(optimizer)
        for tensor in (each for each in found if isinstance(each, Tensor)):
            self._addresses(tensor)
        for segment in torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ():
            self._add_segment(segment)

    def mark_frees(self, stack: ExitStack, running: trace.Trace) -> None:
        for storage in (reference() for reference in self._host_storages):
            if storage is not None:
                stack.callback(weakref.finalize(storage, running.mark, Freed(storage.data_ptr())).detach)

    def root_of(self, module: int) -> int:
        return self._paths.get(module, (module, ""))[0]

    def submodule(self, module: int, path: str) -> int:
        for name in path.split(".") if path else ():
            module = self._children.get((module, name), 0)
        return module

    def names(self, called: Collection[int], in_graphs: dict[int, Name]) -> dict[int, str]:
        """Names the `called` modules and their relatives, as the graphs do where that is unambiguous."""
        roots = list(dict.fromkeys(self.root_of(each) for each in called if each in self._paths))
        parents = {root for root, path in self._paths.values() if path}.intersection(roots)
        classes = Counter(self._classes[root] for root in roots)
        seen: Counter[str] = Counter()
        titles = {}
        for root in roots:
            name = self._classes[root]
            titles[root] = f"{name}[{seen[name]}]" if classes[name] > 1 else name
            seen[name] += 1
        names = {}
        for module, (root, path) in self._paths.items():
            if root not in titles:
                continue
            if root in in_graphs and module in in_graphs and titles[root] == self._classes[root]:
                names[module] = in_graphs[module].text
            else:
                names[module] = (
                    f"{titles[root]}.{path}" if path and len(parents) > 1 else path or titles[root]
                )
        return names

    def _add_modules(self, modules: list[nn.Module]) -> None:
        inner = {id(child) for each in modules if uncompiled(each) is each for child in each.children()}
        inner |= {id(uncompiled(each)) for each in modules if id(each) in inner}
        roots = [each for each in modules if id(each) not in inner and uncompiled(each) is each]
        roots = [
            each
            for each in roots
            if not isinstance(each, fx.GraphModule) or next(each.parameters(), None) is not None
        ]
        # A graph can hold some of a model's modules too, so the largest root names them.
        for root in sorted(roots, key=lambda root: -sum(1 for _ in root.modules())):
            self._classes[id(root)] = type(root).__name__
            for path, module in root.named_modules():
                self._paths.setdefault(id(module), (id(root), without_orig_mod(path)))
        named = (each for each in modules if id(each) in self._paths)
        for module in sorted(named, key=lambda each: isinstance(each, fx.GraphModule)):
            self._children |= {
                (id(module), name): id(uncompiled(each)) for name, each in module.named_children()
            }
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                self._add_parameter(tensor, id(module), self.root_of(id(module)))

    def _add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                module = self._add_parameter(parameter, None, id(optimizer))
                for tensor in tensors_in(optimizer.state.get(parameter, {})):
                    # A compiled optimizer's graph has its state and the gradients as buffers.
                    self.owners |= dict.fromkeys(
                        self._addresses(tensor), Owner("optimizer", module, id(optimizer))
                    )

    def _add_parameter(self, tensor: Tensor, module: int | None, holder: int) -> int | None:
        owner = self._own(tensor, Owner("parameter", module, holder))
        if tensor.is_leaf and tensor.grad is not None:
            self.owners |= dict.fromkeys(self._addresses(tensor.grad), owner._replace(role="gradient"))
        return owner.module

    def _own(self, tensor: Tensor, owner: Owner) -> Owner:
        for address in self._addresses(tensor):
            owner = self.owners.setdefault(address, owner)
        return owner

    def _addresses(self, tensor: Tensor) -> list[Address]:
        addresses = []
        for storage in (each.untyped_storage() for each in autograd.plain_tensors([tensor])):
            addresses.append(address := (storage.device, storage.data_ptr()))
            if storage.device.type == "cpu" and address not in self.blocks:
                self.blocks[address] = storage.nbytes()
                self._host_storages.append(weakref.ref(storage))
        return addresses

    def _add_segment(self, segment: dict[str, Any]) -> None:
        device, address = torch.device("cuda", segment["device"]), segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                self.blocks[device, address] = block["size"]
            address += block["size"]
        if any(segment["segment_pool_id"]):
            self.pool_bytes[segment["device"]] += segment["total_size"] - segment["allocated_size"]


_KINDS = (nn.Module, Tensor, torch.optim.Optimizer, torch.autograd.profiler.profile)
