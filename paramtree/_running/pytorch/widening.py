"""Runs PyTorch's operators in float32 where a model would use a narrower dtype."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

_LOOKUPS = frozenset(["embedding", "index", "index_select", "gather"])
"""Their rows are widened, and not the whole table."""
_SMALL_BYTES = 1 << 27


def is_narrow(dtype: Any) -> bool:
    return bool(isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize < 4)


def widen_in_place(tensors: Sequence[Any], *, for_training: bool) -> None:
    """Gives narrow tensors float32 data, which `State.restore` takes back.

    A large model keeps its parameters, unless it is trained. Each is then widened when it is used.
    """
    narrow = [it for it in tensors if is_narrow(it.dtype) and not it.is_inference()]
    is_small = sum(it.nbytes for it in narrow) <= _SMALL_BYTES
    for tensor in narrow:
        if is_small or for_training or not isinstance(tensor, torch.nn.Parameter):
            gradient, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.float()
            tensor.grad = None if gradient is None else gradient.float()


def run_widened(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an operator with float32 for each narrow dtype and tensor, unless it makes a view."""
    if op.is_view:
        return op(*args, **kwargs)
    if op.overloadpacket.__name__ in _LOOKUPS:
        return widened(op(*args, **kwargs))
    kept = int(op._schema.is_mutable)  # A write must go to the tensor itself.
    return op(*args[:kept], *tree_map(widened, args[kept:]), **tree_map(widened, kwargs))


def widened(argument: Any) -> Any:
    """A narrow tensor or dtype as float32, and anything else as it is."""
    if torch.is_tensor(argument):
        return argument.float() if is_narrow(argument.dtype) else argument
    return torch.float32 if is_narrow(argument) else argument
