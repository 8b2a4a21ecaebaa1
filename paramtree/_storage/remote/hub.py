"""The client for `hf://`. huggingface_hub gives the settings and the token, and makes no request.

A revision is resolved to a commit once, so that all files come from that commit. A file that is in
the local Hugging Face cache is read from there.
"""

import itertools
import json
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec.config
import yarl
from huggingface_hub import constants, utils

from paramtree._storage.blobs import Blob
from paramtree._storage.local import LocalFile, LocalPath
from paramtree._storage.location import EntryType
from paramtree._storage.remote import web
from paramtree._storage.remote.client import Client
from paramtree._storage.remote.file import SHORTEST_REQUEST
from paramtree._storage.remote.http import Session, StatusError

_ADDRESS = re.compile(
    r"(?s)(?P<root>\w+://(?:(?P<kind>model|dataset|space|bucket)s/)?(?P<repo>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]*))?)(?:/(?P<file>.*))?"
)
_CHECK_THE_NAME = "Check the name; a private repository also needs `hf auth login`"


class _Address(NamedTuple):
    """The parts of `hf://[datasets/]owner/name[@revision][/file]`. `root` is all but the file."""

    root: str
    kind: str
    repo: str
    revision: str
    file: str

    @property
    def cache(self) -> Path:
        """The repository's folder in the local cache."""
        return Path(constants.HF_HUB_CACHE, f"{self.kind}s--{self.repo.replace('/', '--')}")


def _parse(url: str) -> _Address:
    match = _ADDRESS.fullmatch(url)
    if not match:
        return _Address(url, "", "", "", "")
    revision, file = unquote(match["revision"] or "main"), (match["file"] or "").strip("/")
    return _Address(match["root"], match["kind"] or "model", match["repo"], revision, file)


class Hub(Client):
    """The client for the Hugging Face Hub. Under `HF_HUB_OFFLINE` it reads only the cache."""

    login = "Run `hf auth login`, and accept the model's terms on its page"
    if_failing = "Check the connection, or set HF_HUB_OFFLINE=1 to read from the local cache"
    attempts = 4

    def __init__(self) -> None:
        settings = fsspec.config.conf.get("hf", {})
        self._endpoint = (settings.get("endpoint") or constants.ENDPOINT).rstrip("/")
        headers = utils.build_hf_headers(token=settings.get("token"))
        self._session = Session(headers, constants.HF_HUB_DOWNLOAD_TIMEOUT)
        self._offline, self._lock = constants.HF_HUB_OFFLINE, threading.RLock()
        self._commits: dict[str, str] = {}
        self._fixes: dict[str, str] = {}
        self._listings: dict[tuple[str, str], dict[str, Any]] = {}

    def split(self, url: str) -> tuple[str, str]:
        if _parse(url).file:
            return super().split(url)
        # The slashes in a revision such as `refs/pr/1` are not those of folders.
        repo, at, revision = _parse(url).root.partition("@")
        folder, name = super().split(repo)
        return folder, name + at + revision

    def if_missing(self, url: str) -> str:
        if self._offline:
            return "HF_HUB_OFFLINE is set, and the cache lacks it: unset that, or run `hf download`"
        if _parse(url).root in self._commits:
            return "Check the file's name on the repository's page"
        return self._fixes.get(_parse(url).root, _CHECK_THE_NAME)

    def entry_type(self, url: str) -> EntryType:
        address = _parse(url)
        if not address.file:
            self._listing(address, "")
            return "directory"
        return "file" if self._entry(address)["type"] == "file" else "directory"

    def entries(self, url: str) -> dict[str, EntryType]:
        listing = self._listing(_parse(url), _parse(url).file)
        return {x: "file" if listing[x]["type"] == "file" else "directory" for x in listing}

    def open(self, url: str) -> Blob:
        address = _parse(url)
        cached = self._cached(address)
        if cached:
            blob = LocalFile(str(cached))
            blob.path = url
            return blob
        prefix = "" if address.kind == "model" else f"{address.kind}s/"
        parts = [prefix + address.repo, "resolve", self._commit(address), quote(address.file)]
        link = "/".join([self._endpoint, *filter(None, parts)])
        with self._session.get(link, 0, SHORTEST_REQUEST) as first:
            return web.open_file(self._session, link, first, self, url)

    def _commit(self, address: _Address) -> str:
        """Returns the commit that a revision stood for when it was first used."""
        with self._lock:
            if address.root not in self._commits:
                self._commits[address.root] = quote(self._resolve(address), safe="")
            return self._commits[address.root]

    def _resolve(self, address: _Address) -> str:
        if not address.repo:
            raise FileNotFoundError(address.root)
        if address.kind == "bucket":  # It has no history.
            return ""
        if self._offline:
            ref = address.cache / "refs" / address.revision
            return ref.read_text().strip() if ref.is_file() else address.revision
        try:
            (answer,) = self._pages(address, f"revision/{quote(address.revision, safe='')}")
        except StatusError as error:
            code, said = (error.headers.get(f"X-Error-{x}", "") for x in ("Code", "Message"))
            if code == "RevisionNotFound":
                fix = f"Check the revision: the repository has no {address.revision!r}"
                self._fixes[address.root] = fix
            # So as not to reveal private repositories, the Hub says 401 of those that it lacks.
            if error.status == 401 and code != "GatedRepo" and "credentials" not in said:
                raise FileNotFoundError(address.root) from None
            raise
        return str(answer["sha"])

    def _listing(self, address: _Address, folder: str) -> dict[str, Any]:
        """Returns the Hub's record of each entry of a folder."""
        commit = self._commit(address)
        if self._offline:
            path = LocalPath(str(address.cache / "snapshots" / commit / folder))
            if path.entry_type() != "directory":
                raise FileNotFoundError(address.root)
            return {name: {"type": entry_type} for name, entry_type in path.entries().items()}
        if (address.root, folder) not in self._listings:
            route = "/".join(filter(None, ["tree", commit, quote(folder, safe="")]))
            records = itertools.chain(*self._pages(address, f"{route}?recursive=false"))
            self._listings[address.root, folder] = {
                record["path"].rstrip("/").rpartition("/")[2]: record for record in records
            }
        return self._listings[address.root, folder]

    def _entry(self, address: _Address) -> Any:
        folder, _, name = address.file.rpartition("/")
        listing = self._listing(address, folder)
        if name not in listing:
            raise FileNotFoundError(address.root)
        return listing[name]

    def _pages(self, address: _Address, route: str) -> list[Any]:
        """Asks the Hub's API about a repository, and follows the answer to its last page."""
        pages, origin = [], yarl.URL(self._endpoint).origin()
        url: str | None = f"{self._endpoint}/api/{address.kind}s/{address.repo}/{route}"
        while url:
            with self._session.get(url, anonymous=yarl.URL(url).origin() != origin) as response:
                response.require_success()
                pages.append(json.loads(response.read_page()))
                url = response.next_page
        return pages

    def _cached(self, address: _Address) -> Path | None:
        """Finds a file in the cache, under the commit or by the hash of its contents."""
        if not (self._offline or address.cache.is_dir()):
            return None
        entry = self._entry(address)
        snapshot = address.cache / "snapshots" / self._commit(address) / address.file
        if self._offline:
            return snapshot
        digest = (entry.get("lfs") or entry).get("oid")
        paths = (snapshot, address.cache / "blobs" / quote(str(digest), safe=""))
        return next((x for x in paths if x.is_file() and x.stat().st_size == entry["size"]), None)
