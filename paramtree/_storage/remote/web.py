"""The client for `http://` and `https://`, which uses fsspec's aiohttp session.

fsspec's own ranged read trusts whatever the server sends. Here each response is checked, and if a
server ignores ranges, the file is downloaded to disk as far as it is needed.
"""

import contextlib
import html
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import aiohttp
import yarl
from fsspec import asyn
from fsspec.implementations.http import HTTPFileSystem

from paramtree._core.errors import MissingPathError
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import DeniedError, EntryType
from paramtree._storage.remote.client import Client, RemoteFile, changed

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=30)
_HEAD_BYTES = 1 << 15
_PIECE_BYTES = 1 << 20
_LONGEST_INDEX = 1 << 26


class Web(Client):
    """The client for any HTTP server.

    A directory is listed from the links on its index page. If it has none, each of `known_files` is
    requested to see whether it exists.
    """

    attempts = 4
    login = "Check that the link is public, and has not expired"

    def __init__(self, known_files: Sequence[str]) -> None:
        self._known_files = known_files
        self._fs = HTTPFileSystem(client_kwargs={"trust_env": True})

    def split(self, url: str) -> tuple[str, str]:
        parts = urlsplit(url)
        folder, _, name = parts.path.rstrip("/").rpartition("/")
        return parts._replace(path=f"{folder}/").geturl(), unquote(name)

    def join(self, url: str, name: str) -> str:
        parts = urlsplit(url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name)}").geturl()

    def entry_type(self, url: str) -> EntryType:
        with _Response(self._fs, url, 0, 1) as response:
            if response.status in (403, 404) and self._probe(url):
                return "directory"
            response.require_success()
            return "directory" if response.is_index else "file"

    def entries(self, url: str) -> dict[str, EntryType]:
        with _Response(self._fs, self.join(url, "")) as response:
            if response.status not in (403, 404):
                response.require_success()
            page = (
                response.read(_LONGEST_INDEX)
                if response.status == 200 and response.is_index
                else b""
            )
            index = response.url
        found: dict[str, EntryType] = {}
        for link in re.findall(r"""(?i)href=["']([^"'?#]+)""", page.decode(errors="replace")):
            with contextlib.suppress(ValueError):
                path = index.join(yarl.URL(html.unescape(link))).path
                if re.fullmatch(r"[^/]+/?", name := path.removeprefix(index.path)):
                    found[name.rstrip("/")] = "directory" if name.endswith("/") else "file"
        return found or self._probe(url)

    def _probe(self, url: str) -> dict[str, EntryType]:
        """Lists a directory that has no index page, by requesting each of the known files."""

        def exists(name: str) -> bool:
            def request() -> bool:
                with _Response(self._fs, self.join(url, name), 0, 1) as response:
                    response.require_success()
                    return not response.is_page

            try:
                return self.call(url, request)
            except (MissingPathError, DeniedError):  # S3 says 403 of a key that it lacks.
                return False

        return {
            name.partition("/")[0]: "directory" if "/" in name else "file"
            for name, outcome in concurrently(exists, self._known_files, remote=True)
            if outcome()
        }

    def open(self, url: str) -> Blob:
        with _Response(self._fs, url, 0, _HEAD_BYTES) as response:
            response.require_success()
            if response.status == 416:  # An empty file has no first byte.
                return RemoteFile(url, 0, self, lambda *_: b"")
            version = response.version
            head = response.read(_HEAD_BYTES) if response.start == 0 else None

        def request(start: int | None = None, stop: int | None = None) -> _Response:
            response = _Response(self._fs, url, start, stop)
            response.require_success()
            if response.version != version:
                response.close()
                raise changed(url)
            return response

        def fetch(start: int, stop: int) -> bytes:
            with request(start, stop) as response:
                if response.start != start:
                    raise ConnectionError("the server did not send the range that was asked for")
                return response.read(stop - start)

        if head is not None and response.size is not None:
            return RemoteFile(url, response.size, self, fetch, head, version[1])
        download = _Download(request if head is None else lambda: _Response(self._fs, url))
        return RemoteFile(url, response.size or download.extend(None), self, download.fetch)

    def kvstore(self, url: str) -> dict[str, Any]:
        headers = [f"{key}: {value}" for key, value in self._fs.kwargs.get("headers", {}).items()]
        return {"driver": "http", "base_url": self.join(url, ""), "headers": headers}


class _Response(contextlib.AbstractContextManager["_Response"]):
    """Sends a GET request, for a range or a whole file, and holds the response's unread body."""

    def __init__(
        self, fs: Any, url: str, start: int | None = None, stop: int | None = None
    ) -> None:
        options = {"timeout": _TIMEOUT, **fs.kwargs}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity"}
        if stop is not None:
            options["headers"]["Range"] = f"bytes={start}-{stop - 1}"

        async def get() -> Any:
            session = await fs.set_session()
            # Escapes stay as they are, since a signature may cover them.
            exact = yarl.URL(quote(url, safe="%/:?#[]@!$&'()*+,;="), encoded=True)
            return await session.get(exact, **options)

        self._loop, self._response = fs.loop, asyn.sync(fs.loop, get)
        self.close = weakref.finalize(self, fs.loop.call_soon_threadsafe, self._response.release)
        self.status, self.url, headers = (
            self._response.status,
            self._response.url,
            self._response.headers,
        )
        self.is_page = self._response.content_type == "text/html"
        self.is_index = self.is_page and self.url.path.endswith("/")
        self.start = self.size = None
        if self.status == 206:
            if match := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", "")):
                self.start, self.size = int(match[1]), None if match[2] == "*" else int(match[2])
        elif headers.get("Content-Encoding", "identity") == "identity":
            self.size = self._response.content_length
        self.version = self.size, headers.get("ETag") or headers.get("Last-Modified")

    def require_success(self) -> None:
        if self.status >= 400 and self.status != 416:
            self.close()
            raise _StatusError(self.status)

    def read(self, count: int) -> bytes:
        """Reads `count` bytes, or fewer at the body's end. Raises if the connection is cut."""

        async def gather() -> bytes:
            pieces, left = [], count
            while left and (piece := await self._response.content.read(left)):
                pieces.append(piece)
                left -= len(piece)
            return b"".join(pieces)

        data: bytes = asyn.sync(self._loop, gather)
        return data

    def __exit__(self, *_: object) -> None:
        self.close()


class _StatusError(Exception):
    """A response with an HTTP error status."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


class _Download:
    """Downloads a file into a temporary one, only as far as it has been read."""

    def __init__(self, start: Callable[[], _Response]) -> None:
        self._start, self._lock = start, threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._body: _Response | None = None
        self._size = 0

    def extend(self, stop: int | None) -> int:
        """Downloads up to offset `stop` (None for the end), and returns the size so far."""
        while stop is None or self._size < stop:
            # After a failure there is no response to go on with, so the next try starts again.
            response, self._body = self._body, None
            if response is None:
                response, self._size = self._start(), 0
                response.require_success()
            if not (piece := response.read(min(_PIECE_BYTES, stop or _PIECE_BYTES))):
                break
            self._file.seek(self._size)
            self._size += self._file.write(piece)
            self._body = response
        return self._size

    def fetch(self, start: int, stop: int) -> bytes:
        with self._lock:
            size = self.extend(stop)
            self._file.seek(start)
            return self._file.read(max(0, min(stop, size) - start))
