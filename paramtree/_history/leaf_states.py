"""Measures a step's leaves, and in the same read compares them with two other sets of leaves."""

import dataclasses
import re
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region
from paramtree._numerics import decoding
from paramtree._numerics.casts import float_limits
from paramtree._numerics.changes import Change, ChangeTally, Tolerance
from paramtree._numerics.engine import read_all, walk
from paramtree._numerics.reductions import measure
from paramtree._numerics.stats import StatsTally

HELD_BYTES = 1 << 27
"""A step of up to this size stays in memory for the next, and is not read again."""

SAME, DECAYED, MOVED = range(3)
"""What a layer did. Over several steps, it counts as having done the greatest."""

_MOST_LAYERS, _PROBE = 256, 64
_STACK = re.compile(r"(?i)(layers|blocks|stack|scan[a-z_]*)[/.](?![0-9])")
_FLOAT32_SPACING = 2.0**-23


class LeafState(NamedTuple):
    """One leaf at one step. `norm` is that of its finite values."""

    norm: float
    nan: int
    inf: int
    change: Change | None = None
    """Since the step before."""
    layers: Array | None = None
    """For a float leaf, what each of its layers did since the step before. Most have just one."""
    gap: Change | None = None
    """From this leaf to the other run's."""


class MeasuredStep(NamedTuple):
    """A step's open leaves, and their states."""

    number: int
    leaves: Mapping[str, Leaf]
    states: Mapping[str, LeafState]


def read_step(
    number: int, leaves: Mapping[str, Leaf], before: MeasuredStep | None, others: Mapping[str, Leaf]
) -> MeasuredStep:
    """Finds the state of each of a step's leaves. `others` are another run's at the same step."""
    if sum(leaf.nbytes for leaf in leaves.values()) <= HELD_BYTES:
        leaves = dict(zip(leaves, map(HeldLeaf, read_all([*leaves.values()])), strict=True))
    label, names, counts = f"Step {number}", list(leaves), _layer_counts(leaves)
    olds, others = _alike(before.leaves if before else {}, leaves), _alike(others, leaves)
    known = before.states if before else {}
    updates = number - before.number if before else 0
    # A leaf that has trained stays so, and its layers need no more watching.
    trained = {
        n: x.layers for n, x in known.items() if x.layers is not None and min(x.layers) == MOVED
    }

    def start(index: int, span: Region) -> _Tallies:
        name = names[index]
        leaf, tallies = leaves[name], _Tallies()
        if name in others:
            tallies.gap = ChangeTally(leaf, others[name], span, Tolerance())
        if name not in olds or known[name].nan or known[name].inf:
            tallies.stats = StatsTally(leaf)  # Otherwise the comparison gives the norm.
        if name in olds:
            tallies.change = ChangeTally(olds[name], leaf, span, Tolerance())
            if name in counts and name not in trained and olds[name].dtype_name == leaf.dtype_name:
                tallies.ratios = _Ratios(olds[name], leaf, counts[name])
        return tallies

    groups = [[side[name] for side in (leaves, olds, others) if name in side] for name in names]
    found = walk(groups, start, lambda tallies: tallies.finish(updates), label)
    states = dict(zip(names, found, strict=True))
    for name in olds:
        state = states[name]
        was_broken = known[name].nan or known[name].inf
        if not was_broken and state.change and state.change.nonfinite:
            (stats,) = measure([leaves[name]], label)  # A comparison leaves out NaN and Inf.
            state = state._replace(norm=stats.norm, nan=stats.nan, inf=stats.inf)
        layers = None if was_broken or state.nan or state.inf else trained.get(name, state.layers)
        states[name] = state._replace(layers=layers)
    return MeasuredStep(number, leaves, states)


