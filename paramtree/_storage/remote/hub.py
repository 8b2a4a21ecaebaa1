"""The clients for `hf://`. huggingface_hub lists a repository, and its files are read over HTTP.

A file that is in the local Hugging Face cache is read from there.
"""

import contextlib
import functools
import glob
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import huggingface_hub
from huggingface_hub import constants, errors, utils

from paramtree._core.errors import MissingPathError
from paramtree._storage.blobs import Blob
from paramtree._storage.local import LocalFile, LocalPath
from paramtree._storage.location import EntryType
from paramtree._storage.remote import web_file
from paramtree._storage.remote.client import Client
from paramtree._storage.remote.http import Session
from paramtree._storage.remote.stores import Store

_ADDRESS = re.compile(
    r"(?s)(?P<root>\w+://(?:(?P<kind>model|dataset|space|bucket)s/)?(?P<repo>[^/@]+(?:/[^/@]+)?)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]*))?)(?:/(?P<file>.*))?"
)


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
    parts = match.groupdict("") if (match := _ADDRESS.fullmatch(url)) else {}
    return _Address(
        parts.get("root", url),
        parts.get("kind") or "model",
        parts.get("repo", ""),
        unquote(parts.get("revision") or "main"),
        parts.get("file", "").strip("/"),
    )


class _Repositories(Client):
    def split(self, url: str) -> tuple[str, str]:
        if (address := _parse(url)).file:
            return super().split(url)
        # The slashes in a revision such as `refs/pr/1` are not those of folders.
        repo, at, revision = address.root.partition("@")
        folder, name = super().split(repo)
        return folder, name + at + revision


class Hub(_Repositories, Store):
    """The client for the Hugging Face Hub."""

    login = "Run `hf auth login`, and accept the model's terms on its page"
    if_failing = "Check the connection, or set HF_HUB_OFFLINE=1 to read from the local cache"
    attempts = 4

    def __init__(self) -> None:
        super().__init__(huggingface_hub.HfFileSystem)

    @functools.cached_property
    def _session(self) -> Session:
        return Session(
            utils.build_hf_headers(token=self.fs.token), constants.HF_HUB_DOWNLOAD_TIMEOUT
        )

    def if_missing(self, url: str) -> str:
        address = _parse(url)
        try:
            self.fs.resolve_path(address.root)  # The answer is kept from the first time.
        except (OSError, ValueError, NotImplementedError) as error:
            if isinstance(error.__cause__, errors.RevisionNotFoundError):
                return f"Check the revision: the repository has no {address.revision!r}"
            return "Check the name; a private repository also needs `hf auth login`"
        return "Check the file's name on the repository's page"

    def entry_type(self, url: str) -> EntryType:
        with self._unknown_if_malformed(url):
            return super().entry_type(url)

    def entries(self, url: str) -> dict[str, EntryType]:
        with self._unknown_if_malformed(url):
            return super().entries(url)

    def open(self, url: str) -> Blob:
        address = _parse(url)
        if address.kind != "bucket":  # Older releases also take a name without an owner.
            found = self.fs.resolve_path(url)
            address = address._replace(repo=found.repo_id, file=found.path_in_repo)
        if address.cache.is_dir() and (cached := self._cached(url, address)):
            (blob := LocalFile(str(cached))).path = url
            return blob
        prefix = "" if address.kind == "model" else f"{address.kind}s/"
        revision = "" if address.kind == "bucket" else quote(address.revision, safe="") + "/"
        link = f"{self.fs.endpoint}/{prefix}{address.repo}/resolve/{revision}{quote(address.file)}"
        with web_file.first_request(self._session, link) as first:
            return web_file.open_file(self._session, link, first, self, url)

    def _cached(self, url: str, address: _Address) -> Path | None:
        """Finds a file in the cache, by the hash of its contents or under the current commit."""
        info = self.fs.info(url)
        digest = info["lfs"]["sha256"] if info.get("lfs") else info.get("blob_id")
        path = address.cache / "blobs" / quote(str(digest), safe="")
        if not path.is_file():  # Where there are no symbolic links, the cache has no blobs.
            if not any((address.cache / "snapshots").glob(f"*/{glob.escape(address.file)}")):
                return None
            api = huggingface_hub.HfApi(self.fs.endpoint, self.fs.token)
            repo = api.repo_info(address.repo, revision=address.revision, repo_type=address.kind)
            path = address.cache / "snapshots" / quote(str(repo.sha), safe="") / address.file
        return path if path.is_file() and path.stat().st_size == info["size"] else None

    @contextlib.contextmanager
    def _unknown_if_malformed(self, url: str) -> Iterator[None]:
        try:
            yield
        except json.JSONDecodeError:
            raise
        except (ValueError, NotImplementedError):  # Not of the form `owner/name`.
            raise FileNotFoundError(url) from None


class OfflineHub(_Repositories):
    """The client for `hf://` under `HF_HUB_OFFLINE`, which reads only the local cache."""

    def if_missing(self, url: str) -> str:
        return "HF_HUB_OFFLINE is set, and it is not in the cache: unset that, or run `hf download`"

    def entry_type(self, url: str) -> EntryType:
        return self._local(url).entry_type() or "file"

    def entries(self, url: str) -> dict[str, EntryType]:
        return self._local(url).entries()

    def open(self, url: str) -> Blob:
        (blob := self._local(url).open()).path = url
        return blob

    def _local(self, url: str) -> LocalPath:
        address = _parse(url)
        ref = address.cache / "refs" / address.revision
        commit = ref.read_text().strip() if ref.is_file() else address.revision
        if not (path := address.cache / "snapshots" / commit / address.file).exists():
            raise MissingPathError(url, "it was not found", self.if_missing(url))
        return LocalPath(str(path))


def hub_client() -> Client:
    """Returns the client that the environment asks for."""
    return OfflineHub() if constants.HF_HUB_OFFLINE else Hub()
