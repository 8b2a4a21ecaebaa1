"""Puts a finished file or directory under its final name in one step, and makes that durable."""

import contextlib
import ctypes
import errno
import fnmatch
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from paramtree._core import logs
from paramtree._core.errors import OverwriteError, printable
from paramtree._core.names import quoted

_ORBAX_MARKERS = ("_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "checkpoint")
_ORBAX_ENTRIES = (
    *_ORBAX_MARKERS,
    *("_sharding", "_strings.json", "array_metadatas", "commit_success.txt", "d"),
    *("ocdbt.process_*", "orbax.checkpoint", ".DS_Store"),
)
_AT_FDCWD, _NO_REPLACE, _EXCHANGE = -100, 1, 2


@contextlib.contextmanager
def staged(path: Path, *, directory: bool, overwrite: bool) -> Iterator[Path]:
    """Gives an empty draft beside `path`, which takes its place if the block succeeds.

    A symbolic link is replaced, not followed: what it points to may be shared, as in a cache.
    """
    _require_free(path, directory, overwrite)
    created = [folder for folder in path.parents if not os.path.lexists(folder)]
    if created:
        path.parent.mkdir(parents=True, exist_ok=True)
    # A kill leaves the draft behind. Under these names no reader takes it for a checkpoint.
    stem, token = path.name[:48], os.urandom(4).hex()
    name = f"{stem}.orbax-checkpoint-tmp-{token}" if directory else f".{stem}.{token}.partial"
    draft = path.with_name(name)
    if directory:
        draft.mkdir()
    else:
        draft.touch(exist_ok=False)
    try:
        yield draft
        for written in (*draft.rglob("*"), draft) if directory else (draft,):
            _sync(written)
        _require_free(path, directory, overwrite)  # Writing can take hours.
        if path.exists() and not path.is_symlink() and path.is_dir() == directory:
            shutil.copymode(path, draft)
        _publish(draft, path, overwrite)
        for entry in (path, *created):
            _sync(entry.parent)
    finally:
        _remove(draft)


def _require_free(path: Path, directory: bool, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.is_symlink() or path.is_file():
        obstacle = ""
    elif not path.is_dir():
        obstacle = "is not a regular file"
    elif Path.cwd().is_relative_to(path.resolve()):
        obstacle = "holds the working directory"
    elif directory and not os.listdir(path):
        return
    elif strays := _strays(path):
        obstacle = f"is a directory with files that are not one checkpoint's ({quoted(strays)})"
    else:
        obstacle = ""
    if obstacle:
        raise OverwriteError(
            f"{printable(str(path))} {obstacle}, so it is never replaced. Choose a new path."
        )
    if not overwrite:
        raise _exists(path)


def _exists(path: Path) -> OverwriteError:
    return OverwriteError(
        f"{printable(str(path))} exists. Choose a new path, or replace it with overwrite=True "
        "(--overwrite on the command line)."
    )


def _strays(folder: Path) -> list[str]:
    """The entries that are not part of an Orbax checkpoint at `folder`."""
    names = sorted(os.listdir(folder))
    if not any((folder / marker).is_file() for marker in _ORBAX_MARKERS):
        return names

    def belongs(entry: Path) -> bool:
        if any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in _ORBAX_ENTRIES):
            return True
        is_array = (entry / ".zarray").is_file() or (entry / "zarr.json").is_file()
        is_step = "_CHECKPOINT_METADATA" in names and "_METADATA" not in names
        return is_array or (is_step and entry.is_dir() and not _strays(entry))

    return [name for name in names if not belongs(folder / name)]


def _publish(draft: Path, path: Path, overwrite: bool) -> None:
    """Afterwards `draft` is gone, or is what `path` was."""
    if not os.path.lexists(path) or not overwrite:
        try:
            if draft.is_dir() or not _rename(draft, path, _NO_REPLACE):
                draft.rename(path)  # A directory replaces nothing but an empty directory.
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                raise _exists(path) from None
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


def _rename(source: Path, target: Path, flag: int) -> bool:
    """Linux's `renameat2`. False where the system or the file system lacks it."""
    call = sys.platform == "linux" and getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if not call:
        return False
    if call(_AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target), flag) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code))


def _sync(path: Path) -> None:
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
    try:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        logs.warn(printable(f"Could not remove {path}: {error.strerror}. It is safe to delete."))
