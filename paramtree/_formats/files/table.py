"""Tells file formats apart by their first bytes, and imports only the reader that is needed."""

import importlib
import re

from paramtree._core.checkpoint import Checkpoint
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading
from paramtree._storage.location import Location, Source

HEAD_BYTES = 4096
_MODULES = {"pickle": "pickle.reader", "shards": "huggingface"}

_TORCH_ZIP = rb"PK\x03\x04.{26}(?![^\0]*(\.npy|\Z))[^/\0]*/"  # In a folder, and not an array.
_TORCH_LEGACY = rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P"
_MSGPACK_MAP = rb"\x80\Z|([\x81-\x8f]|\xde..|\xdf\0...)[\0-\x1f\xa0-\xbf\xcc-\xd3\xd9\xda]"
_MSGPACK_LIST = rb"([\x91-\x9f]|\xdc..)[\x80-\x9f\xc7-\xc9\xd8\xde]"
_MSGPACK_EXTENSION = rb"(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03\x04]"

FORMATS = {
    "safetensors": [rb"(?!\0{4}).{4}\0{4}\s*\{"],
    "pytorch": [_TORCH_ZIP, _TORCH_LEGACY],
    "npz": [rb"PK\x03\x04", rb"PK\x05\x06"],
    "npy": [rb"(\{[^\n]*\n)?\x93NUMPY"],
    "gguf": [rb"GGUF"],
    "pickle": [rb"\x80[\x02-\x05]", rb"\([dl]p\d", rb"[}\]]q[\0\x01]", rb"c[\w.]+\n\w+\n[pq]"],
    "msgpack": [_MSGPACK_MAP, _MSGPACK_LIST, _MSGPACK_EXTENSION],
    "shards": [rb"\s*\{"],
}
"""The module that reads a format, and how its files start. The first match wins."""


def read_file(location: Location, reading: Reading, *, shard: bool = False) -> Checkpoint:
    source = reading.open(location)
    module = identify(source)
    if shard and module == "shards":
        raise damage.corrupt(source.path, "it is JSON, and should be a shard")
    reader = importlib.import_module(f"paramtree._formats.{_MODULES.get(module, module)}")
    checkpoint: Checkpoint = reader.read(source, location, reading)
    return checkpoint


def identify(source: Source) -> str:
    head = source.read(0, min(source.size, HEAD_BYTES))
    for module, starts in FORMATS.items():
        if any(re.match(start, head, re.DOTALL) for start in starts):
            return module
    raise damage.impostor(source.path, head) or damage.unrecognised(source.path, head)
