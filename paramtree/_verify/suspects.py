"""Proposes the values of the reference that a wrong node might stand for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._running.matching import Match, matches
from paramtree._running.pairing import Pairing, weights_of
from paramtree._running.program import PRODUCTS, Node, ancestors
from paramtree._running.run import Moments, Value
from paramtree._verify.causes.case import Case
from paramtree._verify.causes.weights import wrong_weights

RELATED = 0.4
"""The correlation above which two arrays are taken to be versions of each other."""
_MOST_GUESSES = 60


class Suspect(NamedTuple):
    node: Node
    match: Match
    same_weights: bool = False
    """Whether both were made with the same weight, in whatever layout."""


def likely_suspects(
    pairing: Pairing, stretch: Sequence[Node], among: set[Value] | None = None
) -> Iterator[Suspect]:
    """The nodes that resemble a free value, or that share a weight with one, in order."""
    for node in (node for node in stretch if node.landmark):
        array, own = pairing.array(node), pairing.stretch(node)
        sharing = _sharing_weights(pairing, own)
        candidates = _free(pairing, node, [*_nearby(pairing, own), *sharing], among)
        found = sorted(matches(array, candidates), key=_unlikeness)
        related = [it for it in found if it.correlation > RELATED or it.distance < 0.1][:2]
        yield from (Suspect(node, it, it.value in sharing) for it in related)
        if node.edge or any(it.op in PRODUCTS for it in own) or not np.isfinite(array).all():
            for value in _free(pairing, node, sharing, among):
                if value not in (it.value for it in related):
                    layouts = pairing.likely_layouts(value, node)[:2]
                    yield from (Suspect(node, Match(value, layout), True) for layout in layouts)


def _unlikeness(match: Match) -> tuple[float, float]:
    return round(1 - match.correlation, 6), match.distance


def guessed_suspects(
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


def first_evident(
    pairing: Pairing,
    stretch: Sequence[Node],
    likely: Iterable[Suspect],
    among: set[Value] | None = None,
) -> list[Suspect]:
    """The first node that is wrong on its face: misloaded, or one of `likely`."""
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
        if matches(pairing.array(node), layers)[0].correlation < 2 * RELATED:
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
