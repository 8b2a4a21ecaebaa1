"""NumPy's `.npy` record. Equinox writes one for each leaf, end to end and without names."""

import ast
import functools
import math
import re
from typing import Any

from paramtree._core import dtypes
from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError
from paramtree._core.leaf import Leaf
from paramtree._core.names import quoted
from paramtree._formats import damage, limits
from paramtree._formats.leaves import StoredLeaf, fortran_strides
from paramtree._formats.reading import LONE_NAME, Reading
from paramtree._formats.storage.base import Location, Source
from paramtree._formats.storage.cursor import Cursor

_HEADER = limits.Limit(10_000, "bytes in an array's header")  # NumPy's own.
_DTYPES = {
    **{dtype.str[1:]: name for name, dtype in dtypes.CARRIERS.items() if dtype.name == name},
    # NumPy writes only the kind and width of ml_dtypes' types. These two have no twin.
    "V2": "bfloat16",
    "f1": "float8_e5m2",
}


def read(source: Source, location: Location, reading: Reading) -> Checkpoint:
    cursor = Cursor(source)
    records = [read_record(cursor, "0")]
    with reading.salvaging():
        while cursor.remaining > 0:
            limits.LEAVES.check(len(records) + 1, source.path)
            records.append(read_record(cursor, str(len(records))))
        source.require(cursor.position)
    if len(records) == 1 and not location.name.endswith(".eqx"):
        return Checkpoint.from_tree({LONE_NAME: records[0]}, Origin(source.path, "npy"))
    tree = {str(position): record for position, record in enumerate(records)}
    return Checkpoint.from_tree(tree, Origin(source.path, "equinox"))


def read_record(cursor: Cursor, name: str) -> Leaf | str:
    """Leaves the cursor after the record, which may be past the end of a truncated source."""
    path, magic = cursor.path, cursor.take(8)
    if magic[:6] != b"\x93NUMPY" or magic[6] not in (1, 2, 3):
        raise damage.corrupt(path, f"{quoted([name])} does not start as an array does")
    size = cursor.unpack("<H" if magic[6] == 1 else "<I")
    _HEADER.check(size, path)
    match _literal(cursor.take(size)):
        case {"descr": descr, "fortran_order": bool(fortran), "shape": lengths}:
            pass
        case _:
            raise damage.corrupt(path, f"the header of {quoted([name])} cannot be read")
    if text := re.fullmatch(r"([<>]U|\|S)([0-9]{1,8})", str(descr)):
        shape = limits.checked_shape(lengths, "uint8", path)
        width = int(text[2]) * (1 if text[1] == "|S" else 4)
        return decode_text(cursor.take(math.prod(shape) * width), descr, shape, path)
    dtype = dtype_name(descr, path, name)
    shape = limits.checked_shape(lengths, dtype, path)
    strides = fortran_strides(shape) if fortran else None
    leaf = StoredLeaf(cursor.source, cursor.position, shape, dtype, strides, descr[0] == ">")
    cursor.position += leaf.nbytes
    return leaf


def dtype_name(descr: object, path: str, name: str) -> str:
    """The dtype for a NumPy type string, such as `<f4`."""
    code = descr.lstrip("<>|=") if isinstance(descr, str) else "a record"
    if code == "V1":
        raise FormatError(
            path,
            f"{quoted([name])} is stored as raw bytes (V1), which could be any float8, int4 or"
            " other narrow type: NumPy does not record which",
            "View it as the type that you know it has, and save it as msgpack or with Orbax",
        )
    if code not in _DTYPES:
        what = "Python objects" if code.startswith("O") else f"dtype {descr!r:.60}"
        raise damage.unsupported(path, f"{what} in {quoted([name])}")
    return _DTYPES[code]


def decode_text(data: bytes, descr: str, shape: tuple[int, ...], path: str) -> str:
    """An array of strings, one a line."""
    count = math.prod(shape)
    if not data or not count:
        return ""
    width = len(data) // count
    encoding = {"<": "utf-32-le", ">": "utf-32-be"}[descr[0]] if descr[1] == "U" else "utf-8"
    items = (data[at : at + width] for at in range(0, len(data), width))
    return "\n".join(item.decode(encoding, "replace").rstrip("\0") for item in items)


@functools.lru_cache(maxsize=1024)
def _literal(header: bytes) -> Any:
    text = re.sub(r"(?<=[0-9])L\b", "", header.decode("latin-1"))  # Python 2 wrote `3L`.
    if "\\" in text:  # Needed by no header that can be read, and a bad escape would warn.
        return None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
