"""Presents a pytree in memory as a checkpoint, and rebuilds it with new values."""

import array
import dataclasses
import enum
import functools
import gc
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import nest, quoted
from paramtree._core.runtime.imports import is_instance
from paramtree._trees import keras
from paramtree._trees.arrays import as_leaf
from paramtree._trees.flatten import (
    TooDeepError,
    Walk,
    branches,
    named_children,
    named_leaves,
    structure,
)

if TYPE_CHECKING:
    from paramtree._trees.placement import Placement


@dataclasses.dataclass(frozen=True)
class OpenTree:
    """A pytree in memory, with its arrays as a checkpoint."""

    checkpoint: Checkpoint
    values: Mapping[str, Any]
    """Every leaf as the tree has it, arrays or not, in JAX's order."""
    _tree: Any
    _states: Any

    @property
    def keras_model(self) -> Any:
        """The tree, if it is a Keras model."""
        return self._tree if keras.is_keras(self._tree) else None

    def rebuild(self, new: Mapping[str, Any]) -> Any:
        """Copies the tree, with the same containers and boxes, taking values from `new`."""
        import jax

        leaves = [
            new[name] if name in new else value.read() if isinstance(value, Leaf) else value
            for name, value in self.values.items()
        ]
        if self.keras_model is not None:
            return keras.with_values(self._tree, dict(zip(self.values, leaves, strict=True)))
        states = structure(self._states).unflatten(leaves)
        if self._states is self._tree:
            return states
        nnx = sys.modules["flax.nnx"]
        return jax.tree.map(
            lambda old, state: nnx.merge(nnx.graphdef(old), state) if _is_nnx(old) else state,
            self._tree,
            states,
            is_leaf=_is_nnx,
        )

    def placement(self, name: str) -> "Placement":
        """Describes where the array of this name lies."""
        return _placement_of()(self.values[name], self.checkpoint.leaves[name])

    def with_all_text(self) -> Checkpoint:
        """Returns the checkpoint with bytes, paths, enums and arrays of text among its strings."""
        strings = dict(self.checkpoint.strings)
        for name in self.values.keys() - self.checkpoint.keys() - strings.keys():
            value = self.values[name]
            if isinstance(value, np.ndarray | bytes | os.PathLike | enum.Enum):
                strings[name] = str(value.tolist() if isinstance(value, np.ndarray) else value)
        return dataclasses.replace(self.checkpoint, strings=strings)

    def as_stored(self) -> Checkpoint:
        """Returns the same leaves in order, nested and named as Flax and Orbax store them."""
        root = self._stored("", self._states)
        if not isinstance(root, dict | list | tuple):
            raise UsageError("A lone array has no name to be saved under. Put it in a dict.")
        return Checkpoint.from_tree(root, self.checkpoint.origin)

    def _stored(self, name: str, node: Any) -> Any:
        node = node.tree() if isinstance(node, Checkpoint) else node
        if (children := named_children(node, name)) is None:
            if isinstance(node, np.ndarray) and name not in self.checkpoint:
                raise UsageError(f"{quoted([name])} is an array of text. Make it a list.")
            return node if isinstance(node, str) else self.checkpoint.leaves.get(name)
        ends = [self._stored(*child) for child in children]
        if node is None or type(node) in (list, tuple):
            return node and type(node)(ends)
        return dict(zip((key for key, _ in branches(node) or ()), ends, strict=True))

    def settings(self) -> set[str]:
        """Finds the Python numbers that Equinox modules hold, such as a dropout rate."""
        if "equinox" not in sys.modules:
            return set()
        numbers = {name for name, value in self.values.items() if type(value) in (bool, int, float)}
        return numbers & _inside(self._states, "equinox", "Module").keys() if numbers else numbers

    def ties(self) -> dict[str, str]:
        """Maps each extra name of an array that NNX modules share to the name that is stored."""
        if self._states is self._tree or self.keras_model is not None:
            return {}
        try:
            every = named_leaves(self._tree)
        except TooDeepError:  # A module that refers to its parent has endless names.
            return {}
        stored = {id(self.values[name]): name for name in self.checkpoint}
        others = {name: x for name, x in every.items() if name not in self.values}
        return {name: stored[id(x)] for name, x in others.items() if id(x) in stored}

    def boxes(self) -> dict[str, Any]:
        """Maps the leaves in Flax's boxes, such as NNX variables, to those boxes."""
        linen = _inside(self._states, "flax.core.meta", "Partitioned")
        return linen | _inside(self._states, "flax.nnx", "Variable")


