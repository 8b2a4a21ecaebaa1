"""Opens the checkpoint at a path that a user gave, and lists the steps of a run."""

import contextlib
import dataclasses
import os

from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import FormatError, MissingPathError, ParamtreeError, UnknownNameError
from paramtree._core.names import nearest, quoted
from paramtree._formats import big_vision, detection, runs
from paramtree._formats.context import ReadContext
from paramtree._formats.metadata import limit_depth
from paramtree._formats.trees import with_origin
from paramtree._storage.location import DeniedError, Location
from paramtree._storage.paths import locator


def open_path(path: str | os.PathLike[str], *, tolerant: bool = False) -> Checkpoint:
    """Opens a file, a directory or a URL, which may end in `:sub/tree`. Reads only metadata.

    With `tolerant`, damage is not an error as long as something can still be read. It is recorded
    instead, and `Checkpoint.audit` reports it.
    """
    location, subtree = _split_subtree(os.fspath(path))
    context = ReadContext(tolerant)
    try:
        checkpoint = detection.read(location, context)
        checkpoint = with_origin(checkpoint, metadata=limit_depth(dict(checkpoint.origin.metadata)))
        checkpoint = dataclasses.replace(checkpoint, audit=context.audit, close=context.close)
        return _select(checkpoint, subtree, context) if subtree else checkpoint
    except BaseException:
        context.close()
        raise


def list_steps(run: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """Lists the finished steps of a run in order, each with a path that `open_path` takes."""
    location, subtree = _split_subtree(os.fspath(run))
    found = runs.find_steps(location) if location.entry_type() == "directory" else []
    suffix = f":{subtree}" if subtree else ""
    paths = {
        step.number: step.location.path + suffix for step in found if step.is_finished(found[0])
    }
    if not paths:
        cause = "none of its steps is finished" if found else "it holds no numbered checkpoints"
        raise FormatError(location.path, cause, "Give the directory that holds a run's steps")
    return list(paths.items())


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
    if start and 0 < (query := text.find("?")) < cuts[:2][-1]:
        # A server ignores a query that it does not know, so there the whole always "exists".
        cuts.sort(key=lambda cut: (cut < query, cut if cut > query else -cut))
    denial = None
    for pointer in (False, True):
        for cut in cuts:
            location = locate(text[:cut])
            if pointer:
                location = location.parent / f"{location.name}{big_vision.POINTER}"
            try:
                if location.entry_type():
                    return location, text[cut + 1 :].strip("/")
            except DeniedError as error:
                denial = denial if pointer else error
    raise denial or _missing(locate(text[: cuts[:2][-1]]))


def _missing(location: Location) -> MissingPathError:
    """Makes the error for a path that does not exist, with the nearest name beside it."""
    fix = location.if_missing
    with contextlib.suppress(ParamtreeError):  # The parent may be missing or not ours to list.
        for near in nearest(location.name, location.parent.entries(), 1):
            fix = f"Did you mean {quoted([(location.parent / near).path])}?"
    return MissingPathError(location.path, "no such file or directory", fix)
