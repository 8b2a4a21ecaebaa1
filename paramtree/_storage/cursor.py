"""Reads a file's metadata from front to back, and skips its arrays without reading them."""

import struct
from typing import Any

from paramtree._storage import damage
from paramtree._storage.blobs import Blob

_SHORTEST_READ, _LONGEST_READ_AHEAD = 1 << 9, 1 << 20


class Cursor:
    """A position in a blob, with a buffer that makes many small reads cheap."""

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
