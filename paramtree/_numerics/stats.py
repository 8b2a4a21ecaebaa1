"""The statistics of one leaf, gathered block by block."""

import dataclasses
import functools
import math
from typing import Self

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._numerics import decoding
from paramtree._numerics.engine import buffer

_SAMPLE_SIZE = 1024


@dataclasses.dataclass
class Stats:
    """The statistics of a leaf's finite values, or of their magnitudes if they are complex."""

    count: int = 0
    mean: float = 0.0
    std: float = 0.0
    min: float = math.inf
    max: float = -math.inf
    nan: int = 0
    inf: int = 0
    zeros: int = 0
    used: int = 0
    """The position in C order past which every element is zero."""
    sample: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    """The values on an even lattice, at the same places in every leaf of this shape."""

    @property
    def norm(self) -> float:
        return math.sqrt(self.count) * math.hypot(self.mean, self.std)

    def include(self, count: int, mean: float, std: float, low: float, high: float) -> None:
        """Adds a block by Chan's update, on deviations because their squares could overflow."""
        if not count:
            return
        new = count / (self.count + count)
        old = 1 - new
        gap = math.sqrt(old * new)
        self.std = math.hypot(
            math.sqrt(old) * self.std, math.sqrt(new) * std, gap * mean - gap * self.mean
        )
        self.mean = mean if mean == self.mean else old * self.mean + new * mean
        self.count += count
        self.min, self.max = min(self.min, low), max(self.max, high)


@functools.lru_cache(maxsize=1024)
def lattice(shape: Shape) -> Region:
    """Picks about a thousand evenly spaced places in an array, as a slice for each axis."""
    steps, room = {}, float(_SAMPLE_SIZE)
    for done, axis in enumerate(sorted(range(len(shape)), key=shape.__getitem__)):
        wanted = max(1, int(room ** (1 / (len(shape) - done))))
        steps[axis] = -(-shape[axis] // wanted) | 1  # Odd, to stay out of step with heads.
        room /= max(1, shape[axis] // steps[axis])
    return tuple(slice(0, length, steps[axis]) for axis, length in enumerate(shape))


class StatsTally:
    """Gathers the `Stats` of one span of a leaf."""

    def __init__(self, leaf: Leaf) -> None:
        self._leaf, self._lattice = leaf, lattice(leaf.shape)
        sample_shape = [len(range(0, axis.stop, axis.step)) for axis in self._lattice]
        self.stats = Stats(sample=np.zeros(sample_shape))

    def add(self, region: Region, *blocks: Array) -> None:
        x = decoding.numbers(blocks[0], self._leaf.dtype_name, "a")
        if x.dtype.kind == "c":
            x = np.abs(decoding.widest(x))
        if x.dtype != np.float32 or x.size < decoding.SMALL or not self._add_quickly(x):
            self._add_carefully(x)
        mask = np.equal(x, 0, out=buffer("mask", np.bool_, x.size))
        zeros = int(np.count_nonzero(mask)) if mask[mask.argmax()] else 0  # Looking beats counting.
        self.stats.zeros += zeros
        if zeros < x.size:
            self._note_last_used(region, x, blocks[0].shape)
        self._take_sample(region, x.reshape(blocks[0].shape))

    def _add_quickly(self, x: Array) -> bool:
        """Adds a block in float32. Returns False, having added nothing, if that is unsafe."""
        low, high, n = x.item(x.argmin()), x.item(x.argmax()), x.size
        if low == high and math.isfinite(low):
            self.stats.include(n, low, 0.0, low, high)
            return True
        centre = 0.0
        for _ in range(2):
            total, squares = decoding.sums(x, False), decoding.sums(x, True)
            if not decoding.SAFE_SQUARES[0] < squares < decoding.SAFE_SQUARES[1]:
                break
            if (spread := squares - total * total / n) > squares / 4:
                self.stats.include(n, centre + total / n, math.sqrt(spread / n), low, high)
                return True
            # The mean dwarfs the spread, so the difference above cancelled. Take it off first.
            centre = float(np.float32(total / n))
            x = np.subtract(x, centre, out=buffer("work", np.float32, n))
        return False

    def _add_carefully(self, x: Array) -> None:
        """Adds a block in float64, counting its NaNs and infinities apart."""
        low, high = x.min().item(), x.max().item()
        if not math.isfinite(low) or not math.isfinite(high):
            nan, finite = int(np.count_nonzero(np.isnan(x))), x[np.isfinite(x)]
            self.stats.nan += nan
            self.stats.inf += x.size - finite.size - nan
            if finite.size:
                self._add_carefully(finite)
            return
        scale = math.ldexp(1, math.frexp(max(-low, high))[1] - 1)  # A power of two loses no bits.
        scaled = np.divide(x, scale, dtype=np.float64)
        mean = float(np.add.reduce(scaled)) / x.size if low < high else low / scale
        scaled -= mean
        std = math.sqrt(np.einsum("i,i", scaled, scaled) / x.size)
        self.stats.include(x.size, mean * scale, std * scale, low + 0, high + 0)

    def _note_last_used(self, region: Region, x: Array, shape: Shape) -> None:
        last = [axis.stop - 1 for axis in region]
        if x[-1] == 0:
            within = np.unravel_index(np.flatnonzero(x)[-1], shape)
            last = [axis.start + int(at) for axis, at in zip(region, within, strict=True)]
        position = 0
        for at, length in zip(last, self._leaf.shape, strict=True):
            position = position * length + at
        self.stats.used = max(self.stats.used, position + 1)

    def _take_sample(self, region: Region, values: Array) -> None:
        into, out_of = [], []
        for axis, grid in zip(region, self._lattice, strict=True):
            into.append(slice(-(-axis.start // grid.step), -(-axis.stop // grid.step)))
            out_of.append(slice(-axis.start % grid.step, None, grid.step))
        self.stats.sample[tuple(into)] = values[tuple(out_of)]

    def merge(self, later: Self) -> None:
        mine, theirs = self.stats, later.stats
        mine.include(theirs.count, theirs.mean, theirs.std, theirs.min, theirs.max)
        mine.nan += theirs.nan
        mine.inf += theirs.inf
        mine.zeros += theirs.zeros
        mine.used = max(mine.used, theirs.used)
        mine.sample += theirs.sample
