"""Tells file formats apart by their first bytes, and imports only the reader that is needed."""

import importlib
import re

from paramtree._core.checkpoint import Checkpoint
from paramtree._formats import damage
from paramtree._formats.reading import Reading
from paramtree._formats.storage.base import Location, Source

_HEAD_BYTES = 512

FORMATS = {
    "safetensors": rb"(?!\0{4}).{4}\0{4}\s*\{",
    "pytorch": rb"PK\x03\x04.{26}[^/\0]*/(?![^\0]*\.npy)|\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P",
    "npz": rb"PK\x03\x04|PK\x05\6",
    "npy": rb"\x93NUMPY",
    "gguf": rb"GGUF",
    "pickle": rb"\x80[\x02-\x05]|\([dl]p\d|[}\]]q[\0\x01]|c[\w.]+\n\w+\n[pq]",
    "msgpack": rb"\x80\Z|([\x81-\x8f]|\xde..|\xdf\0...)[\0-\x1f\xa0-\xbf\xd9\xda]|"
    rb"[\x91-\x9f][\x80-\x9f\xc7-\xc9\xd8]|(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03\x04]",
    "shards": rb"\s*\{",
}
"""The module that reads a format, and how its files start. The first match wins."""


def read_file(location: Location, reading: Reading, *, shard: bool = False) -> Checkpoint:
    source = reading.open(location)
    module = identify(source)
    if shard and module == "shards":
        raise damage.corrupt(source.path, "it is JSON, and should be a shard")
    reader = importlib.import_module(f"{__package__}.{module}")
    checkpoint: Checkpoint = reader.read(source, location, reading)
    return checkpoint


def identify(source: Source) -> str:
    head = source.read(0, min(source.size, _HEAD_BYTES))
    for module, start in FORMATS.items():
        if re.match(start, head, re.DOTALL):
            return module
    raise damage.impostor(source.path, head) or damage.unrecognised(source.path, head)
