"""Writes a checkpoint to a path, in the format that is asked for or that the suffix names."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from paramtree._core import logs
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import UsageError, printable
from paramtree._core.names import quoted
from paramtree._core.progress import progress
from paramtree._formats import msgpack, npz, safetensors, writable
from paramtree._formats.metadata import carried_metadata, source_metadata
from paramtree._formats.orbax import layout
from paramtree._formats.orbax import writer as orbax
from paramtree._storage.destination import Destination, FolderFormat
from paramtree._storage.paths import destination_for


class _Writer(NamedTuple):
    """How one format is written."""

    check: Callable[[Checkpoint], None]
    """Raises, before anything is written, if the format cannot hold the checkpoint."""

    write: Callable[[Destination, Checkpoint, Callable[[int], None]], None]
    """Writes the checkpoint, and calls its last argument with each count of bytes written."""

    folder: bool = False


_WRITERS = {
    "orbax": _Writer(orbax.check_writable, orbax.write, folder=True),
    "safetensors": _Writer(safetensors.check_writable, safetensors.write),
    "npz": _Writer(npz.check_writable, npz.write),
    "msgpack": _Writer(msgpack.check_writable, msgpack.write),
}
_SUFFIXES = {"": "orbax", ".safetensors": "safetensors", ".npz": "npz", ".msgpack": "msgpack"}
_FOLDER_FORMAT = FolderFormat(layout.DRAFT_SUFFIX, layout.foreign_entries)


def write(
    path: str | os.PathLike[str],
    checkpoint: Checkpoint,
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes all of a checkpoint under `path`, or leaves `path` as it was."""
    destination = destination_for(os.fspath(path))
    format = _choose_format(destination.name, format)
    writer = _WRITERS[format]
    for text in (*checkpoint.leaves, *checkpoint.strings, *checkpoint.strings.values()):
        writable.require_unicode(text)
    writer.check(checkpoint)
    total = sum(leaf.nbytes for leaf in checkpoint.leaves.values())
    with (
        destination.staged(_FOLDER_FORMAT, folder=writer.folder, overwrite=overwrite) as draft,
        progress(f"Writing {printable(destination.name)}", total) as advance,
    ):
        writer.write(draft, checkpoint, advance)
    _log_what_is_not_kept(checkpoint, format)


def _choose_format(name: str, format: str | None) -> str:
    """Returns `format` if it can be written, or else the format that the name's suffix implies."""
    choices = quoted(list(_WRITERS), len(_WRITERS))
    if format is None:
        if (suffix := Path(name).suffix.lower()) in _SUFFIXES:
            return _SUFFIXES[suffix]
        raise UsageError(
            f"The suffix of {quoted([name])} names no format that can be written. Use "
            f".safetensors, .npz, .msgpack or no suffix (Orbax), or set format to one of {choices}."
        )
    if format not in _WRITERS:
        raise UsageError(f"The format {format!r} cannot be written. Choose one of {choices}.")
    return format


def _log_what_is_not_kept(checkpoint: Checkpoint, format: str) -> None:
    """Tells the user about typed PRNG keys and metadata that the format could not keep."""
    keys = [name for name, leaf in checkpoint.leaves.items() if leaf.key_impl]
    if keys and format != "orbax":
        logs.log(
            f"{format} has no typed PRNG keys, so it holds the uint32 data of {quoted(keys)}. "
            "jax.random.wrap_key_data turns that back into keys."
        )
    kept = {*carried_metadata(format, checkpoint), "format"}  # It only names a framework.
    if notes := [key for key in source_metadata(checkpoint) if key not in kept]:
        logs.log(f"The {format} checkpoint does not keep the source's metadata: {quoted(notes)}.")
