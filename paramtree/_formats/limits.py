"""Checks the shapes and trees that a file declares, against limits that are far above real use."""

import math

from paramtree._core.errors import FormatError, UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import Tree, children
from paramtree._core.leaves.regions import Shape
from paramtree._storage import damage

LEAVES = damage.Limit(10_000_000, "leaves")
DEPTH = damage.Limit(100, "levels of nesting")
AXES = damage.Limit(32, "axes in an array")
ARRAY = damage.Limit(1 << 44, "bytes in an array")
NAMES = damage.Limit(1 << 30, "characters in its names")

Subtree = Tree | Leaf | str | None
"""What a reader finds in a file: leaves and strings, in any nesting."""

_LONE_NAME = "array"
"""The name given to an array that is all that its file holds."""


def checked_shape(lengths: object, dtype_name: str, path: str) -> Shape:
    """Returns a file's list of lengths as a shape, after checking that an array can have it."""
    if not isinstance(lengths, list | tuple) or any(type(n) is not int or n < 0 for n in lengths):
        raise damage.corrupt(path, "a shape is not a list of lengths")
    AXES.check(len(lengths), path)
    # NumPy refuses even an empty array if its other lengths overflow.
    ARRAY.check(math.prod(filter(None, lengths)) * dtypes.CARRIERS[dtype_name].itemsize, path)
    return tuple(lengths)


def checked_tree(tree: Subtree, origin: Origin) -> Checkpoint:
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
    DEPTH.check(depth, path)
    count = characters = 0
    for key, child in children(node):
        values, length = 1, 0
        if isinstance(child, dict | list | tuple):
            values, length = _check_size(child, path, depth + 1)
        count += values
        characters += length + values * (len(key) + 1 if isinstance(key, str) else 2)
    LEAVES.check(count, path)
    NAMES.check(characters, path)
    return count, characters
