"""From what a user typed to a checkpoint."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable

from paramtree._core.checkpoint import Checkpoint
from paramtree._core.errors import FormatError, MissingPathError, ParamtreeError, UnknownNameError
from paramtree._core.names import nearest, quoted
from paramtree._formats.big_vision import POINTER, read_latest
from paramtree._formats.context import Reading, with_origin
from paramtree._formats.files import table
from paramtree._formats.metadata import shallow
from paramtree._storage.local import LocalPath
from paramtree._storage.location import DeniedError, Location

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://[^/]*")


def open_path(path: str | os.PathLike[str], *, tolerant: bool = False) -> Checkpoint:
    """Opens a file, a directory or a URL, which may end in `:sub/tree`. Reads only metadata.

    With `tolerant`, damage that leaves something to read is kept for `Checkpoint.audit`.
    """
    location, subtree = _split(os.fspath(path))
    reading = Reading(tolerant)
    try:
        checkpoint = _read(location, reading)
        checkpoint = with_origin(checkpoint, metadata=shallow(dict(checkpoint.origin.metadata)))
        checkpoint = dataclasses.replace(checkpoint, audit=reading.audit, close=reading.close)
        return _select(checkpoint, subtree, reading) if subtree else checkpoint
    except BaseException:
        reading.close()
        raise


def list_steps(run: str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The finished steps of a run in order, each with a path that `open_path` takes."""
    from paramtree._formats import runs as steps

    location, subtree = _split(os.fspath(run))
    found = steps.find(location) if location.kind() == "directory" else []
    suffix = f":{subtree}" if subtree else ""
    paths = {
        step.number: step.location.path + suffix for step in found if step.is_finished(found[0])
    }
    if not paths:
        cause = "none of its steps is finished" if found else "it holds no numbered checkpoints"
        raise FormatError(location.path, cause, "Give the directory that holds a run's steps")
    return list(paths.items())


def _read(location: Location, reading: Reading) -> Checkpoint:
    if location.kind() == "file":
        read = read_latest if location.name.endswith(POINTER) else table.read_file
        return read(location, reading)
    from paramtree._formats import detection as layout

    return layout.read_folder(location, reading)


def _select(checkpoint: Checkpoint, subtree: str, reading: Reading) -> Checkpoint:
    try:
        return checkpoint.subtree(subtree)
    except UnknownNameError:
        if any(finding.severity == "error" for finding in reading.findings):
            return dataclasses.replace(
                checkpoint, leaves={}
            )  # The damage, which the audit gives, may be why.
        raise


def _split(text: str) -> tuple[Location, str]:
    """The longest part before a colon that exists, and the subtree after it."""
    locate, start = _locator(text)
    cuts = [len(text), *(at for at in range(len(text) - 1, start, -1) if text[at] == ":")]
    if start and 0 < (query := text.find("?")) < cuts[:2][-1]:
        # A server ignores a query that it does not know, so there the whole always "exists".
        cuts.sort(key=lambda cut: (cut < query, cut if cut > query else -cut))
    denial = None
    for pointer in (False, True):
        for cut in cuts:
            location = locate(text[:cut])
            if pointer:
                location = location.parent / f"{location.name}{POINTER}"
            try:
                if location.kind():
                    return location, text[cut + 1 :].strip("/")
            except DeniedError as error:
                denial = denial if pointer else error
    raise denial or _missing(locate(text[: cuts[:2][-1]]))


def _locator(text: str) -> tuple[Callable[[str], Location], int]:
    """What makes locations of such a path, and where its scheme and host end."""
    if not (url := _URL.match(text)):
        return lambda path: LocalPath(os.path.expanduser(path)), 0
    if url[1] == "file":
        from urllib.request import url2pathname

        return lambda path: LocalPath(url2pathname(path[url.end() :])), url.end()
    from paramtree._storage.remote import client as base
    from paramtree._storage.remote import schemes

    client = schemes.client_for(text)
    return lambda path: base.RemotePath(path, client), url.end()


def _missing(location: Location) -> MissingPathError:
    fix = location.if_missing
    with contextlib.suppress(ParamtreeError):  # The parent may be missing or closed to us.
        for near in nearest(location.name, location.parent.entries(), 1):
            fix = f"Did you mean {quoted([(location.parent / near).path])}?"
    return MissingPathError(location.path, "no such file or directory", fix)
