"""Lazy views of leaves. Each turns a region of itself into a region of its source."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from paramtree._core import regions
from paramtree._core.dtypes import CARRIERS, Array
from paramtree._core.leaf import SLAB_BYTES, Leaf
from paramtree._core.regions import Region, Shape

Groups = Sequence[Shape]
"""For each axis of one array, the lengths of the axes that it becomes in the other."""


class View(Leaf):
    def __init__(self, source: Leaf, shape: Shape, dtype_name: str | None = None) -> None:
        super().__init__(shape, dtype_name or source.dtype_name)
        self.source, self.grain, self.sequential = source, source.grain, source.sequential


def root(leaf: Leaf) -> Leaf:
    """The leaf that a chain of views reads from."""
    while isinstance(leaf, View):
        leaf = leaf.source
    return leaf


def by_root(leaves: Sequence[Leaf]) -> list[int]:
    """An order in which views of one leaf follow each other, so that it is unpacked once."""
    groups: dict[Leaf, list[int]] = {}
    for at, leaf in enumerate(leaves):
        groups.setdefault(root(leaf), []).append(at)
    return [at for group in groups.values() for at in group]


class Transposed(View):
    def __init__(self, source: Leaf, order: Sequence[int]) -> None:
        super().__init__(source, tuple(source.shape[axis] for axis in order))
        self._order, self.sequential = order, False
        grain = source.shape if source.sequential else source.grain or _squarish(source)
        self.grain = tuple(grain[axis] for axis in order)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        inner = tuple(region[self._order.index(axis)] for axis in range(len(region)))
        return self.source.fetch(inner).transpose(self._order)


def _squarish(leaf: Leaf) -> Shape:
    """A slab that is long on every axis, so that it is cheap to read in either order."""
    tile = list(leaf.shape)
    while math.prod(tile) * leaf.itemsize > SLAB_BYTES:
        longest = tile.index(max(tile))
        tile[longest] = -(-tile[longest] // 2)
    return tuple(tile)


class Split(View):
    """Each axis split into a group of axes. An empty group drops an axis of length 1."""

    def __init__(self, source: Leaf, groups: Groups) -> None:
        super().__init__(source, tuple(itertools.chain(*groups)))
        self._groups = groups
        if source.grain is not None:
            boxes = (_cover(slice(0, n), g) for n, g in zip(source.grain, groups, strict=True))
            self.grain = regions.extent(tuple(itertools.chain(*boxes)))

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        parts = iter(region)
        boxes = [_widen(tuple(itertools.islice(parts, len(g))), g) for g in self._groups]
        values = self.source.fetch(tuple(map(_span, boxes, self._groups)))
        wide = tuple(itertools.chain(*boxes))
        return _cut(values, wide, region)


class Merged(View):
    """Each group of axes merged into one. An empty group adds an axis of length 1."""

    def __init__(self, source: Leaf, groups: Groups) -> None:
        super().__init__(source, tuple(map(math.prod, groups)))
        self._groups = groups
        if source.grain is not None:
            parts = iter(regions.whole(source.grain))
            boxes = [_widen(tuple(itertools.islice(parts, len(g))), g) for g in groups]
            self.grain = tuple(math.prod(regions.extent(box)) for box in boxes)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        boxes = list(map(_cover, region, self._groups))
        wide = tuple(map(_span, boxes, self._groups))
        values = self.source.fetch(tuple(itertools.chain(*boxes)))
        return _cut(values, wide, region)


def _cut(values: Array, wide: Region, region: Region) -> Array:
    """A part is copied, or it would keep all that was read alive."""
    values = values.reshape(regions.extent(wide))
    return values if region == wide else values[regions.relative(region, wide)].copy()


def _widen(box: Region, group: Shape) -> Region:
    """The smallest box around `box` that is contiguous in C order."""
    first = next((at for at, axis in enumerate(box) if axis.stop - axis.start > 1), len(box))
    return (*box[: first + 1], *regions.whole(group[first + 1 :]))


def _span(box: Region, group: Shape) -> slice:
    """The flat positions of a contiguous box."""
    start = 0
    for axis, length in zip(box, group, strict=True):
        start = start * length + axis.start
    return slice(start, start + math.prod(regions.extent(box)))


def _cover(span: slice, group: Shape) -> Region:
    """The smallest contiguous box that holds a range of flat positions."""
    first, last, box = span.start, min(span.stop, math.prod(group)) - 1, []
    for length in reversed(group):
        (first, low), (last, high) = divmod(first, length or 1), divmod(last, length or 1)
        box.append(slice(low, high + 1))
    return _widen(tuple(reversed(box)), group)


class Stacked(Leaf):
    """Leaves of one shape and dtype, in C order along new leading axes."""

    def __init__(self, parts: Sequence[Leaf], lead: Shape) -> None:
        super().__init__((*lead, *parts[0].shape), parts[0].dtype_name)
        self._parts, self._lead = parts, lead
        self.sequential = any(part.sequential for part in parts)
        if parts[0].grain is not None:
            self.grain = (1,) * len(lead) + parts[0].grain

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        outer, inner = region[: len(self._lead)], region[len(self._lead) :]
        values = np.empty(regions.extent(region), CARRIERS[self.dtype_name])
        picked = np.arange(len(self._parts)).reshape(self._lead)[outer]
        for at in np.ndindex(picked.shape):
            values[at] = self._parts[picked.item(at)].fetch(inner)
        return values


class Picked(View):
    """`source[index]`, for an index into the leading axes."""

    def __init__(self, source: Leaf, index: Sequence[int]) -> None:
        super().__init__(source, source.shape[len(index) :])
        self._outer = tuple(slice(at, at + 1) for at in index)
        self.grain = source.grain and source.grain[len(index) :]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self.source.fetch((*self._outer, *region)).reshape(regions.extent(region))


class Cropped(View):
    """The first `shape` elements along each axis."""

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self.source.fetch(region, scratch)
