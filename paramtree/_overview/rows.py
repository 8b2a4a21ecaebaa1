"""The figures of an overview for one leaf, and their totals."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._rendering.blocks import Histogram

if TYPE_CHECKING:
    from paramtree._numerics.stats import Stats


class Statistics(NamedTuple):
    """A leaf's statistics. Mean, std, min, max and norm are of the finite values, if any."""

    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    nan: int | None = None
    inf: int | None = None
    zeros: int | None = None
    norm: float | None = None

    @classmethod
    def of(cls, stats: "Stats") -> "Statistics":
        counts = (stats.nan, stats.inf, stats.zeros)
        if not stats.count:
            return cls(None, None, None, None, *counts)
        return cls(stats.mean, stats.std, stats.min, stats.max, *counts, stats.norm)

    @classmethod
    def pooled(cls, rows: Sequence["LeafRow"]) -> "Statistics":
        """Combines the statistics of several leaves, as if they were one. A tie counts once."""
        measured = {row.alias_of or row.name: (row.size, row.stats) for row in rows if row.stats}
        if len(measured) < 2:
            return next((stats for _, stats in measured.values()), cls())
        from paramtree._numerics.stats import Stats

        pool = Stats()
        for size, stats in measured.values():
            mean, std, low, high, nan, inf, zeros, _ = (value or 0 for value in stats)
            pool.include(int(size - nan - inf), mean, std, low, high)
            pool.nan += int(nan)
            pool.inf += int(inf)
            pool.zeros += int(zeros)
        return cls.of(pool)


class LeafRow(NamedTuple):
    """One leaf in an overview. `size` counts its elements."""

    name: str
    shape: Shape
    dtype: str
    size: int
    bytes: int
    collection: str
    alias_of: str | None = None
    """The earlier name of the same array, under which it is counted."""
    sharding: str | None = None
    bytes_per_device: int | None = None
    stats: Statistics | None = None
    histogram: Histogram | None = None
    """Of an even sample of the values."""
    value: complex | None = None
    """A scalar's value, if it was read."""
    devices: int | None = None
    misfit: str | None = None
    """Why its sharding cannot cut it evenly. `bytes_per_device` is then the largest piece's."""

    @property
    def is_broken(self) -> bool:
        """Whether its statistics count a NaN or an infinity."""
        return bool(self.stats and (self.stats.nan or self.stats.inf))


class Total(NamedTuple):
    """The number of leaves in some rows, and their elements and bytes."""

    leaves: int
    size: int
    bytes: int

    @classmethod
    def of(cls, rows: Sequence[LeafRow]) -> "Total":
        once = [row for row in rows if row.alias_of is None]
        return cls(len(rows), sum(row.size for row in once), sum(row.bytes for row in once))
