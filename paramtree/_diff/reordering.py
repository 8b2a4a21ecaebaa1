"""Finds the axis along which two leaves hold the same slices in another order.

Each slice along each axis gets a 64-bit hash of its values and their places within it. The hash is
a sum, so blocks can be added in any order.
"""

from collections.abc import Sequence
from typing import Self

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._numerics import decoding
from paramtree._numerics.engine import walk

LONGEST_AXIS = 1 << 20
"""A longer axis is not looked at, since its hashes are held in memory."""


def reordered_axes(pairs: Sequence[tuple[Leaf, Leaf]]) -> list[int | None]:
    """Returns for each pair of one shape the axis along which b is a reordered, or None."""
    return walk(pairs, lambda at, _: _SliceHashes(pairs[at]), _SliceHashes.moved_axis, "Explaining")


class _SliceHashes:
    """The hashes of two leaves' slices: for each axis, a row of them for each leaf."""

    def __init__(self, pair: Sequence[Leaf]) -> None:
        self._pair = pair
        self._hashes = [np.zeros((2, length), np.uint64) for length in pair[0].shape]

    def add(self, region: Region, *blocks: Array) -> None:
        places = [np.arange(axis.start + 1, axis.stop + 1, dtype=np.uint64) for axis in region]
        weights = [_mixed(_mixed(at) + np.uint64(k)) | np.uint64(1) for k, at in enumerate(places)]
        for side, (leaf, block) in enumerate(zip(self._pair, blocks, strict=True)):
            values = decoding.widest(decoding.numbers(block, leaf.dtype_name, "a")) + 0  # No -0.0.
            hashed = _mixed(values.view(np.uint64)).reshape(block.shape)
            for axis, hashes in enumerate(self._hashes):
                total = hashed
                for other in reversed(range(block.ndim)):
                    if other != axis:
                        total = np.einsum("...i,i", np.moveaxis(total, other, -1), weights[other])
                hashes[side, region[axis]] += total

    def merge(self, later: Self) -> None:
        for mine, theirs in zip(self._hashes, later._hashes, strict=True):
            mine += theirs

    def moved_axis(self) -> int | None:
        for axis, (a, b) in enumerate(self._hashes):
            if not np.array_equal(a, b) and np.array_equal(np.sort(a), np.sort(b)):
                return axis
        return None


def _mixed(bits: Array) -> Array:
    """Scrambles 64-bit integers one to one, so that every bit affects the low ones."""
    for shift in (32, 29):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    return bits
