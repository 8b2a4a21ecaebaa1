"""Cuts arrays into regions. A region has a slice for each axis, within bounds and with step 1."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from paramtree._core.leaves.dtypes import Array

Shape = tuple[int, ...]
Region = tuple[slice, ...]

T = TypeVar("T")


def whole(shape: Shape) -> Region:
    """Returns the region that covers an array."""
    return tuple([slice(0, length) for length in shape])


def extent(region: Region) -> Shape:
    """Returns a region's shape."""
    return tuple([axis.stop - axis.start for axis in region])


def replaced(axes: tuple[T, ...], at: int, new: T) -> tuple[T, ...]:
    """Returns a shape or a region with one axis replaced."""
    return (*axes[:at], new, *axes[at + 1 :])


def part(values: Array, region: Region) -> Array:
    """Returns a view of a region. Plain indexing would turn a 0-d array into a scalar."""
    index: Any = (*region, ...)
    view: Array = values[index]
    return view


def overlap(a: Region, b: Region) -> Region | None:
    """Returns the region that lies in both, or None."""
    both = tuple(
        slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )
    return both if all(axis.start < axis.stop for axis in both) else None


def relative(inner: Region, outer: Region) -> Region:
    """Returns where `inner` lies in an array that holds only `outer`."""
    return tuple(
        slice(x.start - y.start, x.stop - y.start) for x, y in zip(inner, outer, strict=True)
    )


def tile_shape(shape: Shape, most: int, grain: Shape | None = None) -> Shape:
    """Finds the largest tile of whole grains within `most` elements, or else one grain.

    The last axes fill first, so without a grain a tile is contiguous in C order.

    >>> tile_shape((100, 8), 20), tile_shape((100, 8), 20, grain=(50, 4))
    ((2, 8), (50, 4))
    """
    tile = [max(1, min(g, n)) for g, n in zip(grain or (1,) * len(shape), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        tile[axis] = max(1, min(shape[axis], tile[axis] * max(1, most // math.prod(tile))))
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def band(grain: Shape, shape: Shape) -> Shape:
    """Finds the smallest tile of whole grains that is contiguous in C order.

    >>> band((1, 4, 2), (9, 8, 6))
    (1, 4, 6)
    """
    first = next((axis for axis, n in enumerate(grain) if n > 1), len(grain))
    return (*grain[: first + 1], *shape[first + 1 :])


def tiles(region: Region, most: int, grain: Shape | None = None) -> Iterator[Region]:
    """Covers a region with tiles of `tile_shape`, in C order. An empty region has none."""
    steps = tile_shape(extent(region), most, grain)
    cuts = [
        [slice(at, min(at + step, axis.stop)) for at in range(axis.start, axis.stop, step)]
        for axis, step in zip(region, steps, strict=True)
    ]
    return itertools.product(*cuts)
