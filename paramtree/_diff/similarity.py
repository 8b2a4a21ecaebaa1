"""Finds which leaves are the same weights under another name, from small samples of them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.names.names import natural_order

NEAR = 0.5
"""The largest RMS difference of related leaves, in standard deviations. Unrelated ones have 1.4."""

_FINGERPRINT, _NEIGHBOURS, _ROWS_AT_ONCE = 128, 4, 512
_FALSE_PAIRS = 1e-5


def likely_pairs(old: Mapping[str, Array], new: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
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
        if (twins := copies[values.tobytes()]) and (len(values) >= 32 or (values % 1).any()):
            del ours[name], theirs[twins[-1]]
            yield name, twins.pop()
    if ours and theirs:
        yield from _nearest(ours, theirs)


def _fingerprints(samples: Mapping[str, Array]) -> dict[str, Array]:
    """Thins each sample to about 128 values, and leaves out the constant ones."""
    found = {}
    for name in natural_order(samples):
        flat = samples[name].reshape(-1)
        flat = flat[:: len(flat) // _FINGERPRINT | 1]
        if flat.size and np.ptp(values := np.where(np.abs(flat) < 1e150, flat, 0)):
            found[name] = values
    return found


def _nearest(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> Iterator[tuple[str, str]]:
    """Pairs fingerprints one to one, closest first, among those that correlate."""
    a, b = np.stack(list(ours.values())), np.stack(list(theirs.values()))
    # Among many short vectors some lie close by chance, so the limit tightens.
    limit = min(NEAR, (_FALSE_PAIRS / (len(a) * len(b))) ** (1 / (a.shape[1] - 1)))
    units, others = _standardised(a), _standardised(b)
    count, found = min(_NEIGHBOURS, len(b)), []
    for start in range(0, len(a), _ROWS_AT_ONCE):
        correlations = units[start : start + _ROWS_AT_ONCE] @ others.T
        for row, alike in enumerate(correlations > 1 - NEAR):
            columns = np.flatnonzero(alike)
            for j in columns[np.argsort(-correlations[row, columns], kind="stable")[:count]]:
                if (gap := _distance(a[start + row], b[j])) <= limit:
                    found.append((gap, start + row, int(j)))
    old, new = dict(enumerate(ours)), dict(enumerate(theirs))
    for _, i, j in sorted(found):
        if i in old and j in new:
            yield old.pop(i), new.pop(j)


def _standardised(rows: Array) -> Array:
    centred = rows - rows.mean(axis=1, keepdims=True)
    centred /= np.abs(centred).max(axis=1, keepdims=True)
    units: Array = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    return units.astype(np.float32)


def _distance(a: Array, b: Array) -> float:
    """Measures a gap by its RMS and by its median, as shared outliers can fool the first."""
    gap, middle = np.abs(b - a), len(a) // 2
    by_norm = math.sqrt(float(np.mean(gap**2))) / (float(a.std()) or math.ulp(0))
    typical = np.sort(np.abs(a - np.sort(a)[middle]))[middle]
    return max(by_norm, float(np.sort(gap)[middle] / typical) if typical else 0)
