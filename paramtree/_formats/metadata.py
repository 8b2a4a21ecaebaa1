"""Parses the JSON that describes a checkpoint, adds to its origin, and says what a copy keeps."""

import dataclasses
import json
from collections.abc import Container, Mapping
from typing import Any

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import natural_order
from paramtree._formats import file_names, unreadable
from paramtree._storage import damage
from paramtree._storage.location import Location

_TOTALS = ("total_size", "total_parameters")  # Stored by others, but false of most copies.


class Note(str):
    """A key of `Origin.metadata` whose value describes the source's run, folder or layout.

    Such an entry would be false of a copy, so writers leave it out. The key equals its plain text.
    """

    __slots__ = ()


def with_notes(checkpoint: Checkpoint, notes: Mapping[str, Any]) -> Checkpoint:
    """Returns a copy of a checkpoint that has `notes` in its metadata, each under a `Note`."""
    own = {key: value for key, value in checkpoint.origin.metadata.items() if key not in notes}
    return with_origin(checkpoint, metadata=own | {Note(key): notes[key] for key in notes})


def read_json(location: Location) -> dict[str, Any]:
    """Reads a file that must hold one JSON object."""
    return parse_object(location.read_bytes(), location.path)


def parse_object(text: bytes, path: str, header: bool = False) -> dict[str, Any]:
    """Parses JSON as `parse` does, and requires an object."""
    parsed = parse(text, path, header)
    if not isinstance(parsed, dict):
        raise damage.corrupt(path, "it is not a JSON object")
    return parsed


def parse(text: bytes, path: str, header: bool = False) -> Any:
    """Parses JSON, and reports invalid text or a repeated key as damage to the file at `path`.

    `header` says that the text is only the start of the file, which changes the error's wording.
    """
    what = "its header" if header else "it"

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            raise damage.corrupt(path, f"{what} has one key twice")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as failure:
        error = None if header else unreadable.wrong_content(path, text[:512])
        cause = f"{what} is truncated, or is not valid JSON"
        if isinstance(failure, json.JSONDecodeError) and not header:
            cause += f" at line {failure.lineno}, column {failure.colno}"
        raise error or damage.corrupt(path, cause) from None


def limit_depth(value: Any, depth: int = 16) -> Any:
    """Replaces what is nested too deeply with "...", so that printing cannot overflow."""
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        return [limit_depth(item, depth - 1) for item in value]
    return {key: limit_depth(item, depth - 1) for key, item in value.items()}


def source_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the metadata that a checkpoint's author stored, without the notes on its source."""
    items = checkpoint.origin.metadata.items()
    return {key: value for key, value in items if not (isinstance(key, Note) or key in _TOTALS)}


def carried_metadata(format: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the metadata that is kept when a checkpoint is written in `format`.

    Only safetensors and Orbax let an author add metadata, and safetensors holds only strings.
    """
    if not {format, checkpoint.origin.format} <= {"safetensors", "orbax"}:
        return {}
    items = source_metadata(checkpoint).items()
    return {key: value for key, value in items if format == "orbax" or isinstance(value, str)}


def with_origin(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    """Returns a copy of a checkpoint with some fields of its origin replaced."""
    return dataclasses.replace(checkpoint, origin=dataclasses.replace(checkpoint.origin, **fields))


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
