"""Finds the value of the reference that a wrong node should have had.

A wrong array need not resemble the right one: after a transposed weight they are unrelated. So a
*suspect*, a node with a value that it might stand for, is tested. The node is given that value, and
if twins then follow, all that was wrong lies before it. `narrow` then moves it as early as it can.
"""

import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from paramtree._verify import rounding
from paramtree._verify.causes.case import Case
from paramtree._verify.causes.weights import wrong_weights
from paramtree._verify.pairing import Pairing, weights_of
from paramtree._verify.program import PRODUCTS, Node, ancestors
from paramtree._verify.run import Moments, Value, as_numbers
from paramtree._verify.twins import Match, matches

_RELATED = 0.4
"""The correlation above which two arrays are taken to be versions of each other."""
_PRODUCTS_AHEAD, _NODES_AHEAD = 3, 400
_MOST_GUESSES, _MOST_GROUPS = 60, 60


class Suspect(NamedTuple):
    node: Node
    match: Match
    same_weights: bool = False
    """Whether both were made with the same weight, in whatever layout."""


def recover(pairing: Pairing, lost: Node) -> list[Suspect]:
    """The first wrong nodes in the stretch that ends at `lost`. Empty if none is confirmed."""
    stretch = pairing.stretch(lost)
    for suspect in itertools.chain(_likely(pairing, stretch), _guessed(pairing, stretch)):
        if _brings_twins_back(pairing, suspect):
            return narrow(pairing, suspect)
    return []


def evident(pairing: Pairing, lost: Node) -> list[Suspect]:
    """The first node before `lost` that is wrong on its face, for when faults follow each other."""
    stretch = pairing.stretch(lost)
    return _first_evident(pairing, stretch, _likely(pairing, stretch))


def narrow(pairing: Pairing, wrong: Suspect) -> list[Suspect]:
    """The earliest nodes whose replacement makes a wrong node agree. Itself, if there are none."""
    stretch = pairing.stretch(wrong.node)
    among = set(pairing.leading_to(wrong.match.value)[:-1])
    before = pairing.error(pairing.array(wrong.node), wrong.match)
    earlier = [node for node in stretch[:-1] if node is not wrong.node.origin]
    likely = list(_likely(pairing, earlier, among))
    guessed = list(_guessed(pairing, earlier, among))
    singles = sorted([*likely, *guessed], key=lambda it: it.node.index)
    for group in itertools.chain(([it] for it in singles), _groups(pairing, likely)):
        array = pairing.values.trial(stretch, {it.node: it.match.array() for it in group})
        after = pairing.error(array, wrong.match)
        if after < before / 2 and pairing.agrees(wrong.node, after):
            return [first for suspect in group for first in narrow(pairing, suspect)]
    return _first_evident(pairing, earlier, likely, among) or [wrong]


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


def _likely(
    pairing: Pairing, stretch: Sequence[Node], among: set[Value] | None = None
) -> Iterator[Suspect]:
    """The nodes that resemble a free value, or that share a weight with one, in order."""
    for node in (node for node in stretch if node.landmark):
        array, own = pairing.array(node), pairing.stretch(node)
        sharing = _sharing_weights(pairing, own)
        candidates = _free(pairing, node, [*_nearby(pairing, own), *sharing], among)
        found = sorted(matches(array, candidates), key=_unlikeness)
        related = [it for it in found if it.correlation > _RELATED or it.distance < 0.1][:2]
        yield from (Suspect(node, it, it.value in sharing) for it in related)
        if node.edge or any(it.op in PRODUCTS for it in own) or not np.isfinite(array).all():
            for value in _free(pairing, node, sharing, among):
                if value not in (it.value for it in related):
                    layouts = pairing.likely_layouts(value, node)[:2]
                    yield from (Suspect(node, Match(value, layout), True) for layout in layouts)


def _unlikeness(match: Match) -> tuple[float, float]:
    return round(1 - match.correlation, 6), match.distance


def _guessed(
    pairing: Pairing, stretch: Sequence[Node], among: set[Value] | None = None
) -> Iterator[Suspect]:
    """Nodes with the first values of their size that follow the same twins in the reference."""
    suspects = (
        Suspect(node, Match(value, layout))
        for node in sorted(stretch, key=lambda it: not (it.edge or it.op in PRODUCTS))
        if node.landmark
        for value in _free(pairing, node, _nearby(pairing, pairing.stretch(node)), among)[:3]
        for layout in pairing.likely_layouts(value, node)[:2]
    )
    return itertools.islice(suspects, _MOST_GUESSES)


