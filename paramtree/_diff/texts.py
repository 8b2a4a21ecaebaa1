"""Compares what two checkpoints store beside their arrays: strings, JSON items and metadata."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import natural_order
from paramtree._formats.metadata import source_metadata

_INCIDENTAL = re.compile(r"metrics(/.*)?|.*(version|name_or_path|target_modules|inference_mode)")
"""What records how a checkpoint came about, and has no bearing on what it computes."""

_CONFIGS = ("adapter_config", "quantization_config")
"""The files beside the weights that say what their values mean."""


class TextChange(NamedTuple):
    """A string, or a field of the metadata, that differs. It is None on a side that lacks it."""

    name: str
    old: Any
    new: Any
    counts: bool
    """Whether it keeps the two checkpoints from being equal."""


def stored_texts(checkpoint: Checkpoint) -> dict[str, Any]:
    """Names each string and each field of the metadata as leaves are named, as in `cfg/seed`."""
    return dict(_flattened(_metadata(checkpoint))) | dict(checkpoint.strings)


def compare_texts(a: Checkpoint, b: Checkpoint, names: Collection[str]) -> list[TextChange]:
    """Finds which of the `stored_texts` with these names differ.

    A string is part of its tree, so one that a side lacks counts. An item of metadata that a side
    lacks does not, since most formats cannot hold another's, and it shows only within one format.
    """
    old, new = stored_texts(a), stored_texts(b)
    ours, theirs = _metadata(a), _metadata(b)
    shared = ours.keys() & theirs.keys()
    inside_shared = {
        name
        for side in (ours, theirs)
        for name, _ in _flattened({key: side[key] for key in shared.difference(_CONFIGS)})
    }
    found = []
    for name in natural_order((old.keys() | new.keys()).intersection(names)):
        in_both = name in old and name in new
        if in_both and (old[name] == new[name] or repr(old[name]) == repr(new[name])):  # For NaN.
            continue
        is_string = name in a.strings or name in b.strings
        comparable = in_both or name in inside_shared
        counts = is_string or (comparable and not _INCIDENTAL.fullmatch(name))
        same_format = a.origin.format == b.origin.format and not name.startswith(_CONFIGS)
        if counts or comparable or same_format:
            found.append(TextChange(name, old.get(name), new.get(name), counts))
    return found


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the metadata that is worth comparing. That of the whole says nothing of a subtree."""
    if checkpoint.origin.subtree:
        return {}
    stored = checkpoint.origin.metadata
    found = source_metadata(checkpoint) | {key: stored[key] for key in _CONFIGS if key in stored}
    found.pop("format", None)  # In safetensors, it only names the framework that wrote the file.
    return found


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
