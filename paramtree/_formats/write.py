"""Writes a checkpoint in the format that its destination names."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from paramtree._core import logs
from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import AccessError, ParamtreeError, UsageError, printable
from paramtree._core.names import quoted
from paramtree._core.progress import progress
from paramtree._formats import writable as limits
from paramtree._formats.orbax import writer as orbax
from paramtree._formats.writers import msgpack, npz, safetensors
from paramtree._storage import local_destination as atomic


class _Writer(Protocol):
    def check(self, checkpoint: Checkpoint) -> None: ...

    def write(self, path: Path, checkpoint: Checkpoint, advance: Callable[[int], None]) -> None: ...


_WRITERS: dict[str, _Writer] = {
    "orbax": orbax,
    "safetensors": safetensors,
    "npz": npz,
    "msgpack": msgpack,
}
_SUFFIXES = {"": "orbax", ".safetensors": "safetensors", ".npz": "npz", ".msgpack": "msgpack"}
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://|(gs|s3|hf|https?):/")  # Path() halves the slashes.


def write(
    path: str | os.PathLike[str],
    checkpoint: Checkpoint,
    *,
    format: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes all of a checkpoint under `path`, or leaves `path` as it was."""
    destination = _local(os.fspath(path))
    format = _choose_format(destination, format)
    writer = _WRITERS[format]
    for text in (*checkpoint.leaves, *checkpoint.strings, *checkpoint.strings.values()):
        limits.require_unicode(text)
    writer.check(checkpoint)
    total = sum(leaf.nbytes for leaf in checkpoint.leaves.values())
    try:
        with (
            atomic.staged(destination, directory=format == "orbax", overwrite=overwrite) as draft,
            progress(f"Writing {printable(destination.name)}", total) as advance,
        ):
            writer.write(draft, checkpoint, advance)
    except OSError as error:
        if isinstance(error, ParamtreeError):
            raise
        raise AccessError(
            printable(f"Could not write {destination}: {error.strerror or error}. ")
            + "Check the folder, its permissions and its free space, or write elsewhere."
        ) from error
    _log_what_is_not_kept(checkpoint, format)


def _local(path: str) -> Path:
    if _URL.match(path):
        raise UsageError(
            f"{quoted([path])} is a URL, and checkpoints are written only to local paths. "
            "Write to a local path, then upload the result."
        )
    if not path or "\0" in path:
        raise UsageError(f"{quoted([path])} is not a path. Name the file or directory to write.")
    local = Path(os.path.expanduser(path)).absolute()
    return local.resolve() if local.name == ".." else local


def _choose_format(path: Path, format: str | None) -> str:
    choices = quoted(list(_WRITERS), len(_WRITERS))
    if format is None:
        if (suffix := path.suffix.lower()) in _SUFFIXES:
            return _SUFFIXES[suffix]
        raise UsageError(
            f"The suffix of {quoted([path.name])} names no format that can be written. Use "
            f".safetensors, .npz, .msgpack or no suffix (Orbax), or set format to one of {choices}."
        )
    if format not in _WRITERS:
        raise UsageError(f"The format {format!r} cannot be written. Choose one of {choices}.")
    return format


def _log_what_is_not_kept(checkpoint: Checkpoint, format: str) -> None:
    keys = [name for name, leaf in checkpoint.leaves.items() if leaf.key_impl]
    if keys and format != "orbax":
        logs.log(
            f"{format} has no typed PRNG keys, so it holds the uint32 data of {quoted(keys)}. "
            "jax.random.wrap_key_data turns that back into keys."
        )
    kept = {*limits.carried_metadata(format, checkpoint), "format"}  # It only names a framework.
    if notes := [key for key in limits.source_metadata(checkpoint) if key not in kept]:
        logs.log(f"The {format} checkpoint does not keep the source's metadata: {quoted(notes)}.")