def _nearby(pairing: Pairing, stretch: Sequence[Node]) -> list[Value]:
    node = stretch[-1]
    if node.op == "input":
        return [pairing.run.values[at] for at in pairing.run.inputs.values()]
    starts = [pairing.twins[it].value.index for it in pairing.anchors(stretch) if it.live]
    nearby = pairing.index.nearby(max(starts, default=-1), node.size)
    return [value for value in nearby if value.live == node.live and value.op != "input"]


def _sharing_weights(pairing: Pairing, stretch: Sequence[Node]) -> list[Value]:
    """The values that the reference made with the weights of a stretch's last expression."""
    here = ancestors(stretch[-1:], lambda it: it.weight is not None or (it.live and it.landmark))
    parameters = [found for weight in weights_of(here) for found in pairing.parameters_in(weight)]
    names = [it.name for it in reversed(parameters) if it.moments.low < it.moments.high]
    return [value for name in names for value in pairing.index.made_with[name]]


def _free(
    pairing: Pairing, node: Node, values: Sequence[Value], among: set[Value] | None
) -> list[Value]:
    return [
        value
        for value in dict.fromkeys(values)
        if value.array.size == node.size and value.index not in pairing.taken
        if among is None or value in among
    ]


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


def _first_evident(
    pairing: Pairing,
    stretch: Sequence[Node],
    likely: Iterable[Suspect],
    among: set[Value] | None = None,
) -> list[Suspect]:
    kinds = _misloaded(pairing, stretch, among), (it for it in likely if _is_evident(pairing, it))
    firsts = [suspect for kind in kinds for suspect in itertools.islice(kind, 1)]
    return sorted(firsts, key=lambda it: it.node.index)[:1]


def _misloaded(
    pairing: Pairing, stretch: Sequence[Node], among: set[Value] | None
) -> Iterator[Suspect]:
    """The layers that lack the weights of the only layer that the reference has in their place."""
    for node in (node for node in stretch if node.landmark and node.live):
        own = pairing.stretch(node)
        if sum(it.op in PRODUCTS for it in own) != 1 or any(it.landmark for it in own[:-1]):
            continue
        after = _free(pairing, node, _nearby(pairing, own), among)
        layers = [v for v in after if [it for it in pairing.leading_to(v) if it.parameters] == [v]]
        if len(layers) != 1 or layers[0] in _sharing_weights(pairing, own):
            continue
        # A related value may be right, with a scale or a norm folded into its weights.
        if matches(pairing.array(node), layers)[0].correlation < 2 * _RELATED:
            match = Match(layers[0], pairing.likely_layouts(layers[0], node)[0])
            if wrong_weights(Case(pairing, node, match)):
                yield Suspect(node, match)


def _is_evident(pairing: Pairing, suspect: Suspect) -> bool:
    """Whether a node differs from that of its counterpart, in no harmless way."""
    node, match, same_weights = suspect
    edges = node.edge and match.value.edge
    if not (match.distance < 0.01 or (edges and (same_weights or match.distance < 0.3))):
        return False
    array = pairing.array(node)
    ours, theirs = Moments.of(array), match.value.moments
    # A right port may have its channels in another order, or a factor moved to the next layer.
    reordered = np.allclose(ours, theirs, rtol=8 * pairing.tolerance, atol=0)
    scaled = match.correlation > 1 - pairing.tolerance
    harmless = match.distance > 0.3 and (reordered or scaled)
    return not (harmless or pairing.agrees(node, pairing.error(array, match)))


def _brings_twins_back(pairing: Pairing, suspect: Suspect) -> bool:
    """Whether the nodes after a suspect get twins, or nearly, once it has the reference's value."""
    start, match, _ = suspect
    arrays = {start: jnp.asarray(match.array(), start.dtype)}
    products, since, used = {start: 0}, {start: match.value.index}, {match.value}
    # An elementwise function of any layout of a value has a twin. So unless the two are related
    # beyond chance, a twin counts only once the array has met another.
    tested = {start: match.correlation > max(_RELATED, 4 / math.sqrt(start.size))}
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
