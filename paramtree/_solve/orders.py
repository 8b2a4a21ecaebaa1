"""Orders of the channels along an axis: read from data, and written as layouts.

The solver states any order as a list of positions. Most are a transposition in disguise, as
`[0, 3, 1, 4, 2, 5]` is `(a b) -> (b a)`. Such a list is made of *runs*, each with a length and a
stride: here one of 2 in steps of 3, inside one of 3 in steps of 1.
"""

import dataclasses
import functools
import itertools
import math
from typing import TypeGuard

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, Shape
from paramtree._rules.writing.layout_patterns import is_expressible
from paramtree._rules.writing.recipes import Cut, Joined, Picked, Recipe, Source, Stored
from paramtree._solve.layers import MOST_PARTS

_CLEAR = 10
"""How many times as far as the nearest column the next must be, to tell the two apart."""
_UNKNOWN = -1


def column_order(ours: Array, theirs: Array, tolerance: float) -> Array | None:
    """For each column of a matrix, finds the equal one in another. The rows may be in any order.

    Columns that are alike, as dead channels are, follow the pattern of the others. Returns None if
    the columns differ, or if there is no pattern to tell those apart.
    """
    from scipy.spatial import KDTree

    def figures(matrix: Array) -> Array:
        matrix = matrix.astype(np.float64)
        return np.stack([matrix.mean(0), matrix.std(0), matrix.min(0), matrix.max(0)], 1)

    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return None
    limit = tolerance * float(np.abs(theirs).max())
    # Beyond this any gap is clear, and the search would be slow.
    far = (_CLEAR + 1) * limit or np.inf
    gaps, nearest = KDTree(figures(theirs)).query(figures(ours), 2, distance_upper_bound=far)
    if gaps[:, 0].max() > limit:
        return None
    is_clear = gaps[:, 1] > _CLEAR * gaps[:, 0].max() + limit / 100
    positions = np.where(is_clear, nearest[:, 0], _UNKNOWN)
    layout = factored(positions)
    if layout:
        return layout.apply(np.arange(positions.size))
    return positions if is_clear.all() else None


def factored(positions: Array) -> Layout | None:
    """Returns the layout that puts `arange` in this order, if any does. -1 stands for any position.

    >>> factored(np.array([0, 3, -1, 4, 2, 5]))
    Layout(split=(2, 3), order=(1, 0), shape=(6,))
    """
    runs: list[tuple[int, int]] = []
    starts = positions
    while starts.size > 1:
        at = 1 + np.flatnonzero((starts[1:] != _UNKNOWN) & (starts[:-1] != _UNKNOWN))
        steps = starts[at] - starts[at - 1]
        # A run ends only at multiples of its length, which divides the size.
        inner = steps[np.gcd(at, starts.size) == 1]
        stride = int(inner[0]) if inner.size else 0
        length = int(np.gcd.reduce(at[steps != stride], initial=starts.size))
        if stride <= 0 or length == 1:
            return None
        runs.insert(0, (stride, length))
        rows = starts.reshape(-1, length)
        starts = np.where(rows == _UNKNOWN, _UNKNOWN, rows - stride * np.arange(length)).max(1)
    stored = sorted(runs, reverse=True)
    layout = Layout(tuple(n for _, n in stored), tuple(map(stored.index, runs)), positions.shape)
    if len(set(runs)) < len(runs):
        return None
    made = layout.apply(np.arange(positions.size))
    return layout if ((made == positions) | (positions == _UNKNOWN)).all() else None


def picked(recipe: Recipe, axis: int, positions: Array) -> Recipe:
    """Puts one axis of what a recipe reads in another order."""

    def pick(source: Source) -> Source:
        order, at = positions, axis % len(source.shape)
        if isinstance(source, Picked) and source.axis == at:
            order, source = np.take(source.positions, positions), source.whole
        return Picked(source, at, tuple(order.tolist()))

    return dataclasses.replace(recipe, parts=tuple(map(pick, recipe.parts)))


def without_picks(recipe: Recipe) -> Recipe:
    """Restates the reorderings in a recipe as a layout, or as blocks in another order."""
    if not any(map(_reorders, recipe.parts)):
        return recipe
    wholes, picks = zip(*map(_unpicked, recipe.parts), strict=True)
    layout = _as_layout(picks[0], recipe.layout) if len(set(picks)) == 1 else None
    if layout:
        return dataclasses.replace(recipe, parts=wholes, layout=layout)
    return dataclasses.replace(recipe, parts=tuple(map(_as_blocks, recipe.parts)))


def _reorders(source: Source) -> TypeGuard[Picked]:
    """Whether it picks every position once, unlike the pick that leaves out a class token."""
    if not isinstance(source, Picked):
        return False
    return sorted(source.positions) == list(range(source.whole.shape[source.axis]))


def _unpicked(source: Source) -> tuple[Source, Source]:
    """Returns what some picks are made from, and the same picks of a nameless leaf."""
    if not _reorders(source):
        return source, Stored("", source.shape)
    whole, picks = _unpicked(source.whole)
    return whole, source._replace(whole=picks)


@functools.lru_cache(maxsize=64)
def _as_layout(picks: Source, layout: Layout) -> Layout | None:
    shape: Shape = picks.shape
    places = picks.array(lambda _: np.arange(math.prod(shape)).reshape(shape))
    found = factored(layout.apply(places).ravel())
    whole = found._replace(shape=layout.shape) if found else None
    return whole if whole and is_expressible(shape, whole) else None


def _as_blocks(source: Source) -> Source:
    """Restates a list of positions that has only a few jumps, as cuts that are joined."""
    if not _reorders(source):
        return source
    whole, axis, positions = source
    edges = [0, *(1 + np.flatnonzero(np.diff(positions) != 1)).tolist(), len(positions)]
    if len(edges) > MOST_PARTS + 1:
        return source
    if isinstance(whole, Joined) and (whole.axis, whole.groups) == (axis, 1):
        starts = itertools.accumulate((part.shape[axis] for part in whole.inputs), initial=0)
        places = dict(zip(whole.inputs, map(positions.index, starts), strict=False))
        joined = Joined(tuple(sorted(places, key=places.__getitem__)), axis)
        is_whole = {*edges[:-1]} <= {*places.values()}
        return joined if is_whole else source
    cuts = (
        Cut(whole, axis, positions[a], positions[b - 1] + 1) for a, b in itertools.pairwise(edges)
    )
    return Joined(tuple(cuts), axis)
