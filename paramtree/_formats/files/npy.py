"""Reads NumPy's `.npy` files, and Equinox's, which are a `.npy` record for each leaf in a row."""

import ast
import functools
import re
from typing import Any

from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.leaves.leaf import UntypedLeaf
from paramtree._core.names.names import quoted
from paramtree._core.units import plural
from paramtree._formats import limits, numpy_types
from paramtree._formats.context import ReadContext
from paramtree._formats.leaves import StoredLeaf, fortran_strides
from paramtree._formats.limits import Subtree, checked_tree
from paramtree._formats.metadata import parse_object, with_notes
from paramtree._storage import damage
from paramtree._storage.blobs import Blob, Cursor
from paramtree._storage.location import Location

_MAGIC = b"\x93NUMPY"
_HEADER = damage.Limit(10_000, "bytes in an array's header")  # NumPy's own.


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads one record as a lone array, or several as Equinox's leaves, named by position."""
    line = json_line(blob)
    metadata = parse_object(line, blob.path, header=True) if line else {}
    cursor = Cursor(blob, len(line))
    records = [read_record(cursor, "0")]
    with context.tolerating_damage():
        while cursor.remaining > 0:
            limits.LEAVES.check(len(records) + 1, blob.path)
            records.append(read_record(cursor, str(len(records))))
        blob.require(cursor.position)
    if len(records) == 1 and not line and not location.name.endswith(".eqx"):
        return with_untyped_noted(checked_tree(records[0], Origin(blob.path, "npy")))
    tree = {str(position): record for position, record in enumerate(records)}
    return with_untyped_noted(checked_tree(tree, Origin(blob.path, "equinox", metadata=metadata)))


def json_line(blob: Blob) -> bytes:
    """Returns the line of hyperparameters that Equinox's guide puts before the leaves, if any."""
    text = blob.head()
    if not text.startswith(b"{"):
        return b""
    while b"\n" not in text[: -len(_MAGIC)] and len(text) < blob.size:
        damage.METADATA_LIMIT.check(len(text), blob.path)
        text += blob.read(len(text), min(len(text), blob.size - len(text)))
    line, newline, rest = text.partition(b"\n")
    return line + newline if rest.startswith(_MAGIC) else b""


def read_record(cursor: Cursor, name: str) -> Subtree:
    """Reads one record's header, and moves the cursor past its data.

    If the file is truncated, that leaves the cursor beyond its end, which the caller checks.
    """
    path, magic = cursor.path, cursor.take(8)
    if magic[:6] != _MAGIC or magic[6] not in (1, 2, 3):
        raise damage.corrupt(path, f"{quoted([name])} does not start as an array does")
    size = cursor.unpack("<H" if magic[6] == 1 else "<I")
    _HEADER.check(size, path)
    match _literal(cursor.take(size)):
        case {"descr": descr, "fortran_order": bool(fortran), "shape": lengths}:
            pass
        case _:
            raise damage.corrupt(path, f"the header of {quoted([name])} cannot be read")
    if descr == "|O":  # What `np.save` makes of a dict of weights.
        from paramtree._formats.files.pickle import reader

        return reader.read_tree(cursor)
    shape = limits.checked_shape(lengths, "uint8", path)
    size = numpy_types.text_size(descr, shape)
    if size is not None:
        return numpy_types.decode_text(cursor.take(size), descr, shape)
    raw = numpy_types.is_raw_byte(descr)
    dtype = "uint8" if raw else numpy_types.dtype_name(descr, path, quoted([name]))
    shape = limits.checked_shape(lengths, dtype, path)
    strides = fortran_strides(shape) if fortran else None
    leaf = StoredLeaf(cursor.blob, cursor.position, shape, dtype, strides, descr[0] == ">")
    cursor.position += leaf.nbytes
    return UntypedLeaf(leaf, numpy_types.unknown_byte(path, quoted([name]))) if raw else leaf


def with_untyped_noted(checkpoint: Checkpoint) -> Checkpoint:
    """Notes the leaves that are listed as uint8 only because their dtype is unknown."""
    count = sum(isinstance(leaf, UntypedLeaf) for leaf in checkpoint.leaves.values())
    note = f"uint8 stands for float8, int4 or the like in {plural(count, 'leaf')}"
    return with_notes(checkpoint, {"untyped": note}) if count else checkpoint


@functools.lru_cache(maxsize=1024)
def _literal(header: bytes) -> Any:
    """Parses a header, which is a Python literal. Returns None if it is not a valid one."""
    text = re.sub(r"(?<=[0-9])L\b", "", header.decode("latin-1"))  # Python 2 wrote `3L`.
    if "\\" in text:  # Needed by no header that can be read, and a bad escape would warn.
        return None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
