"""The client for `http://` and `https://`, and files that are read over HTTP.

If the server ignores ranges, a file is downloaded as far as it is read.
"""

import contextlib
import html
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from urllib.parse import quote, unquote, urlsplit

import yarl

from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import EntryType
from paramtree._storage.remote.client import Client, changed, require_count
from paramtree._storage.remote.file import SHORTEST_REQUEST, RemoteFile
from paramtree._storage.remote.http import Response, Session

_PIECE_BYTES = 1 << 20
_STALE_LINK = (400, 401, 403, 404, 410)
_NO_SUCH_FILE = "no-such-file"


class Web(Client):
    """The client for any HTTP server.

    A directory is listed from the links on its index page. If it has none, each of `known_files` is
    requested to see whether it exists.
    """

    attempts = 4
    login = "Check that the link is public, and has not expired"

    def __init__(self, known_files: Sequence[str]) -> None:
        self._known_files, self._session = known_files, Session()
        # What `entry_type` saw, which `open` and `entries` would only request again.
        self._opened: dict[str, Blob] = {}
        self._listed: dict[str, dict[str, EntryType]] = {}

    def split(self, url: str) -> tuple[str, str]:
        parts = urlsplit(url)
        folder, _, name = parts.path.rstrip("/").rpartition("/")
        return parts._replace(path=f"{folder}/").geturl(), unquote(name)

    def join(self, url: str, name: str) -> str:
        parts = urlsplit(url)
        return parts._replace(path=f"{parts.path.rstrip('/')}/{quote(name)}").geturl()

    def entry_type(self, url: str) -> EntryType:
        with self._session.get(url, 0, SHORTEST_REQUEST) as first:
            # Readers look for JSON beside the weights, which must cost only the one request.
            may_be_folder = first.status in (403, 404) and not self.split(url)[1].endswith(".json")
            if may_be_folder and self._probe(url):
                return "directory"
            first.require_success()
            if first.is_index:
                self._listed[url] = _links(first)
                return "directory"
            if first.size is not None:
                self._opened[url] = open_file(self._session, url, first, self)
            return "file"

    def entries(self, url: str) -> dict[str, EntryType]:
        if found := self._listed.pop(url, None):
            return found
        with self._session.get(self.join(url, "")) as response:
            if response.status not in (403, 404):
                response.require_success()
            return _links(response) or self._probe(url)

    def _probe(self, url: str) -> dict[str, EntryType]:
        """Lists a directory that has no index page, by requesting each of the known files."""

        def status(name: str) -> int:
            with self._session.get(self.join(url, name), 0, 1) as response:
                if response.status not in (403, 404):
                    response.require_success()
                return 404 if response.is_page and response.status < 300 else response.status

        def ask(name: str) -> int:
            return self.call(self.join(url, name), lambda: status(name))

        answers = {x: answer() for x, answer in concurrently(ask, self._known_files, remote=True)}
        denied = [name for name in answers if answers[name] == 403]
        # S3 says 403 of every key that it lacks. From a server that knows 404, it is a refusal.
        if denied and ask(_NO_SUCH_FILE) != 403:
            raise self.denied(self.join(url, denied[0]), 403)
        return {
            name.partition("/")[0]: "directory" if "/" in name else "file"
            for name in answers
            if answers[name] not in (403, 404)
        }

    def open(self, url: str, head_bytes: int = SHORTEST_REQUEST) -> Blob:
        if url in self._opened:
            return self._opened.pop(url)
        with self._session.get(url, 0, head_bytes) as first:
            return open_file(self._session, url, first, self)

    def open_small(self, url: str) -> Blob:
        return self.open(url, _PIECE_BYTES)


def _links(response: Response) -> dict[str, EntryType]:
    """Lists a directory from its index page. Anything else, or a part of one, lists nothing."""
    if response.status != 200 or not response.is_index:
        return {}
    page, index = response.read_page(), response.url
    found: dict[str, EntryType] = {}
    for link in re.findall(r"""(?i)href=["']([^"'?#]+)""", page.decode(errors="replace")):
        with contextlib.suppress(ValueError):
            path = index.join(yarl.URL(html.unescape(link))).path
            name = path.removeprefix(index.path)
            if re.fullmatch(r"[^/]+/?", name):
                found[name.rstrip("/")] = "directory" if name.endswith("/") else "file"
    return found


def open_file(
    session: Session, url: str, first: Response, client: Client, name: str | None = None
) -> RemoteFile:
    """Opens a file, given the answer to a request for its first bytes. Errors call it `name`."""
    first.require_success()
    name = name or url
    if first.status == 416:  # An empty file has no first byte.
        return RemoteFile(name, 0, client, lambda *_: None, first.tag)
    link = _Link(session, url, first, name)
    if first.start == 0 and first.size is not None:
        head = first.read(min(first.size, _PIECE_BYTES))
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
            target = self._target
            if target is None:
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
            piece = response.read(min(_PIECE_BYTES, stop or _PIECE_BYTES))
            if not piece:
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
