"""Counts pruned parameters. A mask broadcasts to a parameter's shape, and is zero where pruned."""

import math
from collections.abc import Iterable

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted


def count_in_use(name: str, shape: Shape, masks: Iterable[Array]) -> int:
    """Counts the elements of a parameter that all of its masks keep.

    >>> count_in_use("w", (3, 4), [np.array([1, 0, 0, 1])])
    6
    """
    kept = np.array(True)
    for mask in masks:
        lengths = zip(mask.shape[::-1], shape[::-1], strict=False)
        if mask.ndim > len(shape) or any(n not in (1, full) for n, full in lengths):
            raise UsageError(
                f"The mask of {quoted([name])} has shape {mask.shape}. "
                f"Give one that broadcasts to the parameter's {shape}."
            )
        kept = kept & (mask != 0)
    return int(np.count_nonzero(kept)) * math.prod(shape) // max(kept.size, 1)
