"""The cause in which rotary positions pair other channels than the weights were trained with."""

import math
from collections.abc import Mapping, Sequence

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import as_numbers
from paramtree._running.matching import matches
from paramtree._running.program import Node, ancestors
from paramtree._running.weights import read_weight, weights_of
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.causes.rules import Regrouping, rules_for

_NEIGHBOURS, _HALVES = "neighbouring channels", "the two halves of each head"


def rotary_order(case: Case) -> Cause | None:
    """Reorders the channels of each head before the segment, and back after it."""
    anchors = [anchor for anchor in case.anchors if anchor.live and anchor.size == case.node.size]
    if len(anchors) != 1 or not case.node.shape or not any(it.computes for it in case.segment):
        return None
    anchor, shape = anchors[0], case.node.shape
    heads = {shape[-1], math.prod(shape[-2:]), *case.match.value.shape[-1:]}
    for head in (it for it in sorted(heads) if it > 2 and it % 2 == 0 and case.node.size % it == 0):
        for sides, ours, theirs in [
            ((2, head // 2), _NEIGHBOURS, _HALVES),
            ((head // 2, 2), _HALVES, _NEIGHBOURS),
        ]:
            moved = _reordered(case.pairing.array(anchor), sides)
            if _mends(case, {anchor: moved}, case.segment, sides):
                pairs = f"the port pairs {ours}, and the reference {theirs}"
                text, rules = f"The rotary order differs: {pairs}.", _rules(case, anchor, sides)
                return Cause(text, case.last_computation, rules, kind="rotary")
    return None


def _reordered(array: Array, sides: tuple[int, int]) -> Array:
    return Regrouping(0, *sides).apply(array.ravel()).reshape(array.shape)


def _mends(
    case: Case, changes: Mapping[Node, Array], nodes: Sequence[Node], sides: tuple[int, int]
) -> bool:
    result = _reordered(as_numbers(case.result_with(changes, nodes)), sides[::-1])
    return case.is_mended(case.pairing.error(result, matches(result, [case.match.value])[0]))


def _rules(case: Case, anchor: Node, sides: tuple[int, int]) -> list[str]:
    """The rules that make the same change in the weights that made `anchor`."""
    pairing = case.pairing
    weights = [weight for weight in weights_of(pairing.segment(anchor)) if weight.shape]
    nodes = ancestors([case.node], lambda it: it in pairing.values.pins and it is not anchor)
    parameters = pairing.run.parameters_of(pairing.leading_to(pairing.matches[anchor].value))
    if not any(len(weight.shape) > 1 for weight in weights):
        return []  # A norm lies between, and the weights before it would have to change too.
    for end in (-1, 0):  # The output's channels come last in Flax, and first in Equinox.
        if all(weight.shape[end] % math.prod(sides) == 0 for weight in weights):
            ways = {weight: Regrouping(end % len(weight.shape), *sides) for weight in weights}
            arrays = {weight: way.apply(read_weight(weight)) for weight, way in ways.items()}
            if _mends(case, arrays, nodes, sides):
                return [
                    rule
                    for weight, way in ways.items()
                    for rule in rules_for(pairing, weight, arrays[weight], parameters, way)
                ]
    return []
