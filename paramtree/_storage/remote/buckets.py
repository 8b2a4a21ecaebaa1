"""The clients for S3 and Google Cloud Storage, which work through s3fs and gcsfs.

Uploads use the stores' own calls. The files of those libraries publish what they have when they are
collected, and whether they can send a checksum or a condition depends on their version.
"""

import abc
import asyncio
import base64
import functools
import hashlib
import json
import logging
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import fsspec.config

from paramtree._core.errors import AccessError, printable
from paramtree._storage.blobs import Blob, Memory
from paramtree._storage.downloads import CONNECTIONS, Fill
from paramtree._storage.location import EntryType
from paramtree._storage.remote import client
from paramtree._storage.remote.file import SHORTEST_REQUEST, RemoteFile

_UPLOAD_SECONDS = 1800
"""The time for one part, with its retries. The libraries' timeouts start only once it is sent."""


class Upload(abc.ABC):
    """An object that is sent in parts of one size, and appears when the last has been checked.

    If it is `exclusive`, the store refuses to put it in place of another.
    """

    def __init__(self, fs: Any, url: str, exclusive: bool) -> None:
        self._fs, self._exclusive = fs, exclusive
        self._bucket, _, self._key = url.partition("://")[2].partition("/")

    @abc.abstractmethod
    def send(self, part: bytes, last: bool) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """Gives up the parts that were sent. By default they are left to expire."""


class Bucket(client.Client):
    """A client that works through an fsspec file system."""

    upload: type[Upload]
    most_parts: int | None = None

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    @functools.cached_property
    def fs(self) -> Any:
        """The file system, with the settings in fsspec's configuration."""
        try:
            return self._make()
        except FileNotFoundError as error:  # It must not pass for the absence of an object.
            cause = f"The credentials or settings name a file that is missing: {error}"
            raise AccessError(printable(f"{cause}. {self.login}.")) from None

    def _make(self, **options: Any) -> Any:
        # A shared one would keep stale listings.
        return self._filesystem(skip_instance_cache=True, **options)

    def _configured(self, option: str) -> Any:
        """Returns the user's value for an option, or None."""
        return fsspec.config.apply_config(self._filesystem, {}).get(option)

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
        data = fetch(offset, offset + len(buffer))
        client.require_count(len(data), len(buffer))
        buffer[:] = data

    return fill


def _entry_type(info: dict[str, Any]) -> EntryType:
    return "file" if info["type"] == "file" and not info["name"].endswith("/") else "directory"


def _base64(digest: Any) -> str:
    return base64.b64encode(digest.digest()).decode()


class _S3Upload(Upload):
    def __init__(self, fs: Any, url: str, exclusive: bool) -> None:
        super().__init__(fs, url, exclusive)
        self._upload: dict[str, str] = {}
        self._parts: list[dict[str, Any]] = []

    def send(self, part: bytes, last: bool) -> None:
        body = {"Body": part, "ContentMD5": _base64(hashlib.md5(part, usedforsecurity=False))}
        condition = {"IfNoneMatch": "*"} if self._exclusive else {}
        if last and not self._upload:
            self._call("put_object", **body, **condition)
            return
        self._upload = self._upload or {
            "UploadId": self._call("create_multipart_upload")["UploadId"]
        }
        number = {"PartNumber": len(self._parts) + 1}
        self._parts.append(number | {"ETag": self._call("upload_part", **number, **body)["ETag"]})
        if last:
            parts = {"Parts": self._parts}
            self._call("complete_multipart_upload", MultipartUpload=parts, **condition)

    def abandon(self) -> None:
        if self._upload:  # S3 would keep the parts, and bill for them.
            self._call("abort_multipart_upload")

    def _call(self, method: str, **options: Any) -> Any:
        options |= {"Bucket": self._bucket, "Key": self._key, **self._upload}
        return self._fs.call_s3(method, self._fs.req_kw, timeout=_UPLOAD_SECONDS, **options)


class S3(Bucket):
    """The client for `s3://`. Without credentials it connects anonymously."""

    login = "Check your AWS credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID) and the bucket's policy"
    upload, most_parts = _S3Upload, 10_000

    def __init__(self) -> None:
        import s3fs

        super().__init__(s3fs.S3FileSystem)

    def _make(self, **options: Any) -> Any:
        def wait_as_asked(response: Any, attempts: int, **_: Any) -> float | None:
            if response is None or attempts >= fs.retries:
                return None
            wait = client.asked_wait(response[0].status_code, response[0].headers)
            return min(wait, client.LONGEST_WAIT_SECONDS) or None

        settings = {
            "max_pool_connections": CONNECTIONS,
            **(self._configured("config_kwargs") or {}),
        }
        fs = super()._make(config_kwargs=settings, **options)
        fs.s3.meta.events.register_first("needs-retry.s3", wait_as_asked)
        return fs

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


