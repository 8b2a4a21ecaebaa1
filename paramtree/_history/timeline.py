"""Gathers a run's findings, and its differences from another run, one step after another."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import Role, may_be_infinite, optimizer_prefix, role_of
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import natural_order
from paramtree._diff.texts import TextChange
from paramtree._history.leaf_states import DECAYED, MOVED, SAME, LeafState, MeasuredStep
from paramtree._history.modules import counted_in_norms, group_by_module
from paramtree._history.report import (
    Comparison,
    FirstDifference,
    IdleLayers,
    ModuleHistory,
    Nonfinite,
    Spike,
    TextDifference,
)
from paramtree._numerics.changes import Change

_NEIGHBOURS = 5
_JUMP, _JUMP_AT_START = 5, 10
_LARGE = 0.1


class Timeline:
    """What the steps so far show. It keeps a few numbers for each leaf, and no values."""

    def __init__(self, depth: int | None) -> None:
        self.steps: list[int] = []
        self.latest: Mapping[str, LeafState] = {}
        self.members: dict[str, list[str]] = {}
        """The leaves that count in each module of the latest step."""
        self.uncounted: set[str] = set()
        """The leaves that are in no module, such as counters and PRNG keys."""
        self.shapes: dict[str, Shape] = {}
        """The shape that each leaf had when it first appeared."""
        self._depth = depth
        self._figures: dict[str, dict[int, tuple[float, float | None]]] = defaultdict(dict)
        self._weights: set[str] = set()
        self._compared: set[str] = set()
        self._changed: set[str] = set()
        self._masks: set[str] = set()
        self._first_bad: dict[str, int] = {}
        self._layers: dict[str, Array] = {}

    def add(self, step: MeasuredStep, bare: BareNames) -> None:
        """Takes in the next step."""
        states = step.states
        if states.keys() != self.latest.keys():
            counted = counted_in_norms(step.leaves) or list(states)
            self.members = group_by_module(counted, bare, self._depth)
            self.uncounted |= states.keys() - set(counted)
            if self.steps:
                self._changed |= states.keys() ^ self.latest.keys()
            self._weights |= {m for m, names in self.members.items() if _are_weights(step, names)}
        for name, leaf in step.leaves.items():
            state = states[name]
            was_finite = name in self.latest and not self.latest[name].inf
            if state.nan or (state.inf and (was_finite or not may_be_infinite(name, leaf))):
                self._first_bad.setdefault(name, step.number)
            self._follow(name, state)
            if self.shapes.setdefault(name, leaf.shape) != leaf.shape:
                self._changed.add(name)
            is_additive = state.norm == 0 and state.inf < leaf.size
            if state.inf and (is_additive or role_of(name, leaf) is Role.CONSTANT):
                self._masks.add(name)
        for module, names in self.members.items():
            self._figures[module][step.number] = self._pooled(names, states)
        self.steps.append(step.number)
        self.latest = states

    def _follow(self, name: str, state: LeafState) -> None:
        if state.change:
            self._compared.add(name)
            changed = bool(state.change.rows)
        else:  # It has another shape, or the step before is gone, which leaves only its norm.
            before = self.latest.get(name, state)
            changed = not math.isclose(state.norm, before.norm, rel_tol=1e-6)
        if changed or state.nan:
            self._changed.add(name)
        layers = state.layers
        if layers is None and state.change and state.change.distance and not state.nan:
            layers = np.array([MOVED])
        if layers is not None:
            known = self._layers.get(name, layers)
            same_shape = len(known) == len(layers)
            self._layers[name] = np.maximum(known, layers) if same_shape else np.array([MOVED])

    def _is_broken(self, name: str) -> bool:
        """Says whether a leaf has had NaN or Inf, other than as a mask that never changes."""
        return name in self._first_bad and (name in self._changed or name not in self._masks)

    def _pooled(
        self, names: Sequence[str], states: Mapping[str, LeafState]
    ) -> tuple[float, float | None]:
        """Returns the norm and the relative movement of several leaves, taken as one vector."""
        movement = _relative_change(states[name].change for name in names)
        nan = any(states[name].nan for name in names)
        if nan or any(states[name].inf and self._is_broken(name) for name in names):
            has_just_broken = movement is not None and math.isnan(movement)
            return math.nan if nan else math.inf, math.nan if has_just_broken else None
        return math.hypot(*(states[name].norm for name in names)), movement

    def has_weights(self, module: str) -> bool:
        """Says whether a module has weights. If none has, they all count as having them."""
        return module in self._weights or not self._weights

    def modules(self) -> dict[str, ModuleHistory]:
        """Returns each module's figures at every step."""
        modules = {}
        for module in natural_order(self._figures):
            pairs = [self._figures[module].get(step, (None, None)) for step in self.steps]
            modules[module] = ModuleHistory([norm for norm, _ in pairs], [m for _, m in pairs])
        return modules

    def spikes(self, modules: Mapping[str, ModuleHistory]) -> list[Spike]:
        """Lists spikes, worst first: those of the weights, or if no module has weights, all."""
        found = [
            Spike(self.steps[at], name, module.movement[at] or 0)
            for name, module in modules.items()
            if self.has_weights(name)
            for at in _spike_positions(self.steps, module.norm, module.movement)
        ]
        return sorted(found, key=lambda spike: -spike.movement)

    def first_nonfinite(self) -> Nonfinite | None:
        broken = {name: step for name, step in self._first_bad.items() if self._is_broken(name)}
        if not broken:
            return None
        first = min(broken.values())
        return Nonfinite(first, natural_order(n for n, step in broken.items() if step == first))

    def frozen(self) -> list[str]:
        """Lists the leaves that are the same in every step."""
        return natural_order(n for n in self._compared - self._changed if not self._is_broken(n))

    def frozen_until_broken(self) -> list[str]:
        """Lists the leaves whose only change was to get NaN or Inf."""
        still = (name for name, layers in self._layers.items() if layers.max() == SAME)
        return natural_order(filter(self._is_broken, still))

    def only_decayed(self) -> list[str]:
        """Lists the leaves that shrank, and did nothing else while they were finite."""
        return natural_order(n for n, layers in self._layers.items() if layers.max() == DECAYED)

    def idle_layers(self) -> dict[str, IdleLayers]:
        """Finds the stacks of which only some layers trained."""
        found = {}
        for name in natural_order(self._layers):
            layers = self._layers[name]
            if layers.min() < layers.max() == MOVED:
                idle = (np.flatnonzero(layers == x).tolist() for x in (SAME, DECAYED))
                found[name] = IdleLayers(len(layers), *idle)
        return found


