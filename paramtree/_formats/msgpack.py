"""Flax's msgpack. The msgpack library would copy every array; this walk only notes where it is."""

import math
from typing import Any

from paramtree._core import dtypes
from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError
from paramtree._core.leaf import Leaf
from paramtree._formats import limits, placeholders
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading, from_tree
from paramtree._formats.leaves import StoredLeaf, number
from paramtree._storage.blobs import Joined, Span
from paramtree._storage.cursor import Cursor
from paramtree._storage.location import Location, Source

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: f">{code}" for at, code in enumerate("fdBHIQbhiq")}
_SIZED = {
    first + at: (kind, f">{code}")
    for kind, first, codes in [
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


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    tree = placeholders.mark(read_tree(source, reading))
    if any(placeholders.find(tree)):
        # Flax puts sharded arrays in a folder beside the file; Orbax and T5X, around it.
        beside = location.parent / f"{location.name}_gda"
        tree = placeholders.resolve(tree, beside if beside.kind() else location.parent, {}, reading)
    return from_tree(tree, Origin(source.path, "msgpack"))


def read_tree(source: Source, reading: Reading) -> Any:
    """Dicts, lists and tuples of leaves and strings. Under `tolerant`, those before any damage."""
    walk = _Walk(source)
    tree = walk.node(0)
    if walk.error is None and walk.cursor.remaining:
        walk.error = walk.damaged(f"{walk.cursor.remaining:,} bytes follow its end")
    if walk.error is not None:
        reading.report(walk.error)
    return {} if tree is None else tree


class _Walk:
    def __init__(self, source: Source) -> None:
        self.cursor, self.path = Cursor(source), source.path
        self.error: FormatError | None = None
        self._nodes = 0

    def damaged(self, cause: str) -> FormatError:
        return damage.corrupt(self.path, f"{cause} (at byte {self.cursor.position:,})")

    def node(self, depth: int) -> Any:
        """The next node, or as much of it as comes before the first error."""
        try:
            self._nodes += 1
            limits.DEPTH.check(depth, self.path)
            limits.LEAVES.check(self._nodes, self.path)
            kind, value = self._token()
            if kind == "map":
                return self._map(value, depth + 1)
            if kind == "list":
                return self._list(value, depth + 1)
            if kind == "ext":
                return self._extension(value, depth + 1)
            if kind == "bin":
                return self.cursor.take(value).decode(errors="backslashreplace")
            return number(value) if kind == "number" else value
        except FormatError as error:
            self.error = self.error or error
            return None

    def _token(self) -> tuple[str, Any]:
        """A kind, with a number's or a string's value, or the size of anything else."""
        cursor = self.cursor
        tag = cursor.take(1)[0]
        if tag < 0x80 or tag >= 0xE0:
            return "number", tag if tag < 0x80 else tag - 256
        if tag in _FIXED:
            kind, size = _FIXED[tag]
        elif tag in _SIZED:
            kind, size = _SIZED[tag][0], cursor.unpack(_SIZED[tag][1])
        elif tag in _NUMBERS:
            return "number", cursor.unpack(_NUMBERS[tag])
        elif tag in _CONSTANTS:
            return "nil" if tag == 0xC0 else "number", _CONSTANTS[tag]
        else:
            raise self.damaged("it is not valid msgpack")
        if kind != "str":
            return kind, size
        try:
            return kind, cursor.take(size).decode()
        except UnicodeDecodeError:
            raise self.damaged("a string is not valid UTF-8") from None

    def _expect(self, *kinds: str) -> Any:
        kind, value = self._token()
        if kind not in kinds:
            raise self.damaged(f"a {kind} stands in place of a {kinds[0]}")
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
        if "__msgpack_chunked_array__" in items:
            return None if self.error else self._unchunk(items)
        return items

    def _extension(self, size: int, depth: int) -> Any:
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
            raise damage.unsupported(self.path, f"msgpack's extension type {code}")
        if self.cursor.position != stop and self.error is None:
            raise self.damaged("a value does not have the size that it declares")
        return value

    def _array(self) -> Leaf:
        if self._expect("list") != 3:
            raise self.damaged("an array is not a shape, a dtype and bytes")
        limits.AXES.check(rank := self._expect("list"), self.path)
        lengths = [self._expect("number") for _ in range(rank)]
        if (dtype := self._expect("str")) not in dtypes.CARRIERS:
            raise damage.unsupported(self.path, f"an array of dtype {dtype!r:.40}")
        shape, size = limits.checked_shape(lengths, dtype, self.path), self._expect("bin")
        leaf = StoredLeaf(self.cursor.source, self.cursor.skip(size), shape, dtype)
        if leaf.nbytes != size:
            raise self.damaged("the size of an array does not fit its shape")
        return leaf

    def _unchunk(self, items: dict[Any, Any]) -> Leaf:
        """Flax cuts an array over 1 GiB into flat pieces, and writes its lists as dicts."""
        lengths, chunks = (self._sequence(items.get(key)) for key in ("shape", "chunks"))
        stored = [chunk for chunk in chunks if isinstance(chunk, StoredLeaf)]
        if len(stored) == len(chunks) and len({chunk.dtype_name for chunk in stored}) == 1:
            dtype = stored[0].dtype_name
            numbers = [None if axis.shape else axis.read().item() for axis in lengths]
            shape = limits.checked_shape(numbers, dtype, self.path)
            if math.prod(shape) == sum(chunk.size for chunk in stored):
                spans = [Span(chunk.source, chunk.offset, chunk.nbytes) for chunk in stored]
                return StoredLeaf(Joined(spans), 0, shape, dtype)
        raise self.damaged("the chunks of an array do not fit its shape")

    def _sequence(self, node: Any) -> list[Leaf]:
        if isinstance(node, dict):
            items: list[Any] = [node.get(str(index)) for index in range(len(node))]
            if all(isinstance(item, Leaf) for item in items):
                return items
        raise self.damaged("a chunked array lacks its shape or its chunks")
