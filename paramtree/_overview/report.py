"""The report of an overview, and its layout."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from paramtree._core import folding
from paramtree._core.checkpoint import IN_MEMORY, Origin
from paramtree._core.names import at_depth
from paramtree._core.units import figure, percent, plural, scaled
from paramtree._overview.rows import LeafRow, Statistics, Total
from paramtree._rendering.blocks import (
    Block,
    Cell,
    Figure,
    Line,
    Node,
    Outline,
    Row,
    Table,
)
from paramtree._rendering.report import Report, plain

_ORIGIN_KEYS = ("path", "format", "step", "item", "other_steps", "other_items", "metadata")


@dataclasses.dataclass(frozen=True, repr=False)
class Overview(Report):
    """What a checkpoint or a tree holds: a row for each leaf, its strings, and totals."""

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
        """The totals over all leaves. An array under two names counts once."""
        return Total.of(self.leaves)

    @property
    def by_dtype(self) -> dict[str, Total]:
        """The totals for each dtype."""
        return _totals(self.leaves, lambda row: row.dtype)

    @property
    def by_collection(self) -> dict[str, Total]:
        """The totals for parameters, optimizer state and each other collection."""
        return _totals(self.leaves, lambda row: row.collection)

    def groups(self) -> dict[str, list[LeafRow]]:
        """Returns the leaves behind each row of the table, after `depth` and `fold`."""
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
        return _lay_out(self)

    def _figures(self) -> Sequence[Figure]:
        return [_outline(self)]


def _totals(rows: Iterable[LeafRow], key: Callable[[LeafRow], str]) -> dict[str, Total]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    totals = {name: Total.of(members) for name, members in groups.items()}
    return dict(sorted(totals.items(), key=lambda item: (item[0] != "params", -item[1].bytes)))


_LONGEST_TEXT, _MOST_TEXTS, _MOST_STEPS = 100, 12, 12
_FIGURES = ("mean", "std", "min", "max")


def _lay_out(overview: Overview) -> list[Block]:
    total, origin = overview.total, overview.origin
    where = [origin.format] if origin.format != IN_MEMORY else []
    where += [f"{key} {v}" for key in ("step", "item") if (v := getattr(origin, key)) is not None]
    title = f"{origin.path} ({', '.join(where)})" if where else "Parameters"
    count = plural(total.leaves, "leaf")
    if overview.filtered_from is not None:
        count = f"{total.leaves:,} of {plural(overview.filtered_from, 'leaf')}"
    result: list[Block] = [Line(f"{title}: {count}, {scaled(total.bytes, 'B')}"), *_about(overview)]
    if overview.leaves:
        result.append(_table(overview))
    sharded = f", {_per_device(overview.leaves)} per device" if _is_sharded(overview) else ""
    result.append(Line(f"Total: {_amount(total)}{sharded}", "heading"))
    for title, totals in (("dtype", overview.by_dtype), ("collection", overview.by_collection)):
        if len(totals) > 1:
            rows = [Row([f"  {key}", *_amounts(part, total)]) for key, part in totals.items()]
            result.append(Table("<>>>>", rows, [f"By {title}", "leaves", "size", "bytes", "share"]))
    return result


def _amount(total: Total) -> str:
    return f"{plural(total.size, 'element')} in {scaled(total.bytes, 'B')}"


def _amounts(part: Total, total: Total) -> list[str]:
    return [
        f"{part.leaves:,}",
        f"{part.size:,}",
        scaled(part.bytes, "B"),
        percent(part.size, total.size),
    ]


def _about(overview: Overview) -> Iterator[Line]:
    """Yields the lines on other steps and items, metadata and strings."""
    origin = overview.origin
    if steps := [str(step) for step in origin.other_steps]:
        shown = [*steps[:2], "...", *steps[-3:]] if len(steps) > _MOST_STEPS else steps
        more = f" ({len(steps):,} in all)" if len(steps) > _MOST_STEPS else ""
        yield Line(f"Other steps: {', '.join(shown)}{more}")
    if origin.other_items:
        yield Line(f"Other items: {', '.join(origin.other_items)}")
    yield from _texts("Metadata", origin.metadata)
    yield from _texts("String", overview.strings)


def _texts(title: str, texts: Mapping[str, object]) -> Iterator[Line]:
    for key, value in list(texts.items())[:_MOST_TEXTS]:
        if len(text := str(value)) > _LONGEST_TEXT:
            text = f"{text[:_LONGEST_TEXT]}... ({len(text):,} characters; the JSON has all)"
        yield Line(f"{title} {key}: {text}")
    if len(texts) > _MOST_TEXTS:
        yield Line(f"{title}: {len(texts) - _MOST_TEXTS:,} more are in the JSON.")


def _per_device(rows: Iterable[LeafRow]) -> str:
    return scaled(sum(r.bytes_per_device or r.bytes for r in rows if r.alias_of is None), "B")


def _is_sharded(overview: Overview) -> bool:
    return any(row.sharding for row in overview.leaves)


def _table(overview: Overview) -> Table:
    total, sharded = overview.total, _is_sharded(overview)
    header, align = ["name", "shape", "dtype", "size", "bytes", "share"], "<<<>>>"
    if sharded:
        header, align = [*header, "sharding", "per device"], align + "<>"
    if overview.has_stats:
        header, align = [*header, *_FIGURES], align + ">>>>"
    rows = []
    for name, leaves in overview.groups().items():
        part = Total.of(leaves)
        shape = _one({str(row.shape) for row in leaves})
        if len(leaves) > 1:
            shape = f"{len(leaves)} x {shape}" if shape != "mixed" else plural(len(leaves), "leaf")
        cells = [name, shape, _one({row.dtype for row in leaves}), *_amounts(part, total)[1:]]
        if sharded:
            cells += [_one({row.sharding or "" for row in leaves}), _per_device(leaves)]
        stats = _pooled(leaves)
        cells += [figure(value) for value in stats[:4]] if overview.has_stats else []
        rows.append(Row([*cells, _remarks(leaves, stats)]))
    return Table(
        align + "<", rows, header, text_only=not (overview.depth or overview.fold), spare=(5, 4, 3)
    )


def _one(values: set[str]) -> str:
    return values.pop() if len(values) == 1 else "mixed"


def _pooled(leaves: Sequence[LeafRow]) -> Statistics:
    """Combines the statistics of several leaves, as if they were one."""
    measured = [(row.size, row.stats) for row in leaves if row.stats]
    if len(measured) < 2:
        return measured[0][1] if measured else Statistics()
    from paramtree._numerics.stats import Stats

    pool = Stats()
    for size, stats in measured:
        mean, std, low, high, nan, inf, zeros = (value or 0 for value in stats)
        pool.include(int(size - nan - inf), mean, std, low, high)
        pool.nan, pool.inf, pool.zeros = (
            pool.nan + int(nan),
            pool.inf + int(inf),
            pool.zeros + int(zeros),
        )
    return Statistics.of(pool)


def _remarks(leaves: Sequence[LeafRow], stats: Statistics) -> str:
    aliases = [row.alias_of for row in leaves if row.alias_of is not None]
    remarks = [f"{n:,} {what}" for n, what in ((stats.nan, "NaN"), (stats.inf, "Inf")) if n]
    size = sum(row.size for row in leaves)
    if stats.zeros and stats.zeros * 10 >= size > 1:
        remarks.append(f"{percent(stats.zeros, size)} zeros")
    if aliases:
        remarks.append(f"tied to {aliases[0]}" if len(leaves) == 1 else f"{len(aliases)} tied")
    return ", ".join(remarks)


def _outline(overview: Overview) -> Outline:
    sharded = _is_sharded(overview)

    def cells(row: LeafRow) -> Iterable[Cell]:
        own = Total.of([row])
        yield from (Cell(str(row.shape)), Cell(row.dtype), Cell(f"{row.size:,}", row.size))
        yield Cell(scaled(own.bytes, "B"), own.bytes)
        if sharded:
            held = row.bytes_per_device or row.bytes
            yield from (Cell(row.sharding or ""), Cell(scaled(held, "B"), held))
        stats = row.stats or Statistics()
        yield from (Cell(figure(value), value) for value in stats[:4] if overview.has_stats)
        yield Cell(_remarks([row], stats))

    header = ["shape", "dtype", "size", "bytes", *(["sharding", "per device"] if sharded else [])]
    header += [*_FIGURES] if overview.has_stats else []
    nodes = [
        Node(row.name, list(cells(row)), Total.of([row]).bytes, histogram=row.histogram)
        for row in overview.leaves
    ]
    return Outline("Leaves", [*header, ""], nodes, "B")
