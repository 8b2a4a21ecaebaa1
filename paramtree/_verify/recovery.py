"""Finds the value of the reference that a wrong node should have had.

A wrong array need not resemble the right one: after a transposed weight they are unrelated. So a
*suspect*, a node with a value that it might stand for, is tested. The node is given that value, and
if twins then follow, all that was wrong lies before it. `narrow` then moves it as early as it can.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from paramtree._running import rounding
from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import PRODUCTS, Node
from paramtree._running.run import as_numbers
from paramtree._verify.suspects import (
    RELATED,
    Suspect,
    first_evident,
    guessed_suspects,
    likely_suspects,
)

_PRODUCTS_AHEAD, _NODES_AHEAD = 3, 400
_MOST_GROUPS = 60


def recover(pairing: Pairing, lost: Node) -> list[Suspect]:
    """The first wrong nodes in the stretch that ends at `lost`. Empty if none is confirmed."""
    stretch = pairing.stretch(lost)
    for suspect in itertools.chain(
        likely_suspects(pairing, stretch), guessed_suspects(pairing, stretch)
    ):
        if _brings_twins_back(pairing, suspect):
            return narrow(pairing, suspect)
    return []


def evident(pairing: Pairing, lost: Node) -> list[Suspect]:
    """The first node before `lost` that is wrong on its face, for when faults follow each other."""
    stretch = pairing.stretch(lost)
    return first_evident(pairing, stretch, likely_suspects(pairing, stretch))


def narrow(pairing: Pairing, wrong: Suspect) -> list[Suspect]:
    """The earliest nodes whose replacement makes a wrong node agree. Itself, if there are none."""
    stretch = pairing.stretch(wrong.node)
    among = set(pairing.leading_to(wrong.match.value)[:-1])
    before = pairing.error(pairing.array(wrong.node), wrong.match)
    earlier = [node for node in stretch[:-1] if node is not wrong.node.origin]
    likely = list(likely_suspects(pairing, earlier, among))
    guessed = list(guessed_suspects(pairing, earlier, among))
    singles = sorted([*likely, *guessed], key=lambda it: it.node.index)
    for group in itertools.chain(([it] for it in singles), _groups(pairing, likely)):
        array = pairing.values.trial(stretch, {it.node: it.match.array() for it in group})
        after = pairing.error(array, wrong.match)
        if after < before / 2 and pairing.agrees(wrong.node, after):
            return [first for suspect in group for first in narrow(pairing, suspect)]
    return first_evident(pairing, earlier, likely, among) or [wrong]


def hidden(pairing: Pairing, node: Node, twin: Match, near: Sequence[Suspect]) -> list[Suspect]:
    """The nodes that are wrong although a later one has a twin, as a residual stream allows.

    `near` are nodes in the stretch of `node`, each with the value that was closest to it.
    """
    stretch, among = pairing.stretch(node), pairing.leading_to(twin.value)[:-1]

    def error_with(suspect: Suspect, array: Any) -> float:
        return pairing.error(pairing.values.trial(stretch, {suspect.node: array}), twin)

    for suspect in (it for it in near if it.match.value in among):
        right, own = suspect.match.array(), pairing.array(suspect.node)
        error = pairing.error(own, suspect.match)
        after = error_with(suspect, right)
        edges = suspect.node.edge and suspect.match.value.edge
        if after > twin.distance * (1.05 if edges else 0.5) or pairing.agrees(suspect.node, error):
            continue
        # If noise as large as the difference would have shown, the difference is one that cancels,
        # like the bias of attention's keys.
        noise = rounding.noise(own.shape, 0) * (error * suspect.match.value.moments.rms)
        if error_with(suspect, right + noise) < 4 * max(twin.distance, pairing.tolerance):
            return narrow(pairing, suspect)
    return []


def _groups(pairing: Pairing, suspects: Sequence[Suspect]) -> Iterator[Sequence[Suspect]]:
    """Twos and threes of suspects on separate branches, such as a query's and a key's."""
    behind = {it.node: set(pairing.stretch(it.node)) for it in suspects}
    groups = (
        group
        for count in (2, 3)
        for group in itertools.combinations(suspects[::-1][:16], count)
        if len({it.match.value for it in group}) == count
        if not any(b.node in behind[a.node] for a, b in itertools.combinations(group, 2))
    )
    return (group[::-1] for group in itertools.islice(groups, _MOST_GROUPS))


def _brings_twins_back(pairing: Pairing, suspect: Suspect) -> bool:
    """Whether the nodes after a suspect get twins, or nearly, once it has the reference's value."""
    start, match, _ = suspect
    arrays = {start: jnp.asarray(match.array(), start.dtype)}
    products, since, used = {start: 0}, {start: match.value.index}, {match.value}
    # An elementwise function of any layout of a value has a twin. So unless the two are related
    # beyond chance, a twin counts only once the array has met another.
    tested = {start: match.correlation > max(RELATED, 4 / math.sqrt(start.size))}
    pending = [(user.index, user) for user in dict.fromkeys(start.users)]
    while pending and len(arrays) < _NODES_AHEAD:
        _, node = heapq.heappop(pending)
        if node in arrays or node in pairing.twins:
            continue
        changed = [source for source in node.inputs if source in arrays]
        products[node] = max(products[source] for source in changed) + (node.op in PRODUCTS)
        others = [s for s in node.inputs if s not in arrays and s.size > 1]
        far = node.index > start.index + 4 * _NODES_AHEAD and any(s.live for s in others)
        if far or products[node] > _PRODUCTS_AHEAD:
            break
        tested[node] = bool(others) or any(tested[source] for source in changed)
        since[node] = max(since[source] for source in changed)
        arrays[node] = node.compute(
            *(arrays[s] if s in arrays else pairing.values[s] for s in node.inputs)
        )
        if node.landmark:
            array = as_numbers(arrays[node])
            found = [it for it in pairing.closest(array, since[node]) if it.value not in used]
            if found and _is_progress(pairing, node, array, found[0]):
                if tested[node] or not node.users:
                    return True
                used.add(found[0].value)
        for user in dict.fromkeys(node.users):
            if (user.index, user) not in pending:
                heapq.heappush(pending, (user.index, user))
    return False


def _is_progress(pairing: Pairing, node: Node, array: Any, match: Match) -> bool:
    """Whether a node's new array agrees with a value, or is far closer to it than the old one."""
    if match.distance > 0.1 and not pairing.padding.applies(node.shape):
        return False
    after, before = pairing.error(array, match), pairing.error(pairing.array(node), match)
    close = after < min(before / 20, 0.02)
    return node.size >= 4 and (close or (after < before / 2 and pairing.agrees(node, after)))
