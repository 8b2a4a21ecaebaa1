"""The clients for S3 and Google Cloud Storage, which work through s3fs and gcsfs."""

import asyncio
import functools
import logging
from collections.abc import Callable
from typing import Any

import fsspec.config

from paramtree._storage.blobs import Blob
from paramtree._storage.downloads import CONNECTIONS, Fill
from paramtree._storage.location import EntryType
from paramtree._storage.remote import retries
from paramtree._storage.remote.client import Client, require_count
from paramtree._storage.remote.file import RemoteFile


class Store(Client):
    """A client that works through an fsspec file system."""

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    @functools.cached_property
    def fs(self) -> Any:
        """The file system, with the settings in fsspec's configuration."""
        return self._make()

    def _make(self, **options: Any) -> Any:
        # A shared one would keep stale listings.
        return self._filesystem(skip_instance_cache=True, **options)

    def _configured(self, option: str) -> dict[str, Any]:
        """Returns the user's value for an option that is a dict, to which we add."""
        return dict(fsspec.config.apply_config(self._filesystem, {}).get(option) or {})

    def abandon(self, upload: Any) -> None:
        """Gives up a file that is partly written. By default its parts are left to expire."""

    def entry_type(self, url: str) -> EntryType:
        return _entry_type(self.fs.info(url))

    def entries(self, url: str) -> dict[str, EntryType]:
        prefix = self.fs.info(url)["name"].rstrip("/") + "/"
        found: dict[str, EntryType] = {}
        for info in self.fs.ls(url, detail=True):
            name = info["name"].removeprefix(prefix).rstrip("/")
            # Consoles and TensorFlow mark a directory with an empty object.
            if name and "/" not in name and not name.endswith("_$folder$"):
                found[name] = "directory" if name in found else _entry_type(info)
        return found


def _filling(fetch: Callable[[int, int], bytes]) -> Fill:
    """Turns a function that returns the bytes between two offsets into one that fills a buffer."""

    def fill(offset: int, buffer: memoryview) -> None:
        require_count(len(data := fetch(offset, offset + len(buffer))), len(buffer))
        buffer[:] = data

    return fill


def _entry_type(info: dict[str, Any]) -> EntryType:
    return "file" if info["type"] == "file" and not info["name"].endswith("/") else "directory"


class S3(Store):
    """The client for `s3://`. Without credentials it connects anonymously."""

    login = "Check your AWS credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID) and the bucket's policy"

    def __init__(self) -> None:
        import s3fs

        super().__init__(s3fs.S3FileSystem)

    def _make(self, **options: Any) -> Any:
        def wait_as_asked(response: Any, attempts: int, **_: Any) -> float | None:
            if response is None or attempts >= fs.retries:
                return None
            wait = retries.asked_wait(response[0].status_code, response[0].headers)
            return min(wait, retries.LONGEST_WAIT_SECONDS) or None

        settings = {"max_pool_connections": CONNECTIONS, **self._configured("config_kwargs")}
        fs = super()._make(config_kwargs=settings, **options)
        fs.s3.meta.events.register_first("needs-retry.s3", wait_as_asked)
        return fs

    def abandon(self, upload: Any) -> None:
        upload.discard()  # S3 would keep the parts, and bill for them.

    def open(self, url: str) -> Blob:
        file = self.fs.open(url, "rb", cache_type="none")
        fetch = _filling(file.cache.fetcher)
        return RemoteFile(url, file.size, self, fetch, file.details.get("ETag"))

    def entry_type(self, url: str) -> EntryType:
        from botocore.exceptions import NoCredentialsError

        try:
            return super().entry_type(url)
        except NoCredentialsError:  # A public bucket needs none.
            self.fs = self._make(anon=True)
            return super().entry_type(url)


class Gcs(Store):
    """The client for `gs://`."""

    login = "Run `gcloud auth application-default login`, and check the bucket's permissions"

    def __init__(self) -> None:
        import gcsfs.core

        # gcsfs logs a traceback for each error that it also raises.
        if not (logger := logging.getLogger("gcsfs")).handlers:
            logger.addHandler(logging.NullHandler())
        super().__init__(gcsfs.core.GCSFileSystem)

    def _make(self, **options: Any) -> Any:
        import aiohttp

        from paramtree._storage.remote.http import ProxiedRequest

        async def wait_as_asked(session: Any, context: Any, ended: Any) -> None:
            wait = retries.asked_wait(ended.response.status, ended.response.headers)
            await asyncio.sleep(min(wait, retries.LONGEST_WAIT_SECONDS))

        (trace := aiohttp.TraceConfig()).on_request_end.append(wait_as_asked)
        settings = {"request_class": ProxiedRequest, "trace_configs": [trace]}
        return super()._make(session_kwargs=settings | self._configured("session_kwargs"))

    def entry_type(self, url: str) -> EntryType:
        found = super().entry_type(url)
        # Older releases take a file with a slash after its name for an empty directory.
        is_empty = found == "directory" and url.endswith("/") and not self.entries(url)
        return super().entry_type(url.rstrip("/")) if is_empty else found

    def open(self, url: str) -> Blob:
        info = self.fs.info(url.rstrip("/"))
        if _entry_type(info) != "file":
            raise FileNotFoundError(url)
        address = f"{self.fs.url(url.rstrip('/'))}&generation={info['generation']}"

        def fetch(start: int, stop: int) -> Any:
            # Older releases' cat_file ignores `generation`, and would mix in a replaced object.
            return self.fs.call("GET", address, headers={"Range": f"bytes={start}-{stop - 1}"})[1]

        return RemoteFile(url, info["size"], self, _filling(fetch), str(info["generation"]))


CLIENTS: dict[str, Callable[[], S3 | Gcs]] = {"gs": Gcs, "gcs": Gcs, "s3": S3}
