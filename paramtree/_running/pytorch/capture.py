"""Keeps the result of each operator of a PyTorch module, with what it was made from."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._models.arguments import Inputs, Method
from paramtree._models.outputs import named_outputs
from paramtree._models.pytorch.observer import Observer, as_tensors
from paramtree._running.rounding import narrowest
from paramtree._running.run import Parameter, Run, Source, Value, keep, named_arrays

_COPIES = frozenset(["clone", "_to_copy", "_unsafe_view", "lift_fresh_copy"])
_RESHAPES = frozenset(["view", "_unsafe_view"])


def capture_module(model: Any, inputs: Inputs, method: Method) -> Run:
    """Runs a module on copies of its tensors, on the device that they are on."""
    weights = _weights(model)
    device = next((tensor.device for tensor in weights.values()), None)
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    inputs = as_tensors(inputs, like=(device, dtype))
    if any(t.is_meta for t in (*weights.values(), *_tensors(tuple(inputs)))):
        raise UsageError("The reference is run, so its weights and inputs need values.")
    keeper = _Keeper()
    result = keeper.run(model, inputs, method, with_values=True)
    outputs = {
        name: keeper.source(tensor).value(-1, _numbers(tensor).copy(), "", "output")
        for name, tensor in named_outputs(result, torch.is_tensor).items()
    }
    for output in outputs.values():
        output.module = keeper.values[output.parents[-1]].module if output.parents else ""
    parameters = {
        name: Parameter.of(name, functools.partial(_numbers, tensor))
        for name, tensor in weights.items()
    }
    training = any(m.training and hasattr(m, "running_mean") for m in model.modules())
    precision = narrowest({str(dtype).removeprefix("torch.") for dtype in keeper.dtypes})
    return Run(keeper.values, keeper.inputs, outputs, parameters, precision, training)


class _Keeper(Observer):
    """Follows tensors by where they are in memory, so that a write through a view is seen."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.inputs: dict[str, int] = {}
        self.dtypes: set[Any] = set()
        self._storages: dict[int, dict[Any, Source]] = {}
        self._paused = False

    def start(self, root: Any, inputs: Inputs) -> None:
        for name, tensor in _weights(root).items():
            self._set(tensor, Source(parameters=frozenset([name])), fresh=True)
        for name, tensor in named_arrays(inputs, torch.is_tensor, root.forward).items():
            if tensor.numel():
                self.inputs[name] = len(self.values)
                self._set(tensor, self._keep(tensor, "input", Source(live=True)), fresh=True)

    def source(self, tensor: Any) -> Source:
        views = self._storages.get(_storage(tensor), {})
        return views.get(_view(tensor)) or Source.joined(views.values())

    def call_module(
        self, module: Any, run: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        result = run(*args, **kwargs)
        self._paused = True
        for tensor in _tensors(result):
            source = self.source(tensor)
            # A table of positions is worth keeping, but not a weight that is handed on.
            if not source.live and tensor.is_floating_point() and not self._is_weight(tensor):
                self._set(tensor, source := self._keep(tensor, "table", source), fresh=False)
            if value := self._value_of(tensor, source):
                value.edge = True
        self._paused = False
        return result

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if self._paused:
            return result
        name, given = op.overloadpacket.__name__, _tensors((args, kwargs))
        if name.endswith("_like") or name.startswith("new_"):
            given = []  # These take only a shape.
        numbers = Source(constants=frozenset(x for x in args if isinstance(x, float)))
        source = Source.joined([numbers, *map(self.source, given)])
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            source = source._replace(random=True)
        given = [tensor for tensor in given if tensor.numel()]
        copies = name in _COPIES or (name == "cat" and len(given) == 1)  # As onto an empty cache.
        for tensor in _tensors(result):
            shared = any(_storage(tensor) == _storage(other) for other in given)
            moved = copies or (shared and not op._schema.is_mutable)
            made = source
            if source.live and tensor.is_floating_point() and tensor.numel():
                self.dtypes.add(tensor.dtype)
                if not moved or tensor.numel() < given[0].numel() or given[0].is_complex():
                    made = self._keep(tensor, name.strip("_"), source)
                elif name in _RESHAPES:
                    self._refine(given[0], tensor)
            if shared and not moved:  # It was written to, so all views of it have changed.
                views = self._storages.get(_storage(tensor), {})
                views.update({key: Source.joined([old, made]) for key, old in views.items()})
            self._set(tensor, made, fresh=not shared)
        return result

    def _keep(self, tensor: Any, op: str, source: Source) -> Source:
        return keep(self.values, _numbers(tensor).copy(), self.path.replace("/", "."), op, source)

    def _set(self, tensor: Any, source: Source, *, fresh: bool) -> None:
        if fresh:
            self._storages.pop(_storage(tensor), None)
        self._storages.setdefault(_storage(tensor), {})[_view(tensor)] = source

    def _is_weight(self, tensor: Any) -> bool:
        return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)

    def _value_of(self, tensor: Any, source: Source) -> Value | None:
        """The kept value that a tensor is, in some layout."""
        if len(source.parents) != 1 or source.parameters:
            return None
        value = self.values[min(source.parents)]
        return value if value.array.size == tensor.numel() else None

    def _refine(self, old: Any, new: Any) -> None:
        """Gives a value back the axes that were joined for a matrix product."""
        value = self._value_of(old, self.source(old))
        same = value and value.op != "input" and value.array.shape == old.shape
        if value and same and old.is_contiguous() and new.ndim > old.ndim:
            value.array = value.array.reshape(new.shape)


def _weights(model: Any) -> dict[str, Any]:
    named = itertools.chain(model.named_parameters(), model.named_buffers())
    return {name: t for name, t in named if t.is_floating_point() and t.numel()}


def _tensors(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if torch.is_tensor(x) and x.layout == torch.strided]


def _numbers(tensor: Any) -> Array:
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if narrow else tensor).numpy(force=True)  # type: ignore[no-any-return]


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _view(tensor: Any) -> Any:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
