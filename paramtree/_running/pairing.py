"""The state of a comparison: which nodes of a port have a twin among the reference's values."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, Shape, layouts_between
from paramtree._running import rounding
from paramtree._running.capture import precision_of, read_weight
from paramtree._running.matching import Index, Match, matches
from paramtree._running.padding import Padding
from paramtree._running.program import PRODUCTS, Evaluation, Node, Program, ancestors
from paramtree._running.run import Moments, Parameter, Run, Value, as_numbers

_WORTH_A_TEST = 2000
"""While looking for twins, errors of more than this many roundings are not tested for noise."""
_FEWEST_ELEMENTS = 4
_PRODUCT = re.compile("mm$|conv|dot_general")


class Pairing:
    """Compares the nodes of a port with a reference's run, and pins those that agree.

    Args:
        program: The port.
        run: The reference's run.
        rtol: A relative error that counts as agreement even if it is more than rounding.
    """

    def __init__(self, program: Program, run: Run, rtol: float | None = None) -> None:
        self.program, self.run, self.index = program, run, Index(run)
        self.values = Evaluation()
        self.twins: dict[Node, Match] = {}
        """What each node is pinned to: its twin or, after a fault, what it should have been."""
        self.taken: dict[int, Node] = {}
        self.precision = rounding.narrowest([_precision(program, run), run.precision])
        self.tolerance = max(rounding.few_roundings(self.precision), rtol or 0)
        self.rtol = rtol
        self.padding = Padding(run)
        self._layouts: dict[tuple[Shape, Shape], Layout] = {}
        self._limits: dict[Node, float] = {}
        self._parameters: dict[Node, list[Parameter]] = {}

    def array(self, node: Node) -> Array:
        return as_numbers(self.values[node])

    def pin(self, node: Node, match: Match) -> None:
        """Makes the port go on from the reference's value."""
        self.twins[node], self.taken[match.value.index] = match, node
        self._layouts[match.value.array.shape, node.shape] = match.layout
        self.values.pin(node, match.array)

    def forget(self) -> None:
        """Drops what was computed from nodes that have since been pinned."""
        self.values.forget()
        self._limits.clear()

    def stretch(self, node: Node) -> list[Node]:
        """The nodes that lead to `node` from pinned nodes and weights, ending with itself."""
        return ancestors([node], lambda n: n in self.values.pins or n.weight is not None)

    def anchors(self, stretch: Iterable[Node]) -> list[Node]:
        """The nodes with twins that a stretch starts from."""
        nodes = list(stretch)
        found = {s for node in nodes for s in node.inputs if s in self.twins}.difference(nodes)
        return sorted(found, key=lambda node: node.index)

    def leading_to(self, value: Value) -> list[Value]:
        """The reference's side of a stretch: the values without twins that lead to `value`."""
        found, pending = {value}, [value]
        while pending:
            parents = (self.run.values[at] for at in pending.pop().parents if at not in self.taken)
            pending += (new := set(parents) - found)
            found |= new
        return [*sorted(found - {value}, key=lambda it: it.index), value]

    def closest(self, array: Array, since: int) -> list[Match]:
        """The free values that follow the one at `since` and may equal an array, closest first."""
        candidates = self.index.candidates(array, since, max(1e-3, 4 * self.tolerance))
        return matches(array, (value for value in candidates if value.index not in self.taken))

    def twin(self, node: Node, found: Sequence[Match], array: Array | None = None) -> Match | None:
        """The first of `found` that agrees with a node's array, with the error as its distance."""
        array = self.array(node) if array is None else array
        if node.op != "input" and node.size < _FEWEST_ELEMENTS:
            return None
        largest = min(rounding.LARGEST, _WORTH_A_TEST * rounding.epsilon(self.precision))
        largest = max(largest, self.tolerance)
        for match in found[:2]:
            if match.distance > 2 * largest and not self.padding.applies(node.shape):
                break
            error = self.error(array, match)
            typical = (
                0
                if self.padding.applies(node.shape)
                else max(match.distance / 4, match.typical / 2)
            )
            spread, worst = match.value.moments, max(error, typical)
            close = worst <= largest and error * spread.rms <= 0.3 * spread.deviation
            if (
                close
                and not self._skips_a_layer(node, match.value, error)
                and self.agrees(node, worst)
            ):
                return match._replace(distance=error)
        return None

    def _skips_a_layer(self, node: Node, value: Value, error: float) -> bool:
        """Whether a value is a later state of a residual stream, which only resembles the node."""
        if error <= rounding.few_roundings("float32"):
            return False
        theirs = any(it.live and _PRODUCT.search(it.op) for it in self.leading_to(value))
        return theirs and not any(it.op in PRODUCTS for it in self.stretch(node))

    def error(self, array: Any, match: Match) -> float:
        """The relative error of an array of the port, leaving out padded positions."""
        return self.padding.error(as_numbers(array), match.array(), self.tolerance)

    def agrees(self, node: Node, error: float) -> bool:
        """Whether an error in a node is no more than rounding since the last twins explains."""
        return error <= self.tolerance or (error <= rounding.LARGEST and error <= self._limit(node))

    def _limit(self, node: Node) -> float:
        if node not in self._limits:
            nodes = ancestors([node], lambda n: n in self.twins or n.weight is not None)
            self._limits[node] = self.noise_limit(nodes, self.array(node))
        return self._limits[node]

    def noise_limit(self, nodes: Sequence[Node], clean: Array) -> float:
        """The largest error that rounding in `nodes` explains in the last, which is `clean`."""
        noisy = rounding.with_noise(
            nodes, self.values.__getitem__, self.precision, self.run.precision
        )
        moved = rounding.relative_error(as_numbers(noisy), clean)
        return rounding.MARGIN * moved if math.isfinite(moved) else 0.0

    def likely_layouts(self, value: Value, node: Node) -> list[Layout]:
        """The layouts of a value for a node, starting with one that has held for these shapes."""
        shapes = value.array.shape, node.shape
        seen = [self._layouts[shapes]] if shapes in self._layouts else []
        return list(dict.fromkeys([*seen, *layouts_between(*shapes)[0]]))

    def parameters_in(self, weight: Node) -> list[Parameter]:
        """The reference's parameters that have the same elements as a weight of the port."""
        if not (weight.is_float and weight.size):
            return []
        if weight not in self._parameters:
            moments, epsilon = Moments.of(read_weight(weight)), rounding.epsilon(self.precision)
            every = self.run.parameters.values()
            self._parameters[weight] = [
                p for p in every if p.is_like(weight.size, moments, epsilon)
            ]
        return self._parameters[weight]


def _precision(program: Program, run: Run) -> str:
    """The port's narrowest dtype. That of its weights counts only if they lost digits by it."""
    working = rounding.narrowest({it.dtype.name for it in program.nodes if it.is_float and it.live})
    stored = precision_of(program)
    samples = (
        parameter.sample for parameter in run.parameters.values() if len(parameter.shape) > 1
    )
    exact = stored != working and all((it.astype(jnp.dtype(stored)) == it).all() for it in samples)
    return working if exact else stored


def weights_of(stretch: Iterable[Node]) -> list[Node]:
    """The floating-point weights that a stretch uses, in the order of their use."""
    sources = (source for node in stretch for source in node.inputs)
    return list(dict.fromkeys(s for s in sources if s.weight is not None and s.is_float))
