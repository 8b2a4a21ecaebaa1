"""Refuses an object that JAX takes for a leaf but that has arrays inside, which would be lost."""

import array
import functools
import gc
import inspect
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._core.runtime.imports import is_instance


def hides_arrays(value: Any) -> bool:
    """Says whether an array can be reached through an object's items and attributes.

    Functions, classes and modules are code, and are not searched.
    """
    seen, waiting = {id(value): value}, [value]
    while waiting:
        node = waiting.pop()
        if not hasattr(node, "__class__"):  # A proxy, on which `isinstance` fails. NpzFile has one.
            continue
        if _is_array(node) or inspect.isgenerator(node):  # Such as a module's parameters().
            return True
        if not (hasattr(type(node), "__get__") or inspect.ismodule(node) or _is_code(node)):
            fresh = {id(child): child for child in _contents(node) if id(child) not in seen}
            seen |= fresh
            waiting += fresh.values()
    return False


def _is_code(node: Any) -> bool:
    return inspect.isroutine(node) or inspect.isclass(node) or isinstance(node, np.ufunc)


def _is_array(node: Any) -> bool:
    if isinstance(node, np.ndarray):
        return node.dtype.kind not in "OSU"
    return (
        isinstance(node, Leaf | array.array)
        or is_instance(node, "jax", "Array", "ShapeDtypeStruct")
        or is_instance(node, "torch", "Tensor")
        or is_instance(node, "safetensors", "safe_open")
    )


def _contents(node: Any) -> Iterator[Any]:
    if isinstance(node, Mapping):
        yield from node.values()
    elif isinstance(node, list | tuple | Set | deque | type({}.values())):
        yield from node
    elif isinstance(node, functools.partial):
        yield from (node.args, node.keywords)
    elif isinstance(node, Iterator):  # Such as `filter` or `zip`, which iterating would use up.
        yield from gc.get_referents(node)
    if not is_instance(node, "jax.sharding", "Mesh"):  # Its arrays list devices.
        yield from getattr(node, "__dict__", {}).values()
    for _, slot in inspect.getmembers(type(node), inspect.ismemberdescriptor):
        if hasattr(slot.__objclass__, "__slots__"):
            yield getattr(node, slot.__name__, None)


def not_a_tree(name: str, value: Any) -> UsageError:
    """Makes the error for an object that cannot be opened, at `name` or as the whole tree."""
    kind = type(value).__name__
    if name:
        state = "pass its state_dict()" if hasattr(value, "state_dict") else "turn it into a dict"
        return UsageError(
            f"{quoted([name])} is a {kind} that holds arrays, but JAX cannot see into it. "
            f"Register it as a pytree, or {state}."
        )
    if is_instance(value, "flax.linen", "Module"):
        return UsageError(f"A Linen {kind} holds no parameters. Pass what its init() returns.")
    return UsageError(f"A {kind} is no tree of arrays. Pass a pytree or a checkpoint's path.")
