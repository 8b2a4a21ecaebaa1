"""big_vision's TensorStore checkpoints: a zarr folder for each leaf, with `~` between keys."""

import re

from paramtree._core.checkpoint import Checkpoint, Finding, Origin
from paramtree._core.errors import FormatError
from paramtree._core.names import natural_order
from paramtree._formats import limits
from paramtree._formats import unreadable as damage
from paramtree._formats.context import Reading, with_origin
from paramtree._formats.metadata import read_bytes
from paramtree._storage.location import Location

POINTER = "-LAST"
"""The path that users give does not exist. The file with this suffix names its latest save."""


def pointed_to(pointer: Location) -> tuple[str, int]:
    """The suffix of the latest save's directory, and its step."""
    text = read_bytes(pointer)
    # A save that will not be kept ends in `-tmp`, and is complete once it is pointed to.
    if not (suffix := re.fullmatch(rb"\s*(([0-9]{1,18})(-tmp)?)\s*", text)):
        error = damage.impostor(pointer.path, text[:512])
        raise error or damage.corrupt(pointer.path, "it does not name a step")
    return suffix[1].decode(), int(suffix[2])


def read_latest(pointer: Location, reading: Reading) -> Checkpoint:
    stem, (suffix, step) = pointer.name.removesuffix(POINTER), pointed_to(pointer)
    folder = pointer.parent / f"{stem}-{suffix}"
    if folder.kind() != "directory":
        cause = f"it points to {folder.name}, which is missing"
        raise FormatError(pointer.path, cause, "Copy that directory too, or give another step's")
    kept = (
        re.fullmatch(rf"{re.escape(stem)}-([0-9]{{1,18}})(-tmp)?", name)
        for name in pointer.parent.entries()
    )
    saves = {int(match[1]): match[0] for match in kept if match}
    for later in sorted(number for number in saves if number > step):
        message = str(damage.unfinished((pointer.parent / saves[later]).path))
        reading.findings.append(Finding("", "warning", message))
    earlier = tuple(sorted(number for number in saves if number < step))
    path = (pointer.parent / stem).path
    return with_origin(read_folder(folder, reading), path=path, step=step, other_steps=earlier)


def read_folder(folder: Location, reading: Reading) -> Checkpoint:
    from paramtree._formats import zarr

    entries = folder.entries()
    names = natural_order(name for name in entries if entries[name] == "directory")
    limits.LEAVES.check(len(names), folder.path)
    if not names:
        raise damage.no_checkpoint(folder.path, entries)
    if "_sharding" in entries or ("." in (joined := "".join(names)) and "~" not in joined):
        cause = "these are Orbax's arrays, without the _METADATA or `checkpoint` file of their tree"
        raise FormatError(folder.path, cause, "Copy the whole directory again")
    store, leaves = zarr.Store(folder), {}
    for storage, outcome in store.open(names):
        with reading.salvaging(name := storage.replace("~", "/")):
            if (leaf := outcome()) is None:
                raise store.missing(storage)
            leaves[name] = leaf
    return Checkpoint(leaves, Origin(folder.path, "big_vision"))
