"""safetensors: a length, a JSON header, then the arrays end to end."""

import math
from typing import Any

import numpy as np

from paramtree._core import dtypes
from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.dtypes import Array
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._formats import limits
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading
from paramtree._formats.leaves import LostLeaf, StoredLeaf
from paramtree._formats.metadata import parse_object
from paramtree._storage.blobs import Decoded, Span
from paramtree._storage.location import Location, Source

DTYPES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    path, header_size = source.path, int.from_bytes(source.read(0, 8), "little")
    limits.HEADER.check(header_size, path)
    header = parse_object(source.read(8, header_size), path, header=True)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise damage.corrupt(path, "its __metadata__ is not a JSON object")
    limits.LEAVES.check(len(header), path)
    end = 8 + header_size
    leaves = {name: _leaf(source, end, name, entry) for name, entry in header.items()}
    covered = 0
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if start != covered:
            raise damage.corrupt(path, "its arrays overlap or leave gaps")
        covered = stop
    with reading.salvaging():
        source.require(end + covered)
        if extra := source.size - end - covered:
            raise damage.corrupt(path, f"{extra:,} bytes follow its last array")
    return Checkpoint(leaves, Origin(path, "safetensors", metadata=metadata))


def _leaf(source: Source, data_start: int, name: str, entry: Any) -> Leaf:
    match entry:
        case {"dtype": str(code), "shape": lengths, "data_offsets": [int(start), int(stop)]}:
            pass
        case _:
            raise damage.corrupt(source.path, f"{quoted([name])} lacks a dtype, shape or offsets")
    if code not in DTYPES:
        raise damage.unsupported(source.path, f"{quoted([name])} of dtype {code!r:.40}")
    dtype = DTYPES[code]
    shape = limits.checked_shape(lengths, dtype, source.path)
    bits = PACKED_BITS.get(code) or 8 * dtypes.CARRIERS[dtype].itemsize
    if math.prod(shape) * bits != 8 * (stop - start):
        raise damage.corrupt(source.path, f"the size of {quoted([name])} does not fit its shape")
    if bits == 6:  # The format does not say how these are packed.
        return LostLeaf(shape, dtype, damage.unsupported(source.path, "packed 6-bit floats"))
    if bits == 4:
        span = Span(source, data_start + start, stop - start)
        return StoredLeaf(Decoded(span, 1, 2, _nibbles), 0, shape, dtype)
    return StoredLeaf(source, data_start + start, shape, dtype)


def _nibbles(packed: Array) -> Array:
    return np.concatenate([packed & 15, packed >> 4], axis=1)
