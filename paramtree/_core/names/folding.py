"""Folds repeated layers into one label, such as `block_{0..11}/ln{1,2}/{bias,scale}`.

A label stands for exactly the names that it expands to, as in a shell. Nothing is rounded up.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from paramtree._core.names.names import (
    NUMBER,
    family_of,
    last_key,
    modules_of,
    natural_key,
    natural_order,
    prefixes,
    split_last,
)

_LONGEST_TAIL_LIST = 40
_MOST_LONE_LABELS = 4


class Fold(NamedTuple):
    """A label, and the names that it stands for."""

    label: str
    names: list[str]


def fold(names: Iterable[str], key: Callable[[str], Hashable] = lambda _: None) -> list[Fold]:
    """Joins the names that differ only in their numbers and have an equal `key`.

    >>> [f.label for f in fold(["b0/w", "b1/w", "b2/w", "head"])]
    ['b{0..2}/w', 'head']
    """
    families: dict[Hashable, dict[tuple[str, ...], list[str]]] = defaultdict(dict)
    for name in natural_order(names):
        parts = NUMBER.split(name)
        families[tuple(parts[::2]), key(name)][tuple(parts)] = [name]
    folds = []
    for family in families.values():
        for slot in reversed(range(1, len(next(iter(family))), 2)):
            family = _join_on(slot, family)
        folds += [Fold("".join(parts), members) for parts, members in family.items()]
    return sorted(folds, key=lambda found: natural_key(found.names[0]))


def _join_on(
    slot: int, family: dict[tuple[str, ...], list[str]]
) -> dict[tuple[str, ...], list[str]]:
    """Joins the names that differ only in the number at position `slot`."""
    groups = defaultdict(list)
    for parts in family:
        groups[parts[:slot], parts[slot + 1 :]].append(parts)
    return {
        (*before, braces([parts[slot] for parts in group]), *after): [
            name for parts in group for name in family[parts]
        ]
        for (before, after), group in groups.items()
    }


def braces(numbers: Sequence[str]) -> str:
    """Writes numbers as a shell's brace expansion.

    >>> braces(["0", "1", "2", "7"])
    '{0..2,7}'
    """
    if len(numbers) == 1:
        return numbers[0]
    spans = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda p: int(p[1][-18:]) - p[0]):
        run = [number for _, number in pairs]
        spans += [f"{run[0]}..{run[-1]}"] if len(run) > 2 else run
    return "{" + ",".join(spans) + "}"


def fold_subtrees(names: Collection[str], within: Iterable[str], most: int) -> list[Fold]:
    """Folds names as `fold` does, and joins those that make up a whole subtree of `within`.

    A layer that is not repeated is listed leaf by leaf, if that takes at most `most` labels in all.

    >>> names = [f"b{i}/ln/{leaf}" for i in range(3) for leaf in ("bias", "scale")]
    >>> [f.label for f in fold_subtrees(names, [*names, "b0/w", "b1/w", "b2/w"], 5)]
    ['b{0..2}/ln/{bias,scale}']
    """
    others = set(within).difference(names)
    spare = modules_of(others)
    tails, outermost = defaultdict(list), {}
    for name in natural_order(names):
        module = split_last(name)[0]
        if module not in outermost:
            outermost[module] = next((x for x in prefixes(name) if x not in spare), "")
        root = outermost[module] or name
        tails[root].append(name[len(root) :])
    folds, lone, loose = [], [], []
    for label, roots in fold(tails, key=lambda root: tuple(tails[root])):
        ends = tails[roots[0]]
        members = [root + end for root in roots for end in ends]
        entry = Fold(label + _tail_label(ends), members)
        if len(roots) > 1 or len(_few_labels(ends) or ends) > _MOST_LONE_LABELS:
            folds.append(entry)
        else:
            lone.append(entry)
            loose += members
    apart = fold(loose)
    folds += apart if len(folds) + len(apart) <= most else lone
    if len(folds) > most:
        folds = _join_by_last_key(folds, set(map(last_key, others)))
    return sorted(folds, key=lambda found: natural_key(found.names[0]))


def _join_by_last_key(folds: Sequence[Fold], taken: Collection[str]) -> list[Fold]:
    """Joins the folds that alone have some last key, as `*.weight_scale`."""
    ends = [set(map(last_key, found.names)) for found in folds]
    mixed = set[str]().union(*(keys for keys in ends if len(keys) > 1), taken, [""])
    groups: dict[object, list[Fold]] = defaultdict(list)
    for at, (found, keys) in enumerate(zip(folds, ends, strict=True)):
        groups[at if keys & mixed else min(keys)].append(found)
    return [
        Fold(f"*{end}", [name for found in group for name in found.names])
        if group[1:]
        else group[0]
        for end, group in groups.items()
    ]


def _tail_label(tails: Sequence[str]) -> str:
    """Lists the names within a subtree, or else says what they share."""
    labels = _few_labels(tails)
    if labels and len(labels) == 1:
        return labels[0]
    separators = {tail[:1] for tail in tails}
    if len(separators) > 1:
        return "*"
    listed = ",".join(label[1:] for label in labels or ())
    if labels and len(listed) <= _LONGEST_TAIL_LIST:
        return f"{separators.pop()}{{{listed}}}"
    shared = all(tail.endswith(last_key(tails[0])) for tail in tails)
    return f"{separators.pop()}*{last_key(tails[0]) if shared else ''}"


def _few_labels(names: Sequence[str]) -> list[str] | None:
    """Folds names into labels, but gives up early if there are too many to list."""
    seen = set()
    for name in names:
        seen.add(family_of(name))
        if len(seen) > _MOST_LONE_LABELS and sum(map(len, seen)) > 2 * _LONGEST_TAIL_LIST:
            return None
    return [found.label for found in fold(names)]
