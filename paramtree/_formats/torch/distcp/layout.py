"""The files of a distributed checkpoint."""

import re

from paramtree._storage.location import Location

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
RANK_METADATA = r"__[0-9]+\.metadata"
"""What each process writes in place of `METADATA` when saving with `use_collectives=False`."""


def is_own_file(name: str) -> bool:
    """Whether a file with this name belongs to a distributed checkpoint."""
    return name == METADATA or name.endswith(DATA_SUFFIX) or bool(re.fullmatch(RANK_METADATA, name))


def is_checkpoint(folder: Location) -> bool:
    """Whether a folder holds a distributed checkpoint, finished or not."""
    entries = folder.entries()
    only_metadata = entries == {METADATA: "file"}  # Other programs use this name too.
    return only_metadata or any(name.endswith(DATA_SUFFIX) for name in entries)


def is_unfinished(folder: Location) -> bool:
    """Whether a folder has the data of a distributed checkpoint, and not yet its metadata."""
    return is_checkpoint(folder) and not any(name.endswith(METADATA) for name in folder.entries())
