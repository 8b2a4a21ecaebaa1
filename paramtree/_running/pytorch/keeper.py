"""Keeps the result of each of PyTorch's operators, with what it was made from and where."""

import contextlib
import functools
import linecache
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paramtree._core.leaves.dtypes import Array
from paramtree._models.lines import Place, is_users, place_in
from paramtree._running.arrays import LARGE
from paramtree._running.marking import is_worth_keeping
from paramtree._running.pytorch.state import State
from paramtree._running.pytorch.widening import is_narrow, run_widened
from paramtree._running.shelf import Shelf, Source
from paramtree._running.steps import Step, make_step

_COPIES = frozenset(["clone", "_to_copy", "_unsafe_view", "lift_fresh_copy"])
_RESHAPES = frozenset(["view", "_unsafe_view"])
_PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"])
_ADDING = frozenset(["add_", "sub_", "addcmul_", "addcdiv_"])
_NORMS = frozenset(["native_layer_norm", "native_group_norm"])
_DETACH = re.compile(rb"detach_?\(\)$|^(torch\.)?detach\(")
_NOWHERE = Place()
_SEQUENCES = tuple, list
_CONTAINERS = tuple, list, dict


class _Operator(NamedTuple):
    """What PyTorch's schema says of an operator. Asking it anew at each call is slow."""

    name: str
    arguments: Sequence[str]
    written: Sequence[str]
    """The arguments that it changes."""
    is_random: bool


@functools.cache
def _operator(op: Any) -> _Operator:
    name, arguments = op.overloadpacket.__name__, op._schema.arguments
    written = [it.name for it in arguments if it.alias_info and it.alias_info.is_write]
    is_random = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name
    return _Operator(name, [it.name for it in arguments], written, is_random)


