"""Finds what a PyTorch run may change, and puts it back afterwards. No weight is copied for that.

Python objects are saved shallowly before the run. A tensor's memory is saved only when an operator
is about to write to it.
"""

import collections
import copy
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from paramtree._core.errors import UsageError
from paramtree._models.outputs import is_number

_OPAQUE = (type, types.FunctionType, types.ModuleType, types.MethodType, torch.Tensor)
_CONTAINERS = (dict, list, set, collections.deque)
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_DEEPEST = 4
"""How far into the user's own objects, such as a trainer, to look for PyTorch's."""


class State:
    """The modules, optimizers and tensors that some objects hold, as they are now.

    Args:
        held: What the reference refers to. Only PyTorch's objects among them are put back.
        inputs: Its arguments, all of which are put back, as a cache must be.
    """

    def __init__(self, held: Iterable[Any], inputs: Any) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._tensors: dict[int, tuple[Any, Any, Any, bool]] = {}
        self._storages: dict[int, tuple[Any, Any]] = {}
        self._generators: list[tuple[Any, Any]] = []
        found = list(_reachable([*held, inputs], _DEEPEST, stop=_STATEFUL))
        modules = [it for it in found if isinstance(it, torch.nn.Module)]
        inner = {id(it) for module in modules for it in list(module.modules())[1:]}
        self.roots = [module for module in modules if id(module) not in inner]
        """The outermost modules."""
        self.has_optimizer = any(isinstance(it, torch.optim.Optimizer) for it in found)
        self.save([inputs, *(it for it in found if isinstance(it, (*_STATEFUL, torch.Tensor)))])
        self.save([it for it in found if isinstance(it, torch.Generator)])
        if any(map(torch.nn.parameter.is_lazy, self.weights().values())):
            raise UsageError(
                "The module has lazy parameters, with no shapes yet. Call it once first."
            )

    def save(self, objects: Iterable[Any]) -> None:
        """Notes the present contents of objects and of all that they hold, unless it has them."""
        for it in _reachable(objects, 64, stop=()):
            if torch.is_tensor(it):
                if it.is_leaf and not torch.nn.parameter.is_lazy(it):
                    self._tensors.setdefault(id(it), (it, it.data, it.grad, it.requires_grad))
            elif isinstance(it, torch.Generator):
                self._generators.append((it, it.get_state()))
            elif not isinstance(it, _OPAQUE):
                for container in filter(_is_plain_container, (it, getattr(it, "__dict__", None))):
                    self._contents.setdefault(id(container), (container, copy.copy(container)))

    def modules(self) -> Iterator[tuple[str, Any]]:
        """Each module with its name. If there are several models, names start with a number."""
        for at, root in enumerate(self.roots):
            yield from root.named_modules(prefix=str(at) if len(self.roots) > 1 else "")

    def weights(self) -> dict[str, Any]:
        """The parameters, buffers and other tensors that the modules have now, each once."""
        found: dict[int, tuple[str, Any]] = {}
        for prefix, module in self.modules():
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            for name, tensor in (*own, *vars(module).items()):
                if torch.is_tensor(tensor) and tensor.layout == torch.strided:
                    found.setdefault(id(tensor), (f"{prefix}.{name}".lstrip("."), tensor))
        return dict(found.values())

    def changed_counters(self) -> dict[str, Any]:
        """The Python integers of the modules that have changed, as tensors."""
        found = {}
        for prefix, module in self.modules():
            _, earlier = self._contents.get(id(vars(module)), (None, {}))
            for name, it in vars(module).items():
                if type(it) is type(earlier.get(name)) is int and it != earlier[name]:
                    found[f"{prefix}.{name}".lstrip(".")] = it
        return {name: torch.tensor(it) for name, it in found.items() if is_number(it)}

    def lasting(self) -> set[str]:
        """The names of the weights that a checkpoint has, but for BatchNorm's unused counter."""
        names: set[str] = set()
        for prefix, module in self.modules():
            own = {*module._parameters, *module._buffers} - module._non_persistent_buffers_set
            if getattr(module, "momentum", 0) is not None:
                own.discard("num_batches_tracked")
            names.update(f"{prefix}.{name}".lstrip(".") for name in own)
        return names

    def tensors(self) -> list[Any]:
        """All the tensors that were saved."""
        return [saved[0] for saved in self._tensors.values()]

    def dtype_of(self, tensor: Any) -> Any:
        """The dtype that a tensor had when it was saved."""
        return self._tensors[id(tensor)][1].dtype if id(tensor) in self._tensors else tensor.dtype

    def before_write(self, tensor: Any) -> None:
        """Saves the memory of a tensor from before the run, on the host."""
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._storages:
            saved = storage.clone() if storage.device.type == "cpu" else storage.cpu()
            self._storages[storage.data_ptr()] = storage, saved

    def was_written(self, tensor: Any) -> bool:
        return tensor.untyped_storage().data_ptr() in self._storages

    def earlier(self, tensor: Any) -> Any:
        """The values that a tensor had before its memory was written to."""
        _, saved = self._storages.get(tensor.untyped_storage().data_ptr(), (None, None))
        if saved is None:
            return tensor.detach()
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(saved, *view)

    def restore(self) -> None:
        """Puts everything back."""
        for storage, saved in self._storages.values():
            if storage.nbytes() != saved.nbytes():
                storage.resize_(saved.nbytes())
            storage.copy_(saved)
        self._storages.clear()
        for tensor, data, gradient, requires_grad in self._tensors.values():
            if not tensor.is_inference():
                tensor.grad = None
                tensor.data = data
                tensor.requires_grad_(requires_grad)
                tensor.grad = gradient
        for generator, state in reversed(self._generators):
            generator.set_state(state)
        for container, contents in self._contents.values():
            if not _same(container, contents):  # Another thread may be reading it.
                container.clear()
                add = container.update if isinstance(container, dict | set) else container.extend
                add(contents)


def _is_plain_container(value: Any) -> bool:
    is_pythons = type(value).__module__ in ("builtins", "collections")
    return is_pythons and isinstance(value, _CONTAINERS)


def _same(container: Any, saved: Any) -> bool:
    items = [[*it, *it.values()] if isinstance(it, dict) else [*it] for it in (container, saved)]
    return list(map(id, items[0])) == list(map(id, items[1]))


def _reachable(roots: Iterable[Any], depth: int, stop: tuple[type, ...]) -> Iterator[Any]:
    """The objects within `depth` references of some others, once each, the nearest first."""
    seen: dict[int, Any] = {}
    level = list(roots)
    for _ in range(depth):
        following: list[Any] = []
        for it in level:
            if id(it) in seen or isinstance(it, str | int | float | None):
                continue
            seen[id(it)] = it
            yield it
            is_foreign = type(it).__module__.partition(".")[0] in ("logging", "jax", "jaxlib")
            if isinstance(it, (*_OPAQUE, *stop)) or is_foreign:
                continue
            if isinstance(it, dict):
                following += [*it.keys(), *it.values()]
            elif isinstance(it, (tuple, *_CONTAINERS)):
                following += it
            following += getattr(it, "__dict__", {}).values()
        level = following
