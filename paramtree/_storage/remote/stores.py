"""The clients for S3, Google Cloud Storage and the Hugging Face Hub.

fsspec lists and reads files. TensorStore reads zarr arrays by itself, from a spec made here.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._storage.blobs import Blob
from paramtree._storage.location import EntryType
from paramtree._storage.remote.client import Client, RemoteFile


class _Store(Client):
    """A client that works through an fsspec file system."""

    def __init__(self, filesystem: Any) -> None:
        self._make = filesystem

    @functools.cached_property
    def fs(self) -> Any:
        return self._make(skip_instance_cache=True)  # A shared one would keep stale listings.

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

    def open(self, url: str) -> Blob:
        file = self.fs.open(url, "rb", cache_type="none")
        return RemoteFile(url, file.size, self, file.cache.fetcher)


def _entry_type(info: dict[str, Any]) -> EntryType:
    return "file" if info["type"] == "file" and not info["name"].endswith("/") else "directory"


def _bucket_and_folder(url: str) -> dict[str, Any]:
    bucket, _, folder = url.partition("://")[2].strip("/").partition("/")
    return {"bucket": bucket, "path": folder and f"{folder}/"}


class S3(_Store):
    """The client for `s3://`. Without credentials it connects anonymously."""

    login = "Check your AWS credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID) and the bucket's policy"

    def __init__(self) -> None:
        import s3fs

        super().__init__(s3fs.S3FileSystem)

    def entry_type(self, url: str) -> EntryType:
        from botocore.exceptions import NoCredentialsError

        try:
            return super().entry_type(url)
        except NoCredentialsError:  # A public bucket needs none.
            self.fs = self._make(anon=True, skip_instance_cache=True)
            return super().entry_type(url)

    def kvstore(self, url: str) -> dict[str, Any]:
        spec = {"driver": "s3", **_bucket_and_folder(url)}
        settings = self.fs.s3.meta
        if not settings.endpoint_url.endswith(".amazonaws.com"):
            spec.update(endpoint=settings.endpoint_url, aws_region=settings.region_name)
        if self.fs.anon:
            spec["aws_credentials"] = {"type": "anonymous"}
        elif profile := self.fs.kwargs.get("profile"):
            spec["aws_credentials"] = {"type": "profile", "profile": profile}
        return spec


class Gcs(_Store):
    """The client for `gs://`."""

    login = "Run `gcloud auth application-default login`, and check the bucket's permissions"

    def __init__(self) -> None:
        import gcsfs.core

        # gcsfs logs a traceback for each error that it also raises.
        if not (logger := logging.getLogger("gcsfs")).handlers:
            logger.addHandler(logging.NullHandler())
        super().__init__(gcsfs.core.GCSFileSystem)

    def open(self, url: str) -> Blob:
        info = self.fs.info(url)
        if _entry_type(info) != "file":
            raise FileNotFoundError(url)
        address = f"{self.fs.url(url)}&generation={info['generation']}"

        def fetch(start: int, stop: int) -> Any:
            # Older releases' cat_file ignores `generation`, and would mix in a replaced object.
            return self.fs.call("GET", address, headers={"Range": f"bytes={start}-{stop - 1}"})[1]

        return RemoteFile(url, info["size"], self, fetch)

    def kvstore(self, url: str) -> dict[str, Any]:
        if os.environ.get("STORAGE_EMULATOR_HOST") and not os.environ.get(
            "TENSORSTORE_GCS_HTTP_URL"
        ):
            cause = "TensorStore ignores STORAGE_EMULATOR_HOST, and would read from another server"
            raise FormatError(url, cause, "Set TENSORSTORE_GCS_HTTP_URL to the same address")
        return {"driver": "gcs", **_bucket_and_folder(url)}


class Hub(_Store):
    """The client for `hf://`."""

    login = "Run `hf auth login`, and accept the model's terms on its page"
    if_missing = "Check the name; a private repository also needs `hf auth login`"
    attempts = 2  # Before 1.0, huggingface_hub gives up on a connection that is cut.

    def __init__(self) -> None:
        from huggingface_hub import HfFileSystem

        super().__init__(HfFileSystem)

    def entry_type(self, url: str) -> EntryType:
        try:
            return super().entry_type(url)
        except (ValueError, NotImplementedError) as error:  # Not of the form `owner/name`.
            raise FileNotFoundError(url) from error

    def kvstore(self, url: str) -> dict[str, Any]:
        from huggingface_hub.utils import build_hf_headers

        token = build_hf_headers(token=self.fs.token).get("authorization")
        return {
            "driver": "http",
            "base_url": self.fs.url(url).replace("/tree/", "/resolve/", 1).rstrip("/") + "/",
            "headers": [f"Authorization: {token}"] if token else [],
        }


CLIENTS: dict[str, Callable[[], Client]] = {"gs": Gcs, "gcs": Gcs, "s3": S3, "hf": Hub}
