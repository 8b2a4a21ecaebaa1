"""The report of an overview, and its layout."""

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.leaves.checkpoint import IN_MEMORY, Origin
from paramtree._core.names import folding
from paramtree._core.names.names import at_depth, quoted
from paramtree._core.units import plural, scaled
from paramtree._overview.rows import (
    LeafRow,
    Statistics,
    Total,
    breakdown,
    bytes_per_device,
    outline,
    table,
)
from paramtree._rendering.blocks import Block, Figure, Line, Row, Table
from paramtree._rendering.cuts import first_rows, weights_first
from paramtree._rendering.report import Report, plain

_ARCHITECTURE_KEYS = ("architecture", "general.architecture")
"""Where the metadata has it: from a config.json, and in GGUF."""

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
    _packed: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    """How many parameters each leaf of a quantized weight stands for, if that is known."""
    _unreadable: Sequence[str] = ()
    _abstract: int = 0
    """How many leaves have no values for the statistics that were asked for."""

    @property
    def total(self) -> Total:
        """The totals over all leaves. An array under two names counts once."""
        return Total.of(self.leaves)

    @property
    def unpacked_size(self) -> int | None:
        """The elements, with each quantized weight at its true size and without its scales.

        It is None if the packing of some weight is unknown.
        """
        sizes = [self._packed.get(x.name, x.size) for x in self.leaves if x.alias_of is None]
        return None if None in sizes else sum(filter(None, sizes))

    @property
    def by_dtype(self) -> dict[str, Total]:
        """The totals for each dtype."""
        return {key: Total.of(rows) for key, rows in _grouped(self.leaves, _dtype).items()}

    @property
    def by_collection(self) -> dict[str, Total]:
        """The totals for parameters, optimizer state and each other collection."""
        return {key: Total.of(rows) for key, rows in _grouped(self.leaves, _collection).items()}

    @property
    def bytes_per_device(self) -> int:
        """The bytes that one device holds. A leaf that is not sharded counts whole."""
        return bytes_per_device(self.leaves)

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

        def group(name: str, rows: Sequence[LeafRow]) -> dict[str, Any]:
            stats = Statistics.pooled(rows)._asdict() if self.has_stats else {}
            return {"name": name, **Total.of(rows)._asdict(), **stats}

        result = {
            **{key: getattr(self.origin, key) for key in _ORIGIN_KEYS},
            "strings": self.strings,
            "leaves": [leaf(row) for row in self.leaves],
            "total": self.total,
            "unpacked_size": self.unpacked_size,
            "bytes_per_device": self.bytes_per_device,
            "by_dtype": self.by_dtype,
            "by_collection": self.by_collection,
        }
        if self.depth or self.fold:
            result["groups"] = [group(name, rows) for name, rows in self.groups().items()]
        return dict(plain(result))

    def _blocks(self) -> Sequence[Block]:
        return list(_lay_out(self))

    def _figures(self) -> Sequence[Figure]:
        return [outline(self.leaves, self.has_stats)]


_dtype, _collection = operator.attrgetter("dtype"), operator.attrgetter("collection")


