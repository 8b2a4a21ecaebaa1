"""Causes in the weights: another weight, or the right one in another order or with an offset."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import layouts_between
from paramtree._core.names.names import quoted
from paramtree._running.arrays import Moments, fitted_line, roundings
from paramtree._running.program import Node
from paramtree._running.run import Parameter
from paramtree._running.weights import read_weight
from paramtree._verify.causes.case import Case, Cause
from paramtree._verify.causes.rules import Regrouping, rules_for, window_axes

_MOST_LAYOUTS, _MOST_WEIGHTS = 24, 8
_WIDEST_HEAD = 256
_REORDERED = "has its elements in another order"
_SCALED = "needs a constant scale of "


class _Change(NamedTuple):
    array: Array
    text: str
    regrouping: Regrouping | None = None
    particulars: str = ""
    """The names or numbers that complete `text`, and differ from layer to layer."""


def wrong_weights(case: Case) -> Cause | None:
    """Changes one weight at a time, and keeps each change that helps, until the values agree."""
    weights = [it for it in case.weights if it.weight or case.parameters][-_MOST_WEIGHTS:]
    made, error = dict[Node, _Change](), case.error
    like = case.pairing.parameters.like
    foreign = [it for it in weights if set(like(it)).isdisjoint(case.parameters)]
    # A bias hardly helps until its kernel is right, so foreign weights get a second turn.
    for weight in [*foreign, *(it for it in weights if it not in foreign), *foreign]:
        arrays = {node: change.array for node, change in made.items()}
        for change in _changes(case, weight, arrays):
            left = case.error_with(arrays | {weight: change.array})
            if case.is_mended(left):
                return _cause(case, _needed(case, made | {weight: change}))
            if left < error * 0.99 or math.isinf(error):
                made[weight], error = change, left
    return None


def _needed(case: Case, made: dict[Node, _Change]) -> dict[Node, _Change]:
    """The changes without those that only seemed to help."""
    for weight in list(made):
        rest = {node: change for node, change in made.items() if node is not weight}
        if rest and case.mended_by({node: change.array for node, change in rest.items()}):
            made = rest
    return made


def _cause(case: Case, made: dict[Node, _Change]) -> Cause:
    pairing = case.pairing
    made = {weight: _named(case, weight, change) for weight, change in made.items()}
    rules = [
        rule
        for weight, change in made.items()
        for rule in rules_for(pairing, weight, change.array, case.parameters, change.regrouping)
    ]
    (first, change), *others = made.items()
    name = quoted([first.weight]) if first.weight else f"The array of shape {list(first.shape)}"
    more = [weight.weight for weight, _ in others if weight.weight]
    text = f"{name} {change.text}{change.particulars}."
    if more:
        text += f" {quoted(more)} must change too."
    # An offset or a factor may as well be missing from the code, and a table was made by it.
    is_exact = bool(first.weight) and not change.text.startswith(("needs an offset", _SCALED))
    node = case.first_user(first)
    return Cause(text, node, rules, kind=change.text, is_exact=is_exact, is_of_weights=True)


def _changes(case: Case, weight: Node, others: dict[Node, Array]) -> Iterator[_Change]:
    own, held = read_weight(weight), case.pairing.parameters.like(weight)
    if own.squeeze().ndim == 1 and not others:
        for offset, side in [(-1, "port"), (1, "reference")]:
            text = f"needs an offset of {offset}, as when only the {side} takes it as 1 + scale"
            yield _Change(own + offset, text)
    for parameter in (it for it in case.parameters if it.size == weight.size):
        array = _values_of(case, parameter)
        if array is None:
            continue
        text, which = "does not have the values of the reference's ", parameter.name
        if parameter in held:
            text, which = _REORDERED, ""
        elif held and held[0].moments.deviation:
            text = "is swapped with another: it has the reference's "
            which = f"{held[0].name}, and needs {parameter.name}"
        elif own.any() and _is_multiple(Moments.of(own), parameter.moments, case):
            text, which = _SCALED, f"{parameter.moments.rms / Moments.of(own).rms:.4g}"
        for layout in layouts_between(array.shape, weight.shape)[0][:_MOST_LAYOUTS]:
            yield _Change(layout.apply(array), text, particulars=which)
    yield from _reorderings(case, weight, every=not others)


def _reorderings(case: Case, weight: Node, *, every: bool) -> Iterator[_Change]:
    """A weight's own elements in the orders that are known to be mixed up."""
    own, axes = read_weight(weight), window_axes(weight)
    if axes:
        yield _Change(np.flip(own, axes), "needs its window flipped")
        channels = [axis for axis in range(own.ndim) if axis not in axes]
        if len({own.shape[axis] for axis in channels}) == 1:
            both = np.flip(own, axes).swapaxes(*channels[:2])
            yield _Change(both, "is transposed, and needs its window flipped")
    if every:
        for regrouping, text in _regroupings(case, weight):
            yield _Change(regrouping.apply(own), text, regrouping)


