"""Opens a file over HTTP. If the server ignores ranges, it is downloaded as far as it is read."""

import tempfile
import threading
import weakref
from collections.abc import Callable

import yarl

from paramtree._storage.remote.client import Client, changed, require_count
from paramtree._storage.remote.file import RemoteFile
from paramtree._storage.remote.http import Response, Session
from paramtree._storage.remote.short_reads import SHORTEST_REQUEST

_PIECE_BYTES = 1 << 20
_STALE_LINK = (400, 401, 403, 404, 410)


def first_request(session: Session, url: str) -> Response:
    """Asks for a file's first bytes. The answer also shows its size and version."""
    return session.get(url, 0, SHORTEST_REQUEST)


def open_file(
    session: Session, url: str, first: Response, client: Client, name: str | None = None
) -> RemoteFile:
    """Opens the file whose `first_request` was answered by `first`. Errors call it `name`."""
    first.require_success()
    name = name or url
    if first.status == 416:  # An empty file has no first byte.
        return RemoteFile(name, 0, client, lambda *_: None, first.tag)
    link = _Link(session, url, first, name)
    if first.start == 0 and first.size is not None:
        head = first.read(SHORTEST_REQUEST)
        return RemoteFile(name, first.size, client, link.fetch, first.tag, head)
    download = _Download(link.get if first.start is None else lambda: session.get(url))
    return RemoteFile(name, first.size or download.extend(None), client, download.fetch, first.tag)


class _Link:
    """Requests one version of a file, straight from where its URL redirects to.

    That saves a round trip for each range, and the Hub limits the rate of its redirects.
    """

    def __init__(self, session: Session, url: str, first: Response, name: str) -> None:
        self._session, self._url, self._name = session, url, name
        self._version, self._lock = (first.size, first.tag), threading.Lock()
        direct = first.redirected and not session.always_signs_in
        self._target: yarl.URL | None = first.url if direct else None

    def fetch(self, offset: int, buffer: memoryview) -> None:
        with self.get(offset, offset + len(buffer)) as response:
            if response.start != offset:
                raise ConnectionError("the server did not send the range that was asked for")
            require_count(response.read_into(buffer), len(buffer))

    def get(self, start: int = 0, stop: int | None = None) -> Response:
        response = self._get_directly(start, stop) or self._session.get(self._url, start, stop)
        response.require_success()
        if (response.size, response.tag) != self._version:
            response.close()
            raise changed(self._name)
        return response

    def _get_directly(self, start: int, stop: int | None) -> Response | None:
        """Asks the redirect's target, and renews it if refused. None if that does not help."""
        for renew in (True, False):
            if (target := self._target) is None:
                break
            elsewhere = target.origin() != yarl.URL(self._url).origin()
            response = self._session.get(str(target), start, stop, anonymous=elsewhere)
            if response.status not in _STALE_LINK:
                return response
            response.close()
            with self._lock:
                if self._target is target:
                    self._target = self._resolve() if renew else None
        return None

    def _resolve(self) -> yarl.URL:
        with self._session.get(self._url) as response:  # A signature may be tied to a range.
            response.require_success()
            target: yarl.URL = response.url
            return target


class _Download:
    """Downloads a file into a temporary one, only as far as it has been read."""

    def __init__(self, start: Callable[[], Response]) -> None:
        self._start, self._lock = start, threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._body: Response | None = None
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

    def fetch(self, offset: int, buffer: memoryview) -> None:
        with self._lock:
            size = self.extend(offset + len(buffer))
            require_count(max(0, min(size - offset, len(buffer))), len(buffer))
            self._file.seek(offset)
            self._file.readinto(buffer)