def _relative_change(changes: Iterable[Change | None]) -> float | None:
    """Pools some leaves' changes, as one vector. It is None if no leaf was compared."""
    known = [change for change in changes if change]
    if not known:
        return None
    pool = Change.pooled(known)
    return math.nan if pool.nonfinite else pool.relative


def _are_weights(step: MeasuredStep, names: Sequence[str]) -> bool:
    """Says whether any of these leaves is an array of floats, and not an optimizer's."""
    leaves = (step.leaves[name] for name in names if not optimizer_prefix(name))
    return any(leaf.shape and dtypes.kind(leaf.dtype_name) == "float" for leaf in leaves)


class _Move(NamedTuple):
    at: int
    updates: int
    relative: float
    distance: float


def _spike_positions(
    steps: Sequence[int], norm: Sequence[float | None], movement: Sequence[float | None]
) -> Iterator[int]:
    """Yields the positions in `steps` at which a module's movement is a spike.

    It goes mainly by distance, since the relative movement of what starts near zero is huge at
    first. A move must dwarf those before it. Unless it is large, it must also exceed those after
    it, or else the end of a warm-up would count. The first move has only later ones to go by.
    """
    moves = [
        _Move(at, steps[at] - steps[at - 1], relative, relative * size)
        for at, (size, relative) in enumerate(zip(norm, movement[1:], strict=False), 1)
        if size and relative and math.isfinite(relative * size)
    ]
    for index, move in enumerate(moves):
        before = moves[max(0, index - _NEIGHBOURS) : index]
        after = moves[index + 1 : index + 1 + _NEIGHBOURS]
        later = _distances(after, move)
        if before:
            sudden = (
                move.distance >= _JUMP * statistics.median(_distances(before, move))
                and move.relative >= 2 * statistics.median(other.relative for other in before)
                and (move.relative >= _LARGE or move.distance >= 2 * min(later, default=0))
            )
        else:
            sudden = move.distance >= _JUMP_AT_START * max(later, default=math.inf)
        if sudden:
            yield move.at


def _distances(others: Sequence[_Move], move: _Move) -> list[float]:
    """Says how far other moves could have gone in as many updates as `move` took."""
    return [other.distance * max(1, move.updates / other.updates) for other in others]


class Divergence:
    """What the steps so far show of two runs: where they part, and how far apart they get."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._totals: dict[int, float | None] = {}
        self._gaps: dict[str, dict[int, float | None]] = defaultdict(dict)
        self._texts: dict[str, TextDifference] = {}
        self._of_leaves: FirstDifference | None = None
        self._of_texts: FirstDifference | None = None

    def add(
        self, step: MeasuredStep, others: Mapping[str, Leaf], texts: Collection[TextChange]
    ) -> None:
        """Takes in the timeline's latest step, with the other run's leaves and differing text."""
        weights = []
        for module, names in self._timeline.members.items():
            gaps = [step.states[name].gap for name in names]
            self._gaps[module][step.number] = _relative_change(gaps)
            if self._timeline.has_weights(module):
                weights += gaps
        self._totals[step.number] = _relative_change(weights)
        for text in texts:
            self._texts.setdefault(text.name, TextDifference(step.number, text.old, text.new))
        metadata: dict[str, tuple[Any, Any]] = {x.name: (x.old, x.new) for x in texts}
        leaves = [name for name in {*step.leaves, *others} if _differs(name, step, others)]
        if leaves and self._of_leaves is None:
            earlier = {name: (text.run, text.other) for name, text in self._texts.items()}
            self._of_leaves = FirstDifference(
                step.number, natural_order(leaves), earlier | metadata
            )
        if any(text.counts for text in texts) and self._of_texts is None:
            self._of_texts = FirstDifference(step.number, [], metadata)

    def first_difference(self) -> FirstDifference | None:
        """Returns the first difference of a leaf, or if there is none, of the stored text."""
        return self._of_leaves or self._of_texts

    def comparison(self, path: str, unshared: list[int], damaged: Mapping[int, str]) -> Comparison:
        """Returns the gaps at each of the timeline's steps."""
        steps = self._timeline.steps
        return Comparison(
            path=path,
            steps=list(self._totals),
            gap=[self._totals.get(step) for step in steps],
            modules={
                module: [self._gaps[module].get(step) for step in steps]
                for module in natural_order(self._gaps)
            },
            metadata=self._texts,
            unshared=unshared,
            damaged=damaged,
        )


def _differs(name: str, step: MeasuredStep, others: Mapping[str, Leaf]) -> bool:
    gap = step.states[name].gap if name in step.states else None
    return gap is None or gap.rows > 0 or step.leaves[name].dtype_name != others[name].dtype_name