def _named(case: Case, weight: Node, change: _Change) -> _Change:
    """Says which order a weight is in, once it is known to need another."""
    if change.text != _REORDERED:
        return change
    own = read_weight(weight)
    for other in _reorderings(case, weight, every=True):
        if np.allclose(other.array, change.array, 1e-2, 0):
            return change._replace(text=other.text)
    for axis in range(own.ndim):
        if np.allclose(np.flip(own, axis), change.array, 1e-2, 0):
            return change._replace(text=f"has its axis {axis} reversed")
    if own.squeeze().ndim > 1 and case.pairing.parameters.laid_out(own.astype(weight.dtype)):
        return change._replace(text="is transposed")
    return change


def _is_multiple(ours: Moments, theirs: Moments, case: Case) -> bool:
    scaled = np.multiply(ours, theirs.rms / ours.rms)
    limit = 4 * case.pairing.tolerance
    return np.allclose(scaled, theirs, limit, limit * theirs.rms)


def _values_of(case: Case, parameter: Parameter) -> Array | None:
    """A parameter's elements, from the reference or else from a weight of the port with them."""
    if parameter.read:
        return parameter.read()
    size, pairing = parameter.size, case.pairing
    weights = (it for it in [*case.weights, *pairing.program.weights] if it.size == size)
    holder = next((it for it in weights if parameter in pairing.parameters.like(it)), None)
    return None if holder is None else read_weight(holder)


def _regroupings(case: Case, weight: Node) -> Iterator[tuple[Regrouping, str]]:
    sides = {side for it in case.anchors if it.live for side in it.shape[1:] + it.shape[:1]}
    ours, theirs = np.sort(case.array, None), np.sort(case.expected, None)
    is_reordered = np.allclose(ours, theirs, atol=case.match.value.moments.rms / 20)
    for axis, length in enumerate(weight.shape):
        for side in (it for it in sides if 1 < it < length and length % it == 0):
            if all(length != anchor.shape[-1] for anchor in case.anchors if anchor.shape):
                text = "is for a flatten in another order, as of NCHW against NHWC"
                yield Regrouping(axis, side, length // side), text
                yield Regrouping(axis, length // side, side), text
        for head in range(4, min(length, _WIDEST_HEAD) + 1, 2):
            if is_reordered and length % head == 0:
                text = "has its channels in the other rotary order: interleaved against halves"
                yield Regrouping(axis, head // 2, 2), text
                yield Regrouping(axis, 2, head // 2), text


def scaled_weight(case: Case) -> Cause | None:
    """A weight that needs a constant factor, as when one side folds attention's scale into it."""
    scale, _ = fitted_line(case.array, case.expected)
    # A weight that equals the reference's is right, and the factor is then the code's to apply.
    changed = [it for it in case.weights[-2:] if not case.pairing.parameters.like(it)]
    own = {weight: read_weight(weight) for weight in changed}
    if not (own and math.isfinite(scale) and scale):
        return None
    for factor in roundings(scale):
        arrays = {weight: array * factor for weight, array in own.items()}
        if case.mended_by(arrays):
            made = {it: _Change(x, _SCALED, particulars=f"{factor:g}") for it, x in arrays.items()}
            return _cause(case, _needed(case, made))
    return None
