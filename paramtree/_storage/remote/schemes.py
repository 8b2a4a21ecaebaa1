"""The client for each kind of URL, imported when it is first needed."""

import importlib

from paramtree._core.errors import MissingPackageError, UsageError, printable
from paramtree._storage.remote.client import Client

_SCHEMES = {
    "gs": ("stores", "Gcs", "gcsfs"),
    "gcs": ("stores", "Gcs", "gcsfs"),
    "s3": ("stores", "S3", "s3fs"),
    "hf": ("stores", "Hub", "huggingface_hub"),
    "http": ("web", "Web", "aiohttp"),
    "https": ("web", "Web", "aiohttp"),
}
"""The client's module and class, and the package that it needs."""


def client_for(url: str) -> Client:
    scheme = url.partition("://")[0].lower()
    if scheme not in _SCHEMES:
        known = "Give a local path, or a gs://, s3://, hf:// or https:// address"
        raise UsageError(printable(f"{url}: paramtree does not read {scheme}:// paths. {known}."))
    module, name, package = _SCHEMES[scheme]
    try:
        client: Client = getattr(importlib.import_module(f"{__package__}.{module}"), name)()
    except ImportError as error:
        message = f"Reading {scheme}:// paths needs {package}. Run: pip install {package}"
        raise MissingPackageError(message) from error
    return client
