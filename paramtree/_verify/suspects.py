"""Proposes the values of the reference that a wrong node might stand for."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._running.arrays import described, unmasked
from paramtree._running.matching import CLOSE, Match, matches
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node, ancestors
from paramtree._running.run import Value
from paramtree._running.weights import weights_of
from paramtree._verify.causes.case import Case
from paramtree._verify.causes.weights import wrong_weights
from paramtree._verify.stand_ins import is_mask, stand_ins

RELATED = 0.4
"""The correlation above which two arrays are taken to be versions of each other."""
_MOST_GUESSES = 60
_NEARLY_EQUAL, _ALIKE = 0.01, 0.3
_SAME_MOMENTS = 16
"""By how many times a value's tolerance the moments of equal arrays may differ."""

Among = Collection[Value] | None
"""The only values to consider, if they are known."""


class Suspect(NamedTuple):
    """A node that may be wrong, with the value that it should then have."""

    node: Node
    match: Match
    same_weights: bool = False
    """Whether both were made with the same weight, in whatever layout."""


def likely_suspects(
    pairing: Pairing, nodes: Sequence[Node], among: Among = None
) -> Iterator[Suspect]:
    """The nodes that resemble a free value, or that share a weight with one, in order."""
    for node in _worth_trying(pairing, nodes, among):
        array, own = unmasked(pairing.array(node)), pairing.segment(node)
        sharing = candidates(pairing, own, _sharing_weights(pairing, own), among)
        shared = {it.index for it in sharing}
        nearby = [it for it in candidates(pairing, own, None, among) if it.index not in shared]
        found = sorted(matches(array, [*sharing, *nearby]), key=_unlikeness)
        related = [it for it in found if it.correlation > RELATED or it.distance < CLOSE][:3]
        # A norm's result is as related as its input, and would lead to the same matches.
        best = related[0].correlation if related else 0
        related.sort(
            key=lambda it: it.value.index if 1 - it.correlation < 2 * (1 - best) else math.inf
        )
        yield from (Suspect(node, it, it.value.index in shared) for it in related)
        if node.edge or any(it.is_product for it in own) or not np.isfinite(array).all():
            for value in sharing:
                if value not in (it.value for it in related):
                    layouts = pairing.likely_layouts(value, node)[:2]
                    yield from (Suspect(node, Match(value, layout), True) for layout in layouts)


def _unlikeness(match: Match) -> tuple[float, float]:
    return round(1 - match.correlation, 6), match.distance


def guessed_suspects(
    pairing: Pairing, nodes: Sequence[Node], among: Among = None
) -> Iterator[Suspect]:
    """Nodes with the first values of their size that follow the same matches in the reference."""
    tried = _worth_trying(pairing, nodes, among)
    tried.sort(key=lambda it: not (it.edge or it.is_product))
    suspects = (
        Suspect(node, Match(value, layout))
        for node in tried
        for value in candidates(pairing, pairing.segment(node), None, among)[:3]
        for layout in pairing.likely_layouts(value, node)[:2]
    )
    return itertools.islice(suspects, _MOST_GUESSES)


def _worth_trying(pairing: Pairing, nodes: Sequence[Node], among: Among) -> list[Node]:
    """Tables, masks and parts are tried only against those that a known value was made from."""
    comparable = [it for it in nodes if it.comparable]
    if among is not None:
        return comparable
    computed = [it for it in comparable if it.live and it.op not in ("slice", "split")]
    return [it for it in computed if it.op == "input" or not is_mask(pairing.array(it))]


def candidates(
    pairing: Pairing, segment: Sequence[Node], values: Iterable[Value] | None, among: Among = None
) -> list[Value]:
    """The free ones of some values, or of those nearby, as they could stand for a segment's end."""
    node, anchors = segment[-1], pairing.anchors(segment)
    window, array = pairing.window_of(anchors), pairing.array(node)
    if node.op == "input":
        values = pairing.run.given.values()
    elif values is None and among is not None:
        values = among
    elif values is None:
        nearby = pairing.index.nearby(pairing.since(segment))
        values = [it for it in nearby if it.live and it.op != "input" and it.phase == node.phase]
    elif among is not None:
        values = [it for it in values if it in among]
    if node.phase == "backward":  # A gradient is not wrong for lacking the reference's clipping.
        values = [it for it in values if it.phase != "update"]
    is_table = not (node.live and node.is_float)
    free = [it for it in dict.fromkeys(values) if is_table or not pairing.node_with(it, window)]
    return [
        new
        for value in _without_later_uses(pairing, free, pairing.since(segment))
        for new in stand_ins(value, array, window, is_table=is_table or not value.live)
    ]


