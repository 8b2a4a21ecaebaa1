"""The tensors of a PyTorch module: their names, their pruning masks, and stand-ins for them."""

import collections
import contextlib
import copy
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

_PARAMETRIZED = re.compile(r"parametrizations/([^/]+)/original$")


def path_of(name: str) -> str:
    return name.replace(".", "/")


def named_tensors(model: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The parameters, the buffers, and the masks that pruning left, under the parameters' names."""
    buffers = {
        path_of(name): tensor for name, tensor in model.named_buffers(remove_duplicate=False)
    }
    params, masks = {}, {}
    for dotted, tensor in model.named_parameters(remove_duplicate=False):
        name = stored = path_of(dotted)
        for ending, mask_ending in (("_orig", "_mask"), ("/original", "/0/mask")):
            mask = stored.removesuffix(ending) + mask_ending
            if stored.endswith(ending) and mask in buffers:
                name = _PARAMETRIZED.sub(r"\1", stored).removesuffix("_orig")
                masks[name] = buffers.pop(mask)
        params[name] = tensor
    return params, buffers, masks


@contextlib.contextmanager
def standing_in(model: Any, convert: Callable[[Any], Any]) -> Iterator[Any]:
    """Gives the model with a deep copy of its attributes, each tensor `convert` of the original.

    The modules themselves stay, since a closure in the model may refer to one.
    """
    modules = [m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)]
    memo: dict[int, Any] = {id(module): module for module in modules}
    for value in _contents(model, set()):
        if torch.is_tensor(value):
            memo[id(value)] = _like(value, convert(value))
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
    """False for locks and open files, which a copy has to share."""
    if isinstance(value, torch.nn.Module) or hasattr(value, "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(4)
    except TypeError:
        return False
    return True
