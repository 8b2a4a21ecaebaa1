"""Casts that refuse to overflow, or to flush much of a leaf to zero."""

import functools
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from paramtree._core.errors import MismatchError, UsageError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region
from paramtree._core.leaves.views import View, copy_across, pieces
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


def refuse_flush(name: str, dtype_name: str, nonzero: int, flushed: int) -> None:
    """Raises if a cast has turned many of a leaf's nonzero values into zeros."""
    if flushed and flushed >= nonzero * _FLUSHED_SHARE:
        raise MismatchError(
            f"The cast to {dtype_name} turns {percent(flushed / nonzero, 1)} of the nonzero values "
            f"of {quoted([name])} into zeros. Keep it in bfloat16 or float32. If you mean it, "
            "cast it with a Map whose function calls astype."
        )


class Cast(View):
    """A leaf in another dtype.

    With a `name`, a value that the dtype cannot hold is an error. So are many that become zeros,
    which shows once the whole leaf has been read.
    """

    def __init__(self, leaf: Leaf, dtype_name: str, name: str | None = None) -> None:
        super().__init__([unrounded(leaf)], leaf.shape, dtype_name)
        self._name, self.borrowed = name, False
        self._lock, self._seen = threading.Lock(), 0
        # Each layer of a stack is judged alone.
        self._nonzero, self._flushed = Counter[Leaf](), Counter[Leaf]()

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        result = dtypes.aligned_empty(regions.extent(region), dtypes.CARRIERS[self.dtype_name])
        for leaf, bits, out in pieces(self.input, region, result):
            for block in regions.tiles(regions.whole(bits.shape), BLOCK):
                with np.errstate(all="ignore"):
                    before = decoding.numbers(regions.part(bits, block), leaf.dtype_name, "cast")
                    after = decoding.encoded(before, self.dtype_name, "cast result")
                    if self._name is not None:
                        self._check(self._name, leaf, before, after)
                copy_across(after.reshape(regions.extent(block)), regions.part(out, block))
        if self._seen >= self.size:
            self.refuse_flushes()
        return result

    def refuse_flushes(self) -> None:
        """Raises if many of the values that were read so far have become zeros."""
        with self._lock:
            for leaf, flushed in self._flushed.items():
                refuse_flush(str(self._name), self.dtype_name, self._nonzero[leaf], flushed)

    def _check(self, name: str, leaf: Leaf, before: Array, after: Array) -> None:
        back = None if before.dtype.kind == "c" else decoding.finite_sizes(after, self.dtype_name)
        if back is None:
            back = decoding.numbers(after, self.dtype_name, "cast back")
            lost = self._lost(before, back)
            if lost.any():
                raise self._refusal(name, before[lost][0].item())
        if self.itemsize > leaf.itemsize:
            return
        kept = int(np.count_nonzero(back))
        nonzero = kept if kept == before.size else int(np.count_nonzero(before != 0))
        flushed = nonzero - kept
        if flushed > nonzero * _FLUSHED_SHARE / 10:  # Fewer are not worth another pass.
            sizes = np.abs(before)
            dead = _DEAD * sizes.max(where=np.isfinite(sizes), initial=0)
            flushed = int(np.count_nonzero((back == 0) & (sizes > dead)))
        with self._lock:
            self._seen += before.size
            self._nonzero[leaf] += nonzero
            self._flushed[leaf] += flushed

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
