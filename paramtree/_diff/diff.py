"""Compares two checkpoints or trees, leaf by leaf."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paramtree._core.errors import NotSameError, UsageError
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import natural_key, natural_order
from paramtree._core.names.patterns import Patterns, select
from paramtree._core.runtime.processes import (
    is_collective,
    require_agreement,
    require_same_values,
    together,
)
from paramtree._diff.causes import Explanation, explain
from paramtree._diff.leaf_change import LeafChange, Status
from paramtree._diff.renames import find_renames
from paramtree._diff.report import Diff
from paramtree._diff.texts import StoredText, compare_texts
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare
from paramtree._rendering.shardings import split_of
from paramtree._rules.alignment import align
from paramtree._rules.basic.rules import Rule, check_rules
from paramtree._sources import need_values, opened_with_tree


def diff(
    a: Any,
    b: Any,
    *,
    rules: Rule | Iterable[Rule] = (),
    only: Patterns | None = None,
    atol: float = 0,
    rtol: float = 0,
    values: bool = True,
    all_rows: bool = False,
) -> Diff:
    """Compares two checkpoints or trees, leaf by leaf.

    A leaf is the same when its dtype is, and each element has |b - a| <= atol + rtol |a|. NaN
    equals NaN in the same place. Strings and JSON items are compared too, and shardings are listed.

    Args:
        a: The old side: a path, a URL, an open checkpoint or a tree.
        b: The new side.
        rules: Rules to apply to `a` first.
        only: Patterns for the names to compare, after the rules.
        atol: The absolute tolerance.
        rtol: The tolerance relative to `a`.
        values: Whether to read the values, or only names, shapes and dtypes.
        all_rows: Whether the text has a row for every leaf, rather than a summary.

    >>> import numpy as np
    >>> report = diff({"w": np.ones(4)}, {"w": np.ones(4) / 2, "b": np.ones(1)})
    >>> [(leaf.name, leaf.status, leaf.rel_l2) for leaf in report.leaves]
    [('b', 'added', None), ('w', 'changed', 0.5)]
    """
    collective = values and is_collective(a, b)
    with contextlib.ExitStack() as stack:
        with together(collective):
            for x in (atol, rtol):
                if not (hasattr(x, "__float__") and getattr(x, "ndim", 0) == 0 and x >= 0):
                    raise UsageError(f"Tolerances are numbers, 0 or more, not {x!r}.")
            left, our_tree = stack.enter_context(opened_with_tree(a, "a"))
            right, their_tree = stack.enter_context(opened_with_tree(b, "b"))
            if our_tree and their_tree:
                left, right = our_tree.with_all_text(), their_tree.with_all_text()
            rules = check_rules(rules)
            alignment = align(left, right, rules)
            old, new = alignment.checked_leaves(), dict(alignment.wanted)
            texts = StoredText(left), StoredText(right)
            ours, theirs = (side.fields.keys() for side in texts)
            # Rules cannot rename or drop text, so under them it is compared where the names meet.
            text_names = ours & theirs if rules else ours | theirs
            if only is not None:
                chosen = select(old.keys() | new.keys() | text_names, only, left, right)
                text_names &= chosen
                old, new = ({n: x for n, x in side.items() if n in chosen} for side in (old, new))
            if values:
                need_values(old)
                need_values(new)
        if collective:
            require_agreement("tolerances", (float(atol), float(rtol)))
            _check_processes(old, new)
        leaves = _changes(old, new, Tolerance(atol, rtol) if values else None, alignment.bare)
    changed_texts = compare_texts(*texts, text_names)
    leaves.sort(key=lambda leaf: natural_key(leaf.name))
    return Diff(
        a=str(left.origin),
        b=str(right.origin),
        leaves=leaves,
        values=values,
        changed_strings=[text.name for text in changed_texts if text.counts],
        metadata={text.name: (text.old, text.new) for text in changed_texts},
        dropped=alignment.dropped,
        resized=list(alignment.resized),
        _all_rows=all_rows,
        _bare=alignment.bare,
    )


def assert_same(
    a: Any,
    b: Any,
    *,
    rules: Rule | Iterable[Rule] = (),
    only: Patterns | None = None,
    atol: float = 0,
    rtol: float = 0,
) -> None:
    """Raises an `AssertionError` with the `diff`, unless `a` and `b` are equal.

    >>> assert_same({"w": 1.0}, {"w": 1.001}, atol=0.01)
    """
    __tracebackhide__ = True
    report = diff(a, b, rules=rules, only=only, atol=atol, rtol=rtol)
    if not report.equal:
        raise NotSameError(str(report), report)


def _check_processes(old: Mapping[str, Leaf], new: Mapping[str, Leaf]) -> None:
    """Raises on all processes unless each has the same leaves to compare with the shared arrays.

    A pair of which neither side is shared, such as a host's own data position, may differ.
    """
    for ours, theirs in ((old, new), (new, old)):
        forms = sorted((name, leaf.form(), leaf.is_global()) for name, leaf in ours.items())
        require_agreement("names, shapes or dtypes", forms)
        own = {name: leaf for name, leaf in ours.items() if not leaf.is_global()}
        require_same_values(
            {n: x for n, x in own.items() if n not in theirs or theirs[n].is_global()}
        )


def _changes(
    old: Mapping[str, Leaf], new: Mapping[str, Leaf], tolerance: Tolerance | None, bare: BareNames
) -> list[LeafChange]:
    """Makes a row for every leaf. Without a tolerance, it reads no values."""
    pairs = {name: (old[name], new[name]) for name in natural_order(old.keys() & new.keys())}
    removed, added = ({n: x for n, x in side.items() if n not in pairs} for side in (old, new))
    changes: dict[str, Change] = {}
    new_names: dict[str, str] = {}
    causes: Mapping[str, Explanation] = {}
    if tolerance is not None:
        names = [name for name, (a, b) in pairs.items() if a.shape == b.shape]
        changes = dict(zip(names, compare([pairs[n] for n in names], tolerance), strict=True))
        for name, (new_name, change) in find_renames(removed, added, tolerance, bare).items():
            pairs[name] = removed.pop(name), added.pop(new_name)
            changes[name], new_names[name] = change, new_name
        causes = explain(pairs, changes, tolerance)
    rows = [LeafChange(n, "removed", shape=x.shape, dtype=x.dtype_name) for n, x in removed.items()]
    for name, leaf in added.items():
        rows.append(LeafChange(name, "added", new_shape=leaf.shape, new_dtype=leaf.dtype_name))
    for name, pair in pairs.items():
        rows.append(_row(name, pair, new_names.get(name), changes.get(name), causes.get(name)))
    return rows


def _sharding(leaf: Leaf) -> str:
    """Describes how a leaf is cut among devices, or gives nothing if its kind has no sharding."""
    sharding = leaf.sharding()
    if sharding is None:
        return "not sharded" if leaf.find_sharding else ""
    split = split_of(sharding, leaf.form()[0])
    return str(split) if split.pieces else "not sharded"


def _row(
    name: str,
    pair: Sequence[Leaf],
    new_name: str | None,
    change: Change | None,
    explanation: Explanation | None,
) -> LeafChange:
    a, b = pair
    status: Status = "same"
    if new_name is not None:
        status = "renamed"
    elif a.shape != b.shape:
        status = "reshaped"
    elif a.dtype_name != b.dtype_name or (change and change.rows):
        status = "changed"
    row = LeafChange(name, status, new_name, a.shape, b.shape, a.dtype_name, b.dtype_name)
    sharding, new_sharding = _sharding(a), _sharding(b)
    if sharding and new_sharding and sharding != new_sharding:
        row = row._replace(sharding=sharding, new_sharding=new_sharding)
    if explanation:
        kind, factor, offset, axis, through, lined_up = explanation
        row = row._replace(kind=kind, factor=factor, offset=offset, axis=axis, through=through)
        change = change or lined_up
    if change is None:
        return row
    row = row._replace(
        changed_rows=change.rows, row_ranges=change.ranges, norm=change.norm_a * change.unit
    )
    if change.nonfinite:
        return row._replace(max_abs=math.nan, rel_l2=math.nan, cosine=math.nan, distance=math.nan)
    cosine = max(-1.0, min(1.0, change.cosine)) if change.norm_a and change.norm_b else None
    return row._replace(
        max_abs=change.max_abs,
        rel_l2=change.relative,
        cosine=cosine if change.distance else 1.0,
        distance=change.distance * change.unit,
    )