@functools.cache
def _placement_of() -> Callable[[Any, Leaf], "Placement"]:
    """Imports JAX when it is first needed. An import statement for each leaf would be slow."""
    from paramtree._trees.placement import Placement

    return Placement.of


def _inside(tree: Any, module: str, kind: str) -> dict[str, Any]:
    """Maps the leaves that lie within a node of some class to the outermost such node."""
    found, trail = {}, [("", tree, None)] if module in sys.modules else []
    while trail:
        name, node, holder = trail.pop()
        holder = node if holder is None and is_instance(node, module, kind) else holder
        if (children := named_children(node, name)) is not None:
            trail += [(*child, holder) for child in children]
        elif holder is not None:
            found[name] = holder
    return found


class Variables:
    """The NNX variables of any pytree, for filters to pick from."""

    def __init__(self, tree: Any) -> None:
        self._tree = tree

    @property
    def pick(self) -> Callable[[Any], set[str]] | None:
        return self.picked if _inside(self._tree, "flax.nnx", "Variable") else None

    def picked(self, wanted: Any) -> set[str]:
        """Finds the leaves that a filter picks. It sees each one's path and its variable."""
        predicate = sys.modules["flax.nnx"].filterlib.to_predicate(wanted)
        nodes = named_leaves(self._tree) | _inside(self._tree, "flax.nnx", "Variable")

        def path(name: str) -> tuple[int | str, ...]:
            return tuple(int(key) if key.isdecimal() else key for key in name.split("/"))

        return {name for name, node in nodes.items() if predicate(path(name), node)}


def open_tree(tree: Any, label: str = "the tree") -> OpenTree:
    """Finds the arrays of a pytree or a module. `label` is what messages call it."""
    if is_instance(tree, "torch.nn", "Module"):
        tree = tree.state_dict()
    if isinstance(tree, Mapping) and branches(tree) is None:
        tree = dict(tree)
    states = nest(keras.values_of(tree).items()) if keras.is_keras(tree) else tree
    walk = Walk(states, _is_nnx)
    if walk.stopped:
        states = _expose_states(tree)
        walk = Walk(states)
    values = walk.found
    leaves: dict[str, Leaf] = {}
    strings = {}
    for name, value in values.items():
        if (leaf := as_leaf(name, value)) is not None:
            leaves[name] = leaf
        elif isinstance(value, str):
            strings[name] = value
        elif not name or _hides_arrays(value):
            raise _not_a_tree(name, value)
    if not leaves and values and all(isinstance(x, str | os.PathLike) for x in values.values()):
        raise UsageError(
            f"Got a {type(tree).__name__} of paths or other text, with no arrays. Pass one path, "
            "or open several as one: overlay(a, b), or {'x': open_checkpoint(a), 'y': ...}."
        )
    has_variables = any(map(_is_variable_type, walk.containers))
    pick = Variables(states).picked if has_variables else None
    checkpoint = Checkpoint(leaves, Origin(label, IN_MEMORY), strings, pick=pick)
    return OpenTree(checkpoint, values, tree, states)


def _is_variable_type(kind: type) -> bool:
    return "flax.nnx" in sys.modules and issubclass(kind, sys.modules["flax.nnx"].Variable)


def _is_nnx(node: Any) -> bool:
    return is_instance(node, "flax.nnx", "Pytree", "Object")  # Object is the older name.


def _expose_states(tree: Any) -> Any:
    """Swaps NNX modules for their states, which list a shared submodule once, as on disk."""
    nnx, jax = sys.modules["flax.nnx"], sys.modules["jax"]
    return jax.tree.map(lambda x: nnx.state(x) if _is_nnx(x) else x, tree, is_leaf=_is_nnx)


def _hides_arrays(value: Any) -> bool:
    """Says whether an array can be reached through an object's items and attributes.

    JAX takes such an object for a leaf, so its arrays would be lost. Functions, classes and
    modules are code, and are not searched.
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


def _not_a_tree(name: str, value: Any) -> UsageError:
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
