"""A diff's report, on one screen: what broke, what is new or gone, what moved, what did not."""

import dataclasses
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from paramtree._core.leaves.roles import optimizer_prefix
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.folding import Fold, fold
from paramtree._core.names.names import common_start, parent_of, split_last
from paramtree._core.units import figure, plural
from paramtree._diff.figures import draw_figures
from paramtree._diff.leaf_change import (
    SIGNS,
    STATUSES,
    Cause,
    LeafChange,
    edit,
    figures,
    is_optimizers,
    pooled,
    remarks,
    resharding,
)
from paramtree._rendering.blocks import Block, Figure, Line, Row, Table
from paramtree._rendering.cuts import (
    count_cell,
    first_rows,
    folded_rows,
    in_full,
    name_rows,
    weights_first,
    with_hint,
)
from paramtree._rendering.report import Report, plain


@dataclasses.dataclass(frozen=True, repr=False)
class Diff(Report):
    """How checkpoint `b` differs from checkpoint `a`, with a `LeafChange` for each leaf."""

    a: str
    b: str
    leaves: Sequence[LeafChange]
    values: bool
    """Whether values were compared, or only names, shapes and dtypes."""
    changed_strings: Sequence[str] = ()
    """The strings and the fields of JSON items that differ, and so make `equal` false."""
    dropped: Sequence[str] = ()
    resized: Sequence[str] = ()
    """What rules dropped from a, and resized, before the comparison."""
    metadata: Mapping[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    """The old and the new value of each of `changed_strings`, and of incidental fields too."""
    _all_rows: bool = False
    _bare: BareNames = dataclasses.field(default_factory=BareNames)

    @property
    def equal(self) -> bool:
        """Whether there are leaves, every one is the same, and so is the stored text."""
        return _has_same_leaves(self) and not self.changed_strings

    @property
    def counts(self) -> dict[str, int]:
        """The number of leaves with each status."""
        counts = Counter(leaf.status for leaf in self.leaves)
        return {status: counts[status] for status in STATUSES}

    def to_dict(self) -> dict[str, Any]:
        return {"equal": self.equal, "counts": self.counts, **plain(self)}

    def _blocks(self) -> Sequence[Block]:
        return _lay_out(self)

    def _figures(self) -> Sequence[Figure]:
        return draw_figures(self.leaves, self._bare)


_MOST_ROWS, _FEW_CHANGES = 5, 12
_LONGEST_VALUE = 36
_FIGURES = ["rel L2", "max abs", "cosine"]
_BROKEN: dict[Cause, str] = {"nan": "NaN", "inf": "Inf"}
_SLIPS = ("shifted", "reordered", "transposed")
"""The changes that training does not make, and a faulty conversion does."""


def _has_same_leaves(diff: Diff) -> bool:
    return bool(diff.leaves) and all(leaf.status == "same" for leaf in diff.leaves)


def _lay_out(diff: Diff) -> list[Block]:
    result: list[Block] = [Line(_headline(diff))]
    if diff._all_rows:
        result += [*_broken(diff), _leaf_table(diff.leaves)]
    elif not _has_same_leaves(diff):
        result += _story(diff)
    if not diff.values:
        result.append(Line("Only names, shapes and dtypes were compared, not values."))
    texts = {name: diff.metadata[name] for name in diff.changed_strings}
    result += _section("Stored text differs", text_table(texts))
    incidental = {name: pair for name, pair in diff.metadata.items() if name not in texts}
    result += _section("Other metadata, which does not count", text_table(incidental))
    resharded = [leaf for leaf in diff.leaves if leaf.sharding]
    result += _section("Sharded differently", _explained(resharded, resharding))
    for title, names in (("Dropped by a rule", diff.dropped), ("Resized by a rule", diff.resized)):
        result += _section(title, Table("<<", name_rows("~", names, (), _MOST_ROWS)))
    hint = "For every leaf: paramtree diff --all, or pt.diff(..., all_rows=True)."
    return in_full(result) if diff._all_rows else with_hint(result, hint)


def _headline(diff: Diff) -> str:
    sides, leaves = f"{diff.a} -> {diff.b}", plural(len(diff.leaves), "leaf")
    if not diff.leaves:
        return f"{sides}: nothing was compared, as no leaf is left on either side."
    if diff.equal:
        return f"{sides}: no differences in {leaves}."
    if _has_same_leaves(diff):
        return f"{sides}: the stored text differs, beside {leaves} with no change."
    counts = ", ".join(f"{count:,} {status}" for status, count in diff.counts.items() if count)
    kinds = Counter(leaf.kind for leaf in diff.leaves)
    broken = [f"{kinds[kind]:,} newly {word}" for kind, word in _BROKEN.items() if kinds[kind]]
    if broken:
        return f"{sides}: {' and '.join(broken)}, among {counts}."
    return f"{sides}: {counts}."


def text_table(texts: Mapping[str, Sequence[Any]]) -> Table:
    """Tabulates strings and fields of JSON by name, each with its old and its new value."""
    rows = []
    for name, (old, new) in texts.items():
        a, b = ("none" if x is None else json.dumps(x, ensure_ascii=False) for x in (old, new))
        if max(len(a), len(b)) <= _LONGEST_VALUE:
            rows.append(Row([name, f"{a} -> {b}"], "~"))
            continue
        start = max(0, len(common_start([a, b])) - _LONGEST_VALUE // 3)
        shortened = " -> ".join(_excerpt(text, start) for text in (a, b))
        rows.append(Row([name, shortened], "~", [Row([f"{name}: {a} -> {b}"], "~")]))
    return Table("<<", first_rows(rows, _MOST_ROWS + 1))


def _excerpt(text: str, start: int) -> str:
    before = "..." if start else ""
    after = "..." if len(text) > start + _LONGEST_VALUE else ""
    return before + text[start : start + _LONGEST_VALUE] + after


def _broken(diff: Diff) -> Iterator[Block]:
    names = [leaf.name for leaf in diff.leaves]
    for kind, word in _BROKEN.items():
        if found := [leaf.name for leaf in diff.leaves if leaf.kind == kind]:
            yield Line(f"Newly {word}:", "error")
            yield weights_first("~", found, names, _MOST_ROWS)


def _section(title: str, table: Table) -> list[Block]:
    return [Line(f"{title}:", "heading"), table] if table.rows else []


def _story(diff: Diff) -> Iterator[Block]:
    """Lays out the differences: NaN and Inf, lone leaves, renames, shapes, then values."""
    broken = list(_broken(diff))
    yield from broken
    named: dict[str, list[str]] = defaultdict(list)
    for leaf in diff.leaves:
        named[leaf.status].append(leaf.name)
    leaves = {leaf.name: leaf for leaf in diff.leaves}
    removed, added = named["removed"], named["added"]
    lone = [
        *weights_first("-", removed, leaves.keys() - set(added), _MOST_ROWS).rows,
        *weights_first("+", added, leaves.keys() - set(removed), _MOST_ROWS).rows,
    ]
    if broken and lone:  # Otherwise they follow the headline, which says what they are.
        yield Line("On one side only:", "heading")
    yield Table("<<", lone)
    renamed, reshaped, changed = (
        [leaves[name] for name in named[status]] for status in ("renamed", "reshaped", "changed")
    )
    moved = changed + [leaf for leaf in renamed if leaf.changed_rows or leaf.kind]
    moved = [leaf for leaf in moved if leaf.kind not in _BROKEN]
    if len(moved) <= _FEW_CHANGES:  # Each of these has a row below, with its new name.
        renamed = [leaf for leaf in renamed if leaf not in moved]
    yield from _section("Renamed", _renames(renamed))
    yield from _section("Reshaped", _explained(reshaped))
    if not diff.values:
        yield from _section("Changed", _explained(changed))
    elif 0 < len(moved) <= _FEW_CHANGES:
        yield _leaf_table(sorted(moved, key=lambda x: (is_optimizers(x), x.kind not in _SLIPS)))
    elif moved:
        slips = [leaf for leaf in moved if leaf.kind in _SLIPS]
        yield from _section("Shifted or in another order", _explained(slips))
        ranked = _rankable(moved)
        yield from _movement(ranked, diff._bare)
        noted = [leaf for leaf in moved if leaf.kind not in _SLIPS and remarks(leaf)]
        yield from _section("Of note", _explained(noted))
        shown = {leaf.name for leaf in (*slips, *ranked, *noted)}
        rest = [leaf.name for leaf in moved if leaf.name not in shown]
        yield from _section("Scalars and keys", weights_first("~", rest, leaves, _MOST_ROWS))
    title = "Did not move" if diff.values else "The same"
    yield from _section(title, weights_first("", named["same"], leaves, _MOST_ROWS))


def _renames(renamed: Sequence[LeafChange]) -> Table:
    """Folds the renames that edit the names alike."""
    new = {leaf.name: leaf.new_name or "" for leaf in renamed}
    by_edit = defaultdict(list)
    for old, name in new.items():
        by_edit[edit(old, name)].append(old)
    rows = []
    ranked = sorted(by_edit.items(), key=lambda x: (all(map(optimizer_prefix, x[1])), -len(x[1])))
    for (before, after), names in ranked:
        if len(names) == 1:
            before, after = names[0], new[names[0]]
        rows.append(Fold(f"{before} -> {after}", names))
    return Table("<<", folded_rows("~", rows, _MOST_ROWS, count_cell))


def _explained(
    leaves: Sequence[LeafChange], describe: Callable[[LeafChange], str] = remarks
) -> Table:
    """Tabulates leaves by what is said of them, with an optimizer's after the others."""
    said = {leaf.name: describe(leaf) for leaf in leaves}
    by_remark = defaultdict(list)
    for name, remark in said.items():
        by_remark[remark, bool(optimizer_prefix(name))].append(name)
    folds = []
    for names in by_remark.values():
        found = fold(names)
        folds += found if len(found) <= 2 else [Fold(f"{found[0].label} and others", names)]
    zeroed = {leaf.name for leaf in leaves if leaf.is_zero}
    folds.sort(key=lambda x: (bool(optimizer_prefix(x.names[0])), x.names[0] not in zeroed))
    rows = folded_rows("~", folds, _MOST_ROWS + 1, lambda f: [said[f.names[0]], *count_cell(f)])
    return Table("<<<", rows)


def _leaf_table(leaves: Sequence[LeafChange]) -> Table:
    rows = []
    for leaf in leaves:
        renamed = f"now {leaf.new_name}" if leaf.status == "renamed" else ""
        cells = [leaf.name, *figures(leaf), ", ".join(filter(None, [renamed, remarks(leaf)]))]
        rows.append(Row(cells, SIGNS.get(leaf.status, "~")))
    return Table("<>>><", rows, ["leaf", *_FIGURES])


def _rankable(moved: Sequence[LeafChange]) -> list[LeafChange]:
    """Leaves out what has no finite change, and what would drown the weights: scalars and keys."""
    arrays = [leaf for leaf in moved if leaf.shape and math.isfinite(leaf.distance or 0)]
    return [leaf for leaf in arrays if leaf.dtype != "uint32"] or arrays


def _movement(arrays: Sequence[LeafChange], bare: BareNames) -> Iterator[Block]:
    """Sums up many changes: the largest, then rankings by module and by kind of leaf.

    An optimizer's moments move far more than weights do, so they are summed up apart, afterwards.
    """
    moments = [leaf for leaf in arrays if is_optimizers(leaf)]
    weights = [leaf for leaf in arrays if not is_optimizers(leaf)]
    if not weights:
        weights, moments = moments, []
    ranked = [leaf for leaf in weights if math.isfinite(leaf.rel_l2 or 0)]  # Not from all zeros.
    if ranked:
        top = max(ranked, key=lambda leaf: leaf.rel_l2 or 0)
        yield Line(f"The largest relative change is {figure(top.rel_l2)}, in {top.name}.")
    yield _ranking("Moved most, by module", weights, lambda name: parent_of(bare[name]) or name)
    yield _ranking("By kind of leaf", weights, lambda name: split_last(bare[name])[1])
    yield _ranking("Optimizer state", moments, optimizer_prefix)


def _ranking(title: str, leaves: Sequence[LeafChange], group: Callable[[str], str]) -> Table:
    members = defaultdict(list)
    for leaf in leaves:
        members[group(leaf.name)].append(leaf)
    folds = {label: [x for name in names for x in members[name]] for label, names in fold(members)}
    moved = {label: pooled(xs) for label, xs in folds.items()}
    rows = []
    for label in sorted(moved, key=lambda label: (math.isinf(moved[label]), -moved[label])):
        relative = "was all zeros" if math.isinf(moved[label]) else figure(moved[label])
        largest = figure(max(leaf.max_abs or 0 for leaf in folds[label]))
        rows.append(Row([label, relative, largest, f"{len(folds[label]):,}"], "~"))
    rows = first_rows(rows, _MOST_ROWS + 1)
    return Table("<>>>", rows, [title, *_FIGURES[:2], "leaves"] if rows else ())
