"""Finds renames by value, among the leaves that only one side of a diff has."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import natural_order, parent_of
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare, measure

_NEAR = 0.5
"""The largest RMS difference of related leaves, in standard deviations. Unrelated ones have 1.4."""

_FINGERPRINT, _NEIGHBORS, _ROWS_AT_ONCE = 128, 4, 512
_FALSE_PAIRS = 1e-5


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
            if change.distance <= _NEAR * (spread(a) / change.unit if by_spread else change.norm_a)
        }

    renames = confirmed([p for s in sorted(shapes) for p in _likely_pairs(*samples[s])], True)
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
            if b and old[a].shape == new[b].shape:
                pairs.append((a, b))
    return pairs


def _likely_pairs(old: Mapping[str, Array], new: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    """Pairs old leaves with new ones of the same shape, by how close their samples are.

    Distances are relative to the standard deviation, not the norm: the scales of all norm layers
    are near 1, which says nothing of where they came from. So a constant leaf is never paired.
    """
    ours, theirs = _fingerprints(old), _fingerprints(new)
    copies = defaultdict(list)
    for name, values in reversed(theirs.items()):
        copies[values.tobytes()].append(name)
    for name, values in list(ours.items()):
        # Two equal 0/1 vectors may be chance; equal floats are not.
        matches = copies[values.tobytes()]
        if matches and (len(values) >= 32 or (values % 1).any()):
            del ours[name], theirs[matches[-1]]
            yield name, matches.pop()
    if ours and theirs:
        yield from _nearest(ours, theirs)


def _fingerprints(samples: Mapping[str, Array]) -> dict[str, Array]:
    """Thins each sample to about 128 values, and leaves out the constant ones."""
    found = {}
    for name in natural_order(samples):
        flat = samples[name].reshape(-1)
        flat = flat[:: len(flat) // _FINGERPRINT | 1]
        values = np.where(np.abs(flat) < 1e150, flat, 0)  # So that squares are finite.
        if values.size and np.ptp(values):
            found[name] = values
    return found


def _nearest(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    """Pairs fingerprints one to one, closest first, among those that correlate."""
    a, b = np.stack(list(ours.values())), np.stack(list(theirs.values()))
    # Among many short vectors some lie close by chance, so the limit tightens.
    limit = min(_NEAR, (_FALSE_PAIRS / (len(a) * len(b))) ** (1 / (a.shape[1] - 1)))
    units, others = _standardized(a), _standardized(b)
    count, found = min(_NEIGHBORS, len(b)), []
    for start in range(0, len(a), _ROWS_AT_ONCE):
        correlations = units[start : start + _ROWS_AT_ONCE] @ others.T
        for row, alike in enumerate(correlations > 1 - _NEAR):
            columns = np.flatnonzero(alike)
            for j in columns[np.argsort(-correlations[row, columns], kind="stable")[:count]]:
                gap = _distance(a[start + row], b[j])
                if gap <= limit:
                    found.append((gap, start + row, int(j)))
    old, new = dict(enumerate(ours)), dict(enumerate(theirs))
    for _, i, j in sorted(found):
        if i in old and j in new:
            yield old.pop(i), new.pop(j)


def _standardized(rows: Array) -> Array:
    centered = rows - rows.mean(axis=1, keepdims=True)
    centered /= np.abs(centered).max(axis=1, keepdims=True)
    units: Array = centered / np.linalg.norm(centered, axis=1, keepdims=True)
    return units.astype(np.float32)


def _distance(a: Array, b: Array) -> float:
    """Measures a gap by its RMS and by its median, as shared outliers can fool the first."""
    gap, middle = np.abs(b - a), len(a) // 2
    by_norm = math.sqrt(float(np.mean(gap**2))) / (float(a.std()) or math.ulp(0))
    typical = np.sort(np.abs(a - np.sort(a)[middle]))[middle]
    return max(by_norm, float(np.sort(gap)[middle] / typical) if typical else 0)
