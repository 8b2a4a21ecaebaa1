"""Tells which format a file is in by its first bytes, and calls the reader for that format."""

import re

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.location import Location

_TORCH_ZIP = rb"PK\x03\x04.{26}(?![^\0]*(\.npy|\Z))[^/\0]*/"  # In a folder, and not an array.
_TORCH_LEGACY = rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P"
_MSGPACK_MAP = rb"\x80\Z|([\x81-\x8f]|\xde..|\xdf\0...)[\0-\x1f\xa0-\xbf\xcc-\xd3\xd9\xda]"
_MSGPACK_LIST = rb"([\x91-\x9f]|\xdc..)[\x80-\x9f\xc7-\xc9\xd8\xde]"
_MSGPACK_EXTENSION = rb"(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03\x04]"

_SIGNATURES = {
    "safetensors": [rb"(?!\0{4}).{4}\0{4}\s*\{"],
    "pytorch": [_TORCH_ZIP, _TORCH_LEGACY],
    "npz": [rb"PK\x03\x04", rb"PK\x05\x06"],
    "npy": [rb"\x93NUMPY"],
    "gguf": [rb"GGUF"],
    "pickle": [rb"\x80[\x02-\x05]", rb"\([dl]p\d", rb"[}\]]q[\0\x01]", rb"c[\w.]+\n\w+\n[pq]"],
    "msgpack": [_MSGPACK_MAP, _MSGPACK_LIST, _MSGPACK_EXTENSION],
    "json": [rb"\s*\{"],
}
"""How the files of each format start. The first match wins."""


def identify(blob: Blob) -> str:
    """Returns the name of a file's format, or raises an error that says what it is instead."""
    head = blob.head()
    for format, starts in _SIGNATURES.items():
        if any(re.match(start, head, re.DOTALL) for start in starts):
            return "npy" if format == "json" and _is_equinox(blob) else format
    raise unreadable.wrong_content(blob.path, head) or unreadable.unrecognised(blob.path, head)


def _is_equinox(blob: Blob) -> bool:
    from paramtree._formats.files import npy

    return bool(npy.json_line(blob))


def read_weights(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a file of weights. Only its own reader is imported, which keeps start-up short."""
    match identify(blob):
        case "safetensors":
            from paramtree._formats.files.safetensors import read
        case "pytorch":
            from paramtree._formats.torch.saved import read
        case "npz":
            from paramtree._formats.files.npz import read
        case "npy":
            from paramtree._formats.files.npy import read
        case "gguf":
            from paramtree._formats.files.gguf import read
        case "pickle":
            from paramtree._formats.files.pickle.reader import read
        case "msgpack":
            from paramtree._formats.files.msgpack import read
        case _:
            raise damage.corrupt(blob.path, "it is JSON, and should be a shard")
    return read(blob, location, context)
