"""Keeps the result of each of PyTorch's operators, with what it was made from and where."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paramtree._core.leaves.dtypes import Array
from paramtree._models.lines import Place, is_users, place_in
from paramtree._running.marking import LARGE, is_worth_keeping
from paramtree._running.pytorch.state import State
from paramtree._running.pytorch.widening import is_narrow, run_widened
from paramtree._running.run import Shelf, Source
from paramtree._running.steps import Step, make_step

_COPIES = frozenset(["clone", "_to_copy", "_unsafe_view", "lift_fresh_copy"])
_RESHAPES = frozenset(["view", "_unsafe_view"])
_PRODUCTS = frozenset(["mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"])
_ADDING = frozenset(["add_", "sub_", "addcmul_", "addcdiv_"])
_NORMS = frozenset(["native_layer_norm", "native_group_norm"])
_SEQUENCES = tuple, list
_CONTAINERS = tuple, list, dict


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
        given, written = tensors_in([*args, *kwargs.values()]), _written(op, args, kwargs)
        for tensor in written:
            if address(tensor) not in self._own:
                self.state.before_write(tensor)
        result = self.run(op, args, kwargs, given, written)
        made = tensors_in(result)
        self._own.update({address(it) for it in made}.difference(map(address, given)))
        floats = [it.dtype for it in (*given, *made) if it.is_floating_point() and it.ndim]
        self.dtypes.update(floats, [kwargs["dtype"]] if is_narrow(kwargs.get("dtype")) else [])
        if floats and op.overloadpacket.__name__ in _PRODUCTS:
            self.products.append(dtype_name(floats[0]))
        return result

    def run(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: Any, written: Any
    ) -> Any:
        """Runs an operator, which takes the tensors `given` and changes those in `written`."""
        return op(*args, **kwargs)


class Keeper(Guard):
    """Follows tensors by where they are in memory, so that a write through a view is seen."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.shelf = Shelf()
        self.weights: dict[str, Any] = {}
        """The tensors from before the run, with the data that they had then."""
        self.updates: dict[str, Any] = {}
        """For each weight that was written to, the sum of what was added. None if more was done."""
        self._is_paused = False
        self.phase = "forward"
        self._thread = threading.get_ident()
        self._paths = {id(module): name for name, module in state.modules()}
        self._open = [""]
        self._storages: dict[int, dict[Any, Source]] = {}
        self._names: dict[tuple[int, Any], str] = {}
        self._forward: dict[int, tuple[str, Place]] = {}
        self._places: dict[Any, tuple[Place, Any]] = {}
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
        source = self.shelf.keep(numbers(tensor), Source(live=True), "", "input", self.phase)
        self._set(tensor, source)
        return min(source.parents, default=None)

    def source(self, tensor: Any) -> Source:
        views = self._storages.get(address(tensor), {})
        return views.get(_view(tensor)) or Source.joined(views.values())

    def as_tensor(self, result: Any) -> Any:
        """What `numpy` or `item` made of a tensor, as a tensor again."""
        if isinstance(result, np.ndarray) and result.dtype.kind in "biufc":
            return torch.from_numpy(result) if result.flags.writeable else torch.tensor(result)
        if isinstance(result, float | np.floating):
            tensor = torch.tensor(float(result), dtype=torch.float64)
            self._storages[address(tensor)] = {
                _view(tensor): self._items.get(float(result), Source(live=True))
            }
            return tensor
        return result

    def enter(self, module: Any, _: Any) -> None:
        """A hook for the start of any module's call, on any thread."""
        if self.is_own_thread:
            self._open.append(self._paths.get(id(module), self._open[-1]))

    def leave(self, module: Any, _: Any, result: Any) -> None:
        """A hook for the end of any module's call."""
        if self.is_own_thread:
            self._open.pop()
            for tensor in tensors_in(result):
                value = self.shelf.value_of(self.source(tensor), tensor.numel())
                if value:
                    value.edge = True

    def run(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: Any, written: Any
    ) -> Any:
        if self._is_paused:
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        for tensor in given:
            is_unknown = address(tensor) not in self._storages and tensor.numel() > 1
            if is_unknown and not name.startswith("lift_fresh"):
                self.add_weight(f"tensor {list(tensor.shape)} #{len(self.weights)}", tensor)
        self._add_updates(op, args, kwargs, written)
        is_wide = not any(
            is_narrow(getattr(it, "dtype", it)) for it in (*given, *args, *kwargs.values())
        )
        result = op(*args, **kwargs) if is_wide else run_widened(op, args, kwargs)
        if isinstance(result, float):
            self._items[result] = self.source(given[0])
        made = list({id(it): it for it in (*tensors_in(result), *written)}.values())
        if made:
            self._follow(op, args, kwargs, given, written, made)
        return result

    def _add_updates(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any]
    ) -> None:
        """Adds up what an optimizer does to a weight, which the weight's rounding would hide."""
        kind = op.overloadpacket.__name__.removeprefix("_foreach_")
        for at, tensor in enumerate(written):
            name = self._names.get((address(tensor), _view(tensor)))
            if name is None or not tensor.is_floating_point():
                continue
            if name not in self.updates:
                self.updates[name] = torch.zeros_like(tensor)
            total = self.updates[name]
            rest = [it[at] if isinstance(it, list | tuple) else it for it in args[1:]]
            if total is not None and kind in _ADDING:
                operands = rest[: 2 if kind.startswith("addc") else 1]
                factor = {"value": rest[2]} if rest[2:] else kwargs
                getattr(total, kind)(*operands, **factor)
            elif total is not None and kind == "mul_" and not torch.is_tensor(rest[0]):
                total.add_(tensor, alpha=rest[0] - 1)
            else:
                self.updates[name] = None

    def _follow(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        given: Sequence[Any],
        written: Sequence[Any],
        made: Sequence[Any],
    ) -> None:
        name = op.overloadpacket.__name__
        if name.endswith("_like") or name.startswith(("new_", "lift_fresh")):
            given = []  # These take only a shape, or numbers from Python.
        constants = Source(
            constants=frozenset(x for x in (*args, *kwargs.values()) if isinstance(x, float))
        )
        source = Source.joined([constants, *map(self.source, given)])
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            source = source._replace(random=True)
        module, place, phase = self._where(source)
        given = [tensor for tensor in given if tensor.numel()]
        if name in _PRODUCTS and source.parameters and phase == "forward":
            for tensor in given:
                self.shelf.keep_operand(
                    functools.partial(numbers, tensor), self.source(tensor), module
                )
        addresses = set(map(address, given))
        copies = name in _COPIES or (name == "cat" and len(given) == 1)  # As onto an empty cache.
        for at, tensor in enumerate(made):
            is_written = any(tensor is other for other in written)
            is_view = address(tensor) in addresses and not is_written
            is_whole = bool(given) and tensor.numel() >= given[0].numel()
            is_whole = is_whole and tensor.is_floating_point() == given[0].is_floating_point()
            moves = (copies or is_view) and is_whole
            step = self._step(op, args, kwargs, (given, tensor), place, moves=moves)
            own = source.after(step) if source.live or tensor.numel() > 1 else source
            if moves:
                self._note_move(name, kwargs, given[0], tensor, step)
            elif is_view and not (source.parents or source.live) and source.parameters:
                pass  # It is a part of a weight.
            elif "empty" not in name and is_worth_keeping(tensor.numel(), phase, live=own.live):
                if name in _NORMS and at == 0 and tensor.numel() <= LARGE:
                    own = self._keep_parts(name, args, step, module, phase)
                is_state = is_written and name == "native_batch_norm"
                where = module, name.strip("_"), "state" if is_state else phase
                own = self.shelf.keep(numbers(tensor), own, *where)
            if is_written:  # All views of it have changed.
                views = self._storages.get(address(tensor), {})
                views.update({key: Source.joined([old, own]) for key, old in views.items()})
            elif not is_view:
                self._storages.pop(address(tensor), None)
            self._set(tensor, own)

    def _where(self, source: Source) -> tuple[str, Place, str]:
        """The module, place and phase of the operator. A derivative has its forward's place."""
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():
            return *self._forward.get(node._sequence_nr(), ("", Place())), "backward"
        where = self._open[-1], self._place()
        self._forward.setdefault(torch.autograd._get_sequence_nr() - 1, where)
        values = self.shelf.values
        follows_gradients = any(values[at].phase != "forward" for at in source.parents)
        if follows_gradients and not torch.is_grad_enabled() and len(self._open) == 1:
            return *where, "update"
        return *where, self.phase

    def _place(self) -> Place:
        """The place of the operator. Each layer and step has the same stacks again."""
        frames = list(_frames())
        key = tuple((id(code), offset) for code, offset in frames)
        if key not in self._places:
            self._places[key] = place_in(frames, Place()), frames  # The code keeps its id.
        return self._places[key][0]

    def _step(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tensors: tuple[Sequence[Any], Any],
        place: Place,
        *,
        moves: bool,
    ) -> Step:
        given, made = tensors
        named = [
            *zip((it.name for it in op._schema.arguments), args, strict=False),
            *kwargs.items(),
        ]
        arguments = [(key, it) for key, it in named if not tensors_in(it)]
        operand = next((it for it in given if self.source(it).live), given[0] if given else made)
        self._count += 1
        name, shapes = op.overloadpacket.__name__.strip("_"), (operand.shape, made.shape)
        return make_step(self._count, self._count, name, arguments, shapes, place, moves=moves)

    def _note_move(
        self, name: str, kwargs: Mapping[str, Any], old: Any, new: Any, step: Step
    ) -> None:
        """Notes on a kept value what a view or a copy of it shows."""
        value = self.shelf.value_of(self.source(old), old.numel())
        if value is None:
            return
        if is_narrow(kwargs.get("dtype")):
            value.cast_to = dtype_name(kwargs["dtype"])
        # Autograd detaches what it saves, too.
        if name == "detach" and old.requires_grad and "detach" in step.code:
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
        parts = {"centred": centred, "variance": variance}
        source, where = self.source(args[0]).after(step), (module, name, phase)
        sources = []
        for part in parts.values():
            part = part.reshape(x.shape) if part.size == x.size else part
            sources.append(self.shelf.keep(part, source, *where))
        source = Source.joined([*sources, Source(constants=frozenset([eps]))]).after(step)
        source = self.shelf.keep(
            (centred / np.sqrt(variance + eps)).reshape(x.shape), source, *where
        )
        return Source.joined([source, *map(self.source, weights)]).after(step)

    def _set(self, tensor: Any, source: Source) -> None:
        self._storages.setdefault(address(tensor), {})[_view(tensor)] = source


def _frames() -> Iterator[tuple[CodeType, int]]:
    """The stack from an operator out to the user's code that called it."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_call_reference":
        yield frame.f_code, frame.f_lasti
        if is_users(frame.f_code.co_filename):
            return
        frame = frame.f_back


def _written(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that an operator changes."""
    if op.overloadpacket.__name__ == "native_batch_norm":  # Its schema does not say so.
        return tensors_in(args[3:5]) if args[5] else []
    if not op._schema.is_mutable:
        return []
    arguments = op._schema.arguments
    given = dict(zip((it.name for it in arguments), args, strict=False)) | dict(kwargs)
    changed = [it.name for it in arguments if it.alias_info and it.alias_info.is_write]
    return tensors_in([given.get(name) for name in changed])


def tensors_in(tree: Any) -> list[Any]:
    """The dense tensors in some nested tuples, lists and dicts."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    found = []
    for item in tree if isinstance(tree, _SEQUENCES) else [tree]:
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
