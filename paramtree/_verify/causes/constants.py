"""Causes that are one number: an epsilon, another constant in the code, a scale or a shift."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.arrays import (
    as_numbers,
    fitted_line,
    is_narrow,
    relative_error,
    rounded,
    roundings,
    unmasked,
    widened,
)
from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.weights import read_weight
from paramtree._verify.causes.case import Case, Cause, Changes

_EPSILONS = [10.0**-power for power in range(1, 13)]
_LARGEST_EPSILON, _USUAL_EPSILON = 0.1, 1e-3
_ROLES = {"mul": "multiplies by", "div": "divides by", "add": "adds", "sub": "subtracts"}
_LARGEST_CONSTANT = 1e9
"""A larger number is a mask's."""
_MOST_CONSTANTS = 10
_FITTING_STEPS = 12


class _Constant(NamedTuple):
    """A number in the code, with a node for each time that it is used."""

    nodes: Sequence[Node]
    user: Node
    own: float

    def changed(self, new: float) -> Changes:
        return {node: np.full(node.shape, new, widened(node.dtype)) for node in self.nodes}


def epsilon(case: Case) -> Cause | None:
    """A small number that is added before a root or a division."""
    theirs = [it for it in case.constants if 0 < it < _LARGEST_EPSILON]
    for constant in _constants(case):
        user, own = constant.user, constant.own
        if _is_epsilon(constant):
            errors = {new: case.error_with(constant.changed(new)) for new in [*theirs, *_EPSILONS]}
            best = min(errors.values())
            # Values too small to matter all fit, so a number that the reference has comes first.
            new = next(new for new, error in errors.items() if error <= 1.5 * best)
            if case.is_mended(errors[new]):
                is_bound = new not in theirs and case.mended_by(constant.changed(0))
                bound = " or less" if is_bound else ""
                text = f"The port's epsilon is {own:g}, and the reference's {new:g}{bound}."
                if theirs and new not in theirs:  # It may make up for a scale, or stand elsewhere.
                    text = f"The port's epsilon is {own:g}, and needs {new:g}{bound} to agree."
                return Cause(text, user, kind=text, is_exact=True)
    return None


def stated_epsilon(pairing: Pairing, node: Node, match: Match) -> Cause | None:
    """An epsilon other than that in the reference's code, even if its effect is rounding's size."""
    largest = max([100 * pairing.tolerance, *(4 * it for it in pairing.inexact.values())])
    if match.distance > largest or pairing.rtol or not node.live:
        return None
    constants = (x for value in pairing.leading_to(match.value) for x in value.constants)
    theirs = [number for number in constants if 0 < number < _USUAL_EPSILON]
    if not theirs:
        return None
    case = Case(pairing, node, match)
    ours = [it for it in _constants(case) if _is_epsilon(it)]
    if not ours or any(math.isclose(a.own, b, rel_tol=0.01) for a in ours for b in theirs):
        return None
    # Rounded weights would hide what changing it does.
    if len(ours) == len(set(theirs)) == 1 and any(it in pairing.inexact for it in case.weights):
        text = f"The port's epsilon is {ours[0].own:g}, and the reference's {theirs[0]:g}."
        return Cause(text, ours[0].user, kind=text, is_exact=True)
    return epsilon(case)


def _is_epsilon(constant: _Constant) -> bool:
    user = constant.user
    guards = any(it.op in ("rsqrt", "sqrt", "div", "pow") for it in user.users)
    is_small = 0 <= constant.own < _LARGEST_EPSILON
    return user.op in ("add", "max") and user.is_float and guards and is_small


def other_constant(case: Case) -> Cause | None:
    """Any number in the code, such as attention's scale, the rotary base or a weight decay."""
    # A mean's divisor or a polynomial's term is not the user's choice, so theirs come first.
    found = sorted(_constants(case), key=lambda it: not (it.user.comparable or it.user.op == "pow"))
    found.sort(key=lambda it: it.user in case.pairing.proved)
    # A library's zero is what a sum starts from, or what a variance is kept above.
    found = [it for it in found if it.own or not it.user.place.library]
    if case.node.phase == "update":  # Any factor of an update could stand in for another.
        theirs = np.abs(case.constants)
        found = [it for it in found if not np.isclose(abs(it.own), theirs, 1e-6, 0).any()]
    mending = []
    for constant in found[:_MOST_CONSTANTS]:
        new = _mending(case, constant)
        if new is not None:
            mending.append((constant, new))
    if not mending:
        return None
    # Where several would do, the number that was meant is the one with the fewest digits.
    constant, new = min(mending, key=lambda it: len(roundings(it[1])))
    user, own = constant.user, f"{constant.own:.6g}"
    is_first = user.inputs[0].origin in constant.nodes
    if user.op in ("mul", "add") or (user.op in _ROLES and not is_first):
        what = f"{_ROLES[user.op]} {own}"
    elif user.op in ("pow", "log") and is_first:
        what = f"has the base {own}"
    else:
        what = f"has the {'index' if user.op.startswith('dynamic') else 'constant'} {own}"
    if user.place.library.startswith("optax"):
        what += f" in {user.place.library}"
    text = f"The port {what}, and needs {new:g} there to agree."
    return Cause(text, user, kind="constant", others=[it.user for it, _ in mending])


def scale_or_shift(case: Case) -> Cause | None:
    """The whole value is a multiple of the right one, or is off by a constant."""
    tolerance = max(case.pairing.tolerance, min(case.error / 1e3, 1e-5))
    how = affine_change(case.array, case.expected, tolerance)
    if how is None:
        return None
    text = f"The reference's value is the port's {how}."
    return Cause(text, case.last_computation, kind="scale", may_be_passed=True)


