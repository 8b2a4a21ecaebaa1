"""Arithmetic on the arrays that are compared: widening them, and figures that describe them."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.layouts import Layout, layouts_between, sample_positions
from paramtree._core.leaves.regions import Shape

MASKED = -9e3
"""Attention masks add numbers below this, which then outweigh everything else in the array."""
LARGE = 1 << 16
"""Beyond this size, an array is not read or copied on the mere chance that it helps."""
_FOR_MASKED = -8.0
_ROW = 512
_TINY = 1e-10
"""Below this norm, the squares of an array's errors may be too small for float32."""
_GAP = 10
"""Masked entries are at least this many times as large as all others."""


@functools.cache
def is_float(dtype: Any) -> bool:
    """Whether a dtype is a real floating-point one, however narrow."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


@functools.cache
def is_narrow(dtype: Any) -> bool:
    """Whether a dtype is a floating-point one with fewer bits than float32."""
    return is_float(dtype) and jnp.dtype(dtype).itemsize < 4


def widened(dtype: Any) -> Any:
    """Returns float32 for a narrower float, and any other dtype as it is."""
    return np.dtype(np.float32) if is_narrow(dtype) else dtype


@functools.cache
def epsilon(dtype: Any) -> float:
    """The gap between 1 and the next number of a floating-point dtype."""
    return float(jnp.finfo(dtype).eps)


def narrowest(dtypes: Iterable[str]) -> str:
    """The floating-point dtype that rounds most."""
    return max(dtypes, key=epsilon, default="float32")


def commonest(dtypes: list[str]) -> str:
    """The dtype that comes most often, or the wider of two."""
    widest_first = sorted(set(dtypes), key=lambda name: -jnp.dtype(name).itemsize)
    return max(widest_first, key=dtypes.count, default="float32")


def as_numbers(array: Any) -> Array:
    """An array as NumPy's, with floats narrower than float32 widened."""
    numbers = np.asarray(array)
    return numbers.astype(np.float32) if is_narrow(numbers.dtype) else numbers


def rounded(array: Any, dtype: Any) -> Array:
    """An array after a cast to a floating-point dtype, and widened again."""
    with np.errstate(all="ignore"):
        return as_numbers(np.asarray(array).astype(jnp.dtype(dtype)))


def as_computed(array: Array, dtype: Any) -> Array:
    """An array in the dtype in which a node of this dtype is computed here."""
    with np.errstate(all="ignore"):
        return array.astype(widened(dtype), copy=False)


def unmasked(array: Array) -> Array:
    """An array as floats, with one small number for the huge negative ones that masks add.

    Two masked arrays can then be compared, whether they use -1e4, -1e30 or minus infinity.
    """
    if array.dtype.kind != "f":
        return array.astype(np.float64)
    low = array.min()
    if low < MASKED and low < -100 * float(array.max()):
        return np.where(array < MASKED, array.dtype.type(_FOR_MASKED), array)
    return array


def unmasked_if_real(array: Any) -> Array:
    """The same for any array. A complex one has no mask."""
    numbers = as_numbers(array)
    return numbers if numbers.dtype.kind == "c" else unmasked(numbers)


def norm(array: Array) -> float:
    """The L2 norm. Each row is summed in the array's dtype, and the rows in float64."""
    flat = array.ravel("K") if array.dtype.kind == "f" else np.abs(array.ravel() * 1.0)
    total = 0.0
    if flat.size > 8 * _ROW:
        whole = flat.size - flat.size % _ROW
        rows, flat = flat[:whole].reshape(-1, _ROW), flat[whole:]
        total = float(np.einsum("ij,ij->i", rows, rows).sum(dtype=np.float64))
    flat = flat.astype(np.float64)
    return math.sqrt(total + np.vdot(flat, flat))


