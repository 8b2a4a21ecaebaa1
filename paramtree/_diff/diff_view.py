"""Tells the story of a diff on one screen: what is new or gone, what moved, and what did not."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from paramtree._core.folding import Fold, fold
from paramtree._core.names import boxed, prefixes
from paramtree._core.units import figure, plural
from paramtree._diff.report import Diff, LeafChange
from paramtree._rendering.blocks import Block, Line, Row, Sign, Table
from paramtree._rendering.name_lists import count_cell, folded_rows, name_rows

SIGNS: Mapping[str, Sign] = {"same": "", "removed": "-", "added": "+"}

_MOST_ROWS, _FEW_CHANGES = 5, 12
_FIGURES = ["rel L2", "max abs", "cosine"]


def blocks(diff: Diff) -> list[Block]:
    result: list[Block] = [Line(_headline(diff))]
    if diff._all_rows:
        result.append(_leaf_table(diff.leaves))
    elif not diff.equal:
        result += _story(diff)
    if not diff.values:
        result.append(Line("Only names, shapes and dtypes were compared, not values."))
    for title, names in (
        ("Stored text differs", diff.changed_strings),
        ("Dropped by a rule", diff.dropped),
        ("Resized by a rule", diff.resized),
    ):
        result += _section(title, Table("<<", name_rows("~", names, (), _MOST_ROWS)))
    return result


def _headline(diff: Diff) -> str:
    sides = f"{diff.a} -> {diff.b}"
    if diff.equal:
        return f"{sides}: no differences in {plural(len(diff.leaves), 'leaf')}."
    counts = ", ".join(f"{count:,} {status}" for status, count in diff.counts.items() if count)
    return f"{sides}: {counts}."


def _section(title: str, table: Table) -> list[Block]:
    return [Line(f"{title}:", "heading"), table] if table.rows else []


def _story(diff: Diff) -> Iterator[Block]:
    named: dict[str, list[str]] = defaultdict(list)
    for leaf in diff.leaves:
        named[leaf.status].append(leaf.name)
    leaves = {leaf.name: leaf for leaf in diff.leaves}
    lone = name_rows("-", named["removed"], leaves.keys() - set(named["added"]), _MOST_ROWS)
    lone += name_rows("+", named["added"], leaves.keys() - set(named["removed"]), _MOST_ROWS)
    yield Table("<<", lone)
    renamed, reshaped, changed = (
        [leaves[name] for name in named[status]] for status in ("renamed", "reshaped", "changed")
    )
    moved = changed + [leaf for leaf in renamed if leaf.changed_rows or leaf.kind]
    if len(moved) <= _FEW_CHANGES:  # Each of these has a row below, with its new name.
        renamed = [leaf for leaf in renamed if leaf not in moved]
    yield from _section("Renamed", _renames(renamed))
    yield from _section("Reshaped", _explained(reshaped))
    if not diff.values:
        yield from _section("Changed", _explained(changed))
    elif 0 < len(moved) <= _FEW_CHANGES:
        yield _leaf_table(moved)
    elif moved:
        yield from _movement(moved)
        yield from _section("Of note", _explained([leaf for leaf in moved if remarks(leaf)]))
    title = "Did not move" if diff.values else "The same"
    yield from _section(
        title, Table("<<", name_rows("", named["same"], leaves, _MOST_ROWS), indent=True)
    )


def _renames(renamed: Sequence[LeafChange]) -> Table:
    """Folds the renames that edit the names alike."""
    new = {leaf.name: leaf.new_name or "" for leaf in renamed}
    by_edit = defaultdict(list)
    for old, name in new.items():
        by_edit[edit(old, name)].append(old)
    rows = []
    for (before, after), names in sorted(by_edit.items(), key=lambda item: -len(item[1])):
        if len(names) == 1:
            before, after = names[0], new[names[0]]
        rows.append(Fold(f"{before} -> {after}", names))
    return Table("<<", folded_rows("~", rows, _MOST_ROWS, count_cell))


def edit(old: str, new: str) -> tuple[str, str]:
    """The two names with what they share at each end as `*`.

    >>> edit("h.0.norm.gamma", "h.0.norm.weight")
    ('*.gamma', '*.weight')
    """
    a, b = (re.split(r"([/.])", name) for name in (old, new))
    shared = [x == y for x, y in zip(a, b, strict=False)]
    start = min([*shared, False].index(False), min(len(a), len(b)) - 1) // 2 * 2
    tail = [x == y for x, y in zip(a[:start:-1], b[:start:-1], strict=False)]
    end = [*tail, False].index(False) // 2 * 2
    head, foot = f"*{a[start - 1]}" if start else "", f"{a[-end]}*" if end else ""
    ours, theirs = (head + "".join(parts[start : len(parts) - end]) + foot for parts in (a, b))
    return ours, theirs


def _explained(leaves: Sequence[LeafChange]) -> Table:
    said = {leaf.name: remarks(leaf) for leaf in leaves}
    by_remark = defaultdict(list)
    for name, remark in said.items():
        by_remark[remark].append(name)
    folds = []
    for names in by_remark.values():
        found = fold(names)
        folds += found if len(found) <= 2 else [Fold(f"{found[0].label} and others", names)]
    folds.sort(key=lambda found: not re.search("NaN|Inf", said[found.names[0]]))
    rows = folded_rows("~", folds, _MOST_ROWS + 1, lambda f: [said[f.names[0]], *count_cell(f)])
    return Table("<<<", rows)


def remarks(leaf: LeafChange) -> str:
    """What sets a change apart from plain training."""
    said = []
    if leaf.status == "reshaped":
        said.append(f"{leaf.shape} -> {leaf.new_shape}")
    if leaf.dtype and leaf.new_dtype and leaf.dtype != leaf.new_dtype:
        said.append(f"{'only a cast, ' * (leaf.kind == 'cast')}{leaf.dtype} -> {leaf.new_dtype}")
    words = {"nan": "newly NaN", "inf": "newly Inf", "appended": "rows appended"}
    if leaf.kind == "scaled":
        said.append(f"scaled by {leaf.factor:.6g}")
    elif leaf.kind not in (None, "cast"):
        said.append(words.get(leaf.kind, leaf.kind))
    if leaf.status == "reshaped" and leaf.rel_l2 is not None:
        what = "the overlap" if leaf.kind in ("appended", "resized") else "the values"
        said.append(
            f"{what} moved by {figure(leaf.rel_l2)}" if leaf.changed_rows else f"{what} kept"
        )
    elif (
        not leaf.kind
        and leaf.shape
        and leaf.shape[1:]
        and 0 < (leaf.changed_rows or 0) < leaf.shape[0]
    ):
        said.append(_rows(leaf, leaf.shape[0]))
    return ", ".join(said)


def _rows(leaf: LeafChange, total: int) -> str:
    text = f"{leaf.changed_rows:,} of {total:,} rows changed"
    if leaf.row_ranges is None:
        return f"{text}, {total - (leaf.changed_rows or 0):,} did not"
    spans = (
        f"{start}..{stop - 1}" if stop > start + 1 else str(start)
        for start, stop in leaf.row_ranges
    )
    return f"{text}: {', '.join(spans)}"


def _leaf_table(leaves: Sequence[LeafChange]) -> Table:
    rows = []
    for leaf in leaves:
        said = ([f"now {leaf.new_name}"] if leaf.status == "renamed" else []) + [remarks(leaf)]
        cells = [leaf.name, *figures(leaf), ", ".join(filter(None, said))]
        rows.append(Row(cells, SIGNS.get(leaf.status, "~")))
    return Table("<>>><", rows, ["leaf", *_FIGURES])


def figures(leaf: LeafChange) -> list[str]:
    cosine = "" if leaf.cosine is None else f"{leaf.cosine:.5f}"
    return [figure(leaf.rel_l2), figure(leaf.max_abs), cosine]


def pooled(leaves: Sequence[LeafChange]) -> float:
    """The relative change of several leaves as one vector."""
    distance = math.hypot(*(leaf.distance or 0 for leaf in leaves))
    norm = math.hypot(*(leaf.norm or 0 for leaf in leaves))
    return distance / norm if norm else math.inf if distance else 0.0


def _movement(moved: Sequence[LeafChange]) -> Iterator[Block]:
    # Counters would drown the weights, and what starts at zero has no relative change.
    weights = [leaf for leaf in moved if leaf.shape and math.isfinite(leaf.distance or 0)]
    if ranked := [leaf for leaf in weights if math.isfinite(leaf.rel_l2 or 0)]:
        top = max(ranked, key=lambda leaf: leaf.rel_l2 or 0)
        yield Line(f"The largest relative change is {figure(top.rel_l2)}, in {top.name}.")
    bare = boxed({leaf.name for leaf in weights})

    def module(name: str) -> str:
        return (prefixes(bare.get(name, name)) or [name])[-1]

    def kind(name: str) -> str:
        return re.split(r"[/.]", bare.get(name, name))[-1]

    yield _ranking("Moved most, by module", weights, module)
    yield _ranking("By kind of leaf", weights, kind)


def _ranking(title: str, leaves: Sequence[LeafChange], group: Callable[[str], str]) -> Table:
    members = defaultdict(list)
    for leaf in leaves:
        members[group(leaf.name)].append(leaf)
    folds = {label: [x for name in names for x in members[name]] for label, names in fold(members)}
    ranked = sorted(folds.items(), key=lambda item: (math.isinf(p := pooled(item[1])), -p))
    rows = [
        Row(
            [label, figure(pooled(xs)), figure(max(x.max_abs or 0 for x in xs)), f"{len(xs):,}"],
            "~",
        )
        for label, xs in ranked[:_MOST_ROWS]
    ]
    if rest := sum(len(xs) for _, xs in ranked[_MOST_ROWS:]):
        rows.append(
            Row([f"... and {len(ranked) - _MOST_ROWS:,} more (--all)", "", "", f"{rest:,}"], "~")
        )
    return Table("<>>>", rows, [title, *_FIGURES[:2], "leaves"] if rows else ())
