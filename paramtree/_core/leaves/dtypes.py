"""Dtypes, kept as names because importing ml_dtypes costs more than listing a checkpoint.

Inside paramtree, values of a dtype that NumPy lacks travel as their bits, in the unsigned integer
of the same width: the dtype's *carrier*. Types narrower than a byte take a byte each.
"""

import functools
import math
from typing import Any, Literal

import numpy as np

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
Kind = Literal["bool", "int", "float", "complex"]

CACHE_LINE = 64
_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_ONE_BYTE = """
    float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2
    float8_e5m2fnuz float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn
    int1 int2 int4 uint1 uint2 uint4
"""
CARRIERS: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in [*_NUMPY.split(), "complex64", "complex128"]},
    **dict.fromkeys(_ONE_BYTE.split(), np.dtype("uint8")),
    "bfloat16": np.dtype("uint16"),
}
"""Every dtype that a leaf can have, with its carrier."""


@functools.cache
def kind(name: str) -> Kind:
    """Says which sort of number a dtype holds."""
    if "float" in name:
        return "float"
    if "int" in name:
        return "int"
    return "bool" if name == "bool" else "complex"


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Returns the dtype with this name, importing ml_dtypes only if NumPy lacks it."""
    if CARRIERS[name].name == name:
        return CARRIERS[name]
    import ml_dtypes

    scalar: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(scalar)


@functools.cache
def name_of(dtype: Any) -> str:
    """Returns a dtype's name, whatever its byte order. NumPy's own `.name` is slow."""
    return str(dtype.name)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Allocates an array on a cache line, where sums run twice as fast and JAX needs no copy."""
    spare = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, spare, -spare.ctypes.data % CACHE_LINE)


def to_carrier(values: Array) -> Array:
    """Views values as their carrier, in native byte order and without a copy where possible."""
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    return values.view(CARRIERS[name_of(values.dtype)])


def from_carrier(bits: Array, name: str) -> Array:
    """Views a carrier's bits as the dtype that they stand for."""
    return bits.view(numpy_dtype(name))
