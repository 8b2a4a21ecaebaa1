"""Reads one tree, as any version of Orbax writes it.

The tree's structure is in `_METADATA`, in a msgpack file named `checkpoint`, or split between the
two. Its arrays are in zarr, each under its keys joined by dots.
"""

import os
from collections.abc import Callable
from typing import Any

from paramtree._core.errors import FormatError
from paramtree._core.leaves.checkpoint import Checkpoint, Origin
from paramtree._core.names.names import quoted
from paramtree._formats import limits, placeholders, table
from paramtree._formats.context import ReadContext
from paramtree._formats.files import msgpack
from paramtree._formats.limits import checked_tree
from paramtree._formats.metadata import read_json, with_unread
from paramtree._formats.orbax import layout
from paramtree._formats.placeholders import PartialList, Placeholder
from paramtree._storage import damage
from paramtree._storage.location import Location

_SEQUENCE_KEY = 1
_ORBAXS_OWN_TYPES = ("jax.Array", "np.ndarray", "scalar", "string")
_EMPTY_NODES: dict[str, Callable[[], Any]] = {
    "None": lambda: None,
    "Dict": dict,
    "NamedTuple": dict,
    "List": list,
    "Tuple": tuple,
}
_ABSENT = object()


def read_tree(folder: Location, context: ReadContext) -> Checkpoint:
    """Reads the structure of the tree in a folder, and opens its arrays."""
    folder.preload(layout.READ_WHOLE)
    entries = folder.entries()
    header = read_json(folder / layout.TREE_METADATA) if layout.TREE_METADATA in entries else {}
    tree = None
    if entries.get("checkpoint") == "file":
        blob = context.open(folder / "checkpoint")
        if table.identify(blob) != "msgpack":
            cause = "it is not the msgpack file that Orbax writes"
            raise FormatError(blob.path, cause, "Give this file's own path")
        tree = placeholders.mark(msgpack.read_tree(blob, context))
    described = header.get("tree_metadata")
    if isinstance(described, dict):
        tree = _described_tree(described, tree, (folder / layout.TREE_METADATA).path)
    elif layout.TREE_METADATA in entries:
        tree = _tree_from_orbax(folder)
    elif tree is None:
        cause = "this Orbax checkpoint lacks the _METADATA file that describes its tree"
        raise FormatError(folder.path, cause, "Copy the whole directory again")
    custom = header.get("custom_metadata")
    origin = Origin(folder.path, "orbax", metadata=custom if isinstance(custom, dict) else {})
    checkpoint = checked_tree(placeholders.resolve(tree, folder, header, context), origin)
    arrays = {found.name.partition("/")[0] for _, found in placeholders.find(tree)}
    return with_unread(checkpoint, folder, {*arrays, *filter(layout.is_own_entry, entries)})


def _described_tree(described: dict[str, Any], inline: Any, path: str) -> Any:
    """Builds the tree that `_METADATA` describes. `inline` is the tree in `checkpoint`, if any."""
    limits.LEAVES.check(len(described), path)
    top: dict[str, Any] = {}
    for entry in described.values():
        keys, key_types, value_type, skipped = _parse_entry(entry, path)
        node: Any = top
        for key, key_type in zip(["", *keys], key_types, strict=False):
            if isinstance(node, dict):
                node = node.setdefault(key, PartialList() if key_type == _SEQUENCE_KEY else {})
        last = keys[-1] if keys else ""
        if not isinstance(node, dict) or last in node:
            raise damage.corrupt(path, f"it describes {quoted(['/'.join(keys)])} twice")
        node[last] = _value(keys, value_type, skipped, inline, path)
    return top.get("", {})


def _parse_entry(entry: Any, path: str) -> tuple[list[str], list[int], str, bool]:
    """Returns an entry's keys, their types, its value's type, and whether zarr lacks that value."""
    try:
        path_keys, value = entry["key_metadata"], entry["value_metadata"]
        limits.DEPTH.check(len(path_keys), path)
        keys, key_types = (
            [str(part["key"]) for part in path_keys],
            [part["key_type"] for part in path_keys],
        )
        return keys, key_types, str(value["value_type"]), bool(value["skip_deserialize"])
    except (KeyError, TypeError):
        raise damage.corrupt(path, "a leaf lacks its keys or its type") from None


def _value(keys: list[str], value_type: str, skipped: bool, inline: Any, path: str) -> Any:
    """Returns what belongs at `keys`: a value from `inline`, an empty node or a placeholder."""
    if skipped and (value := _look_up(inline, keys)) is not _ABSENT:
        return value
    if value_type in _EMPTY_NODES:
        return _EMPTY_NODES[value_type]()
    if skipped:
        cause = f"{quoted(['/'.join(keys)])} belongs in the file `checkpoint`, and is not there"
        raise FormatError(path, cause, "Copy the whole directory again")
    foreign = None if value_type in _ORBAXS_OWN_TYPES else value_type
    return Placeholder(".".join(keys), foreign)


def _look_up(node: Any, keys: list[str]) -> Any:
    """Returns the node at `keys` in a tree, or `_ABSENT`."""
    for key in keys:
        index = int(key) if key.isdecimal() and len(key) < 19 else None
        if isinstance(node, dict) and (key in node or index in node):
            node = node[key if key in node else index]
        elif isinstance(node, list | tuple) and index is not None and index < len(node):
            node = node[index]
        else:
            return _ABSENT
    return node


def _tree_from_orbax(folder: Location) -> Any:
    """Asks the installed Orbax for a tree's structure, when `_METADATA` is newer than we know."""
    import jax
    import orbax.checkpoint as ocp

    try:
        path = folder.address if folder.remote else os.path.realpath(folder.path)
        described = ocp.PyTreeCheckpointer().metadata(path).item_metadata.tree
        return jax.tree.map(lambda leaf: Placeholder(leaf.name), described)
    except Exception as error:  # Orbax raises whatever the damage happens to cause.
        cause = "its _METADATA is damaged, or is from an Orbax newer than the installed one"
        fix = "Copy it again, or run: pip install --upgrade orbax-checkpoint"
        raise FormatError(folder.path, cause, fix) from error
