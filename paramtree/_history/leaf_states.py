"""Measures the leaves of one step, and compares them with the step before in the same read."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._history.idleness import MOVED, Ratios, layer_counts
from paramtree._numerics.changes import Change, ChangeTally, Tolerance
from paramtree._numerics.engine import walk
from paramtree._numerics.reductions import measure


class LeafState(NamedTuple):
    """One leaf at one step. `norm` is that of its finite values."""

    norm: float
    nan: int
    inf: int
    change: Change | None = None
    layers: Array | None = None
    """For a float leaf, what each of its layers did since the step before. Most have just one."""


class Step(NamedTuple):
    """A step's open leaves, and their states."""

    number: int
    leaves: Mapping[str, Leaf]
    states: Mapping[str, LeafState]


def read_step(number: int, leaves: Mapping[str, Leaf], before: Step | None) -> Step:
    """Finds the state of each of a step's leaves."""
    label, states = f"Step {number}", {}
    changes = _compare(before, leaves, number - before.number, label) if before else {}
    for name, (change, layers) in changes.items():
        # A comparison gives the new norm too, unless either side had values that it left out.
        old = before and before.states[name]
        if old and not (old.nan or old.inf or change.nonfinite):
            states[name] = LeafState(change.norm_b * change.unit, 0, 0, change, layers)
    rest = [name for name in leaves if name not in states]
    for name, stats in zip(rest, measure([leaves[name] for name in rest], label), strict=True):
        compared = changes[name][0] if name in changes else None
        states[name] = LeafState(stats.norm, stats.nan, stats.inf, compared)
    return Step(number, leaves, states)


def _compare(
    before: Step, leaves: Mapping[str, Leaf], updates: int, label: str
) -> dict[str, tuple[Change, Array | None]]:
    """Finds each leaf's change, and what its layers did. Those that have trained stay so."""
    old, counts = before.leaves, layer_counts(leaves)
    names = [name for name, x in leaves.items() if name in old and old[name].shape == x.shape]
    pairs = [(old[name], leaves[name]) for name in names]
    known = {name: state.layers for name, state in before.states.items()}
    trained = {name: x for name, x in known.items() if x is not None and x.min() == MOVED}

    def start(index: int, span: Region) -> _Tallies:
        (a, b), name = pairs[index], names[index]
        watched = name in counts and name not in trained and a.dtype_name == b.dtype_name
        ratios = Ratios(a, b, counts[name]) if watched else None
        return _Tallies(ChangeTally(a, b, span, Tolerance()), ratios)

    def finish(tally: _Tallies) -> tuple[Change, Array | None]:
        return tally.change.finish(), tally.ratios.finish(updates) if tally.ratios else None

    return {
        name: (change, trained.get(name) if layers is None else layers)
        for name, (change, layers) in zip(names, walk(pairs, start, finish, label), strict=True)
    }


class _Tallies(NamedTuple):
    change: ChangeTally
    ratios: Ratios | None

    def add(self, region: Region, *blocks: Array) -> None:
        if self.ratios:  # This comes first, since the other may overwrite the blocks.
            self.ratios.add(region, *blocks)
        self.change.add(region, *blocks)

    def merge(self, later: Self) -> None:
        self.change.merge(later.change)
        if self.ratios and later.ratios:
            self.ratios.merge(later.ratios)
