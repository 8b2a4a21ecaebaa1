"""Finds the value of the reference that a wrong node should have had.

A wrong array need not resemble the right one: after a transposed weight they are unrelated. So a
*suspect*, a node with a value that it might stand for, is tested. The node is given that value, and
if matches then follow, all that was wrong lies before it. `narrow` moves it as early as it can.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paramtree._core.names.names import family_of
from paramtree._running import rounding
from paramtree._running.arrays import as_computed, as_numbers, unmasked
from paramtree._running.matching import CLOSE, Match, matches
from paramtree._running.pairing import Pairing
from paramtree._running.program import SELECTING, Node, descendants
from paramtree._running.run import Value
from paramtree._verify.causes.case import Case
from paramtree._verify.causes.rotary import rotary_order
from paramtree._verify.causes.stepwise import Shifts
from paramtree._verify.causes.wiring import other_operand
from paramtree._verify.suspects import (
    RELATED,
    Suspect,
    candidates,
    first_evident,
    guessed_suspects,
    likely_suspects,
)

_PRODUCTS_AHEAD, _NODES_AHEAD = 3, 400
_MOST_GROUPS = 60
_MOST_NODES = 120
"""How many of a segment's values are tried, since each trial evaluates the rest of it."""
_NEARLY_RIGHT = 0.02


def recover(pairing: Pairing, lost: Node, *, guess: bool = True) -> list[Suspect]:
    """The first wrong nodes in the segment that ends at `lost`. Empty if none is confirmed."""
    segment = pairing.segment(lost)
    shifted = _after_a_shift(pairing, segment) if guess else []
    if shifted:
        return shifted
    differs = functools.partial(_differs, pairing)
    for suspect in filter(differs, likely_suspects(pairing, segment)):
        if _later_values_match(pairing, suspect):
            return narrow(pairing, suspect)
        # A wrong variable makes all its users wrong, so that mending one brings no match back.
        if other_operand(Case(pairing, suspect.node, suspect.match), held_only=True):
            return narrow(pairing, suspect)
    if guess:
        for suspect in filter(differs, guessed_suspects(pairing, segment)):
            if _later_values_match(pairing, suspect):
                return narrow(pairing, suspect)
    return []


def _after_a_shift(pairing: Pairing, segment: Sequence[Node]) -> list[Suspect]:
    """The first nodes that get a match once a step's positions are moved.

    Those reach queries, keys and a cache at once, so that no one right value brings matches back.
    """
    shifts = Shifts(pairing, segment[-1], pairing.window_of(pairing.anchors(segment)))
    for shift in shifts:
        gains = list(shifts.gains(shift, shifts.nodes))
        if gains:
            return [Suspect(it.node, it.match) for it in gains if it.products == gains[0].products]
    return []


def evident(pairing: Pairing, lost: Node) -> list[Suspect]:
    """The first node before `lost` that clearly differs, for when faults follow each other."""
    segment = pairing.segment(lost)
    return first_evident(pairing, segment, likely_suspects(pairing, segment))


def repeated(pairing: Pairing, node: Node, first: Match, ahead: int) -> list[Suspect]:
    """The value for a node that its line has made wrong before.

    `first` was that one's value, which came `ahead` values after the latest of its anchors.
    """

    def origin(value: Value) -> tuple[str, str | None, str]:
        return value.op, value.line, family_of(value.module)

    segment, array = pairing.segment(node), unmasked(pairing.array(node))
    at = pairing.since(segment) + ahead
    for values in (pairing.run.values[max(at, 0) : at + 1], None):
        free = candidates(pairing, segment, values)
        alike = [it for it in free if origin(it) == origin(first.value)]
        for match in sorted(matches(array, alike[:3]), key=lambda it: -it.correlation):
            is_related = match.correlation > RELATED
            if not is_related:
                match = Match(match.value, pairing.likely_layouts(match.value, node)[0])
            if (is_related and values) or _later_values_match(pairing, Suspect(node, match)):
                return [Suspect(node, match)]
    return []


