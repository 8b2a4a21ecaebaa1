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
    """The entries of a table of 16 or 256, whose indices are packed along one axis of a leaf.

    The bytes are in little-endian order. Of two indices in a byte, the low bits come first,
    unless `high_first`.
    """

    def __init__(
        self, leaf: Leaf, table: Leaf, axis: int, length: int, *, high_first: bool = False
    ) -> None:
        self._axis, self._high_first = axis, high_first
        self._per_word = leaf.itemsize * (2 if table.size == 16 else 1)
        shape = regions.replaced(leaf.shape, axis, length)
        super().__init__([leaf], shape, table.dtype_name, [table])

    def _carry_grain(self, grain: Shape) -> Shape:
        return regions.replaced(grain, self._axis, grain[self._axis] * self._per_word)

    def input_regions(self, region: Region) -> list[Read]:
        (leaf, table), span = self.inputs, region[self._axis]
        words = slice(span.start // self._per_word, -(-span.stop // self._per_word))
        inner = regions.replaced(region, self._axis, words)
        return [(leaf, inner), (table, regions.whole(table.shape))]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        words, table = self._fetch_inputs(region)
        words = np.ascontiguousarray(words.swapaxes(self._axis, -1), words.dtype.newbyteorder("<"))
        if table.size == 16:  # The two values of each of the 256 bytes.
            low, high = np.tile(table, 16), np.repeat(table, 16)
            table = np.stack([high, low] if self._high_first else [low, high], -1)
        values = table.take(words.view(np.uint8), 0).reshape(*words.shape[:-1], -1)
        start = region[self._axis].start % self._per_word
        values = values[..., start : start + regions.extent(region)[self._axis]]
        return values.swapaxes(self._axis, -1)
