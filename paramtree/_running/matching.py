"""Compares an array with values of a reference, each in the layout that suits it best."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, layouts_between
from paramtree._core.leaves.regions import Shape
from paramtree._running.arrays import compact, elements_at
from paramtree._running.marking import LARGE
from paramtree._running.run import Value, Window

_CHANCE = 0.25
"""Four standard errors of a weak correlation, in a sample of 256."""
CLOSE = 0.1
"""Below this distance, the closest layout is the right one, whatever the correlations are."""
SIMILAR = 0.5
"""Beyond this distance, two arrays may be unrelated."""
_MOST_SPREADS = 3


class Match(NamedTuple):
    """A value of the reference, in the layout of an array. The figures are from a sample."""

    value: Value
    layout: Layout
    distance: float = math.inf
    """The relative L2 error."""
    correlation: float = 0.0
    typical: float = 0.0
    """The median relative error of an element, which a few huge elements cannot hide."""
    counted: Array | None = None
    """A mask of the elements to compare, if not all."""

    @classmethod
    def of(cls, value: Value) -> "Match":
        """A value in its own layout."""
        return cls(value, Layout.reshaping(value.shape))

    def array(self) -> Array:
        return self.layout.apply(self.value.array)

    def in_reference(self, array: Array) -> Array:
        """Puts an array of the port's, or one that broadcasts to it, in the value's own layout."""
        return self.layout.inverse(self.value.shape).apply(
            np.broadcast_to(array, self.layout.shape)
        )


def matches(array: Array, values: Iterable[Value]) -> list[Match]:
    """Each of `values` in the layout that is most like `array`, the closest first.

    The values must be of the array's size. Only a sample is compared, so this takes microseconds.
    """
    by_shape = collections.defaultdict(list)
    for value in values:
        by_shape[value.shape].append(value)
    found = []
    with np.errstate(all="ignore"):
        for shape, group in by_shape.items():
            layouts, positions = layouts_between(shape, array.shape)
            rows, samples = elements_at(array, positions), np.array([it.sample for it in group])
            rows = np.where(np.isfinite(rows), rows, 0)
            # Each of these has a row for each value, and a column for each layout.
            squares = (samples * samples).sum(1, keepdims=True)
            gaps = (rows * rows).sum(1) + squares - 2 * samples @ rows.T
            distances = np.sqrt(np.maximum(gaps, 0) / np.where(squares, squares, 1))
            correlations = np.abs(_standardized(samples) @ _standardized(rows).T)
            best = distances.argmin(1)
            if len(layouts) > 1:
                best = np.where(distances.min(1) < CLOSE, best, _likeliest(correlations))
            ratios = np.abs(rows[best] - samples) / np.where(samples, np.abs(samples), np.inf)
            typical = np.sort(ratios, 1)[:, ratios.shape[1] // 2]
            for at, (value, layout) in enumerate(zip(group, best, strict=True)):
                figures = distances[at, layout], correlations[at, layout], typical[at]
                distance, correlation, median = (float(it) for it in figures)
                distance = math.inf if math.isnan(distance) else distance
                median = median if distance < SIMILAR else 0.0
                found.append(Match(value, layouts[layout], distance, correlation, median))
    return sorted(found, key=lambda it: max(it.distance, it.typical))


def _likeliest(correlations: Array) -> Array:
    """For each row, the first layout that no other beats by more than the chance of the sample.

    The means of the channels alone make an image resemble itself with height and width swapped.
    """
    strongest = correlations.max(1, keepdims=True)
    chance = _CHANCE * np.maximum(1 - strongest**2, 0)
    return np.asarray(np.argmax(correlations >= strongest - chance, 1))


def _standardized(samples: Array) -> Array:
    centred = samples - samples.mean(1, keepdims=True)
    lengths = np.sqrt((centred * centred).sum(1, keepdims=True))
    return np.asarray(centred / np.where(lengths > 0, lengths, np.inf))


def slices(value: Value, size: int, window: Window | None) -> Iterator[Value]:
    """The slices of a value at a window that have this size."""
    if window and value.size * (window.stop - window.start) == size * window.length:
        for axis, length in enumerate(value.shape):
            if length == window.length:
                yield value.sliced(axis, window)


def broadcasts(value: Value, shape: Shape) -> Iterator[Value]:
    """A table as often as a shape needs it, such as once for each example of a batch."""
    if value.size > LARGE or math.prod(shape) == value.size:
        return
    core = compact(value.array).squeeze()
    places = itertools.combinations(range(len(shape)), core.ndim)
    fitting = [axes for axes in places if tuple(shape[axis] for axis in axes) == core.shape]
    for axes in fitting[::-1][:_MOST_SPREADS]:
        spread = core.reshape([length if axis in axes else 1 for axis, length in enumerate(shape)])
        yield value.with_array(np.broadcast_to(spread, shape))
