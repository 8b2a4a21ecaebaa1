"""Causes in a port that works on a few positions at a time: a wrong index, or an old cache."""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import as_numbers
from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import WRITING, Node, ancestors, descendants
from paramtree._running.run import Window
from paramtree._verify.causes.case import Case, Cause, with_operand

_MOST_INDICES = 24
_MOST_LAYERS = 128
_NODES_AHEAD = 200
_PRODUCTS_OF_ATTENTION = 2


class Shift(NamedTuple):
    """Some equal integers of a step, and how far to move them."""

    group: Sequence[Node]
    by: int


class Gain(NamedTuple):
    """A node that has a match after a shift, and how many products lie between the two."""

    node: Node
    match: Match
    products: int


class Shifts:
    """The ways in which the positions behind a node may be off: by one, or by the step's start.

    There are none unless the node works on a slice, or the port fills a cache.
    """

    def __init__(self, pairing: Pairing, node: Node, window: Window | None) -> None:
        self._pairing, self._node, self._window = pairing, node, window

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """What must be computed anew after a shift."""
        pins = self._pairing.values.pins

        def is_start(it: Node) -> bool:
            # A table for the wrong positions has a match too, so this goes back through it.
            return it.weight is not None or (it in pins and not it.is_table)

        return ancestors([self._node], is_start)

    def __iter__(self) -> Iterator[Shift]:
        if not (self._window or self._pairing.program.fills_a_cache):
            return
        for group in self._indices():
            first = int(self._pairing.array(group[0]).flat[0])
            to_start = self._window.start - first if self._window else 0
            yield from (Shift(group, by) for by in dict.fromkeys([to_start, -1, 1]) if by)

    def changes(self, shift: Shift) -> dict[Node, Array]:
        return dict.fromkeys(shift.group, self._pairing.array(shift.group[0]) + shift.by)

    def gains(self, shift: Shift, nodes: Iterable[Node]) -> Iterator[Gain]:
        """Yields those of some nodes, up to attention's result, that a shift gives a match."""
        pairing, arrays = self._pairing, self.changes(shift)
        products = dict.fromkeys(arrays, 0)
        for node in nodes:
            before = [products[source] for source in node.inputs if source in arrays]
            if not before or node in arrays:
                continue
            products[node] = max(before) + (node.is_product and not node.is_table)
            if products[node] > _PRODUCTS_OF_ATTENTION:
                return
            operands = (arrays[s] if s in arrays else pairing.values[s] for s in node.inputs)
            arrays[node] = node.compute(*operands)
            if node.comparable and node.is_float and not node.is_table:
                match = self._new_match(node, as_numbers(arrays[node]))
                if match:
                    yield Gain(node, match, products[node])

    def _new_match(self, node: Node, array: Array) -> Match | None:
        """A free value of this step that equals a node's new array, and not its old one."""
        pairing, limit = self._pairing, 4 * self._pairing.tolerance
        for match in pairing.closest(array, pairing.since(pairing.segment(node)))[:1]:
            is_this_step = not self._window or match.value.window in (None, self._window)
            is_new = pairing.error(array, match) <= limit < pairing.error_at(node, match) / 20
            if is_this_step and is_new and not pairing.node_with(match.value):
                return match
        return None

    def _indices(self) -> list[Sequence[Node]]:
        """The integers that may be a step's positions, the latest first.

        A number of Python's is a new literal wherever it is used, so equal ones also form a group.
        """
        length = self._window.stop - self._window.start if self._window else 1
        found = [
            it
            for it in reversed(self.nodes)
            if it.has_numbers and it.dtype.kind in "iu" and it.is_table and not it.rearranges
            if it.size == 1 or it.size % length == 0
        ]
        literals: dict[object, dict[object, Node]] = collections.defaultdict(dict)
        for node in found:
            if not node.inputs and not node.shape:
                number, user = int(self._pairing.array(node)), node.users[0]
                for kind in (number, (number, user.op)):
                    literals[kind].setdefault((user.site, user.op, user.inputs.index(node)), node)
        groups = dict.fromkeys(tuple(uses.values()) for uses in literals.values())
        whole = [it for it in found if it.comparable]  # Not what a library makes of an index.
        return [*([it] for it in whole[:_MOST_INDICES]), *list(groups)[:_MOST_INDICES]]


def other_position(case: Case) -> Cause | None:
    """Positions that are off by one, or that do not start where the step's inputs do."""
    pairing = case.pairing
    window = pairing.window_of(case.anchors) or case.match.value.window
    shifts = Shifts(pairing, case.node, window)
    mending = [it for it in shifts if case.mended_by(shifts.changes(it), shifts.nodes)]
    if not mending:
        return None

    def later_matches(shift: Shift) -> int:
        later = descendants(shift.group, lambda it: it.index < case.node.index + _NODES_AHEAD)
        return sum(1 for _ in shifts.gains(shift, later))

    if len(mending) > 1:  # Positions may go into a mask too, which only some of these mend.
        mending.sort(key=later_matches, reverse=True)
    # A literal has no line of its own.
    places = [it if it.site else it.users[0] for shift in mending for it in shift.group]
    (index, *_), by = mending[0]
    old = int(pairing.array(index).flat[0])
    new = old + by
    has = f"the index {old}" if index.size == 1 else f"indices from {old}"
    if window and new == window.start:
        text = f"The port is at position {new} of its input, but has {has}. With {new}, it agrees."
        places = [*out_of_turn(pairing, case.anchors), *places]
    else:
        text = f"The port has {has}, and needs {new} there to agree."
    return Cause(text, places[0], kind="position", others=places[1:])


def out_of_turn(pairing: Pairing, anchors: Sequence[Node]) -> list[Node]:
    """The node that takes a step's part of the input, if that skips or repeats positions."""
    window = pairing.window_of(anchors)
    if window is None:
        return []
    while True:  # The anchor that gave the window is at it, so there is a first.
        parts = [it for it in anchors if it.live and pairing.matches[it].value.window == window]
        if not parts:
            break
        first = parts[0]
        anchors = pairing.anchors(pairing.segment(first))
    value = pairing.matches[first].value
    follows = window.start in (0, *(it.stop for it in pairing.slices[value.index]))
    takers = [
        node
        for node, match in pairing.matches.items()
        if (match.value.index, match.value.window) == (value.index, window)
    ]
    if follows and takers[0] is first:
        return []
    return [it for it in pairing.segment(first) if it.live and it.inputs][:1]


def old_cache(case: Case) -> Cause | None:
    """A write into another array than the one that the same expression made a step earlier."""
    latest = list({it.site: it for it in case.segment if it.op in WRITING}.values())
    groups = [[it] for it in latest]
    if len(latest) > 1:
        groups.append(latest)
    for writes in groups:
        for earlier in zip(*(_earlier_writes(case, it) for it in writes), strict=False):
            changes = {
                write: functools.partial(with_operand, write, 0, case.pairing.array(base))
                for write, base in zip(writes, earlier, strict=True)
            }
            if case.mended_by(changes):
                text = "The cache is not the one that the step before made. With that, it agrees."
                first = writes[0]
                return Cause(text, first, kind="cache", operand=first.inputs[0], right=earlier[0])
    return None


def _earlier_writes(case: Case, write: Node) -> list[Node]:
    """What the same expression wrote in the layers and steps before, the latest first."""
    alike = [
        it
        for it in case.pairing.program.nodes[: write.index]
        if (it.op, it.site, it.shape) == (write.op, write.site, write.shape)
    ]
    return alike[::-1][:_MOST_LAYERS]
