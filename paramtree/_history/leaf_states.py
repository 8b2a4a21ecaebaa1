"""Measures a step's leaves, and in the same read compares them with two other sets of leaves."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._history.idleness import MOVED, Ratios, layer_counts
from paramtree._numerics.changes import Change, ChangeTally, Tolerance
from paramtree._numerics.engine import walk
from paramtree._numerics.reductions import measure
from paramtree._numerics.stats import StatsTally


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


class Step(NamedTuple):
    """A step's open leaves, and their states."""

    number: int
    leaves: Mapping[str, Leaf]
    states: Mapping[str, LeafState]


def read_step(
    number: int, leaves: Mapping[str, Leaf], before: Step | None, others: Mapping[str, Leaf]
) -> Step:
    """Finds the state of each of a step's leaves. `others` are another run's at the same step."""
    label, names, counts = f"Step {number}", list(leaves), layer_counts(leaves)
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
                tallies.ratios = Ratios(olds[name], leaf, counts[name])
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
    return Step(number, leaves, states)


def _alike(side: Mapping[str, Leaf], leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Picks the leaves of one side that have the name and the shape of one of `leaves`."""
    return {n: x for n, x in side.items() if n in leaves and leaves[n].shape == x.shape}


@dataclasses.dataclass
class _Tallies:
    """All that is gathered of a leaf. Its block comes first, then the old and the other one."""

    stats: StatsTally | None = None
    gap: ChangeTally | None = None
    ratios: Ratios | None = None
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