def relative_error(array: Array, expected: Array) -> float:
    """The L2 norm of the difference, over that of `expected`.

    Huge entries that are equal, as in a masked logit, do not count: they would hide the others.
    """
    if array.dtype.kind in "biu" or expected.dtype.kind in "biu":
        array, expected = array * 1.0, expected * 1.0
    with np.errstate(all="ignore"):
        distance, scale = norm(array - expected), norm(expected)
        is_huge = not scale < -MASKED and not np.abs(expected).max() < -MASKED
        if is_huge or scale < _TINY or not math.isfinite(distance):
            aside = (array == expected) & (np.abs(expected) > -MASKED)
            wide = np.result_type(array, expected, np.float64)
            array, expected = (np.where(aside, 0, x).astype(wide) for x in (array, expected))
            distance, scale = norm(array - expected), norm(expected)
    if not math.isfinite(distance):
        return math.inf
    return distance / scale if scale else float(distance > 0)


def masked_entries(array: Array) -> Array | None:
    """Where an array has huge entries that stand far apart from its others, if it has any."""
    if array.dtype.kind != "f" or not max(-array.min(), array.max()) > -MASKED:
        return None
    sizes = np.abs(array)
    huge = sizes > -MASKED
    if huge.all() or sizes[huge].min() < _GAP * sizes[~huge].max():
        return None
    return np.asarray(huge)


def elements_at(array: Array, positions: Array) -> Array:
    """The elements at flat positions, as float64, without copying an array that is transposed."""
    array = np.atleast_1d(array)
    if array.flags.c_contiguous:
        return array.reshape(-1)[positions].astype(np.float64)
    return array[np.unravel_index(positions, array.shape)].astype(np.float64)


def sample_of(array: Array) -> Array:
    """The elements by which an array is recognised."""
    return elements_at(array, sample_positions(array.size))


def moved_sample(array: Array, source: Shape, layout: Layout) -> Array:
    """The elements of an array to which a layout moves the sample of one of shape `source`."""
    layouts, positions = layouts_between(source, array.shape)
    return elements_at(array, positions[layouts.index(layout)])


class Moments(NamedTuple):
    """Figures of an array that no layout changes."""

    mean: float
    rms: float
    low: float
    high: float

    @classmethod
    def of(cls, array: Array) -> "Moments":
        flat = array.ravel("K")
        with np.errstate(all="ignore"):
            mean = float(flat.sum()) / flat.size
            rms = norm(flat) / math.sqrt(flat.size)
            return cls(mean, rms, float(flat.min()), float(flat.max()))

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.rms**2 - self.mean**2, 0))

    @property
    def is_informative(self) -> bool:
        """Whether two arrays with these figures would not be equal by chance."""
        return self.low < self.high and math.isfinite(self.rms)

    @property
    def key(self) -> float:
        """One number to look an array up by. Repeating the array does not change it."""
        return self.rms + self.mean / 2 + (self.high - self.low) / 16


def described(array: Array) -> tuple[Array, Moments]:
    """Returns `unmasked(array)` and its moments, which are how values are looked up."""
    seen = array if array.dtype.kind == "f" else array.astype(np.float64)
    moments = Moments.of(seen)
    if moments.low < MASKED:
        seen = unmasked(seen)
        moments = Moments.of(seen)
    return seen, moments


def compact(array: Array) -> Array:
    """Shortens to 1 each axis along which an array only repeats itself."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


def fitted_line(array: Array, expected: Array) -> tuple[float, float]:
    """The scale and the offset that take an array closest to another. NaN if it is constant."""
    x, y = (np.ravel(it)[:: it.size // 65536 | 1].astype(np.float64) for it in (array, expected))
    with np.errstate(all="ignore"):
        scale = np.dot(x - x.mean(), y - y.mean()) / np.dot(x - x.mean(), x - x.mean())
        return float(scale), float(y.mean() - scale * x.mean())


def roundings(number: float) -> list[float]:
    """A number to 1, 2, ... 7 digits. The shortest that still fits is the one to report."""
    return list(dict.fromkeys(float(f"{number:.{digits}g}") for digits in range(1, 8)))
