"""Causes in a port that works on a few positions at a time: a wrong index, or an old cache."""

import collections
import functools
from collections.abc import Sequence

from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors
from paramtree._running.run import Window
from paramtree._verify.causes.case import Case, Cause, with_operand

_MOST_INDICES = 24
_MOST_LAYERS = 128
_WRITING = ("dynamic_update_slice", "scatter", "scatter-add")


def other_position(case: Case) -> Cause | None:
    """Positions that are off by one, or that do not start where the step's inputs do."""
    pairing = case.pairing
    window = pairing.window_of(case.anchors) or case.match.value.window
    if window is None:
        return None
    # A table for the wrong positions has a match too, so this goes back through it.
    nodes = ancestors(
        [case.node], lambda it: it.weight is not None or (it.live and it in pairing.values.pins)
    )
    mending = []
    for group in _indices(case, nodes, window):
        own = pairing.array(group[0])
        first = int(own.flat[0])
        for shift in dict.fromkeys([window.start - first, -1, 1]):
            if shift and case.mended_by(dict.fromkeys(group, own + shift), nodes):
                mending.append((group, first, first + shift))
                break
    if not mending:
        return None
    # A literal has no line of its own.
    places = [it if it.site else it.users[0] for group, *_ in mending for it in group]
    group, old, new = mending[0]
    has = f"the index {old}" if group[0].size == 1 else f"indices from {old}"
    if new == window.start:
        text = f"The port is at position {new} of its input, but has {has}. With {new}, it agrees."
        places = [*out_of_turn(pairing, case.anchors), *places]
    else:
        text = f"The port has {has}, and needs {new} there to agree."
    return Cause(text, places[0], kind="position", others=places[1:])


def _indices(case: Case, nodes: Sequence[Node], window: Window) -> list[list[Node]]:
    """The integers that may be a step's positions, the latest first.

    A number of Python's is a new literal wherever it is used, so equal ones also come as a group.
    """
    found = [
        it
        for it in reversed(nodes)
        if it.has_numbers and it.dtype.kind in "iu" and not (it.live or it.rearranges)
        if it.size == 1 or it.size % (window.stop - window.start) == 0
    ]
    literals: dict[int, dict[object, Node]] = collections.defaultdict(dict)
    for node in found:
        if not node.inputs and not node.shape:
            user = node.users[0]
            use = user.site, user.op, user.inputs.index(node)
            literals[int(case.pairing.array(node))].setdefault(use, node)
    groups = [list(uses.values()) for uses in literals.values() if len(uses) > 1]
    return [*([it] for it in found[:_MOST_INDICES]), *groups]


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
    latest = list({it.site: it for it in case.segment if it.op in _WRITING}.values())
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
