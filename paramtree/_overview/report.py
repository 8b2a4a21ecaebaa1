"""What a checkpoint or a tree holds."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from paramtree._core import folding
from paramtree._core.checkpoint import Origin
from paramtree._core.names import at_depth
from paramtree._core.regions import Shape
from paramtree._rendering.blocks import Block, Figure, Histogram
from paramtree._rendering.report import Report, plain

if TYPE_CHECKING:
    from paramtree._numerics.stats import Stats


_ORIGIN_KEYS = ("path", "format", "step", "item", "other_steps", "other_items", "metadata")


class Statistics(NamedTuple):
    """The first four are of the finite values, and None if there are none."""

    mean: float | None = None
    std: float | None = None
    min: float | None = None
    max: float | None = None
    nan: int | None = None
    inf: int | None = None
    zeros: int | None = None

    @classmethod
    def of(cls, stats: "Stats") -> "Statistics":
        counts = (stats.nan, stats.inf, stats.zeros)
        if not stats.count:
            return cls(None, None, None, None, *counts)
        return cls(stats.mean, stats.std, stats.min, stats.max, *counts)


class LeafRow(NamedTuple):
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


class Total(NamedTuple):
    leaves: int
    size: int
    bytes: int

    @classmethod
    def of(cls, rows: Sequence[LeafRow]) -> "Total":
        once = [row for row in rows if row.alias_of is None]
        return cls(len(rows), sum(row.size for row in once), sum(row.bytes for row in once))


@dataclasses.dataclass(frozen=True, repr=False)
class Overview(Report):
    origin: Origin
    leaves: Sequence[LeafRow]
    strings: dict[str, str]
    has_stats: bool = False
    depth: int | None = None
    fold: bool = False
    filtered_from: int | None = None
    """How many leaves there were before the filter."""

    @property
    def total(self) -> Total:
        return Total.of(self.leaves)

    @property
    def by_dtype(self) -> dict[str, Total]:
        return _totals(self.leaves, lambda row: row.dtype)

    @property
    def by_collection(self) -> dict[str, Total]:
        return _totals(self.leaves, lambda row: row.collection)

    def groups(self) -> dict[str, list[LeafRow]]:
        """The leaves of each row of the table, rolled up to `depth` and folded."""
        groups = defaultdict(list)
        for row in self.leaves:
            groups[at_depth(row.name, self.depth) if self.depth else row.name].append(row)
        if not self.fold:
            return groups

        def form(name: str) -> Hashable:
            return tuple((r.shape, r.dtype, r.sharding, r.alias_of is None) for r in groups[name])

        folds = folding.fold(groups, form)
        return {label: [row for name in names for row in groups[name]] for label, names in folds}

    def to_dict(self) -> dict[str, Any]:
        def leaf(row: LeafRow) -> dict[str, Any]:
            fields = row._asdict()
            stats, _ = fields.pop("stats"), fields.pop("histogram")
            return fields | (stats or Statistics())._asdict() if self.has_stats else fields

        result = {
            **{key: getattr(self.origin, key) for key in _ORIGIN_KEYS},
            "strings": self.strings,
            "leaves": [leaf(row) for row in self.leaves],
            "total": self.total._asdict(),
            "by_dtype": {key: total._asdict() for key, total in self.by_dtype.items()},
            "by_collection": {key: total._asdict() for key, total in self.by_collection.items()},
        }
        if self.depth or self.fold:
            groups = self.groups().items()
            result["groups"] = [{"name": name, **Total.of(rows)._asdict()} for name, rows in groups]
        return dict(plain(result))

    def _blocks(self) -> Sequence[Block]:
        from paramtree._overview import overview_view

        return overview_view.blocks(self)

    def _figures(self) -> Sequence[Figure]:
        from paramtree._overview import overview_view

        return [overview_view.outline(self)]


def _totals(rows: Iterable[LeafRow], key: Callable[[LeafRow], str]) -> dict[str, Total]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    totals = {name: Total.of(members) for name, members in groups.items()}
    return dict(sorted(totals.items(), key=lambda item: (item[0] != "params", -item[1].bytes)))
