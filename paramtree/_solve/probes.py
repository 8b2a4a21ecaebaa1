"""Compares the model's values under trial weights with the reference's.

A *probe* is a node soon after a weight's first use, with the unchosen slots that affect it. Their
choices are right if the node's value has a twin in the reference.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._solve.candidates import Ranking, leaves_of
from paramtree._solve.choices import Stored
from paramtree._solve.pool import Pool
from paramtree._solve.revisions import Assignment
from paramtree._solve.slots import Slot, descendants
from paramtree._solve.trials import Trials
from paramtree._verify.capture import precision_of
from paramtree._verify.layouts import layouts_between
from paramtree._verify.program import PRODUCTS, REARRANGING, Node, Program, ancestors
from paramtree._verify.rounding import epsilon, relative_error
from paramtree._verify.run import Run, Value
from paramtree._verify.twins import Match, matches

_MOST_PROBES, _MOST_SLOTS = 10, 6
MOST_NODES = 400
"""How far from a weight's first use its effect is looked for."""
REVISABLE = 10
"""How many of the latest finds may still be revised."""
_WORK = 3e7
"""About how many elements one round of trials may compute for one probe."""


class Probe(NamedTuple):
    node: Node
    slots: Sequence[Slot]
    values: Sequence[Value] = ()
    """The only values that may be its twin, if it is an output."""

    @property
    def affordable(self) -> int:
        """How many trials fit in one round's work."""
        return max(16, int(_WORK / (self.node.size + sum(slot.size for slot in self.slots) + 2e4)))


class Find(NamedTuple):
    """Choices for a probe, and how close they bring it to a value of the reference."""

    probe: Probe
    weights: Assignment
    error: float
    twin: Match | None


