"""Turns a block's bits into numbers that NumPy computes with quickly, and back."""

import functools
import math

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.dtypes import Array
from paramtree._numerics.engine import buffer

SMALL = 1 << 10
"""Below this many elements, float64 costs no more than the calls around it."""

SAFE_SQUARES = (1e-24, 1e30)
"""A float32 sum of squares in this range lost nothing that matters to underflow or overflow."""

_RUN = 512
_vecdot = getattr(np, "vecdot", lambda a, b: (a[:, None] @ b[..., None]).ravel())  # For NumPy 1.
_ONES = np.ones(_RUN, np.float32)
_INFINITY_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00}


def numbers(bits: Array, dtype_name: str, purpose: str) -> Array:
    """Decodes a block into a flat array. Narrow floats become float32 in the buffer `purpose`."""
    flat = bits.reshape(-1)
    if dtype_name == "bfloat16":
        # Its bits are the high half of a float32. Widened into little-endian words that start two
        # bytes late, they land there in one pass, and their zeros clear the next value's low half.
        halves = buffer(purpose, np.uint16, 2 * flat.size + 1)
        halves[0] = 0
        np.copyto(halves[1:].view("<u4"), flat)
        return halves[:-1].view("<f4")
    if dtype_name == "float16":  # A table beats NumPy's own conversion.
        flat = flat.view(np.uint16)
    elif dtypes.name_of(flat.dtype) == dtype_name:
        return flat
    table = _table(dtype_name)
    return table.take(flat, out=buffer(purpose, table.dtype, flat.size), mode="wrap")


def encoded(values: Array, dtype_name: str, purpose: str) -> Array:
    """Casts a flat block of numbers to a dtype. Returns its bits, in the buffer `purpose`."""
    bits = buffer(purpose, dtypes.CARRIERS[dtype_name], values.size)
    if dtype_name == "bfloat16" and values.dtype == np.float32 and not np.isnan(values.max()):
        # Rounds to the nearest even, as ml_dtypes does at half the speed.
        wide = values.view(np.uint32)
        total = np.right_shift(wide, 16, out=buffer("rounding", np.uint32, values.size))
        total &= 1
        total += 0x7FFF
        total += wide
        total >>= 16
        np.copyto(bits, total, casting="unsafe")
    else:
        real = values if dtypes.kind(dtype_name) == "complex" else values.real
        np.copyto(dtypes.from_carrier(bits, dtype_name), real, casting="unsafe")
    return bits


def finite_sizes(bits: Array, dtype_name: str) -> Array | None:
    """Returns a block's bits without their signs, if they are 16-bit floats and all finite."""
    if dtype_name not in _INFINITY_BITS:
        return None
    sizes = np.bitwise_and(bits.view(np.uint16), 0x7FFF, out=buffer("sizes", np.uint16, bits.size))
    return sizes if sizes.max() < _INFINITY_BITS[dtype_name] else None


@functools.cache
def _table(dtype_name: str) -> Array:
    """Lists the value of every bit pattern of a narrow dtype."""
    width = dtypes.CARRIERS[dtype_name].itemsize
    every = np.arange(256**width, dtype=f"u{width}").view(dtypes.numpy_dtype(dtype_name))
    return every.astype(np.float32 if dtypes.kind(dtype_name) == "float" else np.int8)


def sums(x: Array, of_squares: bool) -> float:
    """Sums float32 values or their squares: short runs in float32, and the runs in float64."""
    if extra := x.size % _RUN:
        rest = x[-extra:]
        return sums(x[:-extra], of_squares) + float(rest.dot(rest if of_squares else _ONES[:extra]))
    runs = x.reshape(-1, _RUN)
    return float(np.add.reduce(_vecdot(runs, runs if of_squares else _ONES), dtype=np.float64))


def widest(values: Array) -> Array:
    """Converts values to float64, or to complex128."""
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def norm(values: Array) -> float:
    """Computes the L2 norm of finite float64 or complex128 values, even if squares overflow."""
    sizes = np.abs(values)
    top = float(sizes.max(initial=0))
    if not 0 < top < math.inf:
        return top
    sizes /= top
    return top * math.sqrt(np.einsum("i,i", sizes, sizes))  # Not BLAS, which would start threads.


def count_nonfinite(values: Array) -> tuple[int, int]:
    """Counts the NaNs and the infinities in an array, without a temporary as large."""
    name = dtypes.name_of(values.dtype)
    if dtypes.kind(name) in ("bool", "int") or not values.size:
        return 0, 0
    if values.size < 4 * SMALL:
        clean = np.count_nonzero(np.isfinite(values)) == values.size
    elif name in _INFINITY_BITS and values.dtype.isnative:
        top = _INFINITY_BITS[name]
        clean = values.view(np.int16).max() < top and values.view(np.uint16).max() < 0x8000 | top
    else:
        clean = values.dtype.char in "fd" and math.isfinite(
            float(values.max()) - float(values.min())
        )
    if clean:
        return 0, 0
    nan = inf = 0
    for block in np.nditer(values, ["external_loop", "buffered"]):
        nan += int(np.count_nonzero(np.isnan(block)))
        inf += int(np.count_nonzero(np.isinf(block)))
    return nan, inf
