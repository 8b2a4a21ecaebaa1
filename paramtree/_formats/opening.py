"""From what a user typed to a checkpoint."""

import contextlib
import dataclasses
import os
import re

from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import FormatError, MissingPathError, ParamtreeError
from paramtree._core.names import nearest, quoted
from paramtree._formats.files import table
from paramtree._formats.reading import Reading
from paramtree._formats.storage.base import Location
from paramtree._formats.storage.local import LocalPath

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://[^/]*")


def open_path(path: str | os.PathLike[str], *, tolerant: bool = False) -> Checkpoint:
    """Opens a file, a directory or a URL, which may end in `:sub/tree`. Reads only metadata.

    With `tolerant`, damage that leaves something to read is kept for `Checkpoint.audit`.
    """
    location, subtree = _split(os.fspath(path))
    reading = Reading(tolerant)
    try:
        checkpoint = _read(location, reading)
        checkpoint = dataclasses.replace(checkpoint, audit=reading.audit, close=reading.close)
        return checkpoint.subtree(subtree) if subtree else checkpoint
    except BaseException:
        reading.close()
        raise


def list_steps(run: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The finished steps of a run in order, each with a path that `open_path` takes."""
    from paramtree._formats.folders import steps

    location, subtree = _split(os.fspath(run))
    found = steps.find(location) if location.kind() == "directory" else []
    suffix = f":{subtree}" if subtree else ""
    paths = {
        step.number: step.location.path + suffix
        for step in found
        if steps.is_finished(step.location, step.kind)
    }
    if not paths:
        cause = "none of its steps is finished" if found else "it holds no numbered checkpoints"
        raise FormatError(location.path, cause, "Give the directory that holds a run's steps")
    return list(paths.items())


def _read(location: Location, reading: Reading) -> Checkpoint:
    if location.kind() == "file" and not location.name.endswith("-LAST"):
        return table.read_file(location, reading)
    from paramtree._formats.folders import big_vision, layout

    if location.kind() == "file":
        return big_vision.read_latest(location, reading)
    return layout.read_folder(location, reading)


def _split(text: str) -> tuple[Location, str]:
    """The longest part before a colon that exists, and the subtree after it."""
    start = url.end() if (url := _URL.match(text)) else 0
    cuts = [at for at in range(len(text) - 1, start, -1) if text[at] == ":"]
    for cut in [len(text), *cuts]:
        for suffix in ("", "-LAST"):
            if (location := _locate(text[:cut] + suffix)).kind():
                return location, text[cut + 1 :].strip("/")
    raise _missing(_locate(text[: cuts[0]] if cuts else text))


def _locate(path: str) -> Location:
    return LocalPath(os.path.expanduser(path))


def _missing(location: Location) -> MissingPathError:
    fix = "Check the path"
    with contextlib.suppress(ParamtreeError):  # The parent may be missing or closed to us.
        for near in nearest(location.name, location.parent.entries(), 1):
            fix = f"Did you mean {quoted([(location.parent / near).path])}?"
    return MissingPathError(location.path, "no such file or directory", fix)
