"""Finds renames by value, among the leaves that only one side of a diff has."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import natural_order, parent_of
from paramtree._diff.similarity import NEAR, likely_pairs
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare, measure


def find_renames(
    removed: Mapping[str, Leaf], added: Mapping[str, Leaf], tolerance: Tolerance, bare: BareNames
) -> dict[str, tuple[str, Change]]:
    """Pairs removed leaves with added ones, and gives each its new name and its change.

    Samples of the values propose the pairs. A pair counts as a rename if the root mean square of
    its difference is at most half the standard deviation of the old leaf.
    """
    shapes = {leaf.shape for leaf in removed.values()} & {leaf.shape for leaf in added.values()}
    old, new = (
        {name: side[name] for name in natural_order(side) if side[name].shape in shapes}
        for side in (removed, added)
    )
    stats = iter(list(measure([*old.values(), *new.values()], "Looking for renames")))
    ours, theirs = ({name: next(stats) for name in side} for side in (old, new))
    samples: dict[object, tuple[dict[str, Any], dict[str, Any]]] = {s: ({}, {}) for s in shapes}
    for side, (leaves, found) in enumerate(((old, ours), (new, theirs))):
        for name, leaf in leaves.items():
            samples[leaf.shape][side][name] = found[name].sample

    def spread(name: str) -> float:
        return ours[name].std * math.sqrt(ours[name].count)

    def confirmed(pairs: list[tuple[str, str]], by_spread: bool) -> dict[str, tuple[str, Change]]:
        changes = compare([(old[a], new[b]) for a, b in pairs], tolerance, "Comparing renames")
        return {
            a: (b, change)
            for (a, b), change in zip(pairs, changes, strict=True)
            if change.distance <= NEAR * (spread(a) / change.unit if by_spread else change.norm_a)
        }

    renames = confirmed([p for s in sorted(shapes) for p in likely_pairs(*samples[s])], True)
    return renames | confirmed(_siblings(renames, old, new, bare), False)


def _siblings(
    renames: Mapping[str, tuple[str, Change]],
    old: Mapping[str, Leaf],
    new: Mapping[str, Leaf],
    bare: BareNames,
) -> list[tuple[str, str]]:
    """Proposes pairs for the other leaves of a renamed module, such as a bias of zeros."""

    def parent(name: str) -> str:
        return parent_of(bare[name])

    moves = dict.fromkeys((parent(a), parent(b)) for a, (b, _) in renames.items())
    ways = Counter(source for source, _ in moves)
    homes = {source: target for source, target in moves if source and ways[source] == 1}
    free = {bare[name]: name for name in new.keys() - {b for b, _ in renames.values()}}
    pairs = []
    for a in old:
        if a not in renames and parent(a) in homes:
            b = free.pop(homes[parent(a)] + bare[a][len(parent(a)) :], None)
            pairs += [(a, b)] if b and old[a].shape == new[b].shape else []
    return pairs
