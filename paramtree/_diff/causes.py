"""Finds the simple cause of a change, if it has one: a cast, a scale, a shift, another order.

The figures of the first comparison suggest hypotheses. Each is then tested by comparing b with what
the hypothesis would make of a.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from paramtree._core.leaves import dtypes, views
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region
from paramtree._diff.leaf_change import Cause
from paramtree._numerics import decoding
from paramtree._numerics.arithmetic import Affine
from paramtree._numerics.casts import Cast, float_limits
from paramtree._numerics.changes import Change, Tolerance
from paramtree._numerics.engine import walk
from paramtree._numerics.reductions import compare, measure

_RELATED = 0.9
"""The cosine above which a leaf of another shape is taken for the same weights."""

_MOST_ORDERS, _MOST_AXES = 4, 6
_SMALL = 1 << 14
"""Up to this size, a second read of a leaf costs nothing."""

_LONGEST_AXIS = 1 << 20
"""A longer axis is not searched for a reordering, since its hashes are held in memory."""

_NARROW_FLOATS = {
    "float32": 2.0**-23,
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "float8_e4m3fn": 2.0**-3,
    "float8_e5m2": 2.0**-2,
}
"""The dtypes that weights pass through, with their relative spacing."""

_LEAST_ROUNDING = 1 / 8
"""Rounding moves values by 0.14 to 0.29 of that spacing, in the root mean square."""


class Explanation(NamedTuple):
    """The proven cause of a change."""

    kind: Cause
    factor: float | None = None
    offset: float | None = None
    axis: int | None = None
    through: str | None = None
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
        broken = change and _broken(change)
        if broken:
            found[name] = Explanation(broken)
        elif change and not change.rows and not change.max_abs:
            if a.dtype_name != b.dtype_name:
                found[name] = Explanation("cast")
        elif not (a.is_global() or b.is_global()):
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
            kind = _broken(test) or explanation.kind
            best[name], found[name] = test.distance, Explanation(kind, change=test)
    rest = [n for n in changes if n not in found and _may_be_reordered(*pairs[n], changes[n])]
    alike = [_rounded_alike(*pairs[name]) for name in rest]
    axes = walk(alike, lambda at, _: _SliceHashes(alike[at]), _SliceHashes.moved_axis, "Explaining")
    for name, axis in zip(rest, axes, strict=True):
        if axis is not None:
            found[name] = Explanation("reordered", axis=axis)
    reshaped = {name: pair for name, pair in pairs.items() if name not in changes}
    return found | dict(_broken_in_another_shape(reshaped))


def _broken_in_another_shape(
    pairs: Mapping[str, tuple[Leaf, Leaf]],
) -> Iterator[tuple[str, Explanation]]:
    """Finds the leaves that have NaN or Inf only in b, by counting, as they may not line up."""
    counted = zip(pairs, measure([b for _, b in pairs.values()]), strict=True)
    suspects = {name: new for name, new in counted if new.nan or new.inf}
    olds = measure([pairs[name][0] for name in suspects])
    for (name, new), old in zip(suspects.items(), olds, strict=True):
        if new.nan and not old.nan:
            yield name, Explanation("nan")
        elif new.inf and not old.inf:
            yield name, Explanation("inf")


def _broken(change: Change) -> Cause | None:
    if change.new_nan:
        return "nan"
    return "inf" if change.new_inf else None


def _epsilon(a: Leaf, b: Leaf) -> float:
    """Returns the relative spacing of the coarser of two float dtypes, or 0 for other dtypes."""
    floats = dtypes.kind(a.dtype_name) == dtypes.kind(b.dtype_name) == "float"
    return max(float_limits(leaf.dtype_name)[0] for leaf in (a, b)) if floats else 0


def _rounded_alike(a: Leaf, b: Leaf) -> tuple[Leaf, Leaf]:
    """Casts the more precise of two float leaves to the other's dtype, so that a cast cancels."""
    if a.dtype_name == b.dtype_name or not _epsilon(a, b):
        return a, b
    return (Cast(a, b.dtype_name), b) if a.itemsize >= b.itemsize else (a, Cast(b, a.dtype_name))


