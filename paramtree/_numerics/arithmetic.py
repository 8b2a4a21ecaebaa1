"""Lazy arithmetic on leaves, in float32 or wider."""

import abc
import functools
import math
from collections.abc import Sequence

import numpy as np

from paramtree._core.errors import MismatchError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._core.leaves.views import Read, View, slabs_of
from paramtree._numerics import decoding
from paramtree._numerics.casts import Cast, float_limits
from paramtree._numerics.engine import buffer

_ROUNDINGS = 2
"""How often a value is rounded when a scale is applied and then undone."""

_SERIAL_MULTIPLICATIONS = 1 << 18
"""OpenBLAS computes a product of up to this many multiplications on the calling thread."""


def working_dtype(leaves: Sequence[Leaf], precision: str | None) -> str:
    """Returns the dtype to compute in: float32, unless a leaf or `precision` needs more."""
    names = [leaf.dtype_name for leaf in leaves if leaf.itemsize > 2]
    return np.result_type("float64" if precision == "float64" else "float32", *names).name


def common_dtype(leaves: Sequence[Leaf]) -> str:
    """Returns the dtype that the leaves share, or else one that holds them all."""
    names = {leaf.dtype_name for leaf in leaves}
    return names.pop() if len(names) == 1 else working_dtype(leaves, None)


def is_wide_float(leaf: Leaf) -> bool:
    """Says whether a leaf holds floats of 16 bits or more. Narrower ones are usually codes."""
    return dtypes.kind(leaf.dtype_name) == "float" and leaf.itemsize > 1


def is_computed(leaf: Leaf) -> bool:
    """Says whether any arithmetic goes into a leaf."""
    inputs = leaf.inputs if isinstance(leaf, View) else ()
    return isinstance(leaf, Computed) or any(map(is_computed, inputs))


def cast(leaf: Leaf, dtype_name: str, name: str | None = None) -> Leaf:
    """Casts a leaf, unless it has that dtype already."""
    return leaf if leaf.dtype_name == dtype_name else Cast(leaf, dtype_name, name)


def rounded(leaf: Leaf, dtype_name: str, precision: str | None, name: str) -> Leaf:
    """Rounds a result back to a dtype, unless that is FP8 or a cast to `precision` will follow."""
    is_narrow = dtypes.CARRIERS[dtype_name].itemsize == 1
    if dtypes.kind(dtype_name) == "float" and (precision or is_narrow):
        return leaf
    return cast(leaf, dtype_name, name)


class Computed(View):
    """A view that makes new values, rather than moving or casting those of its inputs."""

    def only_moves(self) -> bool:
        """Says whether a trial shows that it just moves them after all, as a function may."""
        return False


class Arithmetic(Computed):
    """A leaf that is computed from its inputs a slab at a time, in its own wide dtype."""

    def __init__(
        self, inputs: Sequence[Leaf], precision: str | None, extras: Sequence[Leaf] = ()
    ) -> None:
        dtype_name = working_dtype([*inputs, *extras], precision)
        super().__init__(inputs, inputs[0].shape, dtype_name, extras)
        self.borrowed = False

    @abc.abstractmethod
    def _compute(self, out: Array, region: Region, others: Sequence[Array]) -> None:
        """Updates `out`, which holds the first input's values, with those of the other inputs."""

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        shape = regions.extent(region)
        if scratch is None:
            result = dtypes.aligned_empty(shape, self.dtype)
        else:
            result = np.ndarray(shape, self.dtype, scratch)
        for slab in slabs_of(self, region):
            out = regions.part(result, regions.relative(slab, region))
            first, *others = self.input_regions(slab)
            in_place = slab == region and self.input.dtype_name == self.dtype_name
            with np.errstate(all="ignore", over="call", call=self._overflow):
                out[...] = _numbers(*first, scratch if in_place else None)
                self._compute(out, slab, [_numbers(*read).astype(self.dtype) for read in others])
        return result

    def _overflow(self, *_: object) -> None:
        raise MismatchError(f"A rule's result overflows {self.dtype_name}. Check its scales.")


def _numbers(leaf: Leaf, region: Region, scratch: Array | None = None) -> Array:
    """Reads a region as numbers, which last until the next call."""
    flat = decoding.numbers(leaf.fetch(region, scratch), leaf.dtype_name, "arithmetic")
    return flat.reshape(regions.extent(region))


class Affine(Arithmetic):
    """`scale * sum(leaves) + offset`, for leaves of one shape."""

    def __init__(
        self, leaves: Sequence[Leaf], precision: str | None, scale: float = 1, offset: float = 0
    ) -> None:
        super().__init__(leaves, precision)
        self._scale, self._offset = scale, offset

    def _compute(self, out: Array, region: Region, others: Sequence[Array]) -> None:
        for other in others:
            out += other
        if self._scale != 1:
            out *= self._scale
        if self._offset:
            out += self._offset
        if self.input.dtype_name.endswith("int64") and abs(out).max() >= 2**53:
            raise MismatchError("A rule would round integers of over 53 bits. Give it a function.")


