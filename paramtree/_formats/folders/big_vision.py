"""big_vision's TensorStore checkpoints: a zarr folder for each leaf, with `~` between keys."""

import dataclasses
import re

from paramtree._core.checkpoint import Checkpoint, Origin
from paramtree._core.errors import FormatError
from paramtree._core.names import natural_order
from paramtree._formats import damage, limits
from paramtree._formats.reading import Reading, read_metadata
from paramtree._formats.storage.base import Location

POINTER = "-LAST"
"""The path that users give does not exist. The file with this suffix names its latest save."""


def read_latest(pointer: Location, reading: Reading) -> Checkpoint:
    text = read_metadata(pointer)
    # A save that will not be kept ends in `-tmp`, and is complete once it is pointed to.
    if not (suffix := re.fullmatch(rb"\s*(([0-9]{1,18})(-tmp)?)\s*", text)):
        error = damage.impostor(pointer.path, text[:512])
        raise error or damage.corrupt(pointer.path, "it does not name a step")
    stem, step = pointer.name.removesuffix(POINTER), int(suffix[2])
    folder = pointer.parent / f"{stem}-{suffix[1].decode()}"
    if folder.kind() != "directory":
        cause = f"it points to {folder.name}, which is missing"
        raise FormatError(pointer.path, cause, "Copy that directory too, or give another step's")
    kept = [re.fullmatch(rf"{re.escape(stem)}-([0-9]+)", name) for name in pointer.parent.entries()]
    others = tuple(sorted({int(match[1]) for match in kept if match} - {step}))
    checkpoint = read_folder(folder, reading)
    origin = dataclasses.replace(checkpoint.origin, step=step, other_steps=others)
    return dataclasses.replace(checkpoint, origin=origin)


def read_folder(folder: Location, reading: Reading) -> Checkpoint:
    from paramtree._formats.folders import zarr

    names = natural_order(name for name, kind in folder.entries().items() if kind == "directory")
    limits.LEAVES.check(len(names), folder.path)
    if not names:
        raise FormatError(folder.path, "the directory holds no arrays", "Use another step")
    leaves = zarr.Store(folder).leaves(names, reading)
    named = {name.replace("~", "/"): leaf for name, leaf in leaves.items()}
    return Checkpoint(named, Origin(folder.path, "big_vision"))
