"""Finds the simple cause of a change, if it has one: a cast, a transpose, a scale, new rows.

The figures of the first comparison suggest hypotheses. Each is then tested by comparing b with what
the hypothesis would make of a.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from paramtree._core import dtypes, views
from paramtree._core.leaf import Leaf
from paramtree._diff.leaf_change import Cause
from paramtree._numerics.casts import Cast, Scaled, float_limits
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare, is_global

_RELATED = 0.9
"""The cosine above which a leaf of another shape is taken for the same weights."""

_MOST_ORDERS, _MOST_AXES = 4, 6


class Explanation(NamedTuple):
    """The proven cause of a change."""

    kind: Cause
    factor: float | None = None
    change: Change | None = None
    """For leaves of different shapes, their change once lined up."""


class _Hypothesis(NamedTuple):
    explanation: Explanation
    a: Leaf
    b: Leaf
    tolerance: Tolerance


def explain(
    pairs: Mapping[str, tuple[Leaf, Leaf]], changes: Mapping[str, Change], tolerance: Tolerance
) -> dict[str, Explanation]:
    """Finds the cause of each pair's change. `changes` has those of the pairs of equal shape."""
    found, trials = {}, []
    for name, (a, b) in pairs.items():
        change = changes.get(name)
        if change and (change.new_nan or change.new_inf):
            found[name] = Explanation("nan" if change.new_nan else "inf")
        elif change and not change.rows and not change.max_abs:
            if a.dtype_name != b.dtype_name:
                found[name] = Explanation("cast")
        elif not (is_global(a) or is_global(b)):
            raised = _same_shape(a, b, change) if change else _other_shape(a, b, tolerance)
            trials += [(name, hypothesis) for hypothesis in raised]
    tests = compare([(h.a, h.b) for _, h in trials], [h.tolerance for _, h in trials], "Explaining")
    best: dict[str, float] = {}
    for (name, (explanation, *_)), test in zip(trials, tests, strict=True):
        if name in changes:
            if not test.rows:
                found.setdefault(name, explanation)
            continue
        related = not test.rows or test.cosine >= _RELATED or explanation.kind == "appended"
        if related and test.distance < best.get(name, math.inf):
            best[name], found[name] = test.distance, explanation._replace(change=test)
    return found


def _same_shape(a: Leaf, b: Leaf, change: Change) -> Iterator[_Hypothesis]:
    """Yields the hypotheses that a change's figures allow."""
    if change.nonfinite:
        return
    floats = dtypes.kind(a.dtype_name) == dtypes.kind(b.dtype_name) == "float"
    eps = max(float_limits(leaf.dtype_name)[0] for leaf in (a, b)) if floats else 0
    if a.dtype_name != b.dtype_name and (not floats or change.distance <= eps * change.norm_a * 4):
        yield _Hypothesis(Explanation("cast"), Cast(a, b.dtype_name), b, Tolerance())
    if not (change.rows and change.norm_a and change.norm_b):
        return
    factor = change.cosine * change.norm_b / change.norm_a
    gap = abs(factor - 1)
    # A scale leaves b - a parallel to a, up to rounding.
    if floats and a.size > 1 and gap > eps and gap * change.norm_a > 0.95 * change.distance:
        rtol = max(2 * eps, min(gap / 100, 1e-3))
        atol = 4 * eps / float_limits(b.dtype_name)[1]  # The spacing of subnormal values.
        yield _Hypothesis(
            Explanation("scaled", factor), Scaled(a, factor), b, Tolerance(atol, rtol)
        )
    if math.isclose(change.norm_a, change.norm_b, rel_tol=1e-5) and change.cosine < 0.999:
        for order in _orders(a, b):
            yield _Hypothesis(Explanation("transposed"), views.Transposed(a, order), b, Tolerance())


def _other_shape(a: Leaf, b: Leaf, tolerance: Tolerance) -> Iterator[_Hypothesis]:
    """Yields the ways in which a could be lined up with a b of another shape."""
    if not (a.size and b.size):
        return
    if a.size == b.size:
        flat = views.SplitAxes(views.MergedAxes(a, [a.shape]), [b.shape])
        yield _Hypothesis(Explanation("regrouped"), flat, b, tolerance)
        for order in _orders(a, b):
            yield _Hypothesis(Explanation("transposed"), views.Transposed(a, order), b, tolerance)
    elif len(a.shape) == len(b.shape):
        shape = tuple(map(min, a.shape, b.shape))
        kind: Cause = "appended" if a.shape == shape and shape[1:] == b.shape[1:] else "resized"
        yield _Hypothesis(
            Explanation(kind), views.Cropped(a, shape), views.Cropped(b, shape), tolerance
        )


def _orders(a: Leaf, b: Leaf) -> list[tuple[int, ...]]:
    """Lists the orders of a's axes that give b's shape, starting with the reversed one."""
    axes = range(len(a.shape) if len(a.shape) <= _MOST_AXES else 0)
    orders = list(itertools.permutations(axes))[:0:-1]
    return [o for o in orders if tuple(a.shape[axis] for axis in o) == b.shape][:_MOST_ORDERS]