class Prober:
    """The model and the reference side by side, with the finds so far."""

    def __init__(
        self, program: Program, run: Run, trials: Trials, pool: Pool, ranking: Ranking
    ) -> None:
        self._program, self._run, self._pool = program, run, pool
        self.trials, self.ranking = trials, ranking
        self.tolerance = max(1e-4, 4 * epsilon(run.precision), 4 * epsilon(precision_of(program)))
        self.finds: list[Find] = []
        self.by_size: dict[int, list[Value]] = defaultdict(list)
        for value in run.values:
            self.by_size[value.array.size] += [value] if value.op != "input" else []

    def outputs(self) -> list[Probe]:
        """Pairs the model's outputs with the reference's: by name, or else in order and by size."""
        ours = {name: node for name, node in self._program.outputs.items() if node.is_float}
        free = {name: x for name, x in self._run.outputs.items() if name not in ours}
        probes = []
        for name, node in ours.items():
            alike = (key for key, value in free.items() if value.array.size == node.size)
            value = self._run.outputs.get(name) or free.pop(next(alike, ""), None)
            probes += [Probe(node, (), [value])] if value and value.array.size == node.size else []
        return probes

    def gives_outputs(self, weights: Assignment) -> bool:
        """Says whether these weights give the reference's outputs."""
        finds = [self.compare(probe, weights) for probe in self.outputs()]
        return bool(finds) and all(map(self.agrees, finds))

    def agrees(self, find: Find) -> bool:
        """Says whether a find is a twin, up to rounding."""
        return find.error <= self.tolerance

    def affects(self, slot: Slot, node: Node) -> bool:
        """Tests by experiment, since a slice of a concatenation needs only some of its parts."""
        before, after = (self.trials.array(node, {slot: seed}) for seed in (0, 1))
        return not np.array_equal(before, after, equal_nan=True)

    def probes(self, slot: Slot, unchosen: Sequence[Slot], products: int = 1) -> Iterator[Probe]:
        """Yields the nodes that a slot affects through at most so many products."""
        passed: dict[Node, int] = {}

        def follow(node: Node, user: Node) -> bool:
            count = passed.get(node, 0) + (user.op in PRODUCTS)
            if count <= products:
                passed[user] = count
            return count <= products

        def probes() -> Iterator[Probe]:
            for node in itertools.islice(descendants(slot.nodes, follow), MOST_NODES):
                if (
                    node.live
                    and node.is_float
                    and node.op not in REARRANGING
                    and self.by_size[node.size]
                ):
                    needs = self.trials.needs[node]
                    slots = [other for other in unchosen if other.bit & needs]
                    if len(slots) <= 4 * _MOST_SLOTS and self.affects(slot, node):
                        slots = [x for x in slots if x is slot or self.affects(x, node)]
                        yield from [Probe(node, slots)] if len(slots) <= _MOST_SLOTS else []

        return itertools.islice(probes(), _MOST_PROBES)

    def wrong_input(self, probe: Probe) -> list[tuple[Probe, Assignment]]:
        """Returns the input that a probe's slots meet, unless that has a twin."""
        bits = sum(slot.bit for slot in probe.slots)
        needs = self.trials.needs
        since = ancestors([probe.node], lambda n: n.op in PRODUCTS or not needs[n] & bits)
        inputs = [x for node in since for x in node.inputs if x.live and x.is_float]
        clean = (x for x in reversed(inputs) if not any(self.affects(s, x) for s in probe.slots))
        found: list[tuple[Probe, Assignment]] = [
            (Probe(x, ()), {}) for x in itertools.islice(clean, 1) if self.by_size[x.size]
        ]
        return [hope for hope in found if not self.agrees(self.compare(*hope))]

    def assignments(self, probe: Probe, freed: Sequence[Slot] = ()) -> Iterator[Assignment]:
        """Yields choices for a probe's slots, likeliest first. `freed` slots hold no leaf."""
        return self.ranking.assignments(probe.slots, *self.progress(probe, freed))

    def progress(self, probe: Probe, freed: Sequence[Slot] = ()) -> tuple[set[Stored], int]:
        """Returns what is taken, and where the reference used the last leaf before a probe."""
        taken = leaves_of(x for slot, x in self.trials.fixed.items() if slot not in freed)
        needs = self.trials.needs[probe.node]
        earlier = (find for find in reversed(self.finds) if find.probe.node is not probe.node)
        before = (x for find in earlier for slot, x in find.weights.items() if slot.bit & needs)
        leaves = (leaf for choice in before for leaf in leaves_of([choice]))
        uses = next(filter(None, (self._pool.uses.get(leaf.name) for leaf in leaves)), None)
        return set(taken), uses[0].index if uses else 0

    def horizon(self) -> int:
        """The index of the first node that a revision could change."""
        slots = (slot for find in self.finds[-REVISABLE:] for slot in find.weights)
        return min((slot.entry.index for slot in slots if slot.entry), default=0)

    def compare(self, probe: Probe, weights: Assignment) -> Find:
        """Compares a probe's value with those that the reference made from the same leaves."""
        array = self.trials.array(probe.node, weights)
        own = leaves_of(weights[slot] for slot in probe.slots)
        made = [v for leaf in own for v in self._pool.uses.get(leaf.name, ())[:4]]
        values = probe.values or [
            *(value for value in made if value.array.size == array.size),
            *_nearest_by_norm(self.by_size[array.size], array, 8),
        ]
        twin = matches(array, dict.fromkeys(values))[0]
        error = relative_error(array, twin.array()) if twin.distance < 0.5 else twin.distance
        return Find(probe, {slot: weights[slot] for slot in probe.slots}, error, twin)

    def same_operation(self, find: Find) -> Value | None:
        """Finds the reference's value of the probe's size that was made from just these leaves."""
        names = [leaf.name for leaf in leaves_of(find.weights.values())]
        parameters = {self._pool.parameters.get(name) for name in names}
        uses = self._pool.uses.get(names[0], ()) if names else ()
        size = find.probe.node.size
        return next(
            (v for v in uses if v.array.size == size and parameters == {*v.parameters}), None
        )

    def best(self, finds: Sequence[Find]) -> Find:
        """Picks choices though none agrees, as when the model's code differs before them.

        Its twin is only set if it is safe to go on from: before its bias, a product is close to a
        value of the reference without being it.
        """
        whole = [find for find in finds if self.same_operation(find)]
        first = min((find.probe.node.index for find in whole), default=0)
        best = None
        for find in [find for find in whole if find.probe.node.index == first] or finds:
            best = find if best is None or find.error < 0.7 * min(best.error, 1) else best
        assert best is not None
        if value := self.same_operation(best):
            (twin,) = matches(self.trials.array(best.probe.node, best.weights), [value])
            usual = layouts_between(value.array.shape, best.probe.node.shape)[0][0]
            return best._replace(twin=twin if twin.correlation > 0.3 else Match(value, usual))
        return best._replace(twin=None)


def _nearest_by_norm(values: Sequence[Value], array: Array, count: int) -> list[Value]:
    """Picks the values whose root mean square is closest to an array's."""
    with np.errstate(all="ignore"):
        rms = math.sqrt(np.mean(np.square(array), dtype=np.float64))
    return heapq.nsmallest(count, values, key=lambda value: abs(value.moments.rms - rms))
