"""Says which of a reference's values are worth comparing with an array, without reading them."""

import bisect
import collections
import heapq
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import LARGE, Moments, unmasked
from paramtree._running.matching import slices
from paramtree._running.run import Run, Value, Window

_NEARBY = 120
"""How many of the values that follow from a value count as being near it."""
_MOST_OF_A_SIZE = 24
_SIMILAR_NORM = 0.1
_NEIGHBOURS = 4
_REMEMBERED = 1024
_MOST_SLICES = 3


class Index:
    """Finds values by their moments, by what they follow from, and by the moments of a slice."""

    def __init__(self, run: Run) -> None:
        self._values = run.values
        self.children: list[list[int]] = [[] for _ in run.values]
        self.made_with: dict[str, list[Value]] = collections.defaultdict(list)
        """The values that each parameter went into."""
        for value in run.values:
            for parent in value.parents:
                self.children[parent].append(value.index)
            for name in value.parameters:
                self.made_with[name].append(value)
        informative = [value for value in run.values if value.moments.is_informative]
        self._sorted = sorted(informative, key=lambda value: value.moments.key)
        self._keys = [value.moments.key for value in self._sorted]
        self._inputs = [value for value in run.values if value.op == "input"]
        self._nearby: dict[int | None, list[Value]] = {}
        self._sizes: dict[int | None, dict[int, list[Value]]] = {}
        self._profiles: dict[tuple[int, int], Array] = {}

    def alike(self, moments: Moments, within: float) -> list[Value]:
        """The values, of any size, whose moments are closest to these."""
        key, keys = moments.key, self._keys
        middle = bisect.bisect(keys, key)
        limit = within * (moments.rms + moments.high - moments.low)
        around = range(max(middle - _NEIGHBOURS, 0), min(middle + _NEIGHBOURS, len(keys)))
        return [self._sorted[at] for at in around if abs(keys[at] - key) <= limit]

    def nearby(self, since: int | None) -> Sequence[Value]:
        """The values that soon follow from the one at `since`.

        With -1 they follow from the start, and with None they are those that need no input.
        """
        if since not in self._nearby:
            if len(self._nearby) > _REMEMBERED:
                self._nearby.clear()
                self._sizes.clear()
            if since is None:
                found = [it for it in self._values if not it.live]
            elif since < 0:
                found = [*self._inputs, *self._values[len(self._inputs) : _NEARBY]]
            else:
                found = [self._values[at] for at in self._following(since)]
            self._nearby[since] = found
        return self._nearby[since]

    def resembling(self, since: int | None, size: int, rms: float | None) -> list[Value]:
        """The first of the nearby values that have a size, and about a norm if that is given."""
        values = self._by_size(since).get(size, [])
        if rms is not None:
            values = [it for it in values if abs(it.moments.rms - rms) < _SIMILAR_NORM * rms]
        return values[:_MOST_OF_A_SIZE]

    def _by_size(self, since: int | None) -> Mapping[int, list[Value]]:
        if since not in self._sizes:
            sizes = collections.defaultdict(list)
            for value in self.nearby(since):
                sizes[value.size].append(value)
            self._sizes[since] = sizes
        return self._sizes[since]

    def _following(self, since: int) -> list[int]:
        value = self._values[since]
        # An operand only shows its parents in another order, and nothing is made from it.
        starts = value.parents if value.op == "operand" else [since]
        # A residual connection or an encoder's output is used again much later.
        found = {at for start in starts for at in self.children[start][:_NEARBY]}
        found.update([at for child in found for at in self.children[child][:_NEIGHBOURS]])
        pending, limit = sorted(found), len(found) + _NEARBY
        while pending and len(found) < limit:
            for child in self.children[heapq.heappop(pending)][:_NEARBY]:
                if child not in found:
                    found.add(child)
                    heapq.heappush(pending, child)
        return sorted(found)

    def slices(
        self, since: int | None, size: int, moments: Moments, within: float, *, in_steps: bool
    ) -> list[Value]:
        """The slices of a size, of nearby values, that have about this mean and norm.

        Reading large values pays only if the port is known to work `in_steps`, or seems to.
        """
        values = [*self.nearby(since)]
        if since is not None and since >= 0:
            values.insert(0, self._values[since])
        reads_all = in_steps or size not in self._by_size(since)
        larger = [it for it in values if it.size > size and (reads_all or it.size <= LARGE)]
        found = []
        for value in larger[:_MOST_OF_A_SIZE]:
            low, high = value.moments.low, value.moments.high
            slack = within * (high - low)
            if moments.low < low - slack or moments.high > high + slack:
                continue
            for axis, length in enumerate(value.shape):
                count, rest = divmod(size * length, value.size)
                if rest:
                    continue
                sums = self._profile(value, axis)
                mean, square = (sums[:, count:] - sums[:, :-count]) / size
                gaps = np.abs(mean - moments.mean) + np.abs(np.sqrt(np.abs(square)) - moments.rms)
                start = int(gaps.argmin())
                if gaps[start] <= within * moments.rms:
                    window = Window(start, start + count, length)
                    found.append((gaps[start], value.sliced(axis, window)))
        return [value for _, value in sorted(found, key=lambda it: it[0])[:_MOST_SLICES]]

    def at_window(self, since: int | None, size: int, window: Window) -> list[Value]:
        """The first slices of a size, of nearby values, that lie at a window."""
        found = (part for value in self.nearby(since) for part in slices(value, size, window))
        return list(itertools.islice(found, _MOST_OF_A_SIZE))

    def _profile(self, value: Value, axis: int) -> Array:
        """The sums of a value's elements and of their squares, up to each position of an axis."""
        if (value.index, axis) not in self._profiles:
            array = unmasked(value.array)
            others = tuple(it for it in range(array.ndim) if it != axis)
            with np.errstate(all="ignore"):
                sums = [it.sum(others, np.float64) for it in (array, array * array)]
                profile = np.zeros((2, array.shape[axis] + 1))
                profile[:, 1:] = np.cumsum(sums, 1)
            self._profiles[value.index, axis] = profile
        return self._profiles[value.index, axis]
