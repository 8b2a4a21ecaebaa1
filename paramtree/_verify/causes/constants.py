"""Causes that are one number: an epsilon, another constant in the code, a scale or a shift."""

import math

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._running.matching import Match
from paramtree._running.pairing import Pairing
from paramtree._running.program import Node
from paramtree._running.rounding import relative_error
from paramtree._running.run import as_numbers
from paramtree._verify.causes.case import Case, Cause, fitted_line, roundings

_EPSILONS = [10.0**-power for power in range(1, 13)]
_ROLES = {"mul": "multiplies by", "div": "divides by", "add": "adds", "sub": "subtracts"}
_MOST_CONSTANTS = 8


def epsilon(case: Case) -> Cause | None:
    """A small number that is added before a root or a division."""
    theirs = [number for value in case.theirs for number in value.constants if 0 < number < 0.1]
    for constant, user, own in _constants(case):
        guards = any(it.op in ("rsqrt", "sqrt", "div", "pow") for it in user.users)
        if user.op in ("add", "max") and 0 <= own < 0.1 and (guards or own < 1e-3):
            errors = {new: case.error_with({constant: new}) for new in [*theirs, *_EPSILONS]}
            best = min(errors.values())
            # Values too small to matter all fit, so a number that the reference has comes first.
            new = next(new for new, error in errors.items() if error <= 1.5 * best)
            if case.is_mended(errors[new]):
                bound = " or less" * (new not in theirs and case.mended_by({constant: 0.0}))
                return Cause(
                    f"The port's epsilon is {own:g}, and the reference's {new:g}{bound}.", user
                )
    return None


def stated_epsilon(pairing: Pairing, node: Node, match: Match) -> Cause | None:
    """An epsilon other than that in the reference's code, even if its effect is rounding's size."""
    theirs = [number for number in match.value.constants if 0 < number < 1e-3]
    if not theirs or match.distance > pairing.tolerance * 100 or pairing.rtol:
        return None
    case = Case(pairing, node, match)
    ours = [own for _, _, own in _constants(case) if 0 < own < 1e-3]
    same = any(math.isclose(a, b, rel_tol=0.01) for a in ours for b in theirs)
    return epsilon(case) if ours and not same else None


def other_constant(case: Case) -> Cause | None:
    """Any number in the code, such as attention's scale or the base of rotary positions."""
    # A mean's divisor or a polynomial's term is not the user's choice, so theirs come first.
    found = sorted(_constants(case), key=lambda it: not (it[1].landmark or it[1].op == "pow"))
    for constant, user, own in found[:_MOST_CONSTANTS]:
        if not own or abs(own) > 1e9 or (new := _fitted(case, constant, own)) is None:
            continue
        if any(source.live for source in user.inputs) and user.op in _ROLES:
            theirs = "the reference's scale" if user.op in ("mul", "div") else "the reference"
            text = f"The port {_ROLES[user.op]} {own:.6g}, and {theirs} needs {new:g}."
            return Cause(text, user, kind="constant")
        role = (
            "base"
            if user.op in ("pow", "log") and user.inputs[0].origin is constant
            else "constant"
        )
        return Cause(f"The port has the {role} {own:.6g}, and the reference needs {new:g}.", user)
    return None


def scale_or_shift(case: Case) -> Cause | None:
    """The whole value is a multiple of the right one, or is off by a constant."""
    if how := affine_change(
        case.array, case.expected, max(case.pairing.tolerance, case.error / 1e3)
    ):
        return Cause(
            f"The reference's value is the port's {how}.", case.last_computation, kind="scale"
        )
    return None


def affine_change(array: Array, expected: Array, tolerance: float) -> str | None:
    """The scale and shift that make an array agree with another, in words. None if none do."""
    scale, shift = fitted_line(array, expected)
    if not (math.isfinite(scale) and scale):
        return None
    simplest = [(a, 0.0) for a in roundings(scale)] + [(1.0, b) for b in roundings(shift)]
    for a, b in [*simplest, *((float(f"{scale:.{n}g}"), float(f"{shift:.{n}g}")) for n in (3, 7))]:
        if (a, b) != (1, 0) and relative_error(array * a + b, expected) <= 2 * tolerance:
            words = [f"times {a:g} (a constant scale)"] * (a != 1)
            return " ".join(
                words + [f"{'plus' if b > 0 else 'minus'} {abs(b):g} (a constant shift)"] * (b != 0)
            )
    return None


def _constants(case: Case) -> list[tuple[Node, Node, float]]:
    """The numbers in the stretch's code, each with the operation that uses it and its value."""
    scalars = (n for n in case.stretch if n.op == "constant" and n.is_float and n.size == 1)
    found = [(n, case.first_user(n), float(case.pairing.array(n).item())) for n in scalars]
    # The root or the inverse of a number is a number too, and the one that the model uses.
    for at, (node, user, own) in enumerate(found):
        while user.size == 1 and not user.live and user is not node and user.op != "log":
            node, user, own = user, case.first_user(user), float(case.pairing.array(user).item())
        found[at] = node, user, own
    return [it for it in dict.fromkeys(found) if it[0].is_float and math.isfinite(it[2])]


def _fitted(case: Case, constant: Node, own: float) -> float | None:
    """The value of a constant that mends the fault, by Gauss-Newton steps on its logarithm."""

    def result(log_factor: float) -> Array:
        changed = np.full(constant.shape, own * math.exp(log_factor))
        return as_numbers(case.result_with({constant: changed})).astype(np.float64).ravel()

    expected, step = case.expected.ravel(), 0.1 if case.pairing.tolerance > 1e-4 else 0.01
    starts = [0.0] if case.first_user(constant).live else np.log([1, 0.01, 0.1, 10, 100])
    at = min(starts, key=lambda start: relative_error(result(start), expected))
    error = math.inf
    with np.errstate(all="ignore"):
        for _ in range(12):
            array = result(at)
            previous, error = error, relative_error(array, expected)
            if not error < 0.9 * previous:
                break
            slope = (result(at + step) - array) / step
            at += np.clip(np.nan_to_num(slope @ (expected - array) / (slope @ slope)), -1, 1)
    if not case.is_mended(min(error, previous)):
        return None
    limit = 2 * max(min(error, previous), case.pairing.tolerance / 4)
    for new in roundings(own * math.exp(at)):
        if (left := case.error_with({constant: np.full(constant.shape, new)})) <= limit:
            return new if case.is_mended(left) else None
    return None
