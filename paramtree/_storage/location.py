"""A location is the path of a file or a directory to read, on a disk or a server."""

import abc
import contextlib
import os
from collections.abc import Iterable
from typing import Literal, Self

from paramtree._core.errors import AccessError
from paramtree._core.names.names import natural_order
from paramtree._storage import damage
from paramtree._storage.blobs import Blob
from paramtree._storage.urls import without_secrets

EntryType = Literal["file", "directory"]


class DeniedError(AccessError):
    """A server denied access. Some servers also do so for a path that does not exist."""


class Location(abc.ABC):
    """A path on a disk or a server.

    `address` is its text, as the user would write it. `path` is the same without a URL's secrets,
    and is the only one that may be shown.
    """

    remote = False

    def __init__(self, address: str) -> None:
        self.address, self.path = address, without_secrets(address) if self.remote else address

    @property
    def if_missing(self) -> str:
        """The fix that an error suggests when nothing is at this path."""
        return "Check the path"

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def parent(self) -> Self: ...

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abc.abstractmethod
    def entry_type(self) -> EntryType | None:
        """Returns whether this is a file or a directory, or None if nothing is there."""

    @abc.abstractmethod
    def entries(self) -> dict[str, EntryType]:
        """Lists what this directory holds, by name. The listing is made once and kept."""

    @abc.abstractmethod
    def open(self) -> Blob:
        """Opens this file for reading."""

    def preload(self, names: Iterable[str]) -> None:  # noqa: B027
        """Says that these small files of this directory will be read, so a server is asked once.

        Those that are not there are skipped.
        """

    def subdirectories(self) -> list[str]:
        """Lists the names of the directories in this one, in natural order."""
        return natural_order(name for name, entry in self.entries().items() if entry == "directory")

    def lies_in(self, folder: str) -> bool:
        """Says whether this is the folder at an address, or is somewhere in it."""
        inner, outer = (os.path.realpath(os.path.expanduser(x)) for x in (self.address, folder))
        return os.path.join(inner, "").startswith(os.path.join(outer, ""))

    def read_bytes(self) -> bytes:
        """Reads all of a small file, such as JSON."""
        with contextlib.closing(self.open()) as blob:
            return blob.read_all()


def checked_relative(name: object, named_by: str) -> str:
    """Returns a relative path that the file `named_by` gave, if it stays within that folder."""
    if isinstance(name, str) and name.isprintable() and name[1:3] not in (":/", ":\\"):
        parts = name.replace("\\", "/").split("/")
        if parts[0] and ".." not in parts and "://" not in name:
            return name
    raise damage.corrupt(named_by, f"it points to {name!r:.80}, outside the checkpoint's folder")