def _grouped(rows: Iterable[LeafRow], key: Callable[[LeafRow], str]) -> dict[str, list[LeafRow]]:
    """Groups rows, with the parameters first and then the largest."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(sorted(groups.items(), key=lambda x: (x[0] != "params", -Total.of(x[1]).bytes)))


_LONGEST_TEXT, _MOST_TEXTS, _MOST_STEPS, _MOST_BROKEN = 100, 12, 12, 5


def _lay_out(overview: Overview) -> Iterator[Block]:
    total, origin, leaves = overview.total, overview.origin, overview.leaves
    title = _title(origin)
    count = plural(total.leaves, "leaf")
    if overview.filtered_from is not None:
        count = f"{total.leaves:,} of {plural(overview.filtered_from, 'leaf')}"
    yield Line(f"{title}: {count}, {scaled(total.bytes, 'B')}")
    yield from _warnings(overview)
    yield from _about(overview)
    if leaves:
        grouped = bool(overview.depth or overview.fold)
        yield table(overview.groups(), overview.has_stats, text_only=not grouped)
    amount = f"{plural(total.size, 'element')} in {scaled(total.bytes, 'B')}"
    devices = max((row.devices or 0 for row in leaves), default=0)
    if devices:
        amount += f", {scaled(overview.bytes_per_device, 'B')} per device on {devices:,} devices"
    yield Line(f"Total: {amount}", "heading")
    if overview.unpacked_size is None:
        yield Line("Some weights are packed in an unknown way, so there are more parameters.")
    elif overview.unpacked_size != total.size:
        yield Line(f"Dequantized: {plural(overview.unpacked_size, 'parameter')}", "heading")
    for title, key in (("dtype", _dtype), ("collection", _collection)):
        groups = _grouped(leaves, key)
        if len(groups) > 1:
            yield breakdown(f"By {title}", groups, total)


def _title(origin: Origin) -> str:
    if origin.format == IN_MEMORY:
        return "Parameters"
    named = [origin.metadata.get(key) for key in _ARCHITECTURE_KEYS]
    about = [name for name in named if isinstance(name, str) and len(name) <= _LONGEST_TEXT]
    about.append(origin.format)
    if origin.step is not None:
        about.append(f"step {origin.step}")
    if origin.item is not None:
        about.append(f"item {origin.item}")
    return f"{origin.path} ({', '.join(about)})"


def _warnings(overview: Overview) -> Iterator[Block]:
    """Names the leaves with NaN or Inf or an unfit sharding, and says why statistics are blank."""
    rows = overview.leaves
    if broken := [row.name for row in rows if row.is_broken]:
        yield Line(f"NaN or Inf in {plural(len(broken), 'leaf')}:", "error")
        yield weights_first("~", broken, [row.name for row in rows], _MOST_BROKEN)
    if misfits := {row.name: row.misfit for row in rows if row.misfit}:
        yield Line(f"The sharding does not divide {plural(len(misfits), 'leaf')}:", "error")
        folds = folding.fold(misfits, misfits.get)
        listed = [Row([label, misfits[names[0]]], "~") for label, names in folds]
        yield Table("<<", first_rows(listed, _MOST_BROKEN))
    if overview._unreadable:
        yield Line(f"Could not read {quoted(overview._unreadable)}. Run check for why.", "error")
    if overview._abstract:
        yield Line(
            f"No statistics for {plural(overview._abstract, 'abstract leaf')}: under jit or "
            "eval_shape there are no values yet. Inside jit, use paramtree.norms.",
            "warning",
        )


def _about(overview: Overview) -> Iterator[Line]:
    """Yields the lines on other steps and items, metadata and strings."""
    origin = overview.origin
    steps = [str(step) for step in origin.other_steps]
    if len(steps) > _MOST_STEPS:
        some = ", ".join([*steps[:2], "...", *steps[-3:]])
        yield Line(f"Other steps: {some} ({len(steps):,} in all)", full=", ".join(steps))
    elif steps:
        yield Line(f"Other steps: {', '.join(steps)}")
    if origin.other_items:
        yield Line(f"Other items: {', '.join(origin.other_items)}")
    title = _title(origin)
    metadata = {
        key: value
        for key, value in origin.metadata.items()
        if key not in _ARCHITECTURE_KEYS or str(value) not in title
    }
    yield from _texts("Metadata", metadata)
    yield from _texts("String", overview.strings)


def _texts(title: str, texts: Mapping[str, object]) -> Iterator[Line]:
    items = [(key, str(value)) for key, value in texts.items()]
    for key, text in items[:_MOST_TEXTS]:
        if len(text) <= _LONGEST_TEXT:
            yield Line(f"{title} {key}: {text}")
        else:
            start = f"{text[:_LONGEST_TEXT]}... ({len(text):,} characters; the JSON has all)"
            yield Line(f"{title} {key}: {start}", full=text)
    if rest := [f"{key}: {text}" for key, text in items[_MOST_TEXTS:]]:
        yield Line(f"{title}: {len(rest):,} more are in the JSON.", full="\n".join(rest))
