"""Writes to a disk atomically: into a draft, which is synced and then renamed into place."""

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from paramtree._core.errors import OverwriteError, ParamtreeError, printable
from paramtree._core.names.names import quoted
from paramtree._core.runtime import logs
from paramtree._storage.destination import Destination, FolderFormat, exists, unwritable
from paramtree._storage.local import LocalPath

_AT_FDCWD, _NO_REPLACE, _EXCHANGE = -100, 1, 2


class LocalDestination(Destination):
    """A file or a folder to write on a disk."""

    def __init__(self, path: str | Path) -> None:
        absolute = Path(os.path.expanduser(path)).absolute()
        self._path = absolute.resolve() if absolute.name == ".." else absolute
        self.address = str(self._path)

    def existing_folder(self) -> LocalPath | None:
        return LocalPath(self.address) if os.path.isdir(self._path) else None

    def version(self) -> str | None:
        return str(self._path.stat().st_mtime_ns) if os.path.exists(self._path) else None

    @contextlib.contextmanager
    def staged(
        self, folder_format: FolderFormat, *, folder: bool, overwrite: bool
    ) -> Iterator[Destination]:
        try:
            with _draft(self._path, folder_format, folder, overwrite) as draft:
                yield LocalDestination(draft)
        except OSError as error:
            if isinstance(error, ParamtreeError):
                raise
            raise unwritable(self.address, error.strerror or error) from error

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._path / name)

    def create(self) -> IO[bytes]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return self._path.open("wb")

    def temporary_file(self) -> IO[bytes]:
        # The system's temporary folder is often small, or in memory. This disk must have room.
        return tempfile.TemporaryFile(dir=self._path.parent)


@contextlib.contextmanager
def _draft(
    path: Path, folder_format: FolderFormat, is_folder: bool, overwrite: bool
) -> Iterator[Path]:
    """Gives an empty draft beside `path`, and renames it to `path` if the block succeeds.

    A symbolic link is replaced, not followed: what it points to may be shared, as in a cache.
    """
    _require_free(path, folder_format, is_folder, overwrite)
    created = [folder for folder in path.parents if not os.path.lexists(folder)]
    if created:
        path.parent.mkdir(parents=True, exist_ok=True)
    # A kill leaves the draft behind. Under these names no reader takes it for a checkpoint.
    stem, token = path.name[:48], os.urandom(4).hex()
    name = (
        f"{stem}{folder_format.draft_suffix}-{token}" if is_folder else f".{stem}.{token}.partial"
    )
    draft = path.with_name(name)
    replaces = path.exists()  # Then the draft is its owner's alone, until it gets the old rights.
    if is_folder:
        draft.mkdir(0o700 if replaces else 0o777)
    else:
        draft.touch(0o600 if replaces else 0o666, exist_ok=False)
    try:
        yield draft
        for written in _with_contents(draft):
            _sync(written)
        _require_free(path, folder_format, is_folder, overwrite)  # Writing can take hours.
        if path.exists():
            _copy_rights(path, draft)
        _publish(draft, path, overwrite)
        for entry in (path, *created):
            _sync(entry.parent)
    finally:
        _remove(draft)


def _with_contents(path: Path) -> list[Path]:
    return [*path.rglob("*"), path] if path.is_dir() else [path]


def _copy_rights(old: Path, draft: Path) -> None:
    """Gives a draft the rights of what it replaces. Who could not read all of that gets none."""
    states = [entry.stat() for entry in _with_contents(old) if entry.exists()]
    mode, group = stat.S_IMODE(states[-1].st_mode), states[-1].st_gid
    barred = 0 if all(x.st_mode & stat.S_IROTH for x in states) else stat.S_IRWXO
    if not all(x.st_mode & stat.S_IRGRP for x in states):
        barred |= stat.S_IRWXG
    for entry in _with_contents(draft):
        if entry != draft:
            rights = stat.S_IMODE(entry.stat().st_mode) & ~barred
        elif draft.is_dir() == old.is_dir() and not old.is_symlink():
            rights = mode
        else:
            rights = (0o755 if draft.is_dir() else 0o644) & ~barred
        if entry.stat().st_gid != group:
            try:
                os.chown(entry, -1, group)
            except OSError:  # Then its group is another, which gets what anyone does.
                rights = rights & ~stat.S_IRWXG | (rights & stat.S_IRWXO) << 3
        entry.chmod(rights)


def _require_free(
    path: Path, folder_format: FolderFormat, is_folder: bool, overwrite: bool
) -> None:
    """Raises OverwriteError if something is at `path` that must not be replaced."""
    if not os.path.lexists(path):
        return
    if path.is_symlink() or path.is_file():
        obstacle = ""
    elif not path.is_dir():
        obstacle = "is not a regular file"
    elif Path.cwd().is_relative_to(path.resolve()):
        obstacle = "holds the working directory"
    elif is_folder and not os.listdir(path):
        return
    elif foreign := folder_format.foreign_entries(LocalPath(str(path))):
        obstacle = f"holds {quoted(foreign)}, which the new checkpoint would not"
    else:
        obstacle = ""
    if obstacle:
        raise OverwriteError(
            f"{printable(str(path))} {obstacle}, so it is never replaced. Choose a new path."
        )
    if not overwrite:
        raise exists(str(path))


def _publish(draft: Path, path: Path, overwrite: bool) -> None:
    """Renames `draft` to `path`. What was at `path` is gone, or is now named `draft`."""
    if not os.path.lexists(path) or not overwrite:
        try:
            if draft.is_dir() or not _rename(draft, path, _NO_REPLACE):
                draft.rename(path)  # A directory replaces nothing but an empty directory.
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                raise exists(str(path)) from None
            raise
    elif not draft.is_dir() and not path.is_dir():
        draft.replace(path)
    elif not _rename(draft, path, _EXCHANGE):
        # Without a swap, a kill between these renames leaves the old one whole as `aside`.
        aside = path.rename(draft.with_name(f"{draft.name}-old"))
        try:
            draft.rename(path)
        except BaseException:
            aside.rename(path)
            raise
        aside.rename(draft)


def _rename(old: Path, new: Path, flag: int) -> bool:
    """Renames with Linux's `renameat2`. Returns False if the system or file system lacks it."""
    call = sys.platform == "linux" and getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if not call:
        return False
    if call(_AT_FDCWD, bytes(old), _AT_FDCWD, bytes(new), flag) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code))


def _sync(path: Path) -> None:
    """Flushes a file, or a directory's list of entries, to the disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    """Deletes a file or a directory if it exists, and only warns if that fails."""
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        logs.warn(printable(f"Could not remove {path}: {error.strerror}. It is safe to delete."))
