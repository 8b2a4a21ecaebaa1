"""Gets past a weight that no choice settles, by revising the choices just before it."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

from paramtree._solve.candidates import (
    overlapping,
)
from paramtree._solve.probes import REVISABLE, Find, Probe, Prober
from paramtree._solve.revisions import Assignment, revisions
from paramtree._solve.slots import Slot
from paramtree._verify.program import Node, ancestors
from paramtree._verify.run import Value
from paramtree._verify.twins import matches


class Reviser:
    """Tries `revisions` at a dead end, and remembers those that help for the next block."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._revised: set[Hashable] = set()

    def revise(self, hopes: Sequence[tuple[Probe, Assignment]], only_known: bool = False) -> bool:
        """Changes the latest choices before a dead end, if that brings one of `hopes` closer.

        With `only_known`, it tries just the revisions that have helped before.
        """
        if only_known and not self._revised:
            return False
        hopes = list({(p.node, *w.items()): (p, w) for p, w in hopes}.values())
        suspects, between = self._suspects(hopes[0][0].node)
        layers = [[*find.weights, *self._normed_by(find)] for find in suspects]
        fixed = {slot: self._prober.trials.fixed[slot] for slots in layers for slot in slots}
        edits = [
            None,
            *revisions(layers, between, self._scales(suspects, between), self._prober.ranking.sums),
        ]
        # Each revision alone comes before any pair of them, and those that worked before first.
        pairs = sorted(
            itertools.product(enumerate(self._crossings(suspects)), edits),
            key=lambda x: (
                (x[0][0], x[1] and x[1].key) not in self._revised,
                bool(x[0][0] and x[1]),
            ),
        )
        budget = 20 * hopes[0][0].affordable
        before = min(self._prober.compare(*hope).error for hope in hopes)
        best: tuple[float, Any] = (min(before, 1) / 2, None)
        for (number, crossing), edit in pairs:
            if only_known and (number, edit and edit.key) not in self._revised:
                break
            weights = edit.apply({**fixed, **crossing}) if edit else {**fixed, **crossing}
            if weights is None or weights == fixed or (budget := budget - len(hopes)) < 0:
                continue
            error = min(
                self._prober.compare(probe, {**weights, **own}).error for probe, own in hopes
            )
            if error < best[0] and (
                error <= self._prober.tolerance or not (edit and edit.must_agree)
            ):
                best = error, (number, edit, weights)
                if error <= self._prober.tolerance:
                    break
        if best[1] is None:
            return False
        number, edit, weights = best[1]
        self._revised.add((number, edit and edit.key))
        if edit and edit.block_order and edit.block_order not in self._prober.ranking.block_orders:
            self._prober.ranking.block_orders.append(edit.block_order)
        self._prober.trials.fix({slot: x for slot, x in weights.items() if x != fixed[slot]})
        return True

    def _suspects(self, node: Node) -> tuple[list[Find], list[Node]]:
        """Finds the latest finds that feed a node directly, and the nodes in between."""
        recent, horizon = (
            {f.probe.node: f for f in self._prober.finds[-REVISABLE:]},
            self._prober.horizon(),
        )
        between = ancestors([node], lambda n: n in recent or n.index < horizon)
        sources = {node, *(source for inner in between for source in inner.inputs)}
        return [find for at, find in recent.items() if at in sources], between

    def _normed_by(self, find: Find) -> list[Slot]:
        """For a norm of queries or keys, lists the weights before it, which share its order."""
        if any(len(slot.shape) > 1 for slot in find.weights):
            return []
        feeders = [f for f in self._suspects(find.probe.node.inputs[0])[0] if f is not find]
        return list(feeders[0].weights) if len(feeders) == 1 else []

    def _crossings(self, suspects: Sequence[Find]) -> list[Assignment]:
        """Lists other choices that give each suspect a twin too, starting with no change."""
        freed = [slot for find in suspects for slot in find.weights]
        options = []
        for find in suspects:
            probe = Probe(find.probe.node, list(find.weights))
            tried = itertools.islice(
                self._prober.assignments(probe, freed), min(probe.affordable * 3, 80)
            )
            found: dict[Value | None, Assignment] = {}
            for weights in [
                {slot: self._prober.trials.fixed[slot] for slot in probe.slots},
                *tried,
            ]:
                trial = self._prober.compare(probe, weights)
                if not found or self._prober.agrees(trial):
                    found.setdefault(trial.twin.value if trial.twin else None, weights)
            options.append(list(found.values())[:4])
        joined = (
            {s: x for w in each for s, x in w.items()} for each in itertools.product(*options)
        )
        first, *others = itertools.islice(joined, 2000)
        return [first, *[weights for weights in others if not overlapping(weights.values())][:24]]

    def _scales(self, suspects: Sequence[Find], between: Sequence[Node]) -> list[float]:
        """Finds the constant factors that only one model may apply, as the other folds them in."""
        scales = []
        for node in (node for node in between if node.live and node.op in ("mul", "div")):
            for constant in (
                x for x in node.inputs if x.size == 1 and not self._prober.trials.needs[x]
            ):
                factor = (
                    0 if constant.live else float(self._prober.trials.array(constant, {}).item())
                )
                scales += [factor if node.op == "div" else 1 / factor] if factor else []
        for twin in (find.twin.value for find in suspects if find.twin):
            made = [
                v for v in self._prober.by_size[twin.array.size] if list(v.parents) == [twin.index]
            ]
            alike = [m.value for m in matches(twin.array, made) if m.correlation > 0.9999]
            scales += [value.moments.rms / twin.moments.rms for value in alike]
        rounded = (float(f"{scale:.7g}") for scale in scales if math.isfinite(scale))
        return [scale for scale in dict.fromkeys(rounded) if scale > 0 and abs(scale - 1) > 1e-4][
            :6
        ]
