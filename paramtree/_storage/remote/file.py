"""Files on servers, as blobs."""

import collections
import contextlib
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from paramtree._core.downloads import CONNECTIONS, REQUEST_BYTES, Fill, Range, Source
from paramtree._core.errors import MissingPathError
from paramtree._core.urls import without_secrets
from paramtree._storage.blobs import Blob
from paramtree._storage.remote.client import Client, changed

SHORTEST_REQUEST = 1 << 15
_LONGEST_BLOCK, _NEARBY = 1 << 20, 1 << 17


class _Block(NamedTuple):
    """A range that was requested for a short read, and is kept for the next ones."""

    start: int
    stop: int
    data: Future[bytes | memoryview]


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
        self.version = tag and repr((self.path, size, tag))
        self._url, self._client, self._fetch = url, client, fetch
        self._source, self._lock = Source(self._download), threading.Lock()
        self._blocks = collections.deque([_Block(0, len(head), Future())], maxlen=CONNECTIONS)
        self._blocks[0].data.set_result(head)

    def ranges(self, offset: int, count: int) -> Iterable[Range]:
        return [Range(self._source, offset, min(offset + count, self.size))]

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._source.fill(offset, buffer, self._fill_unplanned)

    def _download(self, offset: int, buffer: memoryview) -> None:
        try:
            self._client.call(self._url, lambda: self._fetch(offset, buffer))
        except MissingPathError:
            raise changed(self.path) from None

    def _fill_unplanned(self, offset: int, buffer: memoryview) -> None:
        """Reads a few bytes through a cache, since headers and small leaves lie side by side."""
        if len(buffer) >= SHORTEST_REQUEST:
            self._download(offset, buffer)
            return
        while buffer:
            block = self._block_at(offset)
            piece = block.data.result()[offset - block.start :][: len(buffer)]
            buffer[: len(piece)] = piece
            offset, buffer = offset + len(piece), buffer[len(piece) :]

    def _block_at(self, offset: int) -> _Block:
        """Returns the block that has a byte. One that another thread is fetching is shared."""
        with self._lock:
            size = SHORTEST_REQUEST
            for block in self._blocks:
                if block.start <= offset < block.stop:
                    return block
                if 0 <= offset - block.stop < _NEARBY:  # Blocks grow while reads stay close.
                    size = min(_LONGEST_BLOCK, max(size, 2 * (block.stop - block.start)))
            self._blocks.append(block := _Block(offset, min(offset + size, self.size), Future()))
        try:
            self._download(offset, data := memoryview(bytearray(block.stop - offset)))
            block.data.set_result(data)
        except BaseException as error:
            with self._lock, contextlib.suppress(ValueError):
                self._blocks.remove(block)
            block.data.set_exception(error)
        return block
