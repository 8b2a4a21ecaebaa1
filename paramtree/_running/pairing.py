"""The state of a comparison: which nodes of a port have a match among the reference's values."""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, layouts_between
from paramtree._core.leaves.regions import Shape
from paramtree._running import rounding, widening
from paramtree._running.arrays import (
    MASKED,
    as_computed,
    as_numbers,
    described,
    epsilon,
    is_narrow,
    narrowest,
    relative_error,
    unmasked,
    unmasked_if_real,
    widened,
)
from paramtree._running.index import Index
from paramtree._running.matching import Match, broadcasts, matches
from paramtree._running.padding import Padding
from paramtree._running.program import Evaluation, Node, Program, ancestors, stream
from paramtree._running.run import Run, Value, Window
from paramtree._running.weights import Parameters

_WORTH_A_TEST = 2000
"""While looking for matches, errors of more than this many roundings are not tested for noise."""
_AFTER_ROUNDED_WEIGHTS = 0.03
"""The same limit, as an error, where weights or constants are only known to 16 bits."""
_FEWEST_ELEMENTS = 4
_LOOKUP = 1e-3
"""Values are looked up by moments that are this close."""


class Pairing:
    """Compares the nodes of a port with a reference's run, and pins those that agree.

    Args:
        program: The port.
        run: The reference's run.
        rtol: A relative error that counts as agreement even if it is more than rounding.
        padding: The positions to leave out. By default, those of an `attention_mask`.
    """

    def __init__(
        self, program: Program, run: Run, rtol: float | None = None, padding: Padding | None = None
    ) -> None:
        self.program, self.run, self.index = program, run, Index(run)
        self.padding, self.rtol = padding or Padding(run), rtol
        self.padding.prefixes.update(_prefixes(program))
        self.parameters = Parameters(run.parameters.values())
        self.values = Evaluation()
        self.matches: dict[Node, Match] = {}
        """What each node is pinned to: its match or, after a fault, what it should have been."""
        self._taken: dict[tuple[int, Window | None], Node] = {}
        dtypes = {it.dtype for it in program.nodes if it.is_float and it.live}
        theirs = widened(np.dtype(run.precision)).name if run.widened else run.precision
        self.precision = narrowest([theirs, *(widened(dtype).name for dtype in dtypes)])
        """The dtype whose rounding is allowed for."""
        self.tolerance = max(rounding.few_roundings(self.precision), rtol or 0)
        self.inexact = widening.restore(program, run, self.values)
        self._literals = widening.Literals(program, sorted(run.constants))
        is_changed = widening.round_like(program, run) or bool(self.values.pins or self.inexact)
        self.is_widened = is_changed or any(
            is_narrow(it.dtype) and (it.live or it.computes) for it in program.nodes if it.needed
        )
        """Whether the port is computed here with other digits than when it is called."""
        self.set_aside: set[Node] = set()
        """The nodes that are pinned to their own arrays, since nothing matched for long."""
        self.proved: set[Node] = set()
        """The nodes that lead to a match, as far as a walk has noted them."""
        self.slices: dict[int, set[Window]] = collections.defaultdict(set)
        """For each value, the parts of it that nodes are pinned to."""
        self._layouts: dict[tuple[Shape, Shape], Layout] = {}
        self._limits: dict[Node, float] = {}

    def array(self, node: Node) -> Array:
        return as_numbers(self.values[node])

    def node_with(self, value: Value, window: Window | None = None) -> Node | None:
        """The first node that was pinned to a value, or to its slice at a window."""
        whole = self._taken.get((value.index, None))
        return whole or self._taken.get((value.index, value.window or window))

    def pin(self, node: Node, match: Match) -> None:
        """Makes the port go on from the reference's value, but for its own masks and padding."""
        own, lowest = self.array(node), None
        if node.is_float and match.value.moments.low < 0 and own.min() < MASKED:
            lowest = own.min()
        kept = self._padded(node, match, has_mask=lowest is not None)
        # Trained models have a few activations as low as a mask, on which the two then agree.
        if lowest is not None and math.isclose(lowest, match.array().min(), rel_tol=_LOOKUP):
            lowest = None
        elements = np.empty(0) if kept is None else own[kept]
        make = functools.partial(_pinned, match, node.dtype, lowest, kept, elements)
        self.matches[node] = match
        if match.value.index >= 0:
            self._taken.setdefault((match.value.index, match.value.window), node)
        self._layouts[match.value.shape, node.shape] = match.layout
        if node.live and match.value.window:
            self.slices[match.value.index].add(match.value.window)
        self.set_aside.discard(node)
        self.values.pin(node, make)

    def _padded(self, node: Node, match: Match, *, has_mask: bool) -> Array | None:
        """The padded elements of a node, if it differs from its match in those alone."""
        is_match = node.is_float and match.distance <= rounding.LARGEST
        if not (is_match and self.padding.may_apply(node.shape)):
            return None
        own, expected = unmasked(self.array(node)), unmasked(match.array())
        error = relative_error(own, expected)
        if error <= max(self.tolerance, 3 * match.distance):
            return None
        explained = self.padding.explaining(own, expected, error, has_mask=has_mask)
        return np.broadcast_to(~explained[0], node.shape) if explained else None

    def put_aside(self, node: Node) -> None:
        """Pins a node to its own array, so that segments start there."""
        self.set_aside.add(node)
        self.values.pin(node, functools.partial(np.asarray, self.array(node)))

    def forget(self) -> None:
        """Drops what was computed from nodes that have since been pinned."""
        self.values.forget()
        self._limits.clear()

    def segment(self, node: Node, *, whole: bool = False) -> list[Node]:
        """The nodes that lead to `node` from pinned nodes and weights, ending with itself.

        A `whole` one goes back through the nodes that were put aside. To the rest of a model, what
        an optimizer has updated is a weight.
        """

        def is_start(it: Node) -> bool:
            if it.weight is not None or (it.phase == "update" and node.phase != "update"):
                return True
            return it in self.values.pins and not (whole and it in self.set_aside)

        return ancestors([node], is_start)

    def anchors(self, segment: Iterable[Node]) -> list[Node]:
        """The nodes with matches that a segment starts from."""
        nodes = list(segment)
        found = {s for node in nodes for s in node.inputs if s in self.matches}.difference(nodes)
        return sorted(found, key=lambda node: node.index)

    def since(self, segment: Iterable[Node]) -> int:
        """The latest of the reference's values that a segment starts from, or -1."""
        live = (it for it in self.anchors(segment) if it.live)
        return max((self.matches[it].value.index for it in live), default=-1)

    def window_of(self, anchors: Sequence[Node]) -> Window | None:
        """The positions that a segment works on: those of its latest anchor that is a slice.

        A table counts only if there is no other, since one for wrong positions has a match too.
        """
        live = sorted((it for it in anchors if it.live), key=lambda it: not it.is_table)
        windows = [self.matches[it].value.window for it in live]
        return next((it for it in reversed(windows) if it), None)

    def leading_to(self, value: Value) -> list[Value]:
        """The reference's side of a segment: the values without matches that lead to `value`."""
        found, pending = {}, [value]
        while pending:
            for parent in (self.run.values[at] for at in pending.pop().parents):
                is_weight = parent.phase == "update" and value.phase != "update"
                is_matched_in_parts = self.slices.get(parent.index) and not value.window
                is_matched = is_matched_in_parts or self.node_with(parent, value.window)
                if not (parent.index in found or is_weight or is_matched):
                    found[parent.index] = parent
                    pending.append(parent)
        return [*(found[at] for at in sorted(found)), value]

    def closest(
        self, array: Array, since: int | None, likely: Iterable[Value] = (), *, hard: bool = True
    ) -> list[Match]:
        """The values that may equal an array, closest first.

        `since` is the latest value that the array follows from: -1 for none, or None if the array
        does not depend on the inputs. Without looking `hard`, only its moments are looked up.
        That is also enough if one of the `likely` values equals it.
        """
        seen, moments = described(array)
        within, size = max(_LOOKUP, 4 * self.tolerance), array.size
        if not moments.is_informative:
            inputs = self.run.given.values() if since == -1 else []
            return matches(seen, [it for it in inputs if it.size == size])
        alike = self.index.alike(moments, within)
        values = [it for it in alike if it.size == size]
        if since is None or moments.high in (0, 1):  # A table or a mask may be there in copies.
            values += [new for it in alike for new in broadcasts(it, array.shape)]
        found = matches(seen, values)
        if hard and not self._has_equal(found):
            found = [it for it in matches(seen, likely) if self._has_equal([it])] + found
        if hard and not self._has_equal(found):
            rms = None if self.padding.may_apply(array.shape) else moments.rms
            more = [it for it in self.index.resembling(since, size, rms) if it not in values]
            if array.shape[-1:] != (1,):
                within = max(within, *self.inexact.values(), 0)
                more += self.index.slices(since, size, moments, within, in_steps=bool(self.slices))
            for window in self.padding.prefills(array.shape):  # Padding spoils its moments.
                more += self.index.at_window(since, size, window)
            found += matches(seen, more)
        return sorted(found, key=functools.partial(self._rank, since))

    def _has_equal(self, found: Sequence[Match]) -> bool:
        return bool(found) and found[0].distance <= 4 * self.tolerance

    def _rank(self, since: int | None, match: Match) -> tuple[float, bool, int]:
        """Of values that are as close, the first free one after `since` is the likeliest."""
        error, at = max(match.distance, match.typical), match.value.index
        is_used = bool(self.node_with(match.value)) or (since is not None and at <= since)
        return max(error, self.tolerance / 4), is_used, at

    def match(self, node: Node, found: Sequence[Match]) -> Match | None:
        """The first of `found` that agrees with a node's array, with the error as its distance."""
        if node.op != "input" and node.size < _FEWEST_ELEMENTS:
            return None
        largest = min(rounding.LARGEST, _WORTH_A_TEST * epsilon(self.precision))
        largest = max(largest, self.tolerance)
        if self.inexact or self._literals:
            largest = max(largest, _AFTER_ROUNDED_WEIGHTS)
        if node.phase == "update":  # A loose match would hide a small term of the update.
            largest = 4 * self.tolerance
        is_padded = self.padding.may_apply(node.shape)
        for match in found[:2]:
            if match.distance > 2 * largest and not is_padded:
                break
            error = self.error_at(node, match)
            if not node.is_float:
                if error == 0:
                    return match._replace(distance=0.0)
                continue
            worst = error if is_padded else max(error, match.distance / 4, match.typical / 2)
            spread = match.value.moments
            if worst <= self.tolerance:
                return match._replace(distance=error)
            # A value that is far from zero resembles any other with the same mean.
            is_distinct = error * spread.rms <= 0.3 * spread.deviation
            if worst <= largest and is_distinct and not self.node_with(match.value):
                if self.agrees(node, worst):
                    return match._replace(distance=error)
                if self.fit_literals(node, match):
                    return match._replace(distance=self.error_at(node, match))
        return None

    def fit_literals(self, node: Node, match: Match) -> bool:
        """Whether a node agrees once the narrow constants in its segment have all their digits."""
        if not (self._literals and node.is_float):
            return False
        nodes = self.segment(node, whole=True)
        limit = max(4 * self.tolerance, self._limit(node))
        if not self._literals.fit(self.values, nodes, match.array(), limit):
            return False
        for stale in self.set_aside.intersection(nodes):
            self.set_aside.remove(stale)
            del self.values.pins[stale]
        self.forget()
        return True

    def error(self, array: Any, match: Match) -> float:
        """The relative error of an array of the port, leaving out masks and padded positions."""
        array, expected = match.zeroed(as_numbers(array)), match.zeroed(match.array())
        error = relative_error(array, expected)
        if error <= self.tolerance or array.dtype.kind == "c":
            return error
        if match.value.window and array.any():  # A cache has zeros where it has not been filled.
            filled = np.flatnonzero(array.reshape(-1, array.shape[-1]).any(0))[-1] + 1
            if array.shape[-1] == match.value.window.length:
                filled = max(filled, match.value.window.stop)
            array, expected = array[..., :filled], expected[..., :filled]
            error = relative_error(array, expected)
        if array.dtype.kind != "f":
            return error
        has_mask = min(array.min(), expected.min()) < MASKED
        if has_mask:
            array, expected = unmasked(array), unmasked(expected)
            error = relative_error(array, expected)
        if error <= self.tolerance:
            return error
        explained = self.padding.explaining(array, expected, error, has_mask=has_mask)
        return explained[1] if explained else error

    def error_at(self, node: Node, match: Match) -> float:
        """The error of a node's present array."""
        return self.error(self.values[node], match)

    def agrees(self, node: Node, error: float) -> bool:
        """Whether an error in a node is no more than rounding since the last matches explains."""
        if not node.is_float and node.dtype.kind != "c":
            return error == 0
        return error <= self.tolerance or (error <= rounding.LARGEST and error <= self._limit(node))

    def _limit(self, node: Node) -> float:
        if node not in self._limits:
            nodes = self.segment(node, whole=True)
            arrays = stream(nodes, self.values.__getitem__, self.with_noise)
            noisy = next(array for it, array in arrays if it is node)
            moved = relative_error(unmasked_if_real(noisy), unmasked_if_real(self.values[node]))
            self._limits[node] = rounding.MARGIN * moved if math.isfinite(moved) else 0.0
        return self._limits[node]

    def with_noise(self, node: Node, array: Any) -> Any:
        """A node's array with noise of the size of its rounding."""
        inexact = {} if node in self.matches else self.inexact
        return rounding.with_noise(self.precision, inexact, node, array)

    def likely_layouts(self, value: Value, node: Node) -> list[Layout]:
        """The layouts of a value for a node, starting with one that has held for these shapes."""
        shapes = value.shape, node.shape
        seen = [self._layouts[shapes]] if shapes in self._layouts else []
        return list(dict.fromkeys([*seen, *layouts_between(*shapes)[0]]))


def _prefixes(program: Program) -> Iterator[int]:
    """Yields the length of each start of a sequence that the port cuts from an input."""
    for node in program.inputs.values():
        for part in node.users:
            is_start = part.op == "slice" and not any(part.eqn.params["start_indices"])
            if is_start and len(part.shape) > 1 and part.shape[1] > 1:
                yield part.shape[1]


def _pinned(match: Match, dtype: Any, lowest: Any, kept: Array | None, elements: Array) -> Array:
    array = match.array()
    if lowest is not None:
        array = np.where(array < MASKED, lowest, array)
    if kept is not None:
        array = array.copy()
        array[kept] = elements
    return as_computed(array, dtype)
