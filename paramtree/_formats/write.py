"""Writes a checkpoint to a path, in the format that is asked for or that the suffix names."""

import collections
import functools
import hashlib
import os
import re
import sys
from collections.abc import Callable

from paramtree._core.errors import OverwriteError, UsageError, printable
from paramtree._core.leaves.checkpoint import IN_MEMORY, Checkpoint
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._core.runtime.processes import checksum
from paramtree._core.runtime.progress import progress
from paramtree._formats import table
from paramtree._formats.huggingface.writer import ModelFolder
from paramtree._formats.metadata import carried_metadata, source_metadata
from paramtree._formats.orbax import collective, layout, saves
from paramtree._formats.writing import writable
from paramtree._storage.destination import Destination, FolderFormat
from paramtree._storage.paths import destination_for

_FILES = {name: table.module(name) for name, format in table.FORMATS.items() if format.writable}
"""The formats that are one file, each with its name as its suffix."""

_FOLDERS = {"orbax": "orbax", "orbax-step": "orbax", "huggingface": "safetensors"}
"""The formats that are a folder, each with the format that holds its arrays."""

_PATIENCE_MILLISECONDS = 24 * 3600 * 1000  # JAX itself ends a job whose writer has died.
_calls: collections.Counter[str] = collections.Counter()


def write(
    path: str | os.PathLike[str],
    checkpoint: Checkpoint,
    format: str | None = None,
    overwrite: bool = False,
    *,
    in_place: bool = False,
    model_folder: ModelFolder | None = None,
) -> None:
    """Writes all of a checkpoint under `path`, or leaves `path` as it was.

    `in_place` says that the checkpoint is read from there, so that what is not written is lost.
    """
    destination = destination_for(os.fspath(path))
    format = _choose_format(os.fspath(path), destination, format)
    writable.require_readable(checkpoint)
    arrays_format = _FOLDERS.get(format, format)
    kept = {*carried_metadata(arrays_format, checkpoint), "format"}  # It only names a framework.
    notes = [key for key in source_metadata(checkpoint) if key not in kept]
    if notes and in_place:
        raise loses(os.fspath(path), notes)
    spread = collective.spread_names(checkpoint)
    if spread:
        if arrays_format != "orbax" or not collective.can_reach(destination):
            raise UsageError(
                f"No process holds all of {quoted(spread)}, so only Orbax can write it, to a "
                "shared file system or to gs://. Save it there, then convert it from one process."
            )
        collective.write(destination, checkpoint, as_step=format != "orbax", overwrite=overwrite)
    else:
        write_alone = functools.partial(
            _write_alone, destination, checkpoint, format, overwrite, model_folder or ModelFolder()
        )
        _write_once(destination, checkpoint, format, write_alone)
    keys = [name for name, leaf in checkpoint.leaves.items() if leaf.key_impl]
    if keys and arrays_format != "orbax":
        logs.log(
            f"{arrays_format} has no typed PRNG keys, so it holds the uint32 data of "
            f"{quoted(keys)}. jax.random.wrap_key_data turns that back into keys."
        )
    if notes:
        logs.log(f"The {format} checkpoint does not keep the source's metadata: {quoted(notes)}.")


def loses(path: str, names: list[str]) -> OverwriteError:
    """Makes the error for a conversion in place that would not keep all of its source."""
    return OverwriteError(
        f"{printable(path)} is the source, and the result lacks its {quoted(names)}, so it is "
        "never replaced. Choose a new path, and delete the old one afterwards."
    )


def _write_alone(
    destination: Destination,
    checkpoint: Checkpoint,
    format: str,
    overwrite: bool,
    model_folder: ModelFolder,
) -> None:
    """Checks that the format can hold the checkpoint, and then writes it from this process."""
    fill: Callable[[Destination, Checkpoint, Callable[[int], None]], None]
    total = sum(leaf.nbytes for leaf in checkpoint.values())
    if format in _FILES:
        _FILES[format].check_writable(checkpoint)
        destination.require_room(total)
        fill = _FILES[format].write
        folders = FolderFormat(layout.DRAFT_SUFFIX, saves.foreign_entries, lambda _: False)
    elif format == "huggingface":
        model_folder.check_writable(destination, checkpoint)
        fill = model_folder.write
        folders = FolderFormat(
            layout.DRAFT_SUFFIX, model_folder.foreign_entries, model_folder.writes
        )
    else:
        save = saves.plan(destination, checkpoint, as_step=format != "orbax", overwrite=overwrite)
        fill, folders = lambda to, _, advance: save.write(to, advance), save.folder_format
    with (
        destination.staged(folders, folder=format in _FOLDERS, overwrite=overwrite) as draft,
        progress(f"Writing {printable(os.path.basename(destination.address))}", total) as advance,
    ):
        fill(draft, checkpoint, advance)


def _choose_format(path: str, destination: Destination, format: str | None) -> str:
    """Returns `format` if it can be written, or else the format that the path implies."""
    name, choices = os.path.basename(destination.address), quoted([*_FOLDERS, *_FILES], 6)
    names_folder = path.endswith(("/", os.sep))
    if format is None:
        # What follows the dot in llama-3.1 or Qwen2.5-7B is no suffix.
        found = re.fullmatch(r".+\.([A-Za-z]\w*)", name)
        suffix = found[1].lower() if found else ""
        format = suffix if suffix in _FILES else "orbax"
        if suffix not in (*_FILES, "") and not (names_folder or destination.existing_folder()):
            raise UsageError(
                f"The suffix of {quoted([name])} names no format that can be written. Use "
                ".safetensors, .npz or .msgpack, end the path with / for an Orbax folder, or set "
                f"format to one of {choices}."
            )
    if format not in (*_FOLDERS, *_FILES):
        raise UsageError(f"The format {format!r} cannot be written. Choose one of {choices}.")
    if format in _FILES and names_folder:
        hint = ", or set format to 'huggingface'" if format == "safetensors" else ""
        raise UsageError(
            f"{quoted([path])} names a folder, but {format} is one file. Name the file, as in "
            f"{quoted([f'{path}model.{format}'])}{hint}."
        )
    return format


def _write_once(
    destination: Destination, checkpoint: Checkpoint, format: str, write: Callable[[], None]
) -> None:
    """Calls `write`, unless another process of the job writes the same values to this place.

    A process that holds a whole tree cannot know whether the others will also call `save`, so it
    never waits for them to. The first to arrive writes, and any other waits for it.
    """
    jax = sys.modules.get("jax")
    if not (jax and jax.distributed.is_initialized() and checkpoint.origin.format == IN_MEMORY):
        return write()
    from jax._src.distributed import global_state  # JAX has no public name for its job's store.

    store = global_state.client
    assert store is not None
    sums = [(name, leaf.form(), checksum(leaf)) for name, leaf in checkpoint.items()]
    call = ascii((destination.address, format, sums, checkpoint.strings))
    digest = hashlib.sha256(call.encode()).hexdigest()
    _calls[digest] += 1
    key = f"paramtree/save/{digest}/{_calls[digest]}"
    try:
        store.key_value_set(f"{key}/writer", "taken")
    except jax.errors.JaxRuntimeError:  # The key exists.
        written = store.blocking_key_value_get(f"{key}/version", _PATIENCE_MILLISECONDS)
        # If the writer failed, or has a disk of its own, this process tries for itself.
        return None if written == destination.version() else write()
    version = None
    try:
        write()
        version = destination.version()
    finally:
        store.key_value_set(f"{key}/version", version or "failed")
    return None