class _Call(NamedTuple):
    """One call of an operator."""

    operator: _Operator
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    given: Sequence[Any]
    """The tensors among its arguments."""
    written: Sequence[Any]
    """Those that it changes."""

    @classmethod
    def of(cls, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "_Call":
        operator, written = _operator(op), []
        if operator.name == "native_batch_norm" and args[5]:  # Its schema does not say so.
            written = tensors_in(args[3:5])
        elif operator.written:
            named = dict(zip(operator.arguments, args, strict=False), **kwargs)
            written = tensors_in([named.get(name) for name in operator.written])
        return cls(operator, args, kwargs, tensors_in([*args, *kwargs.values()]), written)


class Guard(TorchDispatchMode):  # type: ignore[misc]
    """Saves each tensor from before the run that is written to, and notes the dtypes in use."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state
        self.dtypes: set[Any] = set()
        self.products: list[str] = []
        """The dtype of each product."""
        self._own: set[int] = set()

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # Then `batch_norm` and `to` arrive whole.
            with self:
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        call = _Call.of(op, args, kwargs)
        for tensor in call.written:
            if address(tensor) not in self._own:
                self.state.before_write(tensor)
        result = self.run(op, call)
        made = tensors_in(result)
        self._own.update({address(it) for it in made}.difference(map(address, call.given)))
        floats = [it.dtype for it in (*call.given, *made) if it.is_floating_point() and it.ndim]
        self.dtypes.update(floats)
        if is_narrow(kwargs.get("dtype")):
            self.dtypes.add(kwargs["dtype"])
        if floats and call.operator.name in _PRODUCTS:
            self.products.append(dtype_name(floats[0]))
        return result

    def run(self, op: Any, call: _Call) -> Any:
        """Runs an operator."""
        return op(*call.args, **call.kwargs)


class Keeper(Guard):
    """Follows tensors by where they are in memory, so that a write through a view is seen."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.shelf = Shelf()
        self.weights: dict[str, Any] = {}
        """The tensors from before the run, with the data that they had then."""
        self.updates: dict[str, Any] = {}
        """For each weight that was written to, the sum of what was added. None if more was done."""
        self.others: dict[int, Any] = {}
        """The modules that it has called, and that were not found before the run."""
        self._is_paused = False
        self.phase = "forward"
        self._thread = threading.get_ident()
        self._paths = {id(module): name for name, module in state.modules()}
        self._open = [""]
        self._storages: dict[int, dict[Any, Source]] = {}
        self._names: dict[tuple[int, Any], str] = {}
        self._forward: dict[int, tuple[str, Place]] = {}
        self._places: dict[Any, tuple[Place, Any]] = {}
        self._steps: dict[Any, Step] = {}
        self._items: dict[float, Source] = {}
        self._count = 0

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A context whose operators are not the reference's."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def add_weight(self, name: str, tensor: Any) -> None:
        self.weights[name] = tensor, tensor.data
        self._names[address(tensor), _view(tensor)] = name
        names = [name] if tensor.is_floating_point() else []
        self._set(tensor, Source(parameters=frozenset(names)))

    def add_input(self, tensor: Any) -> int | None:
        """Keeps an input or a cotangent, and returns the index of its value."""
        source = self.shelf.keep_input(numbers(tensor), self.phase)
        self._set(tensor, source)
        return min(source.parents, default=None)

    def source(self, tensor: Any) -> Source:
        views = self._storages.get(address(tensor), {})
        return views.get(_view(tensor)) or Source.joined([*views.values()])

    def as_tensor(self, result: Any) -> Any:
        """What `numpy` or `item` made of a tensor, as a tensor again."""
        if isinstance(result, np.ndarray) and result.dtype.kind in "biufc":
            return torch.from_numpy(result) if result.flags.writeable else torch.tensor(result)
        if isinstance(result, float | np.floating):
            tensor = torch.tensor(float(result), dtype=torch.float64)
            source = self._items.get(float(result), Source(live=True))
            self._storages[address(tensor)] = {_view(tensor): source}
            return tensor
        return result

    def enter(self, module: Any, _: Any) -> None:
        """A hook for the start of any module's call, on any thread."""
        if self.is_own_thread:
            self._open.append(self._paths.get(id(module), self._open[-1]))
            if id(module) not in self._paths:
                self.others[id(module)] = module

    def leave(self, module: Any, _: Any, result: Any) -> None:
        """A hook for the end of any module's call."""
        if self.is_own_thread:
            self._open.pop()
            for tensor in tensors_in(result):
                value = self.shelf.value_of(self.source(tensor), tensor.numel())
                if value:
                    value.edge = True

    def run(self, op: Any, call: _Call) -> Any:
        operator, args, kwargs, given, written = call
        if self._is_paused:
            return op(*args, **kwargs)
        for tensor in given:
            is_unknown = address(tensor) not in self._storages and tensor.numel() > 1
            if is_unknown and not operator.name.startswith("lift_fresh"):
                self.add_weight(f"tensor {list(tensor.shape)} #{len(self.weights)}", tensor)
        self._add_updates(call)
        dtypes = [it.dtype for it in given]
        has_narrow = any(map(is_narrow, (*dtypes, *args, *kwargs.values())))
        result = run_widened(op, args, kwargs) if has_narrow else op(*args, **kwargs)
        if isinstance(result, float):
            self._items[result] = self.source(given[0])
        made = list({id(it): it for it in (*tensors_in(result), *written)}.values())
        if made:
            self._follow(call, made)
        return result

    def _add_updates(self, call: _Call) -> None:
        """Adds up what an optimizer does to a weight, which the weight's rounding would hide."""
        for at, tensor in enumerate(call.written):
            name = self._names.get((address(tensor), _view(tensor)))
            if name is None or not tensor.is_floating_point():
                continue
            if name not in self.updates:
                self.updates[name] = torch.zeros_like(tensor)
            total, kind = self.updates[name], call.operator.name.removeprefix("_foreach_")
            given = call.args[1:] if kind in (*_ADDING, "mul_") else ()
            rest = [it[at] if isinstance(it, list | tuple) else it for it in given]
            if total is not None and kind in _ADDING:
                operands = rest[: 2 if kind.startswith("addc") else 1]
                factor = {"value": rest[2]} if rest[2:] else call.kwargs
                getattr(total, kind)(*operands, **factor)
            elif total is not None and kind == "mul_" and not torch.is_tensor(rest[0]):
                total.add_(tensor, alpha=rest[0] - 1)
            else:
                self.updates[name] = None

    def _follow(self, call: _Call, made: Sequence[Any]) -> None:
        """Gives each result of an operator its source, and keeps those that are worth it."""
        name, args, given = call.operator.name, call.args, call.given
        if name.endswith("_like") or name.startswith(("new_", "lift_fresh")):
            given = []  # These take only a shape, or numbers from Python.
        operands = [(tensor, self.source(tensor)) for tensor in given]
        sources = [source for _, source in operands]
        constants = frozenset(x for x in (*args, *call.kwargs.values()) if isinstance(x, float))
        if constants or call.operator.is_random:
            sources.append(Source(constants=constants, random=call.operator.is_random))
        source = Source.joined(sources)
        module, place, phase = self._where(source)
        operands = [it for it in operands if it[0].numel()]
        if name in _PRODUCTS and source.parameters and phase == "forward":
            for tensor, its_source in operands:
                self.shelf.keep_operand(functools.partial(numbers, tensor), its_source, module)
        given = [tensor for tensor, _ in operands]
        main = [tensor for tensor, its_source in operands if its_source.live] or given
        addresses = set(map(address, given))
        copies = name in _COPIES or (name == "cat" and len(given) == 1)  # As onto an empty cache.
        for at, tensor in enumerate(made):
            start, size = address(tensor), tensor.numel()
            is_written = bool(call.written) and any(tensor is other for other in call.written)
            is_view = start in addresses and not is_written
            moves = (copies or is_view) and bool(given) and _is_whole(tensor, given[0])
            step = self._step(call, (main[0] if main else tensor).shape, tensor.shape, place, moves)
            own = source.after(step) if source.live or size > 1 else source
            if moves:
                self._note_move(call, *operands[0], tensor, step)
            elif is_view and not (source.parents or source.live) and source.parameters:
                pass  # It is a part of a weight.
            elif "empty" not in name and is_worth_keeping(size, phase, live=own.live):
                if name in _NORMS and at == 0 and size <= LARGE:
                    own = self._keep_parts(name, args, step, module, phase)
                is_state = is_written and name == "native_batch_norm"
                where = module, name.strip("_"), "state" if is_state else phase
                own = self.shelf.keep(numbers(tensor), own, *where)
            views = self._storages.get(start, {}) if is_view or is_written else {}
            if is_written:  # All views of it have changed.
                views = {key: Source.joined([old, own]) for key, old in views.items()}
            views[_view(tensor)] = own
            self._storages[start] = views

    def _where(self, source: Source) -> tuple[str, Place, str]:
        """The module, place and phase of the operator. A derivative has its forward's place."""
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():
            return *self._forward.get(node._sequence_nr(), ("", _NOWHERE)), "backward"
        where = self._open[-1], self._place()
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, where)
        values = self.shelf.values
        follows_gradients = any(values[at].phase != "forward" for at in source.parents)
        if follows_gradients and not torch.is_grad_enabled() and len(self._open) == 1:
            return *where, "update"
        return *where, self.phase

    def _place(self) -> Place:
        """The place of the operator. Each layer and step has the same stacks again."""
        frames = _frames()
        key = tuple([(id(code), offset) for code, offset in frames])
        if key not in self._places:
            self._places[key] = place_in(frames, Place()), frames  # The code keeps its id.
        return self._places[key][0]

    def _step(self, call: _Call, source: Any, shape: Any, place: Place, moves: bool) -> Step:
        """Describes an operator. Each layer has the same descriptions again."""
        named = [*zip(call.operator.arguments, call.args, strict=False), *call.kwargs.items()]
        arguments = [(key, it) for key, it in named if not _has_tensors(it)]
        name = call.operator.name.strip("_")
        key = name, repr(arguments), source, shape, id(place), moves
        if key not in self._steps:
            self._steps[key] = make_step(name, arguments, (source, shape), place, moves=moves)
        self._count += 1
        return self._steps[key].numbered(self._count, self._count)

    def _note_move(self, call: _Call, old: Any, source: Source, new: Any, step: Step) -> None:
        """Notes on a kept value what a view or a copy of it shows."""
        name, kwargs = call.operator.name, call.kwargs
        value = self.shelf.value_of(source, old.numel())
        if value is None:
            return
        if is_narrow(kwargs.get("dtype")):
            value.cast_to = dtype_name(kwargs["dtype"])
        if name == "detach" and old.requires_grad and _calls_detach(self._place()):
            value.stopped_at = step.line
        # A value gets back the axes that were joined for a matrix product.
        is_same = value.op != "input" and value.shape == old.shape and old.is_contiguous()
        if name in _RESHAPES and is_same and new.ndim > old.ndim:
            value.shape = tuple(new.shape)

    def _keep_parts(
        self, name: str, args: Sequence[Any], step: Step, module: str, phase: str
    ) -> Source:
        """Keeps what a norm computes on its way, and returns the source of its result."""
        x, eps = numbers(args[0]), args[-1]
        is_layer = name == "native_layer_norm"
        weights = tensors_in(args[2:4] if is_layer else args[1:3])
        rows = x.reshape(-1, np.prod(args[1])) if is_layer else x.reshape(len(x), args[-2], -1)
        centred = rows - rows.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        source, where = self.source(args[0]).after(step), (module, name, phase)
        sources = []
        for part in (centred, variance):
            part = part.reshape(x.shape) if part.size == x.size else part
            sources.append(self.shelf.keep(part, source, *where))
        source = Source.joined([*sources, Source(constants=frozenset([eps]))]).after(step)
        normalized = (centred / np.sqrt(variance + eps)).reshape(x.shape)
        source = self.shelf.keep(normalized, source, *where)
        return Source.joined([source, *map(self.source, weights)]).after(step)

    def _set(self, tensor: Any, source: Source) -> None:
        self._storages.setdefault(address(tensor), {})[_view(tensor)] = source


