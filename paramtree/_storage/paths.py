"""Turns a path or URL that a user gave into a location to read, or a destination to write.

This is the list of URL schemes. A scheme's code is imported only when a path needs it.
"""

import os
import re
from collections.abc import Callable, Sequence

from paramtree._core.errors import MissingPackageError, UsageError, printable
from paramtree._core.names.names import quoted
from paramtree._storage.destination import Destination
from paramtree._storage.local import LocalPath
from paramtree._storage.location import Location
from paramtree._storage.urls import without_secrets

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://[^/]*")
_URL_THROUGH_PATHLIB = re.compile(r"(gs|s3|hf|https?):/")  # Path() drops one of the two slashes.
_PACKAGES = {
    "gs": "gcsfs",
    "gcs": "gcsfs",
    "s3": "s3fs",
    "hf": "huggingface_hub",
    "http": "aiohttp",
    "https": "aiohttp",
}


def locator(text: str, known_files: Sequence[str]) -> tuple[Callable[[str], Location], int]:
    """Returns a function that makes locations on the same disk or server as `text`.

    The second result is where the scheme and host end in `text`: 0 for a plain path.
    `known_files` are the names to try in a directory that a web server does not list.
    """
    url = _URL.match(text)
    if not url:
        return lambda path: LocalPath(os.path.expanduser(path)), 0
    if url[1] == "file":
        from urllib.request import url2pathname

        return lambda path: LocalPath(url2pathname(path[url.end() :])), url.end()
    scheme = url[1].lower()
    if scheme not in _PACKAGES:
        known = "Give a local path, or a gs://, s3://, hf:// or https:// address"
        cause = f"{without_secrets(text)}: paramtree does not read {scheme}:// paths"
        raise UsageError(printable(cause), known)
    if not scheme.startswith("http"):
        _refuse_login(text, scheme)
    from paramtree._storage.remote import buckets, client

    try:
        if scheme in ("http", "https"):
            from paramtree._storage.remote.web import Web

            server: client.Client = Web(known_files)
        elif scheme == "hf":
            from paramtree._storage.remote.hub import Hub

            server = Hub()
        else:
            server = buckets.CLIENTS[scheme]()
    except ImportError as error:
        package = _PACKAGES[scheme]
        message = f"Reading {scheme}:// paths needs {package}. Run: pip install {package}"
        raise MissingPackageError(message) from error
    return lambda path: client.RemotePath(path, server), url.end()


def _refuse_login(text: str, scheme: str) -> None:
    shown = without_secrets(text)
    if shown.startswith("://***@", len(scheme)):
        fix = "Put the credentials in the environment, or in fsspec's configuration"
        raise UsageError(printable(f"{shown}: {scheme}:// paths take no login"), fix)


def destination_for(text: str) -> Destination:
    """Returns the destination that a path or a bucket's URL names. Nothing is created yet."""
    from paramtree._storage.local_destination import LocalDestination

    shown = quoted([without_secrets(text)])
    if not text or "\0" in text:
        raise UsageError(f"{shown} is not a path. Name the file or directory to write.")
    url = _URL.match(text)
    if not url:
        if _URL_THROUGH_PATHLIB.match(text):
            raise UsageError(
                f"{shown} is a URL that has lost a slash. Pass it as a str, not a Path."
            )
        return LocalDestination(text)
    scheme = url[1].lower()
    if scheme not in ("gs", "gcs", "s3"):
        raise UsageError(
            f"{shown} is a URL, and of those only gs:// and s3:// are written to. "
            "Write to a local path, then upload the result."
        )
    _refuse_login(text, scheme)
    if not text[url.end() :].strip("/"):
        raise UsageError(f"{shown} is a whole bucket. Name the file or the folder to write in it.")
    from paramtree._storage.bucket_destination import BucketDestination
    from paramtree._storage.remote.buckets import CLIENTS

    try:
        return BucketDestination(scheme + text[len(scheme) :], CLIENTS[scheme]())
    except ImportError as error:
        message = f"Writing to {scheme}:// needs {_PACKAGES[scheme]}. Run: pip install "
        raise MissingPackageError(message + _PACKAGES[scheme]) from error
