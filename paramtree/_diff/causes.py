"""Explains a change where something simple does: a cast, a transpose, a scale, appended rows.

A cheap sign raises each hypothesis. A second comparison, of b with what the hypothesis would make
of a, then proves or refutes it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from paramtree._core import dtypes, views
from paramtree._core.leaf import Leaf
from paramtree._diff.report import Kind
from paramtree._numerics.casts import Cast, Scaled, limits
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.reductions import compare, is_global

_RELATED = 0.9
"""The cosine above which a leaf of another shape is taken for the same weights."""

_MOST_ORDERS, _MOST_AXES = 4, 6


class Explanation(NamedTuple):
    kind: Kind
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
    """`changes` has the pairs of equal shape."""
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
    if change.nonfinite:
        return
    floats = dtypes.kind(a.dtype_name) == dtypes.kind(b.dtype_name) == "float"
    eps = max(limits(leaf.dtype_name)[0] for leaf in (a, b)) if floats else 0
    if a.dtype_name != b.dtype_name and (not floats or change.distance <= eps * change.norm_a * 4):
        yield _Hypothesis(Explanation("cast"), Cast(a, b.dtype_name), b, Tolerance())
    if not (change.rows and change.norm_a and change.norm_b):
        return
    factor = change.cosine * change.norm_b / change.norm_a
    gap = abs(factor - 1)
    # A scale leaves b - a parallel to a, up to rounding.
    if floats and a.size > 1 and gap > eps and gap * change.norm_a > 0.95 * change.distance:
        rtol = max(2 * eps, min(gap / 100, 1e-3))
        atol = 4 * eps / limits(b.dtype_name)[1]  # The spacing of subnormal values.
        yield _Hypothesis(
            Explanation("scaled", factor), Scaled(a, factor), b, Tolerance(atol, rtol)
        )
    if math.isclose(change.norm_a, change.norm_b, rel_tol=1e-5) and change.cosine < 0.999:
        for order in _orders(a, b):
            yield _Hypothesis(Explanation("transposed"), views.Transposed(a, order), b, Tolerance())


def _other_shape(a: Leaf, b: Leaf, tolerance: Tolerance) -> Iterator[_Hypothesis]:
    if not (a.size and b.size):
        return
    if a.size == b.size:
        flat = views.Split(views.Merged(a, [a.shape]), [b.shape])
        yield _Hypothesis(Explanation("regrouped"), flat, b, tolerance)
        for order in _orders(a, b):
            yield _Hypothesis(Explanation("transposed"), views.Transposed(a, order), b, tolerance)
    elif len(a.shape) == len(b.shape):
        shape = tuple(map(min, a.shape, b.shape))
        kind: Kind = "appended" if a.shape == shape and shape[1:] == b.shape[1:] else "resized"
        yield _Hypothesis(
            Explanation(kind), views.Cropped(a, shape), views.Cropped(b, shape), tolerance
        )


def _orders(a: Leaf, b: Leaf) -> list[tuple[int, ...]]:
    """The orders of a's axes that give b's shape, those that move the most axes first."""
    axes = range(len(a.shape) if len(a.shape) <= _MOST_AXES else 0)
    orders = list(itertools.permutations(axes))[:0:-1]
    return [o for o in orders if tuple(a.shape[axis] for axis in o) == b.shape][:_MOST_ORDERS]
