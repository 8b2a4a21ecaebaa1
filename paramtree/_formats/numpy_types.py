"""Interprets NumPy's type strings, such as `<f4`, which npy, pickles and zarr all use."""

import math
import re

import numpy as np

from paramtree._core.errors import FormatError
from paramtree._core.leaves import dtypes
from paramtree._core.leaves.regions import Shape
from paramtree._formats import unreadable

_DTYPES = {
    **{name: name for name in dtypes.CARRIERS},
    **{dtype.str[1:]: name for name, dtype in dtypes.CARRIERS.items() if dtype.name == name},
    # NumPy writes only the kind and width of ml_dtypes' types. Only these two are unambiguous.
    "V2": "bfloat16",
    "f1": "float8_e5m2",
}
_TEXT = re.compile(r"([<>]U|\|?S)([0-9]{1,8})")
_TIME = re.compile(r"[<>][Mm]8(\[([1-9][0-9]{0,8})?([YMWDhms]|[munpfa]s)\])?")


def dtype_name(descr: object, path: str, what: str) -> str:
    """Returns our name for the dtype of a type string. `what` names the array in errors."""
    code = descr.lstrip("<>|=") if isinstance(descr, str) else "a record"
    if is_raw_byte(descr):
        raise unknown_byte(path, what)
    if code not in _DTYPES:
        raise unreadable.unsupported(path, f"{what} of dtype {code!r:.60}")
    return _DTYPES[code]


def is_raw_byte(descr: object) -> bool:
    """Whether a type string is the one that NumPy writes for most of ml_dtypes' narrow types."""
    return descr in ("V1", "|V1", "<V1")


def unknown_byte(path: str, what: str) -> FormatError:
    """Makes the error for an array whose type string says only that each element is a byte."""
    return FormatError(
        path,
        f"{what} is stored as raw bytes (V1), which could be float8, int4 or another narrow"
        " type: NumPy does not record which",
        "Merge it into a model whose leaf has its dtype, or save it as msgpack or with Orbax",
    )


def text_size(descr: object, shape: Shape) -> int | None:
    """Returns the size in bytes of an array of strings or times, or None for any other array."""
    if isinstance(descr, str) and _TIME.fullmatch(descr):
        return math.prod(shape) * 8
    text = _TEXT.fullmatch(descr) if isinstance(descr, str) else None
    return text and math.prod(shape) * int(text[2]) * (4 if "U" in text[1] else 1)


def decode_text(data: bytes, descr: str, shape: Shape) -> str:
    """Decodes an array of strings or times into one text, with a line for each."""
    if _TIME.fullmatch(descr):
        # Without a unit, NumPy can print only the count.
        return "\n".join(map(str, np.frombuffer(data, descr if "[" in descr else f"{descr[0]}i8")))
    encoding = {"<U": "utf-32-le", ">U": "utf-32-be"}.get(descr[:2], "utf-8")
    width = len(data) // math.prod(shape) if data else 1
    items = (data[at : at + width] for at in range(0, len(data), width))
    return "\n".join(item.decode(encoding, "replace").rstrip("\0") for item in items)