class _GcsUpload(Upload):
    def __init__(self, fs: Any, url: str, exclusive: bool) -> None:
        super().__init__(fs, url, exclusive)
        self._session, self._sent, self._md5 = "", 0, hashlib.md5(usedforsecurity=False)

    def send(self, part: bytes, last: bool) -> None:
        self._md5.update(part)
        self._session = self._session or self._start(last)
        end = self._sent + len(part)
        headers = {"X-Goog-Hash": f"md5={_base64(self._md5)}"} if last else {}
        while True:  # The store may keep only the start of what it is sent.
            span = f"{self._sent}-{end - 1}" if part else "*"
            headers["Content-Range"] = f"bytes {span}/{end if last else '*'}"
            answer, body = self._post(self._session, headers=headers, data=part)
            if last and body:
                break
            kept = int(answer.get("Range", "-1").rpartition("=0-")[2]) + 1
            if kept <= self._sent:
                raise ConnectionError("the server kept none of a part")
            part, self._sent = part[kept - self._sent :], kept
            if not (part or last):
                return
        if json.loads(body).get("md5Hash") not in (None, _base64(self._md5)):
            self._fs.rm_file(f"{self._bucket}/{self._key}")  # Not every emulator checks.
            raise ConnectionError("it arrived with another checksum")

    def _start(self, whole: bool) -> str:
        url = self._fs.base.replace("/storage/v1/", f"/upload/storage/v1/b/{quote(self._bucket)}/o")
        record = {"name": self._key, **({"md5Hash": _base64(self._md5)} if whole else {})}
        condition = {"ifGenerationMatch": "0"} if self._exclusive else {}
        return str(self._post(url, uploadType="resumable", json=record, **condition)[0]["Location"])

    def _post(self, url: str, **options: Any) -> Any:
        return self._fs.call("POST", url, timeout=_UPLOAD_SECONDS, **options)


class Gcs(Bucket):
    """The client for `gs://`."""

    login = "Run `gcloud auth application-default login`, and check the bucket's permissions"
    upload = _GcsUpload

    def __init__(self) -> None:
        import gcsfs.core

        logger = logging.getLogger("gcsfs")  # It logs a traceback for each error that it raises.
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())
        super().__init__(gcsfs.core.GCSFileSystem)

    def _make(self, **options: Any) -> Any:
        import aiohttp

        from paramtree._storage.remote import http

        async def wait_as_asked(session: Any, context: Any, ended: Any) -> None:
            wait = client.asked_wait(ended.response.status, ended.response.headers)
            await asyncio.sleep(min(wait, client.LONGEST_WAIT_SECONDS))

        trace = aiohttp.TraceConfig()
        trace.on_request_end.append(wait_as_asked)
        settings = {"request_class": http.ProxiedRequest, "trace_configs": [trace]}
        settings |= self._configured("session_kwargs") or {}
        timeout = self._configured("requests_timeout") or settings.get("timeout") or http.timeout()
        return super()._make(session_kwargs=settings, requests_timeout=timeout)

    def entry_type(self, url: str) -> EntryType:
        found = super().entry_type(url)
        # Older releases take a file with a slash after its name for an empty directory.
        is_empty = found == "directory" and url.endswith("/") and not self.entries(url)
        return super().entry_type(url.rstrip("/")) if is_empty else found

    def open(self, url: str) -> Blob:
        info = self.fs.info(url.rstrip("/"))
        if _entry_type(info) != "file":
            raise FileNotFoundError(url)
        # Older releases' cat_file ignores `generation`, and would mix in a replaced object.
        tag = str(info["generation"])
        address = f"{self.fs.url(url.rstrip('/'))}&generation={tag}"
        # A gzipped object is listed with its compressed size, and cannot be read by range.
        is_whole = info.get("contentEncoding") == "gzip" or info["size"] <= SHORTEST_REQUEST

        def fetch(start: int, stop: int | None) -> Any:
            if stop is None or is_whole:
                return self.fs.call("GET", address)[1][start:stop]
            return self.fs.call("GET", address, headers={"Range": f"bytes={start}-{stop - 1}"})[1]

        if not is_whole:
            return RemoteFile(url, info["size"], self, _filling(fetch), tag)
        data = fetch(0, None)
        if len(data) > SHORTEST_REQUEST:
            return Memory(url, data)
        return RemoteFile(url, len(data), self, _filling(fetch), tag, data)


CLIENTS: dict[str, Callable[[], S3 | Gcs]] = {"gs": Gcs, "gcs": Gcs, "s3": S3}