def narrow(pairing: Pairing, wrong: Suspect) -> list[Suspect]:
    """The earliest nodes whose replacement makes a wrong node agree. Itself, if there are none."""
    case = Case(pairing, wrong.node, wrong.match)
    segment, theirs = case.segment, case.theirs
    if any(it.op in SELECTING for it in segment) and rotary_order(case):
        return [wrong]  # Its halves differ too, but rules can mend only the whole.
    misuse = other_operand(case, held_only=True)
    values = pairing.run.values
    parents = [values[at] for it in theirs for at in it.parents]
    whole = [values[it.index] for it in theirs if it.index >= 0 and not wrong.node.is_float]
    among = dict.fromkeys([*theirs[:-1], *parents, *whole])
    earlier = [it for it in segment[:-1] if it.comparable and it is not wrong.node.origin]
    earlier = earlier[:_MOST_NODES]
    if misuse:  # The variable is right in itself, so only what is made from it can be wrong.
        earlier = [node for node in earlier if misuse.node in pairing.segment(node)]
    likely = [it for it in likely_suspects(pairing, earlier, among) if _differs(pairing, it)]
    guessed = [it for it in guessed_suspects(pairing, earlier, among) if _differs(pairing, it)]
    # A later value can make up for a wrong table, but no table for a wrong value.
    singles = [*likely, *guessed]
    singles.sort(key=lambda it: (it.node.live and it.node.is_float, it.node.index))
    for group in itertools.chain(([it] for it in singles), _groups(pairing, likely, singles)):
        changes = {it.node: _array(it) for it in group}
        if any(np.array_equal(array, pairing.values[node]) for node, array in changes.items()):
            continue
        after = case.error_with(changes)
        if after < case.error / 2 and pairing.agrees(wrong.node, after):
            return [first for suspect in group for first in narrow(pairing, suspect)]
    if misuse:
        return [_past_zeros(pairing, wrong)]
    # A node that resembles the right value itself may only lack what follows it.
    goal = wrong.match.value.sample
    live = [it for it in likely if it.node.live and it.node.is_float]
    live = [it for it in live if not np.array_equal(it.match.value.sample, goal)]
    return first_evident(pairing, earlier, live, among) or [_past_zeros(pairing, wrong)]


def _past_zeros(pairing: Pairing, wrong: Suspect) -> Suspect:
    """Moves a suspect past the adding of zeros, such as a bias or the first state of a loop.

    Those may be as wrong as it is, and need not be zeros in the next layer or step.
    """
    users = wrong.node.users
    if len(users) == 1 and users[0].op == "add" and users[0].shape == wrong.node.shape:
        others = [it for it in users[0].inputs if it is not wrong.node]
        if others and not pairing.array(others[0]).any():
            return wrong._replace(node=users[0])
    return wrong


def hidden(pairing: Pairing, node: Node, match: Match, near: Sequence[Suspect]) -> list[Suspect]:
    """The nodes that are wrong although a later one has a match, as a residual stream allows.

    `near` are nodes in the segment of `node`, each with the value that was closest to it.
    """
    segment = pairing.segment(node)
    among = {it.index for it in pairing.leading_to(match.value)[:-1]}

    def error_with(suspect: Suspect, array: Any) -> float:
        return pairing.error(pairing.values.trial(segment, {suspect.node: array}), match)

    for suspect in (it for it in near if it.match.value.index in among):
        right = _array(suspect)
        error = pairing.error_at(suspect.node, suspect.match)
        if error <= 4 * pairing.tolerance:
            continue
        # The right value need not help if more than its error is lost on the way to the match.
        are_edges = suspect.node.edge and suspect.match.value.edge
        is_counterpart = are_edges or (bool(pairing.inexact) and error < _NEARLY_RIGHT)
        helps_enough = match.distance * (1.05 if is_counterpart else 0.5)
        if error_with(suspect, right) > helps_enough or pairing.agrees(suspect.node, error):
            continue
        # If noise as large as the difference would have shown, the difference is one that cancels,
        # like the bias of attention's keys.
        noise = rounding.noise(right.shape, 0) * (error * suspect.match.value.moments.rms)
        noisy = (right + noise).astype(right.dtype)
        if error_with(suspect, noisy) < 4 * max(match.distance, pairing.tolerance):
            return narrow(pairing, suspect)
    return []


