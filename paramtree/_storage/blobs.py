"""Sources made of other bytes, so that one kind of leaf reads them all."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paramtree._core.dtypes import Array
from paramtree._storage.location import Source

_DECODED_AT_ONCE = 1 << 22


class Span(NamedTuple):
    """Bytes that have been located but not read."""

    source: Source
    offset: int
    size: int


class Memory(Source):
    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path, len(data))
        self._data = memoryview(data)

    def fill(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]


class Joined(Source):
    """Spans of one file, end to end."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._starts = [0, *itertools.accumulate(span.size for span in spans)]
        super().__init__(spans[0].source.path, self._starts[-1])
        self.request_bytes = spans[0].source.request_bytes
        self.sequential = spans[0].source.sequential

    def fill(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            index = bisect.bisect_right(self._starts, offset) - 1
            span, within = self._spans[index], offset - self._starts[index]
            count = min(len(buffer), span.size - within)
            span.source.read_into(span.offset + within, buffer[:count])
            offset, buffer = offset + count, buffer[count:]


class Decoded(Source):
    """Blocks of `packed` bytes, each of which `decode` turns into a row of `plain` bytes."""

    def __init__(
        self, span: Span, packed: int, plain: int, decode: Callable[[Array], Array]
    ) -> None:
        super().__init__(span.source.path, span.size // packed * plain)
        self._span, self._packed, self._plain, self._decode = span, packed, plain, decode
        self.request_bytes = span.source.request_bytes
        self.sequential = span.source.sequential

    def fill(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = min(len(buffer), self.request_bytes or _DECODED_AT_ONCE)
            first, within = divmod(offset, self._plain)
            blocks = np.empty((-(-(within + count) // self._plain), self._packed), np.uint8)
            start = self._span.offset + first * self._packed
            self._span.source.read_into(start, blocks.data.cast("B"))
            buffer[:count] = self._decode(blocks).data.cast("B")[within : within + count]
            offset, buffer = offset + count, buffer[count:]