def _without_later_uses(pairing: Pairing, values: Sequence[Value], since: int) -> list[Value]:
    """Leaves out what a layer makes in later steps, which its weights alone make look related."""
    uses = collections.defaultdict(list)
    for value in sorted(values, key=lambda it: it.index):
        if value.parameters and value.index > since:
            uses[value.op, *value.parameters].append(value)
    later: set[Value] = set()
    for first, *others in uses.values():
        if others and first in pairing.leading_to(others[0]):
            later.update(others)
    return [value for value in values if value not in later]


def _sharing_weights(pairing: Pairing, segment: Sequence[Node]) -> list[Value]:
    """The values that the reference made with the weights of a segment's last expression."""
    here = ancestors(segment[-1:], lambda it: it.weight is not None or (it.live and it.comparable))
    parameters = [it for weight in weights_of(here) for it in pairing.parameters.like(weight)]
    names = [it.name for it in reversed(parameters) if it.moments.is_informative]
    made = (value for name in names for value in pairing.index.made_with[name])
    return [value for value in made if value.phase == segment[-1].phase]


def first_evident(
    pairing: Pairing, nodes: Sequence[Node], likely: Iterable[Suspect], among: Among = None
) -> list[Suspect]:
    """Returns the first node whose weights or value clearly differ, if there is one."""
    kinds = _misloaded(pairing, nodes, among), (it for it in likely if _is_evident(pairing, it))
    firsts = [suspect for kind in kinds for suspect in itertools.islice(kind, 1)]
    return sorted(firsts, key=lambda it: it.node.index)[:1]


def _misloaded(pairing: Pairing, nodes: Sequence[Node], among: Among) -> Iterator[Suspect]:
    """The layers that lack the weights of the only layer that the reference has in their place."""
    for node in (node for node in nodes if node.comparable and node.live):
        own = pairing.segment(node)
        if sum(it.is_product for it in own) != 1 or any(it.comparable for it in own[:-1]):
            continue
        layers = [
            value
            for value in candidates(pairing, own, None, among)
            if value.parameters and not any(it.parameters for it in pairing.leading_to(value)[:-1])
        ]
        if len(layers) != 1:
            continue
        if any(it.index == layers[0].index for it in _sharing_weights(pairing, own)):
            continue
        # A related value may be right, with a scale or a norm folded into its weights.
        if matches(pairing.array(node), layers)[0].correlation < 2 * RELATED:
            match = Match(layers[0], pairing.likely_layouts(layers[0], node)[0])
            if wrong_weights(Case(pairing, node, match)):
                yield Suspect(node, match)


def _is_evident(pairing: Pairing, suspect: Suspect) -> bool:
    """Whether a node differs from its counterpart, in no harmless way."""
    node, match, same_weights = suspect
    are_counterparts = node.edge and match.value.edge and (same_weights or match.distance < _ALIKE)
    if not (are_counterparts or match.distance < _NEARLY_EQUAL):
        return False
    # A right port may have its channels in another order, or a factor moved to the next layer.
    scaled = match.correlation > 1 - pairing.tolerance
    harmless = match.distance > _ALIKE and (scaled or is_reordered(pairing, node))
    return not (harmless or pairing.agrees(node, pairing.error_at(node, match)))


def is_reordered(pairing: Pairing, node: Node) -> bool:
    """Whether some value of the reference seems to have a node's elements, in any order."""
    ours, limit = described(pairing.array(node))[1], _SAME_MOMENTS * pairing.tolerance
    return any(
        it.size == node.size and np.allclose(ours, it.moments, limit, limit * ours.rms)
        for it in pairing.index.alike(ours, limit)
    )
