"""Reads files and directories on a disk.

Files are read by position. Mapping them instead would count against the process's memory.
"""

import contextlib
import errno
import functools
import io
import operator
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from typing import Self

from paramtree._core.errors import AccessError, FormatError, MissingPathError, printable
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.location import DeniedError, EntryType, Location

# Further files are opened for each read, so that thousands of shards fit any descriptor limit.
_MOST_KEPT_OPEN = 128
_kept_open: set[io.FileIO] = set()
_HAS_PREADV = hasattr(os, "preadv")
_LONGEST_READ = 1 << 30  # macOS refuses 2 GiB.


class LocalFile(Blob):
    """An open file on a disk."""

    def __init__(self, path: str) -> None:
        self._absolute = os.path.abspath(path)
        try:
            file = io.FileIO(path)
        except FileNotFoundError:
            raise MissingPathError(path, "the file does not exist", damage.AGAIN) from None
        except OSError as error:
            raise _access_error(path, error) from None
        self._opened = os.fstat(file.fileno())
        super().__init__(path, self._opened.st_size)
        self.version = _version(os.path.realpath(path), self._opened)
        self._kept: io.FileIO | None = None
        if _HAS_PREADV and len(_kept_open) < _MOST_KEPT_OPEN:
            _kept_open.add(file)
            self._kept, self._release = file, weakref.finalize(self, _release, file)
        else:
            file.close()

    def fill(self, offset: int, buffer: memoryview) -> None:
        self.fill_each([(offset, buffer)])

    def fill_each(self, reads: Iterable[tuple[int, memoryview]]) -> None:
        try:
            kept = self._kept
            if kept is not None:
                self._read(kept, reads)
            else:
                with io.FileIO(self._absolute) as file:
                    self._read(file, reads)
        except OSError as error:
            raise _access_error(self.path, error) from None

    def _read(self, file: io.FileIO, reads: Iterable[tuple[int, memoryview]]) -> None:
        try:
            for offset, buffer in reads:
                while buffer:
                    if _HAS_PREADV:
                        count = os.preadv(file.fileno(), [buffer[:_LONGEST_READ]], offset)
                    else:  # Then no file is kept, and so none is shared between threads.
                        file.seek(offset)
                        count = file.readinto(buffer[:_LONGEST_READ])
                    if not count:
                        raise damage.truncated(self.path, offset, self.size)
                    offset, buffer = offset + count, buffer[count:]
        finally:
            # A write sets the time before it changes any byte, so looking afterwards misses none.
            if _has_changed(self._absolute, self._opened, os.fstat(file.fileno())):
                raise damage.rewritten(self.path) from None

    def close(self) -> None:
        if self._kept is not None:
            self._kept = None
            self._release()


class LocalPath(Location):
    """A path on a disk."""

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def parent(self) -> Self:
        head, tail = os.path.split(self.path.rstrip(os.sep))
        if tail in ("", ".", ".."):
            head = os.path.dirname(os.path.abspath(self.path))
        return type(self)(head or ".")

    def __truediv__(self, name: str) -> Self:
        return type(self)(name if self.path == "." else os.path.join(self.path, name))

    def entry_type(self) -> EntryType | None:
        try:
            mode = os.stat(self.path).st_mode
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL):
                return None
            raise _access_error(self.path, error) from None
        except ValueError:
            return None
        if stat.S_ISDIR(mode):
            return "directory"
        if not stat.S_ISREG(mode):
            raise FormatError(self.path, "it is a pipe or a device", "Save it to a file first")
        return "file"

    def entries(self) -> dict[str, EntryType]:
        return self._entries

    @functools.cached_property
    def _entries(self) -> dict[str, EntryType]:
        try:
            with os.scandir(self.path) as found:
                return {entry.name: "directory" if entry.is_dir() else "file" for entry in found}
        except OSError as error:
            raise _access_error(self.path, error) from None

    def open(self) -> Blob:
        if self.entry_type() == "directory":
            raise FormatError(self.path, "it is a directory, and should be a file", damage.AGAIN)
        return LocalFile(self.path)


class Snapshot:
    """The state of a file, or of all the files in a folder, for those that another library reads.

    `version` is as that of a `Blob`.
    """

    def __init__(self, path: str) -> None:
        self.path = os.path.normpath(path)
        self._states = dict(_states(self.path))
        self.version = "".join(_version(*entry) for entry in sorted(self._states.items()))

    def require_unchanged(self, path: str) -> None:
        """Raises if a file has been written, made or deleted since the snapshot."""
        path = os.path.normpath(path)
        before, now = self._states.get(path), _state(path)
        if _has_changed(path, before, now) if before and now else before is not now:
            raise damage.rewritten(path)


def _states(path: str) -> Iterator[tuple[str, os.stat_result]]:
    state = _state(path)
    if state and stat.S_ISDIR(state.st_mode):
        with contextlib.suppress(OSError):  # Reading the files says what is wrong.
            for name in os.listdir(path):
                yield from _states(os.path.join(path, name))
    elif state:
        yield path, state


def _state(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _version(path: str, state: os.stat_result) -> str:
    return repr((path, state.st_size, state.st_mtime_ns))


def _has_changed(path: str, before: os.stat_result, now: os.stat_result) -> bool:
    """Whether two states of the file that was opened at `path` show that it was written to."""
    if before.st_mtime_ns != now.st_mtime_ns or before.st_size != now.st_size:
        return True
    if before.st_ctime_ns == now.st_ctime_ns:
        return False
    # `cp -p` can put the same mtime back. But chmod, ln, rm and mv also set the ctime.
    links_and_rights = operator.attrgetter("st_nlink", "st_mode", "st_uid", "st_gid")
    at_path = _state(path)
    moved = at_path is None or not os.path.samestat(at_path, now)
    return not moved and links_and_rights(before) == links_and_rights(now)


def _release(file: io.FileIO) -> None:
    file.close()
    _kept_open.discard(file)


def _access_error(path: str, error: OSError) -> AccessError:
    denied = isinstance(error, PermissionError)
    fix = "Check its permissions" if denied else "Check that it is still there, and try again"
    kind = DeniedError if denied else AccessError
    return kind(printable(f"{path}: it cannot be read ({error.strerror}). {fix}."))
