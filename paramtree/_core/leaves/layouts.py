"""The ways in which two arrays can hold the same elements: by the order and grouping of axes."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array

Shape = tuple[int, ...]
_SAMPLES = 256
_MOST_ORDERS = math.factorial(6)


class Layout(NamedTuple):
    """Splits an array's axes, puts them in another order, and joins them into `shape`."""

    split: Shape
    order: tuple[int, ...]
    shape: Shape

    @classmethod
    def of_axes(cls, shape: Shape, order: Sequence[int]) -> "Layout":
        """The layout that transposes whole axes."""
        return cls(shape, tuple(order), tuple(shape[axis] for axis in order))

    @classmethod
    def reshaping(cls, shape: Shape) -> "Layout":
        """The layout that keeps the order of the elements, and gives them this shape."""
        return cls.of_axes(shape, range(len(shape)))

    def apply(self, array: Array) -> Array:
        return array.reshape(self.split).transpose(self.order).reshape(self.shape)

    def inverse(self, source: Shape) -> "Layout":
        """The layout that leads back to the source's shape."""
        back = tuple(map(self.order.index, range(len(self.order))))
        return Layout(tuple(self.split[axis] for axis in self.order), back, source)

    def simplified(self) -> "Layout":
        """The same layout with the fewest axes, which all equal layouts share.

        >>> Layout((2, 3, 1, 4), (3, 2, 0, 1), (4, 6)).simplified()
        Layout(split=(6, 4), order=(1, 0), shape=(4, 6))
        """
        axes = [axis for axis, length in enumerate(self.split) if length != 1]
        runs: list[list[int]] = []
        for place in (axes.index(axis) for axis in self.order if axis in axes):
            if runs and runs[-1][-1] == place - 1:
                runs[-1].append(place)
            else:
                runs.append([place])
        split = (math.prod(self.split[axes[place]] for place in run) for run in sorted(runs))
        return Layout(tuple(split), tuple(map(sorted(runs).index, runs)), self.shape)

    @property
    def moves(self) -> bool:
        """Whether it changes the order of the elements."""
        return self.order != tuple(sorted(self.order))

    @property
    def moves_one_axis(self) -> bool:
        """Whether all axes but one keep their order, as from NCHW to NHWC."""
        rests = ([axis for axis in self.order if axis != moved] for moved in self.order)
        return any(rest == sorted(rest) for rest in rests)


@functools.lru_cache(maxsize=1024)
def sample_positions(size: int) -> Array:
    """The flat positions at which any array of this size is sampled. Recordings rely on them."""
    if size <= _SAMPLES:
        return np.arange(size)
    # Multiples of the golden ratio spread evenly, and fall in step with no axis.
    return np.array(np.arange(_SAMPLES) * (math.sqrt(5) - 1) / 2 % 1 * size, np.int64)


@functools.lru_cache(maxsize=4096)
def layouts_between(source: Shape, target: Shape) -> tuple[Sequence[Layout], Array]:
    """The layouts from one shape to another of the same size, the likeliest first.

    Also returns a row for each, of the flat positions to which it moves the source's sample.
    """
    size = math.prod(source)
    forward = [Layout(split, order, target) for split, order in _reorderings(source, target)]
    backward = [Layout(*x, source).inverse(target) for x in _reorderings(target, source)]
    candidates = [*forward, *backward, Layout((size,), (0,), target)]
    whole_axes = sorted(_squeezed(source)) == sorted(_squeezed(target))
    candidates.sort(
        key=lambda it: whole_axes and [it.split[i] for i in it.order] != _squeezed(target)
    )
    found: dict[bytes, tuple[Layout, Array]] = {}
    for layout in candidates:
        at = np.unravel_index(sample_positions(size), layout.split)
        moved = np.ravel_multi_index(
            [at[i] for i in layout.order], [layout.split[i] for i in layout.order]
        )
        found.setdefault(moved.tobytes(), (layout, moved))
    return [layout for layout, _ in found.values()], np.stack([row for _, row in found.values()])


def _squeezed(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1] or [1]


def _reorderings(source: Shape, target: Shape) -> Iterator[tuple[Shape, tuple[int, ...]]]:
    """Each order of the source's axes that can be cut into the target's, as a split and order."""
    lengths = _squeezed(source)
    wanted = set(itertools.accumulate(target, operator.mul))
    for axes in itertools.islice(itertools.permutations(range(len(lengths))), _MOST_ORDERS):
        ends = list(itertools.accumulate((lengths[axis] for axis in axes), operator.mul))
        cuts = list(itertools.pairwise(sorted({1, *ends, *wanted})))
        if cuts and not any(high % low for low, high in cuts):
            # Each piece, by the source's axis that it is part of.
            pieces = [(axes[np.searchsorted(ends, high)], high, high // low) for low, high in cuts]
            in_source = sorted(pieces)
            yield tuple(piece[2] for piece in in_source), tuple(map(in_source.index, pieces))
