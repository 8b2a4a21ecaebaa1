"""Compares what two checkpoints store beside their arrays: strings, JSON items and metadata."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.names.names import natural_order
from paramtree._formats.huggingface.configs import CONFIG
from paramtree._formats.metadata import parse, read_json, source_metadata
from paramtree._storage.concurrency import concurrently
from paramtree._storage.location import Location

_INCIDENTAL = re.compile(
    r"metrics(/.*)?|config\.json/.*"
    r"|adapter_config/(peft_version|base_model_name_or_path|target_modules|inference_mode)"
)
"""What is listed but has no bearing on the stored values. The leaves show what PEFT targeted."""

_CONFIGS = ("adapter_config", "quantization_config", CONFIG)
"""The files beside the weights. Libraries add fields, so only those in both are compared."""

_PROCESS_FILE = re.compile(r"process_[0-9]+-of-[0-9]+\.json")


class TextChange(NamedTuple):
    """A string, or a field of the metadata, that differs. It is None on a side that lacks it."""

    name: str
    old: Any
    new: Any
    counts: bool
    """Whether it keeps the two checkpoints from being equal."""


class StoredText:
    """A checkpoint's strings and the fields of its metadata, named as leaves are: `cfg/seed`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.format, self.strings = checkpoint.origin.format, checkpoint.strings
        self.items = {} if checkpoint.origin.subtree else _metadata(checkpoint)
        self.fields = dict(_flattened(self.items)) | dict(checkpoint.strings)


def compare_texts(a: StoredText, b: StoredText, names: Collection[str]) -> list[TextChange]:
    """Finds which of the fields with these names differ.

    A string is part of its tree, so one that a side lacks counts, unless that side is what `load`
    makes of a file: its arrays alone. An item of metadata that a side lacks does not count, since
    most formats cannot hold another's, and it shows only within one format.
    """
    is_loaded = a.format != b.format and any(
        x.format == IN_MEMORY and not x.strings for x in (a, b)
    )
    old, new = a.fields, b.fields
    shared = (a.items.keys() & b.items.keys()).difference(_CONFIGS)
    inside_shared = {
        name for side in (a, b) for name, _ in _flattened({key: side.items[key] for key in shared})
    }
    found = []
    for name in natural_order((old.keys() | new.keys()).intersection(names)):
        ours, theirs = old.get(name), new.get(name)
        if ours == theirs or repr(ours) == repr(theirs):  # For NaN.
            continue
        is_string = name in a.strings or name in b.strings
        comparable = (name in old and name in new) or name in inside_shared
        counts = (is_string and not is_loaded) or (comparable and not _INCIDENTAL.fullmatch(name))
        same_format = a.format == b.format and not name.startswith(_CONFIGS)
        if is_string or comparable or same_format:
            found.append(TextChange(name, ours, theirs, counts))
    return found


def _metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the metadata that is worth comparing."""
    stored = checkpoint.origin.metadata
    found = source_metadata(checkpoint) | {key: stored[key] for key in _CONFIGS if key in stored}
    found.pop("format", None)  # In safetensors, it only names the framework that wrote the file.
    if checkpoint.stored_in is None or checkpoint.origin.combined:
        return found
    folder = checkpoint.stored_in.folder
    if "architecture" in stored.keys() - found.keys():  # A note, which came from that file.
        found[CONFIG] = read_json(folder / CONFIG)
    if checkpoint.origin.format == "orbax":
        for item in set(checkpoint.origin.other_items).difference(found):
            states = _json_files(folder / item) if item in folder.subdirectories() else {}
            if states:
                found[item] = states
    return found


def _json_files(item: Location) -> dict[str, Any]:
    """Reads an item with a JSON file for each process, as Grain saves its place in the data."""
    files = [item / name for name in item.entries() if _PROCESS_FILE.fullmatch(name)]
    texts = concurrently(lambda file: file.read_bytes(), files, item.remote)
    return {file.name.removesuffix(".json"): parse(read(), file.path) for file, read in texts}


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
