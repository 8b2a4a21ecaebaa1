"""Lazy views of leaves. Each turns a region of itself into regions of its inputs."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from paramtree._core.leaves import regions
from paramtree._core.leaves.dtypes import CACHE_LINE, CARRIERS, Array, aligned_empty
from paramtree._core.leaves.leaf import SLAB_BYTES, Leaf
from paramtree._core.leaves.regions import Region, Shape

Groups = Sequence[Shape]
"""For each axis of one array, the lengths of the axes that it becomes in the other."""

Read = tuple[Leaf, Region]

Place = tuple[Leaf, Region, Array]
"""A region of a leaf, and the array of that shape where its values belong."""

_PIECE = 1 << 19
"""The elements in a piece that stays in the processor's cache between reading and using it."""

_FEWEST_ROWS = 64
"""A piece with fewer rows would, once transposed, fill only a part of each cache line."""

_STAGED_BYTES, _STAGED_ROWS = 1 << 19, 256


class View(Leaf):
    """A leaf made from other leaves. By default it has the dtype of the first.

    What is true of the inputs is carried over here, once for all views. A subclass implements
    `fetch`, and overrides `input_regions` and `_carry_grain` if its axes are not those of its
    inputs. `extras` are small further inputs with axes of their own, such as scales, which do not
    decide how the view is best read.
    """

    def __init__(
        self,
        inputs: Sequence[Leaf],
        shape: Shape,
        dtype_name: str | None = None,
        extras: Sequence[Leaf] = (),
    ) -> None:
        super().__init__(shape, dtype_name or inputs[0].dtype_name)
        self.inputs, self.input = [*inputs, *extras], inputs[0]
        self.sequential = any(leaf.sequential for leaf in inputs)
        self.remote = any(leaf.remote for leaf in self.inputs)
        self.borrowed = any(leaf.borrowed for leaf in inputs)
        if grains := [self._carry_grain(x.grain) for x in inputs if x.grain is not None]:
            self.grain = tuple(map(max, zip(*grains, strict=True)))
        if all(leaf.stamp for leaf in self.inputs):
            self.stamp = "\n".join(sorted({str(leaf.stamp) for leaf in self.inputs}))
        # A key is a row of uint32, so it survives as long as the rows do.
        row = (self.input.key_impl, self.dtype_name, shape[-1:])
        if all((leaf.key_impl, leaf.dtype_name, leaf.shape[-1:]) == row for leaf in inputs):
            self.key_impl = self.input.key_impl

    def _carry_grain(self, grain: Shape) -> Shape:
        """Returns the shape that an input's grain has along this view's axes."""
        return grain

    def input_regions(self, region: Region) -> list[Read]:
        return [
            (x, region if x.shape == self.shape else regions.whole(x.shape))
            for x in self.inputs
            if x.size
        ]

    def places(self, region: Region, out: Array) -> list[Place]:
        """Says where in `out` the inputs' values go, if the view does nothing but move them."""
        return []

    def _fetch_moved(self, region: Region) -> Array:
        result = aligned_empty(regions.extent(region), CARRIERS[self.dtype_name])
        for _, values, target in pieces(self, region, result):
            copy_across(values, target)
        return result

    def _fetch_inputs(self, region: Region) -> list[Array]:
        return [leaf.fetch(inner) for leaf, inner in self.input_regions(region)]

    def require_values(self, name: str) -> None:
        for leaf in self.inputs:
            leaf.require_values(name)


def slabs_of(leaf: Leaf, region: Region) -> Iterator[Region]:
    """Cuts a region into pieces of bounded size, in the shape and order that suit the leaf."""
    most, grain = SLAB_BYTES // max(4, leaf.itemsize), leaf.grain
    if grain is None or math.prod(regions.extent(region)) <= most:
        return regions.tiles(region, most)
    grain = regions.band(grain, leaf.shape) if leaf.sequential else grain
    # Cuts fall between the grains, so that none is unpacked twice.
    sides = zip(region, grain, strict=True)
    aligned = tuple(slice(axis.start - axis.start % n, axis.stop) for axis, n in sides)
    return filter(None, (regions.overlap(x, region) for x in regions.tiles(aligned, most, grain)))


