"""Blobs: bytes that can be read by range. Files, zip members and decoded data are all blobs.

Because they share this interface, one class of leaf (`StoredLeaf`) reads arrays from all of them.
"""

import abc
import bisect
import io
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paramtree._core.leaves.dtypes import Array
from paramtree._storage import damage

if TYPE_CHECKING:
    from paramtree._storage.downloads import Range

_DECODED_AT_ONCE = 1 << 22
_SHORTEST_READ, _LONGEST_READ_AHEAD = 1 << 9, 1 << 20


class Blob(abc.ABC):
    """Bytes that any thread can read by range. `path` is the name used for them in errors."""

    request_bytes = 0
    """How much to read at once where each read has a high fixed cost, as on a server. Else 0."""

    sequential = False
    """Whether going back to an earlier offset means reading from the start, as when compressed."""

    version: str | None = None
    """For a whole file: text that differs whenever its bytes do. None if nothing shows that."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size

    @abc.abstractmethod
    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fills a non-empty buffer from `offset` on. The caller has checked the bounds."""

    def fill_each(self, reads: Iterable[tuple[int, memoryview]]) -> None:
        """Does `fill` for each offset and buffer, before it takes the next from `reads`."""
        for offset, buffer in reads:
            self.fill(offset, buffer)

    def ranges(self, offset: int, count: int) -> Iterable["Range"]:
        """Lists the bytes on servers that reading `count` bytes from `offset` on will fetch."""
        return ()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills a buffer from `offset` on, after checking that the range exists."""
        self.require(offset + len(buffer))
        if buffer:
            self.fill(offset, buffer)

    def read(self, offset: int, count: int) -> bytes:
        """Returns exactly `count` bytes from `offset` on."""
        self.require(offset + count)
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def head(self) -> bytes:
        """Reads the first 4 KiB, which is enough to tell what a file is."""
        return self.read(0, min(self.size, 1 << 12))

    def read_all(self) -> bytes:
        """Reads all of a small file, such as JSON. One too large to be metadata is an error."""
        damage.METADATA_LIMIT.check(self.size, self.path)
        return self.read(0, self.size)

    def require(self, size: int) -> None:
        """Raises the error for a truncated file unless there are at least `size` bytes."""
        if size > self.size:
            raise damage.truncated(self.path, self.size, size)

    def close(self) -> None:  # noqa: B027
        """Releases file descriptors and buffers. A later read still works, but is slower."""


class Span(NamedTuple):
    """A range of bytes within a blob, which has not been read yet."""

    blob: Blob
    offset: int
    size: int


class Memory(Blob):
    """A blob whose bytes are in memory."""

    def __init__(self, path: str, data: bytes | memoryview) -> None:
        super().__init__(path, len(data))
        self._data = np.frombuffer(data, np.uint8)

    def fill(self, offset: int, buffer: memoryview) -> None:
        np.asarray(buffer)[:] = self._data[offset : offset + len(buffer)]  # Without the GIL.


class Joined(Blob):
    """A blob made of several spans of one file, end to end."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._starts = [0, *itertools.accumulate(span.size for span in spans)]
        super().__init__(spans[0].blob.path, self._starts[-1])
        self.request_bytes = spans[0].blob.request_bytes
        self.sequential = spans[0].blob.sequential

    def ranges(self, offset: int, count: int) -> Iterable["Range"]:
        for blob, start, size in self._parts(offset, count):
            yield from blob.ranges(start, size)

    def fill(self, offset: int, buffer: memoryview) -> None:
        for blob, start, size in self._parts(offset, len(buffer)):
            blob.read_into(start, buffer[:size])
            buffer = buffer[size:]

    def _parts(self, offset: int, count: int) -> Iterator[Span]:
        stop = min(offset + count, self.size)
        while offset < stop:
            index = bisect.bisect_right(self._starts, offset) - 1
            span, within = self._spans[index], offset - self._starts[index]
            size = min(stop - offset, span.size - within)
            yield Span(span.blob, span.offset + within, size)
            offset += size


class Decoded(Blob):
    """A blob that decodes a span as it is read, such as quantized or bit-packed values.

    The span is a series of blocks of `packed` bytes. `decode` takes an array with one block in each
    row, and returns `plain` bytes for each block.
    """

    def __init__(
        self, span: Span, packed: int, plain: int, decode: Callable[[Array], Array]
    ) -> None:
        super().__init__(span.blob.path, span.size // packed * plain)
        self._span, self._packed, self._plain, self._decode = span, packed, plain, decode
        self.request_bytes = span.blob.request_bytes
        self.sequential = span.blob.sequential

    def ranges(self, offset: int, count: int) -> Iterable["Range"]:
        first, stop = offset // self._plain, -(-(offset + count) // self._plain)
        blob, start, _ = self._span
        return blob.ranges(start + first * self._packed, (stop - first) * self._packed)

    def fill(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = min(len(buffer), self.request_bytes or _DECODED_AT_ONCE)
            first, within = divmod(offset, self._plain)
            blocks = np.empty((-(-(within + count) // self._plain), self._packed), np.uint8)
            start = self._span.offset + first * self._packed
            self._span.blob.read_into(start, blocks.data.cast("B"))
            buffer[:count] = self._decode(blocks).data.cast("B")[within : within + count]
            offset, buffer = offset + count, buffer[count:]


class BlobFile(io.RawIOBase):
    """Wraps a blob as the seekable file that `zipfile` and h5py need."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._blob.size)[whence]
        if position < 0:
            raise OSError("A seek before the start of the file.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._blob.size - self._position)
        count = left if size is None or size < 0 else min(size, left)
        damage.METADATA_LIMIT.check(count, self._blob.path)
        self._position += count
        return self._blob.read(self._position - count, count) if count else b""

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)


class Cursor:
    """A position in a blob, for reading metadata in small pieces and skipping the arrays in it."""

    def __init__(self, blob: Blob, position: int = 0) -> None:
        self.blob, self.path, self.position = blob, blob.path, position
        self._start, self._buffer = position, b""
        self._ahead = _SHORTEST_READ // 2

    @property
    def remaining(self) -> int:
        return self.blob.size - self.position

    def take(self, count: int) -> bytes:
        """Reads the next `count` bytes."""
        at = self.position - self._start
        if at + count > len(self._buffer):
            self._refill(count)
            at = 0
        self.position += count
        return self._buffer[at : at + count]

    def unpack(self, layout: str) -> Any:
        """Reads the next number, given its format string for the `struct` module."""
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def skip(self, count: int) -> int:
        """Skips `count` bytes, and returns the offset at which they start."""
        self.blob.require(self.position + count)
        self.position += count
        return self.position - count

    def _refill(self, count: int) -> None:
        self.blob.require(self.position + count)
        damage.METADATA_LIMIT.check(count, self.path)
        # Reads grow while the metadata is contiguous, and are short again after a skipped array.
        dense = self.position <= self._start + len(self._buffer)
        self._ahead = min(2 * self._ahead, _LONGEST_READ_AHEAD) if dense else _SHORTEST_READ
        kept = self._buffer[self.position - self._start :]
        wanted = min(max(count, self._ahead), self.remaining) - len(kept)
        self._buffer = kept + self.blob.read(self.position + len(kept), wanted)
        self._start = self.position
