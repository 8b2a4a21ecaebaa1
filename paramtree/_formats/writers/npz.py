"""Writes npz as `numpy.savez` does: a zip of `.npy` members, with bfloat16 as `V2`."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from paramtree._core import dtypes
from paramtree._core.checkpoint import Checkpoint
from paramtree._formats import writable as limits
from paramtree._formats.streaming import stream

# The one-byte types that NumPy lacks would all be `V1`, and could not be told apart again.
_DESCRIPTORS = {
    **{name: carrier.str for name, carrier in dtypes.CARRIERS.items() if carrier.name == name},
    "bfloat16": "<V2",
}
_SUFFIX = ".npy"
_LONGEST_NAME_BYTES = 0xFFFF - len(_SUFFIX)


def check(checkpoint: Checkpoint) -> None:
    limits.require_dtypes("npz", checkpoint, _DESCRIPTORS)
    names = {**checkpoint.leaves, **checkpoint.strings}
    limits.refuse(
        "npz",
        [name[:80] for name in names if "\0" in name or len(name.encode()) > _LONGEST_NAME_BYTES],
        "a name in a zip has no NUL character and at most 65,535 bytes",
        "Rename the leaf, or write .safetensors",
    )
    limits.refuse(
        "npz",
        [name + _SUFFIX for name in names if name + _SUFFIX in names],
        f"NumPy would give the values of the same name without '{_SUFFIX}'",
        "Rename the leaf, or write .safetensors",
    )
    limits.refuse(
        "npz",
        [name for name, text in checkpoint.strings.items() if text.endswith("\0")],
        "NumPy drops the NUL characters that end a string",
        "Write .safetensors",
    )


def write(path: Path, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, leaf in checkpoint.leaves.items():
            header = {
                "descr": _DESCRIPTORS[leaf.dtype_name],
                "fortran_order": False,
                "shape": leaf.shape,
            }
            with _member(archive, name) as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.writelines(stream(leaf, path.parent, advance))
        for name, text in checkpoint.strings.items():
            with _member(archive, name) as member:
                np.save(member, np.array(text))


def _member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    return archive.open(name + _SUFFIX, "w", force_zip64=True)
