"""Protects a PyTorch module from its own forward pass, by running it on copies of its data."""

import collections
import contextlib
import copy
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def copied_attributes(model: Any, copy_tensor: Callable[[Any], Any]) -> Iterator[Any]:
    """Replaces the attributes of each module with deep copies, and puts the originals back on exit.

    Tensors are copied by `copy_tensor`. The module objects themselves are not, since a closure in
    the model may refer to one.
    """
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    memo: dict[int, Any] = {id(module): module for module in modules}
    for value in _contents(model, set()):
        if torch.is_tensor(value):
            memo[id(value)] = _like(value, copy_tensor(value))
        elif not _can_pickle(value):
            memo[id(value)] = value
    originals = [vars(module) for module in modules]
    try:
        for module, attributes in zip(modules, copy.deepcopy(originals, memo), strict=True):
            object.__setattr__(module, "__dict__", attributes)
        yield copy.deepcopy(model, memo)  # The model itself, unless it is TorchScript.
    finally:
        for module, attributes in zip(modules, originals, strict=True):
            object.__setattr__(module, "__dict__", attributes)


def _like(original: Any, tensor: Any) -> Any:
    if isinstance(original, torch.nn.Parameter):
        return torch.nn.Parameter(tensor, requires_grad=False)
    return tensor


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """Everything that a deep copy would reach, once each."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    if torch.is_tensor(value) or isinstance(value, type | types.FunctionType | types.ModuleType):
        return
    items = value.values() if isinstance(value, dict) else value
    inner = list(items) if isinstance(value, dict | list | tuple | collections.deque) else []
    for item in *inner, *getattr(value, "__dict__", {}).values():
        yield from _contents(item, seen)


def _can_pickle(value: Any) -> bool:
    """Whether `value` can be deep-copied. Locks and open files cannot, and are shared."""
    if isinstance(value, torch.nn.Module) or hasattr(value, "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(4)
    except TypeError:
        return False
    return True
