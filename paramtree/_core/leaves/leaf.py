"""A leaf is a shape, a dtype and a way to read any region."""

import abc
import copy
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes, regions
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.regions import Region, Shape

SLAB_BYTES = 1 << 24
"""How much of a leaf is held at once, unless its grain is larger."""


class Leaf(abc.ABC):
    """An array that is read only when asked for.

    Programs can rely on `shape`, `dtype`, `size`, `nbytes` and `read`, and `numpy.asarray(leaf)`
    reads it whole. Its other members serve paramtree itself, and may change.
    """

    grain: Shape | None = None
    """The shape of the smallest piece that can be read alone, such as a compressed chunk."""

    sequential: bool = False
    """Whether to fetch the pieces in order, from one thread, as a checksum or a stream needs."""

    identity: Hashable = None
    """Equal in two leaves of a checkpoint, and not None, when they are one array (a tie)."""

    key_impl: str | None = None
    """The generator's name, when the leaf holds the uint32 data of typed PRNG keys."""

    abstract: bool = False
    """Whether there is only a shape and a dtype, as from `eval_shape` or under `jit`."""

    constant: bool = False
    """Whether its format shows that it is no weight, as with the shapes in an ONNX graph."""

    borrowed: bool = False
    """Whether `fetch` may return the user's own memory, which a result must not share."""

    stamp: str | None = None
    """The stored file and its version, if known. With equal stamps, a name has equal values."""

    remote: bool = False
    """Whether values come from a server, so that it pays to fetch them ahead."""

    find_sharding: Callable[[], Any] | None = None
    """Looks up how a stored leaf was sharded when it was saved, if its format records that."""

    def __init__(self, shape: Shape, dtype_name: str) -> None:
        self.shape = shape
        self.dtype_name = dtype_name

    @abc.abstractmethod
    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        """Reads a non-empty region, in the dtype's carrier. Safe to call from threads.

        `scratch` is a uint8 buffer, at least as large as the region, that the result may live in.
        The result may be a view of memory that the leaf owns, so callers never write to it.
        Giving a buffer also accepts a view of a tensor, which its owner may later change in place.
        """

    def input_regions(self, region: Region) -> Iterable[tuple["Leaf", Region]]:
        """Lists the non-empty regions of other leaves that `fetch(region)` reads, in order."""
        return ()

    def ranges(self, region: Region) -> Iterable[Any]:
        """Lists the bytes on servers that `fetch(region)` reads, other than through its inputs."""
        return ()

    def require_values(self, name: str) -> None:  # noqa: B027
        """Raises if the values cannot be read, as those of an abstract or deleted array cannot."""

    def form(self) -> tuple[Shape, str]:
        """Returns the shape and dtype to show, which for typed keys are not those of their data."""
        return self.shape, self.dtype_name

    def sharding(self) -> Any:
        """Returns how the leaf is laid out over devices, or None."""
        return self.find_sharding() if self.find_sharding else None

    def device_array(self) -> Any:
        """Returns the values as a `jax.Array` if they are on an accelerator or in shards."""
        return None

    def is_global(self) -> bool:
        """Says whether other processes hold some of the values."""
        array = self.device_array()
        return array is not None and not array.is_fully_addressable

    def reuse(self, placement: Any) -> Any:
        """Returns the leaf as an array with a `Placement`, or None if it would have to be read."""
        return None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of the values."""
        return dtypes.numpy_dtype(self.dtype_name)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return dtypes.CARRIERS[self.dtype_name].itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that the values take in memory."""
        return self.size * self.itemsize

    def read(self, index: Any = ()) -> Array:
        """Reads the whole array, or the part that integers, slices and `...` select."""
        region, rest = _split_index(index, self.shape)
        shape = regions.extent(region)
        if 0 in shape:
            return np.asarray(np.empty(shape, self.dtype)[rest])
        return np.asarray(dtypes.from_carrier(self.fetch(region), self.dtype_name)[rest])

    def slab_regions(self) -> Iterator[Region]:
        """Cuts the leaf into pieces of bounded size, which follow each other in C order."""
        grain = self.grain and regions.band(self.grain, self.shape)
        return regions.tiles(regions.whole(self.shape), SLAB_BYTES // self.itemsize, grain)

    def slabs(self) -> Iterator[Array]:
        """Yields all values in C order and in the carrier, in contiguous pieces of bounded size."""
        for region in self.slab_regions():
            yield np.asarray(self.fetch(region), order="C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        options: dict[str, Any] = {} if copy is None else {"copy": copy}  # NumPy 1 has no `copy`.
        return np.asarray(self.read(), dtype, **options)

    def __repr__(self) -> str:
        return f"Leaf(shape={self.shape}, dtype={self.dtype_name})"


class HeldLeaf(Leaf):
    """A leaf whose values a reader already holds, such as a number in a file's header."""

    def __init__(self, values: Array) -> None:
        super().__init__(values.shape, dtypes.name_of(values.dtype))
        self._bits = dtypes.to_carrier(values)

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        return np.array(self._bits[region])


class UntypedLeaf(Leaf):
    """A leaf whose file has its bytes but not its dtype, as NumPy saves float8 and int4.

    It is listed as uint8, and reading it raises `error`.
    """

    def __init__(self, stored: Leaf, error: FormatError) -> None:
        super().__init__(stored.shape, "uint8")
        self.stored, self._error = stored, error

    def fetch(self, region: Region, scratch: Array | None = None) -> Array:
        raise copy.copy(self._error)

    def typed_like(self, like: Leaf) -> Leaf:
        """Takes the dtype of `like`, if NumPy saves that dtype as one raw byte."""
        name = like.dtype_name
        if name in ("uint8", "float8_e5m2") or dtypes.CARRIERS[name] != "uint8":
            return self
        typed = copy.copy(self.stored)
        typed.dtype_name = name
        return typed


def _split_index(index: Any, shape: Shape) -> tuple[Region, tuple[Any, ...]]:
    """Splits an index into the region to read and the index to apply to what was read."""
    parts = list(index) if isinstance(index, tuple) else [index]
    gap = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    del parts[gap : gap + 1]
    if len(parts) > len(shape):
        raise IndexError(f"{len(parts)} indices are too many for a leaf of shape {shape}.")
    parts[gap:gap] = [slice(None)] * (len(shape) - len(parts))
    region: list[slice] = []
    rest: list[Any] = []
    for part, length in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            picked = range(length)[part]
            ends = (picked[0], picked[-1]) if picked else (0, -1)
            region.append(slice(min(ends), max(ends) + 1) if picked else slice(0, 0))
            rest.append(slice(None, None, picked.step))
        elif -length <= operator.index(part) < length:
            at = operator.index(part) % length
            region.append(slice(at, at + 1))
            rest.append(0)
        else:
            raise IndexError(f"Index {part} is out of bounds for a leaf of shape {shape}.")
    return tuple(region), (*rest, ...)
