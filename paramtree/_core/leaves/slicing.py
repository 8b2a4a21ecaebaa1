"""Lazy views that cut or join leaves along one axis."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from paramtree._core.leaves import regions
from paramtree._core.leaves.dtypes import CARRIERS, Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import Read, View

_GAP_BYTES = 1 << 12


class Concatenated(View):
    """Leaves of one dtype, end to end along an axis."""

    def __init__(self, leaves: Sequence[Leaf], axis: int) -> None:
        self._axis = axis
        self._ends = [0, *itertools.accumulate(leaf.shape[axis] for leaf in leaves)]
        super().__init__(leaves, regions.replaced(leaves[0].shape, axis, self._ends[-1]))

    def input_regions(self, region: Region) -> list[Read]:
        reads = []
        for leaf, ends in zip(self.inputs, itertools.pairwise(self._ends), strict=True):
            place = regions.replaced(regions.whole(leaf.shape), self._axis, slice(*ends))
            if both := regions.overlap(region, place):
                reads.append((leaf, regions.relative(both, place)))
        return reads

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        values, start = np.empty(regions.extent(region), CARRIERS[self.dtype_name]), 0
        for leaf, inner in self.input_regions(region):
            stop = start + regions.extent(inner)[self._axis]
            values.swapaxes(0, self._axis)[start:stop] = leaf.fetch(inner).swapaxes(0, self._axis)
            start = stop
        return values


class Taken(View):
    """The elements of a leaf at some positions along an axis, in any order and with repeats."""

    def __init__(self, leaf: Leaf, indices: Sequence[int], axis: int) -> None:
        self._indices, self._axis = indices, axis
        super().__init__([leaf], regions.replaced(leaf.shape, axis, len(indices)))
        self._is_slice = isinstance(indices, range) and indices.step == 1
        if leaf.sequential:  # Only one read of it all keeps to the order.
            self.grain, self.sequential = self.shape, False

    def input_regions(self, region: Region) -> list[Read]:
        picked = self._indices[region[self._axis]]
        if self._is_slice:
            runs = [slice(picked[0], picked[-1] + 1)]
        else:
            # Positions that share a compressed chunk are read together.
            chunk = (self.input.grain or (1,) * len(self.shape))[self._axis]
            reach = self.input.size if self.input.sequential else max(chunk, self._free_gap)
            wanted = np.unique(picked)
            groups = np.split(wanted, np.flatnonzero(np.diff(wanted) > reach) + 1)
            runs = [slice(int(group[0]), int(group[-1]) + 1) for group in groups]
        return [(self.input, regions.replaced(region, self._axis, run)) for run in runs]

    @property
    def _free_gap(self) -> int:
        """How far apart two positions may be, if reading through is to beat a second read."""
        return _GAP_BYTES // (math.prod(self.shape[self._axis + 1 :]) * self.itemsize)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        if self._is_slice:
            return self.input.fetch(self.input_regions(region)[0][1], scratch)
        axis, picked = self._axis, np.asarray(self._indices[region[self._axis]])
        values = np.empty(regions.extent(region), CARRIERS[self.dtype_name])
        for leaf, inner in self.input_regions(region):
            run = inner[axis]
            places = np.flatnonzero((run.start <= picked) & (picked < run.stop))
            part = leaf.fetch(inner).swapaxes(0, axis)
            values.swapaxes(0, axis)[places] = part[picked[places] - run.start]
        return values