def _differs(pairing: Pairing, suspect: Suspect) -> bool:
    """One that differs only in padding or an empty cache could still make up for a later fault."""
    may_agree = suspect.match.value.window or pairing.padding.may_apply(suspect.node.shape)
    return not may_agree or pairing.error_at(suspect.node, suspect.match) > pairing.tolerance


def _array(suspect: Suspect) -> Any:
    return as_computed(suspect.match.array(), suspect.node.dtype)


def _groups(
    pairing: Pairing, likely: Sequence[Suspect], every: Sequence[Suspect]
) -> Iterator[Sequence[Suspect]]:
    """Suspects on separate branches, such as a query's and a key's. One line's come first."""
    by_line = collections.defaultdict(list)
    for suspect in every:
        by_line[suspect.node.site and suspect.node.site[:2]].append(suspect)
    behind = {it.node: set(pairing.segment(it.node)) for it in every}
    for pools in (by_line.values(), [likely[::-1][:16]]):
        groups = (
            sorted(group, key=lambda it: it.node.index)
            for count in (2, 3)
            for pool in pools
            for group in itertools.combinations(pool, count)
            if len({it.match.value.index for it in group}) == count
            if not any(b.node in behind[a.node] for a, b in itertools.permutations(group, 2))
        )
        yield from itertools.islice(groups, _MOST_GROUPS)


def _later_values_match(pairing: Pairing, suspect: Suspect) -> bool:
    """Whether the nodes after a suspect get matches, or nearly, once it has its value."""
    start, match, _ = suspect
    arrays = {start: _array(suspect)}
    products, since, used = {start: 0}, {start: match.value.index}, {match.value.index}
    # An elementwise function of any layout of a value has a match. So unless the two are related
    # beyond chance, a match counts only once the array has met another.
    tested = {start: match.correlation > max(RELATED, 4 / math.sqrt(start.size))}
    later = descendants([start], lambda it: it not in pairing.matches)
    for node in itertools.islice(later, 1, _NODES_AHEAD):
        changed = [source for source in node.inputs if source in arrays]
        products[node] = max(products[source] for source in changed) + node.is_product
        others = [s for s in node.inputs if s not in arrays and s.size > 1]
        far = node.index > start.index + 4 * _NODES_AHEAD and any(s.live for s in others)
        if far or products[node] > _PRODUCTS_AHEAD:
            break
        tested[node] = bool(others) or any(tested[source] for source in changed)
        since[node] = max(since[source] for source in changed)
        operands = (arrays[s] if s in arrays else pairing.values[s] for s in node.inputs)
        arrays[node] = node.compute(*operands)
        if node.comparable and node.is_float:
            array = as_numbers(arrays[node])
            found = [it for it in pairing.closest(array, since[node]) if it.value.index not in used]
            if found and _is_progress(pairing, node, array, found[0]):
                if tested[node] or all(user.op == "return" for user in node.users):
                    return True
                used.add(found[0].value.index)
    return False


def _is_progress(pairing: Pairing, node: Node, array: Any, match: Match) -> bool:
    """Whether a node's new array agrees with a free value, or is far closer to it than the old."""
    if node.size < 4 or pairing.node_with(match.value):
        return False
    if match.distance > CLOSE and not pairing.padding.may_apply(node.shape):
        return False
    after, before = pairing.error(array, match), pairing.error_at(node, match)
    if after < min(before / 20, _NEARLY_RIGHT):
        return True
    return after < before / 2 and pairing.agrees(node, after)