def _alike(side: Mapping[str, Leaf], leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Picks the leaves of one side that have the name and the shape of one of `leaves`."""
    return {n: x for n, x in side.items() if n in leaves and leaves[n].shape == x.shape}


def _layer_counts(leaves: Mapping[str, Leaf]) -> dict[str, int]:
    """Gives each float leaf the number of layers that it may stack on its first axis, or else 1.

    A matrix is taken for a stack only if its name says so, or a deeper leaf has its first length.
    """
    floats = {
        n: x for n, x in leaves.items() if dtypes.kind(x.dtype_name) == "float" and x.size > 1
    }
    lengths = {leaf.shape[0] for leaf in floats.values() if len(leaf.shape) > 2}

    def layers(name: str, leaf: Leaf) -> int:
        length = leaf.shape[0]
        stack = length in lengths or _STACK.search(name)
        return length if stack and length <= _MOST_LAYERS and length < leaf.size else 1

    return {name: layers(name, leaf) for name, leaf in floats.items()}


class _Ratios:
    """A tally of the least and the greatest b / a in each layer of two leaves.

    They show which layers got no gradient: such a weight either stays as it is, or weight decay
    shrinks it by the same factor as all the others.
    """

    def __init__(self, a: Leaf, b: Leaf, layers: int) -> None:
        self._leaves = a, b
        self._low, self._high = np.full(layers, np.inf), np.full(layers, -np.inf)

    def add(self, region: Region, *blocks: Array) -> None:
        rows = np.arange(len(self._low))[region[0] if len(self._low) > 1 else slice(None)]
        grids = [block.reshape(len(rows), -1) for block in blocks]
        self._include(rows, [grid[:, :_PROBE] for grid in grids])
        # A layer that trains has a value that grew among its first few, which spares the rest.
        unsettled = self._high[rows] <= 1
        if grids[0].shape[1] > _PROBE and unsettled.any():
            self._include(rows[unsettled], [grid[unsettled] for grid in grids])

    def _include(self, rows: Array, grids: list[Array]) -> None:
        a, b = (
            decoding.numbers(grid, leaf.dtype_name, purpose)
            for grid, leaf, purpose in zip(grids, self._leaves, "ab", strict=True)
        )
        ratios = np.divide(b, a, dtype=np.float64).reshape(len(rows), -1)  # fmin skips 0 / 0.
        self._low[rows] = np.fmin(self._low[rows], np.fmin.reduce(ratios, axis=1))
        self._high[rows] = np.fmax(self._high[rows], np.fmax.reduce(ratios, axis=1))

    def merge(self, later: Self) -> None:
        self._low, self._high = np.fmin(self._low, later._low), np.fmax(self._high, later._high)

    def finish(self, updates: int) -> Array:
        """Says what each layer did, over some number of updates that each rounded its values."""
        low, high = np.minimum(self._low, 1), np.where(self._high < self._low, 1, self._high)
        eps = max(float_limits(leaf.dtype_name)[0] for leaf in self._leaves)
        slack = (1 - low) / 50 + updates * _FLOAT32_SPACING + 2 * eps
        with np.errstate(invalid="ignore"):
            decayed = (low > 0) & (high <= 1) & (high - low <= slack)
        if eps > _FLOAT32_SPACING and self._leaves[0].size < _PROBE**2:
            decayed &= high < 1  # In half precision, a few values may just happen to step down.
        return np.where((low == 1) & (high == 1), SAME, np.where(decayed, DECAYED, MOVED))


@dataclasses.dataclass
class _Tallies:
    """All that is gathered of a leaf. Its block comes first, then the old and the other one."""

    stats: StatsTally | None = None
    gap: ChangeTally | None = None
    ratios: _Ratios | None = None
    change: ChangeTally | None = None

    def add(self, region: Region, *blocks: Array) -> None:
        if self.stats:
            self.stats.add(region, blocks[0])
        if self.gap:
            self.gap.add(region, blocks[0], blocks[-1])
        if self.ratios:
            self.ratios.add(region, blocks[1], blocks[0])
        if self.change:  # This comes last, since it may overwrite the leaf's block.
            self.change.add(region, blocks[1], blocks[0])

    def merge(self, later: Self) -> None:
        for mine, theirs in zip(vars(self).values(), vars(later).values(), strict=True):
            if mine:
                mine.merge(theirs)

    def finish(self, updates: int) -> LeafState:
        change = self.change.finish() if self.change else None
        layers = self.ratios.finish(updates) if self.ratios else None
        gap = self.gap.finish() if self.gap else None
        if self.stats:
            stats = self.stats.stats
            return LeafState(stats.norm, stats.nan, stats.inf, change, layers, gap)
        assert change is not None
        return LeafState(change.norm_b * change.unit, 0, 0, change, layers, gap)
