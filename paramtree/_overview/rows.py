"""An overview's rows: their figures and totals, drawn as a table and as a page's outline."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from paramtree._core.leaves.regions import Shape
from paramtree._core.units import figure, percent, plural, scaled
from paramtree._rendering.blocks import Cell, Histogram, Outline, OutlineNode, Row, Table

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


_NO_STATS = Statistics()
_FIGURES = ("mean", "std", "min", "max")
_SPARE = ("share", "bytes", "size", "per device", "dtype", "sharding")
_USUAL_COLLECTIONS = ("params", "batch_stats", "cache", "rngs", "opt_state", "other")


def table(groups: Mapping[str, Sequence[LeafRow]], has_stats: bool, text_only: bool) -> Table:
    """Makes a row for each group of leaves."""
    every = [row for leaves in groups.values() for row in leaves]
    total, placed = Total.of(every), _placement_columns(every)
    header = ["name", "shape", "dtype", "size", "bytes", "share", *placed]
    if has_stats:
        header += _FIGURES
    rows = []
    for name, leaves in groups.items():
        shape = _one({str(row.shape) for row in leaves})
        if len(leaves) > 1:
            shape = f"{len(leaves)} x {shape}" if shape != "mixed" else plural(len(leaves), "leaf")
        dtype = _one({row.dtype for row in leaves})
        stats = Statistics.pooled(leaves) if has_stats else _NO_STATS
        remarks = _remarks(leaves, stats)
        cells = [name, shape, dtype, *_amounts(Total.of(leaves), total)[1:]]
        if placed:
            sharding = _one({row.sharding or "" for row in leaves})
            cells += [sharding, scaled(bytes_per_device(leaves), "B")][: len(placed)]
        if has_stats:  # Of a scalar, or of nothing but zeros, the remark says it all.
            said = stats.norm == 0 or (len(leaves) == 1 and leaves[0].value is not None)
            cells += ["" if said and remarks else figure(x) for x in stats[:4]]
        rows.append(Row([*cells, remarks]))
    align = "".join("<" if x in ("name", "shape", "dtype", "sharding") else ">" for x in header)
    spare = [header.index(column) for column in _SPARE if column in header]
    return Table(align + "<", rows, header, text_only=text_only, spare=spare)


def outline(rows: Sequence[LeafRow], has_stats: bool) -> Outline:
    """Makes a node for each leaf."""
    placed, figures = _placement_columns(rows), (*_FIGURES, "norm") if has_stats else ()

    def node(row: LeafRow) -> OutlineNode:
        own, held = Total.of([row]).bytes, row.bytes_per_device or row.bytes
        stats = row.stats or _NO_STATS
        cells = [Cell(str(row.shape)), Cell(row.dtype), Cell(f"{row.size:,}", row.size)]
        cells.append(Cell(scaled(own, "B"), own))
        cells += [Cell(row.sharding or ""), Cell(scaled(held, "B"), held)][: len(placed)]
        cells += [Cell(figure(getattr(stats, key)), getattr(stats, key)) for key in figures]
        cells.append(Cell(_remarks([row], stats)))
        return OutlineNode(row.name, cells, own, histogram=row.histogram, status=_status(row))

    header = ["shape", "dtype", "size", "bytes", *placed, *figures, ""]
    return Outline("Leaves", header, [node(row) for row in rows], "bytes", "B")


def _status(row: LeafRow) -> str:
    if row.is_broken:
        return "NaN or Inf"
    return "Not divided" if row.misfit else row.collection


def breakdown(title: str, groups: Mapping[str, Sequence[LeafRow]], total: Total) -> Table:
    """Makes a row of totals for each group, such as a dtype."""
    header = [title, "leaves", "size", "bytes", "share"]
    if any(row.devices for rows in groups.values() for row in rows):
        header.append("per device")
    rows = [
        [f"  {key}", *_amounts(Total.of(leaves), total), scaled(bytes_per_device(leaves), "B")]
        for key, leaves in groups.items()
    ]
    return Table("<" + ">" * (len(header) - 1), [Row(row[: len(header)]) for row in rows], header)


def _amounts(part: Total, total: Total) -> list[str]:
    """Writes a part's leaves, elements, bytes and share."""
    share = percent(part.size, total.size)
    return [f"{part.leaves:,}", f"{part.size:,}", scaled(part.bytes, "B"), share]


def bytes_per_device(rows: Iterable[LeafRow]) -> int:
    """Adds up what one device holds of these leaves."""
    return sum(row.bytes_per_device or row.bytes for row in rows if row.alias_of is None)


def _placement_columns(rows: Sequence[LeafRow]) -> list[str]:
    """Lists the columns on sharding that have anything to show. A box's spec gives no bytes."""
    if any(row.bytes_per_device is not None for row in rows):
        return ["sharding", "per device"]
    return ["sharding"] if any(row.sharding for row in rows) else []


def _one(values: set[str]) -> str:
    return values.pop() if len(values) == 1 else "mixed"


def _remarks(leaves: Sequence[LeafRow], stats: Statistics) -> str:
    first = leaves[0]
    if first.value is not None and len(leaves) == 1:
        remarks = [f"= {first.value:.7g}" if isinstance(first.value, float) else f"= {first.value}"]
    else:
        remarks = [f"{n:,} {what}" for n, what in ((stats.nan, "NaN"), (stats.inf, "Inf")) if n]
    size = sum(row.size for row in leaves)
    if stats.zeros and stats.zeros * 10 >= size > 1:
        remarks.append(f"{percent(stats.zeros, size)} zeros")
    if aliases := [row.alias_of for row in leaves if row.alias_of is not None]:
        remarks.append(f"tied to {aliases[0]}" if len(leaves) == 1 else f"{len(aliases)} tied")
    kind = first.collection
    unusual = kind not in _USUAL_COLLECTIONS and kind not in first.name
    if unusual and all(row.collection == kind for row in leaves):
        remarks.append(kind)
    return ", ".join(remarks)
