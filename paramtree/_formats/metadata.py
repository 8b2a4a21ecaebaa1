"""The small files and headers that describe a checkpoint, most of them JSON."""

import contextlib
import json
from typing import Any

from paramtree._formats import limits
from paramtree._formats import unreadable as damage
from paramtree._storage.location import Location


def read_bytes(location: Location) -> bytes:
    with contextlib.closing(location.open()) as source:
        limits.HEADER.check(source.size, source.path)
        return source.read(0, source.size)


def read_json(location: Location) -> dict[str, Any]:
    return parse_object(read_bytes(location), location.path)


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
        error = None if header else damage.impostor(path, text[:512])
        raise error or damage.corrupt(path, f"{what} is truncated, or is not valid JSON") from None


def shallow(value: Any, depth: int = 16) -> Any:
    """Users' metadata, without the levels that would exhaust the stack of whatever prints it."""
    if not isinstance(value, dict | list):
        return value
    if not depth:
        return "..."
    if isinstance(value, list):
        return [shallow(item, depth - 1) for item in value]
    return {key: shallow(item, depth - 1) for key, item in value.items()}
