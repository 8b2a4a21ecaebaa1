"""How one leaf differs from another of its shape, gathered block by block."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._numerics import decoding
from paramtree._numerics.engine import buffer, is_buffer

MOST_RANGES = 8
_SAMPLE_SIZE = 32


def unit_for(largest: float) -> float:
    """Picks the unit in which the norm of values up to this size cannot overflow float64."""
    return 2.0**100 if largest > 2.0**900 else 1.0


class Tolerance(NamedTuple):
    """Two values count as equal if |b - a| <= atol + rtol |a|."""

    atol: float = 0.0
    rtol: float = 0.0


@dataclasses.dataclass
class Change:
    """How a leaf b differs from a leaf a. Norms and `max_abs` skip NaN and Inf on either side."""

    norm_a: float = 0.0
    norm_b: float = 0.0
    distance: float = 0.0
    unit: float = 1.0
    """What the two norms and the distance are multiples of. It is 1 unless they are enormous."""
    cosine: float = 0.0
    max_abs: float = 0.0
    low: float = math.inf
    high: float = -math.inf
    """The least and the greatest of b - a, in its real part. A shift makes them alike."""
    nonfinite: int = 0
    """Places where a NaN or an infinity is not matched by its like."""
    new_nan: int = 0
    new_inf: int = 0
    rows: int = 0
    """How many indices of the first axis have an element beyond the tolerance."""
    ranges: list[tuple[int, int]] | None = dataclasses.field(default_factory=list)
    """Those indices as (start, stop), or None when the ranges are many."""
    sample: tuple[Array, ...] = ()
    """A few values of a, and those of b at the same places, to try a guess on without a read."""

    @classmethod
    def pooled(cls, changes: Iterable["Change"]) -> Self:
        """Joins the norms and cosines of several leaves, as if they were one vector."""
        pool = cls()
        for change in changes:
            pool.include(change.norm_a, change.norm_b, change.distance, change.cosine, change.unit)
            pool.nonfinite += change.nonfinite
        return pool

    @property
    def relative(self) -> float:
        """The distance over the norm of a."""
        if not self.norm_a:
            return math.inf if self.distance else 0.0
        return self.distance / self.norm_a

    def include(
        self, norm_a: float, norm_b: float, distance: float, cosine: float, unit: float = 1.0
    ) -> None:
        """Adds the figures of another block of the same two leaves."""
        if unit < self.unit:
            norm_a, norm_b, distance = (x * (unit / self.unit) for x in (norm_a, norm_b, distance))
        elif unit > self.unit:
            own, shrink = (self.norm_a, self.norm_b, self.distance), self.unit / unit
            self.norm_a, self.norm_b, self.distance = (x * shrink for x in own)
            self.unit = unit
        a, b = math.hypot(self.norm_a, norm_a), math.hypot(self.norm_b, norm_b)
        if a and b:
            self.cosine *= (self.norm_a / a) * (self.norm_b / b)
            self.cosine += cosine * (norm_a / a) * (norm_b / b)
        self.norm_a, self.norm_b, self.distance = a, b, math.hypot(self.distance, distance)

    def include_range(self, low: float, high: float) -> None:
        """Adds the least and the greatest difference of another block."""
        self.low, self.high = min(self.low, low), max(self.high, high)

    def include_rows(self, first: int, changed: Array) -> None:
        """Adds a mask of changed rows, which start at `first`, after all earlier rows."""
        count = int(np.count_nonzero(changed))
        self.rows += count
        if self.ranges is None or not count:
            return
        spans = [[first, first + count]]
        if count < len(changed):
            edges = first + np.flatnonzero(np.diff(changed, prepend=False, append=False))
            spans = edges[: 2 * MOST_RANGES + 4].reshape(-1, 2).tolist()
        for start, stop in spans:
            if self.ranges and self.ranges[-1][1] == start:
                start = self.ranges.pop()[0]
            self.ranges.append((start, stop))
        if len(self.ranges) > MOST_RANGES:
            self.ranges = None


class ChangeTally:
    """Gathers the `Change` of one span of two leaves."""

    def __init__(self, a: Leaf, b: Leaf, span: Region, tolerance: Tolerance) -> None:
        self._dtypes, self._tolerance = (a.dtype_name, b.dtype_name), tolerance
        self._change = Change()
        rows = span[0] if span else slice(0, 1)
        # Later spans may still touch these rows, so they are counted only once passed.
        self._first_row, self._rows = rows.start, np.zeros(rows.stop - rows.start, np.bool_)

    def add(self, region: Region, *blocks: Array) -> None:
        a = decoding.numbers(blocks[0], self._dtypes[0], "a")
        is_copy = self._dtypes[0] == self._dtypes[1] and _are_equal(*blocks)
        b = a if is_copy else decoding.numbers(blocks[1], self._dtypes[1], "b")
        if not self._change.sample:
            stride = a.size // _SAMPLE_SIZE | 1
            self._change.sample = a[::stride].copy(), b[::stride].copy()
        start, count = (region[0].start - self._first_row, len(blocks[0])) if region else (0, 1)
        rows = self._rows[start : start + count]
        quick = a.dtype == b.dtype == np.float32 and a.size >= decoding.SMALL
        if not (quick and self._add_quickly(a, b, rows)):
            rows |= self._add_carefully(a, b).reshape(count, -1).any(axis=1)

    def _add_quickly(self, a: Array, b: Array, rows: Array) -> bool:
        """Adds a block in float32. Returns False, having added nothing, if that is unsafe."""
        low, high = decoding.SAFE_SQUARES
        aa = decoding.sums(a, True)
        if b is a and low < aa < high:
            self._change.include_range(0, 0)
            self._change.include(math.sqrt(aa), math.sqrt(aa), distance=0, cosine=1)
            return True
        bb = decoding.sums(b, True)
        if aa == bb == 0:
            self._change.include_range(0, 0)
            return not (a.any() or b.any())
        if not (low < aa < high and aa / 64 < bb < aa * 64):
            return False
        loose = any(self._tolerance)
        in_place = is_buffer(b) and not loose  # A third array would not fit the cache.
        d = np.subtract(b, a, out=b if in_place else buffer("work", np.float32, a.size))
        least, greatest = d.item(d.argmin()), d.item(d.argmax())
        self._change.include_range(least, greatest)
        top = max(greatest, -least)
        norm_a, norm_b, distance = math.sqrt(aa), math.sqrt(bb), 0.0
        if top:
            dd = decoding.sums(d, True)
            distance = math.sqrt(dd) if dd > low else decoding.norm(decoding.widest(d))
        # The law of cosines keeps the digits of a small change, which a dot product would lose.
        cosine = 1 - (distance**2 - (norm_a - norm_b) ** 2) / (2 * norm_a * norm_b)
        self._change.include(norm_a, norm_b, distance, cosine)
        self._change.max_abs = max(self._change.max_abs, top)
        if top * (1 + 1e-6) <= self._tolerance.atol:
            return True
        if loose:
            wide = decoding.widest(a)
            rows |= self._beyond(np.abs(b - wide), wide).reshape(len(rows), -1).any(axis=1)
        else:
            # After training, the first column settles nearly every row.
            grid = d.reshape(len(rows), -1)
            rows |= grid[:, 0] != 0
            if grid.shape[1] > 1 and np.count_nonzero(rows) < len(rows):
                rows[~rows] = (grid[~rows] != 0).any(axis=1)
        return True

    def _add_carefully(self, a: Array, b: Array) -> Array:
        """Adds a block in float64, and returns a mask of the elements that differ."""
        x, y, change = decoding.widest(a), decoding.widest(b), self._change
        odd = ~(np.isfinite(x) & np.isfinite(y))
        if odd.any():
            unmatched = odd & (x != y) & ~(np.isnan(x) & np.isnan(y))
            change.nonfinite += int(np.count_nonzero(unmatched))
            change.new_nan += int(np.count_nonzero(unmatched & np.isnan(y)))
            change.new_inf += int(np.count_nonzero(unmatched & np.isinf(y)))
            x[odd] = y[odd] = 0
            odd = unmatched
        signed = y - x
        gap = np.abs(signed)
        change.include_range(float(signed.real.min()), float(signed.real.max()))
        if 8 in (side.itemsize for side in (a, b) if side.dtype.kind in "iu"):
            large = np.flatnonzero(np.abs(x) >= 2**53)  # float64 cannot tell these apart.
            pairs = zip(a[large].tolist(), b[large].tolist(), strict=True)
            gap[large] = [abs(int(q.real) - int(p.real)) for p, q in pairs]
        differing: Array = self._beyond(gap, x) | odd
        change.max_abs = max(change.max_abs, float(gap.max()))
        unit = unit_for(max(np.abs(x).max(), np.abs(y).max()))
        if unit != 1:
            x, y = x / unit, y / unit
            gap = np.abs(y - x)
        norm_a, norm_b = decoding.norm(x), decoding.norm(y)
        cosine = np.einsum("i,i", x.conj() / norm_a, y / norm_b).real if norm_a and norm_b else 0
        change.include(norm_a, norm_b, decoding.norm(gap), float(cosine), unit)
        return differing

    def _beyond(self, gap: Array, a: Array) -> Array:
        atol, rtol = self._tolerance
        return gap > (atol + rtol * np.abs(a) if rtol else atol)

    def merge(self, later: Self) -> None:
        mine, theirs = self._change, later._change
        mine.include(theirs.norm_a, theirs.norm_b, theirs.distance, theirs.cosine, theirs.unit)
        mine.max_abs = max(mine.max_abs, theirs.max_abs)
        mine.include_range(theirs.low, theirs.high)
        mine.nonfinite += theirs.nonfinite
        mine.new_nan += theirs.new_nan
        mine.new_inf += theirs.new_inf
        if later._first_row == self._first_row:
            self._rows |= later._rows
        else:
            mine.include_rows(self._first_row, self._rows)
            self._first_row, self._rows = later._first_row, later._rows

    def finish(self) -> Change:
        self._change.include_rows(self._first_row, self._rows)
        return self._change


def _are_equal(a: Array, b: Array) -> bool:
    """Says whether two blocks are equal. After training, their first values settle that."""
    if a.size < decoding.SMALL or a.flat[0] != b.flat[0] or a.flat[-1] != b.flat[-1]:
        return False
    return bool(np.equal(a, b, out=buffer("mask", np.bool_, a.size).reshape(a.shape)).all())
