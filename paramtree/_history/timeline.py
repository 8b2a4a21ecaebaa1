"""Gathers a run's findings, one step after another."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Shape
from paramtree._core.leaves.roles import Role, optimizer_prefix, role_of
from paramtree._core.names.boxes import BareNames
from paramtree._core.names.names import natural_order
from paramtree._history.idleness import DECAYED, MOVED, SAME
from paramtree._history.leaf_states import LeafState, Step
from paramtree._history.modules import counted_in_norms, group_by_module
from paramtree._history.report import IdleLayers, ModuleHistory, Nonfinite, Spike
from paramtree._history.spikes import spike_positions
from paramtree._numerics.changes import Change


class Timeline:
    """What the steps so far show. It keeps a few numbers for each leaf, and no values."""

    def __init__(self, depth: int | None) -> None:
        self.steps: list[int] = []
        self.latest: Mapping[str, LeafState] = {}
        self.members: dict[str, list[str]] = {}
        """The leaves that count in each module of the latest step."""
        self.uncounted: set[str] = set()
        """The leaves that are in no module, such as counters and PRNG keys."""
        self._depth = depth
        self._figures: dict[str, dict[int, tuple[float, float | None]]] = defaultdict(dict)
        self._weights: set[str] = set()
        self._compared: set[str] = set()
        self._changed: set[str] = set()
        self._masks: set[str] = set()
        self._first_bad: dict[str, int] = {}
        self._shapes: dict[str, Shape] = {}
        self._layers: dict[str, Array] = {}

    def add(self, step: Step, bare: BareNames) -> None:
        """Takes in the next step."""
        states = step.states
        if states.keys() != self.latest.keys():
            counted = counted_in_norms(step.leaves) or list(states)
            self.members = group_by_module(counted, bare, self._depth)
            self.uncounted |= states.keys() - set(counted)
            if self.steps:
                self._changed |= states.keys() ^ self.latest.keys()
            self._weights |= {m for m, names in self.members.items() if _has_weights(step, names)}
        for name, state in states.items():
            self._follow(name, state, step.number)
            if self._shapes.setdefault(name, step.leaves[name].shape) != step.leaves[name].shape:
                self._changed.add(name)
            if state.inf and _may_be_a_mask(name, step):
                self._masks.add(name)
        for module, names in self.members.items():
            self._figures[module][step.number] = self._pooled(names, states)
        self.steps.append(step.number)
        self.latest = states

    def _follow(self, name: str, state: LeafState, step: int) -> None:
        if state.nan or state.inf:
            self._first_bad.setdefault(name, step)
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
        movement = relative_change(states[name].change for name in names)
        nan = any(states[name].nan for name in names)
        if nan or any(states[name].inf and self._is_broken(name) for name in names):
            has_just_broken = movement is not None and math.isnan(movement)
            return math.nan if nan else math.inf, math.nan if has_just_broken else None
        return math.hypot(*(states[name].norm for name in names)), movement

    def weight_modules(self) -> list[str]:
        """Lists the latest step's modules that have weights, or if none has, all of them."""
        return [module for module in self.members if module in self._weights or not self._weights]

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
            if name in self._weights or not self._weights
            for at in spike_positions(self.steps, module.norm, module.movement)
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


def relative_change(changes: Iterable[Change | None]) -> float | None:
    """Pools some leaves' changes, as one vector. It is None if no leaf was compared."""
    pool, known = Change(), [change for change in changes if change]
    for change in known:
        pool.include(change.norm_a, change.norm_b, change.distance, change.cosine, change.unit)
    if any(change.nonfinite for change in known):
        return math.nan
    return pool.relative if known else None


def _has_weights(step: Step, names: Sequence[str]) -> bool:
    """Says whether any of these leaves is an array of floats, and not an optimizer's."""
    leaves = (step.leaves[name] for name in names if not optimizer_prefix(name))
    return any(leaf.shape and dtypes.kind(leaf.dtype_name) == "float" for leaf in leaves)


def _may_be_a_mask(name: str, step: Step) -> bool:
    """Says whether a leaf's Inf is no accident: it is a constant, or all the rest is zero."""
    leaf, state = step.leaves[name], step.states[name]
    return role_of(name, leaf) is Role.CONSTANT or (state.norm == 0 and state.inf < leaf.size)