def pieces(leaf: Leaf, region: Region, out: Array) -> Iterator[tuple[Leaf, Array, Array]]:
    """Reads a region through any views that only move values, without the copies they would make.

    Yields the leaf below those views, a piece of it, and the part of `out` where that belongs.
    A piece lasts until the next.
    """
    scratch, pending = np.empty(0, np.uint8), [(leaf, region, out)]
    while pending:
        leaf, region, out = pending.pop()
        places = leaf.places(region, out) if isinstance(leaf, View) else []
        if places:
            pending += reversed(places)
            continue
        slabs = slabs_of(leaf, region)
        is_plain = leaf.grain is None and not leaf.remote
        if is_plain:
            most = min(max(_PIECE, _FEWEST_ROWS * math.prod(out.shape[-1:])), SLAB_BYTES // 4)
            slabs, size = regions.tiles(region, most), min(most, out.size) * leaf.itemsize
            scratch = scratch if scratch.size >= size else np.empty(size, np.uint8)
        for slab in slabs:
            values = leaf.fetch(slab, scratch if is_plain else None)
            yield leaf, values, regions.part(out, regions.relative(slab, region))


def by_root(leaves: Sequence[Leaf]) -> list[int]:
    """Orders positions so that views of one stored leaf are neighbours, to decompress it once."""
    groups: dict[Leaf, list[int]] = {}
    for at, leaf in enumerate(leaves):
        while isinstance(leaf, View):
            leaf = leaf.input
        groups.setdefault(leaf, []).append(at)
    return [at for group in groups.values() for at in group]


class Transposed(View):
    """A leaf with its axes in another order."""

    def __init__(self, leaf: Leaf, order: Sequence[int]) -> None:
        self._order = order
        super().__init__([leaf], tuple(leaf.shape[axis] for axis in order))
        self.grain = (
            self.shape if leaf.sequential else self._carry_grain(leaf.grain or self._cube())
        )
        self.sequential = self.borrowed = False
        if order[-1] != len(order) - 1:
            self.key_impl = None

    def _cube(self) -> Shape:
        """Finds a slab that is long on every axis that moves, and so is cheap in either order."""
        fixed = next((at for at, axis in enumerate(self._order) if at != axis), 0)
        tile = [1] * fixed + list(self.input.shape[fixed:])
        while math.prod(tile) * self.itemsize > SLAB_BYTES:
            longest = tile.index(max(tile))
            tile[longest] = -(-tile[longest] // 2)
        return tuple(tile)

    def _carry_grain(self, grain: Shape) -> Shape:
        return tuple(grain[axis] for axis in self._order)

    def input_regions(self, region: Region) -> list[Read]:
        return [(self.input, tuple(region[self._order.index(axis)] for axis in range(len(region))))]

    def places(self, region: Region, out: Array) -> list[Place]:
        return [(*self.input_regions(region)[0], out.transpose(np.argsort(self._order)))]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self._fetch_moved(region)


class SplitAxes(View):
    """A leaf with each axis split into a group of axes. An empty group drops its axis."""

    def __init__(self, leaf: Leaf, groups: Groups) -> None:
        self._groups = groups
        super().__init__([leaf], tuple(itertools.chain(*groups)))

    def _carry_grain(self, grain: Shape) -> Shape:
        boxes = map(_cover, regions.whole(grain), self._groups)
        return regions.extent(tuple(itertools.chain(*boxes)))

    def input_regions(self, region: Region) -> list[Read]:
        return [(self.input, tuple(map(_span, _boxes(region, self._groups), self._groups)))]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        wide = tuple(itertools.chain(*_boxes(region, self._groups)))
        return _cut(self._fetch_inputs(region)[0], wide, region)


class MergedAxes(View):
    """A leaf with each group of axes merged into one. An empty group adds an axis of length 1."""

    def __init__(self, leaf: Leaf, groups: Groups) -> None:
        self._groups = groups
        super().__init__([leaf], tuple(map(math.prod, groups)))

    def _carry_grain(self, grain: Shape) -> Shape:
        boxes = _boxes(regions.whole(grain), self._groups)
        return tuple(math.prod(regions.extent(box)) for box in boxes)

    def input_regions(self, region: Region) -> list[Read]:
        return [(self.input, tuple(itertools.chain(*map(_cover, region, self._groups))))]

    def places(self, region: Region, out: Array) -> list[Place]:
        ((leaf, inner),) = self.input_regions(region)
        shape = regions.extent(inner)
        # To split the axes of an array never takes a copy.
        return [(leaf, inner, out.reshape(shape))] if math.prod(shape) == out.size else []

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        wide = tuple(map(_span, map(_cover, region, self._groups), self._groups))
        return _cut(self._fetch_inputs(region)[0], wide, region)


def reshaped(leaf: Leaf, shape: Shape) -> Leaf:
    """Returns a leaf's elements, in C order, in another shape."""
    return leaf if leaf.shape == shape else SplitAxes(MergedAxes(leaf, [leaf.shape]), [shape])


def _boxes(region: Region, groups: Groups) -> list[Region]:
    """Cuts a region into one contiguous box for each group of axes."""
    axes = iter(region)
    return [_widen(tuple(itertools.islice(axes, len(group))), group) for group in groups]


def _cut(values: Array, wide: Region, region: Region) -> Array:
    """Cuts `region` out of the values of `wide`. It copies, to let the rest be freed."""
    values = values.reshape(regions.extent(wide))
    return values if region == wide else values[regions.relative(region, wide)].copy()


def _widen(box: Region, group: Shape) -> Region:
    """Finds the smallest box around `box` that is contiguous in C order."""
    first = next((at for at, axis in enumerate(box) if axis.stop - axis.start > 1), len(box))
    return (*box[: first + 1], *regions.whole(group[first + 1 :]))


def _span(box: Region, group: Shape) -> slice:
    """Returns the flat positions of a contiguous box."""
    start = 0
    for axis, length in zip(box, group, strict=True):
        start = start * length + axis.start
    return slice(start, start + math.prod(regions.extent(box)))


def _cover(span: slice, group: Shape) -> Region:
    """Finds the smallest contiguous box that holds a range of flat positions."""
    first, last, box = span.start, min(span.stop, math.prod(group)) - 1, []
    for length in reversed(group):
        (first, low), (last, high) = divmod(first, length or 1), divmod(last, length or 1)
        box.append(slice(low, high + 1))
    return _widen(tuple(reversed(box)), group)


class Stacked(View):
    """Leaves of one shape and dtype, in C order along new leading axes."""

    def __init__(self, leaves: Sequence[Leaf], lead: Shape) -> None:
        self._lead = lead
        super().__init__(leaves, (*lead, *leaves[0].shape))
        self.borrowed = False

    def _carry_grain(self, grain: Shape) -> Shape:
        return (1,) * len(self._lead) + grain

    def input_regions(self, region: Region) -> list[Read]:
        outer, inner = region[: len(self._lead)], region[len(self._lead) :]
        picked = np.arange(len(self.inputs)).reshape(self._lead)[outer]
        return [(self.inputs[at], inner) for at in picked.flat]

    def places(self, region: Region, out: Array) -> list[Place]:
        reads = zip(
            self.input_regions(region), np.ndindex(out.shape[: len(self._lead)]), strict=True
        )
        return [(leaf, inner, out[*at, ...]) for (leaf, inner), at in reads]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        (leaf, inner), *others = self.input_regions(region)
        if others or leaf.borrowed:
            return self._fetch_moved(region)
        return leaf.fetch(inner).reshape(regions.extent(region))


class Picked(View):
    """`leaf[index]`, for an index into the leading axes."""

    def __init__(self, leaf: Leaf, index: Sequence[int]) -> None:
        self._outer = tuple(slice(at, at + 1) for at in index)
        super().__init__([leaf], leaf.shape[len(index) :])

    def _carry_grain(self, grain: Shape) -> Shape:
        return grain[len(self._outer) :]

    def input_regions(self, region: Region) -> list[Read]:
        return [(self.input, (*self._outer, *region))]

    def places(self, region: Region, out: Array) -> list[Place]:
        return [(*self.input_regions(region)[0], out[(None,) * len(self._outer)])]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self._fetch_inputs(region)[0].reshape(regions.extent(region))


class Cropped(View):
    """The first `shape` elements of a leaf along each axis."""

    def __init__(self, leaf: Leaf, shape: Shape) -> None:
        super().__init__([leaf], shape)

    def input_regions(self, region: Region) -> list[Read]:
        return [(self.input, region)]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return self.input.fetch(region, scratch)


class Repeated(View):
    """A leaf with a new axis, along which its values repeat."""

    def __init__(self, leaf: Leaf, axis: int, length: int) -> None:
        self.axis = axis
        super().__init__([leaf], (*leaf.shape[:axis], length, *leaf.shape[axis:]))
        self.grain, self.sequential = None, False

    def input_regions(self, region: Region) -> list[Read]:
        return [(self.input, (*region[: self.axis], *region[self.axis + 1 :]))]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        values = np.expand_dims(self._fetch_inputs(region)[0], self.axis)
        return np.repeat(values, regions.extent(region)[self.axis], self.axis)


def copy_across(source: Array, target: Array) -> None:
    """Copies an array in C order to one of the same shape, whose axes may be in any order.

    NumPy reads down the columns of the source. Rows of weights tend to be a power of two apart, so
    a column falls into one set of the cache, and evicts itself. Going through a small buffer with
    padded rows is several times quicker.
    """
    axes = [at for at, length in enumerate(target.shape) if length > 1]
    axis = min(axes, key=lambda at: target.strides[at], default=0)
    if source.size < _STAGED_ROWS**2 or axis == axes[-1]:
        target[...] = source
        return
    source, target = np.moveaxis(source, axis, 0), np.moveaxis(target, axis, 0)
    rows = min(len(source), _STAGED_ROWS)
    tile = regions.tile_shape(source.shape[1:], _STAGED_BYTES // source.itemsize // rows)
    size, line = math.prod(tile), CACHE_LINE // source.itemsize
    staging = np.empty((rows, (-(-size // line) | 1) * line), source.dtype)
    for block in regions.tiles(regions.whole(source.shape), 0, (rows, *tile)):
        shape = regions.extent(block)
        staged = staging[: shape[0], : math.prod(shape[1:])].reshape(shape)
        staged[...] = source[block]
        target[block] = staged
