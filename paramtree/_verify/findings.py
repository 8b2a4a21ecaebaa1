"""What is noted of a wrong node when it is found, before later pins change its segment."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.run import Value
from paramtree._verify import difference
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.causes.explain import conventions, explain
from paramtree._verify.causes.stepwise import out_of_turn
from paramtree._verify.positions import where


@dataclasses.dataclass(eq=False)
class Finding:
    """A node that differs from the reference although all that it was made from agrees."""

    node: Node
    cause: Cause
    segment: Sequence[Node] = ()
    theirs: Value | None = None
    error: float | None = None
    confirmed: bool = True
    """Whether matches came back after it. If not, it may only be another way to the same result."""
    match: Match | None = None
    operations: Sequence[str] = ()
    reference_line: str | None = None
    where: str | None = None
    arrays: tuple[Any, Any] = (None, None)
    """The port's array, and the reference's."""
    dropped: Node | None = None
    """A node that the port never uses, although the reference uses its value here."""
    ahead: int = 0
    """How many of the reference's values there are from the latest anchor's to `theirs`."""
    first: "Finding | None" = None
    """The earlier finding that this one repeats."""


def explained(case: Case, cause: Cause | None = None, *, confirmed: bool = True) -> Finding:
    """Looks for the cause of a wrong node, unless it is given, and shows both computations."""
    pairing, value, window = case.pairing, case.match.value, case.window
    shown = difference.between(pairing, case.segment, case.theirs, is_sliced=window is not None)
    cause = cause or explain(case, shown)
    return Finding(
        case.node,
        cause._replace(facts=[*cause.facts, *conventions(pairing, case.segment, case.theirs)]),
        case.segment,
        value,
        case.error,
        confirmed,
        case.match,
        shown.lines,
        shown.reference_line,
        where(case),
        (case.array, case.expected.copy()),
        _dropped(pairing, case.anchors, case.theirs),
        value.index - pairing.since(case.segment),
    )


def unmatched(pairing: Pairing, node: Node, goal: Value | None) -> Finding:
    """The first step on the way to a wrong result after which no value has a counterpart.

    That is how a wrong shape shows. `goal` is the reference's result.
    """
    whole = pairing.segment(node, whole=True)
    own = [it for it in whole if it.live and it.is_float and it.comparable]
    own = [it for it in own if it not in pairing.proved]
    theirs = pairing.leading_to(goal) if goal else []
    live = [it for it in theirs if it.live]
    sizes = {it.size for it in live}
    first = next((it for it in own if it.edge or it.is_product or it.size not in sizes), node)
    # A result that is too short matches slices, from where it first falls short.
    sliced = [it for it, match in pairing.matches.items() if match.value.window]
    partial = [it for it in sliced if it.live and it.computes]
    is_short = first is node and goal and goal.size > node.size and partial
    if is_short:
        first = min(partial, key=lambda it: it.index)
        live = [pairing.run.values[pairing.matches[first].value.index]]
    segment = pairing.segment(first, whole=True)
    anchors = pairing.anchors(segment)
    starts = {pairing.matches[it].value.index for it in anchors}
    following = [it for it in live if starts.intersection(it.parents)]
    latest = max((at for it in following for at in it.parents if at in starts), default=None)
    value = next((it for it in following if latest in it.parents), live[0] if live else goal)
    shown = difference.between(pairing, segment, pairing.leading_to(value) if value else [])
    facts = []
    if not is_short and first is not node:
        facts = ["No value from here on agrees with the reference."]
    window, cut = pairing.window_of(anchors), out_of_turn(pairing, anchors)
    if window and cut:
        at = window.start
        facts = [f"The port takes its input at position {at} here, which is not the next."]
    elif value and value.size != first.size and (is_short or not window):
        shapes = list(first.shape), list(value.shape)
        facts.append(f"The port makes the shape {shapes[0]} here, and the reference {shapes[1]}.")
    place = cut[0] if cut else shown.first_other_shape or first
    return Finding(
        first,
        Cause(None, place, facts=[*facts, *shown.facts]),
        segment,
        value,
        confirmed=False,
        operations=shown.lines,
        reference_line=shown.reference_line,
        arrays=(pairing.array(first), value.array.copy() if value else None),
        dropped=_dropped(pairing, pairing.anchors(whole), theirs),
    )


def _dropped(pairing: Pairing, anchors: Sequence[Node], theirs: Sequence[Value]) -> Node | None:
    used = {at for value in theirs for at in (value.index, *value.parents) if at >= 0}
    used -= {pairing.matches[it].value.index for it in anchors}
    holders = (pairing.node_with(pairing.run.values[at]) for at in used)
    unused = [it for it in holders if it and not it.needed and it.inputs]
    return min(unused, key=lambda it: (not it.live, it.index), default=None)
