"""Casts that refuse to overflow, or to flush much of a leaf to zero."""

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import View, slabs_of
from paramtree._core.names.names import nearest, quoted
from paramtree._core.units import percent
from paramtree._numerics import decoding
from paramtree._numerics.engine import BLOCK

_FLUSHED_SHARE = 0.1
"""The share of a leaf's nonzero values that a cast may turn into zeros."""

_DEAD = 2.0**-48
"""A value this much smaller than its neighbours, as weight decay leaves some, is as good as 0."""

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


def widest_float(dtype_names: Iterable[str]) -> str | None:
    """Returns the float dtype with the most digits among these, if there is one."""
    floats = sorted(name for name in dtype_names if dtypes.kind(name) == "float")
    return min(floats, key=lambda name: float_limits(name)[0], default=None)


def is_coarser(dtype_name: str, other: str) -> bool:
    """Says whether two dtypes are floats, and the first has fewer digits."""
    floats = dtypes.kind(dtype_name) == dtypes.kind(other) == "float"
    return floats and float_limits(dtype_name)[0] > float_limits(other)[0]


def widened(leaf: Leaf, precision: str | None) -> Leaf:
    """Widens a float leaf that is about to be computed with, unless it has `precision` already."""
    if precision is None or not is_coarser(leaf.dtype_name, precision):
        return leaf
    return Cast(leaf, "float64" if precision == "float64" else "float32")


class Flushed:
    """Counts the nonzero values that a cast has read, and those that it turned into zeros."""

    def __init__(self, nonzero: int = 0, flushed: int = 0) -> None:
        self.seen, self.nonzero, self.flushed, self._lock = 0, nonzero, flushed, threading.Lock()

    def add(self, before: Array, after: Array) -> None:
        nonzero = int(np.count_nonzero(before != 0))
        flushed = nonzero - int(np.count_nonzero(after != 0))
        if flushed > nonzero * _FLUSHED_SHARE / 10:  # Fewer are not worth another pass.
            sizes = np.abs(before)
            dead = _DEAD * sizes.max(where=np.isfinite(sizes), initial=0)
            flushed = int(np.count_nonzero((after == 0) & (sizes > dead)))
        with self._lock:
            self.seen += before.size
            self.nonzero += nonzero
            self.flushed += flushed


def refuse_flushes(counts: Mapping[str, Flushed], dtype_names: Mapping[str, str]) -> None:
    """Raises if the cast of a leaf, to its dtype here, has left it with many more zeros."""
    for name, count in counts.items():
        if count.flushed and count.flushed >= count.nonzero * _FLUSHED_SHARE:
            raise MismatchError(
                f"The cast to {dtype_names[name]} turns {percent(count.flushed / count.nonzero, 1)}"
                f" of the nonzero values of {quoted([name])} into zeros. Keep it in bfloat16 or "
                "float32. If you mean it, cast it with a Map whose function calls astype."
            )


warn_of_flushes = refuse_flushes


class Cast(View):
    """A leaf in another dtype.

    With a `name`, a value that the dtype cannot hold is an error. So are many that become zeros,
    which shows once the whole leaf has been read.
    """

    def __init__(self, leaf: Leaf, dtype_name: str, name: str | None = None) -> None:
        super().__init__([unrounded(leaf)], leaf.shape, dtype_name)
        self._name, self.flushed, self.borrowed = name, Flushed(), False

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        result = dtypes.aligned_empty(regions.extent(region), self.dtype)
        for slab in slabs_of(self.input, region):
            bits, out = self.input.fetch(slab), regions.part(result, regions.relative(slab, region))
            for block in regions.tiles(regions.whole(bits.shape), BLOCK):
                self._cast(regions.part(bits, block), regions.part(out, block))
        if self._name is not None and self.flushed.seen >= self.size:
            refuse_flushes({self._name: self.flushed}, {self._name: self.dtype_name})
        return dtypes.to_carrier(result)

    def _cast(self, bits: Array, out: Array) -> None:
        with np.errstate(all="ignore"):
            before = decoding.numbers(bits, self.input.dtype_name, "cast")
            real = before if dtypes.kind(self.dtype_name) == "complex" else before.real
            np.copyto(out, real.reshape(out.shape), casting="unsafe")
            if self._name is not None:
                self._check(self._name, before, out.reshape(-1))

    def _check(self, name: str, before: Array, after: Array) -> None:
        halves = self.dtype_name in ("bfloat16", "float16") and before.dtype.kind != "c"
        if halves and not any(decoding.count_nonfinite(after)):
            back = after.view(np.uint16) << 1  # Nothing overflowed, and zeros show in the bits.
        else:
            back = decoding.numbers(dtypes.to_carrier(after), self.dtype_name, "cast back")
            if (lost := self._lost(before, back)).any():
                raise self._refusal(name, before[lost][0].item())
        if self.itemsize <= self.input.itemsize:
            self.flushed.add(before, back)

    def _lost(self, before: Array, back: Array) -> Array:
        """Marks the values that overflowed, or that an integer dtype could not hold exactly."""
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


class Rounded(Cast):
    """A computed leaf in the dtype of its inputs. A further cast starts from the exact values."""


def unrounded(leaf: Leaf) -> Leaf:
    """Returns a leaf as it was computed, if it is `Rounded`."""
    return leaf.input if isinstance(leaf, Rounded) else leaf