def _frames() -> list[tuple[CodeType, int]]:
    """The stack from an operator out to the user's code that called it."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_call_reference":
        frames.append((frame.f_code, frame.f_lasti))
        if is_users(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return frames


def _calls_detach(place: Place) -> bool:
    """Whether the user's expression is a call of `detach`. Autograd detaches what it saves, too."""
    if not place.sites:
        return False
    file, line, (start, end) = place.sites[0]
    code = linecache.getline(file, line).encode()
    return bool(_DETACH.search(code[start:end] if start < end else code[start:]))


def _is_whole(made: Any, given: Any) -> bool:
    """Whether a view or a copy has all the elements of a tensor, as the same kind of number."""
    is_same_kind = made.is_floating_point() == given.is_floating_point()
    return bool(is_same_kind and made.numel() >= given.numel())


def _has_tensors(argument: Any) -> bool:
    items = argument if isinstance(argument, _SEQUENCES) else [argument]
    return any(map(torch.is_tensor, items))


def tensors_in(tree: Any) -> list[Any]:
    """The dense tensors in some nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    elif not isinstance(tree, _SEQUENCES):
        tree = [tree]
    found = []
    for item in tree:
        if isinstance(item, torch.Tensor):
            if item.layout == torch.strided:
                found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found


def numbers(tensor: Any) -> Array:
    """A tensor's elements, widened. On a CPU they may share its memory."""
    tensor = tensor.detach()
    return np.asarray((tensor.float() if is_narrow(tensor.dtype) else tensor).numpy(force=True))


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _view(tensor: Any) -> Any:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