def _keeps_its_norm(a: Leaf, b: Leaf, change: Change) -> bool:
    cast = _epsilon(a, b) / 2 if a.dtype_name != b.dtype_name else 0
    return math.isclose(change.norm_a, change.norm_b, rel_tol=1e-5 + cast)


def _may_be_reordered(a: Leaf, b: Leaf, change: Change) -> bool:
    """Says whether a change is worth a second read, which slight training is not."""
    if change.nonfinite or not change.rows or a.is_global() or b.is_global():
        return False
    if "complex" in a.dtype_name + b.dtype_name or max(a.shape, default=0) > _LONGEST_AXIS:
        return False
    # Values that swap places differ by about their spread, which in a norm's scale may be slight.
    least = change.norm_a * change.unit / math.sqrt(a.size) / (1000 if a.size <= _SMALL else 2)
    return (
        change.low < 0 < change.high and change.max_abs >= least and _keeps_its_norm(a, b, change)
    )


def _same_shape(a: Leaf, b: Leaf, change: Change) -> Iterator[_Hypothesis]:
    """Yields the hypotheses that a change's figures allow."""
    if change.nonfinite:
        return
    eps = _epsilon(a, b)
    if a.dtype_name != b.dtype_name and (not eps or change.distance <= eps * change.norm_a * 4):
        yield _Hypothesis(Explanation("cast"), Cast(a, b.dtype_name), b, Tolerance())
    if not change.rows or a.size < 2:
        return
    yield from _roundings(a, b, change)
    if change.norm_a and change.norm_b:
        factor = change.cosine * change.norm_b / change.norm_a
        gap = abs(factor - 1)
        # A scale leaves b - a parallel to a, up to rounding.
        if 0 < eps < gap and gap * change.norm_a > 0.95 * change.distance:
            rtol = max(2 * eps, min(gap / 100, 1e-3))
            atol = 4 * eps / float_limits(b.dtype_name)[1]  # The spacing of subnormal values.
            scaled = Affine([a], "float64", scale=factor)
            yield _Hypothesis(Explanation("scaled", factor), scaled, b, Tolerance(atol, rtol))
    yield from _shift(a, b, change)
    if _keeps_its_norm(a, b, change) and change.cosine < 0.999:
        a, b = _rounded_alike(a, b)
        for order in _orders(a, b):
            yield _Hypothesis(Explanation("transposed"), views.Transposed(a, order), b, Tolerance())


def _roundings(a: Leaf, b: Leaf, change: Change) -> Iterator[_Hypothesis]:
    """Yields the narrower dtypes that one side may have gone through to become the other.

    Slight training moves weights as little, so the sample must agree before anything is read.
    What starts as a constant, or in a narrow dtype, may round back to that after training. So the
    rounded side must vary, and if it came first, the change must be as large as rounding makes it.
    """
    eps = _epsilon(a, b)
    ways: list[tuple[Cause, Leaf, Leaf, int]] = [("rounded", a, b, 0), ("unrounded", b, a, 1)]
    for kind, exact, rounded, side in ways:
        before, after = change.sample[side], change.sample[1 - side]
        if not eps or not np.ptp(after):
            continue
        for name, spacing in _NARROW_FLOATS.items():
            if spacing <= eps or change.distance > spacing * change.norm_a:
                continue
            if _has_more_digits(after, spacing):  # This spares importing ml_dtypes for the cast.
                continue
            if kind == "unrounded" and change.distance < _LEAST_ROUNDING * spacing * change.norm_a:
                continue
            if np.array_equal(Cast(HeldLeaf(before), name).read().astype(after.dtype), after):
                guess = Cast(Cast(exact, name), rounded.dtype_name)
                yield _Hypothesis(Explanation(kind, through=name), guess, rounded, Tolerance())


