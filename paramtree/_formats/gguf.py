"""GGUF: typed metadata, a table of tensors, then their data. Quantized tensors read as float32.

The `gguf` package decodes the blocks. Its own reader needs a local file and loads every token.
"""

import math
import struct
from typing import Any

import numpy as np

from paramtree._core import dtypes
from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.dtypes import Array
from paramtree._core.errors import MissingPackageError, printable
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._core.regions import Shape
from paramtree._formats import limits
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading
from paramtree._formats.leaves import StoredLeaf
from paramtree._storage.blobs import Decoded, Span
from paramtree._storage.cursor import Cursor
from paramtree._storage.location import Location, Source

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


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    path, header = source.path, _Header(source)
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
        leaves[name], size = _leaf(source, start + offset, shape, code, header.order == ">")
        end = offset + size
    with reading.salvaging():
        source.require(start + end if end else 0)
    return Checkpoint(
        {name: leaves[name] for name, *_ in table}, Origin(path, "gguf", metadata=metadata)
    )


class _Header:
    def __init__(self, source: Source) -> None:
        self.cursor, self.path = Cursor(source, 4), source.path
        version = self.cursor.take(4)
        self.order = "<" if version[0] else ">"
        if (number := struct.unpack(f"{self.order}I", version)[0]) not in (2, 3):
            raise damage.unsupported(self.path, f"version {number} of GGUF")

    def number(self, code: str) -> Any:
        return self.cursor.unpack(self.order + code)

    def string(self) -> str:
        limits.HEADER.check(self.cursor.position, self.path)
        return self.cursor.take(self.number("Q")).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise damage.corrupt(self.path, "its metadata has a value of no known type")
        limits.DEPTH.check(depth, self.path)
        kind, count = self.number("I"), self.number("Q")
        limits.HEADER.check(self.cursor.position + count, self.path)
        if count <= _LONGEST_KEPT:
            return [self.value(kind, depth + 1) for _ in range(count)]
        if kind in _NUMBERS:
            self.cursor.skip(count * struct.calcsize(self.order + _NUMBERS[kind]))
        else:
            for _ in range(count):
                self.value(kind, depth + 1)
        return f"{count:,} values"

    def tensor(self) -> tuple[str, Shape, int, int]:
        name = self.string()
        limits.AXES.check(rank := self.number("I"), self.path)
        shape = tuple([self.number("Q") for _ in range(rank)][::-1])
        return name, shape, self.number("I"), self.number("Q")


def _leaf(source: Source, offset: int, shape: Shape, code: int, big: bool) -> tuple[Leaf, int]:
    """A tensor, and the bytes that it takes in the file."""
    dtype = _PLAIN.get(code, "float32")
    limits.checked_shape(shape, dtype, source.path)
    if code in _PLAIN:
        size = math.prod(shape) * dtypes.CARRIERS[dtype].itemsize
        return StoredLeaf(source, offset, shape, dtype, big_endian=big), size
    try:
        import gguf
    except ImportError:
        message = f"{source.path} has quantized tensors, which need gguf. Run: pip install gguf"
        raise MissingPackageError(printable(message)) from None
    if code not in gguf.GGML_QUANT_SIZES or big:
        what = "big-endian quantized tensors" if big else f"a tensor of GGML type {code}"
        raise damage.unsupported(source.path, what)
    kind = gguf.GGMLQuantizationType(code)
    block, packed = gguf.GGML_QUANT_SIZES[kind]
    if not shape or shape[-1] % block:
        raise damage.corrupt(source.path, "the rows of a tensor are not whole blocks")

    def decode(blocks: Array) -> Array:
        try:
            with np.errstate(all="ignore"):  # One row, as the package loops over rows in Python.
                return np.ascontiguousarray(gguf.dequantize(blocks.reshape(1, -1), kind))
        except NotImplementedError:
            raise damage.unsupported(source.path, f"tensors of GGML type {kind.name}") from None

    span = Span(source, offset, math.prod(shape) // block * packed)
    leaf = StoredLeaf(Decoded(span, packed, 4 * block, decode), 0, shape, dtype)
    leaf.grain = leaf.grain or (*[1] * (len(shape) - 1), block)
    return leaf, span.size
