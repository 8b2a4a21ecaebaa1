"""The code that all kinds of server share: paths, ranged reads, retries and error messages."""

import abc
import collections
import functools
import re
import time
from collections.abc import Callable
from typing import Any, Self, TypeVar

from paramtree._core.errors import AccessError, MissingPathError, ParamtreeError, printable
from paramtree._core.urls import without_secrets
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import DeniedError, EntryType, Location

T = TypeVar("T")

_SHORTEST_REQUEST = 1 << 15
_SHORT_REQUESTS_KEPT = 16
_FIRST_PAUSE_SECONDS = 0.25


class Client(abc.ABC):
    """Talks to one kind of server.

    The abstract methods do for a URL what those of `Location` do. They raise their library's own
    exceptions, which `call` turns into ours.
    """

    attempts = 1
    """How often to try a request. More than once only where the library does not itself retry."""

    login = "Check your credentials"
    """The fix that an error suggests when the server denies access."""

    if_missing = "Check the address"
    """The fix that an error suggests when nothing is at an address."""

    @abc.abstractmethod
    def entry_type(self, url: str) -> EntryType: ...

    @abc.abstractmethod
    def entries(self, url: str) -> dict[str, EntryType]: ...

    @abc.abstractmethod
    def open(self, url: str) -> Blob: ...

    @abc.abstractmethod
    def kvstore(self, url: str) -> dict[str, Any]: ...

    def split(self, url: str) -> tuple[str, str]:
        """Splits a URL into its directory and its last name."""
        scheme, _, path = url.partition("://")
        folder, _, name = path.rstrip("/").rpartition("/")
        return f"{scheme}://{folder or name}", name

    def join(self, url: str, name: str) -> str:
        """Returns the URL of an entry in a directory."""
        return f"{url.rstrip('/')}/{name}"

    def call(self, url: str, request: Callable[[], T]) -> T:
        """Makes a request, retries it if that may help, and turns its failure into our error."""
        for attempt in range(self.attempts):
            time.sleep(attempt and _FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
            try:
                return request()
            except ParamtreeError:
                raise
            except Exception as error:  # Each library has exceptions of its own, with no base.
                failure, status = error, _status(error)
            if status and status < 500 and status not in (408, 429):
                break
        # Raised out here, and with no cause, since the library's exception holds the whole URL.
        path = without_secrets(url)
        if status == 404:
            raise MissingPathError(path, "it was not found", damage.AGAIN)
        if status in (401, 403):
            message = f"{path}: reading it is not allowed (HTTP {status}). {self.login}."
            raise DeniedError(printable(message))
        if status == 412:
            raise changed(path)
        said = str(failure).replace(url, path).partition("\n")[0]
        reason = re.sub(r"\w+://\S+", lambda found: without_secrets(found[0]), said)[:200]
        message = f"{path}: reading it failed ({reason or type(failure).__name__})"
        raise AccessError(printable(f"{message}. Check the address and the connection."))


def changed(url: str) -> AccessError:
    """Makes the error for a file that was replaced or deleted after it was opened."""
    message = f"{without_secrets(url)}: it changed while it was being read. Open it again."
    return AccessError(printable(message))


def _status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an exception of any client library, if there is one."""
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):  # gcsfs's 403.
        return 403
    if type(error).__name__ == "FileExpired":  # s3fs's 412.
        return 412
    holders = [
        (error, "status"),
        (getattr(error, "response", None), "status_code"),
        (error, "code"),
    ]
    statuses = (getattr(holder, field, None) for holder, field in holders)
    return next((status for status in statuses if isinstance(status, int)), None)


class RemotePath(Location):
    """A path on a server. It keeps its listing, so that no request is repeated."""

    remote = True

    def __init__(self, path: str, client: Client, entry_type: EntryType | None = None) -> None:
        super().__init__(path)
        self._client, self._entry_type, self.if_missing = client, entry_type, client.if_missing
        self._entries: dict[str, EntryType] | None = None
        self._children: dict[str, Self] = {}  # Kept, so that each is listed only once.

    @property
    def name(self) -> str:
        return self._client.split(self.address)[1]

    @functools.cached_property
    def parent(self) -> Self:
        return type(self)(self._client.split(self.address)[0], self._client)

    def __truediv__(self, name: str) -> Self:
        if name not in self._children:
            url, entry_type = self._client.join(self.address, name), (self._entries or {}).get(name)
            self._children[name] = type(self)(url, self._client, entry_type)
        return self._children[name]

    def entry_type(self) -> EntryType | None:
        try:
            self._entry_type = self._entry_type or self._call(self._client.entry_type)
        except MissingPathError:
            return None
        return self._entry_type

    def entries(self) -> dict[str, EntryType]:
        if self._entries is None:
            self._entries = self._call(self._client.entries)
        return self._entries

    def open(self) -> Blob:
        return self._call(self._client.open)

    def kvstore(self) -> dict[str, Any]:
        return self._call(self._client.kvstore)

    def _call(self, method: Callable[[str], T]) -> T:
        return self._client.call(self.address, lambda: method(self.address))


class RemoteFile(Blob):
    """An open file on a server.

    `fetch(start, stop)` requests a range of it. `head` is its first bytes, if already fetched.
    `tag` is the server's name for this version of it, such as an ETag.
    """

    request_bytes = 1 << 23

    def __init__(
        self,
        url: str,
        size: int,
        client: Client,
        fetch: Callable[[int, int], bytes],
        head: bytes = b"",
        tag: str | None = None,
    ) -> None:
        super().__init__(without_secrets(url), size)
        self.version = tag and repr((self.path, size, tag))
        self._client, self._fetch = client, fetch
        self._recent = collections.deque([(0, head)], maxlen=_SHORT_REQUESTS_KEPT)

    def fill(self, offset: int, buffer: memoryview) -> None:
        if len(buffer) < _SHORTEST_REQUEST:
            buffer[:] = self._read_short(offset, len(buffer))
            return

        def fill_piece(at: int) -> None:
            piece = buffer[at : at + self.request_bytes]
            piece[:] = self._request(offset + at, len(piece))

        starts = range(0, len(buffer), self.request_bytes)
        for _, finish in concurrently(fill_piece, starts, remote=len(starts) > 1):
            finish()

    def _read_short(self, offset: int, count: int) -> bytes:
        """Reads a few bytes through a cache, since headers and small leaves lie side by side."""
        for start, data in self._recent.copy():
            if start <= offset and offset + count <= start + len(data):
                return data[offset - start : offset - start + count]
        data = self._request(offset, min(_SHORTEST_REQUEST, self.size - offset))
        self._recent.append((offset, data))
        return data[:count]

    def _request(self, offset: int, count: int) -> bytes:
        """Fetches exactly `count` bytes in one request, with retries."""

        def attempt() -> bytes:
            if len(data := self._fetch(offset, offset + count)) != count:
                raise ConnectionError(f"the server sent {len(data):,} bytes, not {count:,}")
            return data

        try:
            return self._client.call(self.path, attempt)
        except MissingPathError:
            raise changed(self.path) from None
