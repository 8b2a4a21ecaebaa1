"""The client for `http://` and `https://`."""

import contextlib
import html
import itertools
import re
from collections.abc import Sequence
from urllib.parse import quote, unquote, urlsplit

import yarl

from paramtree._core.errors import MissingPathError
from paramtree._storage.blobs import Blob
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import DeniedError, EntryType
from paramtree._storage.remote import web_file
from paramtree._storage.remote.client import Client
from paramtree._storage.remote.http import Response, Session

_INDEX_PIECES, _INDEX_PIECE_BYTES = 1 << 10, 1 << 16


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
        with web_file.first_request(self._session, url) as first:
            # Readers look for JSON beside the weights, which must cost only the one request.
            may_be_folder = first.status in (403, 404) and not self.split(url)[1].endswith(".json")
            if may_be_folder and self._probe(url):
                return "directory"
            first.require_success()
            if first.is_index:
                self._listed[url] = _links(first)
                return "directory"
            if first.size is not None:
                self._opened[url] = web_file.open_file(self._session, url, first, self)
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

        def exists(name: str) -> bool:
            def request() -> bool:
                with self._session.get(self.join(url, name), 0, 1) as response:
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
        if blob := self._opened.pop(url, None):
            return blob
        with web_file.first_request(self._session, url) as first:
            return web_file.open_file(self._session, url, first, self)


def _links(response: Response) -> dict[str, EntryType]:
    """Lists a directory from its index page. Anything else, or a part of one, lists nothing."""
    if response.status != 200 or not response.is_index:
        return {}
    pieces = iter(lambda: response.read(_INDEX_PIECE_BYTES), b"")
    page, index = b"".join(itertools.islice(pieces, _INDEX_PIECES)), response.url
    found: dict[str, EntryType] = {}
    for link in re.findall(r"""(?i)href=["']([^"'?#]+)""", page.decode(errors="replace")):
        with contextlib.suppress(ValueError):
            path = index.join(yarl.URL(html.unescape(link))).path
            if re.fullmatch(r"[^/]+/?", name := path.removeprefix(index.path)):
                found[name.rstrip("/")] = "directory" if name.endswith("/") else "file"
    return found
