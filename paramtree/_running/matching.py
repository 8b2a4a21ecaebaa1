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
from paramtree._running.arrays import LARGE, compact, elements_at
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

    def zeroed(self, array: Array) -> Array:
        """An array with zeros for the elements that do not count."""
        return array if self.counted is None else np.where(self.counted, array, 0)

    def elements(self, array: Array) -> Array:
        """The elements of an array that count, in a row."""
        if self.counted is None:
            return np.ravel(array)
        return np.ravel(array[np.broadcast_to(self.counted, array.shape)])

    def counted_in_value(self) -> Array | None:
        """The mask of the elements that count, in the value's own layout."""
        if self.counted is None:
            return None
        mask = np.broadcast_to(self.counted, self.layout.shape)
        return self.layout.inverse(self.value.shape).apply(mask)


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
            rows[~np.isfinite(rows)] = 0
            distances, correlations = _likeness(samples, rows)
            best = distances.argmin(1)
            if len(layouts) > 1:
                is_close = distances.min(1) < CLOSE
                if not is_close.all():
                    best = np.where(is_close, best, _likeliest(correlations))
            for at, (value, layout) in enumerate(zip(group, best.tolist(), strict=True)):
                distance, correlation = distances.item(at, layout), correlations.item(at, layout)
                distance = math.inf if math.isnan(distance) else distance
                typical = _typical_error(rows[layout], samples[at]) if distance < SIMILAR else 0.0
                found.append(Match(value, layouts[layout], distance, correlation, typical))
    return sorted(found, key=lambda it: max(it.distance, it.typical))


def _likeness(samples: Array, rows: Array) -> tuple[Array, Array]:
    """The distances and the correlations, with a row for each sample and a column for each row."""
    count, both = len(samples), np.concatenate([samples, rows])
    squares = np.einsum("ij,ij->i", both, both)
    scales = squares[:count, None]
    gaps = squares[count:] + scales - 2 * (samples @ rows.T)
    distances = np.sqrt(np.maximum(gaps, 0) / np.where(scales, scales, 1))
    both -= both.sum(1, keepdims=True) / both.shape[1]
    lengths = np.sqrt(np.einsum("ij,ij->i", both, both))
    lengths[lengths == 0] = 1
    both /= lengths[:, None]
    return distances, np.abs(both[:count] @ both[count:].T)


def _typical_error(row: Array, sample: Array) -> float:
    """The median relative error of an element. Where the sample is zero, there is none."""
    ratios = np.abs((row - sample) / sample)
    ratios[sample == 0] = 0
    ratios.sort()
    return float(ratios[len(ratios) // 2])


def _likeliest(correlations: Array) -> Array:
    """For each row, the first layout that no other beats by more than the chance of the sample.

    The means of the channels alone make an image resemble itself with height and width swapped.
    """
    strongest = correlations.max(1, keepdims=True)
    chance = _CHANCE * np.maximum(1 - strongest**2, 0)
    return np.asarray(np.argmax(correlations >= strongest - chance, 1))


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
