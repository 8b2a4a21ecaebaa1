"""The small files and headers that describe a checkpoint, most of them JSON."""

import json
from typing import Any

from paramtree._core.checkpoint import Checkpoint
from paramtree._formats import unreadable
from paramtree._storage import damage
from paramtree._storage.location import Location

_ABOUT_THE_LAYOUT = ("total_size", "total_parameters", "unfinished_steps")


def read_json(location: Location) -> dict[str, Any]:
    return parse_object(location.read_bytes(), location.path)


def parse_object(text: bytes, path: str, header: bool = False) -> dict[str, Any]:
    if not isinstance(parsed := parse(text, path, header), dict):
        raise damage.corrupt(path, "it is not a JSON object")
    return parsed


def parse(text: bytes, path: str, header: bool = False) -> Any:
    """`header` says that the text is only the start of its file."""
    what = "its header" if header else "it"

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise damage.corrupt(path, f"{what} has one key twice")
        return found

    try:
        return json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError):
        error = None if header else unreadable.wrong_content(path, text[:512])
        raise error or damage.corrupt(path, f"{what} is truncated, or is not valid JSON") from None


def limit_depth(value: Any, depth: int = 16) -> Any:
    """Users' metadata, without the levels that would exhaust the stack of whatever prints it."""
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        return [limit_depth(item, depth - 1) for item in value]
    return {key: limit_depth(item, depth - 1) for key, item in value.items()}


def source_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """The source's notes, without those on how it was laid out, which would not be true here."""
    items = checkpoint.origin.metadata.items()
    return {key: value for key, value in items if key not in _ABOUT_THE_LAYOUT}


def carried_metadata(format: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """What `format` keeps of the notes that safetensors and Orbax let a file's author add."""
    if not {format, checkpoint.origin.format} <= {"safetensors", "orbax"}:
        return {}
    items = source_metadata(checkpoint).items()
    return {key: value for key, value in items if format == "orbax" or isinstance(value, str)}
