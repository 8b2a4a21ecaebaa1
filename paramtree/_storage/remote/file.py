"""Reads files on servers as blobs, and their headers with few round trips.

A short read fetches a block, since headers and small leaves lie side by side. In msgpack and in
pickles a header follows each array, and so is found only by reading the one before it. But a
model's layers repeat, and with them the distances between headers: the next ones can be guessed,
and fetched together.
"""

import collections
import contextlib
import hashlib
import itertools
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from paramtree._core.errors import MissingPathError
from paramtree._storage.blobs import Blob
from paramtree._storage.downloads import REQUEST_BYTES, Fill, PlannedFile, Range
from paramtree._storage.remote.client import Client, changed
from paramtree._storage.urls import without_secrets

SHORTEST_REQUEST = 1 << 15
_LONGEST_BLOCK, _BLOCKS_KEPT = 1 << 20, 64
_NEARBY = 1 << 16
_MOST_GUESSES, _LEEWAY = 32, 1 << 11  # Names differ in length from layer to layer.


class RemoteFile(Blob):
    """An open file on a server.

    Args:
        url: Its address.
        size: Its length in bytes.
        client: The client that retries its requests.
        fetch: Makes one request for a range.
        tag: The server's name for this version of it, such as an ETag.
        head: Its first bytes, if they have been fetched.
    """

    request_bytes = REQUEST_BYTES

    def __init__(
        self, url: str, size: int, client: Client, fetch: Fill, tag: str | None, head: bytes = b""
    ) -> None:
        super().__init__(without_secrets(url), size)
        # `path` would not do: two URLs may differ only in what it hides.
        self.version = tag and hashlib.sha256(ascii((url, size, tag)).encode()).hexdigest()
        self._url, self._client, self._fetch, self._head_bytes = url, client, fetch, len(head)
        self._planned = PlannedFile(self._download)
        self._short = _ShortReads(self._download, size, head)

    def ranges(self, offset: int, count: int) -> Iterable[Range]:
        return [Range(self._planned, offset, min(offset + count, self.size))]

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._planned.fill(offset, buffer, self._fill_unplanned)

    def _download(self, offset: int, buffer: memoryview) -> None:
        try:
            self._client.call(self._url, lambda: self._fetch(offset, buffer))
        except MissingPathError:
            raise changed(self.path) from None

    def _fill_unplanned(self, offset: int, buffer: memoryview) -> None:
        if len(buffer) < SHORTEST_REQUEST or offset + len(buffer) <= self._head_bytes:
            self._short.fill(offset, buffer)
        else:
            self._download(offset, buffer)


class _Block(NamedTuple):
    start: int
    stop: int
    data: Future[memoryview]


class _ShortReads:
    """A cache of blocks of a file of `size` bytes, whose first bytes are `head`."""

    def __init__(self, download: Fill, size: int, head: bytes) -> None:
        self._download, self._size, self._lock = download, size, threading.Lock()
        self._blocks = collections.deque[_Block](maxlen=_BLOCKS_KEPT)
        self._add(0, len(head)).data.set_result(memoryview(head))
        self._landings = collections.deque([0], maxlen=_BLOCKS_KEPT)  # Where long jumps ended.
        self._position = 0

    def fill(self, offset: int, buffer: memoryview) -> None:
        """Fills a buffer from `offset` on."""
        while buffer:
            block = self._block_at(offset)
            piece = block.data.result()[offset - block.start :][: len(buffer)]
            buffer[: len(piece)] = piece
            offset, buffer = offset + len(piece), buffer[len(piece) :]

    def _block_at(self, offset: int) -> _Block:
        """Returns the block that has a byte, and fetches it unless another thread is doing so."""
        with self._lock:
            jumped = abs(offset - self._position) > _NEARBY
            if jumped:
                self._landings.append(offset)
            self._position = offset
            block = self._find(offset)
            if block:
                return block
            # Blocks grow while reads stay close.
            before = [x.stop - x.start for x in self._blocks if 0 <= offset - x.stop < _NEARBY]
            size = max(SHORTEST_REQUEST, 2 * max(before, default=0))
            block = self._add(offset, min(size, _LONGEST_BLOCK))
            guesses = _next_landings(self._landings) if jumped else ()
            for guess in guesses:
                if offset + _LEEWAY < guess < self._size and not self._find(guess):
                    guessed = self._add(guess - _LEEWAY, SHORTEST_REQUEST)
                    threading.Thread(target=self._fetch, args=[guessed], daemon=True).start()
        self._fetch(block)
        return block

    def _find(self, offset: int) -> _Block | None:
        return next((x for x in reversed(self._blocks) if x.start <= offset < x.stop), None)

    def _add(self, start: int, size: int) -> _Block:
        self._blocks.append(_Block(start, min(start + size, self._size), Future()))
        return self._blocks[-1]

    def _fetch(self, block: _Block) -> None:
        try:
            data = memoryview(bytearray(block.stop - block.start))
            self._download(block.start, data)
            block.data.set_result(data)
        except BaseException as error:
            with self._lock, contextlib.suppress(ValueError):
                self._blocks.remove(block)
            block.data.set_exception(error)


def _next_landings(landings: Sequence[int]) -> list[int]:
    """Continues some offsets by the period that best explains the latest distances between them.

    The longer that period has held, the more offsets are guessed.

    >>> _next_landings([0, 100_000, 400_000, 500_000])
    [800000, 900000, 1200000, 1300000]
    """
    jumps = [b - a for a, b in itertools.pairwise(landings)]

    def held(period: int) -> int:
        pairs = zip(reversed(jumps), reversed(jumps[:-period]), strict=False)
        return len(list(itertools.takewhile(lambda x: abs(x[0] - x[1]) < _LEEWAY, pairs)))

    period = max(range(1, len(jumps)), key=held, default=0)
    if not period:
        return []
    coming = itertools.islice(
        itertools.cycle(jumps[-period:]), min(4 * held(period), _MOST_GUESSES)
    )
    return list(itertools.accumulate(coming, initial=landings[-1]))[1:]
