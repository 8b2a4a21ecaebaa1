"""Reads big_vision's TensorStore checkpoints: a zarr folder for each leaf, `~` between keys."""

import re

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._formats import limits, unreadable
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import with_origin, with_unread
from paramtree._storage import damage
from paramtree._storage.location import Location

POINTER = "-LAST"
"""big_vision saves `x.bv` as folders `x.bv-STEP`, and names the latest in the file `x.bv-LAST`."""


def parse_pointer(pointer: Location) -> tuple[str, int]:
    """Reads a `-LAST` file, and returns the suffix of the latest save's folder and its step."""
    text = pointer.read_bytes()
    # A save that will not be kept ends in `-tmp`, and is complete once it is pointed to.
    suffix = re.fullmatch(rb"\s*(([0-9]{1,18})(-tmp)?)\s*", text)
    if not suffix:
        error = unreadable.wrong_content(pointer.path, text[:512])
        raise error or damage.corrupt(pointer.path, "it does not name a step")
    return suffix[1].decode(), int(suffix[2])


def pointers(folder: Location) -> list[Location]:
    """Lists the `-LAST` files in a folder."""
    return [folder / name for name in folder.entries() if name.endswith(POINTER)]


def read_latest(pointer: Location, context: ReadContext) -> Checkpoint:
    """Reads the save that a `-LAST` file names, and records the earlier steps in the origin."""
    stem, (suffix, step) = pointer.name.removesuffix(POINTER), parse_pointer(pointer)
    folder = pointer.parent / f"{stem}-{suffix}"
    if folder.entry_type() != "directory":
        cause = f"it points to {folder.name}, which is missing"
        raise FormatError(pointer.path, cause, "Copy that directory too, or give another step's")
    kept = (
        re.fullmatch(rf"{re.escape(stem)}-([0-9]{{1,18}})(-tmp)?", name)
        for name in pointer.parent.entries()
    )
    saves = {int(match[1]): match[0] for match in kept if match}
    for later in sorted(number for number in saves if number > step):
        context.note_unfinished((pointer.parent / saves[later]).path, "warning")
    earlier = tuple(sorted(number for number in saves if number < step))
    path = (pointer.parent / stem).path
    return with_origin(read_folder(folder, context), path=path, step=step, other_steps=earlier)


def read_folder(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads one save, in which each subdirectory is an array."""
    from paramtree._formats.zarr.store import Store

    entries, names = folder.entries(), folder.subdirectories()
    limits.LEAVES.check(len(names), folder.path)
    if not names:
        raise unreadable.no_checkpoint(folder.path, entries)
    joined = "".join(names)
    if "_sharding" in entries or ("." in joined and "~" not in joined):
        cause = "these are Orbax's arrays, without the _METADATA or `checkpoint` file of their tree"
        raise FormatError(folder.path, cause, "Copy the whole directory again")
    store, leaves = Store(folder), {}
    for storage, outcome in store.open(names):
        name = storage.replace("~", "/")
        with context.tolerating_damage(name):
            leaf = outcome()
            if leaf is None:
                raise store.missing(storage)
            leaves[name] = leaf
    checkpoint = Checkpoint(leaves, Origin(folder.path, "big_vision"))
    return with_unread(checkpoint, folder, set(names))
