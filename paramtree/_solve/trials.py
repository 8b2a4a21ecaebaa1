"""Runs part of a port under other recipes, and compares what it gives with the reference."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._rules.writing.recipes import Cut, Recipe
from paramtree._running.arrays import Moments, as_numbers, described, roundings
from paramtree._running.matching import SIMILAR, Match, matches
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors, descendants, stream
from paramtree._running.run import Value
from paramtree._solve.candidates import pieces
from paramtree._solve.layers import Assignment, Layer, Slot, as_rows
from paramtree._solve.orders import column_order, picked
from paramtree._solve.reference import Reference

_BETTER = 4
"""Unless it is exact, a less likely assignment must have an error this many times smaller."""
_STEPS_OF_A_NORM = 12
_STEPS_COMPARED = 3
_LAYOUTS_TRIED = 4
_ALIKE = 0.3
"""A correlation that a sample of two unrelated arrays does not reach."""
_FITTED_ELEMENTS = 1 << 14


class Trial(NamedTuple):
    """An assignment for a layer, and how close it brought a node to a value of the reference."""

    recipes: Assignment
    node: Node | None = None
    match: Match | None = None

    @property
    def error(self) -> float:
        return self.match.distance if self.match else math.inf


class Trials:
    """Holds the recipes so far. A slot that has none has the values that the draft gave it."""

    def __init__(
        self, pairing: Pairing, reference: Reference, at_init: Callable[[Slot], Array]
    ) -> None:
        self.pairing, self.reference, self._at_init = pairing, reference, at_init
        self.recipes: dict[Slot, Recipe | None] = {}

    def assign(self, recipes: Assignment) -> None:
        """Gives slots their recipes from now on."""
        self.recipes.update(recipes)
        for slot, recipe in recipes.items():
            for node in slot.nodes:
                self.pairing.values.pin(node, functools.partial(self._array, slot, recipe, node))

    def _array(self, slot: Slot, recipe: Recipe | None, node: Node) -> Array:
        array = recipe.array(self.reference.read) if recipe else self._at_init(slot)
        return array.reshape(node.shape)

    def arrays(self, recipes: Assignment, slots: Iterable[Slot] = ()) -> dict[Node, Array]:
        """Computes the nodes of some recipes' slots, and those of other `slots` as they are."""
        arrays = {x: self._array(slot, recipes[slot], x) for slot in recipes for x in slot.nodes}
        others = (node for slot in slots if slot not in recipes for node in slot.nodes)
        return arrays | {node: self.pairing.values[node] for node in others}

    def run(
        self, nodes: Sequence[Node], arrays: Mapping[Node, Array]
    ) -> Iterator[tuple[Node, Array]]:
        """Evaluates those of some nodes that depend on the given arrays. Nothing is kept."""
        changed, values = dict.fromkeys(arrays), self.pairing.values
        for node in nodes:
            if any(source in changed for source in node.inputs):
                changed[node] = None
        todo = list(changed)[len(arrays) :]
        return stream(todo, lambda node: arrays[node] if node in arrays else values[node])

    def output(self, layer: Layer, arrays: Mapping[Node, Array]) -> Array:
        """Computes the end of a layer."""
        computed = self.run(layer.nodes, arrays)
        return next(as_numbers(array) for node, array in computed if node is layer.end)

    def is_exact(self, trial: Trial) -> bool:
        return trial.error <= self.reference.tolerance

    def best(self, trials: Iterable[Trial]) -> Trial:
        """Returns the first trial that is exact, or else the first that none is far better than."""
        best = None
        for trial in trials:
            if self.is_exact(trial):
                return trial
            if best is None or trial.error * _BETTER < best.error:
                best = trial
        return best or Trial({})

    def test(self, layer: Layer, since: int, recipes: Assignment) -> Trial:
        """Looks for a value of the reference among those that a layer gives and leads to."""
        trial, arrays = Trial(recipes), self.arrays(recipes, layer.slots)
        expected, own = self.expected(recipes, since), pieces(recipes.values())
        for node, array in self.run(layer.nodes, arrays):
            if node not in layer.probes:
                continue
            array = as_numbers(array)
            values = self._alike(described(array)[1])
            if node is layer.end and expected:
                trial = Trial(recipes, node, self.compare(array, expected))
                values.insert(0, expected)
                # The port may work in steps. But any cut of a fused leaf gives some slice, too.
                if expected.size > array.size and not any(isinstance(x, Cut) for x in own):
                    values += [it.value for it in self.pairing.closest(array, since)[:1]]
            for value in values:
                is_compared = node is layer.end and value is expected
                found = trial if is_compared else Trial(recipes, node, self.compare(array, value))
                if self.is_exact(found) and self._depends_on_layer(layer, found, arrays):
                    return self._unless_repeated(found)
        return self._unless_repeated(trial)

    def _unless_repeated(self, trial: Trial) -> Trial:
        """Takes away the match of a layer that only does again what a solved one has done."""
        if not (trial.match and self.pairing.node_with(trial.match.value)):
            return trial
        is_taken = set(pieces(self.recipes.values())).issuperset(pieces(trial.recipes.values()))
        return Trial(trial.recipes) if is_taken else trial

    def _alike(self, moments: Moments) -> list[Value]:
        if not moments.is_informative:
            return []
        return self.pairing.index.alike(moments, self.reference.tolerance)

    def _depends_on_layer(self, layer: Layer, trial: Trial, arrays: Mapping[Node, Array]) -> bool:
        """Whether a match needs a layer, unlike that of a residual sum to which it adds little."""
        if trial.node is layer.end or trial.match is None:
            return True
        emptied = {node: np.zeros_like(array) for node, array in arrays.items()}
        array = next(x for node, x in self.run(layer.nodes, emptied) if node is trial.node)
        return self.pairing.error(array, trial.match) > _BETTER * self.reference.tolerance

    def expected(self, recipes: Assignment, since: int) -> Value | None:
        """Returns the value that the reference made with the stored leaves of some recipes."""
        return self.reference.made_with(self.reference.read_by(recipes.values()), since)

    def compare(self, array: Array, value: Value | None) -> Match | None:
        """Lays a value out as an array, and gives their relative error as the distance."""
        if value is None or value.size != array.size:
            return None
        match = matches(described(array)[0], [value])[0]
        if match.distance > SIMILAR and not self.pairing.padding.may_apply(array.shape):
            return match
        return match._replace(distance=self.pairing.error(array, match))

    def output_error(self, name: str, array: Array) -> float:
        """The error of an output against the reference's of that name, or else against any.

        Its channel axis may have moved, but its axes must be the same ones.
        """
        outputs, errors = self.pairing.run.outputs, [math.inf]
        # Positions are names only if both sides have the same.
        is_named = not name.isdigit() or outputs.keys() == self.pairing.program.outputs.keys()
        if is_named and name in outputs:
            outputs = {name: outputs[name]}
        for value in outputs.values():
            match = self.compare(as_numbers(array), value)
            is_turned = array.shape != value.shape and sorted(array.shape) == sorted(value.shape)
            if match and match.layout.moves_one_axis and (match.layout.moves or not is_turned):
                errors.append(match.distance)
        return min(errors)

    def has_counterpart(self, array: Array) -> bool:
        return bool(self.counterparts(array))

    def counterparts(self, array: Array) -> list[Value]:
        """Lists the reference's values that have the elements of an array, in whatever order."""
        ours, within = described(as_numbers(array))[1], self.reference.tolerance / 10
        extreme = 10 * max(-ours.low, ours.high)  # One element has more error than a mean does.
        limits = np.multiply([ours.rms, ours.rms, extreme, extreme], within)
        alike = self._alike(ours)
        return [x for x in alike if (np.abs(np.subtract(x.moments, ours)) <= limits).all()]

    def in_input_order(self, layer: Layer, since: int, recipes: Assignment) -> Iterator[Trial]:
        """Tests recipes with their input axis in the order that the port's operand has."""
        if layer.is_matrix:
            operand = self.pairing.array(layer.operand)
            for moved in self._reordered(layer, since, recipes, operand):
                yield self.test(layer, since, moved)
            return
        steps = [node for node in self._sources(layer) if node.shape == layer.end.shape]
        for node in steps[-_STEPS_COMPARED:]:
            for moved in self._reordered(layer, since, recipes, self.pairing.array(node)):
                # A norm's outputs are then in that order too, which no layout may describe.
                array = self.output(layer, self.arrays(moved, layer.slots))
                for value in self.counterparts(array):
                    match = Match.of(value.with_array(array))._replace(distance=0.0)
                    yield Trial(moved, layer.end, match)

    def _reordered(
        self, layer: Layer, since: int, recipes: Assignment, operand: Array
    ) -> Iterator[Assignment]:
        """Yields recipes for an operand that has the reference's channels in another order."""
        lead, axes = recipes.get(layer.slots[0]), layer.input_axes
        if lead is None or not axes:
            return
        ours, theirs = as_rows(operand, axes), self.reference.inputs_of([lead], since)
        slots = layer.slots[:1] if layer.is_matrix else layer.slots
        for order in _orders_between(ours, theirs, self.reference.tolerance):
            for axis, length in enumerate(lead.parts[0].shape):
                if length != order.size:
                    continue
                moved = dict(recipes)
                for slot in slots:
                    recipe = recipes.get(slot)
                    if recipe and recipe.parts[0].shape == lead.parts[0].shape:
                        moved[slot] = picked(recipe, axis, order)
                yield moved

    def _sources(self, layer: Layer) -> list[Node]:
        """Lists the nodes from the last pinned ones up to where a layer's weights come in."""
        pins = self.pairing.values.pins
        nodes = ancestors([layer.end], lambda x: x in pins or not x.live)
        own = set(descendants([layer.entry], set(nodes).__contains__))
        return _in_order(x for node in nodes for x in node.inputs if x.live and x not in own)

    def with_fitted_line(
        self, layer: Layer, since: int, recipes: Assignment
    ) -> Iterator[Assignment]:
        """Yields recipes of which one has the scale and the offset that least squares gives."""
        arrays = self.arrays(recipes, layer.slots)
        plain = self.output(layer, arrays)
        match = self.compare(plain, self.expected(recipes, since))
        if match is None:
            return
        step = plain.size // _FITTED_ELEMENTS | 1
        for slot, recipe in recipes.items():
            if recipe is None:
                continue
            fills = ({x: np.full(x.shape, n, plain.dtype) for x in slot.nodes} for n in (0, 1))
            outputs = [plain, match.array(), *(self.output(layer, arrays | it) for it in fills)]
            own, wanted, zero, one = (x.ravel()[::step].astype(np.float64) for x in outputs)
            effects = np.stack([own - zero, one - zero], 1)
            if not np.isfinite(effects).all():
                continue
            line = np.linalg.lstsq(effects, wanted - zero, rcond=None)[0]
            limit = self.reference.tolerance * np.linalg.norm(wanted)
            if line[0] <= 0 or not np.linalg.norm(effects @ line + zero - wanted) <= limit:
                continue  # No framework stores a weight negated, so that is a mistake in the code.
            limit = 2 * np.linalg.norm(effects @ line + zero - wanted) + limit / 100
            shortest = itertools.product(roundings(line[0]), [0, *roundings(line[1])])
            fits = (x for x in shortest if np.linalg.norm(effects @ x + zero - wanted) <= limit)
            scale, offset = (int(x) if x == int(x) else x for x in next(fits, line.tolist()))
            scale, offset = recipe.scale * scale, recipe.offset * scale + offset
            yield {**recipes, slot: dataclasses.replace(recipe, scale=scale, offset=offset)}

    def from_their_input(
        self, layer: Layer, since: int, recipes: Assignment
    ) -> Iterator[tuple[Trial, Node, Match]]:
        """Tests a layer with a node before it replaced by a value before the reference's layer.

        The earliest nodes come first, so that a norm mends the residual stream that it reads.
        """
        value = self.expected(recipes, since)
        if value is None or value.size != layer.end.size:
            return
        arrays, sources = self.arrays(recipes, layer.slots), self._sources(layer)
        longer = dataclasses.replace(layer, nodes=_in_order([*sources, *layer.nodes]))
        ours = [x for x in _in_order(x.origin for x in sources) if x.comparable and x.is_float]
        theirs = self.reference.inputs_of(recipes.values(), since)
        count = 2 if layer.is_matrix else _STEPS_OF_A_NORM
        for node, their_input in itertools.product(ours[-count:], theirs[:count][::-1]):
            related = self.compare(self.pairing.array(node), their_input)
            if related is None:
                continue
            layouts = [related.layout, *self.pairing.likely_layouts(their_input, node)]
            for layout in list(dict.fromkeys(layouts))[:_LAYOUTS_TRIED]:
                given = Match(their_input, layout)
                array = self.output(longer, arrays | {node: given.array()})
                yield Trial(recipes, layer.end, self.compare(array, value)), node, given
                # A wrong activation leaves enough of a likeness to show the order of a flatten.
                if layer.is_matrix and layout == related.layout and related.correlation > _ALIKE:
                    steps = ancestors([layer.operand], lambda x: x not in sources)
                    operand = self.pairing.values.trial(steps, {node: given.array()})
                    for moved in self._reordered(layer, since, recipes, operand):
                        array = self.output(longer, self.arrays(moved) | {node: given.array()})
                        yield Trial(moved, layer.end, self.compare(array, value)), node, given


def _in_order(nodes: Iterable[Node]) -> list[Node]:
    return sorted(set(nodes), key=lambda node: node.index)


def _orders_between(ours: Array, values: Sequence[Value], tolerance: float) -> Iterator[Array]:
    """Yields the other orders in which some values have the columns of a matrix."""
    width = ours.shape[1]
    for array in [value.array for value in values if value.size == ours.size][:_STEPS_COMPARED]:
        views = [np.moveaxis(array, at, -1) for at, n in enumerate(array.shape) if n == width]
        for view in views or [array]:
            order = column_order(ours, view.reshape(-1, width), tolerance)
            if order is not None and (np.diff(order) != 1).any():
                yield order
