"""Walks and edits a stored nesting: dicts, lists and tuples of leaves, strings and None."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted

Tree = dict[Any, Any] | list[Any] | tuple[Any, ...]


def children(node: Tree) -> Iterable[tuple[Any, Any]]:
    """Returns a container's (key, child) pairs."""
    return node.items() if isinstance(node, dict) else enumerate(node)


def ends(node: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields the leaves and strings of a tree, each with its path of keys."""
    for key, child in children(node):
        if isinstance(child, dict | list | tuple):
            yield from ends(child, (*path, key))
        elif child is not None:
            yield (*path, key), child


def only_leaves(node: Tree) -> dict[Any, Any]:
    """Copies a tree as nested dicts, without its strings and empty containers."""
    kept: dict[Any, Any] = {}
    for key, child in children(node):
        if isinstance(child, Leaf):
            kept[key] = child
        elif isinstance(child, dict | list | tuple) and (inner := only_leaves(child)):
            kept[key] = inner
    return kept


def descend(node: Any, prefix: str, count: int) -> Tree | None:
    """Returns the container at `prefix`, or None unless it has exactly `count` ends.

    It can have fewer than the names with that prefix, because a key may itself contain a slash.
    """
    if not isinstance(node, dict | list | tuple):
        return None
    if not prefix:
        return node if sum(1 for _ in ends(node)) == count else None
    for key, child in children(node):
        if prefix.startswith(f"{key}/"):
            return descend(child, prefix[len(f"{key}/") :], count)
    return None


class _Node(dict[Any, Any]):
    """A container being rebuilt by `graft`: its old type, and whether it lost a child."""

    kind: type = dict
    lost = False


def graft(tree: Tree, leaves: Mapping[str, Leaf]) -> Tree:
    """Replaces a tree's leaves by name, keeping as much of its nesting as possible.

    Lists, empty nodes and keys with slashes survive, so the library that wrote it still restores
    it. A new name is split on `/`. A node that has lost all its leaves goes.
    """
    new, nodes = dict(leaves), dict[str, _Node]()
    root = _opened(tree, "", new, nodes)
    for name, leaf in new.items():
        _put(name, leaf, nodes)
    result: Tree = _closed(root)
    return result


def _opened(old: Tree, prefix: str, new: dict[str, Leaf], nodes: dict[str, _Node]) -> _Node:
    """Turns containers into `nodes`, by prefix. Takes out of `new` the leaves that have a place."""
    nodes[prefix] = node = _Node()
    node.kind = dict if isinstance(old, dict) else type(old)
    for key, child in children(old):
        if isinstance(child, dict | list | tuple):
            node[key] = _opened(child, f"{prefix}{key}/", new, nodes)
        elif not isinstance(child, Leaf):
            node[key] = child
        elif f"{prefix}{key}" in new:
            node[key] = new.pop(f"{prefix}{key}")
        else:
            node.lost = True
    return node


def _put(name: str, child: Any, nodes: dict[str, _Node]) -> None:
    """Adds a child by its name, with any nodes that are missing above it."""
    parent, slash, key = name.rpartition("/")
    if parent + slash not in nodes:
        nodes[parent + slash] = _Node()
        _put(parent, nodes[parent + slash], nodes)
    node = nodes[parent + slash]
    at = int(key) if node.kind is not dict and key.isdecimal() else key
    taken = node.get(at)
    if taken is not None and (not isinstance(taken, _Node) or any(ends(taken))):
        raise UsageError(f"{quoted([name])} would name two things. Rename one of them.")
    node[at] = child


def _closed(node: _Node) -> Any:
    """Turns nodes back into containers, without those that lost all their leaves."""
    items = {}
    for key, child in node.items():
        value = _closed(child) if isinstance(child, _Node) else child
        if isinstance(child, _Node) and child.lost and not any(ends(value)):
            node.lost = True
        else:
            items[key] = value
    if node.kind is not dict and items.keys() == set(range(len(items))):
        return node.kind(items[at] for at in range(len(items)))
    return items
