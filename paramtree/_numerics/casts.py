"""Casts that refuse to overflow."""

import functools
from typing import Any

import numpy as np

from paramtree._core import dtypes, regions
from paramtree._core.dtypes import Array
from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaf import Leaf
from paramtree._core.names import nearest, quoted
from paramtree._core.regions import Region
from paramtree._core.views import View
from paramtree._numerics import decoding
from paramtree._numerics.engine import BLOCK

_NICKNAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def float_name(dtype: Any) -> str:
    """Returns the name of a float dtype that a user gave as a string, a type or a dtype.

    >>> float_name("bf16"), float_name(np.float16)
    ('bfloat16', 'float16')
    """
    if not isinstance(dtype, str):
        try:
            dtype = np.dtype(dtype).name
        except TypeError:
            dtype = str(dtype).removeprefix("torch.")
    name: str = _NICKNAMES.get(dtype, dtype)
    floats = [known for known in dtypes.CARRIERS if dtypes.kind(known) == "float"]
    if name not in floats:
        examples = nearest(name, floats) or ["bfloat16", "float16", "float32"]
        raise UsageError(f"{quoted([name])} is not a float dtype. Try {quoted(examples)}.")
    return name


@functools.cache
def float_limits(dtype_name: str) -> tuple[float, float]:
    """Returns a float dtype's relative spacing (eps) and its largest value."""
    if dtype_name == "bfloat16":  # The common case is not worth importing ml_dtypes for.
        return 2.0**-7, (2 - 2.0**-7) * 2.0**127
    if dtypes.CARRIERS[dtype_name].kind in "fc":
        info = np.finfo(dtypes.CARRIERS[dtype_name])
    else:
        import ml_dtypes

        info = ml_dtypes.finfo(dtypes.numpy_dtype(dtype_name))
    return float(info.eps), float(info.max)


class Cast(View):
    """A leaf in another dtype. With a `name`, a value that the dtype cannot hold is an error."""

    def __init__(self, leaf: Leaf, dtype_name: str, name: str | None = None) -> None:
        super().__init__([leaf], leaf.shape, dtype_name)
        self._name = name

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        bits = self.input.fetch(region)
        result = np.empty(bits.shape, self.dtype)
        for block in regions.tiles(regions.whole(bits.shape), BLOCK):
            with np.errstate(all="ignore"):
                before = decoding.numbers(regions.part(bits, block), self.input.dtype_name, "cast")
                real = before if dtypes.kind(self.dtype_name) == "complex" else before.real
                after = real.astype(self.dtype)
                if self._name is not None and (lost := self._lost(before, after)).any():
                    raise self._refusal(self._name, before[lost][0].item())
            result[block] = after.reshape(regions.extent(block))
        return dtypes.to_carrier(result)

    def _lost(self, before: Array, after: Array) -> Array:
        """Marks the values that overflowed, or that an integer dtype could not hold exactly."""
        back = decoding.numbers(dtypes.to_carrier(after), self.dtype_name, "cast back")
        lost: Array
        if dtypes.kind(self.dtype_name) in ("bool", "int"):
            lost = back != before
        elif self.itemsize == 1:  # Some of these saturate, and some have no infinity or NaN.
            eps, top = float_limits(self.dtype_name)
            lost = np.where(np.isfinite(before), abs(before) > top * (1 + eps / 2), False)
            lost |= (np.isnan(before) != np.isnan(back)) | (np.isinf(before) != np.isinf(back))
        else:
            lost = np.isfinite(before) & ~np.isfinite(back)
        if before.dtype.kind == "c" and back.dtype.kind != "c":
            lost |= before.imag != 0
        return lost

    def _refusal(self, name: str, value: complex) -> MismatchError:
        integer = dtypes.kind(self.dtype_name) in ("bool", "int")
        inexact = value.imag or (integer and value.real % 1)
        return MismatchError(
            f"{quoted([name])} {'loses values' if inexact else 'overflows'} in the cast from "
            f"{self.input.dtype_name} to {self.dtype_name}, which cannot hold {value}. "
            "Give it a dtype that can."
        )


class Scaled(View):
    """A float leaf times a factor, in float64."""

    def __init__(self, leaf: Leaf, factor: float) -> None:
        super().__init__([leaf], leaf.shape, "float64")
        self._factor = factor

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        values = decoding.numbers(self.input.fetch(region), self.input.dtype_name, "cast")
        return np.multiply(values, self._factor, dtype=np.float64).reshape(regions.extent(region))
