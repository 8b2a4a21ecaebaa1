"""Tells the leaves, and the layers of a scanned stack, that got no gradient.

With no gradient a weight either stays as it is, or weight decay shrinks it by the same factor as
all the others. So the least and the greatest ratio of new to old value settle it.
"""

import re
from collections.abc import Mapping
from typing import Self

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._numerics import decoding
from paramtree._numerics.casts import float_limits

SAME, DECAYED, MOVED = range(3)
"""What a layer did. Over several steps, it counts as having done the greatest."""

_MOST_LAYERS, _PROBE = 256, 64
_STACK = re.compile(r"(?i)(layers|blocks|stack|scan[a-z_]*)[/.](?![0-9])")
_FLOAT32_SPACING = 2.0**-23


def layer_counts(leaves: Mapping[str, Leaf]) -> dict[str, int]:
    """Gives each float leaf the number of layers that it may stack on its first axis, or else 1.

    A matrix is taken for a stack only if its name says so, or a deeper leaf has its first length.
    """
    floats = {
        n: x for n, x in leaves.items() if dtypes.kind(x.dtype_name) == "float" and x.size > 1
    }
    lengths = {leaf.shape[0] for leaf in floats.values() if len(leaf.shape) > 2}

    def layers(name: str, leaf: Leaf) -> int:
        length = leaf.shape[0]
        stack = length in lengths or _STACK.search(name)
        return length if stack and length <= _MOST_LAYERS and length < leaf.size else 1

    return {name: layers(name, leaf) for name, leaf in floats.items()}


class Ratios:
    """A tally of the least and the greatest b / a in each layer of two leaves."""

    def __init__(self, a: Leaf, b: Leaf, layers: int) -> None:
        self._leaves = a, b
        self._low, self._high = np.full(layers, np.inf), np.full(layers, -np.inf)

    def add(self, region: Region, *blocks: Array) -> None:
        rows = np.arange(len(self._low))[region[0] if len(self._low) > 1 else slice(None)]
        grids = [block.reshape(len(rows), -1) for block in blocks]
        self._include(rows, [grid[:, :_PROBE] for grid in grids])
        # A layer that trains has a value that grew among its first few, which spares the rest.
        unsettled = self._high[rows] <= 1
        if grids[0].shape[1] > _PROBE and unsettled.any():
            self._include(rows[unsettled], [grid[unsettled] for grid in grids])

    def _include(self, rows: Array, grids: list[Array]) -> None:
        a, b = (
            decoding.numbers(grid, leaf.dtype_name, purpose)
            for grid, leaf, purpose in zip(grids, self._leaves, "ab", strict=True)
        )
        ratios = np.divide(b, a, dtype=np.float64).reshape(len(rows), -1)  # fmin skips 0 / 0.
        self._low[rows] = np.fmin(self._low[rows], np.fmin.reduce(ratios, axis=1))
        self._high[rows] = np.fmax(self._high[rows], np.fmax.reduce(ratios, axis=1))

    def merge(self, later: Self) -> None:
        self._low, self._high = np.fmin(self._low, later._low), np.fmax(self._high, later._high)

    def finish(self, updates: int) -> Array:
        """Says what each layer did, over some number of updates that each rounded its values."""
        low, high = np.minimum(self._low, 1), np.where(self._high < self._low, 1, self._high)
        eps = max(float_limits(leaf.dtype_name)[0] for leaf in self._leaves)
        slack = (1 - low) / 50 + updates * _FLOAT32_SPACING + 2 * eps
        with np.errstate(invalid="ignore"):
            decayed = (low > 0) & (high <= 1) & (high - low <= slack)
        if eps > _FLOAT32_SPACING and self._leaves[0].size < _PROBE**2:
            decayed &= high < 1  # In half precision, a few values may just happen to step down.
        return np.where((low == 1) & (high == 1), SAME, np.where(decayed, DECAYED, MOVED))
