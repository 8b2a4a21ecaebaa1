"""Solves a port's weights, one layer at a time in the order of execution.

The candidates for a layer are the stored leaves that the reference applies to the same value. One
is proved when the layer then gives a value that the reference has too. The port goes on from that
value, so each layer is judged alone.

If no candidate does, one of these may be why:

- The layer's inputs are in another order, or its weights scaled. Both are read from the data.
- An earlier layer was right alone and wrong in its place. Its `revisions` are tried.
- The port's code is wrong. Then the layer is tested on the reference's input instead, and the
  weights on both sides of the mistake are unsure.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._rules.writing.recipes import Recipe
from paramtree._running.arrays import as_numbers
from paramtree._running.program import Node, ancestors
from paramtree._solve.candidates import Candidates, Hints, pieces
from paramtree._solve.layers import Assignment, Layer, Slot, layer_at
from paramtree._solve.revisions import Revision, Segment
from paramtree._solve.trials import Trial, Trials

_NEAR = 0.05
"""A relative error that a small mistake in the code may give, and no wrong kernel does."""
_FEW, _SEVERAL, _MANY = 2, 12, 100
"""How many of a layer's candidates are tried: at first, with each remedy, and at most."""
_RECENT_LAYERS = 8
_MOST_REVISIONS = 8
_LARGEST_FACTOR = 1e3


class _Outcome(NamedTuple):
    """What a segment gives under a revision."""

    matched: Mapping[Node, bool]
    reach: list[int]
    """How deep in the segment each match is, the deepest first."""
    error: float
    """That of its last node."""