def other_change(case: Case) -> Cause | None:
    """A weight's change that is a multiple of the right one, or lacks a multiple of the weight."""
    changes = case.pairing.program.changes.values()
    before = next((it.before for it in changes if case.node in (it.node, *it.earlier)), None)
    if before is None:
        return scale_or_shift(case)
    arrays = case.array, read_weight(before), case.expected
    own, weight, expected = (case.match.elements(it).astype(np.float64) for it in arrays)
    if not np.isfinite(own).all() or not np.isfinite(expected).all():
        return None
    with np.errstate(all="ignore"):
        scale, decay = own @ expected / (own @ own), weight @ (expected - own) / (weight @ weight)
    sign, more = ("minus", "more") if decay < 0 else ("plus", "less")
    decayed = f"{sign} {abs(decay):.3g} times the weight, as {more} weight decay gives"
    options = {f"times {scale:.4g}": own * scale, decayed: own + decay * weight}
    for how, array in options.items():
        if relative_error(array, expected) < max(case.error / 100, case.pairing.tolerance):
            text = f"The reference's change is the port's {how}."
            return Cause(text, case.last_computation, kind="change")
    return None


def affine_change(array: Array, expected: Array, tolerance: float) -> str | None:
    """The scale and shift that make an array agree with another, in words. None if none do."""
    array, expected = (np.asarray(it, np.float64) for it in (array, expected))
    scale, shift = fitted_line(array, expected)
    # Any two arrays with only two values at the same places are on one line.
    if not (math.isfinite(scale) and scale) or np.unique(array.ravel()[:4096]).size < 3:
        return None
    simplest = [(a, 0.0) for a in roundings(scale)] + [(1.0, b) for b in roundings(shift)]
    for a, b in [*simplest, *((float(f"{scale:.{n}g}"), float(f"{shift:.{n}g}")) for n in (3, 7))]:
        if (a, b) != (1, 0) and relative_error(array * a + b, expected) <= 2 * tolerance:
            words = [] if a == 1 else [f"times {a:g} (a constant scale)"]
            if b:
                words.append(f"{'plus' if b > 0 else 'minus'} {abs(b):g} (a constant shift)")
            return " ".join(words)
    return None


def _constants(case: Case) -> list[_Constant]:
    """The numbers that meet an array in the segment, the latest first.

    One that is worked out from others, as by a root or a schedule, counts as it is used.
    """
    found: dict[object, _Constant] = {}
    for user in reversed(case.segment):
        if user.rearranges or user.op in ("gather", "pad") or not (user.live or user.size > 1):
            continue
        for node in (it.origin for it in user.inputs):
            if node.size != 1 or node.live or node.weight is not None:
                continue
            is_base = node.op == "log"
            holder, node = (node, node.inputs[0].origin) if is_base else (user, node)
            if node.has_numbers and node.dtype.kind not in "bc":
                own = _as_written(node, float(case.pairing.array(node).item()))
                # An index is another in each step, and only one of those need be wrong.
                key = (user.site, user.place.library, own) if node.is_float else node
                known = found.setdefault(key, _Constant([], holder, own))
                found[key] = known._replace(nodes=[*known.nodes, node])
    return [it for it in found.values() if abs(it.own) < _LARGEST_CONSTANT]


def _as_written(node: Node, number: float) -> float:
    """The shortest number that a narrow constant could have been rounded from."""
    if not is_narrow(node.dtype) or not math.isfinite(number):
        return number
    wanted = rounded(number, node.dtype)
    return next((it for it in roundings(number) if rounded(it, node.dtype) == wanted), number)


def _mending(case: Case, constant: _Constant) -> float | None:
    """The simplest value of a constant that mends the fault."""
    own = constant.own
    if not constant.nodes[0].is_float:
        return next((x for x in (own - 1, own + 1) if case.mended_by(constant.changed(x))), None)
    errors = {new: case.error_with(constant.changed(new)) for new in _likely(case, constant)}
    best = min(errors, key=errors.__getitem__)
    if not case.is_mended(errors[best]):
        best = _fitted(case, constant, best if errors[best] < case.error or not own else own)
        if not case.mended_by(constant.changed(best)):
            return None
    return next(new for new in [*roundings(best), best] if case.mended_by(constant.changed(new)))


def _likely(case: Case, constant: _Constant) -> Iterator[float]:
    theirs = [it for it in case.constants if it and abs(it) < _LARGEST_CONSTANT]
    yield from [*list(dict.fromkeys(theirs))[:4], -constant.own, 1.0, 0.0]
    if constant.own:
        yield 1 / constant.own
    if not constant.user.live:  # A base or a frequency may be far off, and has many false minima.
        yield from (constant.own * factor for factor in (0.01, 0.1, 0.5, 2, 10, 100))


def _fitted(case: Case, constant: _Constant, start: float) -> float:
    """The value of a constant that brings the node closest, by Gauss-Newton steps."""
    is_linear = not start or constant.user.op in ("add", "sub")

    def number(at: float) -> float:
        return start + at if is_linear else start * math.exp(at)

    def result(at: float) -> Array:
        array = as_numbers(case.result_with(constant.changed(number(at))))
        return case.match.zeroed(unmasked(array)).astype(np.float64).ravel()

    expected = case.match.zeroed(unmasked(case.expected)).ravel()
    at, best, least = 0.0, 0.0, math.inf
    step = 0.5 if case.error < 1e-3 else 0.01
    with np.errstate(all="ignore"):
        for _ in range(_FITTING_STEPS):
            array = result(at)
            error = relative_error(array, expected)
            if not error < 0.97 * least:
                break
            best, least = at, error
            slope = (result(at + step) - array) / step
            at += float(np.clip(np.nan_to_num(slope @ (expected - array) / (slope @ slope)), -2, 2))
    return number(best)
