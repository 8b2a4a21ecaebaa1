"""Lazy views that read other values from a leaf's bits."""

import numpy as np

from paramtree._core.leaves import regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.leaves.views import Read, View


class Reinterpreted(View):
    """A leaf's bits, as another dtype with the same carrier."""

    def __init__(self, leaf: Leaf, dtype_name: str) -> None:
        super().__init__([leaf], leaf.shape, dtype_name)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self.input.fetch(region, scratch)


class Unpacked(View):
    """Signed integers that compressed-tensors has packed into int32 along one axis.

    The first value has the lowest bits, and each is stored with half its range added.
    """

    def __init__(self, leaf: Leaf, bits: int, axis: int, length: int) -> None:
        self._bits, self._axis, self._per_word = bits, axis, 32 // bits
        super().__init__([leaf], regions.replaced(leaf.shape, axis, length), "int8")

    def _carry_grain(self, grain: Shape) -> Shape:
        return regions.replaced(grain, self._axis, grain[self._axis] * self._per_word)

    def input_regions(self, region: Region) -> list[Read]:
        span = region[self._axis]
        words = slice(span.start // self._per_word, -(-span.stop // self._per_word))
        return [(self.input, regions.replaced(region, self._axis, words))]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        words = self._fetch_inputs(region)[0].swapaxes(self._axis, -1)
        octets = np.ascontiguousarray(words, "<i4").view(np.uint8)
        if self._bits == 4:
            octets = np.stack([octets & 15, octets >> 4], -1).reshape(*words.shape[:-1], -1)
        start = region[self._axis].start % self._per_word
        octets = octets[..., start : start + regions.extent(region)[self._axis]]
        values: Array = octets - np.uint8(1 << self._bits - 1)
        return values.view(np.int8).swapaxes(self._axis, -1)
