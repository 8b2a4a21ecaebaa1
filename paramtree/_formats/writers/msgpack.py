"""Writes what `flax.serialization.to_bytes` would, but streams each array's bytes."""

import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgpack

from paramtree._core.checkpoint import Checkpoint
from paramtree._core.leaf import Leaf
from paramtree._core.nesting import children
from paramtree._core.regions import Shape
from paramtree._formats import writable as limits
from paramtree._formats.streaming import stream

_CHUNKED = "__msgpack_chunked_array__"
_CHUNK_BYTES = 1 << 30
_EXT32, _BIN32, _FLAX_ARRAY = 0xC9, 0xC6, 1

_Pieces = Iterator[bytes | memoryview]


def check(checkpoint: Checkpoint) -> None:
    paths = [path for path, _ in limits.walk(checkpoint.tree())]
    reserved = ["/".join(map(str, path)) for path in paths if path[-1] == _CHUNKED]
    limits.refuse("msgpack", reserved, "Flax reserves that key", "Rename it")


def write(path: Path, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    packer = msgpack.Packer()

    def encode(node: Any) -> _Pieces:
        if isinstance(node, Leaf):
            yield from _array(node, stream(node, path.parent, advance), packer)
        elif isinstance(node, dict | list | tuple):  # A state dict has only dicts, keyed by text.
            yield packer.pack_map_header(len(node))
            for key, child in children(node):
                yield packer.pack(str(key))
                yield from encode(child)
        else:
            yield packer.pack(node)

    with path.open("wb") as file:
        file.writelines(encode(checkpoint.tree()))


def _array(leaf: Leaf, data: Iterable[memoryview], packer: msgpack.Packer) -> _Pieces:
    if leaf.nbytes <= _CHUNK_BYTES:
        yield _array_header(leaf.shape, leaf.dtype_name, leaf.nbytes, packer)
        yield from data
        return
    shape = {str(axis): length for axis, length in enumerate(leaf.shape)}
    yield packer.pack_map_header(3)
    yield from map(packer.pack, (_CHUNKED, True, "shape", shape, "chunks"))
    yield packer.pack_map_header(-(-leaf.nbytes // _CHUNK_BYTES))
    done = 0
    for piece in data:
        while piece:
            index, filled = divmod(done, _CHUNK_BYTES)
            if not filled:
                nbytes = min(_CHUNK_BYTES, leaf.nbytes - done)
                yield packer.pack(str(index))
                yield _array_header((nbytes // leaf.itemsize,), leaf.dtype_name, nbytes, packer)
            count = min(len(piece), _CHUNK_BYTES - filled)
            yield piece[:count]
            piece, done = piece[count:], done + count


def _array_header(shape: Shape, dtype_name: str, nbytes: int, packer: msgpack.Packer) -> bytes:
    """All of the extension `(shape, dtype, bytes)` that comes before the bytes themselves."""
    inner: bytes = packer.pack_array_header(3) + packer.pack(shape) + packer.pack(dtype_name)
    inner += struct.pack(">BI", _BIN32, nbytes)
    return struct.pack(">BIb", _EXT32, len(inner) + nbytes, _FLAX_ARRAY) + inner
