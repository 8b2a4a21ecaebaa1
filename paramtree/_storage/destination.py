"""Where a checkpoint is written. Writers use only this interface, so they work with any storage."""

import abc
import contextlib
from collections.abc import Callable
from typing import IO, NamedTuple, Self

from paramtree._core.errors import AccessError, OverwriteError, printable
from paramtree._storage.location import Location
from paramtree._storage.urls import without_secrets

_COPIED_AT_ONCE = 1 << 24
_CHECK_THE_DISK = "Check the folder, its permissions and its free space, or write elsewhere"


class FolderFormat(NamedTuple):
    """What storage must be told about checkpoints that are folders, since it knows no format."""

    draft_suffix: str
    """The suffix by which readers know that a folder is still being written."""

    foreign_entries: Callable[[Location], list[str]]
    """Lists what would be lost with a folder. If there is anything, it is never replaced."""

    writes: Callable[[str], bool]
    """Says whether the writer makes an entry of this name in its folder. No other is cleared up."""


class Destination(abc.ABC):
    """A file or a folder to write. `address` is its absolute path or its URL."""

    address: str

    @abc.abstractmethod
    def existing_folder(self) -> Location | None:
        """Returns the folder that is here now, if there is one and this storage can replace it."""

    @abc.abstractmethod
    def version(self) -> str | None:
        """Returns text that changes when a checkpoint is written here, or None if nothing is."""

    def require_room(self, size: int) -> None:  # noqa: B027
        """Raises if no file here can hold arrays of this many bytes."""

    @abc.abstractmethod
    def staged(
        self, folder_format: FolderFormat, *, folder: bool, overwrite: bool
    ) -> contextlib.AbstractContextManager["Destination"]:
        """Gives an empty draft to write, which becomes this destination if the block succeeds.

        If the block fails or the process is killed, what was here before stays whole.

        Args:
            folder_format: How to mark a draft folder, and which folders may be replaced.
            folder: Whether the draft is a folder, rather than a file.
            overwrite: Whether an existing file or checkpoint may be replaced.
        """

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self:
        """Returns the destination of a file in this folder. `name` may contain slashes."""

    @abc.abstractmethod
    def create(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Opens this file, to be written from start to end. The stream need not support seeking."""

    def write_bytes(self, data: bytes) -> None:
        """Writes all of a small file."""
        with self.create() as file:
            file.write(data)

    def copy(self, source: Location) -> None:
        """Writes a copy of a file, or of a folder and all that is in it."""
        if source.entry_type() == "directory":
            for name in source.entries():
                (self / name).copy(source / name)
            return
        with contextlib.closing(source.open()) as blob, self.create() as file:
            for offset in range(0, blob.size, _COPIED_AT_ONCE):
                file.write(blob.read(offset, min(_COPIED_AT_ONCE, blob.size - offset)))

    @abc.abstractmethod
    def temporary_file(self) -> IO[bytes]:
        """Opens a nameless local file, for data that a writer cannot hold in memory."""


def exists(address: str) -> OverwriteError:
    """Makes the error for a destination that only `overwrite` replaces."""
    return OverwriteError(
        f"{printable(address)} exists. Choose a new path, or replace it with overwrite=True "
        "(--overwrite on the command line)."
    )


def unwritable(address: str, reason: object, fix: str = _CHECK_THE_DISK) -> AccessError:
    """Makes the error for a disk or a server that failed."""
    return AccessError(printable(f"Could not write {without_secrets(address)}: {reason}. {fix}."))
