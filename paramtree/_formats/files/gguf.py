"""Reads GGUF: typed metadata, a table of tensors, then their data.

Quantized tensors are read as float32, decoded by the `gguf` package. That package's own reader is
not used, since it needs a local file and loads the whole vocabulary.
"""

import math
import struct
from typing import Any

import numpy as np

from paramtree._core.errors import MissingPackageError, printable
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.dtypes import Array
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.regions import Shape
from paramtree._core.names.names import quoted
from paramtree._formats import limits, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor, Decoded, Span
from paramtree._storage.location import Location

_NUMBERS = {**dict(enumerate("BbHhIif?")), **dict(enumerate("Qqd", 10))}
_STRING, _ARRAY = 8, 9
_PLAIN = {
    0: "float32",
    1: "float16",
    28: "float64",
    30: "bfloat16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
}
_LONGEST_KEPT = 64  # A longer list, such as a vocabulary, is only counted.


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads the metadata and the table, and checks that the tensors lie end to end."""
    path, header = blob.path, _Header(blob)
    tensor_count, pair_count = header.number("Q"), header.number("Q")
    limits.LEAVES.check(max(tensor_count, pair_count), path)
    metadata = {header.string(): header.value(header.number("I"), 0) for _ in range(pair_count)}
    table = [header.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0 or alignment & (alignment - 1):
        raise damage.corrupt(path, "its alignment is not a power of two")
    start = header.cursor.position + -header.cursor.position % alignment
    leaves, end = {}, 0
    for name, shape, code, offset in sorted(table, key=lambda row: (row[3], math.prod(row[1]))):
        if name in leaves or offset != end + -end % alignment:
            raise damage.corrupt(path, f"{quoted([name])} comes twice, or is out of its place")
        leaves[name], size = _leaf(blob, start + offset, shape, code, header.order == ">")
        end = offset + size
    with context.tolerating_damage():
        blob.require(start + end if end else 0)
    return Checkpoint(
        {name: leaves[name] for name, *_ in table}, Origin(path, "gguf", metadata=metadata)
    )


class _Header:
    """Reads the values in a GGUF header one after another, in the file's byte order."""

    def __init__(self, blob: Blob) -> None:
        self.cursor, self.path = Cursor(blob, 4), blob.path
        version = self.cursor.take(4)
        self.order = "<" if version[0] else ">"
        number = struct.unpack(f"{self.order}I", version)[0]
        if number not in (2, 3):
            raise unreadable.unsupported(self.path, f"version {number} of GGUF")

    def number(self, code: str) -> Any:
        return self.cursor.unpack(self.order + code)

    def string(self) -> str:
        damage.METADATA_LIMIT.check(self.cursor.position, self.path)
        return self.cursor.take(self.number("Q")).decode(errors="backslashreplace")

    def value(self, type_code: int, depth: int) -> Any:
        if type_code in _NUMBERS:
            return self.number(_NUMBERS[type_code])
        if type_code == _STRING:
            return self.string()
        if type_code != _ARRAY:
            raise damage.corrupt(self.path, "its metadata has a value of no known type")
        limits.DEPTH.check(depth, self.path)
        type_code, count = self.number("I"), self.number("Q")
        damage.METADATA_LIMIT.check(self.cursor.position + count, self.path)
        if count <= _LONGEST_KEPT:
            return [self.value(type_code, depth + 1) for _ in range(count)]
        if type_code in _NUMBERS:
            self.cursor.skip(count * struct.calcsize(self.order + _NUMBERS[type_code]))
        else:
            for _ in range(count):
                self.value(type_code, depth + 1)
        return f"{count:,} values"

    def tensor(self) -> tuple[str, Shape, int, int]:
        """Reads one row of the table: a tensor's name, shape, type code and offset."""
        name = self.string()
        rank = self.number("I")
        limits.AXES.check(rank, self.path)
        shape = tuple([self.number("Q") for _ in range(rank)][::-1])
        return name, shape, self.number("I"), self.number("Q")


def _leaf(blob: Blob, offset: int, shape: Shape, code: int, big: bool) -> tuple[Leaf, int]:
    """Makes a tensor's leaf, and returns it with the number of bytes that it takes in the file."""
    dtype = _PLAIN.get(code, "float32")
    limits.checked_shape(shape, dtype, blob.path)
    if code in _PLAIN:
        size = math.prod(shape) * dtypes.CARRIERS[dtype].itemsize
        return StoredLeaf(blob, offset, shape, dtype, big_endian=big), size
    try:
        import gguf
    except ImportError:
        message = f"{blob.path} has quantized tensors, which need gguf. Run: pip install gguf"
        raise MissingPackageError(printable(message)) from None
    if code not in gguf.GGML_QUANT_SIZES or big:
        what = "big-endian quantized tensors" if big else f"a tensor of GGML type {code}"
        raise unreadable.unsupported(blob.path, what)
    type_code = gguf.GGMLQuantizationType(code)
    block, packed = gguf.GGML_QUANT_SIZES[type_code]
    if not shape or shape[-1] % block:
        raise damage.corrupt(blob.path, "the rows of a tensor are not whole blocks")

    def decode(blocks: Array) -> Array:
        try:
            with np.errstate(all="ignore"):  # One row, as the package loops over rows in Python.
                return np.ascontiguousarray(gguf.dequantize(blocks.reshape(1, -1), type_code))
        except NotImplementedError:
            raise unreadable.unsupported(
                blob.path, f"tensors of GGML type {type_code.name}"
            ) from None

    span = Span(blob, offset, math.prod(shape) // block * packed)
    leaf = StoredLeaf(Decoded(span, packed, 4 * block, decode), 0, shape, dtype)
    leaf.grain = leaf.grain or (*[1] * (len(shape) - 1), block)
    return leaf, span.size
