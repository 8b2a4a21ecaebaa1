"""Pairs what a port gives with what its reference does. Nothing is left out by a guess."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from paramtree._core.errors import UsageError
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, sample_positions
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.folding import fold
from paramtree._core.names.names import and_more, family_of, prefixes, quoted, split_last
from paramtree._core.names.patterns import Patterns, select
from paramtree._running.arrays import (
    as_numbers,
    elements_at,
    epsilon,
    is_float,
    norm,
    relative_error,
    unmasked,
)
from paramtree._running.matching import CLOSE, Match, matches
from paramtree._running.padding import Padding
from paramtree._running.program import Node, Program, of_kind
from paramtree._running.run import Held, Run, Value
from paramtree._running.weights import Parameters, read_weight
from paramtree._verify import held as by_weight
from paramtree._verify.caches import CACHE, are_opposites, misplaced, with_room
from paramtree._verify.output import REAL_CHANGE, Output, Paired, Unpaired, to_paste

_SAME_NUMBER = 1e-5
"""How far apart two floats may be, and still be the same but for float32's rounding."""


def pair_results(
    real: Mapping[str, Any], program: Program | None, run: Run, ignore: Patterns, padding: Padding
) -> Paired:
    """Pairs the results of a real call, which are named by kind, with those of the reference."""
    names = {name.partition("/")[2] for name in real}
    names |= {*run.outputs, *run.numbers, *(it.name for it in run.held)}
    # A weight's name is known before its gradient is taken.
    names |= {*run.parameters, *(f"input/{name}" for name in run.inputs)}
    if program:
        names |= {it.weight for it in program.weights if it.weight}
        names |= {f"input/{name}" for name in program.inputs}
    paired = _Pairs(real, program, run, padding, _ignored(names, ignore)).pair()
    is_padded = any(it.match.counted is not None for it in paired.outputs)
    if padding.is_given and paired.outputs and not is_padded:
        shapes = and_more([str(list(it.match.layout.shape)) for it in paired.outputs])
        own = list(np.asarray(padding.real).shape)
        raise UsageError(
            f"padding has the shape {own}, which no output starts with: they are {shapes}. "
            "Pass a mask over the outputs' leading axes."
        )
    return paired


def _ignored(names: set[str], ignore: Patterns) -> set[str]:
    """The names that a pattern matches, or that are inside an output which it matches."""
    if ignore is None or (isinstance(ignore, list | tuple) and not ignore):
        return set()
    chosen = select(names.union(*map(prefixes, names)), ignore)
    return {name for name in names if not chosen.isdisjoint([name, *prefixes(name)])}


