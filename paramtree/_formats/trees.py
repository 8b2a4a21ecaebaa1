"""Makes a checkpoint from the tree of leaves that a reader found in a file."""

import dataclasses
from typing import Any

from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import Tree, children
from paramtree._formats import limits

Node = Tree | Leaf | str | None


_LONE_NAME = "array"
"""The name given to an array that is all that its file holds."""


def from_tree(tree: Node, origin: Origin) -> Checkpoint:
    """Returns a tree as a checkpoint. A tree that cannot be one is a FormatError about its file."""
    if isinstance(tree, Leaf):
        tree = {_LONE_NAME: tree}
    if not isinstance(tree, dict | list | tuple):
        raise FormatError(origin.path, "it holds no arrays", "Give a file of weights")
    _check_size(tree, origin.path, 1)
    try:
        return Checkpoint.from_tree(tree, origin)
    except UsageError as clash:
        cause, fix = clash.cause, f"{clash.fix} in the program that saves it"
        raise FormatError(origin.path, cause[0].lower() + cause[1:], fix) from None


def _check_size(node: Tree, path: str, depth: int) -> tuple[int, int]:
    """Checks a tree against the limits on depth, leaves and names, before any name is built.

    Returns the number of its values, and the total length of their names.
    """
    limits.DEPTH.check(depth, path)
    count = characters = 0
    for key, child in children(node):
        inner = (
            _check_size(child, path, depth + 1)
            if isinstance(child, dict | list | tuple)
            else (1, 0)
        )
        count += inner[0]
        characters += inner[1] + inner[0] * (len(key) + 1 if isinstance(key, str) else 2)
    limits.LEAVES.check(count, path)
    limits.NAMES.check(characters, path)
    return count, characters


def with_origin(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    """Returns a copy of a checkpoint with some fields of its origin replaced."""
    return dataclasses.replace(checkpoint, origin=dataclasses.replace(checkpoint.origin, **fields))
