"""Chooses the model's weights in the order of execution, by the values that they lead to."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.names.names import NUMBER
from paramtree._solve.candidates import ZEROS, Ranking, leaves_of
from paramtree._solve.choices import Choice
from paramtree._solve.dead_ends import Reviser
from paramtree._solve.pool import Pool
from paramtree._solve.probes import MOST_NODES, Find, Probe, Prober
from paramtree._solve.revisions import Assignment
from paramtree._solve.slots import Slot, descendants
from paramtree._solve.trials import Trials
from paramtree._verify.program import Node, Program
from paramtree._verify.rounding import relative_error
from paramtree._verify.run import Run

_NEAR = 0.05
"""A relative error that no wrong weight gives, but a small fault in the model's code may."""
_UNRELATED = 0.5
"""A relative error beyond which two values have nothing to do with each other."""
_MOST_DEAD_ENDS = 8
"""After this many kinds of layer that nothing mends, only likely choices are tried."""


class Search:
    """Finds a choice for each slot. `unsure` has those that no twin confirmed."""

    def __init__(
        self,
        program: Program,
        slots: Sequence[Slot],
        run: Run,
        pool: Pool,
        drafted: Mapping[str, Callable[[Slot], Array]],
    ) -> None:
        def make(slot: Slot, choice: Any) -> Array:
            if isinstance(choice, Choice):
                return choice.array(pool.read)
            return np.zeros(slot.shape, np.float32) if choice == ZEROS else drafted[slot.name](slot)

        trials = Trials(program, slots, make)
        self.prober = Prober(program, run, trials, pool, Ranking(pool, drafted))
        self.unsure: set[Slot] = set()
        self._make, self._open, self._reviser = make, list(slots), Reviser(self.prober)
        self._hopeless: set[Hashable] = set()

    def run(self, advance: Callable[[int], None]) -> dict[Slot, Any]:
        """Returns the choices. A slot that nothing stored fits has none."""
        starts: dict[Slot, float] = {}
        while self._open:
            slot, left = self._next_slot(starts), sum(slot.size for slot in self._open)
            self._settle(slot)
            if slot in self._open:
                self._open.remove(slot)
                self.unsure.add(slot)
            advance(4 * (left - sum(slot.size for slot in self._open)))
        for probe in self.prober.outputs():
            if not self.prober.agrees(self.prober.compare(probe, {})):
                self._reviser.revise([(probe, {})])
        return dict(self.prober.trials.fixed)

    def _next_slot(self, starts: dict[Slot, float]) -> Slot:
        """Picks the open slot that first has an effect, and notes in `starts` where slots do.

        That need not be where it is first used: a recurrent layer's first state is all zeros.
        """
        while True:
            slot = min(self._open, key=lambda x: starts.get(x, x.entry.index if x.entry else 0))
            if slot in starts:
                return slot
            live = (
                node for node in itertools.islice(descendants(slot.nodes), MOST_NODES) if node.live
            )
            starts[slot] = next((n.index for n in live if self.prober.affects(slot, n)), math.inf)

    def is_choice(self, slot: Slot, array: Array) -> bool:
        """Says whether an array has the values that were chosen for a slot."""
        chosen = self._make(slot, self.prober.trials.fixed[slot])
        return relative_error(array, chosen.reshape(array.shape)) < 1e-2

    def _settle(self, slot: Slot) -> None:
        """Tries the likeliest choices, then revisions of earlier ones, then the unlikely."""
        finds: list[Find] = []
        rounds: list[tuple[Probe, Iterator[Assignment]]] = []

        def succeeds(probe: Probe, choices: Iterator[Assignment], count: int) -> bool:
            for weights in itertools.islice(choices, min(count, probe.affordable)):
                finds.append(self.prober.compare(probe, weights))
                if self.prober.agrees(finds[-1]) and self._accept(finds[-1]):
                    return True
            return False

        for probe in self.prober.probes(slot, self._open):
            rounds.append((probe, self.prober.assignments(probe)))
            if succeeds(*rounds[-1], 1):
                return
            # This is the place to judge it. Further on, a residual sum could hide the difference.
            if finds and finds[-1].error < _NEAR and self.prober.same_operation(finds[-1]):
                break
        if any(succeeds(*each, 8) for each in rounds):
            return
        unrelated = all(find.error > _UNRELATED for find in finds)
        if unrelated and self._settles_further_on(slot, {probe.node for probe, _ in rounds}):
            return
        if not finds:
            return
        if any(succeeds(probe, self._nearer(probe, finds), 100) for probe, _ in rounds[:4]):
            return
        kind = NUMBER.sub(
            "", str([x.name for x in leaves_of(self.prober.best(finds).weights.values())])
        )
        hopeless = kind in self._hopeless or len(self._hopeless) >= _MOST_DEAD_ENDS
        # With a wrong input, the error says little about this slot's own choice.
        likely = [
            self.prober.best(finds),
            *(find for find in finds if self.prober.same_operation(find)),
        ]
        hopes = [find[:2] for find in likely[:2] + finds[:1]] + self.prober.wrong_input(
            rounds[0][0]
        )
        if self._reviser.revise(hopes, only_known=hopeless):
            self._settle(slot)
            return
        if not hopeless and any(succeeds(*each, count) for count in (50, 400) for each in rounds):
            return
        self._hopeless.add(kind)
        best = self.prober.best(finds)
        self._fix(best)
        self.unsure.update(best.weights if best.error > _NEAR else ())

    def _settles_further_on(self, slot: Slot, tried: set[Node]) -> bool:
        """Tries the likeliest choices at the first few probes beyond the next product.

        The model and the reference may part for that long, as when one routes tokens to experts.
        """
        if len(self._hopeless) >= _MOST_DEAD_ENDS:
            return False
        probes = self.prober.probes(slot, self._open, products=3)
        finds = (
            self.prober.compare(probe, weights)
            for probe in itertools.islice((x for x in probes if x.node not in tried), 4)
            for weights in itertools.islice(
                self.prober.assignments(probe), min(32, probe.affordable)
            )
        )
        return any(self.prober.agrees(find) and self._accept(find) for find in finds)

    def _nearer(self, probe: Probe, finds: Sequence[Find]) -> Iterator[Assignment]:
        """Varies one slot at a time of the closest choices in `finds`, which grows meanwhile."""
        progress = self.prober.progress(probe)
        options = {slot: self.prober.ranking.choices(slot, *progress)[:24] for slot in probe.slots}
        tried = {tuple(find.weights.items()) for find in finds if find.probe is probe}
        for slot in [*probe.slots[::-1], *probe.slots] if len(probe.slots) > 1 else ():
            start: dict[Slot, Any] = {}
            for find in sorted(finds, key=lambda find: (find.probe is probe, -find.error)):
                start |= (
                    find.weights
                    if find.error < _UNRELATED or not start.keys() >= {*find.weights}
                    else {}
                )
            if min(find.error for find in finds) > _UNRELATED or not start.keys() >= options.keys():
                return
            for _, choice in options[slot]:
                weights = {each: choice if each is slot else start[each] for each in probe.slots}
                if (key := tuple(weights.items())) not in tried:
                    tried.add(key)
                    yield weights

    def _accept(self, find: Find) -> bool:
        """Fixes the choices that the agreement depends on. A residual sum can hide the others."""
        assert find.twin is not None
        expected, least = find.twin.array(), max(10 * find.error, 1e-5)
        least = min(least, max(2 * find.error, self.prober.tolerance))

        def matters(slot: Slot) -> bool:
            other = self.prober.trials.array(find.probe.node, {**find.weights, slot: 0})
            return relative_error(other, expected) > least

        weights = {slot: choice for slot, choice in find.weights.items() if matters(slot)}
        if find.probe.slots[0] in weights:
            self._fix(find._replace(weights=weights))
        return find.probe.slots[0] in weights

    def _as_choice(self, probe: Probe, slot: Slot, choice: Any) -> Any:
        """Replaces the draft's values by a choice that has them, which can then be revised."""
        if isinstance(choice, Choice):
            return choice
        values, options = self._make(slot, choice), self.prober.progress(probe)
        own = (x for _, x in self.prober.ranking.choices(slot, *options) if isinstance(x, Choice))
        alike = (
            x for x in itertools.islice(own, 60) if np.array_equal(self._make(slot, x), values)
        )
        return next(alike, choice)

    def _fix(self, find: Find) -> None:
        weights = {slot: self._as_choice(find.probe, slot, x) for slot, x in find.weights.items()}
        find = find._replace(weights=weights)
        self.prober.trials.fix(find.weights)
        if find.twin:
            self.prober.trials.pin(find.probe.node, find.twin.array)
        for slot, choice in find.weights.items():
            self._open.remove(slot)
            self.prober.ranking.learn(slot, choice)
        self.prober.finds.append(find)
        self.prober.trials.release(self.prober.horizon())
