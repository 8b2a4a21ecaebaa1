"""Reads and writes Flax's msgpack files.

The msgpack library would copy every array. This reader only notes where each one is, and the writer
streams their bytes.
"""

import contextlib
import math
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import Leaf
from paramtree._core.leaves.nesting import children, ends
from paramtree._core.leaves.regions import Shape
from paramtree._formats import limits, placeholders, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf, number
from paramtree._formats.limits import checked_tree
from paramtree._formats.writing import writable
from paramtree._formats.writing.streaming import streams, write_pieces
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor, Joined, Span
from paramtree._storage.destination import Destination
from paramtree._storage.location import Location

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: f">{code}" for at, code in enumerate("fdBHIQbhiq")}
_SIZED = {
    first + at: (token, f">{code}")
    for token, first, codes in [
        ("bin", 0xC4, "BHI"),
        ("ext", 0xC7, "BHI"),
        ("str", 0xD9, "BHI"),
        ("list", 0xDC, "HI"),
        ("map", 0xDE, "HI"),
    ]
    for at, code in enumerate(codes)
}
_FIXED = {
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("str", size) for size in range(32)},
    **{0xD4 + power: ("ext", 1 << power) for power in range(5)},
}
_CHUNKED = "__msgpack_chunked_array__"
_CHUNK_BYTES = 1 << 30
_EXT32, _BIN32 = 0xC9, 0xC6

_Pieces = Iterator[bytes | memoryview]


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a msgpack file, along with any arrays that it refers to in zarr folders nearby."""
    tree = placeholders.mark(read_tree(context.to_hop_through(blob), context))
    if any(placeholders.find(tree)):
        # Flax puts sharded arrays in a folder beside the file; Orbax and T5X, around it.
        beside = location.parent / f"{location.name}_gda"
        tree = placeholders.resolve(
            tree, beside if beside.entry_type() else location.parent, {}, context
        )
    return checked_tree(tree, Origin(blob.path, "msgpack"))


def read_tree(blob: Blob, context: ReadContext) -> Any:
    """Parses a file into dicts, lists and tuples of leaves and strings.

    If the context is tolerant, a damaged file gives the part that comes before the damage.
    """
    parser = _Parser(blob)
    tree = parser.node(0)
    if parser.error is None and parser.cursor.remaining:
        parser.error = parser.damaged(f"{parser.cursor.remaining:,} bytes follow its end")
    if parser.error is not None:
        context.report(parser.error)
    return {} if tree is None else tree


class _Parser:
    """Parses msgpack, stopping at the first damage and keeping it in `error`."""

    def __init__(self, blob: Blob) -> None:
        self.cursor, self.path = Cursor(blob), blob.path
        self.error: FormatError | None = None
        self._nodes = 0

    def damaged(self, cause: str) -> FormatError:
        return damage.corrupt(self.path, f"{cause} (at byte {self.cursor.position:,})")

    def node(self, depth: int) -> Any:
        """Parses the next node, or as much of it as comes before the first error."""
        try:
            self._nodes += 1
            limits.DEPTH.check(depth, self.path)
            limits.LEAVES.check(self._nodes, self.path)
            token, value = self._token()
            if token == "map":
                return self._map(value, depth + 1)
            if token == "list":
                return self._list(value, depth + 1)
            if token == "ext":
                return self._extension(value, depth + 1)
            if token == "bin":
                return self.cursor.take(value).decode(errors="backslashreplace")
            return number(value) if token == "number" else value
        except FormatError as error:
            self.error = self.error or error
            return None

    def _token(self) -> tuple[str, Any]:
        """Reads the next token's type, with the value of a number or a string, or else a size."""
        cursor = self.cursor
        tag = cursor.take(1)[0]
        if tag < 0x80 or tag >= 0xE0:
            return "number", tag if tag < 0x80 else tag - 256
        if tag in _FIXED:
            token, size = _FIXED[tag]
        elif tag in _SIZED:
            token, size = _SIZED[tag][0], cursor.unpack(_SIZED[tag][1])
        elif tag in _NUMBERS:
            return "number", cursor.unpack(_NUMBERS[tag])
        elif tag in _CONSTANTS:
            return "nil" if tag == 0xC0 else "number", _CONSTANTS[tag]
        else:
            raise self.damaged("it is not valid msgpack")
        if token != "str":
            return token, size
        try:
            return token, cursor.take(size).decode()
        except UnicodeDecodeError:
            raise self.damaged("a string is not valid UTF-8") from None

    def _expect(self, *tokens: str) -> Any:
        """Reads the next token, which must be of one of these types, and returns its value."""
        token, value = self._token()
        if token not in tokens:
            raise self.damaged(f"a {token} stands in place of a {tokens[0]}")
        return value

    def _list(self, size: int, depth: int) -> list[Any]:
        limits.LEAVES.check(size, self.path)
        items: list[Any] = []
        while len(items) < size and self.error is None:
            items.append(self.node(depth))
        return items

    def _map(self, size: int, depth: int) -> Any:
        limits.LEAVES.check(size, self.path)
        items: dict[Any, Any] = {}
        try:
            while len(items) < size and self.error is None:
                key = self._expect("str", "number")
                if key in items:
                    raise self.damaged("a key comes twice, as in a part filled with zeros")
                items[key] = self.node(depth)
        except FormatError as error:
            self.error = error
        if _CHUNKED in items:
            return None if self.error else self._unchunk(items)
        return items

    def _extension(self, size: int, depth: int) -> Any:
        """Parses one of Flax's extension types: an array, a complex number or a tuple."""
        code = self.cursor.take(1)[0]
        stop = self.cursor.position + size
        value: Any
        if code in (_ARRAY, _SCALAR):
            value = self._array()
        elif code == _COMPLEX and self._expect("list") == 2:
            value = number(complex(self._expect("number"), self._expect("number")))
        elif code == _TUPLE:
            value = tuple(self._list(self._expect("list"), depth))
        else:
            raise unreadable.unsupported(self.path, f"msgpack's extension type {code}")
        if self.cursor.position != stop and self.error is None:
            raise self.damaged("a value does not have the size that it declares")
        return value

    def _array(self) -> Leaf:
        if self._expect("list") != 3:
            raise self.damaged("an array is not a shape, a dtype and bytes")
        rank = self._expect("list")
        limits.AXES.check(rank, self.path)
        lengths = [self._expect("number") for _ in range(rank)]
        dtype = self._expect("str")
        if dtype not in dtypes.CARRIERS:
            raise unreadable.unsupported(self.path, f"an array of dtype {dtype!r:.40}")
        shape, size = limits.checked_shape(lengths, dtype, self.path), self._expect("bin")
        leaf = StoredLeaf(self.cursor.blob, self.cursor.skip(size), shape, dtype)
        if leaf.nbytes != size:
            raise self.damaged("the size of an array does not fit its shape")
        return leaf

    def _unchunk(self, items: dict[Any, Any]) -> Leaf:
        """Joins the flat chunks into which Flax cuts an array of over 1 GiB."""
        lengths, chunks = (self._sequence(items.get(key)) for key in ("shape", "chunks"))
        stored = [chunk for chunk in chunks if isinstance(chunk, StoredLeaf)]
        if len(stored) == len(chunks) and len({chunk.dtype_name for chunk in stored}) == 1:
            dtype = stored[0].dtype_name
            numbers = [None if axis.shape else axis.read().item() for axis in lengths]
            shape = limits.checked_shape(numbers, dtype, self.path)
            if math.prod(shape) == sum(chunk.size for chunk in stored):
                spans = [Span(chunk.blob, chunk.offset, chunk.nbytes) for chunk in stored]
                return StoredLeaf(Joined(spans), 0, shape, dtype)
        raise self.damaged("the chunks of an array do not fit its shape")

    def _sequence(self, node: Any) -> list[Leaf]:
        """Returns the items of a list that Flax wrote as a dict with the keys "0", "1", ..."""
        if isinstance(node, dict):
            items: list[Any] = [node.get(str(index)) for index in range(len(node))]
            if all(isinstance(item, Leaf) for item in items):
                return items
        raise self.damaged("a chunked array lacks its shape or its chunks")