class BlockScaled(Arithmetic):
    """`(leaf - zero) * scale`, where `scale` and `zero` have one element for each block."""

    def __init__(
        self, leaf: Leaf, block: Shape, precision: str | None, scale: Leaf, zero: Leaf | None = None
    ) -> None:
        super().__init__([leaf], precision, [scale] if zero is None else [scale, zero])
        self.block = block

    def input_regions(self, region: Region) -> list[Read]:
        sides = zip(region, self.block, strict=True)
        blocks = tuple(slice(axis.start // n, -(-axis.stop // n)) for axis, n in sides)
        return [(self.input, region), *((leaf, blocks) for leaf in self.inputs[1:])]

    def _compute(self, out: Array, region: Region, others: Sequence[Array]) -> None:
        # Each axis is split in two, so that a block's value is broadcast over its elements.
        split: list[int] = []
        for at, (axis, n) in enumerate(zip(region, self.block, strict=True)):
            if others[0].shape[at] > 1 and (axis.start % n or axis.stop % n):  # Some are cut short.
                ends = np.arange(axis.start // n * n, axis.stop + n, n).clip(axis.start, axis.stop)
                others = [values.repeat(np.diff(ends), at) for values in others]
            split += [others[0].shape[at], out.shape[at] // others[0].shape[at]]
        blocks = out.reshape(split)
        scale, *zeros = (np.expand_dims(x, tuple(range(1, len(split), 2))) for x in others)
        for zero in zeros:
            blocks -= zero
        blocks *= scale


class LowRankSum(Arithmetic):
    """`leaf + scale * left @ right`, for matrices or equal batches of them."""

    def __init__(
        self, leaf: Leaf, left: Leaf, right: Leaf, scale: float, precision: str | None
    ) -> None:
        super().__init__([leaf], precision, [left, right])
        self._scale = scale

    def input_regions(self, region: Region) -> list[Read]:
        leaf, left, right = self.inputs
        (*batch, rows, columns), rank = region, slice(0, left.shape[-1])
        return [(leaf, region), (left, (*batch, rows, rank)), (right, (*batch, rank, columns))]

    def _compute(self, out: Array, region: Region, others: Sequence[Array]) -> None:
        left, right = others
        for at in np.ndindex(out.shape[:-2]):
            out[at] += _product(left[at] * self._scale, right[at])


def _product(left: Array, right: Array) -> Array:
    """Multiplies two matrices, in tiles that are too small for BLAS to start its threads.

    Those would spin against the threads that read, and make a load several times slower.
    """
    (rows, rank), columns = left.shape, right.shape[1]
    side = max(1, math.isqrt(_SERIAL_MULTIPLICATIONS // rank) // 16) * 16
    left = np.pad(left, [(0, -rows % side), (0, 0)]).reshape(-1, 1, side, rank)
    right = np.pad(right, [(0, 0), (0, -columns % side)]).reshape(rank, -1, side).swapaxes(0, 1)
    tiles = buffer("product", left.dtype, len(left) * len(right) * side**2)
    np.matmul(left, right, out=tiles.reshape(len(left), side, len(right), side).swapaxes(1, 2))
    return tiles.reshape(len(left) * side, -1)[:rows, :columns]


class Common(View):
    """Leaves that must be equal, as one. If some are computed, rounding may have parted them."""

    def __init__(self, inputs: Sequence[Leaf], message: str) -> None:
        super().__init__(inputs, inputs[0].shape)
        self._message, self._rounding = message, 0.0
        if is_computed(self) and is_wide_float(self):
            self._rounding = _ROUNDINGS * float_limits(self.dtype_name)[0]

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        bits = self.input.fetch(region)
        for other in self.inputs[1:]:
            if other.dtype_name != self.dtype_name or not self._equal(bits, other.fetch(region)):
                raise MismatchError(self._message)
        return bits

    def _equal(self, a: Array, b: Array) -> bool:
        if not self._rounding:
            return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        a, b = (decoding.widest(dtypes.from_carrier(x, self.dtype_name)) for x in (a, b))
        return np.allclose(a, b, self._rounding, self._rounding * abs(a).mean(), equal_nan=True)


def normalized(leaf: Leaf, gain: Leaf, precision: str | None) -> Leaf:
    """Returns `gain * leaf / norm(leaf)`, with the L2 norm over each axis where `gain` has 1."""
    block = tuple(length // n for length, n in zip(leaf.shape, gain.shape, strict=True))
    return BlockScaled(leaf, block, precision, _InverseNorms(gain, leaf, precision))


class _InverseNorms(View):
    """`gain / norm(leaf)`, which is computed once."""

    def __init__(self, gain: Leaf, leaf: Leaf, precision: str | None) -> None:
        super().__init__([gain], gain.shape, working_dtype([gain, leaf], precision), [leaf])

    def input_regions(self, region: Region) -> list[Read]:
        known = "_values" in self.__dict__
        return [] if known else [(leaf, regions.whole(leaf.shape)) for leaf in self.inputs]

    @functools.cached_property
    def _values(self) -> Array:
        gain, leaf = self.inputs
        axes = tuple(at for at, length in enumerate(self.shape) if length == 1)
        squares = np.zeros(self.shape)
        for slab in slabs_of(leaf, regions.whole(leaf.shape)):
            onto = tuple(slice(0, 1) if at in axes else axis for at, axis in enumerate(slab))
            values = np.square(_numbers(leaf, slab), dtype=np.float64)
            squares[onto] += values.sum(axes, keepdims=True)
        with np.errstate(all="ignore"):
            return np.asarray(gain.read().astype(np.float64) / np.sqrt(squares), self.dtype)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return regions.part(self._values, region)
