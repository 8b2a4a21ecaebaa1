"""Interprets NumPy's type strings, such as `<f4`, which npy, pickles and zarr all use."""

import math
import re

from paramtree._core import dtypes
from paramtree._core.errors import FormatError
from paramtree._core.regions import Shape
from paramtree._formats import unreadable

_DTYPES = {
    **{name: name for name in dtypes.CARRIERS},
    **{dtype.str[1:]: name for name, dtype in dtypes.CARRIERS.items() if dtype.name == name},
    # NumPy writes only the kind and width of ml_dtypes' types. Only these two are unambiguous.
    "V2": "bfloat16",
    "f1": "float8_e5m2",
}
_TEXT = re.compile(r"([<>]U|\|?S)([0-9]{1,8})")


def dtype_name(descr: object, path: str, what: str) -> str:
    """Returns our name for the dtype of a type string. `what` names the array in errors."""
    code = descr.lstrip("<>|=") if isinstance(descr, str) else "a record"
    if code == "V1":
        raise FormatError(
            path,
            f"{what} is stored as raw bytes (V1), which could be float8, int4 or another narrow"
            " type: NumPy does not record which",
            "View it as the type that you know it has, and save it as msgpack or with Orbax",
        )
    if code not in _DTYPES:
        raise unreadable.unsupported(path, f"{what} of dtype {code!r:.60}")
    return _DTYPES[code]


def text_size(descr: object, shape: Shape) -> int | None:
    """Returns the size in bytes of an array of strings, or None if it is any other array."""
    text = _TEXT.fullmatch(descr) if isinstance(descr, str) else None
    return text and math.prod(shape) * int(text[2]) * (4 if "U" in text[1] else 1)


def decode_text(data: bytes, descr: str, shape: Shape) -> str:
    """Decodes an array of strings into one text, with a line for each."""
    encoding = {"<U": "utf-32-le", ">U": "utf-32-be"}.get(descr[:2], "utf-8")
    width = len(data) // math.prod(shape) if data else 1
    items = (data[at : at + width] for at in range(0, len(data), width))
    return "\n".join(item.decode(encoding, "replace").rstrip("\0") for item in items)
