"""Writes safetensors: a JSON header, then each array's bytes. Strings go into its metadata."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import UsageError
from paramtree._core.leaf import Leaf
from paramtree._formats import writable as limits
from paramtree._formats.safetensors import DTYPES, PACKED_BITS
from paramtree._formats.streaming import stream

_CODES = {name: code for code, name in DTYPES.items() if code not in PACKED_BITS}
_METADATA = "__metadata__"
_LARGEST_HEADER_BYTES = 100_000_000


def check(checkpoint: Checkpoint) -> None:
    limits.require_dtypes("safetensors", checkpoint, _CODES)
    reserved = [name for name in checkpoint.leaves if name == _METADATA]
    limits.refuse("safetensors", reserved, "its header reserves that name", "Rename the leaf")
    carried = limits.carried_metadata("safetensors", checkpoint)
    limits.refuse(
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


def write(path: Path, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    header = _header(checkpoint)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for _, leaf in _widest_first(checkpoint):
            file.writelines(stream(leaf, path.parent, advance))


def _widest_first(checkpoint: Checkpoint) -> list[tuple[str, Leaf]]:
    """In this order every array is aligned, though the format allows no padding."""
    return sorted(checkpoint.leaves.items(), key=lambda item: -item[1].itemsize)


def _header(checkpoint: Checkpoint) -> bytes:
    metadata = {**limits.carried_metadata("safetensors", checkpoint), **checkpoint.strings}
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
