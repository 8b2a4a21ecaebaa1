"""Names the leaves of any pytree.

The walk is our own because JAX's key paths cost several times as much. It never imports a
framework: one that the user has not imported cannot have made the tree.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.boxes import BOX
from paramtree._core.names.names import name_clash
from paramtree._core.runtime.imports import is_instance


class TooDeepError(UsageError):
    """A tree whose walk does not end."""


def is_box(node: Any) -> bool:
    """Says whether a node is one of Flax's wrappers around a single array."""
    return is_instance(node, "flax.core.meta", "AxisMetadata") or is_instance(
        node, "flax.nnx", "Variable"
    )


def branches(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Returns a node's keys and children in JAX's order, or None if it is a leaf."""
    kind = type(node)
    if kind is dict:
        return [(key, node[key]) for key in _sorted_keys(node)]
    if kind is list or kind is tuple:
        return enumerate(node)
    if node is None:
        return ()
    if kind is Checkpoint:
        return branches(node.tree())
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return zip(node._fields, node, strict=True)
    if "jax" not in sys.modules:
        return node.items() if isinstance(node, dict) else None
    registry = sys.modules["jax"].tree_util.default_registry
    if (flattened := registry.flatten_one_level_with_keys(node)) is None:
        return None
    if is_instance(node, "flax.nnx.statelib", "FlatState"):
        return [("/".join(map(str, path)), child) for path, child in node]
    return [(_plain_key(key), child) for key, child in flattened[0]]


def _sorted_keys(node: dict[Any, Any]) -> list[Any]:
    try:
        return sorted(node)
    except TypeError:  # JAX refuses mixed keys too, but a name clash is the better message.
        return sorted(node, key=str)


def _plain_key(key: Any) -> Any:
    return next((getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)), key)


def named_children(node: Any, name: str) -> list[tuple[str, Any]] | None:
    """Returns a node's children under their whole names, or None if it is a leaf."""
    if (keyed := branches(node)) is None:
        return None
    prefix = f"{name}/" if name else ""
    if type(node) is not dict and is_box(node):
        return [(name if key == BOX else f"{prefix}{key}", child) for key, child in keyed]
    return [(f"{prefix}{key}", child) for key, child in keyed]


def named_leaves(tree: Any) -> dict[str, Any]:
    """Returns every leaf of a pytree by name, in JAX's order."""
    return Walk(tree).found


class Walk:
    """One pass over a tree. `is_leaf` goes by a node's class.

    Attributes:
        found: The leaves by name.
        containers: The classes of the nodes above them, other than `dict`.
        stopped: Whether `is_leaf` took any node for a leaf.
    """

    def __init__(self, tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> None:
        self.found: dict[str, Any] = {}
        self.containers: set[type] = set()
        self.stopped = False
        self._tree, self._is_leaf = tree, is_leaf
        self._leaf_types: set[type] = set()
        try:
            self._visit("", tree)
        except RecursionError:
            raise TooDeepError(
                "The tree is nested hundreds of levels deep, or holds itself. Flatten it."
            ) from None

    def _visit(self, name: str, node: Any) -> None:
        if type(node) is dict:
            self._visit_dict(f"{name}/" if name else "", node)
            return
        whole = self._is_leaf(node)
        children = None if whole else named_children(node, name)
        if children is not None:
            self.containers.add(type(node))
            for child in children:
                self._visit(*child)
        elif name in self.found:
            first, second, *_ = _paths(self._tree, "", (), name)
            raise name_clash(name, first, second)
        else:
            self.found[name] = node
            self._leaf_types.add(type(node))
            self.stopped |= whole

    def _visit_dict(self, prefix: str, node: dict[Any, Any]) -> None:
        """Takes the commonest node, with no call for each of its leaves."""
        found, leaf_types = self.found, self._leaf_types
        for key in _sorted_keys(node):
            name, child = f"{prefix}{key}", node[key]
            if type(child) in leaf_types and name not in found:
                found[name] = child
            else:
                self._visit(name, child)


def _paths(node: Any, name: str, path: tuple[Any, ...], wanted: str) -> Iterator[tuple[Any, ...]]:
    """Yields the key paths of the leaves that are named `wanted`."""
    if (children := named_children(node, name)) is None:
        yield from ([path] if name == wanted else [])
        return
    for (key, _), (child_name, child) in zip(branches(node) or (), children, strict=True):
        yield from _paths(child, child_name, (*path, key), wanted)


def tree_flatten_with_names(tree: Any) -> tuple[list[tuple[str, Any]], Any]:
    """Flattens a pytree into (name, leaf) pairs and the treedef that puts them back.

    >>> tree_flatten_with_names({"b": [1, 2], "a": {"w": 3}})[0]
    [('a/w', 3), ('b/0', 1), ('b/1', 2)]
    """
    return list(named_leaves(tree).items()), structure(tree)


def structure(tree: Any) -> Any:
    """Returns JAX's treedef for a tree, in which an open checkpoint is a subtree."""
    import jax

    treedef: Any
    nodes, treedef = jax.tree.flatten(tree)
    if Checkpoint not in set(map(type, nodes)):
        return treedef
    subtrees = [node.tree() if type(node) is Checkpoint else node for node in nodes]
    return jax.tree.structure(treedef.unflatten(subtrees))
