"""Files on servers, as blobs."""

from collections.abc import Iterable

from paramtree._core.errors import MissingPathError
from paramtree._storage.blobs import Blob
from paramtree._storage.downloads import REQUEST_BYTES, Fill, Range, Source
from paramtree._storage.remote.client import Client, changed
from paramtree._storage.remote.short_reads import SHORTEST_REQUEST, ShortReads
from paramtree._storage.urls import without_secrets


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
        self._source, self._short = Source(self._download), ShortReads(self._download, size, head)

    def ranges(self, offset: int, count: int) -> Iterable[Range]:
        return [Range(self._source, offset, min(offset + count, self.size))]

    def fill(self, offset: int, buffer: memoryview) -> None:
        self._source.fill(offset, buffer, self._fill_unplanned)

    def require_unchanged(self) -> None:
        if self.size:  # Each request is for one version, and this one passes by the caches.
            self._download(0, memoryview(bytearray(1)))

    def _download(self, offset: int, buffer: memoryview) -> None:
        try:
            self._client.call(self._url, lambda: self._fetch(offset, buffer))
        except MissingPathError:
            raise changed(self.path) from None

    def _fill_unplanned(self, offset: int, buffer: memoryview) -> None:
        (self._short.fill if len(buffer) < SHORTEST_REQUEST else self._download)(offset, buffer)
