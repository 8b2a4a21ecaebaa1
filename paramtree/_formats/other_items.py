"""Names what a folder holds besides the checkpoint that was read from it."""

from collections.abc import Container

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import natural_order
from paramtree._formats import file_names
from paramtree._formats.trees import with_origin
from paramtree._storage.location import Location


def with_unread(checkpoint: Checkpoint, folder: Location, read: Container[str]) -> Checkpoint:
    """Adds to the origin's other items each entry of a folder that may hold arrays, but `read`.

    A set of shards is named once: by its index, or else by its first shard.
    """
    unread = natural_order(
        name
        for name, entry in folder.entries().items()
        if name not in read and name[0] != "."
        if entry == "directory" or file_names.may_hold_arrays(name)
    )
    indexed = {file_names.unsharded(name) for name in unread if file_names.is_index(name)}
    named = [
        name
        for name in file_names.one_for_each_set(unread)
        if not (file_names.parse_shard(name) and file_names.unsharded(name) in indexed)
    ]
    items = dict.fromkeys([*checkpoint.origin.other_items, *named])
    return with_origin(checkpoint, other_items=tuple(items))
