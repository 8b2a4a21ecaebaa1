"""Limits on what a file may declare, checked before allocating. Each is far above real use."""

import math

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.regions import Shape
from paramtree._storage import damage

LEAVES = damage.Limit(10_000_000, "leaves")
DEPTH = damage.Limit(100, "levels of nesting")
AXES = damage.Limit(32, "axes in an array")
ARRAY = damage.Limit(1 << 44, "bytes in an array")
NAMES = damage.Limit(1 << 30, "characters in its names")


def checked_shape(lengths: object, dtype_name: str, path: str) -> Shape:
    """Returns a file's list of lengths as a shape, after checking that an array can have it."""
    if not isinstance(lengths, list | tuple) or any(type(n) is not int or n < 0 for n in lengths):
        raise damage.corrupt(path, "a shape is not a list of lengths")
    AXES.check(len(lengths), path)
    # NumPy refuses even an empty array if its other lengths overflow.
    ARRAY.check(math.prod(filter(None, lengths)) * dtypes.CARRIERS[dtype_name].itemsize, path)
    return tuple(lengths)
