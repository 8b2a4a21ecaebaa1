"""The formats that are one file: how each starts, what it is called, and its module."""

import importlib
import re
from types import ModuleType
from typing import NamedTuple

from paramtree._core.errors import MissingPackageError, printable
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.location import Location


class Format(NamedTuple):
    """One row of the table."""

    module: str
    """The module that has its `read(blob, location, context)`. It is imported on first use."""
    suffixes: list[str]
    """They show which files of a folder are weights. Its first bytes say how one is read."""
    starts: list[bytes]
    """Patterns for those first bytes."""
    package: str = ""
    """The optional package that the module imports."""
    writable: bool = False
    """Whether the module also has `check_writable` and `write`, for files of its name's suffix."""


_SAFETENSORS = rb"(?!\0{4}).{4}\0{4}\s*\{"
_ZIP = rb"PK\x03\x04.{26}"  # The first member's name follows.
_TORCH_ZIP = _ZIP + rb"(?![^\0]*(\.npy|\Z))[^/\0]*/"  # In a folder, and not an array.
_TORCH_LEGACY = rb"\x80.(\x95.{8})?\x8a\x0al\xfc\x9cF\xf9 j\xa8P"
_KERAS_ZIP = _ZIP + rb"(metadata\.json|config\.json|model\.weights\.h5)(?!\.npy)"
_MSGPACK_MAP = rb"\x80\Z|([\x81-\x8f]|\xde..|\xdf\0...)[\0-\x1f\xa0-\xbf\xcc-\xd3\xd9\xda]"
_MSGPACK_LIST = rb"([\x91-\x9f]|\xdc..)[\x80-\x9f\xc7-\xc9\xd8\xde]"
_MSGPACK_EXTENSION = rb"(\xc7.|\xc8..|\xc9....|\xd8)[\x01\x03\x04]"
_MSGPACK = [_MSGPACK_MAP, _MSGPACK_LIST, _MSGPACK_EXTENSION]
_PICKLE = [rb"\x80[\x02-\x05]", rb"\([dl]p\d", rb"[}\]]q[\0\x01]", rb"c[\w.]+\n\w+\n[pq]"]
_ONNX = rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]"  # Its version, then a field up to the graph.

FORMATS = {
    "safetensors": Format("files.safetensors", [".safetensors"], [_SAFETENSORS], writable=True),
    "msgpack": Format("files.msgpack", [".msgpack", ".flax"], _MSGPACK, writable=True),
    "pytorch": Format(
        "torch.saved", [".bin", ".pt", ".pth", ".ckpt", ".pth.tar"], [_TORCH_ZIP, _TORCH_LEGACY]
    ),
    "keras": Format("files.keras", [".keras"], [_KERAS_ZIP], "h5py"),
    "hdf5": Format("files.keras", [".h5", ".hdf5"], [rb"(.{512})?\x89HDF\r\n"], "h5py"),
    "npz": Format("files.npz", [".npz"], [rb"PK\x03\x04", rb"PK\x05\x06"], writable=True),
    "npy": Format("files.npy", [".eqx", ".npy"], [rb"\x93NUMPY"]),
    "gguf": Format("files.gguf", [".gguf"], [rb"GGUF"]),
    "pickle": Format("files.pickle.reader", [".pkl", ".pickle"], _PICKLE),
    "onnx": Format("files.onnx", [".onnx"], [_ONNX], "onnx"),
}
"""The first row that matches a file wins, as does the first of a model's copies in a folder."""


def identify(blob: Blob) -> str:
    """Returns the name of a file's format, or "json". Else the error says what the file is."""
    head = blob.head()
    if re.search(unreadable.TENSORFLOW_DATA, blob.path):  # Its values may start as any format does.
        raise unreadable.unrecognised(blob.path, head)
    for name, format in FORMATS.items():
        if any(re.match(start, head, re.DOTALL) for start in format.starts):
            return name
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
        return "npy" if module("npy").json_line(blob) else "json"
    raise unreadable.unrecognised(blob.path, head)


def read_weights(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads a file of weights in any of the formats."""
    name = identify(blob)
    if name == "json":
        raise damage.corrupt(blob.path, "it is JSON, and should be a shard")
    checkpoint: Checkpoint = module(name, blob.path).read(blob, location, context)
    return checkpoint


def shapes_in(file: Location) -> dict[str, tuple[int, ...]]:
    """Lists the leaves of a file that is not the one being opened, to see what it is."""
    context = ReadContext(allow_part=True)
    try:
        leaves = read_weights(context.open(file), file, context)
        return {name: leaf.shape for name, leaf in leaves.items()}
    finally:
        context.close()


def module(name: str, path: str = "") -> ModuleType:
    """Imports a format's module. `path` is the file that needs it, for the error."""
    format = FORMATS[name]
    try:
        if format.package:
            importlib.import_module(format.package)
    except ImportError:
        message = f"{path}: its format needs {format.package}. Run: pip install {format.package}"
        raise MissingPackageError(printable(message)) from None
    return importlib.import_module(f"paramtree._formats.{format.module}")
