"""Finds the values of a reference that are closest to an array, in any layout."""

import collections
import heapq
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, layouts_between
from paramtree._running.run import Run, Value, norm

_NEARBY = 200
"""How many of the values that follow from a value count as being near it."""
_MOST_BY_NORM = 8
_CHANCE = 0.25
"""Four standard errors of a weak correlation, in a sample of 256."""


class Match(NamedTuple):
    """A value of the reference, in the layout of an array. The figures are from a sample."""

    value: Value
    layout: Layout
    distance: float = math.inf
    """The relative L2 error."""
    correlation: float = 0.0
    typical: float = 0.0
    """The median relative error of an element, which a few huge elements cannot hide."""

    def array(self) -> Array:
        return self.layout.apply(self.value.array)


def matches(array: Array, values: Iterable[Value]) -> list[Match]:
    """Each of `values` in the layout that is most like `array`, the closest first.

    The values must be of the array's size. Only a sample is compared, so this takes microseconds.
    """
    flat, found = array.ravel(), []
    samples: dict[tuple[int, ...], tuple[Sequence[Layout], Array, Array]] = {}
    with np.errstate(all="ignore"):
        for value in values:
            if (shape := value.array.shape) not in samples:
                layouts, positions = layouts_between(shape, array.shape)
                rows = flat[positions].astype(np.float64)
                samples[shape] = layouts, rows, _standardized(rows)
            layouts, rows, standardized = samples[shape]
            scale = np.linalg.norm(value.sample) or 1.0
            distances = np.nan_to_num(
                np.linalg.norm(rows - value.sample, axis=1) / scale, nan=np.inf
            )
            correlations = np.nan_to_num(standardized @ _standardized(value.sample))
            best = int(distances.argmin()) if distances.min() < 0.1 else _likeliest(correlations)
            ratios = np.abs(rows[best] / value.sample - 1)[value.sample != 0]
            typical = (
                np.sort(ratios)[ratios.size // 2] if distances[best] < 0.5 and ratios.size else 0
            )
            found.append(
                Match(value, layouts[best], distances[best], abs(correlations[best]), typical)
            )
    return sorted(found, key=lambda it: (max(it.distance, it.typical), -it.value.index))


def _likeliest(correlations: Array) -> int:
    """The first layout that no other beats by more than the chance of the sample.

    The means of the channels alone make an image resemble itself with height and width swapped.
    """
    strengths = np.abs(correlations)
    chance = _CHANCE * max(1 - strengths.max() ** 2, 0)
    return int(np.argmax(strengths >= strengths.max() - chance))


def _standardized(samples: Array) -> Array:
    centred = samples - samples.mean(-1, keepdims=True)
    return centred / np.linalg.norm(centred, axis=-1, keepdims=True)  # type: ignore[no-any-return]


class Index:
    """Says which of a reference's values are worth comparing with an array."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.children: list[list[int]] = [[] for _ in run.values]
        self.made_with: dict[str, list[Value]] = collections.defaultdict(list)
        """The values that each parameter went into."""
        by_size = collections.defaultdict(list)
        for value in run.values:
            by_size[value.array.size].append(value)
            for parent in value.parents:
                self.children[parent].append(value.index)
            for name in value.parameters:
                self.made_with[name].append(value)
        self._by_size = {
            size: (values, np.array([value.moments.rms for value in values]))
            for size, values in by_size.items()
        }
        self._nearby: dict[int, dict[int, list[Value]]] = {}

    def candidates(self, array: Array, since: int, within: float) -> list[Value]:
        """The later values of an array's size that are near `since`, or have about its norm."""
        values, rms = self._by_size.get(array.size, ([], np.empty(0)))
        if not values:
            return []
        with np.errstate(all="ignore"):
            gaps = np.abs(rms * math.sqrt(array.size) / norm(array) - 1)
        alike = [values[at] for at in np.argsort(gaps)[:_MOST_BY_NORM] if gaps[at] <= within]
        found = dict.fromkeys([*self.nearby(since, array.size), *alike])
        return [value for value in found if value.index > since]

    def nearby(self, since: int, size: int) -> list[Value]:
        """The values of a size that soon follow from the one at `since`, or from the start (-1)."""
        if since not in self._nearby:
            self._nearby[since] = collections.defaultdict(list)
            for value in (self.run.values[at] for at in self._following(since)):
                self._nearby[since][value.array.size].append(value)
        return self._nearby[since][size]

    def _following(self, since: int) -> list[int]:
        if since < 0:
            first = (v for v in self.run.values if v.index < _NEARBY or not v.live)
            return [value.index for value in first]
        found = set(pending := sorted(self.children[since]))
        found.update(at for child in pending for at in self.children[child])
        pending = sorted(found)
        for _ in range(_NEARBY):
            for child in self.children[heapq.heappop(pending)] if pending else ():
                if child not in found:
                    found.add(child)
                    heapq.heappush(pending, child)
        return sorted(found)
