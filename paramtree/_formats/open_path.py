"""Opens the checkpoint at a path that a user gave, and lists the steps of a run."""

import contextlib
import dataclasses
import os
import re

from paramtree._core.errors import FormatError, MissingPathError, ParamtreeError, UnknownNameError
from paramtree._core.leaves.checkpoint import Checkpoint
from paramtree._core.names.names import nearest, quoted
from paramtree._formats import big_vision, detection, file_names, runs
from paramtree._formats.context import PART, ReadContext
from paramtree._formats.metadata import limit_depth, with_notes, with_origin
from paramtree._storage.location import DeniedError, Location
from paramtree._storage.paths import locator
from paramtree._storage.urls import without_secrets


def open_path(
    path: str | os.PathLike[str],
    *,
    tolerant: bool = False,
    listed: bool = False,
    whole: bool = False,
) -> Checkpoint:
    """Opens a file, a directory or a URL, which may end in `:sub/tree`. Reads only metadata.

    With `tolerant`, damage is not an error as long as something can still be read. It is recorded
    instead, and `Checkpoint.audit` reports it. `listed` is for a path from `list_steps`: its run is
    not listed again, so the origin names no steps. If the path ends in `::part`, what is not the
    whole opens too, and the note `part` in its metadata says so. `whole` says that every value is
    going to be read.
    """
    location, subtree = _split_subtree(os.fspath(path))
    asks_for_part = f":{subtree}:".startswith(f"{PART}:")
    if asks_for_part:
        subtree = subtree[len(PART) :]
    context = ReadContext(tolerant, asks_for_part, whole=whole and not subtree)
    try:
        checkpoint = (detection.read_alone if listed else detection.read)(location, context)
        checkpoint = with_origin(checkpoint, metadata=limit_depth(dict(checkpoint.origin.metadata)))
        if context.parts:
            checkpoint = with_notes(checkpoint, {"part": context.parts[0]})
        _stamp(checkpoint, context.stamp())
        checkpoint = dataclasses.replace(checkpoint, audit=context.audit, close=context.close)
        return _select(checkpoint, subtree, context) if subtree else checkpoint
    except BaseException:
        context.close()
        raise


def list_steps(run: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """Lists the finished steps of a run in order, each with a path that `open_path` takes.

    These paths keep a URL's secrets, and so must not be shown.
    """
    location, subtree = _split_subtree(os.fspath(run))
    is_folder = location.entry_type() == "directory"
    found = runs.finished_steps(location) if is_folder else []
    suffix = f":{subtree}" if subtree else ""
    paths = {step.number: step.location.address + suffix for step in found}
    if not paths:
        has_steps = is_folder and runs.find_steps(location)
        cause = "none of its steps is finished" if has_steps else "it holds no numbered checkpoints"
        raise FormatError(location.path, cause, "Give the directory that holds a run's steps")
    return list(paths.items())


def _stamp(checkpoint: Checkpoint, files: str | None) -> None:
    """Stamps each leaf with the version of the files. A zarr array has a stamp of its own."""
    for name, leaf in checkpoint.leaves.items():
        if "stamp" not in vars(leaf):
            leaf.stamp = files and f"{files}:{name}"


def _select(checkpoint: Checkpoint, subtree: str, context: ReadContext) -> Checkpoint:
    """Returns the part of a checkpoint under the name `subtree`."""
    try:
        return checkpoint.subtree(subtree)
    except UnknownNameError:
        if any(finding.severity == "error" for finding in context.findings):
            # The subtree may have been lost to the damage, which the audit will report.
            return dataclasses.replace(checkpoint, leaves={})
        raise


def _split_subtree(text: str) -> tuple[Location, str]:
    """Splits `path:sub/tree` into a location and a subtree's name, which may be empty.

    Paths can have colons too, so the location is the longest part before a colon that exists.
    """
    locate, start = locator(text, detection.KNOWN_FILES)
    cuts = [len(text), *(at for at in range(len(text) - 1, start, -1) if text[at] == ":")]
    if re.match(r"[A-Za-z]:[\\/]", text):
        cuts.remove(1)  # A drive's letter.
    folder, query = os.path.dirname(text), text.find("?")
    if not start and len(cuts) > 1 and os.path.isdir(folder):
        cuts = [cut for cut in cuts if cut > len(folder)]
    if text.startswith("http") and start and query > 0:
        # A subtree follows the query's last parameter. The shortest cut comes first, since a server
        # that ignores the query would say that the whole exists.
        cuts = sorted(cut for cut in cuts if cut > max(query, text.rfind("&")))
    denial = None
    # big_vision and TensorFlow name a checkpoint by what the names of its files start with.
    for suffix in ("", big_vision.POINTER, ".index"):
        for cut in cuts:
            location = locate(text[:cut])
            if suffix:
                location = location.parent / (location.name + suffix)
            try:
                if location.entry_type():
                    return location, text[cut + 1 :].strip("/")
            except DeniedError as error:
                denial = denial if suffix else error
    raise denial or _missing([locate(text[:cut]) for cut in sorted(cuts)])


def _missing(candidates: list[Location]) -> MissingPathError:
    """Makes the error for a path that does not exist, with the nearest name beside it.

    `candidates` are the path up to each of its colons, and then all of it. The error is about all
    of it, unless a shorter one is clearly meant as the checkpoint.
    """
    for location in candidates:
        fix, near = location.if_missing, []
        with contextlib.suppress(ParamtreeError):  # Only the wording depends on the listing.
            near = nearest(location.name, location.parent.entries(), 1)
        if near:
            fix = f"Did you mean {quoted([(location.parent / near[0]).path])}?"
        is_plain_name = near and ":" not in near[0] and not location.name.isdecimal()
        if is_plain_name or file_names.is_weights(location.name):
            break
    return MissingPathError(without_secrets(location.path), "no such file or directory", fix)