def check_writable(checkpoint: Checkpoint) -> None:
    """Refuses keys that clash as text, or that Flax reserves."""
    paths = [path for path, _ in writable.walk(checkpoint.tree())]
    reserved = ["/".join(map(str, path)) for path in paths if path[-1] == _CHUNKED]
    writable.refuse("msgpack", reserved, "Flax reserves that key", "Rename it")


def write(destination: Destination, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """Writes what `flax.serialization.to_bytes` would, without holding the arrays in memory."""
    import msgpack

    packer, tree = msgpack.Packer(), checkpoint.tree()
    data = streams([end for _, end in ends(tree) if isinstance(end, Leaf)], destination, advance)
    with destination.create() as file, contextlib.closing(data):
        write_pieces(file, _encode(tree, data, packer))


def _encode(node: Any, data: Iterator[Iterable[memoryview]], packer: Any) -> _Pieces:
    """Yields a tree's encoding. `data` gives the bytes of its leaves, in order."""
    if isinstance(node, Leaf):
        yield from _encode_array(node, next(data), packer)
    elif isinstance(node, dict | list | tuple):  # A state dict has only dicts, keyed by text.
        yield packer.pack_map_header(len(node))
        for key, child in children(node):
            yield packer.pack(str(key))
            yield from _encode(child, data, packer)
    else:
        yield packer.pack(node)


def _encode_array(leaf: Leaf, data: Iterable[memoryview], packer: Any) -> _Pieces:
    """Yields an array's encoding, in chunks if it is over 1 GiB, as Flax does."""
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


def _array_header(shape: Shape, dtype_name: str, nbytes: int, packer: Any) -> bytes:
    """Encodes the extension `(shape, dtype, bytes)` up to where the array's bytes start."""
    inner: bytes = packer.pack_array_header(3) + packer.pack(shape) + packer.pack(dtype_name)
    inner += struct.pack(">BI", _BIN32, nbytes)
    return struct.pack(">BIb", _EXT32, len(inner) + nbytes, _ARRAY) + inner
