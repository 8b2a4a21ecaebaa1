"""Reads and writes NumPy's `.npz`, a zip of `.npy` files whose names are the leaves' names."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable
from typing import IO

import numpy as np

from paramtree._core.leaves import dtypes
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.names.names import quoted
from paramtree._formats import unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.files import npy
from paramtree._formats.limits import Subtree, checked_tree
from paramtree._formats.writing import writable
from paramtree._formats.writing.streaming import streams
from paramtree._storage import damage, zips
from paramtree._storage.blobs import Blob, Cursor
from paramtree._storage.concurrency import concurrently
from paramtree._storage.destination import Destination
from paramtree._storage.location import Location

# The one-byte types that NumPy lacks would all be `V1`, and could not be told apart again.
_DESCRIPTORS = {
    **{name: carrier.str for name, carrier in dtypes.CARRIERS.items() if carrier.name == name},
    "bfloat16": "<V2",
}
_SUFFIX = ".npy"
_LONGEST_NAME_BYTES = 0xFFFF - len(_SUFFIX)


def read(blob: Blob, location: Location, context: ReadContext) -> Checkpoint:
    """Reads the header of each member. A member that is not a `.npy` file is read as text."""
    members = zips.members(blob)
    if members and not any(name.endswith(_SUFFIX) for name in members):
        raise unreadable.other_zip(blob.path)
    records = {}
    for member, outcome in concurrently(_read_member, members.values(), location.remote):
        name = member.name.removesuffix(_SUFFIX)
        with context.tolerating_damage(name):
            if name in records:
                raise damage.corrupt(blob.path, f"two members are named {quoted([name])}")
            with context.skipping_unsupported():
                records[name] = outcome()
    context.verifications += [member.verify_rest for member in members.values()]
    checksummed = all(member.checksummed for member in members.values())
    checkpoint = checked_tree(records, Origin(blob.path, "npz", checksummed=checksummed))
    return dataclasses.replace(npy.with_untyped_noted(checkpoint), stored_tree=None)


def _read_member(member: zips.Member) -> Subtree:
    cursor, name = Cursor(member), member.name.removesuffix(_SUFFIX)
    if name == member.name:
        return cursor.take(member.size).decode(errors="replace")
    record = npy.read_record(cursor, name)
    member.close()
    if cursor.remaining:
        raise damage.corrupt(member.path, f"the size of {quoted([name])} does not fit its shape")
    return record


def check_writable(checkpoint: Checkpoint) -> None:
    """Refuses dtypes, names and strings that NumPy would not read back unchanged."""
    writable.require_dtypes("npz", checkpoint, _DESCRIPTORS)
    names = {**checkpoint.leaves, **checkpoint.strings}
    writable.refuse(
        "npz",
        [name[:80] for name in names if "\0" in name or len(name.encode()) > _LONGEST_NAME_BYTES],
        "a name in a zip has no NUL character and at most 65,535 bytes",
        "Rename the leaf, or write .safetensors",
    )
    writable.refuse(
        "npz",
        [name + _SUFFIX for name in names if name + _SUFFIX in names],
        f"NumPy would give the values of the same name without '{_SUFFIX}'",
        "Rename the leaf, or write .safetensors",
    )
    writable.refuse(
        "npz",
        [name for name, text in checkpoint.strings.items() if text.endswith("\0")],
        "NumPy drops the NUL characters that end a string",
        "Write .safetensors",
    )


def write(destination: Destination, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    """Writes an uncompressed npz as `numpy.savez` does, with bfloat16 as `V2`."""
    data = streams(list(checkpoint.values()), destination, advance)
    with (
        destination.create() as file,
        zipfile.ZipFile(file, "w") as archive,
        contextlib.closing(data),
    ):
        for (name, leaf), pieces in zip(checkpoint.items(), data, strict=True):
            header = {
                "descr": _DESCRIPTORS[leaf.dtype_name],
                "fortran_order": False,
                "shape": leaf.shape,
            }
            with _create_member(archive, name) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(pieces)
        for name, text in checkpoint.strings.items():
            with _create_member(archive, name) as member:
                np.save(member, np.array(text))


def _create_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(name + _SUFFIX, "w", force_zip64=True)
