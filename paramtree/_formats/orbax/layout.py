"""The files in an Orbax folder, and what they show: a tree, a whole save, an unfinished one.

A *tree* is a folder with one pytree's arrays and their metadata. A *save* is what one call of Orbax
writes: a tree, or a folder of named *items*, each of them a tree or JSON.
"""

import re

from paramtree._core.errors import FormatError
from paramtree._formats.metadata import read_json
from paramtree._storage.location import Location

TREE_METADATA = "_METADATA"
SAVE_METADATA = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
_TREE_MARKERS = (TREE_METADATA, "checkpoint", "manifest.ocdbt")
FILES = (*_TREE_MARKERS, SAVE_METADATA, COMMITTED, "_strings.json", "array_metadatas/process_0")
"""The files with fixed names that a reader uses."""
READ_WHOLE = tuple(name for name in FILES if name not in ("checkpoint", COMMITTED))
"""Those that are small and are read whole, so a server can be asked for them all at once."""

_OTHER_ENTRIES = ("_sharding", "array_metadatas", "d", "orbax.checkpoint", ".DS_Store")
DRAFT_SUFFIX = ".orbax-checkpoint-tmp"
# Orbax, T5X and Transformers write under these names, and rename when they are done.
_TEMPORARY = r"\.orbax-checkpoint-tmp.*|\.tmp-[0-9]+$|^tmp-(?=checkpoint-)"


def is_tree(folder: Location) -> bool:
    """Whether a folder holds one tree, as any version of Orbax writes it."""
    return any(folder.entries().get(name) == "file" for name in _TREE_MARKERS)


def is_save(folder: Location) -> bool:
    """Whether a folder has the record that Orbax writes once for each save."""
    return SAVE_METADATA in folder.entries() or "orbax.checkpoint" in folder.entries()


def has_own_files(folder: Location) -> bool:
    """Whether a folder has a file that only Orbax writes. Others also write a `checkpoint`."""
    return is_save(folder) or not folder.entries().keys().isdisjoint(
        {TREE_METADATA, "manifest.ocdbt"}
    )


def final_name(name: str) -> str:
    """Returns the name that an entry will have once its save is finished."""
    return re.sub(_TEMPORARY, "", name)


def is_temporary(name: str) -> bool:
    """Whether a name shows that its save is not finished."""
    return final_name(name) != name


def is_finished(folder: Location) -> bool:
    """Whether a folder was saved completely, going by temporary names and Orbax's commit marks."""
    entries = folder.entries()
    if not entries or any(map(is_temporary, [folder.name, *entries])):
        return False
    if COMMITTED in entries or SAVE_METADATA not in entries:
        return True
    # On object stores Orbax cannot rename, so it writes in place and records when it is done.
    try:
        times = read_json(folder / SAVE_METADATA)
    except FormatError:
        return True  # Opening the step says what is wrong with this file.
    # Until then the time of the commit is null. A record with no such key says nothing.
    return not times.get("init_timestamp_nsecs") or bool(times.get("commit_timestamp_nsecs", True))


def is_own_entry(name: str) -> bool:
    """Whether Orbax writes an entry with this name, whatever tree it saves."""
    return name in (*FILES, *_OTHER_ENTRIES) or name.startswith("ocdbt.process_")


def foreign_entries(folder: Location) -> list[str]:
    """Lists the entries of a folder that are not part of one lone Orbax tree there."""
    entries = folder.entries()

    def has_file(location: Location, *names: str) -> bool:
        return any((location / name).entry_type() == "file" for name in names)

    def belongs(name: str) -> bool:
        if is_own_entry(name):
            return True
        return entries[name] == "directory" and has_file(folder / name, ".zarray", "zarr.json")

    is_orbax = has_file(folder, *_TREE_MARKERS, SAVE_METADATA)
    return [name for name in sorted(entries) if not (is_orbax and belongs(name))]
