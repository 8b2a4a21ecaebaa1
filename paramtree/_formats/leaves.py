"""The leaves that readers return. Nearly all are a `StoredLeaf`: a strided array in a blob."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import HeldLeaf, Leaf
from paramtree._core.leaves.regions import Region, Shape
from paramtree._storage.blobs import Blob, Decoded, Span

if TYPE_CHECKING:
    from paramtree._storage.downloads import Range

_WINDOW_BYTES = 1 << 22
_PAGE_BYTES = 1 << 12  # A shorter gap is cheaper to read than to step over.


class StoredLeaf(Leaf):
    """An uncompressed array at a known offset in a blob, any region of which can be read.

    `offset` is in bytes. `strides` are in elements, and None means C order.
    """

    def __init__(
        self,
        blob: Blob,
        offset: int,
        shape: Shape,
        dtype_name: str,
        strides: Sequence[int] | None = None,
        big_endian: bool = False,
    ) -> None:
        super().__init__(shape, dtype_name)
        self.blob, self.offset, self.sequential = blob, offset, blob.sequential
        self._carrier, self._swapped = dtypes.CARRIERS[dtype_name], big_endian == np.little_endian
        self._strides = c_order = c_strides(shape, self._carrier.itemsize)
        if strides is not None and 0 not in shape:
            self._strides = tuple(
                stride * self.itemsize if length > 1 else unused
                for length, stride, unused in zip(shape, strides, c_order, strict=True)
            )
        self._c_order = self._strides == c_order
        if blob.request_bytes or not self._c_order:
            self.remote = blob.request_bytes > 0
            self.grain = self._grain()

    @property
    def stop(self) -> int:
        """The offset just past the array's last byte."""
        if not self.size:
            return self.offset
        return self.offset + _extent_bytes(self.shape, self._strides, self.itemsize)

    def ranges(self, region: Region) -> Iterable["Range"]:
        for _, start, size in self.windows_of(region):
            yield from self.blob.ranges(start, size)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        shape, start = regions.extent(region), self._start_of(region)
        extent_bytes = _extent_bytes(shape, self._strides, self._carrier.itemsize)
        self.blob.require(start + extent_bytes)
        out = allocate(shape, self._carrier, scratch)
        if self._c_order and extent_bytes == out.nbytes:
            self.blob.fill(start, out.data.cast("B"))
        else:
            with fetching(self, region):
                self.blob.fill_each(self._gather(out, region))
        return out.byteswap(inplace=True) if self._swapped else out

    def _start_of(self, region: Region) -> int:
        start = self.offset
        for axis, stride in zip(region, self._strides, strict=True):
            start += axis.start * stride
        return start

    def _storage_order(self) -> list[int]:
        """Lists the axes from the largest stride to the smallest."""
        return sorted(range(len(self.shape)), key=lambda axis: -self._strides[axis])

    def _grain(self) -> Shape:
        """Chooses the shape of the piece to read at once, so that it is contiguous in storage."""
        if self.sequential and not self._c_order:
            return self.shape
        order = self._storage_order()
        most = (self.blob.request_bytes or 4 * _PAGE_BYTES) // self.itemsize
        tile = regions.tile_shape(tuple(self.shape[axis] for axis in order), most)
        return tuple(tile[order.index(axis)] for axis in range(len(order)))

    def _gather(self, out: Array, region: Region) -> Iterator[tuple[int, memoryview]]:
        """Yields the reads that put a region into `out`, where it is not contiguous in storage."""
        first, windows = next(self.windows_of(region)), self.windows_of(region)
        if self._c_order and out[first[0]].nbytes == first[2]:  # Then no window has gaps.
            rest = out.data.cast("B")
            for _, start, size in windows:
                yield start, rest[:size]
                rest = rest[size:]
            return
        order = self._storage_order()
        out, strides = out.transpose(order), tuple(self._strides[axis] for axis in order)
        for index, start, size in windows:
            bits = np.empty(size, np.uint8)
            yield start, bits.data
            part = out[index]
            part[...] = np.ndarray(part.shape, out.dtype, bits, 0, strides[out.ndim - part.ndim :])

    def windows_of(self, region: Region) -> Iterator[tuple[tuple[Any, ...], int, int]]:
        """Covers a region with reads of bounded size, which take in small gaps and skip large ones.

        Yields the index of each one's values, with the axes in storage order, its offset and size.
        """
        order, itemsize = self._storage_order(), self.itemsize
        shape = tuple(regions.extent(region)[axis] for axis in order)
        strides = tuple(self._strides[axis] for axis in order)
        window = self.blob.request_bytes or _WINDOW_BYTES
        gap = max(_PAGE_BYTES, self.blob.request_bytes // 32)
        # The last axes fit one read. The axis before them is cut into runs, or else into rows.
        axis, size = len(shape), itemsize
        while axis and (shape[axis - 1] == 1 or strides[axis - 1] - size <= gap):
            grown = size + (shape[axis - 1] - 1) * strides[axis - 1]
            if grown > window:
                break
            axis, size = axis - 1, grown
        if not axis:
            yield (...,), self._start_of(region), size
            return
        length, stride, first = shape[axis - 1], strides[axis - 1], self._start_of(region)
        step = max(1, window // stride) if stride and stride - size <= gap else 1
        for index in itertools.product(*map(range, shape[: axis - 1])):
            start = first + sum(map(operator.mul, index, strides))
            for row in range(0, length, step):
                rows = min(step, length - row)
                part = (*index, slice(row, row + rows))
                yield part, start + row * stride, size + (rows - 1) * stride


def fetching(leaf: Leaf, region: Region) -> contextlib.AbstractContextManager[object]:
    """Downloads the ranges of a region several at once, for a read that no operation planned."""
    if not leaf.remote:
        return contextlib.nullcontext()
    from paramtree._storage import downloads

    return downloads.fetching(leaf.ranges(region))


class UnreadableLeaf(Leaf):
    """A leaf that has a shape and a dtype, but raises `error` when its values are read."""

    def __init__(self, shape: Shape, dtype_name: str, error: FormatError) -> None:
        super().__init__(shape, dtype_name)
        self._error = error

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        raise FormatError(self._error.path, self._error.cause, self._error.fix)


def number(value: complex) -> Leaf | str:
    """Turns a Python number into a scalar leaf, or into text if it is too large for any dtype."""
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 64:
        return hex(value)
    return HeldLeaf(np.array(value))


def unpacked(span: Span, bits: int) -> Blob:
    """Returns a blob with a byte for each 2-bit or 4-bit value of a span. Low bits come first."""
    shifts, mask = range(0, 8, bits), (1 << bits) - 1
    return Decoded(span, 1, len(shifts), lambda x: np.hstack([(x >> n) & mask for n in shifts]))


def allocate(shape: Shape, carrier: np.dtype[np.generic], scratch: Array | None) -> Array:
    """Returns an uninitialised array, which uses the memory of `scratch` if that is given."""
    if scratch is not None:
        return np.ndarray(shape, carrier, scratch)
    small = math.prod(shape) * carrier.itemsize < _PAGE_BYTES
    return np.empty(shape, carrier) if small else dtypes.aligned_empty(shape, carrier)


@functools.lru_cache(maxsize=1024)
def c_strides(shape: Shape, itemsize: int = 1) -> Shape:
    """Returns the strides of an array in C order: in elements, or in bytes given `itemsize`."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fortran_strides(shape: Shape) -> Shape:
    """Returns the strides, in elements, of an array in Fortran order."""
    return c_strides(shape[::-1])[::-1]


def _extent_bytes(shape: Shape, strides: Shape, itemsize: int) -> int:
    """Returns the number of bytes from an array's first element to the end of its last."""
    for length, stride in zip(shape, strides, strict=True):
        itemsize += (length - 1) * stride
    return itemsize
