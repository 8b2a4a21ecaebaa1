"""Reads and writes safetensors: the header's length, a JSON header, then the arrays end to end."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable
from typing import Any

from paramtree._core.errors import UsageError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.names.names import quoted
from paramtree._formats import limits, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf, UnreadableLeaf, unpacked
from paramtree._formats.metadata import carried_metadata, parse_object
from paramtree._formats.writing import writable
from paramtree._formats.writing.streaming import streams, write_pieces
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Span
from paramtree._storage.destination import Destination
from paramtree._storage.location import Location

_DTYPES = {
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
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_CODES = {name: code for code, name in _DTYPES.items() if code not in _PACKED_BITS}
_METADATA = "__metadata__"
_LARGEST_HEADER_BYTES = 100_000_000


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads the header, and checks that the arrays fill the rest of the file exactly."""
    path, header_size = blob.path, int.from_bytes(blob.read(0, 8), "little")
    damage.METADATA_LIMIT.check(header_size, path)
    header = parse_object(blob.read(8, header_size), path, header=True)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise damage.corrupt(path, "its __metadata__ is not a JSON object")
    limits.LEAVES.check(len(header), path)
    end = 8 + header_size
    leaves = {name: _leaf(blob, end, name, entry) for name, entry in header.items()}
    covered = 0
    for start, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if start != covered:
            raise damage.corrupt(path, "its arrays overlap or leave gaps")
        covered = stop
    with context.tolerating_damage():
        blob.require(end + covered)
        extra = blob.size - end - covered
        if extra:
            raise damage.corrupt(path, f"{extra:,} bytes follow its last array")
    return Checkpoint(leaves, Origin(path, "safetensors", metadata=metadata))


def _leaf(blob: Blob, data_start: int, name: str, entry: Any) -> Leaf:
    """Makes the leaf that one entry of the header describes."""
    match entry:
        case {"dtype": str(code), "shape": lengths, "data_offsets": [int(start), int(stop)]}:
            pass
        case _:
            raise damage.corrupt(blob.path, f"{quoted([name])} lacks a dtype, shape or offsets")
    if code not in _DTYPES:
        raise unreadable.unsupported(blob.path, f"{quoted([name])} of dtype {code!r:.40}")
    dtype = _DTYPES[code]
    shape = limits.checked_shape(lengths, dtype, blob.path)
    bits = _PACKED_BITS.get(code) or 8 * dtypes.CARRIERS[dtype].itemsize
    if math.prod(shape) * bits != 8 * (stop - start):
        raise damage.corrupt(blob.path, f"the size of {quoted([name])} does not fit its shape")
    if bits == 6:  # The format does not say how these are packed.
        error = unreadable.unsupported(blob.path, "packed 6-bit floats")
        return UnreadableLeaf(shape, dtype, error)
    if bits == 4:
        span = Span(blob, data_start + start, stop - start)
        return StoredLeaf(unpacked(span, 4), 0, shape, dtype)
    return StoredLeaf(blob, data_start + start, shape, dtype)


def check_writable(checkpoint: Checkpoint) -> None:
    """Refuses dtypes, names and sizes that safetensors cannot hold."""
    writable.require_dtypes("safetensors", checkpoint, _CODES)
    reserved = [name for name in checkpoint.leaves if name == _METADATA]
    writable.refuse("safetensors", reserved, "its header reserves that name", "Rename the leaf")
    carried = carried_metadata("safetensors", checkpoint)
    writable.refuse(
        "safetensors",
        [name for name, text in checkpoint.strings.items() if carried.get(name, text) != text],
        "the source's metadata has another string of that name",
        "Rename the string",
    )
    if len(_header(checkpoint)) > _LARGEST_HEADER_BYTES:
        raise UsageError(
            "safetensors cannot hold these names and strings: its header is limited to 100 MB. "
            "Write .msgpack."
        )


def write(destination: Destination, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """Writes a safetensors file. The checkpoint's strings go into the header's metadata."""
    header = _header(checkpoint)
    data = streams([leaf for _, leaf in _widest_first(checkpoint)], destination, advance)
    with destination.create() as file, contextlib.closing(data):
        file.write(len(header).to_bytes(8, "little") + header)
        write_pieces(file, itertools.chain.from_iterable(data))


def _widest_first(checkpoint: Checkpoint) -> list[tuple[str, Leaf]]:
    """Orders the leaves by item size, which aligns them all. The format allows no padding."""
    return sorted(checkpoint.leaves.items(), key=lambda item: -item[1].itemsize)


def _header(checkpoint: Checkpoint) -> bytes:
    """Encodes the JSON header, padded to a multiple of 8 bytes."""
    metadata = {**carried_metadata("safetensors", checkpoint), **checkpoint.strings}
    entries: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    offset = 0
    for name, leaf in _widest_first(checkpoint):
        entries[name] = {
            "dtype": _CODES[leaf.dtype_name],
            "shape": leaf.shape,
            "data_offsets": (offset, offset + leaf.nbytes),
        }
        offset += leaf.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)
