"""Makes HTTP requests with fsspec's aiohttp session.

fsspec's own ranged read trusts whatever the server sends. Here each response is checked. obstore
takes no less CPU to fill a buffer, and does not read fsspec's settings.
"""

import contextlib
import re
import weakref
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote
from urllib.request import getproxies, proxy_bypass

import aiohttp
import yarl
from fsspec import asyn, config
from fsspec.implementations.http import HTTPFileSystem

_TIMEOUT_SECONDS = (15, 30)  # To connect, and without data.
_BUFFER_BYTES = 1 << 18  # With less, aiohttp would pause the socket after each read.
_LONGEST_PAGE_BYTES = 1 << 26
_CREDENTIALS = ("authorization", "cookie")


def timeout(patience: float = 0) -> Any:
    """Returns the timeouts of a request, each of at least `patience` seconds."""
    connect, read = (max(seconds, patience) for seconds in _TIMEOUT_SECONDS)
    return aiohttp.ClientTimeout(sock_connect=connect, sock_read=read)


class ProxiedRequest(aiohttp.ClientRequest):  # type: ignore[misc]  # mypy skips aiohttp.
    """A request that honours the proxy variables, for a session that sends a token.

    aiohttp's own `trust_env` also reads `.netrc`, and then refuses to send the token.
    """

    def __init__(self, method: str, url: yarl.URL, **options: Any) -> None:
        proxy = getproxies().get(url.scheme)
        if proxy and not options.get("proxy") and not proxy_bypass(f"{url.host}:{url.port}"):
            options["proxy"] = yarl.URL(proxy if "://" in proxy else f"http://{proxy}")
        super().__init__(method, url, **options)


class Session:
    """Sends GET requests, with fsspec's settings for `http`.

    With `headers` it sends those, and ignores the settings, which are for other servers. `patience`
    lengthens the timeouts to that many seconds.
    """

    def __init__(self, headers: Mapping[str, str] | None = None, patience: float = 0) -> None:
        self._timeout = timeout(patience)
        if headers is None:
            given = config.apply_config(HTTPFileSystem, {}).get("client_kwargs", {})
            self._fs = HTTPFileSystem(client_kwargs={"trust_env": True, **given})
            self._options = self._fs.kwargs
        else:
            given = {"request_class": ProxiedRequest}
            self._fs = HTTPFileSystem(client_kwargs=given)
            self._options = {"headers": headers}
        self.always_signs_in = "auth" in given or "headers" in given
        """Whether every request may carry credentials, even an `anonymous` one."""

    def get(
        self, url: str, start: int = 0, stop: int | None = None, *, anonymous: bool = False
    ) -> "Response":
        """Requests a range, or without `stop` the whole file, and returns once it has headers."""
        headers = {**self._options.get("headers", {}), "Accept-Encoding": "identity"}
        options = {"timeout": self._timeout, "read_bufsize": _BUFFER_BYTES, **self._options}
        if anonymous:
            headers = {k: v for k, v in headers.items() if k.lower() not in _CREDENTIALS}
            options = {k: v for k, v in options.items() if k not in ("auth", "cookies")}
        if stop is not None:
            headers["Range"] = f"bytes={start}-{stop - 1}"

        async def get() -> Any:
            session = await self._fs.set_session()
            # Escapes stay as they are, since a signature may cover them.
            exact = yarl.URL(quote(url, safe="%/:?#[]@!$&'()*+,;="), encoded=True)
            return await session.get(exact, **{**options, "headers": headers})

        return Response(self._fs.loop, asyn.sync(self._fs.loop, get))


class Response(contextlib.AbstractContextManager["Response"]):
    """A response whose body has not been read.

    `start` is where its range begins, or None if it has the whole file. `size` is the size of the
    whole file, if that is known.
    """

    def __init__(self, loop: Any, response: Any) -> None:
        self._loop, self._response, headers = loop, response, response.headers
        self.close = weakref.finalize(self, loop.call_soon_threadsafe, response.release)
        self._unread = memoryview(b"")
        self.status: int = response.status
        self.url, self.redirected = response.url, bool(response.history)
        self.is_page = response.content_type == "text/html"
        self.is_index = self.is_page and self.url.path.endswith("/")
        self.start = self.size = None
        if self.status == 206:
            if match := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("Content-Range", "")):
                self.start, self.size = int(match[1]), None if match[2] == "*" else int(match[2])
        elif headers.get("Content-Encoding", "identity") == "identity":
            self.size = response.content_length
        self.tag: str | None = headers.get("ETag") or headers.get("Last-Modified")

    def require_success(self) -> None:
        """Raises for an error's status. 416 is none: it is how an empty file answers a range."""
        if self.status >= 300 and self.status != 416:
            self.close()
            raise StatusError(self.status, self._response.headers)

    def read_into(self, buffer: memoryview) -> int:
        """Fills a buffer, or a part if the body ends. Raises if the connection is cut."""

        async def copy() -> int:
            count, body = 0, self._response.content
            while count < len(buffer) and (self._unread or not body.at_eof()):
                # Unlike `read`, this gives the bytes as they arrived, without joining them.
                piece = self._unread or memoryview((await body.readchunk())[0])
                piece, self._unread = piece[: len(buffer) - count], piece[len(buffer) - count :]
                buffer[count : count + len(piece)] = piece
                count += len(piece)
            return count

        return int(asyn.sync(self._loop, copy))

    def read(self, count: int) -> bytes:
        """Reads `count` bytes, or fewer if the body ends."""
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self.read_into(buffer)])

    def read_page(self) -> bytes:
        """Reads a whole body of text, such as a listing."""
        page = bytearray()
        for piece in iter(lambda: self.read(_BUFFER_BYTES), b""):
            page += piece
            if len(page) > _LONGEST_PAGE_BYTES:
                raise ConnectionError("the listing has no end")
        return bytes(page)

    @property
    def next_page(self) -> str | None:
        """The address of the rest of a listing, if there is more."""
        link = self._response.links.get("next")
        return str(link["url"]) if link else None

    def __exit__(self, *_: object) -> None:
        self.close()


class StatusError(Exception):
    """A response with an HTTP error status."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status, self.headers = status, headers
