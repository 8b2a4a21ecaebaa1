"""Reads files and directories on a disk.

Files are read by position. Mapping them instead would count against the process's memory.
"""

import functools
import io
import os
import stat
import weakref
from typing import Any, Self

from paramtree._core.errors import AccessError, FormatError, MissingPathError, printable
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.location import EntryType, Location

# Further files are opened for each read, so that thousands of shards fit any descriptor limit.
_MOST_KEPT_OPEN = 128
_kept_open: set[io.FileIO] = set()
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
        self._version = _version(file)
        super().__init__(path, self._version[0])
        self._kept: io.FileIO | None = None
        if hasattr(os, "preadv") and len(_kept_open) < _MOST_KEPT_OPEN:
            _kept_open.add(file)
            self._kept, self._release = file, weakref.finalize(self, _release, file)
        else:
            file.close()

    def fill(self, offset: int, buffer: memoryview) -> None:
        try:
            while buffer:
                if self._kept is None:
                    count = self._reopen_and_read(offset, buffer[:_LONGEST_READ])
                else:
                    count = os.preadv(self._kept.fileno(), [buffer[:_LONGEST_READ]], offset)
                if not count:
                    raise damage.truncated(self.path, offset, self.size)
                offset, buffer = offset + count, buffer[count:]
        except OSError as error:
            raise _access_error(self.path, error) from None

    def _reopen_and_read(self, offset: int, buffer: memoryview) -> int:
        with io.FileIO(self._absolute) as file:
            if _version(file) != self._version:
                raise FormatError(
                    self.path, "the file changed after it was opened", "Open it again"
                )
            file.seek(offset)
            return file.readinto(buffer)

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
        except PermissionError as error:
            raise _access_error(self.path, error) from None
        except (OSError, ValueError):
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

    def kvstore(self) -> dict[str, Any]:
        return {"driver": "file", "path": os.path.join(os.path.realpath(self.path), "")}


def _version(file: io.FileIO) -> tuple[int, int]:
    """Returns a file's size and modification time, which show whether it has changed."""
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _release(file: io.FileIO) -> None:
    file.close()
    _kept_open.discard(file)


def _access_error(path: str, error: OSError) -> AccessError:
    denied = isinstance(error, PermissionError)
    fix = "Check its permissions" if denied else "Check that it is still there, and try again"
    return AccessError(printable(f"{path}: it cannot be read ({error.strerror}). {fix}."))