def _has_more_digits(values: Array, spacing: float) -> bool:
    """Says whether float32 values have digits that a dtype with this spacing does not hold."""
    low_bits = int(spacing / _NARROW_FLOATS["float32"]) - 1
    return values.dtype == np.float32 and bool((values.view(np.uint32) & low_bits).any())


def _shift(a: Leaf, b: Leaf, change: Change) -> Iterator[_Hypothesis]:
    """Yields a shift by a constant, if all values moved one way and by more than rounding."""
    kinds = {dtypes.kind(a.dtype_name), dtypes.kind(b.dtype_name)}
    if change.low < 0 < change.high or kinds & {"bool", "complex"}:
        return
    eps, root = _epsilon(a, b), math.sqrt(a.size)
    if not eps and max(change.norm_a, change.norm_b) * change.unit >= 2**52:
        return  # A float64 would round such integers.
    size, typical = (norm * change.unit / root for norm in (change.distance, change.norm_b))
    offset = change.low if change.low == change.high else math.copysign(size, change.high or -1)
    if size > 2 * eps * typical and change.high - change.low <= 4 * eps * (size + typical * root):
        # Each side was rounded, and so the estimate of the offset is a little off too.
        atol = eps * (size + typical / root) + 1e-5 * size
        shifted = Affine([a], "float64", offset=offset)
        yield _Hypothesis(Explanation("shifted", offset=offset), shifted, b, Tolerance(atol, eps))


def _other_shape(a: Leaf, b: Leaf, tolerance: Tolerance) -> Iterator[_Hypothesis]:
    """Yields the ways in which a could be lined up with a b of another shape."""
    if not (a.size and b.size):
        return
    if a.size == b.size:
        yield _Hypothesis(Explanation("regrouped"), views.reshaped(a, b.shape), b, tolerance)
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
    if len(a.shape) > _MOST_AXES:
        return []
    _, *orders = itertools.permutations(range(len(a.shape)))  # The first changes nothing.
    orders.reverse()
    return [o for o in orders if tuple(a.shape[axis] for axis in o) == b.shape][:_MOST_ORDERS]


class _SliceHashes:
    """Finds the axis along which two leaves hold the same slices in another order.

    Each slice along each axis gets a 64-bit hash of its values and their places within it. The
    hash is a sum, so blocks can be added in any order.
    """

    def __init__(self, pair: Sequence[Leaf]) -> None:
        self._pair = pair
        self._hashes = [np.zeros((2, length), np.uint64) for length in pair[0].shape]

    def add(self, region: Region, *blocks: Array) -> None:
        places = [np.arange(axis.start + 1, axis.stop + 1, dtype=np.uint64) for axis in region]
        weights = [_mixed(_mixed(at) + np.uint64(k)) | np.uint64(1) for k, at in enumerate(places)]
        for side, (leaf, block) in enumerate(zip(self._pair, blocks, strict=True)):
            values = decoding.widest(decoding.numbers(block, leaf.dtype_name, "a")) + 0  # No -0.0.
            hashed = _mixed(values.view(np.uint64)).reshape(block.shape)
            for axis, hashes in enumerate(self._hashes):
                total = hashed
                for other in reversed(range(block.ndim)):
                    if other != axis:
                        total = np.einsum("...i,i", np.moveaxis(total, other, -1), weights[other])
                hashes[side, region[axis]] += total

    def merge(self, later: Self) -> None:
        for mine, theirs in zip(self._hashes, later._hashes, strict=True):
            mine += theirs

    def moved_axis(self) -> int | None:
        for axis, (a, b) in enumerate(self._hashes):
            if not np.array_equal(a, b) and np.array_equal(np.sort(a), np.sort(b)):
                return axis
        return None


def _mixed(bits: Array) -> Array:
    """Scrambles 64-bit integers one to one, so that every bit affects the low ones."""
    for shift in (32, 29):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(0x9E3779B97F4A7C15)
    bits ^= bits >> np.uint64(32)
    return bits