class _Pairs:
    """Takes results out of `_ours` and `_theirs` as it pairs them."""

    def __init__(
        self,
        real: Mapping[str, Any],
        program: Program | None,
        run: Run,
        padding: Padding,
        left_out: set[str],
    ) -> None:
        self._ours = {name: it for name, it in real.items() if not name.startswith("number/")}
        self._numbers, self._held = of_kind("number", real), list(run.held)
        self._theirs = {name: it for name, it in run.outputs.items() if name not in left_out}
        self._program, self._run, self._padding = program, run, padding
        self._nodes: Mapping[str, Node] = program.results if program else {}
        self._paired, self._left_out = Paired(), left_out
        self._hidden_changes: list[str] = []
        self._swapped: dict[str, str] = {}

    def pair(self) -> Paired:
        if self._program:
            self._paired, self._held = by_weight.pair(
                self._program, self._ours, self._run, self._left_out
            )
        self._held = [it for it in self._held if it.name not in self._left_out]
        for name in [it for it in self._ours if it.partition("/")[2] in self._left_out]:
            del self._ours[name]
        self._python_numbers()
        self._by_name()
        self._by_value()
        self._note_other_names()
        self._check_caches()
        self._only_ours()
        self._only_theirs()
        return self._paired

    def _note_other_names(self) -> None:
        """Says which outputs were paired by value, where there was a choice."""
        outputs = [it for it in self._paired.outputs if it.kind == "output"]
        renamed = [it for it in outputs if it.reference_name not in (it.name, None)]
        pairs = [
            f"{it.name} = {it.reference_name}"
            for it in renamed
            if not CACHE.search(it.reference_name or "")
        ]
        if len(pairs) > 1:
            self._paired.notes.append(f"Outputs were paired by their values: {and_more(pairs)}.")

    def _check_caches(self) -> None:
        """Judges the parts of a cache that have the right values in the wrong place."""
        if self._swapped:
            names = [name.partition("/")[2] for name in self._swapped]
            other = next(iter(self._swapped.values()))
            text = f"The port's '{names[0]}' holds the reference's '{other}'."
            self._paired.fail_unless_ignored(text, names)
        elif self._program:
            caches = [it for it in self._paired.outputs if CACHE.search(it.reference_name or "")]
            self._paired.doubts += misplaced(self._program, caches)

    def _python_numbers(self) -> None:
        """Compares each Python number with the number that the other side returns in its place."""
        ours, theirs = of_kind("output", self._ours) | self._numbers, self._run.numbers
        their_names = [*theirs, *self._theirs]
        for name in dict.fromkeys([*self._numbers, *theirs]):
            value = self._theirs.get(name)
            expected = value.array.item() if value and value.size == 1 else theirs.get(name)
            is_pair = name in ours and ours[name].size == 1 and name not in self._left_out
            if expected is None or not is_pair:
                continue
            is_named = not split_last(name)[1].isdigit() and _has_a_name(name)
            if not is_named and _keys_beside(name, ours) != _keys_beside(name, their_names):
                continue
            self._ours.pop(f"output/{name}", None)
            self._theirs.pop(name, None)
            own, dtype = ours[name].item(), ours[name].dtype
            is_rounded = is_float(dtype) and isinstance(expected, float)
            rounding = max(epsilon(dtype), _SAME_NUMBER) if is_rounded else 0
            if not np.isclose(own, expected, rounding, 0, equal_nan=True):
                text = f"The port's '{name}' is {own:.9g}, and the reference's {expected:.9g}."
                self._paired.fail_unless_ignored(text, [name])

    def _by_name(self) -> None:
        """Pairs outputs of the same name. Positions are names only if both sides have the same."""
        names = {name.removeprefix("output/") for name in self._ours if name.startswith("output/")}
        same_structure = names == set(self._theirs)
        for name in [it for it in self._theirs if it in names]:
            if same_structure or _has_a_name(name):
                value, array = self._theirs[name], self._ours[f"output/{name}"]
                found = self._laid_out(array, name, value)
                if found:
                    self._add(f"output/{name}", found, name)
                    del self._theirs[name]
                elif not CACHE.search(name):
                    self._other_shape(f"output/{name}", name)

    def _by_value(self) -> None:
        """Pairs the closest first, so that what is left over has the reference's to differ from."""
        offers: list[tuple[str, Value, Held | None]] = [(*it, None) for it in self._theirs.items()]
        offers += [(it.name, by_weight.new_value(it), it) for it in self._held]
        options = []
        for name, array in self._ours.items():
            for at, (other, value, held) in enumerate(offers):
                is_free = held is not None or bool(CACHE.search(other))
                found = self._laid_out(array, other, value, any_layout=is_free)
                if found and self._may_pair(name, other, found, held):
                    options.append((min(found.distance, 1) - found.correlation, name, at, found))
        used = set()
        for _, name, at, found in sorted(options, key=lambda option: option[0]):
            if name in self._ours and at not in used:
                used.add(at)
                other, _, held = offers[at]
                if held and held.kind == "change":
                    self._check_change(name, found, held)
                if (held or CACHE.search(other)) and are_opposites(name, other):
                    self._swapped[name] = other
                self._add(name, found, None if held else other)
        if self._hidden_changes:
            self._paired.doubts.append(
                f"The new values of {quoted(self._hidden_changes)} agree, but not closely enough "
                "to show that their updates do. Use a larger learning rate, or a step that JAX can "
                "trace and that adds an update to each weight."
            )
        for name in list(self._ours):
            free = [(at, it) for at, it in enumerate(offers) if at not in used]
            caches = {at: value for at, (other, value, _) in free if CACHE.search(other)}
            for at in self._stacked(name, caches, 1) or self._stacked(name, caches, 2):
                used.add(at)
                if are_opposites(name, offers[at][0]):
                    self._swapped.setdefault(name, offers[at][0])
        left = [offer for at, offer in enumerate(offers) if at not in used]
        self._theirs = {name: value for name, value, held in left if not held}
        self._held = [held for *_, held in left if held]

    def _may_pair(self, name: str, other: str, found: Match, held: Held | None) -> bool:
        """Whether a result stands for the reference's `other`, even if their values differ."""
        is_cache = bool(CACHE.search(other))
        if (held or is_cache) and are_opposites(name, other) and found.distance >= CLOSE:
            return False
        is_alike = split_last(name)[1] == split_last(other)[1] and not name[-1].isdigit()
        if is_alike or _may_be(found):
            return True
        is_number = found.value.size == 1
        # A number in a cache may be anything, such as the width of its window.
        if held is None and name.startswith("output/") and not (is_cache and is_number):
            return True
        if is_number and not is_float(found.value.array.dtype):  # Counters go by their names.
            return False
        # State that is unlike the reference's is wrong, and no other state.
        is_state = held.kind in ("change", "state") if held else is_cache
        return is_state and self._is_state(name)

    def _check_change(self, name: str, new: Match, held: Held) -> None:
        """Notes a new weight that is compared as a whole, if that could hide a wrong update."""
        program = self._program
        if program and (name in program.changes or program.results[name].phase != "update"):
            return  # The walk judges these.
        own, expected, change = self._ours[name], new.array(), norm(held.value.array)
        rounding = 2 * epsilon(own.dtype) * norm(expected) if is_float(own.dtype) else 0
        distance = norm(as_numbers(own) - expected)
        if distance > rounding + REAL_CHANGE * change or rounding > CLOSE * change > 0:
            self._hidden_changes.append(held.name)

    def _stacked(self, name: str, caches: Mapping[int, Value], axes: int) -> list[int]:
        """Pairs a cache that is stacked along its first `axes` with the reference's parts."""
        array, parts, used = self._ours[name], [], []
        if not caches or array.ndim < axes + 2:
            return []
        for layer in as_numbers(array).reshape(-1, *array.shape[axes:]):
            free = {at: it for at, it in caches.items() if at not in used}
            found = {at: self._laid_out(layer, "", it, any_layout=True) for at, it in free.items()}
            close = {at: it for at, it in found.items() if it and it.distance < 1}
            if not close:
                return []
            used.append(min(close, key=lambda at: close[at].distance))
            parts.append(close[used[-1]])
        stack = np.stack([it.array() for it in parts]).reshape(array.shape)
        match = by_weight.joined([it.value for it in parts], lambda: stack, stack.shape)
        self._add(name, match, None)
        return used

    def _laid_out(
        self, array: Any, name: str, value: Value, any_layout: bool = False
    ) -> Match | None:
        """A value of the reference in the best of the layouts that an output may have."""
        if any_layout or CACHE.search(name):
            if array.size > value.size and array.ndim > 1:
                return with_room(as_numbers(array), value, self._run)
            return matches(_real(array), [value])[0] if array.size == value.size else None
        layouts = self._layouts(value.shape, array.shape)
        if not layouts:
            return None
        own, theirs = _real(array), _real(value.array)
        at = sample_positions(own.size)
        errors = [
            relative_error(elements_at(own, at), elements_at(it.apply(theirs), at))
            for it in layouts
        ]
        best = int(np.argmin(errors)) if min(errors) < 1 else 0
        return Match(value, layouts[best], errors[best])

    def _layouts(self, theirs: Shape, ours: Shape) -> list[Layout]:
        """The layouts that are forgiven: axes of length 1, and a true change of channel axis."""
        found = []
        if _squeezed(theirs) == _squeezed(ours):
            found.append(Layout.reshaping(theirs)._replace(shape=ours))
        for order in _channel_moves(theirs, ours):
            layout = Layout.of_axes((1,) * (len(order) - len(theirs)) + theirs, order)
            # Equal shapes, or a sequence's, may as well be a transpose that was forgotten.
            is_doubtful = bool(found) or len(order) == 3
            if not is_doubtful or self._moves_channels(order, by_convolution=not found):
                found.append(layout._replace(shape=ours))
        return found

    def _moves_channels(self, order: tuple[int, ...], *, by_convolution: bool) -> bool:
        """Whether the port is seen to have its channels where `order` puts the reference's."""
        if self._program is None:
            return False
        inputs = [it for it in self._program.inputs.values() if it.has_numbers]
        for node, value in itertools.product(inputs, self._run.given.values()):
            for move in _channel_moves(value.shape, node.shape):
                own = read_weight(node)
                moved = value.array.reshape(-1, *value.shape[1 - len(move) :]).transpose(move)
                is_moved = relative_error(own, moved.reshape(own.shape)) < CLOSE
                is_same = own.shape == value.shape and relative_error(own, value.array) < CLOSE
                if is_moved and not is_same and (move[-1] == 1) == (order[-1] == 1):
                    return True
        return by_convolution and any(it.op == "conv_general_dilated" for it in self._program.nodes)

    def _add(self, name: str, match: Match, reference_name: str | None) -> None:
        array = self._ours.pop(name)
        kind, _, short = name.partition("/")
        if kind == "output":
            match = match._replace(counted=self._padding.over_output(short, array.shape))
        change = self._program.changes.get(name) if self._program else None
        if change:
            before = read_weight(change.before)
            moved = Match.of(match.value.with_array(match.array() - before))
            output = Output(short, "change", change.node, array, moved, change.before, False)
        else:
            output = Output(short, kind, self._nodes.get(name), array, match)
        output.reference_name = reference_name
        self._paired.outputs.append(output)

    def _other_shape(self, name: str, other: str) -> None:
        shapes = list(self._ours.pop(name).shape), list(self._theirs[other].shape)
        what = f"'{other}'" if other else "output"
        text = f"The port's {what} has the shape {shapes[0]}, and the reference's {shapes[1]}."
        self._paired.unpaired.append(Unpaired(text, self._nodes.get(name), self._theirs.pop(other)))

    def _only_ours(self) -> None:
        outputs = [name for name in self._ours if name.startswith("output/")]
        if self._run.held:
            outputs = [name for name in outputs if not self._is_bookkeeping(name)]
        others = [name for name in self._theirs if not CACHE.search(name)]
        if len(outputs) == 1 and others and not self._paired.outputs:
            name = outputs.pop()
            alike = [it for it in others if len(self._theirs[it].shape) == self._ours[name].ndim]
            self._other_shape(name, (alike or others)[0])
            self._theirs.clear()
        if outputs:
            shapes = {name.removeprefix("output/"): self._ours[name].shape for name in outputs}
            self._paired.fail_unless_ignored(f"Only the port returns {_listed(shapes)}.", shapes)
        changed = [name for name in self._ours if self._overwrites_a_weight(name)]
        if changed:
            names = [name.partition("/")[2] for name in changed]
            text = f"The port changes {quoted(names)}, and the reference does not."
            self._paired.fail_unless_ignored(text, names)
        rest = [name for name in self._ours if name not in (*outputs, *changed)]
        shapes = {name.partition("/")[2]: self._ours[name].shape for name in rest}
        theirs = [it.name for it in self._held if it.kind == "state" and it.value.live]
        theirs += filter(CACHE.search, self._theirs)
        live = [name.partition("/")[2] for name in rest if self._is_state(name)]
        if live and theirs:
            self._paired.doubts.append(
                f"The port's {quoted(live)} could not be compared with the reference's "
                f"{quoted(theirs)}. To leave it out, pass {to_paste(live)}."
            )
        elif shapes:
            self._paired.notes.append(f"Only the port keeps {_listed(shapes)}.")

    def _overwrites_a_weight(self, name: str) -> bool:
        """Whether a result takes the place of a weight that the reference leaves as it is."""
        old = self._program.replaced.get(name) if self._program else None
        if old is None or old.shape != self._ours[name].shape:
            return False
        weights = Parameters(self._run.parameters.values()).like(old)
        changed = {it.weight.name for it in self._run.held if it.weight and it.kind == "change"}
        is_known = any(it.moments.is_informative for it in weights)
        if not is_known or any(it.name in changed for it in weights):
            return False
        return relative_error(as_numbers(self._ours[name]), read_weight(old)) > _SAME_NUMBER

    def _is_state(self, name: str) -> bool:
        """Whether a result follows from the inputs, and is not an optimizer's own."""
        node = self._nodes.get(name)
        return node is not None and node.live and node.phase != "update"

    def _is_bookkeeping(self, name: str) -> bool:
        """Whether a training step's result is a counter, a setting or a weight that it hands on."""
        node = self._nodes.get(name)
        if node is None:
            return False
        if node.origin.op == "weight":
            return bool(Parameters(self._run.parameters.values()).like(node.origin))
        return node.size == 1 and (not node.live or (node.phase == "update" and not node.is_float))

    def _only_theirs(self) -> None:
        paired = self._paired
        shapes = {name: value.shape for name, value in self._theirs.items()}
        used = self._needs(it.match.value for it in paired.outputs) if shapes else set()
        unused = {name: self._unused_weights(value, used) for name, value in self._theirs.items()}
        is_opaque = all(it.op == "input" for it in self._run.values) and not self._run.widened
        missing = [name for name in shapes if unused[name] or is_opaque]
        if missing:
            needs = f", which needs {quoted(unused[missing[0]])}" if unused[missing[0]] else ""
            listed = _listed({name: shapes.pop(name) for name in missing})
            text = (
                f"Only the reference returns {listed}{needs}. "
                f"If the port is meant to lack that, pass {to_paste(missing)}."
            )
            paired.unpaired.append(Unpaired(text))
        if shapes:
            paired.notes.append(f"Only the reference returns {_listed(shapes)}.")
        moments = {it.kind for it in self._held if it.weight} - {"change", "gradient"}
        if moments and not any(it.earlier for it in self._run.held):
            paired.notes.append(
                f"The reference's {quoted(sorted(moments))} was not compared, and one step hides "
                "a wrong momentum or beta. Return the optimizer's state, or verify two steps."
            )
        scalars = [it for it in self._program.weights if it.size == 1] if self._program else []
        counters = {split_last(it.weight)[1] for it in scalars if it.weight and not it.is_float}
        names = [
            it.name for it in self._held if _is_required(it) or split_last(it.name)[1] in counters
        ]
        if names:
            text = f"The reference changes {quoted(names)}, and the port gives no new version."
            has_weight = any(it.kind == "change" for it in self._held if it.name in names)
            if has_weight and any(it.kind == "change" for it in paired.outputs):
                paired.fail_unless_ignored(text, names)
            else:
                paired.doubts.append(f"{text} Return its new state, or pass {to_paste(names)}.")

    def _unused_weights(self, value: Value, used: set[str]) -> list[str]:
        """The parameters that an output of the reference needs, and that the port does not use."""
        names = self._needs([value]) - used
        parameters = Parameters(self._run.parameters[name] for name in names)
        weights = self._program.weights if self._program else []
        for weight in weights:
            if weight.needed:
                found = {it.name for it in parameters.like(weight)}
                # Ones and zeros are in any model, and in a head that has not been trained.
                names -= {it for it in found if self._run.parameters[it].moments.is_informative}
        return sorted(names, key=family_of)

    def _needs(self, values: Iterable[Value]) -> set[str]:
        pending, seen, names = list(values), set[int](), set[str]()
        while pending:
            value = pending.pop()
            names.update(value.parameters)
            pending += [self._run.values[at] for at in value.parents if at not in seen]
            seen.update(value.parents)
        return names