class Solver:
    """Finds recipes for slots. They are in `trials`, and `unsure` has the slots left unproved."""

    def __init__(self, trials: Trials, slots: Sequence[Slot], hints: Hints) -> None:
        self.trials, self._drafted, self._trusted = trials, hints.recipes, hints.trusted
        self._pairing, self._reference = trials.pairing, trials.reference
        self._candidates = Candidates(self._reference, hints)
        self.unsure: set[Slot] = set()
        self._pending: set[Slot] = set()
        """The slots that are unproved so far, which a later match may still prove."""
        self.layers: list[Layer] = []
        self._open = {node: slot for slot in slots for node in slot.nodes}
        self._since: dict[Node, int] = {}
        """For each node that needs no open slot, the latest value that it follows from."""
        self._settled: set[Node] = set()
        """The nodes that no revision may change, since a later layer was proved or pinned."""
        self._remedies: dict[Hashable, Hashable] = {}
        """What has helped before at the same place in the code, or None if nothing has."""

    def run(self, advance: Callable[[int], None]) -> None:
        """Solves each layer, and then revises those that lead to a wrong output."""
        for node in self._pairing.program.nodes:
            if node.live and any(self._unsolved(node)):
                layer = layer_at(node, self._unsolved, self._since)
                self._solve(layer)
                advance(4 * sum(slot.size for slot in layer.slots))
            if node not in self._since and (node.live or not any(self._unsolved(node))):
                self._since[node] = max((self._since.get(x, -1) for x in node.inputs), default=-1)
        sizes = {value.size for value in self._pairing.run.outputs.values()}
        for name, node in self._pairing.program.outputs.items():
            if node.is_float and node.live and node.size in sizes:
                self._check_output(name, node)
        self.unsure |= self._pending
        self._give_back()

    def _unsolved(self, node: Node) -> Iterator[Slot]:
        """Yields the open slots that affect a node. None does so through a state of zeros."""
        pending, seen = [node], {node}
        while pending:
            node = pending.pop()
            if node in self._open:
                yield self._open[node]
            elif node not in self._since and not self._multiplies_zeros(node):
                sources = [source for source in reversed(node.inputs) if source not in seen]
                seen.update(sources)
                pending += sources

    def _multiplies_zeros(self, node: Node) -> bool:
        known = [source for source in node.inputs if source in self._since]
        if not node.is_product or len(known) != 1 or (known[0].live and self._pending):
            return False  # What nothing could be found for may be all zeros, too.
        return not self._pairing.array(known[0]).any()

    def _start_of(self, layer: Layer) -> int:
        """The latest of the reference's values that a layer's input follows from."""
        since = max(self._since.get(source, -1) for source in layer.entry.inputs)
        if since >= 0:
            return since
        # No layer leads here, as after the second use of a shared table.
        operands = (x for x in layer.entry.inputs if x.live and x.is_float and x.inputs)
        found = (it for x in operands for it in self.trials.counterparts(self._pairing.array(x)))
        return min((value.index for value in found), default=-1)

    def _solve(self, layer: Layer) -> None:
        """Gives a layer its recipes, and goes on from the reference's value for it."""
        trials, since = self.trials, self._start_of(layer)
        before = dict(trials.recipes)
        trial = self._search(layer, since)
        segment = self._segment(layer.end)
        if trial.error > _NEAR:
            self._doubt(segment, before)
            self._pending.update(layer.slots)
            trial = self._despite_a_mistake(layer, since)
        elif layer.is_matrix and trials.is_exact(trial):
            self._pending -= set(segment.slots)
        if trial.error <= _NEAR:
            self._candidates.learn(layer, trial.recipes)
        trials.assign(trial.recipes)
        self.layers.append(layer)
        for slot in layer.slots:
            for node in slot.nodes:
                del self._open[node]
        value = trial.match.value if trial.match else trials.expected(trial.recipes, since)
        self._since[layer.end] = max(since, value.index if value else -1)
        if trial.node and trial.match and self._may_go_on_from(trial):
            self._pairing.pin(trial.node, trial.match)
            if layer.slots[0] in self._pending:  # Later matches now owe nothing to these weights.
                self.unsure |= self._pending
            if layer.is_matrix or layer.slots[0] in self.unsure:
                self._settle(segment, layer)

    def _search(self, layer: Layer, since: int) -> Trial:
        """Tries the likeliest candidates, and then each remedy until one is exact."""
        trials = self.trials

        def candidates(count: int) -> Iterator[Assignment]:
            every = self._candidates.assignments(layer, since, trials.recipes)
            return itertools.islice(every, count)

        def best(assignments: Iterable[Assignment]) -> Trial:
            return trials.best(trials.test(layer, since, recipes) for recipes in assignments)

        def plain() -> Trial:
            return best(itertools.chain(candidates(_MANY), [{}]))

        def in_another_order() -> Trial:
            found = (trials.in_input_order(layer, since, x) for x in candidates(_SEVERAL))
            return trials.best(itertools.chain.from_iterable(found))

        def fitted() -> Trial:
            found = (trials.with_fitted_line(layer, since, x) for x in candidates(_SEVERAL))
            return best(x for some in found for x in some if self._is_plausible(x, layer))

        def after_revisions() -> Trial:
            likeliest = next(candidates(1), {})
            expected = trials.expected(likeliest, since)

            def error_of(array: Array) -> float:
                match = trials.compare(array, expected)
                return match.distance if match else math.inf

            trial = Trial({})
            for _ in self._revising(layer.end, error_of, likeliest):
                trial = plain()
                if trials.is_exact(trial):
                    break
            return trial

        found = best(candidates(_FEW))
        # A slight mistake, such as a wrong epsilon, is the same in layers of any shape.
        shapes = None if found.error <= _NEAR else tuple(slot.shape for slot in layer.slots)
        place = layer.entry.place, layer.entry.op, shapes
        known = self._remedies.get(place, "")
        if trials.is_exact(found) or known is None:
            return found
        remedies = [plain, in_another_order, fitted, after_revisions]
        operands = (self._pairing.array(source) for source in layer.entry.inputs if source.live)
        if layer.is_matrix and not all(map(trials.has_counterpart, operands)):
            remedies.insert(0, remedies.pop())
        for remedy in sorted(remedies, key=lambda it: it.__name__ != known):
            trial = remedy()
            if trials.is_exact(trial):
                self._remedies[place] = remedy.__name__
                return trial
            found = trials.best([found, trial])
        has_revisions = (layer.end.place, "revision") in self._remedies
        self._remedies.setdefault(place, after_revisions.__name__ if has_revisions else None)
        return found

    def _is_plausible(self, recipes: Assignment, layer: Layer) -> bool:
        """Whether a fitted line has only numbers from the code. Others would cover a mistake."""
        factors = [1, *self._factors(self._segment(layer.end))]
        numbers = (n for x in recipes.values() if x for n in (x.scale, abs(x.offset) or 1))
        return all(np.isclose(number, factors, rtol=1e-4).any() for number in numbers)

    def _segment(self, node: Node) -> Segment:
        """Collects what leads to a node from the settled ones, with the layers that may change."""
        nodes = ancestors([node], self._settled.__contains__)
        inside = set(nodes)
        layers = [layer for layer in self.layers if layer.entry in inside][-_RECENT_LAYERS:]
        operands = {x.origin for layer in layers for x in layer.entry.inputs if x.live}
        siblings = [
            layer
            for layer in self.layers[-_RECENT_LAYERS:]
            if layer.entry not in inside and any(x.origin in operands for x in layer.entry.inputs)
        ]
        return Segment(nodes, layers, siblings, self.trials.recipes)

    def _settle(self, segment: Segment, last: Layer) -> None:
        """Closes a segment to revisions. Its matrices stay open, for their other uses."""
        matrices = [layer for layer in (*segment.layers, last) if layer.is_matrix]
        kept = {x for it in matrices for x in it.nodes if it.entry.index <= x.index <= it.end.index}
        self._settled.update(x for x in segment.nodes if x.live and x.computes and x not in kept)
        self._pairing.values.release(min(x.entry.index for x in (*segment.layers, last)))

    def _revising(
        self, last: Node, error_of: Callable[[Array], float], recipes: Assignment
    ) -> Iterator[None]:
        """Makes the best revision of what leads to a node, again and again while any helps.

        The best takes the matches deepest into the segment. Failing that, one that halves the
        error of the last node will do, where names say nothing. `recipes` are for open slots.
        """
        trials, segment = self.trials, self._segment(last)
        depths: dict[Node, int] = {}
        for node in segment.nodes:
            depths[node] = max((depths.get(x, 0) for x in node.inputs), default=0) + node.computes
        depths[last] += 1

        def outcome(changes: Assignment, matched: Mapping[Node, bool]) -> _Outcome:
            matched, error = dict(matched), math.inf
            for node, array in trials.run(segment.nodes, trials.arrays({**recipes, **changes})):
                if node is last:
                    error = error_of(as_numbers(array))
                    matched[node] = error <= self._reference.tolerance
                elif node.comparable and node.live and node.is_float:
                    matched[node] = trials.has_counterpart(array)
            reach = sorted((depths[node] for node in matched if matched[node]), reverse=True)
            return _Outcome(matched, reach, error)

        place = last.place, "revision"
        start = outcome({x: trials.recipes[x] for x in segment.slots if x in trials.recipes}, {})
        inner = max((depths[node] for node in start.matched if node is not last), default=0)
        for _ in range(_MOST_REVISIONS):
            needed = [inner if start.reach[:1] < [inner] else depths[last]]
            if start.reach[:1] >= needed:
                return
            best, chosen = start, None
            for label, changes in self._usual_first(segment, self._remedies.get(place)):
                found = outcome(changes, start.matched)
                may_guess = all(x not in self._trusted and _keeps_size(changes[x]) for x in changes)
                is_closer = may_guess and found.reach >= best.reach and 2 * found.error < best.error
                # With a factor, a node that the port scales matches the value before the scaling.
                is_whole = found.reach[:1] >= needed or all(map(_keeps_size, changes.values()))
                if (found.reach > best.reach and is_whole) or is_closer:
                    best, chosen, self._remedies[place] = found, changes, label
                if best.reach[:1] >= needed:
                    break
            if chosen is None:
                return
            self._change(chosen)
            start = best
            yield

    def _usual_first(self, segment: Segment, usual: Hashable) -> Iterator[Revision]:
        """Yields a segment's revisions, after the one with the label that helped last time."""
        if usual:
            yield from itertools.islice((x for x in self._revisions(segment) if x[0] == usual), 1)
        yield from self._revisions(segment)

    def _revisions(self, segment: Segment) -> Iterator[Revision]:
        """Yields the segment's own revisions, and the other candidates for its layers."""
        yield from segment.revisions(self._factors(segment))
        for at, layer in enumerate(segment.matrices):
            others = self._candidates.others(layer, self._start_of(layer), self.trials.recipes)
            for rank, other in enumerate(itertools.islice(others, _SEVERAL)):
                yield (at, "other", rank), other

    def _factors(self, segment: Segment) -> list[float]:
        """Lists the scales that could stand for a factor which only one side has in a segment."""
        ours = set()
        for node in segment.nodes:
            if node.op not in ("mul", "div"):
                continue
            for x in (source.origin for source in node.inputs):
                if x.size == 1 and x.is_float and not x.live and x in self._since:
                    ours.add(_factor(node.op, self._pairing.array(x).item()))
        last = max(0, *(self._since.get(x, 0) for node in segment.nodes for x in node.inputs))
        first = max(0, min(map(self._start_of, segment.layers), default=last))
        values = self._pairing.run.values[first : last + 2 * len(segment.nodes)]
        theirs = {_factor(value.op, number) for value in values for number in value.constants}
        # Fused attention does not show its factor.
        heads = (node.shape[-1] for node in segment.nodes if node.live and len(node.shape) > 3)
        theirs.update(_factor("div", math.sqrt(width)) for width in heads)
        return sorted({*theirs, *(_factor("div", number) for number in ours)} - {1})

    def _change(self, recipes: Assignment) -> None:
        """Gives solved slots other recipes, and drops what was computed from them."""
        pins = self._pairing.values.pins
        changed = {node for slot in recipes for node in slot.nodes}
        for layer in self.layers[-2 * _RECENT_LAYERS :]:
            if any(x in changed for node in layer.nodes for x in node.inputs):
                for node in layer.probes:
                    pins.pop(node, None)
        self.trials.assign(recipes)
        self._pairing.forget()

    def _doubt(self, segment: Segment, before: Assignment) -> None:
        """Marks the layers that lead to a mistake. Unproved revisions yield to names."""
        slots = (slot for layer in segment.matrices for slot in layer.slots)
        self._pending.update(slot for slot in slots if slot not in self._trusted)
        revised = {slot: x for slot, x in before.items() if x is not self.trials.recipes[slot]}
        if any(slot in self._trusted for slot in revised):
            self._change(revised)

    def _despite_a_mistake(self, layer: Layer, since: int) -> Trial:
        """Solves a layer on the reference's input, or else takes the likeliest candidate."""
        trials = self.trials
        every = self._candidates.assignments(layer, since, trials.recipes)
        candidates = list(itertools.islice(every, 2 * _SEVERAL))
        if layer.slots[0] in self._trusted:
            named = set(pieces(self._drafted.get(slot) for slot in layer.slots))
            candidates = [x for x in candidates if set(pieces(x.values())) == named]
        else:
            candidates = self._applied_next(layer, candidates, since)
        for recipes in candidates:
            if list(recipes.values()).count(None) > list(candidates[0].values()).count(None):
                continue  # Leaving a weight out may hide the mistake.
            for trial, node, given in trials.from_their_input(layer, since, recipes):
                if trials.is_exact(trial):
                    if not trials.has_counterpart(self._pairing.array(node)):
                        self._pairing.pin(node, given)
                        self._pairing.forget()
                    return trial
        recipes = candidates[0] if candidates else {}
        array = trials.output(layer, trials.arrays(recipes, layer.slots))
        return Trial(recipes, layer.end, trials.compare(array, trials.expected(recipes, since)))

    def _applied_next(
        self, layer: Layer, candidates: Sequence[Assignment], since: int
    ) -> list[Assignment]:
        """Keeps the candidates that the reference applies about here, and no sure name claims."""
        reference, solved = self._reference, self.trials.recipes
        later = (slot for slot in self._trusted if slot not in solved and slot not in layer.slots)
        claimed = set(pieces(map(self._drafted.get, later)))
        distances = reference.distances(since, reference.used_up(pieces(solved.values())))

        def distance(recipes: Assignment) -> float:
            return min(distances.get(x, math.inf) for x in reference.read_by(recipes.values()))

        free = (recipes for recipes in candidates if claimed.isdisjoint(pieces(recipes.values())))
        return sorted((recipes for recipes in free if distance(recipes) <= 1), key=distance)

    def _may_go_on_from(self, trial: Trial) -> bool:
        """Whether a value is the layer's, and not one with a bias that the port adds later."""
        if trial.match is None or self.trials.is_exact(trial):
            return True
        own = self._reference.read_by(trial.recipes.values())
        return self._reference.applied(trial.match.value).issubset(own)

    def _check_output(self, name: str, node: Node) -> None:
        """Revises the last layers before an output, as no later layer has put them to the test."""
        before = dict(self.trials.recipes)
        error_of = functools.partial(self.trials.output_error, name)
        if error_of(self._pairing.array(node)) > self._reference.tolerance:
            list(self._revising(node, error_of, {}))
        error = error_of(self._pairing.array(node))
        if error > _NEAR:
            self._doubt(self._segment(node), before)
        elif error <= self._reference.tolerance:
            self._pending -= set(self._segment(node).slots)

    def _give_back(self) -> None:
        """Undoes each unproved choice of a stored leaf that another slot has, too."""
        recipes = self.trials.recipes
        used = pieces(recipes.values())
        for slot in self.unsure.intersection(recipes):
            is_shared = any(used.count(piece) > 1 for piece in pieces([recipes[slot]]))
            if is_shared and slot in self._trusted:
                del recipes[slot]


def _factor(op: str, number: float) -> float:
    """What an operation with a number multiplies by. It is 1 if no weight would be scaled so."""
    if not 1 / _LARGEST_FACTOR < number < _LARGEST_FACTOR:
        return 1
    return float(f"{1 / number if op == 'div' else number:.7g}")


def _keeps_size(recipe: Recipe | None) -> bool:
    """Whether a recipe has no factor, by which many a mistake could be made to look smaller."""
    return recipe is not None and recipe.scale == 1