def _is_required(held: Held) -> bool:
    """Whether a port must have a version of something that the reference changes."""
    if held.kind == "change" and held.value.live:
        return True
    return held.lasts and not CACHE.search(held.name)


def _may_be(found: Match) -> bool:
    """Whether some state is a version of the reference's, right or wrong."""
    return found.distance < CLOSE or (found.correlation > 0.9 and found.value.size > 3)


def _channel_moves(theirs: Shape, ours: Shape) -> list[tuple[int, ...]]:
    """The moves of the second axis to the end, or back, that make one shape the other."""
    rank = max(len(theirs), len(ours))
    if rank < 3 or math.prod(theirs) != math.prod(ours):
        return []
    theirs, ours = ((1,) * (rank - len(shape)) + shape for shape in (theirs, ours))
    orders = dict.fromkeys([(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))])
    return [order for order in orders if tuple(theirs[axis] for axis in order) == ours]


def _keys_beside(name: str, names: Iterable[str]) -> set[tuple[str, ...]]:
    """The keys of each container on the way to an output, which say what its position means."""
    own, found = name.split("/"), set[tuple[str, ...]]()
    for keys in (it.split("/") for it in names):
        depths = (at for at in range(min(len(own), len(keys))) if keys[:at] == own[:at])
        found.update(tuple(keys[: at + 1]) for at in depths)
    return found


def _has_a_name(name: str) -> bool:
    """Whether an output is told by a name, and not by its position."""
    return bool(re.search(r"\D", name.partition("/")[0]))


def _real(array: Any) -> Array:
    return unmasked(as_numbers(array).real)


def _squeezed(shape: Shape) -> list[int]:
    return [length for length in shape if length != 1]


def _listed(shapes: Mapping[str, Shape]) -> str:
    folds = fold(shapes)
    return and_more([f"{it.label or 'an array'} {list(shapes[it.names[0]])}" for it in folds])
